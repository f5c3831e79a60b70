"""StepwellStrategy gives what Lightning's `ddp` strategy gives, and cleans up after itself."""

import copy
import gc
import json
import logging
import multiprocessing
import os
import pickle
import re
import runpy
import signal
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from schedulefree import AdamWScheduleFree
from torch.testing import assert_close

import harness
import stepwell
from pytorch.custom_optimizers import Lamb
from pytorch.hosted_ranks import on_ranks, start_host


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with start_host(tmp_path_factory.mktemp("lightning"), "pytorch.lightning_kit") as run:
        yield run


@pytest.fixture
def address(shared):
    return shared(2).address


def jobs_named(job, address):
    status = json.loads(harness.run(harness.CLI, "status", "--json", "--address", address).stdout)
    return sorted(each["name"] for each in status["jobs"] if each["name"].startswith(job))


@on_ranks(2)
def test_accumulation_clipping_buffers_and_metrics_match(kit):
    plain, _ = kit.fit_both()
    actual, expected = kit.fit_both(accumulate_grad_batches=2, gradient_clip_val=0.1)
    assert (plain.global_step, actual.global_step) == (6, 4)
    assert_close(actual.callback_metrics, expected.callback_metrics)
    actual, expected = kit.fit_both(lambda: kit.Net(norm=True), limit_val_batches=2)
    assert_close(actual.callback_metrics, expected.callback_metrics)
    assert set(actual.callback_metrics) == {"loss", "checked"}


@on_ranks(2)
def test_schedulers_stay_bound_and_their_rates_are_logged_as_before(kit):
    class Plateau(kit.Net):
        def configure_optimizers(self):
            optimizer = self.make_optimizer(self.parameters())
            # No loss improves this much, so every epoch but the first cuts the rate.
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
                optimizer, factor=0.5, patience=0, threshold=0.9
            )
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "loss"}

    def look(trainer):
        (optimizer,), (config,) = trainer.optimizers, trainer.lr_scheduler_configs
        assert config.scheduler.optimizer is optimizer

    watchers = [kit.callbacks.LearningRateMonitor(), kit.during_fit(look)]
    actual, expected = kit.fit_both(Plateau, max_epochs=4, callbacks=watchers, logger=True)
    rates = {"lr-AdamW": [0.05, 0.05, 0.025, 0.0125]}
    assert actual.callbacks[0].lrs == expected.callbacks[0].lrs == rates
    look(actual)


@on_ranks(2)
def test_mixed_precision_matches_and_every_rank_keeps_the_same_scale(kit):
    kit.fit_both(precision="bf16-mixed", gradient_clip_val=0.1)
    for flags in ({}, {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}):
        actual, expected = kit.fit_both(kit.Overflowing, plugins=kit.scaled_precision(), **flags)
        assert actual.precision_plugin.state_dict() == expected.precision_plugin.state_dict()
        seen, wanted = (trainer.lightning_module.notes for trainer in (actual, expected))
        assert [step for step, mean in enumerate(seen) if not mean.isfinite().all()] == [1]
        assert_close(seen[2:], wanted[2:])


@on_ranks(1)
def test_a_batch_with_no_loss_leaves_the_scaler_ready_for_the_next(kit):
    class Skipping(kit.Net):
        def training_step(self, batch, index):
            return None if index == 1 else self.loss(batch)

        def configure_optimizers(self):
            return self.make_optimizer(self.parameters())

    # Only a gradient that was left scaled would reach this limit.
    flags = {
        "gradient_clip_val": 10,
        "accumulate_grad_batches": 2,
        "use_distributed_sampler": False,
    }
    actual, expected = (
        kit.fit(strategy, Skipping(), plugins=kit.scaled_precision(), **flags)
        for strategy in (kit.ours(), "auto")
    )
    kit.assert_same_weights(actual, expected)


@on_ranks(2)
def test_layers_are_converted_for_shared_statistics_before_the_job_is_made(kit):
    kit.fit_both(lambda: kit.Net(norm=True), plugins=kit.ShareStatistics())

    def look(trainer):
        assert isinstance(trainer.lightning_module.body[1], torch.nn.SyncBatchNorm)

    # On a CPU, torch's own layer runs only in evaluation mode, and DDP refuses it even then.
    frozen = [kit.Net(norm=True).eval() for _ in range(2)]
    actual = kit.fit(kit.ours(), frozen[0], sync_batchnorm=True, callbacks=kit.during_fit(look))
    kit.assert_same_weights(actual, kit.fit("ddp", frozen[1]))
    assert not isinstance(frozen[0].body[1], torch.nn.SyncBatchNorm)


