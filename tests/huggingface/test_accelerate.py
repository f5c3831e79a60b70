"""StepwellAccelerator gives what Accelerator gives under DDP, and cleans up after itself."""

import contextlib
import copy
import gc
import json
import os
import socket
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.utils.data import DataLoader

import stepwell
from huggingface.observers import (
    assert_close,
    bytes_sent,
    children,
    find_jobs,
    rank,
    watching_loads,
)
from pytorch.custom_optimizers import Lamb
from pytorch.hosted_ranks import on_ranks, start_host


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with start_host(tmp_path_factory.mktemp("accelerate"), "huggingface.accelerate_kit") as run:
        yield run


@pytest.fixture
def address(shared):
    return shared(1).address


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5, momentum=0.5)


@on_ranks(2)
def test_a_plain_loop_matches_with_accumulation_clipping_and_autocast(kit):
    def script(accelerator):
        model, *rest = kit.prepare(accelerator)
        norms = [kit.run_epoch(accelerator, model, *rest) for _ in range(2)]
        return kit.weights(accelerator, model), norms

    (trained,), norms = kit.compare(script)
    assert max(norms[0]) > 0.3
    assert (trained["0.weight"] - kit.network(seed=0)[0].weight).abs().max() > 0.05
    # Six batches make one step of four and one of two.
    _, norms = kit.compare(script, gradient_accumulation_steps=4)
    assert len(norms[0]) == 2
    (rounded,), _ = kit.compare(script, mixed_precision="bf16")
    assert not torch.allclose(rounded["0.weight"], trained["0.weight"], rtol=0, atol=1e-5)
    assert children() == []


@on_ranks(2)
def test_the_model_is_not_wrapped_and_no_gradient_crosses_the_process_group(kit):
    sent = {}
    for kind in (kit.Accelerator, kit.StepwellAccelerator):
        accelerator, plain = kit.make(kind), kit.network(width=4096)
        model, *rest = kit.prepare(accelerator, plain)
        before = bytes_sent()
        steps = len(kit.run_epoch(accelerator, model, *rest))
        sent[kind] = (bytes_sent() - before) / steps
    assert model is plain is accelerator.unwrap_model(model)
    gradient_bytes = sum(each.nbytes for each in plain.parameters())
    assert sent[kit.Accelerator] > gradient_bytes
    assert sent[kit.StepwellAccelerator] < gradient_bytes / 100


@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_and_the_schedule_on_all(kit):
    def script(accelerator):
        # accelerate makes a scaler only for a GPU.
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", 1024.0), True
        model, optimizer, batches, scheduler = kit.prepare(accelerator)
        seen = []
        for step, tokens in enumerate(batches):
            factor = float("inf") if (step, rank()) == (2, 1) else 1.0
            accelerator.backward(factor * kit.loss(model, tokens))
            if step != 4:
                accelerator.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            scale, (rate,) = accelerator.scaler.get_scale(), scheduler.get_last_lr()
            seen.append((accelerator.optimizer_step_was_skipped, scale, rate))
        return kit.weights(accelerator, model), seen

    _, seen = kit.compare(script, mixed_precision="fp16")
    assert [each[:2] for each in seen[1:4]] == [(False, 1024), (True, 512), (False, 512)]


