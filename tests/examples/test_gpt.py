"""examples/gpt.py learns with two trainers, and reads a user's text however it was saved."""

import argparse
import contextlib
import gc
import re
import sys
from pathlib import Path

import pytest
import torch

import harness
from examples import gpt

ENVIRONMENT = {
    "PYTHONPATH": harness.PYTHON_PATH,
    "STEPWELL_LIBRARY": str(harness.LIBRARY),
    "OMP_NUM_THREADS": "1",
}
TEXT = "Naïve shards keep the weights.\n\nTrainers push their gradients, and wait."


def test_two_trainers_lower_the_loss(cluster):
    shards = cluster(shards=2)
    result = harness.run(
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(gpt.__file__, "--steps=120"),
        env={**ENVIRONMENT, "STEPWELL_ADDRESS": shards.address},
        timeout=3 * harness.DEADLINE_SECONDS,
    )
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    # Letter frequencies alone would give 3.1.
    assert losses[0] > 4.0
    assert losses[-1] < 2.6
    assert result.stdout.count("The model writes:") == 1
    assert int(shards.job()["step"]) == 120


@pytest.mark.parametrize("muon", [False, True], ids=["AdamW", "Muon and AdamW"])
def test_a_stopped_run_goes_on_from_its_checkpoint_on_other_shards(
    cluster, monkeypatch, tmp_path, muon
):
    losses = []

    def train(shards, job, stop_at=None):
        def record(_, step, loss):
            losses.append(loss)
            if step == stop_at:
                raise KeyboardInterrupt

        monkeypatch.setattr(gpt.Progress, "record", record)
        monkeypatch.setenv("STEPWELL_ADDRESS", shards.address)
        monkeypatch.setenv("STEPWELL_JOB", job)
        torch.manual_seed(0)
        model = gpt.GPT(10).to(gpt.DEVICE)
        with contextlib.suppress(KeyboardInterrupt):
            gpt.train(model, torch.arange(500) % 10, 20, muon=muon)
        return model.state_dict()

    monkeypatch.setenv("STEPWELL_LIBRARY", str(harness.LIBRARY))
    flags = ["--checkpoint-storage", str(tmp_path)]
    first = cluster(2, flags=flags)
    unbroken = train(first, "unbroken")
    assert losses[-1] < losses[0] / 10
    train(first, "stopped", stop_at=7)
    gc.collect()
    first.stop()

    monkeypatch.setenv("STEPWELL_RESUME", "1")
    resumed = train(cluster(3, flags=flags), "stopped")
    assert len(losses) == 2 * 20
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_it_runs_alone_on_a_users_text(tmp_path: Path):
    file = tmp_path / "my text.txt"
    file.write_text(TEXT, encoding="utf-8")
    result = harness.run(sys.executable, gpt.__file__, "--text", file, "--steps=5", env=ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    assert f"on {len(TEXT)} characters" in result.stdout
    written = result.stdout.partition("The model writes:")[2].strip()
    assert written.startswith(TEXT[:4])
    assert set(written) <= set(TEXT)


@pytest.mark.parametrize(
    "saved",
    [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT + "\n"],
    ids=["clean", "byte-order mark", "CRLF", "last newline"],
)
def test_text_is_the_same_however_it_was_saved(tmp_path: Path, saved: str):
    file = tmp_path / "text"
    file.write_bytes(saved.encode())
    assert gpt.read_text(str(file)) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file or directory; give the path"),
        (b"", "too short: 0 characters; give more than"),
        (b"x" * gpt.CONTEXT, f"too short: {gpt.CONTEXT} characters"),
        (TEXT.encode("latin-1"), r"not UTF-8 text \(at byte 2\); save it again"),
        (TEXT.encode("utf-16"), "not UTF-8 text"),
    ],
    ids=["missing", "empty", "one character short", "Latin-1", "UTF-16"],
)
def test_an_unusable_file_gets_cause_and_remedy(tmp_path: Path, content: bytes | None, message):
    file = tmp_path / "text"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(argparse.ArgumentTypeError, match=message):
        gpt.read_text(str(file))
