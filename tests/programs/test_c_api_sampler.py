"""The sampler, gradients' weights and runs, as a caller of libstepwell sees them."""

import ctypes
import math
import os
from unittest import mock

import numpy as np
import pytest

from gpu import c_api
from gpu.reference_state import Tensor
from harness import LIBRARY, run

MODEL = (Tensor("weight", (300,)),)
LENGTH = 22


@pytest.fixture(scope="module")
def shards(lasting_cluster):
    return lasting_cluster(flags=["--early=both"])


@pytest.fixture
def start(new_trainers, shards, request):
    return lambda **options: new_trainers(shards, MODEL, job=request.node.name[:40], **options)


def refusal(function, *arguments):
    with pytest.raises(c_api.Error) as caught:
        function(*arguments)
    assert caught.value.args[0] == c_api.INVALID
    return caught.value.args[1]


# ---- The sampler. Each function that takes a rank runs in the trainers' process.


def set_sampler(rank, batch_size=4):
    rank.trainer.set_sampler(c_api.Sampler(length=LENGTH, batch_size=batch_size))


def next_batch(rank):
    while not (batch := rank.trainer.draw_batch(rank.trainer.report.data_epoch)):
        rank.trainer.sit_out(rank.arrays())
    return batch


def step_on_batch(rank):
    batch = next_batch(rank)
    rank.trainer.call("use_batch")
    rank.step()
    return batch


def read_cursor(rank):
    cursor = c_api.Cursor()
    rank.trainer.consolidate(c_api.CursorState(0, cursor))
    return cursor.as_dict()


def restore_cursor(rank, fields):
    state = c_api.CursorState(rank.trainer.report.step_count, fields and c_api.Cursor(**fields))
    rank.trainer.restore(rank.arrays(), state)


def train_one_epoch(rank):
    set_sampler(rank)
    report, batches, used = rank.trainer.report, [], []
    while report.data_epoch == 0:
        batches.append(step_on_batch(rank))
        used.append(report.samples_used)
    assert used == [8, 16, 0]
    firsts = [(0, 8, 16), (4, 12, 19)][report.rank]
    assert batches == [list(range(at, at + n)) for at, n in zip(firsts, (4, 4, 3), strict=True)]


def test_ranks_take_turns_and_split_the_last_row_evenly(start):
    start(trainers=2).apply_to_all(train_one_epoch)


def sit_out_beside_a_sampler(rank):
    report = rank.trainer.report
    if report.rank == 0:
        set_sampler(rank)
        assert step_on_batch(rank) == [0, 1, 2, 3]
        rank.trainer.set_sampler(None)
    seen = []
    while not seen or seen[-1] != (True, False):
        rank.trainer.sit_out(rank.arrays())
        seen.append((report.all_out, report.others_have_shares))
    assert seen[:-1] == ([(True, True), (False, True)] if report.rank else [])


def test_a_rank_that_is_done_learns_that_another_only_waited_for_its_share(start):
    start(trainers=2).apply_to_all(sit_out_beside_a_sampler)


def move_the_cursor(rank):
    assert read_cursor(rank)["length"] == 0
    set_sampler(rank)
    step_on_batch(rank)
    order = {"length": LENGTH, "seed": 0, "shuffle": False}
    assert read_cursor(rank) == {**order, "data_epoch": 0, "first": 0, "used": [0, 4]}

    # A restore with no cursor leaves the batches alone.
    assert next_batch(rank) == [4, 5, 6, 7]
    restore_cursor(rank, None)
    assert rank.trainer.draw_batch(0) == [8, 9, 10, 11]
    rank.trainer.call("use_batch")
    rank.step()
    assert read_cursor(rank)["used"] == [0, 8]

    cursor = {**order, "data_epoch": 2, "first": 44, "used": [45, 47, 48, 64]}
    restore_cursor(rank, cursor)
    assert read_cursor(rank) == cursor
    assert (rank.trainer.report.data_epoch, rank.trainer.report.samples_used) == (2, 18)
    assert "no batch is drawn" in refusal(rank.trainer.call, "use_batch")
    assert step_on_batch(rank) == [0, 3, 20, 21]
    assert rank.trainer.report.data_epoch == 3

    assert refusal(restore_cursor, rank, {**cursor, "used": [50, 45]})
    assert "list no earlier one" in refusal(restore_cursor, rank, {**cursor, "used": [0, 1]})
    assert read_cursor(rank)["data_epoch"] == 3


def test_the_cursor_is_consolidated_and_restored(start):
    start().apply(move_the_cursor)


def return_and_overlap(rank):
    trainer = rank.trainer
    set_sampler(rank)
    first, second = next_batch(rank), next_batch(rank)
    trainer.call("use_batch")
    trainer.call("return_batches", False)
    assert trainer.draw_batch(0) == second
    trainer.call("return_batches", True)
    assert trainer.draw_batch(0) == first
    trainer.call("use_batch")

    rank.backward()
    trainer.call("begin_step", ctypes.byref(rank.arrays()))
    assert "pending" in refusal(trainer.draw_batch, 0)
    trainer.call("wait_for", ctypes.c_size_t(0))
    assert trainer.report.samples_used == 4
    assert trainer.draw_batch(0) == second
    trainer.call("use_batch")
    trainer.call("wait_for", ctypes.c_size_t(1))
    rank.step()
    assert trainer.report.samples_used == 8

    # A batch that is returned never comes back larger than the caller now has room for.
    next_batch(rank)
    set_sampler(rank, batch_size=2)
    trainer.call("return_batches", False)
    assert next_batch(rank) == [8, 9]