@on_ranks(2)
def test_muon_beside_adamw_and_adafactor_alone_match(kit):
    class Factored(kit.Net):
        def make_optimizer(self, parameters):
            return torch.optim.Adafactor(parameters)

    for make_module in (kit.MuonAndAdamW, Factored):
        actual, expected = kit.fit_both(make_module)
        if kit.rank() == 0:
            for ours, theirs in zip(actual.optimizers, expected.optimizers, strict=True):
                assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@on_ranks(2)
def test_an_optimizer_that_runs_in_the_trainers_matches_through_a_checkpoint(kit):
    class Custom(kit.Overflowing):
        def make_optimizer(self, parameters):
            return Lamb(parameters)

    class Finite(Custom):
        training_step = kit.Net.training_step

    kit.fit_both(Custom, plugins=kit.scaled_precision(), gradient_clip_val=0.1)
    flags = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
    actual, expected = kit.fit_both(Finite, **flags)
    assert_close(*(each.optimizers[0].state_dict()["state"] for each in (actual, expected)))
    actual.save_checkpoint("custom.ckpt")
    kit.fit_both(Finite, ckpt_path="custom.ckpt", max_epochs=3, **flags)


@on_ranks(2)
def test_schedule_free_is_switched_through_lightnings_proxy(kit):
    class ScheduleFree(kit.Net):
        def configure_optimizers(self):
            return AdamWScheduleFree(self.parameters(), lr=0.05, eps=0.1)

        def on_train_batch_start(self, *_):
            self.optimizers().train()

        def on_validation_start(self):
            self.optimizers().eval()

    actual, expected = kit.fit_both(ScheduleFree, limit_val_batches=2)
    assert_close(actual.callback_metrics, expected.callback_metrics)


@on_ranks(2)
def test_each_of_several_optimizers_has_a_job(kit, address, job):
    class ThroughTheProxy(kit.TwoOptimizers):
        def clip(self, optimizer):
            optimizer.clip_grad_norm_(1e-6)
            # This must take back the clip of the optimizer itself, not that of Lightning's proxy.
            optimizer.zero_grad()
            self.manual_backward(self.loss(self.batch))
            optimizer.clip_grad_norm_(0.1)

        def on_train_batch_start(self, batch, index):
            self.batch = batch

    _, expected = kit.fit_both(kit.TwoOptimizers)
    names = []
    look = kit.callbacks.LambdaCallback(
        on_train_end=lambda *_: names.extend(jobs_named(job, address))
    )
    actual = kit.fit(kit.ours(address=address, job=job), ThroughTheProxy(), callbacks=look)
    kit.assert_same_weights(actual, expected)
    assert names == [job, f"{job}-1"]


@on_ranks(2)
def test_a_manual_clip_under_a_scaler_is_of_the_unscaled_gradient(kit):
    actual = kit.fit(kit.ours(), kit.TwoOptimizers(), plugins=kit.scaled_precision())
    # DDP would clip the scaled one, so the reference is in float32, and the limit is float16's.
    expected = kit.fit(kit.DDPStrategy(find_unused_parameters=True), kit.TwoOptimizers())
    kit.assert_same_weights(actual, expected, tolerance=2**-10)


@pytest.mark.parametrize("scaled", [False, True])
@on_ranks(2)
def test_checkpoints_go_both_ways_between_the_strategies(kit, scaled):
    def fit(strategy, **flags):
        return kit.fit(strategy, plugins=kit.scaled_precision() if scaled else None, **flags)

    def save(strategy, name):
        saver = kit.callbacks.ModelCheckpoint(".", name, save_top_k=-1)
        fit(strategy, max_epochs=1, enable_checkpointing=True, callbacks=saver)
        return torch.load(f"{name}.ckpt")

    saved, wanted = save(kit.ours(), "ours"), save("ddp", "theirs")
    assert saved.keys() == wanted.keys()
    assert_close(saved["optimizer_states"][0]["state"], wanted["optimizer_states"][0]["state"])
    expected = fit("ddp")
    for strategy, name in ((kit.ours(), "theirs"), ("ddp", "ours"), (kit.ours(), "ours")):
        kit.assert_same_weights(fit(strategy, ckpt_path=f"{name}.ckpt"), expected)


