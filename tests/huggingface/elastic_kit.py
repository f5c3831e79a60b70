"""Runs an elastic Trainer on a tiny model, and checks the run without asking the job about it.

Each rank notes in one journal which samples its model has seen, and which ranks were in each step.
A replay then makes the same steps in one process, with torch's own optimizer.
"""

import collections
import io
import json
import logging
import math
import multiprocessing.util
import os
import socket
from pathlib import Path
from types import SimpleNamespace

import datasets
import peft
import pytest
import tokenizers
import torch
from accelerate import AutocastKwargs
from schedulefree import AdamWScheduleFree
from transformers import (
    EarlyStoppingCallback,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import stepwell
from huggingface import trainer_kit
from huggingface.trainer_kit import collate
from pytorch.processes import Processes, pause
from stepwell.transformers import StepwellTrainer, StepwellTrainerMixin

LENGTH = 46
EPOCHS = 2
RATE = 0.01
MAX_NORM = 0.5
# The large epsilon keeps Adam from hiding a wrong scale, and from magnifying rounding errors.
EPSILON = 1e-3
# One trainer's part of a step is two batches of two.
PART = 4
ARGUMENTS = {
    "num_train_epochs": EPOCHS,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": RATE,
    "max_grad_norm": MAX_NORM,
    "adam_epsilon": EPSILON,
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "dataloader_pin_memory": False,
}


def make_model(lora=False):
    """Return a model with no dropout, whose masks a replay could not repeat."""
    model = trainer_kit.model(width=8)
    # Trainer otherwise counts each first token too, and divides the loss by more than the model.
    model.loss_type = "ForCausalLM"
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return trainer_kit.with_lora(model) if lora else model


def make_sample(index):
    """Its first token is its index plus 1. Some samples have no other, so nothing to predict."""
    tokens = [index, *((index * 7 + place) % 63 for place in range(index % 6))]
    return {"input_ids": torch.tensor(tokens) + 1}


SAMPLES = [make_sample(index) for index in range(LENGTH)]


class Witness(TrainerCallback):
    """Writes the journal, and pauses once at each of `pauses`, which are events and their steps."""

    def __init__(self, journal, pauses):
        self.rank = int(os.environ["RANK"])
        self._journal, self._pauses = journal, list(pauses)
        self._seen = []
        self.evaluations = []

    def note(self, **entry):
        with self._journal.open("a") as file:
            file.write(json.dumps({"rank": self.rank, **entry}) + "\n")

    def reach(self, event, state):
        for point in [(event, state.global_step), (event, None)]:
            if point in self._pauses:
                self._pauses.remove(point)
                pause()

    def see(self, embedding, inputs):
        if embedding.training:
            self._seen += (inputs[0][:, 0] - 1).tolist()

    def on_train_begin(self, args, state, control, **_):
        self.reach("joined", state)

    def on_step_begin(self, args, state, control, **_):
        self._seen = []

    def on_pre_optimizer_step(self, args, state, control, **_):
        self.note(step=state.global_step + 1, samples=self._seen, random=torch.rand(()).item())
        self.reach("clipped", state)

    def on_optimizer_step(self, args, state, control, optimizer, **_):
        self.note(step=state.global_step + 1, ranks=optimizer.optimizer.last_step.ranks)

    def on_step_end(self, args, state, control, **_):
        self.reach("stepped", state)

    def on_prediction_step(self, args, state, control, **_):
        self.reach("evaluating", state)

    def on_evaluate(self, args, state, control, **_):
        self.evaluations.append(state.global_step)

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero and "loss" in logs:
            self.note(logged=state.global_step)


class PausingTrainer(StepwellTrainer):
    """Can pause when a checkpoint has its weights and nothing else, or in the final save."""

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            self.witness.reach("saving" if self.is_in_train else "saving the model", self.state)


class SFTTrainer(StepwellTrainerMixin, trainer_kit.SFTTrainer):
    pass


def make_trainer(model, arguments, **keywords):
    args = TrainingArguments(**arguments)
    data = {"train_dataset": SAMPLES, "eval_dataset": SAMPLES[1:5], "data_collator": collate}
    return PausingTrainer(model, args, **data, **keywords)


def make_scaling_trainer(model, arguments, **keywords):
    """accelerate makes a scaler only for a GPU. This one overflows at first, and soon grows."""
    trainer = make_trainer(model, {**arguments, "fp16": True}, **keywords)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**60, 2, 2.0**-55, 2)
    trainer.accelerator.native_amp = True
    # The arithmetic stays in float32, as the replay's is, but a large gradient is infinite.
    trainer.accelerator.autocast_handler = AutocastKwargs(enabled=False)
    model.lm_head.weight.register_hook(lambda grad: grad.where(grad.abs() < 65504, math.inf))
    return trainer


