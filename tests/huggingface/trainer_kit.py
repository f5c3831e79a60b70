"""A tiny language model, sequences of uneven length, and runs of the two Trainers on them."""

import functools

import datasets
import peft
import tokenizers
import torch
import transformers
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer

from huggingface.accelerate_kit import forget_state
from huggingface.observers import assert_close
from stepwell.transformers import StepwellTrainer, StepwellTrainerMixin

__all__ = [
    "SFTTrainer",
    "Seq2SeqTrainer",
    "StepwellTrainer",
    "StepwellTrainerMixin",
    "Trainer",
    "forget_state",
]

transformers.logging.disable_progress_bar()

TOKENS = 64
# The large epsilon keeps Adam from hiding a wrong scale, and from magnifying rounding errors.
ARGUMENTS = {
    "use_cpu": True,
    "disable_tqdm": True,
    "per_device_train_batch_size": 2,
    "max_steps": 4,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-3,
    "weight_decay": 0.1,
    "logging_steps": 1,
    "save_strategy": "no",
}


def model(width=32, tokens=TOKENS):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": width, "n_head": 2, "n_positions": 16, "vocab_size": tokens}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def with_lora(base=None, task="CAUSAL_LM"):
    config = peft.LoraConfig(task_type=task, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(model() if base is None else base, config)


def sequences(count=24, seed=1):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 16, (count,), generator=generator).tolist()
    drawn = (torch.randint(1, TOKENS, (length,), generator=generator) for length in lengths)
    return [{"input_ids": tokens} for tokens in drawn]


def collate(samples):
    tokens = torch.nn.utils.rnn.pad_sequence([each["input_ids"] for each in samples], True)
    return {
        "input_ids": tokens,
        "attention_mask": (tokens != 0).long(),
        "labels": tokens.masked_fill(tokens == 0, -100),
    }


def make(kind=StepwellTrainer, make_model=model, arguments=None, **keywords):
    """Return a trainer whose `output_dir` is the name of its class."""
    if issubclass(kind, StepwellTrainerMixin):
        keywords.setdefault("timeout", 20)
    given = {**ARGUMENTS, "output_dir": kind.__name__, **(arguments or {})}
    defaults = {"train_dataset": sequences(), "eval_dataset": sequences(6, seed=2)}
    keywords = {**defaults, "data_collator": collate, **keywords}
    return kind(make_model and make_model(), TrainingArguments(**given), **keywords)


def make_sft(kind):
    words = tokenizers.models.WordLevel({str(token): token for token in range(TOKENS)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="0", pad_token="0"
    )
    samples = [{"input_ids": sample["input_ids"].tolist()} for sample in sequences()]
    return kind(
        model(),
        SFTConfig(**ARGUMENTS, output_dir=kind.__name__, bf16=False, gradient_accumulation_steps=2),
        train_dataset=datasets.Dataset.from_list(samples),
        processing_class=tokenizer,
    )


def make_seq2seq(kind):
    torch.manual_seed(0)
    sizes = {"vocab_size": TOKENS, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1}
    return kind(
        T5ForConditionalGeneration(T5Config(**sizes, num_heads=2, decoder_start_token_id=0)),
        Seq2SeqTrainingArguments(**ARGUMENTS, output_dir=kind.__name__, predict_with_generate=True),
        train_dataset=sequences(),
        data_collator=collate,
    )


def weights(trainer):
    return {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}


def outcome(trainer):
    """Return the weights, and all that was logged but for times."""
    logged = [
        {key: float(log[key]) for key in log if not key.endswith(("runtime", "second", "_time"))}
        for log in trainer.state.log_history
    ]
    return weights(trainer), logged


def compare(run=lambda trainer: trainer.train(), build=make, **arguments):
    """Call `run` on each Trainer, check that their outcomes are close, and return Stepwell's."""
    outcomes = []
    for kind in (Trainer, StepwellTrainer):
        run(trainer := build(kind, arguments=arguments))
        outcomes.append(outcome(trainer))
    assert_close(outcomes[1], outcomes[0])
    return trainer


def building(**keywords):
    return functools.partial(make, **keywords)


def on(event, action):
    """Return a callback that calls `action` with the event's state and keywords."""

    def call(self, args, state, control, **keywords):
        action(state, **keywords)

    return type("Action", (TrainerCallback,), {f"on_{event}": call})()