@on_ranks(2)
def save_on_two(kit, folder):
    def save(trainer):
        with mock.patch.object(stepwell.ShardedOptimizer, "state_dict", return_value={}) as read:
            trainer.save_checkpoint(folder / "unused.ckpt")
        assert read.call_count == (kit.rank() == 0)

    trainer = kit.fit(kit.ours(), max_epochs=1, callbacks=kit.during_fit(save))
    assert not kit.shards()
    trainer.save_checkpoint(folder / "first.ckpt")
    kit.fit("ddp").save_checkpoint(folder / "second.ckpt")


def go_on(kit, folder):
    actual = kit.fit(kit.ours(), ckpt_path=folder / "first.ckpt").lightning_module
    assert_close(actual.state_dict(), torch.load(folder / "second.ckpt")["state_dict"])


@on_ranks(1)
def go_on_with_one(kit, folder):
    go_on(kit, folder)


@on_ranks(4)
def go_on_with_four(kit, folder):
    go_on(kit, folder)


def test_rank_zero_alone_saves_even_after_the_fit_for_any_device_count(host, tmp_path):
    for run in (save_on_two, go_on_with_one, go_on_with_four):
        run(host, folder=tmp_path)


@on_ranks(2)
def test_fine_tuning_adds_a_group_and_resumes_with_it(kit):
    class HeadFirst(kit.Net):
        def configure_optimizers(self):
            return self.make_optimizer(self.head.parameters())

    class Thaw(kit.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.body)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.body, optimizer, lr=0.02)

    class LateDDP(kit.DDPStrategy):
        def _setup_model(self, model):
            # DDP would never average a parameter that was frozen when it wrapped the module.
            model.body.requires_grad_(True)
            wrapped = super()._setup_model(model)
            model.body.requires_grad_(False)
            return wrapped

    def fit(strategy, **flags):
        return kit.fit(strategy, HeadFirst(), callbacks=Thaw(), **flags)

    fit(kit.ours()).save_checkpoint("ours.ckpt")
    fit(LateDDP(find_unused_parameters=True)).save_checkpoint("theirs.ckpt")
    saved, wanted = torch.load("ours.ckpt"), torch.load("theirs.ckpt")
    assert_close(saved["state_dict"], wanted["state_dict"])
    assert len(saved["optimizer_states"][0]["state"]) == 4
    kit.assert_same_weights(
        fit(kit.ours(), ckpt_path="ours.ckpt", max_epochs=3),
        fit(LateDDP(find_unused_parameters=True), ckpt_path="theirs.ckpt", max_epochs=3),
    )


@on_ranks(2)
def test_stochastic_weight_averaging_matches_through_its_epoch_for_batchnorm(kit):
    class Unscheduled(kit.Net):
        def configure_optimizers(self):
            return self.make_optimizer(self.parameters())

    averaging = kit.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)
    kit.fit_both(lambda: Unscheduled(norm=True), callbacks=averaging)


@on_ranks(2)
def test_evaluation_needs_no_optimizer_and_no_shard(kit):
    class Untrainable(kit.Net):
        def configure_optimizers(self):
            return None

        def on_validation_start(self):
            assert not kit.shards()

        on_test_start = on_predict_start = on_train_start = on_validation_start

    def evaluate(strategy):
        trainer, module = kit.make_trainer(strategy, limit_val_batches=2), Untrainable()
        runs = (trainer.validate, trainer.test)
        results = [run(module, kit.batches(2), verbose=False) for run in runs]
        return results, trainer.predict(module, kit.batches(2))

    assert_close(evaluate(kit.ours()), evaluate("ddp"), atol=0, rtol=0)
    assert kit.fit(kit.ours(), Untrainable()).current_epoch == 2


