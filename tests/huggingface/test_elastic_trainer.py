"""A Trainer with min_trainers loses no sample, log, evaluation or save to a lost trainer.

Each test runs in one process that has imported transformers, and forks its ranks from there.
"""

import itertools
import os
import signal
from pathlib import Path

import pytest
import torch

import harness
from pytorch import samples
from pytorch.hosted_ranks import on_ranks, start_host


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with start_host(tmp_path_factory.mktemp("elastic"), "huggingface.elastic_kit") as run:
        yield run


@pytest.fixture
def address(shared):
    return shared(2).address


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.long)])
@on_ranks(0)
def test_rank_zero_is_killed_and_comes_back(kit, address, job, workers):
    run = kit.Run(address, job, 3, dataloader_num_workers=workers)
    first, *others = run.start_all({0: [("clipped", 1)], 1: [("stepped", 3)]})
    kit.kill_at_pause(first)
    others[0].wait_for_pause()
    # It asks for a checkpoint that does not exist, and that it does not need.
    again = run.start_alone(0, pauses=[("joined", None)], resume=True)
    again.wait_for_pause()
    for rank in again, others[0]:
        rank.proceed()
    results = [rank.result() for rank in (again, *others)]

    steps, losses = kit.assert_is_a_replay(run, results, itertools.repeat(3))
    assert [sorted(step) for step in steps[:3]] == [[0, 1, 2], [1, 2], [1, 2]]
    assert any(0 in step for step in steps[3:])
    kit.assert_losses(results, losses)
    loggers = [(entry["logged"], entry["rank"]) for entry in run.read_journal("logged")]
    assert loggers == [(1, 0), *((step, 1) for step in range(2, len(steps) + 1))]
    assert [result.is_chief for result in results] == [False, True, False]
    draws = [entry["random"] for entry in run.read_journal("random")]
    assert len(set(draws)) == len(draws)


@on_ranks(0)
def test_evaluations_saves_and_early_stopping_outlive_each_chief(kit, address, job):
    run = kit.Run(
        address,
        job,
        4,
        num_train_epochs=10,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="steps",
        save_steps=2,
        save_total_limit=2,
        load_best_model_at_end=True,
        metric_for_best_model="score",
    )
    options = {"patience": 2, "scores": {2: 1.0, 4: 3.0, 6: 2.0, 8: 2.0}}
    pauses = {0: [("saving", 4)], 1: [("evaluating", 8)], 2: [("saving the model", None)]}
    ranks = run.start_all({**pauses, 3: [("trained", None)]}, **options)
    ranks[0].wait_for_pause()
    assert [each.name for each in run.output.glob("checkpoint-*")] == ["checkpoint-2"]
    ranks[0].kill()
    kit.kill_at_pause(ranks[1])
    ranks[2].wait_for_pause()
    (run.output / "model.safetensors").write_bytes(b"half")
    ranks[3].wait_for_pause()
    ranks[3].proceed()
    ranks[2].kill()
    survivor = ranks[3].result()

    assert survivor.state.global_step == 8
    assert survivor.evaluations == list(kit.logged(survivor, "eval_score")) == [2, 4, 6, 8]
    assert survivor.state.best_model_checkpoint == str(run.output / "checkpoint-4")
    folders = sorted(each.name for each in run.output.iterdir() if each.is_dir())
    assert folders == ["checkpoint-4", "checkpoint-8"]
    kit.assert_same(run.load_weights(), run.load_weights("checkpoint-4"))

    # A rank that is restarted only now trains nothing, and leaves the output alone.
    written = (run.output / "model.safetensors").stat().st_mtime_ns
    late = run.start_alone(2, **options).result()
    assert (run.output / "model.safetensors").stat().st_mtime_ns == written
    kit.assert_same(late.weights, survivor.weights)
    assert late.state.log_history[:-1] == survivor.state.log_history[:-1]