def make_late_trainer(model, arguments, **keywords):
    """Rank 1 still needs its connection to rank 0, as one does that is slow to form the group."""
    TrainingArguments(**arguments)
    if torch.distributed.get_rank() == 1:
        torch.distributed.all_reduce(torch.zeros(1))
    return make_trainer(model, arguments, **keywords)


def make_sft_trainer(model, arguments, **keywords):
    rows = [{"input_ids": sample["input_ids"].tolist()} for sample in SAMPLES]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"0": 0}, "0"))
    return SFTTrainer(
        model,
        trainer_kit.SFTConfig(**arguments, bf16=False),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0"),
        **keywords,
    )


def train(
    folder,
    keywords,
    arguments,
    *,
    make=make_trainer,
    lora=False,
    pauses=(),
    resume=None,
    patience=None,
    scores=None,
):
    """`scores` are the values of the metric "score" at each step."""
    witness = Witness(folder / "journal", pauses)
    log = io.StringIO()
    logging.getLogger("stepwell").addHandler(logging.StreamHandler(log))
    model = make_model(lora)
    model.get_input_embeddings().register_forward_pre_hook(witness.see)
    trainer = make(
        model,
        {**ARGUMENTS, "output_dir": str(folder / "output"), **arguments},
        compute_metrics=scores and (lambda _: {"score": scores[trainer.state.global_step]}),
        callbacks=[witness, *([EarlyStoppingCallback(patience)] if patience else [])],
        **keywords,
    )
    trainer.witness = witness
    assert not torch.distributed.is_initialized()
    trainer.train(resume_from_checkpoint=resume)
    witness.reach("trained", trainer.state)
    trainer.save_model()
    return SimpleNamespace(
        weights=model.state_dict(),
        state=trainer.state,
        evaluations=witness.evaluations,
        log=log.getvalue(),
        is_chief=trainer.is_world_process_zero(),
    )


def at_exit(function):
    """Call `function` when the test's process ends, before that waits for its children."""
    multiprocessing.util.Finalize(None, function, exitpriority=0)


class Run(Processes):
    """Starts ranks as a launcher would, and reads what they leave in the current folder."""

    def __init__(self, address, job, world_size, min_trainers=1, **arguments):
        super().__init__(Path.cwd(), multiprocessing.get_context("fork"))
        at_exit(self.__exit__)
        self.output = Path.cwd() / "output"
        self._arguments = arguments
        self._world_size = world_size
        self._keywords = {"address": address, "job": job, "min_trainers": min_trainers}
        self._keywords["timeout"] = 60

    def start_alone(self, rank, *, env=None, function=train, **options):
        """Start one rank alone, with no process group to join."""
        ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(self._world_size)}
        environment = {**ranks, "STEPWELL_RUN_ID": self._keywords["job"], **(env or {})}
        return self.start(
            function, self._folder, self._keywords, self._arguments, env=environment, **options
        )

    def start_all(self, pauses=None, **options):
        """Start every rank with torchrun's variables. `pauses` are by rank."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        group["TORCHELASTIC_RUN_ID"] = "none"
        return [
            self.start_alone(rank, env=group, pauses=(pauses or {}).get(rank, ()), **options)
            for rank in range(self._world_size)
        ]

    def read_journal(self, key):
        entries = map(json.loads, (self._folder / "journal").read_text().splitlines())
        return [entry for entry in entries if key in entry]

    def find_steps(self):
        """Return each step's samples, by rank. A step that was made again counts as it last was."""
        seen = {
            (each["step"], each["rank"]): each["samples"] for each in self.read_journal("samples")
        }
        ranks = {each["step"]: each["ranks"] for each in self.read_journal("ranks")}
        numbers = range(min(ranks), max(ranks) + 1)
        return [{rank: seen[step, rank] for rank in ranks[step]} for step in numbers]

    def load_weights(self, name="", lora=False):
        if lora:
            return peft.PeftModel.from_pretrained(make_model(), self.output / name).state_dict()
        return trainer_kit.GPT2LMHeadModel.from_pretrained(self.output / name).state_dict()