@on_ranks(2)
def test_a_second_fit_starts_from_the_modules_weights_with_new_state(kit, address, job):
    def fit_twice(strategy):
        trainer = kit.fit(strategy, max_epochs=1)
        trainer.test(trainer.lightning_module, kit.batches(2), verbose=False)
        torch.nn.init.zeros_(trainer.lightning_module.head.bias)
        trainer.fit_loop.max_epochs = 3
        # As a script does to drop its moments half-way.
        trainer.callbacks.append(kit.callbacks.LambdaCallback(on_train_epoch_start=reset))
        trainer.fit(trainer.lightning_module, kit.batches(2))
        assert trainer.global_step == 9
        return trainer

    def reset(trainer, _):
        if trainer.current_epoch == 2:
            trainer.strategy.setup_optimizers(trainer)

    expected = fit_twice("ddp")
    for strategy in (kit.ours(), kit.ours(address=address, job=job)):
        kit.assert_same_weights(fit_twice(strategy), expected)
    torch.distributed.barrier()
    assert not jobs_named(job, address)


def crash(trainer):
    trainer.strategy.barrier()
    raise ZeroDivisionError


@on_ranks(2)
def test_the_job_of_a_failed_fit_gives_way_only_to_a_checkpoint(kit, address, job):
    os.environ.update(STEPWELL_ADDRESS=address, STEPWELL_JOB=job, STEPWELL_RESUME="1")
    kit.fit(kit.ours(), max_epochs=1).save_checkpoint("first.ckpt")
    with pytest.raises(ZeroDivisionError):
        kit.fit(kit.ours(), callbacks=kit.during_fit(crash))
    assert jobs_named(job, address) == [job]
    with pytest.raises(stepwell.Exists, match="give fit a ckpt_path"):
        kit.fit(kit.ours())
    with mock.patch.object(logging.getLogger("stepwell"), "warning") as warning:
        kit.assert_same_weights(kit.fit(kit.ours(), ckpt_path="first.ckpt"), kit.fit("ddp"))
    assert warning.call_count == (kit.rank() == 0)


@pytest.fixture
def busy_job(wrap, job):
    optimizer = wrap(torch.nn.Linear(2, 2))
    optimizer.step()
    yield job
    optimizer.step()


@on_ranks(2)
def test_a_checkpoint_never_replaces_a_job_that_has_trainers(kit, address, busy_job):
    kit.fit("ddp", max_epochs=1).save_checkpoint("first.ckpt")
    with pytest.raises(stepwell.Error, match="has 1 trainer attached"):
        kit.fit(kit.ours(address=address, job=busy_job), ckpt_path="first.ckpt")


@on_ranks(2)
def test_teardown_frees_the_shards_and_the_memory_however_the_fit_ends(kit):
    def regions():
        return Path("/proc/self/maps").read_text().count("memfd:stepwell")

    def look(trainer):
        assert len(kit.shards()) == (kit.rank() == 0)
        assert regions()
        held.append(weakref.ref(trainer.optimizers[0]))
        assert copy.deepcopy(trainer.strategy).optimizers[0].state

    def assert_freed():
        gc.collect()
        assert (held.pop()(), kit.shards(), regions()) == (None, [], 0)

    held = []
    gc.freeze()
    trainer = kit.fit(kit.ours(), callbacks=kit.during_fit(look))
    assert_freed()
    assert type(trainer.optimizers[0]) is torch.optim.AdamW
    assert len(trainer.optimizers[0].state) == (4 if kit.rank() == 0 else 0)
    assert pickle.loads(pickle.dumps(trainer.strategy)).optimizers

    saver = kit.callbacks.OnExceptionCheckpoint(".")
    watchers = [kit.during_fit(look), kit.during_fit(crash), saver]
    trainer = kit.make_trainer(kit.ours(), callbacks=watchers, enable_checkpointing=True)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(kit.Net(), kit.batches(2))
    assert_freed()
    assert torch.load(saver.ckpt_path)["optimizer_states"][0]["state"][0]["step"] == 2
    with pytest.raises(stepwell.Invalid, match="the fit failed"):
        trainer.save_checkpoint("late.ckpt")


