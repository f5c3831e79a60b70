"""StepwellTrainer gives what Trainer gives under DDP, and their checkpoints are interchangeable."""

import importlib
import math
import os
import sys
from unittest import mock

import pytest
import torch

import harness
import stepwell
from huggingface.observers import (
    assert_close,
    bytes_sent,
    children,
    find_jobs,
    rank,
    read_status,
    watching_loads,
)
from pytorch import samples
from pytorch.hosted_ranks import on_ranks, start_host


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with start_host(tmp_path_factory.mktemp("trainer"), "huggingface.trainer_kit") as run:
        yield run


@pytest.fixture
def address(shared):
    return shared(1).address


def largest_change(trained, fresh):
    return max((trained[name] - tensor).abs().max() for name, tensor in fresh.state_dict().items())


@on_ranks(2)
def test_full_training_matches_with_the_ordinary_arguments(kit):
    trainer = kit.compare(eval_strategy="steps", eval_steps=2, eval_on_start=True)
    assert largest_change(kit.weights(trainer), kit.model()) > 0.01
    assert max(log.get("grad_norm", 0) for log in trainer.state.log_history) > 1
    # An epoch has six batches, so its second step is short.
    kit.compare(gradient_accumulation_steps=4, max_grad_norm=0, activation_checkpointing=True)
    kit.compare(average_tokens_across_devices=False, warmup_steps=2, lr_scheduler_type="cosine")
    assert children() == []


@on_ranks(2)
def test_bf16_matches(kit):
    # After more steps, a difference in a weight's last bit would have changed how it rounds.
    trained = kit.weights(kit.compare(bf16=True, max_steps=1))
    exact = kit.make(arguments={"max_steps": 1})
    exact.train()
    assert largest_change(trained, exact.model) > 1e-5


@on_ranks(2)
def test_fp16s_scaler_skips_the_same_steps_and_is_resumed(kit):
    def build(kind, arguments):
        trainer = kit.make(kind, arguments=arguments)
        # accelerate makes a scaler only for a GPU. The first two scales overflow.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**60, backoff_factor=2.0**-25)
        trainer.accelerator.native_amp = True
        return trainer

    def run(trainer):
        trainer.train()
        trainer.accelerator.wait_for_everyone()
        trainer.train(f"{trainer.args.output_dir}/checkpoint-2")
        for log in trainer.state.log_history[:2]:
            assert not math.isfinite(log.pop("grad_norm"))

    # The stock schedule counts the steps that a fused optimizer skips, and no other's.
    for optim, scheduled in [("adamw_torch", 1), ("adamw_torch_fused", 3)]:
        saves = {"save_strategy": "steps", "save_steps": 2}
        trainer = kit.compare(run, build, fp16=True, optim=optim, max_steps=3, **saves)
        assert trainer.accelerator.scaler.get_scale() == 1024
        assert trainer.lr_scheduler.last_epoch == scheduled


@on_ranks(2)
def test_a_model_in_bfloat16_resumes_to_the_same_bits(kit):
    def train(checkpoint=None):
        saves = {"save_strategy": "steps", "save_steps": 2}
        trainer = kit.make(make_model=lambda: kit.model().bfloat16(), arguments=saves)
        trainer.train(checkpoint)
        return kit.weights(trainer)

    torch.testing.assert_close(train(), train("StepwellTrainer/checkpoint-2"), rtol=0, atol=0)
    stock = kit.make(kit.Trainer, lambda: kit.model().bfloat16())
    stock.train("StepwellTrainer/checkpoint-2")
    assert {int(entry["step"]) for entry in stock.optimizer.state.values()} == {4}


@pytest.mark.long
@on_ranks(2)
def test_a_compiled_model_trains_twice_with_workers_and_overlap(kit):
    def build(kind, arguments):
        keywords = {"overlap_forward": True} if kind is kit.StepwellTrainer else {}
        return kit.make(kind, arguments=arguments, **keywords)

    def twice(trainer):
        trainer.train()
        trainer.train()

    kit.compare(twice, build, torch_compile_backend="eager", max_steps=2, dataloader_num_workers=1)


