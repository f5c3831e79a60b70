"""What a run prints: Markdown on standard output, progress on standard error."""

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch

# The rest hold figures, and align right.
TEXT_COLUMNS = {"System", "Settings", "Device", "Measure", "Beside", "Target", "Result"}


@dataclass
class Section:
    """The result of one work."""

    caption: str
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    measurements: dict[str, object] = field(default_factory=dict)  # for --json
    failures: list[str] = field(default_factory=list)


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
        "Python": platform.python_version(),
        "PyTorch": torch.__version__,
        "fairscale": installed_version("fairscale"),
        "Stepwell": version.split()[-1],
    }


def format_table(columns: list[str], rows: list[list[str]], *, text: bool = False) -> str:
    """Padded, so that it reads as well in a terminal as on a page."""
    padded = []
    for heading, *cells in zip(columns, *rows, strict=True):
        width = max(3, *(len(cell) for cell in (heading, *cells)))
        left = text or heading in TEXT_COLUMNS
        rule = "-" * width if left else "-" * (width - 1) + ":"
        align = str.ljust if left else str.rjust
        padded.append([align(cell, width) for cell in (heading, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def format_machine(machine: dict[str, str]) -> str:
    return format_table(list(machine), [list(machine.values())], text=True)


def format_section(name: str, section: Section) -> str:
    return f"\n## {name}\n\n{section.caption}\n\n{format_table(section.columns, section.rows)}"
