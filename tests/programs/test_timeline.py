"""The timeline that trainers and shards write together, read as its viewers read it."""

import json
import os
from dataclasses import dataclass, field

import pytest

from harness import CLI, SERVER, run

pytestmark = pytest.mark.native

JOB = 'a "job" \\ 100%s },\n{ é'
STEPS = 4
LIMIT_BYTES = 256 << 20


@dataclass
class Span:
    name: str
    args: dict
    start: int
    end: int | None = None
    children: list = field(default_factory=list)


def read_rows(path):
    """Each row's outermost spans, by the names of its process and its thread."""
    events = json.loads(path.read_text(encoding="utf-8").rstrip().removesuffix(",") + "]")
    labels = {
        (event["name"], (event["pid"], event["tid"])): event["args"].get("name")
        for event in events
        if event["ph"] == "M"
    }
    stacks = {}
    for event in sorted((e for e in events if e["ph"] != "M"), key=lambda e: e["ts"]):
        stack = stacks.setdefault((event["pid"], event["tid"]), [Span("row", {}, 0)])
        if event["ph"] == "B":
            stack.append(Span(event["name"], event["args"], event["ts"]))
            stack[-2].children.append(stack[-1])
        else:
            stack.pop().end = event["ts"]
    assert len({pid for pid, _ in stacks}) == 1, "one job's rows belong together"
    return {
        (labels["process_name", row], labels["thread_name", row]): root.children
        for row, (root,) in stacks.items()
    }


def phases_of(rounds, step):
    """The phases of that step's last attempt, which must fill it with no gap or overlap."""
    whole = [span for span in rounds if span.name == f"step {step}"][-1]
    phases = whole.children
    assert [whole.start, *(p.end for p in phases)] == [*(p.start for p in phases), whole.end]
    assert whole.args == {"job": JOB, "step": step, "attempt": whole.args["attempt"]}
    assert all(p.args == whole.args and p.start < p.end and not p.children for p in phases)
    return phases


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_each_step_nests_and_causes_come_before_effects(example, tmp_path, transport):
    path = tmp_path / "time line.json"
    command = [example, "--trainers", "2", "--steps", str(STEPS), "--transport", transport]
    env = {"STEPWELL_TIMELINE": str(path), "STEPWELL_JOB": JOB}
    result = run(CLI, "local", "--shards", "2", "--", *command, env=env)
    assert result.returncode == 0, result.stderr

    rows = read_rows(path)
    assert set(rows) == {(JOB, f"{role} {i}") for role in ("trainer", "shard") for i in (0, 1)}
    for step in range(STEPS):
        trainers = [phases_of(rows[JOB, f"trainer {i}"], step) for i in (0, 1)]
        shards = [phases_of(rows[JOB, f"shard {i}"], step) for i in (0, 1)]
        assert len({phases[0].args["attempt"] for phases in trainers + shards}) == 1
        # The example clips, so each step waits twice: for the norm, and for the decision.
        assert {" ".join(p.name for p in phases) for phases in trainers} == {
            "computing pushing waiting computing waiting collecting"
        }
        assert {" ".join(p.name for p in phases) for phases in shards} == {
            "gathering measuring gathering voted applying"
        }
        for _, pushing, for_norm, _, for_decision, collecting in trainers:
            for _, measuring, _, voted, applying in shards:
                assert pushing.start < measuring.start < for_norm.end
                assert for_decision.start < voted.end
                assert voted.start < collecting.start
                assert applying.start < collecting.end


def test_a_full_file_stops_growing_and_training_goes_on(example, tmp_path):
    path = tmp_path / "timeline.json"
    path.write_text('[\n{"ph":')
    os.truncate(path, LIMIT_BYTES - 100)
    result = run(example, "--steps", str(STEPS), env={"STEPWELL_TIMELINE": str(path)})
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("limit of 256 MiB") == 2, "the trainer and its shard say so once"
    assert path.stat().st_size == LIMIT_BYTES - 100


def test_a_path_that_will_not_do_is_refused_at_the_start(example, tmp_path):
    notes = tmp_path / "notes.json"
    notes.write_text("[\n  1\n]\n")
    for path, cause in (
        (tmp_path / "absent" / "timeline.json", "No such file or directory"),
        (notes, "it holds something other than a timeline"),
    ):
        shard = run(SERVER, "--listen", "127.0.0.1:0", "--timeline", path)
        trainer = run(example, env={"STEPWELL_TIMELINE": str(path)})
        for result in (shard, trainer):
            assert result.returncode == 1
            assert f"cannot write a timeline to {path}: {cause}; give " in result.stderr
    assert notes.read_text() == "[\n  1\n]\n"