@on_ranks(2)
def test_lora_matches_from_a_base_that_differs_between_ranks(kit):
    def make_model():
        base = kit.model()
        torch.manual_seed(rank())
        base.resize_token_embeddings(kit.TOKENS + 8, mean_resizing=False)
        return kit.with_lora(base)

    trainer = kit.compare(build=kit.building(make_model=make_model), learning_rate=0.05)
    (trained,) = [each for name, each in kit.weights(trainer).items() if "lora_B" in name]
    assert trained.abs().max() > 0.05


@on_ranks(2)
def test_lora_with_a_new_head_ends_with_the_best_adapter_and_head(kit):
    def make_model():
        config = kit.model().config
        config.pad_token_id = 0
        torch.manual_seed(rank())
        return kit.with_lora(kit.transformers.GPT2ForSequenceClassification(config), "SEQ_CLS")

    def collate(samples):
        batch = kit.collate(samples)
        return {**batch, "labels": batch["input_ids"][:, 0] % 2}

    def build(kind, arguments):
        scores = iter([3.0, 1.0])
        keywords = {"data_collator": collate, "compute_metrics": lambda _: {"score": next(scores)}}
        return kit.make(kind, make_model, arguments, **keywords)

    twice = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    assert kit.compare(build=build, **twice, **best).state.best_global_step == 2


@on_ranks(2)
def test_a_job_holds_the_frozen_base_only_if_asked_and_a_reader_gets_the_adapter(kit, address, job):
    for name, keywords in [(f"{job}-adapter", {}), (f"{job}-whole", {"ignore": ()})]:
        trainer = kit.make(make_model=kit.with_lora, address=address, job=name, **keywords)
        trainer.train()
        reader = kit.with_lora()
        reader.get_input_embeddings().weight.data.zero_()
        stepwell.pull_weights(reader, address=address, job=name)
        assert bool(reader.get_input_embeddings().weight.any()) == bool(keywords)
        adapters = map(kit.peft.get_peft_model_state_dict, (reader, trainer.model))
        assert_close(*adapters)


@on_ranks(2)
def test_a_stream_with_no_length_matches_between_evaluations(kit):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"input_ids": each["input_ids"][:3]} for each in kit.sequences())

    def run(trainer):
        trainer.evaluate()
        # After that evaluation the stock class would leave out DDP, and its ranks would drift.
        if type(trainer) is kit.Trainer:
            del trainer.model._is_accelerate_prepared
        trainer.train()
        trainer.evaluate()

    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps"}
    plateau["lr_scheduler_kwargs"] = {"patience": 0, "threshold": 0.5}
    trainer = kit.compare(run, kit.building(train_dataset=Stream()), **plateau)
    assert trainer.optimizer.param_groups[0]["lr"] < 1e-3


@on_ranks(2)
def test_no_gradient_crosses_the_process_group(kit):
    def measure(kind):
        counts = []
        callback = kit.on("step_end", lambda *_, **__: counts.append(bytes_sent()))
        trainer = kit.make(kind, lambda: kit.model(128), callbacks=[callback])
        trainer.train()
        return trainer, (counts[-1] - counts[0]) / (len(counts) - 1)

    (_, under_ddp), (trainer, sent) = measure(kit.Trainer), measure(kit.StepwellTrainer)
    gradient_bytes = sum(each.nbytes for each in trainer.model.parameters())
    assert trainer.model_wrapped is trainer.model
    assert under_ddp > gradient_bytes
    assert sent < gradient_bytes / 100