@on_ranks(0)
def test_a_loss_that_died_with_its_trainer_is_not_logged_as_zero(kit, address, job):
    run = kit.Run(address, job, 1, max_steps=4, save_strategy="steps", save_steps=2)
    for step in 2, 4:
        kit.kill_at_pause(run.start_alone(0, pauses=[("saving", step)]))
    result = run.start_alone(0).result()

    _, losses = kit.replay(run.find_steps(), [kit.RATE * left / 4 for left in (4, 3, 2, 1)])
    assert kit.logged(result, "loss") == pytest.approx({1: losses[0], 3: losses[2]})
    # Step 3's loss stands for step 2's, and the mean of the three for step 4's.
    assert kit.logged(result, "train_loss") == pytest.approx({4: (losses[0] + 2 * losses[2]) / 3})


@on_ranks(0)
def test_a_checkpoint_resumes_in_a_new_job_with_fewer_trainers(kit, address, job):
    run = kit.Run(address, job, 3, save_strategy="steps", save_steps=2)
    ranks = run.start_all({0: [("clipped", 2)]})
    ranks[0].wait_for_pause()
    for rank in reversed(ranks):
        rank.kill()

    run = kit.Run(address, f"{job}-again", 2, min_trainers=2, save_strategy="epoch")
    results = [rank.result() for rank in run.start_all(resume=True)]
    kit.assert_is_a_replay(run, results, itertools.chain([3, 3], itertools.repeat(2)))
    # The job cannot make a round with one trainer, and this one needs none.
    kit.assert_same(run.start_alone(1, resume=True).result().weights, results[0].weights)


@on_ranks(0)
def test_lora_goes_on_from_a_checkpoint_and_through_a_kill(kit, address, job):
    run = kit.Run(address, job, 1, save_strategy="steps", save_steps=2)
    kit.kill_at_pause(run.start_alone(0, lora=True, pauses=[("clipped", 2)]))

    run = kit.Run(address, f"{job}-again", 2)
    pauses = {0: [("clipped", 3)], 1: [("stepped", 5)]}
    first, second = run.start_all(pauses, lora=True, resume=True)
    kit.kill_at_pause(first)
    second.wait_for_pause()
    again = run.start_alone(0, lora=True, resume=True, pauses=[("joined", None)])
    again.wait_for_pause()
    for rank in again, second:
        rank.proceed()
    results = [again.result(), second.result()]
    sizes = itertools.chain([1, 1], itertools.repeat(2))
    steps, _ = kit.assert_is_a_replay(run, results, sizes, lora=True)
    assert any(0 in step for step in steps[5:])


@on_ranks(0)
def test_trls_sft_trainer_survives_the_kill_of_rank_zero(kit, address, job):
    run = kit.Run(address, job, 2, save_strategy="epoch")
    first, second = run.start_all({0: [("clipped", 2)]}, make=kit.make_sft_trainer)
    kit.kill_at_pause(first)
    results = [second.result()]
    _, losses = kit.assert_is_a_replay(run, results, itertools.repeat(2))
    kit.assert_losses(results, losses)


@on_ranks(0)
def test_a_run_ends_with_fewer_than_min_trainers_once_its_last_step_is_made(kit, address, job):
    run = kit.Run(address, job, 2, min_trainers=2, max_steps=1, save_strategy="steps")
    chief, other = run.start_all({0: [("saving", 1)]})
    chief.wait_for_pause()
    chief.kill()
    kit.assert_same(other.result().weights, run.load_weights("checkpoint-1"))


@on_ranks(0)
def test_a_rollback_takes_the_schedule_and_the_logs_back_too(kit, job):
    shards = harness.Cluster(Path.cwd(), flags=["--checkpoint-storage", "storage"])
    kit.at_exit(shards.stop)
    shards.start()
    run = kit.Run(shards.address, job, 2)
    ranks = run.start_all({0: [("clipped", 2), ("clipped", 7)]})
    ranks[0].wait_for_pause()
    saved = shards.cli("checkpoint", "save", "--job", job)
    assert saved.returncode == 0, saved.stderr
    ranks[0].proceed()
    ranks[0].wait_for_pause()
    shards.processes[0].kill()
    shards.start(shards.address)
    ranks[0].proceed()
    results = [rank.result() for rank in ranks]

    steps, _ = kit.assert_is_a_replay(run, results, itertools.repeat(2))
    assert [entry["logged"] for entry in run.read_journal("logged")].count(5) == 2
    assert [entry["step"] for entry in results[1].state.log_history[:-1]] == list(
        range(1, len(steps) + 1)
    )


