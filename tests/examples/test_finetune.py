"""examples/finetune.py survives the kill of rank 0, and its output loads with from_pretrained."""

import re
import sys
from pydoc_data.topics import topics

import psutil
import pytest
import torch
from test_gpt import ENVIRONMENT

import harness

SCRIPT = harness.ROOT / "examples" / "finetune.py"
PASSAGES = 240
# Each of the three trainers gives a step this many passages.
BATCH = 4
TEXT = " ".join(" ".join(topics.values()).split())


def find_rank_zero(launcher):
    children = psutil.Process(launcher.pid).children()
    return next(each for each in children if each.environ().get("RANK") == "0")


@pytest.mark.parametrize(
    ("passages", "gain"), [(36, 0.15), pytest.param(PASSAGES, 0.3, marks=pytest.mark.long)]
)
def test_it_survives_the_kill_of_rank_zero(spawn, tmp_path, monkeypatch, passages, gain):
    """The default run changes only the number of passages, and the long one changes nothing."""
    source = SCRIPT.read_text()
    assert source.count(f"[:{PASSAGES}]") == 1
    monkeypatch.chdir(tmp_path)
    (tmp_path / SCRIPT.name).write_text(source.replace(f"[:{PASSAGES}]", f"[:{passages}]"))
    launcher = spawn(
        *(harness.CLI, "local", "--trainers", "3", "--", sys.executable, SCRIPT.name),
        env={**ENVIRONMENT, "PYTHONUNBUFFERED": "1", "GLOO_SOCKET_IFNAME": "lo"},
    )
    assert any("'loss'" in line for line in launcher.stdout), launcher.stderr.read()
    find_rank_zero(launcher).kill()
    output, errors = launcher.communicate(timeout=1200)
    print(output, errors)
    assert launcher.returncode == 0
    assert re.findall(r"rank \d .* restarting \w+", errors) == [
        "rank 0 was ended by signal 9 (Killed); restarting it"
    ]

    # A survivor has logged the rest of the epoch, which takes more steps than three trainers need.
    used = {round(float(epoch) * passages) for epoch in re.findall(r"'epoch': '(.+?)'", output)}
    assert max(used) == passages
    assert len(used | {3 * BATCH}) > passages / (3 * BATCH)

    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained("finetuned")(TEXT[:1000], return_tensors="pt").input_ids
    with torch.no_grad():
        before, after = (
            AutoModelForCausalLM.from_pretrained(name)(tokens, labels=tokens).loss
            for name in ("distilbert/distilgpt2", "finetuned")
        )
    assert after < before - gain