@on_ranks(2)
def test_several_nodes_need_an_address_and_get_sixteen_bit_weights(kit, address, job):
    def is_rounded(dtype, flags, **keywords):
        trainer = kit.fit(kit.ours(address=address, job=job, **keywords), max_epochs=1, **flags)
        weight = trainer.lightning_module.head.weight
        return torch.equal(weight, weight.to(dtype).float())

    assert not is_rounded(torch.bfloat16, {"precision": "bf16-mixed"})
    os.environ.update(NODE_RANK=str(kit.rank()), LOCAL_RANK="0")
    nodes = {"devices": 1, "num_nodes": 2}
    with pytest.raises(stepwell.Invalid, match="several nodes need a cluster"):
        kit.fit(kit.ours(), **nodes)
    kit.fit_both(strategy=kit.ours(address=address, job=job), **nodes)
    mixed = {"precision": "bf16-mixed", **nodes}
    assert is_rounded(torch.bfloat16, mixed)
    assert is_rounded(torch.float16, {"plugins": kit.scaled_precision(), **nodes})
    assert not is_rounded(torch.bfloat16, mixed, weight_dtype=torch.float32)

    def fit(**flags):
        return kit.fit(kit.ours(address=address, job=job), **mixed, **flags)

    # The masters are in the checkpoint, so the bits that the module lacks are not lost.
    fit(max_epochs=1).save_checkpoint("rounded.ckpt")
    kit.assert_same_weights(fit(ckpt_path="rounded.ckpt"), fit(), tolerance=1e-30)
    assert kit.fit("ddp", ckpt_path="rounded.ckpt", **mixed).global_step == 6


