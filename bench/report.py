"""What a run prints: Markdown on standard output, progress on standard error."""

import importlib.metadata
import itertools
import operator
import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

# The other columns hold figures, and align right.
TEXT_COLUMNS = {
    "Work",
    "Read",
    "System",
    "Settings",
    "Device",
    "Measure",
    "Beside",
    "Target",
    "Result",
}
VERDICT_COLUMNS = ["Measure", "Figure", "Target", "Result"]


@dataclass(frozen=True)
class Verdict:
    """A ratio beside its target."""

    measure: str
    ratio: float
    bound: Literal["at least", "over", "at most"]
    target: float

    @property
    def met(self) -> bool:
        compare = {"at least": operator.ge, "over": operator.gt, "at most": operator.le}
        return bool(compare[self.bound](self.ratio, self.target))

    def row(self) -> list[str]:
        result = "met" if self.met else "**missed**"
        return [self.measure, f"{self.ratio:.2f}x", f"{self.bound} {self.target:.2f}x", result]


@dataclass
class Section:
    """The result of one work."""

    caption: str
    columns: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)  # A row may stop short of the last column.
    measurements: dict[str, object] = field(default_factory=dict)  # for --json
    failures: list[str] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    seconds: float = 0


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f}"


def mebibytes(count: float) -> str:
    return f"{count / 2**20:,.0f}"


def progress(line: str) -> None:
    print(line.rstrip(), file=sys.stderr, flush=True)


def installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "none"


def describe_machine(programs: Path) -> dict[str, str]:
    version = subprocess.check_output([programs / "stepwell", "--version"], text=True)
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = model[1] if model else platform.machine()
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "Processor": f"{processor}, {torch.backends.cpu.get_cpu_capability()}",
        "Cores": str(len(os.sched_getaffinity(0))),
        "Memory": f"{memory_bytes / 2**30:.0f} GiB",
        "Linux": platform.release(),
        "TCP": Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip(),
        "Python": platform.python_version(),
        "PyTorch": torch.__version__,
        "fairscale": installed_version("fairscale"),
        "DeepSpeed": installed_version("deepspeed"),
        "torchft": installed_version("torchft"),
        "Stepwell": version.split()[-1],
    }


def format_table(columns: list[str], rows: list[list[str]], *, text: bool = False) -> str:
    """Returns a Markdown table, padded so that it reads as well in a terminal as on a page."""
    padded = []
    for heading, *cells in itertools.zip_longest(columns, *rows, fillvalue=""):
        width = max(3, *(len(cell) for cell in (heading, *cells)))
        left = text or heading in TEXT_COLUMNS
        rule = "-" * width if left else "-" * (width - 1) + ":"
        align = str.ljust if left else str.rjust
        padded.append([align(cell, width) for cell in (heading, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def format_machine(machine: dict[str, str]) -> str:
    return format_table(list(machine), [list(machine.values())], text=True)


def format_section(name: str, section: Section) -> str:
    parts = [f"\n## {name} ({section.seconds:.0f} s)", section.caption]
    if section.rows:
        parts.append(format_table(section.columns, section.rows))
    if section.verdicts:
        parts.append(format_table(VERDICT_COLUMNS, [each.row() for each in section.verdicts]))
    return "\n\n".join(parts)


def format_summary(sections: dict[str, Section]) -> str:
    rows = []
    for name, section in sections.items():
        rows += [[name, *verdict.row()] for verdict in section.verdicts]
        if section.failures:
            rows.append([name, "", "", "", "**failed**"])
    seconds = sum(section.seconds for section in sections.values())
    return f"\n## Targets ({seconds:.0f} s)\n\n{format_table(['Work', *VERDICT_COLUMNS], rows)}"