@pytest.mark.parametrize(
    "names",
    [
        ["adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop"],
        ["adafactor", "schedule_free_adamw", "schedule_free_radam", "schedule_free_sgd"],
    ],
    ids=["on the shards", "in the trainers"],
)
@on_ranks(2)
def test_each_optim_matches_through_evaluation_and_a_resume(kit, names):
    def make_model():
        # A key's bias has no gradient but for rounding, which these optimizers would magnify.
        model = kit.model()
        model.transformer.h[0].attn.c_attn.bias.requires_grad_(False)
        return model

    for optim in names:

        def run(trainer):
            trainer.train()
            trainer.accelerator.wait_for_everyone()
            trainer.train(f"{trainer.args.output_dir}/checkpoint-2")

        arguments = {"optim": optim, "max_steps": 3, "learning_rate": 1e-3}
        arguments |= {"save_strategy": "steps", "save_steps": 2}
        kit.compare(run, kit.building(make_model=make_model), **arguments, eval_strategy="steps")


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@on_ranks(2)
def test_checkpoints_resume_in_both_directions_and_only_rank_0_reads_the_state(kit, lora):
    def check_holds_no_state(_, optimizer, **__):
        assert not optimizer.original.state.held

    def train(kind, source=None):
        saves = {} if source else {"save_strategy": "steps", "save_steps": 2}
        trainer = kit.make(kind, kit.with_lora if lora else kit.model, saves)
        if kind is kit.StepwellTrainer:
            trainer.add_callback(kit.on("step_begin", check_holds_no_state))
        trainer.train(source and f"{source.__name__}/checkpoint-2")
        trainer.accelerator.wait_for_everyone()
        return kit.weights(trainer)

    expected = train(kit.Trainer)
    assert_close(train(kit.StepwellTrainer), expected)
    ours, theirs = (os.listdir(f"{name}Trainer/checkpoint-2") for name in ("Stepwell", ""))
    assert sorted(ours) == sorted(theirs)
    assert_close(train(kit.Trainer, kit.StepwellTrainer), expected)
    with watching_loads("optimizer.pt") as loads:
        assert_close(train(kit.StepwellTrainer, kit.Trainer), expected)
    assert [(each["map_location"], each["mmap"]) for each in loads] == [("cpu", rank() == 1)]


@on_ranks(2)
def test_early_stopping_leaves_the_best_model(kit):
    def build(kind, arguments):
        scores = iter([1.0, 3.0, 2.0, 2.5])
        return kit.make(
            kind,
            arguments=arguments,
            callbacks=[kit.transformers.EarlyStoppingCallback(2)],
            compute_metrics=lambda _: {"score": next(scores)},
        )

    every_step = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    trainer = kit.compare(build=build, max_steps=8, **every_step, **best)
    assert (trainer.state.global_step, trainer.state.best_global_step) == (4, 2)
    trainer.save_model("final")
    trainer.accelerator.wait_for_everyone()
    for folder in ("final", "StepwellTrainer/checkpoint-2"):
        assert_close(kit.GPT2LMHeadModel.from_pretrained(folder).state_dict(), kit.weights(trainer))


@on_ranks(2)
def test_a_second_train_goes_on_as_it_does_in_the_stock_class(kit, address, job):
    def twice(trainer):
        trainer.train()
        trainer.train()

    def own_optimizer(kind, arguments):
        model = kit.model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return kit.make(kind, lambda: model, arguments, optimizers=(optimizer, scheduler))

    trainer = kit.compare(twice, own_optimizer, max_steps=2)
    assert bool(trainer.optimizer.state_dict()["state"]) == (rank() == 0)
    os.environ.update(STEPWELL_ADDRESS=address, STEPWELL_JOB=job)
    kit.compare(twice, kit.building(make_model=None, model_init=lambda: kit.model()), max_steps=2)


@on_ranks(2)
def test_a_named_job_gives_way_only_to_a_checkpoint(kit, address, job):
    def make():
        saves = {"save_strategy": "steps", "save_steps": 2}
        return kit.make(arguments=saves, address=address, job=job)

    (first := make()).train()
    assert int(find_jobs(address, job)[job]["step"]) == 4
    with pytest.raises(stepwell.Exists, match="resume_from_checkpoint"):
        make().train()
    (second := make()).train("StepwellTrainer/checkpoint-2")
    assert_close(kit.weights(second), kit.weights(first))


