"""A job's last save holds the program's work, and the program is told of anything that it lacks."""

import contextlib
import copy
import re
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

import harness
import stepwell
from pytorch import ddp
from pytorch.custom_optimizers import Lion

SCRIPT = """
import os, shutil, torch, stepwell
model = torch.nn.Linear(2, 2)
optimizer = stepwell.ShardedOptimizer(model, torch.optim.SGD(model.parameters(), lr=0.1))
model(torch.ones(2)).sum().backward()
optimizer.step()
shutil.rmtree(storage := os.environ["STEPWELL_CHECKPOINT_STORAGE"])
open(storage, "w").close()
"""


@pytest.fixture(autouse=True)
def storage(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CHECKPOINT_STORAGE", str(tmp_path / "storage"))
    monkeypatch.setenv("STEPWELL_STOP_SECONDS", "0")
    monkeypatch.setenv("PYTHONPATH", harness.PYTHON_PATH)
    return tmp_path / "storage"


def resume(model=None, **keywords):
    model = model or torch.nn.Linear(2, 2)
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    return model, stepwell.ShardedOptimizer(model, sgd, resume=True, **keywords)


def train(model, optimizer, steps):
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    return model.weight.detach().clone()


def assert_resumes_with(weight, step):
    model, optimizer = resume()
    optimizer.close()
    assert optimizer.step_count == step
    assert torch.equal(model.weight, weight)


def test_close_raises_and_still_lets_go_of_the_model():
    names = {}
    exec(SCRIPT, names)
    with pytest.raises(stepwell.DataLoss, match="the last save failed"):
        names["optimizer"].close()
    names["optimizer"].close()
    names["model"](torch.ones(2)).sum().backward()


def test_a_program_that_never_closes_exits_with_1():
    result = harness.run(sys.executable, "-c", SCRIPT)
    assert (result.returncode, "the last save failed" in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize("scope", ["{}", "globals()"])
def test_a_forked_child_that_never_closes_exits_with_1(scope):
    script = f"""
import gc, multiprocessing, sys
def work():
    exec({SCRIPT!r}, {scope})
    gc.collect()
child = multiprocessing.get_context("fork").Process(target=work)
child.start()
child.join()
sys.exit(child.exitcode)
"""
    result = harness.run(sys.executable, "-c", script)
    assert (result.returncode, "the last save failed" in result.stderr) == (1, True), result.stderr


def test_a_second_optimizer_does_not_resume_over_the_first():
    model, optimizer = resume()
    train(model, optimizer, 2)
    optimizer.save_checkpoint()
    weight = train(model, optimizer, 2)
    with pytest.raises(stepwell.Invalid, match="already open in this process"):
        resume(model)
    resume(job="another")[1].close()
    optimizer.close()
    assert_resumes_with(weight, 4)


@pytest.mark.parametrize("mishap", ["removed", "truncated"])
def test_a_job_whose_checkpoint_is_lost_is_saved_again_at_the_end(storage, mishap):
    model, optimizer = resume()
    weight = train(model, optimizer, 2)
    optimizer.save_checkpoint()
    if mishap == "removed":
        shutil.rmtree(storage)
    else:
        next(storage.glob("*/*/shard-0.safetensors")).write_bytes(b"")
    optimizer.close()
    assert_resumes_with(weight, 2)


def test_an_exit_with_a_failure_leaves_swapped_weights_out():
    model, optimizer = resume()
    weight = train(model, optimizer, 2)
    model.weight.data.zero_()
    with pytest.raises(SystemExit), contextlib.closing(optimizer):
        sys.exit(143)
    assert_resumes_with(weight, 2)


def test_the_progress_of_steps_that_a_load_undoes_is_dropped():
    model, optimizer = resume()
    train(model, optimizer, 2)
    earlier = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, 2)
    optimizer.save_checkpoint(extra=b"step 4")
    optimizer.load_state_dict(earlier)
    assert optimizer.progress is None
    optimizer.close()
    _, optimizer = resume()
    optimizer.close()
    assert (optimizer.step_count, optimizer.progress) == (2, None)


# ---- Edits of the trained weights that only a close brings

SWAP = """
import contextlib, signal, sys, torch, stepwell
def swap_in_other_weights():
    model = torch.nn.Linear(2, 2)
    model.register_buffer("statistic", torch.ones(()))
    model.weight.data.zero_()
    optimizer = stepwell.ShardedOptimizer(model, torch.optim.SGD(model.parameters(), lr=1.0))
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    model.weight.data.fill_(7.0)
    model.statistic.fill_(7.0)
    return optimizer
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
optimizer = swap_in_other_weights()
"""
ENDINGS = {
    "a signal handler exits": "signal.raise_signal(signal.SIGTERM)",
    "an interrupt is swallowed": "with contextlib.suppress(KeyboardInterrupt): "
    "signal.raise_signal(signal.SIGINT)",
    "the optimizer is collected": "del optimizer",
    "an exit with 0 closes": "with contextlib.closing(optimizer): sys.exit()",
}


# Each case imports torch in a new process, so the quick run has only the first two.
@pytest.mark.parametrize(
    "ending",
    [
        *list(ENDINGS)[:2],
        *(pytest.param(each, marks=pytest.mark.long) for each in list(ENDINGS)[2:]),
    ],
)
def test_a_script_that_ends_during_a_swap_resumes_from_its_last_step(ending):
    result = harness.run(sys.executable, "-c", SWAP + ENDINGS[ending])
    model = torch.nn.Linear(2, 2)
    model.register_buffer("statistic", torch.zeros(()))
    resume(model)[1].close()
    assert (model.weight.unique().tolist(), model.statistic.item()) == ([-1], 1)
    assert "the job does not get the edit of weight" in result.stderr


def named_checkpoint(warnings):
    """Return the id of the checkpoint that a close has said holds the last step's weights."""
    (found,) = re.findall(r"checkpoint (\d+) holds the weights of step", warnings)
    return found


def exported_weight(storage, checkpoint):
    output = storage.parent / "exported"
    flags = ["--checkpoint-storage", storage, "--checkpoint", str(checkpoint), "--output", output]
    exported = harness.run(harness.CLI, "export", *flags)
    assert exported.returncode == 0, exported.stderr
    return load_file(output)["weight"]


def test_close_saves_the_trained_weights_before_it_stores_an_edit(storage, caplog):
    model, optimizer = resume()
    trained = train(model, optimizer, 2)
    model.weight.data.fill_(7.0)
    optimizer.close()
    assert_resumes_with(model.weight, 2)
    assert torch.equal(exported_weight(storage, named_checkpoint(caplog.text)), trained)


def test_close_names_the_scripts_own_checkpoint_and_retention_keeps_it(storage, caplog):
    model, optimizer = resume()
    trained = train(model, optimizer, 2)
    saved = optimizer.save_checkpoint()
    model.weight.data.fill_(7.0)
    optimizer.close()
    assert named_checkpoint(caplog.text) == str(saved)
    assert torch.equal(exported_weight(storage, saved), trained)
    assert_resumes_with(model.weight, 2)


@pytest.mark.parametrize("change", ["step", "overlapped step", "store", "load", "push"])
def test_close_saves_again_if_the_job_has_changed_since_its_checkpoint(change, storage, caplog):
    model, optimizer = resume(overlap_forward=change == "overlapped step")
    trained = train(model, optimizer, 2)
    if change == "store":
        model.weight.data.fill_(3.0)
    saved = optimizer.save_checkpoint()
    if change == "store":
        model.weight.data.copy_(trained)  # The close stores this weight again.
    elif change == "load":
        state = optimizer.state_dict()
        optimizer.load_state_dict(state)
    elif change == "push":
        model.weight.data.fill_(3.0)
        optimizer.push_weights()
    else:
        train(model, optimizer, 1)
    expected = model.state_dict()["weight"].clone()
    model.bias.data.fill_(7.0)
    optimizer.close()
    assert int(named_checkpoint(caplog.text)) > saved
    assert torch.equal(exported_weight(storage, named_checkpoint(caplog.text)), expected)


@pytest.mark.parametrize("count", [0, 1])
def test_close_leaves_an_edit_out_if_retention_would_remove_the_trained_weights(
    count, storage, tmp_path, monkeypatch, caplog
):
    config = tmp_path / "storage.yaml"
    config.write_text(f"type: shared_fs\nhost_path: '{storage}'\nsave_trial_latest: {count}\n")
    monkeypatch.setenv("STEPWELL_CHECKPOINT_STORAGE", str(config))
    model, optimizer = resume()
    trained = train(model, optimizer, 2)
    optimizer.save_checkpoint()
    model.weight.data.fill_(7.0)
    optimizer.close()
    assert_resumes_with(trained, 2)
    assert re.search(
        r"does not get the edit of weight.*save_trial_latest.*push_weights", caplog.text
    )


def test_a_model_that_is_converted_during_a_swap_leaves_its_buffers_out_too():
    model = torch.nn.Linear(2, 2)
    model.register_buffer("statistic", torch.ones(()))
    reader = copy.deepcopy(model)
    _, optimizer = resume(model)
    trained = train(model, optimizer, 2)
    model.weight.data.fill_(7.0)
    model.statistic.fill_(7.0)
    model.half()
    optimizer.close()
    resume(reader)[1].close()
    assert (torch.equal(reader.weight, trained), reader.statistic.item()) == (True, 1)


def test_close_leaves_an_edit_out_if_the_trained_weights_cannot_be_saved(cluster, storage, caplog):
    started = cluster(flags=["--checkpoint-storage", str(storage)])
    model, optimizer = resume(address=started.address, job="run")
    trained = train(model, optimizer, 2)
    model.weight.data.fill_(7.0)
    shutil.rmtree(storage)
    storage.touch()
    optimizer.close()
    storage.unlink()
    stepwell.pull_weights(model, started.address, "run")
    assert torch.equal(model.weight, trained)
    assert "the job does not get the edit of weight" in caplog.text


def swap_and_close(run, pushes):
    """Return the model's values before and after a swap, and the job's after the close."""
    model, reader = (ddp.network(torch.nn.BatchNorm1d(96)) for _ in range(2))
    _, optimizer = run.wrap(model, ddp.sgd(model.parameters()))
    run.loss(model, 0).backward()
    optimizer.step()
    trained = ddp.values(model)
    model[0].weight.data.fill_(7.0)
    model[1].running_mean.fill_(7.0)
    swapped = ddp.values(model)
    if pushes:
        optimizer.push_weights()
    optimizer.close()
    return trained, swapped, run.read_job(model, reader)


@pytest.fixture
def address_with_no_storage(shared, monkeypatch):
    monkeypatch.delenv("STEPWELL_CHECKPOINT_STORAGE")
    return shared(2).address


@pytest.mark.parametrize("pushes", [False, True])
def test_with_no_storage_only_a_push_replaces_the_trained_weights(
    pushes, address_with_no_storage, job, caplog
):
    model, optimizer = resume(address=address_with_no_storage, job=job)
    trained = train(model, optimizer, 2)
    model.weight.data.fill_(7.0)
    if pushes:
        optimizer.push_weights()
    optimizer.close()
    stepwell.pull_weights(reader := torch.nn.Linear(2, 2), address_with_no_storage, job)
    assert torch.equal(reader.weight, torch.full((2, 2), 7.0) if pushes else trained)
    warnings = re.findall(r"edit of weight.*no --checkpoint-storage.*push_weights", caplog.text)
    assert len(warnings) == (0 if pushes else 1)


@pytest.mark.parametrize("fault", ["checkpoint-storage", "give a string"])
def test_a_save_that_is_refused_leaves_swapped_weights_out(
    fault, address_with_no_storage, ranks, job
):
    has_storage = fault != "checkpoint-storage"
    address = ranks.address if has_storage else address_with_no_storage
    model, optimizer = resume(address=address, job=job)
    with contextlib.closing(optimizer):
        trained = train(model, optimizer, 2)
        model.weight.data.fill_(7.0)
        with pytest.raises(stepwell.Error, match=fault):
            optimizer.save_checkpoint(trial=7 if has_storage else None)
        stepwell.pull_weights(reader := torch.nn.Linear(2, 2), address, job)
    assert torch.equal(reader.weight, trained)


@pytest.mark.parametrize("pushes", [False, True])
def test_with_no_storage_several_ranks_need_a_push_too(pushes, address_with_no_storage, ranks):
    first, second = ranks.try_stepwell(swap_and_close, pushes, address=address_with_no_storage)
    trained, swapped, job = first.result
    torch.testing.assert_close(job, swapped if pushes else trained, rtol=0, atol=0)
    warnings = first.warnings + second.warnings
    assert ["push_weights()" in each for each in warnings] == ([] if pushes else [True])


@pytest.mark.parametrize("case", ["private", "private, failing", "no step", "saved already"])
def test_close_is_silent_about_an_edit_that_puts_no_work_at_risk(case, monkeypatch, caplog):
    if case.startswith("private"):
        monkeypatch.delenv("STEPWELL_CHECKPOINT_STORAGE")
    model = torch.nn.Linear(2, 2)
    optimizer = stepwell.ShardedOptimizer(model, torch.optim.SGD(model.parameters(), lr=0.1))
    train(model, optimizer, 0 if case == "no step" else 2)
    model.weight.data.fill_(7.0)
    if case == "saved already":
        optimizer.save_checkpoint()
    if case == "private, failing":
        monkeypatch.setattr(sys, "last_value", ZeroDivisionError(), raising=False)
    optimizer.close()
    assert "edit" not in caplog.text
    assert model.weight.unique().tolist() == [7]


def close_in_turn_after_an_edit(run, first):
    model = ddp.network()
    _, optimizer = run.wrap(model, ddp.sgd(model.parameters()))
    run.loss(model, 0).backward()
    optimizer.step()
    trained = ddp.values(model)
    model[0].weight.data.fill_(7.0)
    for rank in (first, 1 - first):
        if run.rank == rank:
            optimizer.close()
        torch.distributed.barrier()
    return run.job, trained, run.read_job(model, ddp.network())


@pytest.mark.parametrize("first", [0, 1])
def test_several_ranks_save_the_trained_weights_once(first, ranks, tmp_path):
    outcomes = ranks.try_stepwell(close_in_turn_after_an_edit, first)
    job, trained, last = outcomes[0].result
    assert last["0.weight"].unique().tolist() == [7]
    checkpoint = named_checkpoint(str([outcome.warnings for outcome in outcomes]))
    flags = ["--address", ranks.address, "--job", job, "--checkpoint", checkpoint]
    exported = harness.run(harness.CLI, "export", *flags, "--output", tmp_path / "exported")
    assert exported.returncode == 0, exported.stderr
    torch.testing.assert_close(load_file(tmp_path / "exported"), trained, rtol=0, atol=0)


def swap_and_close_in_turn(run, first, case):
    """Return the model's values before and after a swap, and the job's once both ranks are gone."""

    def network():
        model = ddp.network(torch.nn.BatchNorm1d(96))
        model[0].bias.requires_grad_(False)
        return model

    model = network()
    trainable = [each for each in model.parameters() if each.requires_grad]
    _, optimizer = run.wrap(model, ddp.sgd(trainable))
    run.loss(model, 0).backward()
    optimizer.step()
    trained = ddp.values(model)
    if run.rank == 0 or case != "rank 0 swaps":
        model[0].weight.data.fill_(7.0)
    if case != "all swap only weights" and (run.rank == 0 or case.startswith("all swap")):
        model[0].bias.data.fill_(7.0)
        model[1].running_mean.fill_(7.0 + run.rank)
    swapped = ddp.values(model)
    for rank in (first, 1 - first):
        if run.rank == rank == 1 and case == "all swap, rank 1 exits":
            with contextlib.suppress(SystemExit), contextlib.closing(optimizer):
                sys.exit()
        elif run.rank == rank:
            optimizer.close()
        torch.distributed.barrier()
    return trained, swapped, run.read_job(model, network())


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("case", ["rank 0 swaps", "rank 0 swaps more", "all swap, rank 1 exits"])
def test_buffers_and_frozen_parameters_stay_out_with_declined_weights(case, first, ranks):
    (trained, _, job), _ = ranks.under_stepwell(swap_and_close_in_turn, first, case)
    torch.testing.assert_close(job, trained, rtol=0, atol=0)


@pytest.mark.parametrize("first", [0, 1])
def test_a_swap_on_every_rank_is_stored_whole_from_the_last_to_close(first, ranks):
    results = ranks.under_stepwell(swap_and_close_in_turn, first, "all swap")
    _, swapped, job = results[1 - first]
    for name in ("0.weight", "0.bias", "1.running_mean"):
        assert torch.equal(job[name], swapped[name])


@pytest.mark.parametrize("first", [0, 1])
def test_buffers_that_differ_by_rank_do_not_keep_an_edit_of_weights_out(first, ranks):
    (_, swapped, job), _ = ranks.under_stepwell(
        swap_and_close_in_turn, first, "all swap only weights"
    )
    torch.testing.assert_close(job, swapped, rtol=0, atol=0)


def swap_on_one_rank_with_a_backup_in_the_state(run, swapping):
    model = ddp.network()
    _, optimizer = run.wrap(model, Lion(model.parameters()))
    run.loss(model, 0).backward()
    optimizer.step()
    trained = ddp.values(model)
    if run.rank == swapping:
        optimizer.state[model[0].weight]["backup"] = trained["0.weight"]
        model[0].weight.data.fill_(7.0)
    optimizer.close()
    return trained, run.read_job(model, ddp.network())


@pytest.mark.parametrize("swapping", [0, 1])
def test_a_change_of_the_trainers_state_does_not_bring_declined_weights_in(swapping, ranks):
    (trained, job), _ = ranks.under_stepwell(swap_on_one_rank_with_a_backup_in_the_state, swapping)
    torch.testing.assert_close(job, trained, rtol=0, atol=0)


def edit_frozen_then_step_then_edit_trained(run):
    model = ddp.network()
    model.requires_grad_(False)
    model[0].weight.requires_grad_(True)
    _, optimizer = run.wrap(model, ddp.sgd([model[0].weight]), weight_dtype=torch.bfloat16)
    model[0].bias.data.fill_(0.1)
    run.loss(model, 0).backward()
    optimizer.step()
    model[0].weight.data.fill_(7.0)
    optimizer.close()
    return run.read_job(model, ddp.network())["0.weight"].unique().tolist()


def test_an_earlier_edit_of_a_frozen_parameter_does_not_keep_the_last_edit_out(ranks):
    assert ranks.under_stepwell(edit_frozen_then_step_then_edit_trained) == [[7], [7]]


def train_two_ranks(run):
    ddp.train(run, make=lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    return run.job


def test_a_lone_trainer_can_edit_a_job_that_two_ranks_trained(ranks):
    job, _ = ranks.under_stepwell(train_two_ranks)
    model, reader = ddp.network(), ddp.network()
    _, optimizer = resume(model, address=ranks.address, job=job)
    model[0].weight.data.fill_(7.0)
    optimizer.close()
    stepwell.pull_weights(reader, ranks.address, job)
    assert reader[0].weight.unique().tolist() == [7]
