"""Times the step of a script that clips with torch's function, or that edits its weights."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

from bench.deployment import Trainer, deploy
from bench.options import Options
from bench.processes import TrialError
from bench.report import Section, milliseconds
from bench.systems import SYSTEMS
from bench.workload import HOST

STEPS, WARMUP_STEPS = 11, 2


def scale_weights(parameters: list[nn.Parameter], factor: float) -> None:
    for parameter in parameters:
        parameter.data.mul_(factor)


# Each runs between backward and the step. The edits come last, as they move weights out of shared
# memory for a while.
SCRIPTS: dict[str, Callable[[list[nn.Parameter]], object]] = {
    "Nothing": lambda _: None,
    "torch's clip": lambda parameters: nn.utils.clip_grad_norm_(parameters, 1.0),
    "One small tensor is edited": lambda parameters: scale_weights(parameters[-1:], 0.999),
    "Every weight is written, unchanged": lambda parameters: scale_weights(parameters, 1),
    "Every weight is edited": lambda parameters: scale_weights(parameters, 0.999),
}


def time_scripts(trainer: Trainer) -> tuple[dict[str, float], float]:
    """Returns each script's median time from backward to the step's end, and the weights' sum."""
    model, optimizer = trainer.setup.model, trainer.setup.optimizers[0]
    parameters, medians = list(model.parameters()), {}
    for name, script in SCRIPTS.items():
        seconds = []
        for step in range(STEPS):
            model.zero_grad()
            model(trainer.workload.model.batch(trainer.rank, step)).sum().backward()
            trainer.barrier.wait()
            start = time.monotonic()
            script(parameters)
            optimizer.step()
            seconds.append(time.monotonic() - start)
        medians[name] = statistics.median(seconds[WARMUP_STEPS:])
    return medians, sum(each.detach().sum(dtype=torch.float64).item() for each in parameters)


def run(options: Options) -> Section:
    workload = options.adjust(HOST)
    with deploy(workload, SYSTEMS["stepwell"], options.programs) as deployment:
        ranks = deployment.run(time_scripts, {})
    if len({total for _, total in ranks}) != 1:
        raise TrialError("the ranks ended at different weights")
    medians = {name: max(each[name] for each, _ in ranks) for name in SCRIPTS}
    rows = [
        [name, milliseconds(seconds), f"{seconds / medians['Nothing']:.2f}x"]
        for name, seconds in medians.items()
    ]
    caption = f"From the end of backward to the end of an AdamW step: {workload.describe()}."
    return Section(caption, ["Work", "Time, ms", "Against nothing"], rows, dict(medians))