@on_ranks(2)
def test_prepare_may_be_called_in_any_order_and_for_several_models(kit):
    def one_optimizer(accelerator):
        first, second = kit.network(), nn.Linear(kit.TOKENS, kit.TOKENS)
        optimizer = accelerator.prepare(kit.adamw([*first.parameters(), *second.parameters()]))
        first = accelerator.prepare(first)
        copied = kit.weights(accelerator, first)
        second, batches = accelerator.prepare(second, kit.loader())
        kit.run_epoch(accelerator, nn.Sequential(first, second), optimizer, batches)
        return copied, kit.weights(accelerator, first, second)

    def two_optimizers(accelerator):
        models = kit.network(), kit.network(nn.Linear(48, 48)), kit.network(seed=7 + rank())
        first, second, teacher = accelerator.prepare(*models)
        optimizers = accelerator.prepare(
            kit.adamw(first.parameters()), Lamb(second.parameters(), lr=0.01)
        )
        for tokens in accelerator.prepare(kit.loader()):
            for model, optimizer in zip((first, second), optimizers, strict=True):
                with torch.no_grad():
                    target = teacher(tokens)
                with accelerator.no_sync(model):
                    accelerator.backward(kit.loss(model, tokens))
                accelerator.backward((model(tokens) - target).square().mean())
                accelerator.clip_grad_value_(model.parameters(), 0.02)
                optimizer.step()
                optimizer.zero_grad()
        return kit.weights(accelerator, first, second, teacher)

    kit.compare(one_optimizer)
    kit.compare(two_optimizers)


@on_ranks(2)
def test_ddps_settings_for_buffers_and_unused_parameters_hold(kit):
    def script(accelerator):
        model, *rest = kit.prepare(accelerator, kit.network(nn.BatchNorm1d(48)))
        kit.run_epoch(accelerator, model, *rest)
        return kit.weights(accelerator, model)

    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList([kit.network(), kit.network(seed=9)])

        def forward(self, tokens):
            return self.experts[rank()](tokens)

    def routed(accelerator):
        model, *rest = kit.prepare(accelerator, Routed())
        return kit.run_epoch(accelerator, model, *rest), kit.weights(accelerator, model)

    settings = kit.accelerate.DistributedDataParallelKwargs
    kit.compare(script, kwargs_handlers=[settings(broadcast_buffers=False)])
    kit.compare(routed, kwargs_handlers=[settings(find_unused_parameters=True)])


@on_ranks(2)
def test_uneven_inputs_give_the_weights_of_torchs_join(kit):
    def train(accelerator, join):
        parts = kit.prepare(accelerator, make_optimizer=sgd, batches=kit.loader(10))
        with join(parts[0]):
            steps = len(kit.run_epoch(accelerator, *parts, max_norm=10))
        return steps, parts

    # On a CPU accelerate itself joins nothing, so this is what it does on GPUs.
    uneven = kit.accelerate.DataLoaderConfiguration(even_batches=False)
    stock = kit.make(kit.Accelerator, dataloader_config=uneven)
    _, (expected, *_) = train(stock, lambda model: Join([model]))
    ours = kit.make()
    steps, parts = train(ours, lambda model: ours.join_uneven_inputs([model], even_batches=False))
    assert steps == (3, 2)[rank()]
    assert_close(kit.weights(ours, parts[0]), kit.weights(stock, expected))
    assert parts[3].get_last_lr() == [pytest.approx(0.5 * 0.95**6)]
    assert len(kit.run_epoch(ours, *parts)) == 3


@on_ranks(2)
def test_saved_states_load_in_both_directions_and_only_rank_0_reads_them(kit):
    def train(kind, load=None, save=None):
        accelerator = kit.make(kind)
        model, *rest = kit.prepare(accelerator)
        if load:
            accelerator.load_state(load)
        else:
            kit.run_epoch(accelerator, model, *rest)
            accelerator.save_state(save)
            accelerator.wait_for_everyone()
        kit.run_epoch(accelerator, model, *rest)
        result = kit.weights(accelerator, model)
        accelerator.free_memory()
        return result

    expected = train(kit.Accelerator, save="stock")
    state_dict = stepwell.ShardedOptimizer.state_dict
    with mock.patch.object(
        stepwell.ShardedOptimizer, "state_dict", autospec=True, side_effect=state_dict
    ) as fetches:
        assert_close(train(kit.StepwellAccelerator, save="ours"), expected)
    assert fetches.called == (rank() == 0)
    assert sorted(os.listdir("ours")) == sorted(os.listdir("stock"))
    assert_close(train(kit.Accelerator, load="ours"), expected)
    with watching_loads("optimizer.bin") as loads:
        assert_close(train(kit.StepwellAccelerator, load="stock"), expected)
    assert [(each["map_location"], "mmap" in each) for each in loads] == [("cpu", rank() == 1)]


