"""Times Stepwell's AdamW pass beside torch.optim.AdamW(fused=True), with no exchange."""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch

from bench.options import Options
from bench.processes import TRIAL_TIMEOUT_SECONDS, TrialError, run_workers
from bench.report import Section, progress

ELEMENTS = 2**26  # 1 GiB of weights, gradients and moments, which no cache holds
THREADS = (1, 2)
PASSES = 10
COLUMNS = ["Threads", "Device", "Stepwell, G/s", "torch fused, G/s", "Speed against torch"]


def time_stepwell(
    programs: Path, elements: int, threads: int, passes: int, device: str
) -> tuple[str, list[float]]:
    """Returns the device's name, and the seconds of each pass."""
    arguments = (programs / "stepwell-bench-kernel", elements, threads, passes + 1, device)
    command = list(map(str, arguments))
    answer = json.loads(subprocess.check_output(command, timeout=TRIAL_TIMEOUT_SECONDS))
    return answer["device"], answer["seconds"][1:]  # the first pass faults the moments in


def torch_worker(_rank: int, threads: int, passes: int, output: Path) -> None:
    torch.set_num_threads(threads)
    weight = torch.linspace(-1, 1, ELEMENTS, requires_grad=True)
    weight.grad = torch.linspace(1, 2, ELEMENTS)
    optimizer = torch.optim.AdamW([weight], fused=True)
    optimizer.step()  # allocates the moments
    seconds = []
    for _ in range(passes):
        start = time.monotonic()
        optimizer.step()
        seconds.append(time.monotonic() - start)
    output.write_text(json.dumps(seconds))


def time_torch(threads: int, passes: int) -> list[float]:
    # Only a worker has the benchmark's environment, huge pages included.
    with tempfile.NamedTemporaryFile(prefix="stepwell-bench-") as output:
        run_workers(torch_worker, 1, threads, passes, Path(output.name))
        seconds: list[float] = json.load(output)
    return seconds


def add_row(section: Section, threads: int, passes: int, options: Options) -> None:
    ours: list[float] = []
    theirs: list[float] = []
    for index in range(options.rounds):
        progress(f"kernel, threads={threads}: round {index + 1} of {options.rounds}")
        device, seconds = time_stepwell(options.programs, ELEMENTS, threads, passes, "cpu")
        ours += seconds
        theirs += time_torch(threads, passes)
    our_rate, their_rate = (ELEMENTS / statistics.median(each) / 1e9 for each in (ours, theirs))
    figures = [f"{our_rate:.2f}", f"{their_rate:.2f}", f"{our_rate / their_rate:.2f}x"]
    section.rows.append([str(threads), device, *figures])
    section.measurements[f"threads={threads}"] = {
        "device": device,
        "stepwell_seconds": ours,
        "torch_seconds": theirs,
    }


def run_kernel(options: Options) -> Section:
    passes = options.steps or PASSES
    caption = (
        f"One AdamW pass over {ELEMENTS:,} parameters, in billions of parameters a second. "
        f"Median of {options.rounds} x {passes} passes."
    )
    section = Section(caption, COLUMNS)
    for threads in THREADS:
        try:
            add_row(section, threads, passes, options)
        except (TrialError, OSError, subprocess.SubprocessError) as error:
            section.failures.append(f"kernel failed with threads={threads}: {error}")
    return section