@pytest.mark.long
@on_ranks(0)
def test_a_chief_that_freezes_is_replaced_and_then_trains_on(kit, job):
    shards = harness.Cluster(Path.cwd(), flags=["--lease", "3"])
    kit.at_exit(shards.stop)
    shards.start()
    run = kit.Run(shards.address, job, 2, save_strategy="steps", save_steps=2)
    first, second = run.start_all({0: [("saving", 2), ("stepped", 5)], 1: [("stepped", 5)]})
    first.wait_for_pause()
    os.kill(first.pid, signal.SIGSTOP)
    second.wait_for_pause()
    os.kill(first.pid, signal.SIGCONT)
    first.proceed()
    first.wait_for_pause()
    for rank in first, second:
        rank.proceed()
    results = [first.result(), second.result()]

    steps, losses = kit.assert_is_a_replay(run, results, itertools.repeat(2))
    kit.assert_losses(results, losses)
    assert [result.is_chief for result in results] == [False, True]
    assert [sorted(steps[index]) for index in (1, 2, -2)] == [[0, 1], [1], [0, 1]]


@on_ranks(0)
def test_a_stock_checkpoint_goes_on_from_the_start_of_its_epoch(kit, address, job):
    checkpoint = Path.cwd() / "stock" / "checkpoint-18"
    run = kit.Run(address, job, 2)
    run.start(kit.train_stock, Path.cwd()).result()
    ranks = run.start_all(resume=checkpoint)
    results = [rank.result() for rank in ranks]
    assert "that epoch begins again" in results[0].log

    steps = run.find_steps()
    kit.assert_whole_epochs(steps, epochs=1)
    rates = [kit.RATE * (6 - step) / 12 for step in range(6)]
    kit.assert_same(run.load_weights(), kit.replay(steps, rates, checkpoint)[0], 1e-5)
    assert list(kit.logged(results[1], "loss")) == list(range(1, 25))


@on_ranks(0)
def test_max_steps_counts_steps_and_the_loss_is_that_of_all_trainers(kit, address, job):
    """Five reports take more than one round, and the epoch's last step has one sitting out."""
    run = kit.Run(
        address, job, 5, max_steps=4, per_device_train_batch_size=3, gradient_accumulation_steps=3
    )
    ranks = run.start_all({4: [("clipped", 2)]})
    kit.kill_at_pause(ranks.pop())
    results = [rank.result() for rank in ranks]

    steps = run.find_steps()
    assert [len(step) for step in steps] == [5, 1, 4, 4]
    kit.assert_whole_epochs(steps)
    weights, losses = kit.replay(steps, [kit.RATE * (4 - step) / 4 for step in range(4)])
    kit.assert_same(run.load_weights(), weights, 1e-5)
    kit.assert_losses(results, losses)


# Three trainers take 45 of an epoch's 46 samples at once, so two of them sit the next step out.
WITH_SITTING_OUT = {
    "per_device_train_batch_size": 15,
    "gradient_accumulation_steps": 1,
    "lr_scheduler_type": "constant",
    "num_train_epochs": 4,
}


@on_ranks(0)
def test_a_schedule_free_optimizer_steps_on_after_each_evaluation(kit, address, job):
    arguments = {"optim": "schedule_free_adamw", "eval_strategy": "steps", **WITH_SITTING_OUT}
    run = kit.Run(address, job, 3, **arguments)
    first, *others = run.start_all({0: [("evaluating", 3)], 1: [("stepped", 4)]})
    kit.kill_at_pause(first)
    others[0].wait_for_pause()
    again = run.start_alone(0, pauses=[("joined", None)])
    again.wait_for_pause()
    for rank in again, others[0]:
        rank.proceed()
    results = [rank.result() for rank in (again, *others)]

    steps = run.find_steps()
    kit.assert_whole_epochs(steps, epochs=4)
    weights, _ = kit.replay(steps, [kit.RATE] * len(steps), kind=kit.AdamWScheduleFree)
    for result in results:
        kit.assert_same(result.weights, weights, 1e-5)