@on_ranks(2)
def test_an_optimizer_keeps_its_state_through_free_memory_and_copies(kit):
    def script(accelerator):
        model, optimizer, *rest = kit.prepare(accelerator)
        kit.run_epoch(accelerator, model, optimizer, *rest)
        copied = copy.deepcopy(optimizer).state_dict()["state"]
        accelerator.free_memory()
        assert children() == []
        if isinstance(accelerator, kit.StepwellAccelerator):
            with pytest.raises(stepwell.Invalid, match="prepare again"):
                optimizer.step()
        kit.run_epoch(accelerator, model, accelerator.prepare(optimizer), *rest)
        return copied, kit.weights(accelerator, model)

    kit.compare(script)


@on_ranks(2)
def test_only_a_named_job_outlasts_its_run(kit, address, job):
    def train(**keywords):
        accelerator = kit.make(address=address, **keywords)
        parts = kit.prepare(accelerator)
        kit.run_epoch(accelerator, *parts)
        return accelerator, parts[1]

    # This one leaves its job behind, as a run does that is killed.
    _, killed = train(job="huggingface")
    killed.optimizer.close()
    accelerator, optimizer = train()
    assert optimizer.step_count == 6
    second, _ = train()
    assert set(find_jobs(address, "huggingface")) == {"huggingface", "huggingface-1"}
    accelerator.free_memory()
    del second, _
    gc.collect()
    assert find_jobs(address, "huggingface") == {}

    train(job=job)[0].free_memory()
    with pytest.raises(stepwell.Exists):
        train(job=job)
    assert train(job=job, resume=True)[1].step_count == 12


@on_ranks(2)
def test_launched_ranks_on_a_cpu_train_together_without_being_told(kit):
    def script(accelerator):
        model, *rest = kit.prepare(accelerator)
        kit.run_epoch(accelerator, model, *rest)
        return kit.weights(accelerator, model)

    expected, own = script(kit.make(kit.Accelerator)), rank()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        ports = [probe.getsockname()[1]]
    torch.distributed.broadcast_object_list(ports)
    torch.distributed.destroy_process_group()
    os.environ.update(RANK=str(own), WORLD_SIZE="2", LOCAL_RANK=str(own), LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(ports[0]))
    kit.forget_state()
    assert kit.StepwellAccelerator(cpu=True, rank=0, world_size=1).num_processes == 1
    assert_close(script(kit.StepwellAccelerator()), expected)


@on_ranks(2)
def test_an_elastic_loop_forms_no_group_and_steps_on_each_sample_once(kit, address, job):
    own, store = rank(), torch.distributed.FileStore("results", 2)
    torch.distributed.destroy_process_group()
    os.environ.update(RANK=str(own), WORLD_SIZE="2")
    accelerator = kit.make(address=address, job=job, min_trainers=2, gradient_accumulation_steps=4)
    assert not torch.distributed.is_initialized()
    assert accelerator.is_main_process == (own == 0)
    model = nn.Embedding(22, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))
    before = model.weight.detach().clone()
    sampler = stepwell.ElasticSampler(optimizer, 22, 2)
    loader = accelerator.prepare(DataLoader(range(22), batch_sampler=sampler, num_workers=own))
    assert (len(loader), loader.batch_sampler) == (6, sampler)
    # Accumulation quarters the gradient, which is otherwise the number of times that a sample came.
    moved = torch.zeros(22, 1)
    optimizer.optimizer.register_step_post_hook(lambda *_: moved.add_(4 * model.weight.grad))
    while sampler.epoch < 2:
        for samples in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(samples).sum())
                optimizer.step()
                optimizer.zero_grad()
        assert not sampler.pending_batches
    optimizer.optimizer.sit_out()
    store.set(str(own), json.dumps(moved.flatten().tolist()))
    assert_close(
        moved.flatten() + torch.tensor(json.loads(store.get(str(1 - own)))), torch.full([22], 2.0)
    )
    assert (model.weight < before).all()


