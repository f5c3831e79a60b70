"""Checks the structure of the C code. scripts/lint runs it, with a finished build as its argument.

Includes must point down the layers, no tag may be defined twice, and no cycle of calls may span
more than three files. Each fault is printed on a line of its own.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

FOLDERS = ("bench", "client", "common", "examples", "kernels", "server", "storage", "tests")
MAX_CYCLE_FILES = 3

BASE = ("common/base/", "common/shm/")
WIRE = (*BASE, "kernels/", "common/wire/", "stepwell/", "protobuf-c/")
MODEL = (*WIRE, "common/model/")
GRPC = (*MODEL, "common/grpc/", "common/process/")
SERVER_CORE = (*MODEL, "server/shared/")

# What the files of each folder may include, beside their own folder. The longest match applies.
LAYERS: Mapping[str, tuple[str, ...]] = {
    "common/base/": (),
    "common/shm/": BASE,
    "kernels/": BASE,
    "common/wire/": WIRE,
    "common/model/": MODEL,
    "common/grpc/": (*WIRE, "grpc/"),
    "common/process/": GRPC,
    "storage/": MODEL,
    "server/shared/": MODEL,
    "server/shard/": SERVER_CORE,
    "server/lead/": SERVER_CORE,
    "server/introspection/": (*GRPC, "grpc/health/", "grpc/reflection/"),
    "server/": (*GRPC, "storage/"),
    "client/core/": MODEL,
    "client/cli/": (*GRPC, "storage/"),
    "client/": GRPC,
}
# The handlers of calls use the job and its state, and never the other way round.
FORBIDDEN: Mapping[str, str] = {
    "server/lead/job/": "server/lead/rpc/",
    "server/lead/state/": "server/lead/rpc/",
}
# An include that starts with none of these is of a system header, which any layer may use.
LAYERED = (*(f"{folder}/" for folder in FOLDERS), "stepwell/", "protobuf-c/", "grpc/")

INCLUDE = re.compile(r'^#include ["<]([^">]+)[">]', re.MULTILINE)
TAG = re.compile(r"\b(?:struct|enum|union) (\w+) \{")


def read_sources(root: Path) -> dict[str, str]:
    return {
        path.relative_to(root).as_posix(): path.read_text()
        for folder in FOLDERS
        for path in sorted((root / folder).rglob("*"))
        if path.suffix in (".c", ".h", ".cu", ".cpp")
    }


def find_upward_includes(sources: Mapping[str, str]) -> Iterator[str]:
    for name, text in sources.items():
        if name.startswith(("bench/", "examples/", "tests/")):
            continue
        layer = max((layer for layer in LAYERS if name.startswith(layer)), key=len, default=None)
        if layer is None:
            yield f"{name} is in no layer; move it, or add its folder to LAYERS"
            continue
        forbidden = tuple(above for below, above in FORBIDDEN.items() if name.startswith(below))
        for header in INCLUDE.findall(text):
            allowed = header.startswith((layer, *LAYERS[layer])) or not header.startswith(LAYERED)
            if not allowed or header.startswith(forbidden):
                yield f"{name} includes {header}, which is not in a layer below it"


def find_repeated_tags(sources: Mapping[str, str]) -> Iterator[str]:
    files = defaultdict(list)
    for name, text in sources.items():
        for tag in set(TAG.findall(text)):
            files[tag].append(name)
    for tag, names in sorted(files.items()):
        if len(names) > 1:
            yield f"the tag {tag} is defined in {' and '.join(names)}"


def read_calls(root: Path, build: Path) -> dict[str, set[str]]:
    """Return, for each compiled file, the files whose symbols it uses."""
    source_of = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        output = Path(entry["directory"], re.findall(r" -o (\S+)", entry["command"])[0])
        if source.is_relative_to(root) and not source.is_relative_to(build) and output.exists():
            source_of[str(output)] = source.relative_to(root).as_posix()

    command = ["nm", "--portability", "--print-file-name", "--extern-only", *source_of]
    definers, needs = defaultdict(set), defaultdict(set)
    for line in subprocess.check_output(command, text=True).splitlines():
        output_name, _, rest = line.rpartition(": ")
        symbol, kind = rest.split()[:2]
        if kind == "U":
            needs[source_of[output_name]].add(symbol)
        else:
            definers[symbol].add(source_of[output_name])

    # Programs that are never linked together may define the same symbol, so a file is taken to use
    # only definitions in its own top folder. The layers keep cycles from crossing those.
    return {
        name: {
            other
            for symbol in symbols
            for other in definers[symbol]
            if other.split("/")[0] == name.split("/")[0]
        }
        for name, symbols in needs.items()
    }


def find_long_cycles(calls: Mapping[str, set[str]]) -> Iterator[str]:
    reach = {}
    for name in calls:
        seen, queue = {name}, [name]
        while queue:
            fresh = calls.get(queue.pop(), set()) - seen
            seen |= fresh
            queue += fresh
        reach[name] = seen
    cycles = {
        tuple(sorted(other for other in seen if name in reach.get(other, ())))
        for name, seen in reach.items()
    }
    for cycle in sorted(cycles):
        if len(cycle) > MAX_CYCLE_FILES:
            yield f"these {len(cycle)} files call each other: {' '.join(cycle)}"


def main() -> int:
    root = Path(__file__).resolve().parent.parent
    sources = read_sources(root)
    faults = [
        *find_upward_includes(sources),
        *find_repeated_tags(sources),
        *find_long_cycles(read_calls(root, Path(sys.argv[1]).resolve())),
    ]
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