@on_ranks(2)
def test_what_cannot_be_done_is_refused_on_every_rank(kit):
    class Quasi(kit.Net):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    class Swapping(kit.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.optimizers = [torch.optim.SGD(module.parameters(), lr=0.1)]
            trainer.strategy.lr_scheduler_configs = []

    class Sampling(kit.Net):
        def on_train_start(self):
            stepwell.ElasticSampler(self.optimizers(), 9, 4)

    with pytest.raises(stepwell.Unsupported, match="same number of batches"):
        kit.fit(kit.ours(), Sampling())
    with pytest.raises(stepwell.Unsupported, match="LBFGS"):
        kit.fit(kit.ours(), Quasi())
    with pytest.raises(stepwell.Invalid, match="drifted apart"):
        kit.fit(kit.ours(), callbacks=Swapping())
    with pytest.raises(stepwell.Invalid, match="number of seconds"):
        kit.ours(timeout="1h")
    os.environ["STEPWELL_DEVICE"] = "abacus"
    with pytest.raises(stepwell.Unavailable, match="local shard 0 ended before it was listening"):
        kit.fit(kit.ours())
    assert not kit.shards()


@on_ranks(1)
def test_local_shards_ignore_the_credentials_of_a_cluster(kit):
    credentials = {"STEPWELL_TLS_CA": "absent.pem", "STEPWELL_TOKEN_FILE": "absent"}
    os.environ.update(credentials)
    assert kit.fit(kit.ours(), max_epochs=1).global_step == 3
    assert credentials.items() <= os.environ.items()


@on_ranks(2)
def test_clips_by_value_and_torchs_own_match(kit):
    class ByTorch(kit.Net):
        def on_before_optimizer_step(self, optimizer):
            self.notes.append(torch.nn.utils.clip_grad_norm_(self.body.parameters(), 0.05))

    class ByValue(kit.TwoOptimizers):
        def clip(self, optimizer):
            self.clip_gradients(optimizer, 0.02, "value")

    kit.fit_both(gradient_clip_val=0.02, gradient_clip_algorithm="value", strategy="stepwell")
    kit.fit_both(ByValue)
    actual, expected = kit.fit_both(ByTorch)
    assert_close(actual.lightning_module.notes, expected.lightning_module.notes)


@on_ranks(2)
def test_optimizers_may_share_a_parameter(kit):
    class Sharing(kit.TwoOptimizers):
        def configure_optimizers(self):
            first, second = (self.make_optimizer(part.parameters()) for part in (self, self.head))
            return [first, second], [torch.optim.lr_scheduler.ExponentialLR(first, 0.9)]

    kit.fit_both(Sharing)


@on_ranks(2)
def test_edits_of_weights_buffers_and_state_match(kit):
    class Editing(kit.Net):
        def on_train_batch_end(self, *_):
            self.head.weight.data.clamp_(-0.1, 0.1)
            self.offset += 0.1 * (self.global_rank + 1)
            self.notes.append(self.body[1].running_mean.clone())

        def on_train_epoch_end(self):
            self.trainer.optimizers[0].state.clear()

    actual, expected = kit.fit_both(lambda: Editing(norm=True))
    assert_close(actual.lightning_module.notes, expected.lightning_module.notes)
    pruning = kit.callbacks.ModelPruning("l1_unstructured", use_lottery_ticket_hypothesis=False)
    kit.fit_both(callbacks=pruning)
    kit.fit_both(callbacks=kit.callbacks.WeightAveraging(), limit_val_batches=2)


@on_ranks(2)
def test_an_ignored_buffer_stays_each_ranks_own(kit):
    module = kit.fit(kit.ours(ignore="offset")).lightning_module
    assert torch.equal(module.offset, kit.Net().offset)


@on_ranks(0)
def test_local_shards_end_with_a_rank_zero_that_is_killed(kit):
    def die(_):
        Path("shard").write_text(*kit.shards())
        os.kill(os.getpid(), signal.SIGKILL)

    def has_ended():
        try:
            return ") Z " in Path("/proc", Path("shard").read_text(), "stat").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return True

    owner = multiprocessing.get_context("fork").Process(
        target=lambda: kit.fit(kit.ours(), devices=1, callbacks=kit.during_fit(die))
    )
    owner.start()
    owner.join()
    assert owner.exitcode == -signal.SIGKILL
    harness.wait_until(has_ended)


@on_ranks(2)
def test_a_shard_for_each_gpu_makes_one_cluster(kit):
    from stepwell.lightning import _jobs

    def start_on_the_cpu(devices):
        assert devices == ["cuda:2", "cuda:3"]
        return real(["cpu", "cpu"])

    def look(_):
        assert len(kit.shards()) == (2 if kit.rank() == 0 else 0)

    del os.environ["STEPWELL_DEVICE"]
    # These would break a shard that inherited them.
    os.environ.update(STEPWELL_ADVERTISE="no port", STEPWELL_CHECKPOINT_STORAGE="/dev/null/no")
    real, start = _jobs.LocalShards, _jobs.Jobs._start_shards
    gpus = [torch.device("cuda", index) for index in (2, 3)]
    with (
        mock.patch.object(_jobs, "LocalShards", start_on_the_cpu),
        mock.patch.object(_jobs.Jobs, "_start_shards", lambda jobs, _: start(jobs, gpus)),
    ):
        actual = kit.fit(kit.ours(), callbacks=kit.during_fit(look))
    kit.assert_same_weights(actual, kit.fit("ddp"))


@on_ranks(2)
def test_a_trainer_that_was_pickled_as_for_spawn_fits(kit):
    made = kit.make_trainer(kit.ours(), gradient_clip_val=0.1), kit.Net()
    trainer, module = pickle.loads(pickle.dumps(made))
    trainer.fit(module, kit.batches(2))
    kit.assert_same_weights(trainer, kit.fit("ddp", gradient_clip_val=0.1))


@pytest.mark.long
@on_ranks(0)
def test_spawn_brings_back_the_weights_and_the_metrics(kit):
    actual = kit.fit(kit.ours(start_method="spawn"), devices=2, gradient_clip_val=0.1)
    expected = kit.fit("ddp_fork", devices=2, gradient_clip_val=0.1)
    assert_close(actual.lightning_module.state_dict(), expected.lightning_module.state_dict())
    assert_close(actual.callback_metrics, expected.callback_metrics)


@on_ranks(0)
def test_the_sample_in_the_docs_launches_its_ranks_and_matches(kit):
    sample = re.search(
        r"```python\n(.*?)```", (harness.ROOT / "docs/lightning.md").read_text(), re.S
    )[1]
    reference = sample.replace("stepwell.lightning.StepwellStrategy()", "'ddp'")
    assert reference != sample
    Path("train.py").write_text(f"{sample}\nfirst = trainer\n{reference}")
    os.environ["PYTHONPATH"] = harness.PYTHON_PATH
    names = runpy.run_path("train.py", run_name="__main__")
    actual, expected = names["first"], names["trainer"]
    assert [child.wait() for child in actual.strategy.launcher.procs] == [0]
    assert_close(actual.lightning_module.state_dict(), expected.lightning_module.state_dict())


def test_lightning_is_imported_only_when_it_is_named():
    script = "import stepwell; print('imported'); stepwell.lightning"
    # -S hides every installed package.
    env = {"PYTHONPATH": harness.PYTHON_PATH}
    result = harness.run(sys.executable, "-S", "-c", script, env=env)
    assert result.stdout == "imported\n"
    assert "run `pip install lightning`" in result.stderr