@on_ranks(0)
def test_a_scaler_skips_one_step_and_holds_for_trainers_that_sit_out(kit, address, job):
    run = kit.Run(address, job, 3, logging_strategy="no", **WITH_SITTING_OUT)
    results = [rank.result() for rank in run.start_all(make=kit.make_scaling_trainer)]
    steps = run.find_steps()
    kit.assert_whole_epochs(steps, epochs=4)
    weights, _ = kit.replay(steps[1:], [kit.RATE] * len(steps[1:]))
    for result in results:
        kit.assert_same(result.weights, weights, 1e-5)


@on_ranks(0)
def test_a_newcomer_gets_the_rate_that_evaluations_have_decided(kit, address, job):
    run = kit.Run(
        address,
        job,
        2,
        eval_strategy="steps",
        eval_on_start=True,
        metric_for_best_model="score",
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs={"patience": 0, "factor": 0.5},
        max_steps=6,
    )
    scores = [0.0, 1.0, 2.0, 1.0, 2.0, 0.0, 0.0]
    first, second = run.start_all({0: [("clipped", 2)], 1: [("stepped", 3)]}, scores=scores)
    kit.kill_at_pause(first)
    second.wait_for_pause()
    again = run.start_alone(0, pauses=[("joined", None)], scores=scores)
    again.wait_for_pause()
    second.kill()
    again.proceed()
    result = again.result()
    assert kit.logged(result, "eval_score") == dict(enumerate(scores))
    # The only trainer of step 3 died before it could report, so that step has no entry.
    rates = {step: kit.RATE / divisor for step, divisor in {1: 1, 2: 1, 4: 4, 5: 8, 6: 8}.items()}
    assert kit.logged(result, "learning_rate") == rates


@on_ranks(0)
def test_no_rank_leaves_the_process_group_while_another_is_forming_it(kit, address, job):
    run = kit.Run(address, job, 2, min_trainers=2, max_steps=1)
    ranks = run.start_all(make=kit.make_late_trainer)
    assert [rank.result().state.global_step for rank in reversed(ranks)] == [1, 1]


@on_ranks(0)
def test_uneven_batches_are_weighted_by_their_samples(kit, address, job):
    run = kit.Run(address, job, 2, optim="sgd", max_grad_norm=0, num_train_epochs=1)
    model, data = kit.make_regression()
    model(**data)["loss"].backward()
    torch.optim.SGD(model.parameters(), lr=kit.RATE).step()
    for rank in run.start_all(function=kit.train_regression):
        kit.assert_same(rank.result(), model.state_dict(), 1e-7)


@on_ranks(0)
def test_what_cannot_hold_is_refused_by_name(kit, address, job):
    run = kit.Run(address, job, 1)
    run.start_alone(0, function=kit.try_refused).result()


@on_ranks(0)
def test_the_sample_of_the_docs_runs(kit):
    (block,) = [each for each in samples.find_blocks() if each.page == "elastic-trainer.md"]
    names = {"model": kit.make_model(), "dataset": kit.SAMPLES, "collator": kit.collate}
    exec(block.code, names)
    assert names["trainer"].state.epoch == 1
    saved = type(names["model"]).from_pretrained("out")
    kit.assert_same(saved.state_dict(), names["model"].state_dict())


@on_ranks(0)
def test_a_frozen_chief_does_not_replace_its_successors_checkpoint(kit):
    from stepwell.transformers._saves import write_folder

    target = Path.cwd() / "output" / "checkpoint-1"

    def write(staged, name):
        staged.mkdir(parents=True, exist_ok=True)
        (staged / name).touch()

    def write_with_a_freeze(staged):
        write(staged, "first half")
        assert write_folder(target, lambda theirs: write(theirs, "whole"))
        write(staged, "second half")

    assert not write_folder(target, write_with_a_freeze)
    assert sorted(target.parent.rglob("*")) == [target, target / "whole"]


@on_ranks(0)
def test_a_checkpoint_keeps_the_files_that_the_script_has_put_in_its_folder(kit):
    from stepwell.transformers._saves import write_folder

    target = Path.cwd() / "output" / "checkpoint-1"

    def write(staged):
        for folder, names in (target, ["weights", "predictions"]), (staged, ["weights"]):
            folder.mkdir()
            for name in names:
                (folder / name).write_text("new" if folder == staged else "old")

    assert write_folder(target, write)
    found = {each.name: each.read_text() for each in target.iterdir()}
    assert found == {"weights": "new", "predictions": "old"}