def join_parts(steps):
    return [[index for part in step.values() for index in part] for step in steps]


def assert_whole_epochs(steps, epochs=EPOCHS):
    order = [index for step in join_parts(steps) for index in step]
    assert len(order) == epochs * LENGTH, collections.Counter(order)
    for first in range(0, len(order), LENGTH):
        assert sorted(order[first : first + LENGTH]) == list(range(LENGTH))


def find_rates(steps, world_sizes):
    """Return each step's rate: that of a run with every trainer, after as many samples."""
    rates, used = [], 0
    for samples, world_size in zip(join_parts(steps), world_sizes, strict=False):
        full_step = PART * world_size
        per_epoch = math.ceil(LENGTH / full_step)
        epoch, in_epoch = divmod(used, LENGTH)
        behind = epoch * per_epoch + min(math.ceil(in_epoch / full_step), per_epoch - 1)
        rates.append(RATE * (1 - behind / (EPOCHS * per_epoch)))
        used += len(samples)
    return rates


def replay(steps, rates, checkpoint=None, lora=False, kind=torch.optim.AdamW):
    """Return the weights after one process has made these steps, and the loss of each."""
    model, losses = make_model(lora), []
    optimizer = kind(model.parameters(), eps=EPSILON, weight_decay=0)
    if kind is AdamWScheduleFree:
        optimizer.train()
    if checkpoint:
        model.load_state_dict(type(model).from_pretrained(checkpoint).state_dict())
        # Trainer puts the norms' weights and the biases in a second group.
        ordered = sorted(model.parameters(), key=lambda each: each.dim() == 1)
        entries = torch.load(checkpoint / "optimizer.pt")["state"]
        optimizer.state.update({each: entries[index] for index, each in enumerate(ordered)})
    for indices, rate in zip(join_parts(steps), rates, strict=True):
        optimizer.zero_grad()
        loss = model(**collate([SAMPLES[index] for index in indices])).loss
        losses.append(loss.item())
        if not loss.isnan():
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
    if kind is AdamWScheduleFree:
        optimizer.eval()
    return model.state_dict(), losses


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(dict(actual), dict(expected), atol=tolerance, rtol=0)


def kill_at_pause(rank):
    rank.wait_for_pause()
    rank.kill()


def logged(result, key):
    return {entry["step"]: entry[key] for entry in result.state.log_history if key in entry}


def assert_losses(results, losses):
    """A step that has nothing to predict has no loss, and logs 0."""
    expected = torch.tensor(losses).nan_to_num().tolist()
    for result in results:
        assert list(logged(result, "loss").values()) == pytest.approx(expected, rel=1e-5)


def assert_is_a_replay(run, results, world_sizes, lora=False):
    steps = run.find_steps()
    assert_whole_epochs(steps)
    rates = find_rates(steps, world_sizes)
    assert min(rates) > 0
    weights, losses = replay(steps, rates, lora=lora)
    saved = run.load_weights(lora=lora)
    assert_same(saved, weights, 1e-5)
    first = make_model(lora).state_dict()
    assert max((saved[name] - first[name]).abs().max() for name in saved) > 0.01
    for result in results:
        assert_same(result.weights, saved)
        assert (result.state.global_step, result.state.epoch) == (len(steps), EPOCHS)
        assert logged(result, "learning_rate") == pytest.approx(dict(enumerate(rates, 1)))
    return steps, losses