def prepare_elastic(kit, address, job, **keywords):
    """Return an accelerator, a weight for each of 5 samples, its optimizer and a scheduler."""
    accelerator = kit.make(address=address, job=job, **keywords)
    model = nn.Embedding.from_pretrained(torch.zeros(5, 1), freeze=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return accelerator, *accelerator.prepare(model, optimizer, scheduler)


@on_ranks(2)
def test_an_elastic_schedule_follows_the_job_on_a_rank_that_sits_out(kit, address, job):
    os.environ.update(RANK=str(rank()), WORLD_SIZE="2")
    torch.distributed.destroy_process_group()
    accelerator, model, optimizer, scheduler = prepare_elastic(kit, address, job, min_trainers=2)
    evaluation = accelerator.prepare(DataLoader(range(5)))
    with pytest.raises(stepwell.Invalid, match="each would train on all of it"):
        [optimizer.step() for _ in evaluation]
    # Rank 1 has no batch in each epoch's second step.
    sampler = stepwell.ElasticSampler(optimizer, 5, 2, shuffle=False)
    while sampler.epoch < 2:
        for samples in sampler:
            accelerator.backward(-model(torch.tensor(samples)).sum())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            next(iter(evaluation))
    assert model.weight.flatten().tolist() == [(1 + 1 / 4) / 2] * 4 + [1 / 2 + 1 / 8]


@on_ranks(0)
def test_an_elastic_schedule_follows_a_restart_and_a_load(kit, address, job):
    def train(steps):
        for _ in range(steps):
            accelerator.backward(-model.weight.sum())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        return model.weight[0].item()

    accelerator, model, optimizer, scheduler = prepare_elastic(kit, address, job, min_trainers=1)
    train(1)
    accelerator.save_state("saved")
    train(1)
    accelerator.end_training()
    accelerator, model, optimizer, scheduler = prepare_elastic(kit, address, job, min_trainers=1)
    assert train(1) == 1 + 1 / 2 + 1 / 4
    accelerator.load_state("saved")
    assert train(1) == 1 + 1 / 2
    with pytest.raises(stepwell.Invalid, match="saved scheduler has made 9 steps and the job 2"):
        scheduler.load_state_dict({"last_epoch": 9})
    with pytest.raises(stepwell.Unsupported, match="one prepared scheduler"):
        accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    with pytest.raises(stepwell.Invalid, match="step_scheduler_with_optimizer=False"):
        [optimizer.step() for _ in range(3)]

    # The same optimizer goes on with its job, and another must not get that job's weights.
    accelerator.free_memory()
    accelerator.prepare(model, optimizer)
    accelerator.free_memory()
    other = copy.deepcopy(model)
    with pytest.raises(stepwell.Exists, match="another optimizer"):
        accelerator.prepare(other, type(optimizer.original)(other.parameters(), lr=1.0))


@on_ranks(0)
def test_a_scaled_loop_goes_on_after_rejoined(kit, address, job):
    _, model, optimizer, _ = prepare_elastic(kit, address, job, min_trainers=1)
    scaler = optimizer.scaler = torch.amp.GradScaler("cpu")
    sampler = stepwell.ElasticSampler(optimizer, 5, 5)
    for attempt, samples in enumerate(sampler):
        scaler.scale(-model(torch.tensor(samples)).sum()).backward()
        scaler.unscale_(optimizer.optimizer)
        if attempt == 0:
            # A load gives the batch back, as a rollback does.
            optimizer.load_state_dict(optimizer.state_dict())
        with pytest.raises(stepwell.Rejoined) if attempt == 0 else contextlib.nullcontext():
            optimizer.step()
    assert model.weight.flatten().tolist() == [1] * 5


@on_ranks(2)
def test_a_step_that_would_use_one_ranks_gradient_is_refused(kit):
    tokens = torch.arange(4)
    accelerator = kit.make()
    model = accelerator.prepare(kit.network())
    with pytest.raises(stepwell.Invalid, match="no optimizer has been prepared"):
        accelerator.backward(kit.loss(model, tokens))
    with pytest.raises(stepwell.Invalid, match="this SGD trains a prepared model"):
        sgd(model.parameters()).step()
    optimizer = accelerator.prepare(sgd([*model.parameters(), nn.Parameter(torch.ones(3))]))
    with pytest.raises(stepwell.Invalid, match=r"shape \[3\] that is in no prepared model"):
        optimizer.step()
    with pytest.raises(stepwell.Invalid, match=f"shares out the data as process {rank()} of 2"):
        kit.make(rank=0, world_size=1)
    with (
        mock.patch.object(socket, "gethostname", return_value=f"host-{rank()}"),
        pytest.raises(stepwell.Invalid, match="several machines need a cluster"),
    ):
        kit.prepare(kit.make())
    accelerator = kit.make(ignore="0.wieght")
    with pytest.raises(stepwell.Invalid, match="wieght', which matches no tensor"):
        kit.run_epoch(accelerator, *kit.prepare(accelerator))


@on_ranks(0)
def test_a_lone_process_may_train_a_parameter_that_is_in_no_model(kit):
    def script(accelerator):
        model, scale = kit.network(seed=0), nn.Parameter(torch.ones(()))
        model, optimizer = accelerator.prepare(model, sgd([*model.parameters(), scale]))
        for tokens in kit.loader(6):
            accelerator.backward(kit.loss(lambda each: scale * model(each), tokens))
            optimizer.step()
            optimizer.zero_grad()
        return scale.detach().clone(), kit.weights(accelerator, model)

    assert kit.compare(script)[0] != 1


@on_ranks(0)
def test_what_cannot_run_beside_stepwell_is_refused_by_name(kit):
    def refused(message, error=stepwell.Unsupported, env=(), **keywords):
        with mock.patch.dict(os.environ, env), pytest.raises(error, match=message):
            kit.make(**keywords)

    utils = kit.accelerate.utils
    refused("DeepSpeed cannot.*remove deepspeed_plugin", deepspeed_plugin=object())
    refused("DeepSpeed.*ACCELERATE_USE_DEEPSPEED", env={"ACCELERATE_USE_DEEPSPEED": "true"})
    refused("FSDP cannot.*remove fsdp_plugin", fsdp_plugin=object())
    refused("FSDP.*ACCELERATE_USE_FSDP", env={"ACCELERATE_USE_FSDP": "true"})
    for size, name in [("tp", "tensor"), ("cp", "context"), ("sp", "sequence")]:
        config = kit.accelerate.ParallelismConfig(**{f"{size}_size": 2})
        refused(f"{name} parallelism.*remove {size}_size", parallelism_config=config)
    launched = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_TP_SIZE": "2"}
    refused("tensor parallelism.*PARALLELISM_CONFIG_TP_SIZE", env=launched)
    hook = utils.DistributedDataParallelKwargs(comm_hook=utils.DDPCommunicationHookType.FP16)
    refused("comm_hook.*gradient_dtype", kwargs_handlers=[hook])
    refused("3 ranks were started.*alone", stepwell.Invalid, env={"SLURM_STEP_NUM_TASKS": "3"})
    model = kit.network(seed=0)
    with (
        contextlib.closing(stepwell.ShardedOptimizer(model, sgd(model.parameters()))) as sharded,
        pytest.raises(stepwell.Invalid, match="pass the plain optimizer"),
    ):
        kit.make().prepare(model, sharded)