def test_returned_batches_come_again_and_a_decided_step_need_not_be_over(start):
    start().apply(return_and_overlap)


def misuse(rank):
    trainer = rank.trainer
    assert "stepwell_set_sampler()" in refusal(trainer.draw_batch, 0)
    for length, batch_size, cause in [
        (0, 1, "from 1 to 2^48"),
        (2**48 + 1, 1, "from 1 to 2^48"),
        (1, 0, "from 1 to 2^24"),
        (1, 2**24 + 1, "from 1 to 2^24"),
    ]:
        sampler = c_api.Sampler(length=length, batch_size=batch_size)
        assert cause in refusal(trainer.set_sampler, sampler)
    set_sampler(rank)
    next_batch(rank)
    trainer.call("use_batch")
    assert "make that step" in refusal(trainer.set_sampler, c_api.Sampler(length=9, batch_size=1))

    rank.backward()
    for weight in (-1, math.nan, math.inf, 2.0**-41, 2.0**41):
        arrays = c_api.WeightedArrays(rank.arrays(), weight)
        assert "from 2^-40 to 2^40" in refusal(trainer.step, arrays)
        assert "from 2^-40 to 2^40" in refusal(trainer.clip, arrays, 1)
        assert "from 2^-40 to 2^40" in refusal(trainer.reduce, arrays, [None])
    arrays.weighted, arrays.gradient_weight = False, 3
    assert "set both" in refusal(trainer.step, arrays)
    rank.step()
    assert (trainer.report.step_count, trainer.report.samples_used) == (1, 4)


def test_a_bad_sampler_or_weight_is_refused_and_changes_nothing(start):
    start().apply(misuse)


# ---- The early push


def push_early_and_then_weigh(rank):
    trainer, report = rank.trainer, rank.trainer.report
    trainer.set_option("momentum", 0)
    trainer.set_option("lr", 1)
    rank.step()
    assert report.wants_early
    before = rank.weights["weight"].copy()
    rank.gradients = {"weight": np.full(300, [2, 6][report.rank], np.float32)}
    elements = ctypes.c_void_p(rank.gradients["weight"].ctypes.data)
    trainer.call("push_early", ctypes.c_size_t(0), elements)
    trainer.step(c_api.WeightedArrays(rank.arrays(), [1, 3][report.rank]))
    np.testing.assert_array_equal(rank.weights["weight"], before - 5)
    assert not report.wants_early
    rank.step()
    assert report.wants_early


def test_a_weight_takes_an_early_push_back(start):
    start(trainers=2, transport="grpc").apply_to_all(push_early_and_then_weigh)


# ---- Runs

UUID = "5f0c1d52-8a43-4e0b-9d57-3c1f6a2b7e90"
TORCHRUN = {"TORCHELASTIC_MAX_RESTARTS": "3", "TORCHELASTIC_RUN_ID": "none"}


def on_one_node(folder, attempt, nodes="1"):
    file = f"/tmp/attempt_logs/{folder}/attempt_{attempt}/0/error.json"
    return {**TORCHRUN, "GROUP_WORLD_SIZE": nodes, "TORCHELASTIC_ERROR_FILE": file}


def under_srun(step):
    return {**TORCHRUN, "SLURM_JOB_ID": "17", "SLURM_STEP_ID": step}


@pytest.mark.parametrize(
    ("first", "second", "resumes"),
    [
        ({"STEPWELL_RUN_ID": "a"}, {}, True),
        ({"STEPWELL_RUN_ID": "a"}, {"STEPWELL_RUN_ID": "b"}, False),
        ({"STEPWELL_RUN_ID": "a"}, {"STEPWELL_RESUME": "0"}, False),
        ({**TORCHRUN, "TORCHELASTIC_RUN_ID": UUID}, {}, True),
        ({"TORCHELASTIC_MAX_RESTARTS": "0", "TORCHELASTIC_RUN_ID": UUID}, {}, False),
        (TORCHRUN, {}, False),
        (on_one_node("a", 0), on_one_node("a", 1), True),
        (on_one_node("a", 0), on_one_node("b", 1), False),
        (on_one_node("a", 0, nodes="2"), {}, False),
        (under_srun("0"), {}, True),
        (under_srun("0"), under_srun("1"), False),
    ],
)
def test_a_trainer_resumes_only_a_job_of_its_own_run(
    example, shards, tmp_path, first, second, resumes
):
    env = {"STEPWELL_ADDRESS": shards.address, "STEPWELL_JOB": tmp_path.name, **first}
    assert run(example, "--steps", "1", env=env).returncode == 0
    result = run(example, "--steps", "2", env={**env, **second})
    assert (result.returncode == 0) == resumes, result.stderr
    assert ("of this same run" in result.stderr) == resumes
    assert shards.job(tmp_path.name)["step"] == (2 if resumes else 1)


def sweep(rank, library, address):
    with mock.patch.dict(os.environ, STEPWELL_RUN_ID="sweep"):
        trials = []
        for _ in range(2):
            trial = type(rank)(library, MODEL, (), rule="sgd", address=address, job="sweep")
            try:
                trial.trainer.join(trial.arrays())
                trial.step()
                trials.append(trial.trainer.report.step_count)
            except c_api.Error as error:
                trials.append(error.args[0])
            trial.trainer.close()
    return trials


def test_a_second_trial_in_one_process_does_not_resume_the_first(start, shards):
    assert start().apply(sweep, str(LIBRARY), shards.address) == [1, c_api.EXISTS]
