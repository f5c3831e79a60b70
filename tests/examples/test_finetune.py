"""examples/finetune.py, stopped and resumed, follows the losses of an unbroken run under DDP."""

import re
import sys

import pytest
from test_gpt import ENVIRONMENT

import harness

SCRIPT = harness.ROOT / "examples" / "finetune.py"
OUR_LINE = "optimizer = stepwell.ShardedOptimizer(model, optimizer)"
DDPS_LINES = """torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)"""


def losses_of(script, folder, steps, *launcher):
    result = harness.run(
        *(*launcher, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(script, folder, f"--steps={steps}"),
        env={**ENVIRONMENT, "GLOO_SOCKET_IFNAME": "lo"},
        timeout=1200,
    )
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]


@pytest.mark.long
def test_it_follows_ddps_loss_curve_through_a_resume(tmp_path):
    text = SCRIPT.read_text()
    assert text.count("stepwell.") == text.count(OUR_LINE) == 1
    ddp_script = tmp_path / "under_ddp.py"
    ddp_script.write_text(text.replace(OUR_LINE, DDPS_LINES))
    expected = losses_of(ddp_script, tmp_path / "theirs", 30)

    local = harness.CLI, "local", "--shards=2", "--"
    *first, early = losses_of(SCRIPT, tmp_path / "ours", 10, *local)
    *second, late = losses_of(SCRIPT, tmp_path / "ours", 30, *local)
    assert [*first, *second, late] == pytest.approx(expected, rel=1e-4)
    assert late < early - 0.05
