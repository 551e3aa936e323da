#!/usr/bin/env python3
"""Looks in a build's kernels for the code that clang 21 and 22 miscompile for AMD (llvm-project pull request 183792).

Their pass StructurizeCFG may move a free instruction, such as a pointer's increment, out of a branch. Where three or
more paths meet after that branch, some then get the wrong value. No flag turns this off, so this script compares the
code before and after the pass. The cure is to compute the value without a branch.

It needs the `opt` and `llc` that belong to the build's clang.
"""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

Values = dict[tuple[str, str], tuple[str, str]]  # the block and the instruction, by function and name


def output(command: list[str], feed: str = "") -> str:
    return subprocess.run(command, input=feed, stdout=subprocess.PIPE, text=True, check=True).stdout


def values_in(module: str) -> Values:
    values: Values = {}
    function = block = ""
    for line in module.splitlines():
        if match := re.match(r"\s*define .*?@(\w+)", line):
            function = match[1]
        elif match := re.fullmatch(r"\s*([\w.$-]+):(\s+;.*)?", line):
            block = match[1]
        elif match := re.match(r"\s+(%[A-Za-z_][\w.$-]*) = (.*)", line):
            values[function, match[1]] = block, match[2]
    return values


def suspects(clang: list[str], source: Path) -> list[str]:
    opt, llc = (output([clang[0], f"-print-prog-name={tool}"]).strip() for tool in ("opt", "llc"))
    module = output([*clang, "-w", "-fno-discard-value-names", "-S", "-emit-llvm", "-o", "-", str(source)])
    named = output([opt, "-passes=instnamer", "-S"], module)
    before, after = (
        values_in(output([llc, "-O3", f"-stop-{side}=structurizecfg", "-o", "-"], named))
        for side in ("before", "after")
    )
    if not before:
        sys.exit(f"llc printed no code for {source}")
    phis = [(key[0], text) for key, (_, text) in before.items() if text.startswith("phi") and text.count("[ ") > 2]
    return [
        f"{source.name}: kernel {function}: {name} = {text}"
        for (function, name), (block, text) in before.items()
        if after.get((function, name), (block,))[0] != block
        and any(owner == function and f"[ {name}," in phi for owner, phi in phis)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build", type=Path, help="a build folder, whose compiler and flags are used")
    parser.add_argument("sources", type=Path, nargs="*", help="default: all kernels")
    parser.add_argument("--target", default="gfx1100")
    arguments = parser.parse_args()
    settings = dict(re.findall(r'set\((\w+) "(.*)"\)', (arguments.build / "kernels" / "images.cmake").read_text()))
    clang = [*settings["hip_command"].split(";"), f"--offload-arch={arguments.target}"]
    sources = arguments.sources or sorted(ROOT.glob("src/backend/gpu/kernels/*.cu"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = [line for lines in pool.map(lambda source: suspects(clang, source), sources) for line in lines]
    print(
        *found, f"{arguments.target}: {len(sources)} files, {len(found)} values moved out of a nested branch", sep="\n"
    )
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
