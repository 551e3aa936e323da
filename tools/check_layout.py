#!/usr/bin/env python3
"""Holds src/ to its layout: each folder includes only the folders that its row permits, no headers include each other
in a cycle, and no type name is defined twice. With --build, also: no object refers to a folder that is listed before
its own."""

import argparse
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

# What each folder may include beside itself and base/. A folder names only those that are listed after it. linux/,
# windows/, simd/ and codebooks/ belong to their parents.
PERMITTED = {
    "cli": "cli/bench cli/commands cli/session cli/options cli/io",
    "cli/bench": "cli/bench/remote cli/commands cli/session cli/options cli/io json",
    "cli/bench/remote": "cli/options cli/io json",
    "cli/commands": "cli/session cli/options cli/io server hub chat json",
    "cli/session": "cli/options cli/io hub json",
    "cli/options": "cli/io hub chat json",
    "cli/io": "json",
    "server": "server/api chat json",
    "server/api": "chat json",
    "hub": "json format",
    "chat": "grammar json",
    "grammar": "json",
    "engine": "plan prefix_cache speculative sampling selftest model experts backend/gpu backend/cpu "
    "backend device picture format",
    "machine": "selftest backend/cpu device",
    "plan": "prefix_cache model experts backend/gpu backend/cpu backend device",
    "prefix_cache": "speculative model backend",
    "speculative": "backend",
    "sampling": "model backend format",
    "selftest": "model backend/gpu backend/gpu/kernels backend/cpu backend device",
    "model": "backend format",
    "experts": "experts/policy backend/gpu backend/cpu backend device",
    "experts/policy": "",
    "backend/gpu": "backend/gpu/kernels backend device",
    "backend/gpu/kernels": "backend format",
    "backend/cpu": "backend",
    "backend": "format",
    "device": "",
    "picture": "",
    "format": "",
    "json": "",
    "base": "",
}
PARTS = {"linux", "windows", "simd", "codebooks"}

TYPE_NAME = re.compile(r"^(?:typedef )?(?:struct|enum|union) (mr_\w+) \{|^typedef [^;{(]*\b(mr_\w+);", re.MULTILINE)
OPAQUE = re.compile(r"^typedef struct (\w+) \1;", re.MULTILINE)


def folder_of(path: str) -> str:
    return "/".join(part for part in Path(path).parent.parts if part not in PARTS)


def table_faults() -> list[str]:
    order = list(PERMITTED)
    return [
        f"the table lets {folder}/ include {other}/, which is not listed after it"
        for folder, row in PERMITTED.items()
        for other in row.split()
        if other not in order[order.index(folder) + 1 :]
    ]


def include_faults(texts: dict[str, str]) -> list[str]:
    faults = []
    includes = {path: set(re.findall(r'^#include "(\w+/[^"]+)"', text, re.MULTILINE)) for path, text in texts.items()}
    for path, headers in includes.items():
        folder = folder_of(path)
        if folder not in PERMITTED:
            faults.append(f"{path}: {folder}/ has no row in the table of tools/check_layout.py")
            continue
        permitted = {folder, "base", *PERMITTED[folder].split()}
        faults += [
            f"{path} includes {header}, but {folder}/ may not include {folder_of(header)}/"
            for header in sorted(headers)
            if folder_of(header) not in permitted
        ]
    try:
        TopologicalSorter(includes).prepare()
    except CycleError as error:
        faults.append(f"these headers include each other: {', '.join(error.args[1])}")
    return faults


def type_faults(texts: dict[str, str]) -> list[str]:
    """Linux and Windows each define their own of a type, and count as one."""
    places = defaultdict(set)
    for path, text in texts.items():
        for match in TYPE_NAME.finditer(OPAQUE.sub("", text)):
            places[match[1] or match[2]].add(re.sub("/(linux|windows)/", "/", path))
    return [f"{name} is defined in {' and '.join(sorted(paths))}" for name, paths in places.items() if len(paths) > 1]


def call_faults(build: Path, texts: dict[str, str]) -> list[str]:
    defined: dict[str, str] = {}
    used: dict[str, list[str]] = defaultdict(list)
    objects = [str(path) for path in build.glob("CMakeFiles/*.dir/src/**/*.c.o")]
    if not objects:
        return [f"{build} has no objects: build it first"]
    listing = subprocess.run(["nm", "--extern-only", "--print-file-name", *objects], capture_output=True, text=True)
    for path, kind, symbol in re.findall(r"\.dir/src/(\S+)\.o:\S* +(\w) (\w+)$", listing.stdout, re.MULTILINE):
        if path in texts and kind == "U":
            used[path].append(symbol)
        elif path in texts:
            defined[symbol] = path
    place = {folder: number for number, folder in enumerate(PERMITTED)}
    return [
        f"{path} refers to {symbol} of {defined[symbol]}, whose folder is above its own"
        for path, symbols in sorted(used.items())
        for symbol in symbols
        if symbol in defined and place[folder_of(defined[symbol])] < place[folder_of(path)]
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path(__file__).resolve().parents[1] / "src")
    parser.add_argument("--build", type=Path)
    arguments = parser.parse_args()
    source = arguments.source
    files = (path for path in sorted(source.rglob("*")) if path.suffix in (".c", ".h", ".cu"))
    texts = {path.relative_to(source).as_posix(): path.read_text() for path in files}
    faults = table_faults() + include_faults(texts) + type_faults(texts)
    if arguments.build:
        faults += call_faults(arguments.build, texts)
    print(*faults, f"{len(texts)} files, {len(faults)} faults of layout", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
