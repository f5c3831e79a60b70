"""Runs the works that were asked for, and fails if any system did."""

import functools
import json
import sys
from collections.abc import Callable

from bench.checkpoint import run_checkpoint
from bench.consolidate import run_consolidate
from bench.exchange import run_exchange
from bench.gpu import run_gpu
from bench.kernel import run_kernel
from bench.options import Options, parse_options
from bench.processes import ENVIRONMENT, prepare_environment
from bench.recovery import run_recovery
from bench.report import Section, describe_machine, format_machine, format_section, progress
from bench.systems import SYSTEMS
from bench.works import HOST, TINY

WORKS: dict[str, Callable[[Options], Section]] = {
    "host": functools.partial(run_exchange, HOST),
    "tiny": functools.partial(run_exchange, TINY),
    "consolidate": run_consolidate,
    "checkpoint": run_checkpoint,
    "recovery": run_recovery,
    "kernel": run_kernel,
    "gpu": run_gpu,
}


def main() -> int:
    options = parse_options(WORKS, SYSTEMS)
    prepare_environment()
    machine = describe_machine(options.programs)
    sections = {name: WORKS[name](options) for name in options.works}

    print(format_machine(machine))
    for name, section in sections.items():
        print(format_section(name, section), flush=True)
    failures = [failure for section in sections.values() for failure in section.failures]
    for failure in failures:
        progress(f"\n{failure}")
    if options.json:
        document = {
            "machine": machine,
            "environment": ENVIRONMENT,
            "works": {name: section.measurements for name, section in sections.items()},
            "failures": failures,
        }
        options.json.write_text(json.dumps(document, indent=2) + "\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