@on_ranks(2)
def test_auto_find_batch_size_starts_again_with_smaller_batches(kit):
    def run_out_of_memory(_, __, keywords):
        if len(keywords["input_ids"]) > 2:
            raise RuntimeError("CUDA out of memory.")

    def make_model():
        model = kit.model()
        model.register_forward_pre_hook(run_out_of_memory, with_kwargs=True)
        return model

    arguments = {"auto_find_batch_size": True, "per_device_train_batch_size": 4}
    trainer = kit.compare(build=kit.building(make_model=make_model), **arguments)
    assert trainer.state.train_batch_size == 2
    assert children() == []


@on_ranks(2)
def test_a_run_that_fails_stops_its_shards(kit):
    def fail(state, **_):
        assert len(children()) == (rank() == 0)
        torch.distributed.barrier()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        kit.make(callbacks=[kit.on("step_end", fail)]).train()
    assert children() == []


@on_ranks(2)
def test_trls_sft_trainer_matches_through_the_mixin(kit):
    class StepwellSFTTrainer(kit.StepwellTrainerMixin, kit.SFTTrainer):
        pass

    outcomes = []
    for kind in (kit.SFTTrainer, StepwellSFTTrainer):
        trainer = kit.make_sft(kind)
        trainer.train()
        outcomes.append(kit.outcome(trainer))
    assert isinstance(trainer.accelerator, stepwell.accelerate.StepwellAccelerator)
    assert largest_change(outcomes[1][0], kit.model()) > 0.01
    assert_close(outcomes[1], outcomes[0])


@on_ranks(2)
def test_seq2seq_trainer_matches_through_the_mixin(kit):
    class StepwellSeq2SeqTrainer(kit.StepwellTrainerMixin, kit.Seq2SeqTrainer):
        pass

    outcomes = []
    for kind in (kit.Seq2SeqTrainer, StepwellSeq2SeqTrainer):
        trainer = kit.make_seq2seq(kind)
        trainer.train()
        generated = trainer.predict(kit.sequences(4), max_new_tokens=3).predictions
        outcomes.append((kit.outcome(trainer), generated))
    assert_close(outcomes[1], outcomes[0])


@on_ranks(0)
def test_the_samples_of_the_docs_run(kit, address):
    os.environ["STEPWELL_ADDRESS"] = address
    blocks = [block for block in samples.find_blocks() if block.page == "hugging-face.md"]
    for words in ("StepwellTrainer(", "StepwellAccelerator()", "StepwellSFT", "min_trainers"):
        code = next(block.code for block in blocks if words in block.code)
        kit.forget_state()
        names = {"model": kit.model(), "dataset": kit.sequences(), "collator": kit.collate}
        exec(code, names)
        is_trained = largest_change(names["model"].state_dict(), kit.model()) > 0
        assert is_trained or issubclass(names["StepwellSFTTrainer"], kit.SFTTrainer)


RESTARTED = """
import os, signal, sys, torch
from transformers.trainer_utils import get_last_checkpoint
from huggingface import trainer_kit as kit

def die(state, **_):
    if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)

saves = {"save_strategy": "steps", "save_steps": 2, "use_cpu": False, "output_dir": sys.argv[1]}
trainer = kit.make(arguments=saves, callbacks=[kit.on("step_end", die)])
trainer.train(get_last_checkpoint(sys.argv[1]))
assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
trainer.save_model()
"""


TORCHRUN_OPTIONS = (
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
    "--max-restarts=1",
)
LAUNCHERS = {
    "stepwell": [harness.CLI, "local", "--trainers=2", "--", sys.executable],
    "torchrun": [sys.executable, "-m", "torch.distributed.run", *TORCHRUN_OPTIONS],
}


@pytest.fixture(params=LAUNCHERS)
def restarted(request, tmp_path):
    """The output of a launched run, which is not told to use the CPU, and whose rank 1 died."""
    (script := tmp_path / "script.py").write_text(RESTARTED)
    env = {"PYTHONPATH": f"{harness.PYTHON_PATH}:{harness.ROOT / 'tests'}"}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    # torchrun's store would outlive the ranks, and give restarted ones the old addresses.
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    result = harness.run(*LAUNCHERS[request.param], script, tmp_path, env=env, timeout=300)
    assert result.returncode == 0, result.stderr
    return tmp_path


