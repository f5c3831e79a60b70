"""A reader on another host follows each step of a real fine-tune, in bfloat16."""

import os
import statistics
from multiprocessing.synchronize import Barrier
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn

import stepwell
from bench.network import Host, make_hosts
from bench.options import Options
from bench.processes import FORK, Shards, TrialError, run_in_worker, run_workers, start_shards
from bench.report import Section, Verdict, progress
from bench.workload import LINKS

MODEL = "distilbert/distilgpt2"
STEPS = 20
BATCH_SHAPE = (4, 64)
# The rate and the clip are the defaults of Hugging Face's Trainer.
RATE = 5e-5
MAX_NORM = 1.0
TARGET = 0.15


def load(rehearse: bool) -> tuple[Any, torch.Tensor]:
    """Returns the model and the tokens of Python's manual. Only the first call needs a hub."""
    # Imported here, so that every other work runs without it.
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(MODEL, n_layer=1 if rehearse else 6)
    return model, torch.tensor(tokens)


def received_bytes(host: Host) -> int:
    """Returns what the host's link has received, headers included. The caller must be on it."""
    with open("/proc/self/net/dev") as table:
        return next(int(row.split()[1]) for row in table if f"{host.interface}:" in row)


def weight_bits(model: nn.Module) -> int:
    """Returns a checksum of the weights, as rounded to bfloat16."""
    rounded = (each.detach().bfloat16().view(torch.int16) for each in model.parameters())
    return hash(tuple(hash(each.numpy().tobytes()) for each in rounded))


def train(shards: Shards, steps: int, barrier: Barrier, rehearse: bool) -> list[int]:
    """Makes each step once the reader has read the last, and returns the checksum of each state."""
    model, tokens = load(rehearse)
    optimizer = stepwell.ShardedOptimizer(
        model, torch.optim.AdamW(model.parameters(), RATE, weight_decay=0), address=shards.address
    )
    passages = tokens.unfold(0, BATCH_SHAPE[1], BATCH_SHAPE[1])
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
    model.train()
    checksums = [weight_bits(model)]
    for batch in passages[order].split(BATCH_SHAPE[0])[:steps]:
        optimizer.zero_grad()
        model(input_ids=batch, labels=batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        barrier.wait()
        optimizer.step()
        checksums.append(weight_bits(model))
    barrier.wait()
    optimizer.close()
    return checksums


def follow(
    shards: Shards, host: Host, steps: int, barrier: Barrier, rehearse: bool
) -> list[tuple[float, int]]:
    """Returns each read's bytes as a share of the model's, and the checksum of its weights."""
    model = load(rehearse)[0].bfloat16()
    whole_bytes = sum(each.nbytes for each in model.parameters())
    reads = []
    for step in range(steps + 1):
        before = received_bytes(host)
        stepwell.pull_weights(model, shards.address, min_step=step)
        reads.append(((received_bytes(host) - before) / whole_bytes, weight_bits(model)))
        barrier.wait()
    return reads


def run(options: Options) -> Section:
    steps = options.steps or STEPS
    progress(f"{MODEL}, with a reader on a link")
    run_in_worker(lambda: len(load(options.rehearse)))  # The hosts cannot download it.
    barrier = FORK.Barrier(2)
    with (
        make_hosts(2, options.programs, LINKS.link_rate) as hosts,
        start_shards(options.programs, hosts[:1]) as shards,
    ):

        def work(index: int) -> Any:
            os.environ["HF_HUB_OFFLINE"] = "1"
            hosts[index].enter()
            if index == 0:
                return train(shards, steps, barrier, options.rehearse)
            return follow(shards, hosts[index], steps, barrier, options.rehearse)

        checksums, results = run_workers(work, 2)
    if [checksum for _, checksum in results] != checksums:
        raise TrialError("the reader's weights are not the trainer's, rounded to bfloat16")

    first, *later = (share for share, _ in results)
    mean = statistics.mean(later)
    rows = {"The first": first, f"The mean of the next {steps}": mean, "The last": later[-1]}
    return Section(
        f"A reader pulls bfloat16 weights after each step of a fine-tune of {MODEL}, over a link "
        "of 500 Mbit/s.",
        ["Read", "Bytes received, of the model's"],
        [[title, f"{share:.3f}"] for title, share in rows.items()],
        {"shares": [first, *later]},
        verdicts=[
            Verdict("A following reader: bytes against the model's", mean, "at most", TARGET)
        ],
    )