def train_stock(folder, *_):
    arguments = {**ARGUMENTS, "save_strategy": "steps", "save_steps": 6}
    Trainer(
        model=make_model(),
        args=TrainingArguments(folder / "stock", **arguments),
        train_dataset=SAMPLES,
        data_collator=collate,
    ).train()


class Regression(torch.nn.Linear):
    """Its loss is a mean over samples, and it takes no count of items."""

    def forward(self, inputs, labels):
        return {"loss": (super().forward(inputs) - labels).square().mean()}


def make_regression():
    torch.manual_seed(0)
    return Regression(3, 1), {"inputs": torch.randn(7, 3), "labels": torch.randn(7, 1)}


def train_regression(folder, keywords, arguments, pauses):
    model, data = make_regression()
    samples = torch.utils.data.StackDataset(**data)
    args = TrainingArguments(folder, **{**ARGUMENTS, **arguments})
    StepwellTrainer(model=model, args=args, train_dataset=samples, **keywords).train()
    return model.state_dict()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


class OwnSampler(StepwellTrainer):
    def _get_train_sampler(self, train_dataset=None):
        return range(3)


class Annotating(Trainer):
    """Adds a file to each checkpoint, in the place where the stock class has the checkpoint."""

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "note").touch()


class StepwellAnnotating(StepwellTrainerMixin, Annotating):
    pass


class SkipsEpochs(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = True


REFUSED = {
    "has no length": {"train_dataset": Stream(), "args": {"max_steps": 1}},
    "is empty": {"train_dataset": []},
    "'group_by_length'": {"args": {"train_sampling_strategy": "group_by_length"}},
    "OwnSampler has its own _get_train_sampler": {"kind": OwnSampler},
    "dataloader_drop_last": {"args": {"dataloader_drop_last": True}},
    "dataloader_in_order": {"args": {"dataloader_in_order": False}},
    "auto_find_batch_size": {"args": {"auto_find_batch_size": True}},
    "ignore_data_skip": {"args": {"ignore_data_skip": True}},
    "enable_jit_checkpoint": {"args": {"enable_jit_checkpoint": True}},
    "save_on_each_node": {"args": {"save_on_each_node": True}},
    "dispatch_batches": {"args": {"accelerator_config": {"dispatch_batches": True}}},
    "split_batches": {"args": {"accelerator_config": {"split_batches": True}}},
    "hyperparameter search": {"trial": {}},
    "has no checkpoint": {"resume": True},
    "save did not finish": {"resume": "unfinished"},
    "should_epoch_stop": {"callbacks": [SkipsEpochs()]},
    "_get_output_dir": {
        "kind": StepwellAnnotating,
        "args": {"save_strategy": "steps", "save_steps": 1},
    },
}


def try_refused(folder, keywords, _):
    def attempt(kind=StepwellTrainer, args=(), resume=None, trial=None, **given):
        kind(
            model=make_model(),
            args=TrainingArguments(folder, **{**ARGUMENTS, **dict(args)}),
            data_collator=collate,
            **{"train_dataset": SAMPLES, **keywords, **given},
        ).train(resume, trial)

    make_model().save_pretrained("unfinished")
    for cause, options in REFUSED.items():
        with pytest.raises(stepwell.Error, match=cause):
            attempt(**options)

    # A run that has failed may go on, but one that has ended must not stand in for the next.
    attempt(args={"max_steps": 2})
    for steps in 2, 3:
        with pytest.raises(stepwell.Exists, match="earlier call of train"):
            attempt(args={"max_steps": steps})
    attempt(args={"max_steps": 1}, job=f"{keywords['job']}-next")