@pytest.mark.long
@on_ranks(2)
def test_ranks_that_a_launcher_restarts_end_as_an_unbroken_run_does(kit, restarted):
    (expected := kit.make(kit.Trainer)).train()
    saved = kit.GPT2LMHeadModel.from_pretrained(restarted)
    assert_close(saved.state_dict(), kit.weights(expected))


@pytest.fixture
def stored(cluster, tmp_path):
    return cluster(flags=["--checkpoint-storage", str(tmp_path)]).address, tmp_path


@on_ranks(2)
def test_a_restore_of_the_job_fails_the_run_on_every_rank(kit, stored):
    def restore(state, optimizer, **_):
        if state.global_step == 1:
            optimizer.optimizer.save_checkpoint()
        torch.distributed.barrier()
        if (state.global_step, rank()) == (2, 0):
            options = "--address", stored[0], "--job", "restored"
            result = harness.run(harness.CLI, "checkpoint", "restore", *options)
            assert result.returncode == 0, result.stderr
        torch.distributed.barrier()

    trainer = kit.make(address=stored[0], job="restored", callbacks=[kit.on("step_end", restore)])
    with pytest.raises(stepwell.Rejoined):
        trainer.train()


@on_ranks(0)
def test_lora_on_distilgpt2_puts_under_5_mb_on_the_shards(kit, stored):
    address, storage = stored
    base = kit.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    save = kit.on("step_end", lambda _, optimizer, **__: optimizer.optimizer.save_checkpoint())
    keywords = {"address": address, "job": "lora", "callbacks": [save]}
    kit.make(kit.StepwellTrainer, lambda: kit.with_lora(base), {"max_steps": 1}, **keywords).train()
    saved = sum(file.stat().st_size for file in storage.rglob("*") if file.is_file())
    held = sum(map(int, read_status(address)["jobs"][0]["shard_bytes"]))
    # The adapter has 147,456 weights, and Adam two moments of each.
    assert 3 * 4 * 147_456 <= held < 5e6
    assert 3 * 4 * 147_456 <= saved < 5e6


@on_ranks(0)
def test_what_cannot_be_right_is_refused_with_its_cause(kit):
    def refused(message, model=None, keywords=(), **arguments):
        args = kit.TrainingArguments(**kit.ARGUMENTS)
        vars(args).update(arguments)
        with pytest.raises(stepwell.Unsupported, match=message):
            kit.StepwellTrainer(model or kit.model(), args, **dict(keywords))

    refused("DeepSpeed cannot.*remove deepspeed", deepspeed="zero2.json")
    refused("FSDP cannot.*remove fsdp", fsdp=True)
    refused("tensor parallelism.*tp_size", parallelism_config=mock.Mock(tp_size=2))
    refused("tensor parallelism.*from_pretrained", mock.Mock(tp_size=2))
    refused("4 GPUs with DataParallel.*--trainers 4", _n_gpu=4)
    refused("'lomo' steps during the backward pass", optim="lomo")
    refused("'galore_adamw_layerwise' steps during", optim="galore_adamw_layerwise")
    refused("resume_from_checkpoint", keywords={"resume": True})
    kit.model().save_pretrained("StepwellTrainer/checkpoint-1")
    with pytest.raises(stepwell.Invalid, match=r"checkpoint-1 has no trainer_state.*delete"):
        kit.make().train(resume_from_checkpoint=True)
    with pytest.raises(stepwell.Invalid, match="list StepwellTrainerMixin first"):
        type("Backwards", (kit.Trainer, kit.StepwellTrainerMixin), {})
    for package, version in [
        ("transformers", "6.0.0"),
        ("transformers", "4.57.1"),
        ("accelerate", "2.0.0rc1"),
    ]:
        with (
            mock.patch.object(sys.modules[package], "__version__", version),
            pytest.raises(stepwell.Unsupported, match=f"tested with {package} {version}.*pip"),
        ):
            importlib.reload(stepwell.transformers)
