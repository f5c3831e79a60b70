"""Times Stepwell's AdamW pass beside torch's fused one and DeepSpeed's, with no exchange."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from bench.model import ADAMW
from bench.options import Options
from bench.processes import TRIAL_TIMEOUT_SECONDS, TrialError, run_in_worker
from bench.reference import check_error, largest_error
from bench.report import Section, Verdict, progress

ELEMENTS = 2**26  # 1 GiB of weights, gradients and moments, which no cache holds
THREADS = (1, 2)
ROUNDS = 5
PASSES = 8
TARGET = 1.2
COLUMNS = ["Threads", "Device", "Stepwell, G/s", "torch fused, G/s", "DeepSpeed CPUAdam, G/s"]


def time_stepwell(
    programs: Path, elements: int, threads: int, passes: int, device: str
) -> tuple[str, list[float]]:
    """Returns the device's name, and the seconds of each pass."""
    arguments = (programs / "stepwell-bench-kernel", elements, threads, passes + 1, device)
    command = list(map(str, arguments))
    answer = json.loads(subprocess.check_output(command, timeout=TRIAL_TIMEOUT_SECONDS))
    return answer["device"], answer["seconds"][1:]  # the first pass faults the moments in


def fused_adamw(weight: Tensor) -> Optimizer:
    return torch.optim.AdamW([weight], fused=True, **ADAMW)


def cpu_adam(weight: Tensor) -> Optimizer:
    """Returns DeepSpeed's optimizer, which the first call on a machine compiles."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.ops.adam import DeepSpeedCPUAdam  # type: ignore

    optimizer: Optimizer = DeepSpeedCPUAdam([weight], adamw_mode=True, **ADAMW)
    return optimizer


def time_peer(
    make: Callable[[Tensor], Optimizer], elements: int, threads: int, passes: int
) -> list[float]:
    torch.set_num_threads(threads)
    weight = torch.linspace(-1, 1, elements, requires_grad=True)
    weight.grad = torch.linspace(1, 2, elements)
    sample = weight.detach()[::1009].clone()
    sample.grad = weight.grad[::1009].clone()
    optimizer, reference = make(weight), torch.optim.AdamW([sample], **ADAMW)
    seconds = []
    for _ in range(passes + 1):
        start = time.monotonic()
        optimizer.step()
        seconds.append(time.monotonic() - start)
        reference.step()
    check_error(largest_error([weight[::1009]], [sample]))
    return seconds[1:]  # the first pass allocates the moments


def add_row(section: Section, elements: int, threads: int, options: Options) -> None:
    passes = options.steps or PASSES
    peer = partial(time_peer, elements=elements, threads=threads, passes=passes)
    seconds: dict[str, list[float]] = {"stepwell": [], "torch": [], "deepspeed": []}
    progress(f"kernel: threads={threads}")
    for _ in range(options.rounds or ROUNDS):
        device, ours = time_stepwell(options.programs, elements, threads, passes, "cpu")
        seconds["stepwell"] += ours
        seconds["torch"] += run_in_worker(partial(peer, fused_adamw))
    try:
        if "deepspeed" in options.systems:
            seconds["deepspeed"] = run_in_worker(partial(peer, cpu_adam))
    except TrialError as error:
        section.failures.append(f"DeepSpeed's CPUAdam failed: {error}")
    rates = [elements / statistics.median(each) / 1e9 for each in seconds.values() if each]
    section.rows.append([str(threads), device, *(f"{rate:.2f}" for rate in rates)])
    section.measurements[f"threads={threads}"] = seconds
    measure = f"AdamW with threads={threads}: speed against torch fused"
    section.verdicts.append(Verdict(measure, rates[0] / rates[1], "at least", TARGET))


def run(options: Options) -> Section:
    elements = 2**18 if options.rehearse else ELEMENTS
    caption = f"One AdamW pass over {elements:,} parameters, in billions of parameters a second."
    section = Section(caption, COLUMNS)
    for threads in THREADS:
        add_row(section, elements, threads, options)
    return section
