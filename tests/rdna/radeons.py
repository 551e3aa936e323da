"""The AMD targets of the build that $MORAINE belongs to, and running its programs on them.

Importing this module ends the test with status 77, skipped, if the build has no such target or no interpreter.
"""

import csv
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MORAINE = Path(os.environ["MORAINE"]).resolve()
BUILD = MORAINE.parent
RUN = BUILD / "rdna" / "run"
SETTINGS = dict(re.findall(r'set\((\w+) "(.*)"\)', (BUILD / "kernels" / "images.cmake").read_text()))
TARGETS = [target for target in SETTINGS["targets"].split() if target.startswith("gfx")]
COMPILE = SETTINGS["hip_command"].split(";")  # as the kernels are, apart from the target

if not TARGETS or not RUN.exists():
    print("skipped: needs a build with an AMD target and the libLLVM of LLVM 21 or later, as tools/run_amd.sh makes")
    sys.exit(77)


def run(target, *command, **options):
    return subprocess.run([RUN, target, *map(str, command)], cwd=ROOT, capture_output=True, text=True, **options)


def succeed(target, *command, **options):
    done = run(target, *command, **options)
    assert done.returncode == 0, f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def read_counts(path):
    """Launches, those with fewer than four waves a SIMD, and executed instructions by unit, of each kernel."""
    counts = defaultdict(Counter)
    with open(path) as file:
        for row in csv.DictReader(file):
            kernel, waves = row.pop("kernel"), int(row.pop("waves"))
            row["under_four_waves"] = row["launches"] if waves < 4 else 0
            counts[kernel].update({column: int(value) for column, value in row.items()})
    return counts


def for_each_target(case):
    """Replaces a class of tests with one subclass for each target, which it has as `target`."""
    module = sys.modules[case.__module__]
    for target in TARGETS:
        name = f"{case.__name__}_{target}"
        setattr(module, name, type(name, (case,), {"target": target, "__module__": case.__module__}))
