#!/usr/bin/env python3
"""Fails unless the AMD machine code in each PROGRAM passes the self-test in the interpreter, with the fast and the
portable kernels.

The code objects are read out of the programs themselves, for Linux or Windows, and must be byte for byte those in the
build's test program. Targets with the same machine code share one run. The build folder remembers a pass for as long
as the test, its program and the interpreter stay the same.
"""

import argparse
import ctypes
import hashlib
import os
import re
import struct
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SELFTEST = ROOT / "tests" / "rdna" / "test_selftest.py"
CASES = ["test_every_fast_kernel_passes", "test_the_portable_kernels_pass_alone"]

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
MAX_IMAGE_BYTES = 64 << 20
TARGET = re.compile(rb"amdgcn-amd-amdhsa--(gfx\d+)")  # in a code object's notes
SHT_PROGBITS, SHT_NOTE, SHF_ALLOC = 1, 7, 2


def zstd_frames(data: bytes) -> Iterator[bytes]:
    """The content of each Zstandard frame that lies anywhere in `data`."""
    zstd = ctypes.CDLL("libzstd.so.1")
    zstd.ZSTD_findFrameCompressedSize.restype = zstd.ZSTD_decompress.restype = ctypes.c_ssize_t  # errors are negative
    source, content = ctypes.create_string_buffer(data), ctypes.create_string_buffer(MAX_IMAGE_BYTES)
    for magic in re.finditer(re.escape(ZSTD_MAGIC), data):
        frame = ctypes.byref(source, magic.start())
        size = zstd.ZSTD_findFrameCompressedSize(frame, ctypes.c_size_t(len(data) - magic.start()))
        if size > 0:
            size = zstd.ZSTD_decompress(content, ctypes.c_size_t(MAX_IMAGE_BYTES), frame, ctypes.c_size_t(size))
        if size > 0:
            yield ctypes.string_at(content, size)


def code_objects(program: Path) -> dict[str, list[bytes]]:
    """Those that a program embeds, by target."""
    objects = defaultdict(list)
    for image in zstd_frames(program.read_bytes()):
        if target := TARGET.search(image):
            objects[target[1].decode()].append(image)
    return objects


def loaded_sections(code_object: bytes) -> Iterator[bytes]:
    """Instructions, kernel descriptors, constants and notes, without the target's name."""
    table, entry_bytes, count = struct.unpack_from("<Q10xHH", code_object, 0x28)
    for index in range(count):
        kind, flags, offset, size = struct.unpack_from("<4xIQ8xQQ", code_object, table + index * entry_bytes)
        if kind in (SHT_PROGBITS, SHT_NOTE) and flags & SHF_ALLOC:
            yield TARGET.sub(b"", code_object[offset : offset + size])


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def passes_selftest(build: Path, target: str) -> bool:
    command = [sys.executable, "-B", str(SELFTEST), *(f"SelfTest_{target}.{case}" for case in CASES)]
    return subprocess.run(command, env=os.environ | {"MORAINE": str(build / "moraine")}).returncode == 0


def check(build: Path, programs: list[Path]) -> None:
    tester = build / "tests" / "selftest" / "test_card"
    tested = code_objects(tester)
    for image in re.findall(r'[^";]+\.gfx\d+(?=[";])', (build / "kernels" / "images.cmake").read_text()):
        if Path(image).read_bytes() not in tested[Path(image).suffix[1:]]:
            sys.exit(f"{tester} lacks {image}: build it again")
    for program in programs:
        packed = code_objects(program)
        if others := [target for target in sorted({*packed, *tested}) if packed.get(target) != tested.get(target)]:
            sys.exit(f"{program} has other code for {', '.join(others)} than {tester}: build both from one source")

    alike = defaultdict(list)
    for target, objects in tested.items():
        alike[digest(section for image in objects for section in loaded_sections(image))].append(target)
    setting = digest(path.read_bytes() for path in [SELFTEST, tester, *sorted((build / "rdna").rglob("*.so"))])
    passes = build / "passed" / setting
    passes.mkdir(parents=True, exist_ok=True)
    for code, targets in alike.items():
        if not (passes / code).exists() and not passes_selftest(build, targets[0]):
            sys.exit(f"The machine code of {', '.join(targets)} has not passed the interpreter, so it is not released.")
        (passes / code).touch()
        print(f"{', '.join(targets)}: passed, as {code[:16]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--build", type=Path, required=True, help="a build of the targets rdna and test_selftest_card")
    parser.add_argument("programs", type=Path, nargs="+", metavar="PROGRAM")
    arguments = parser.parse_args()
    check(arguments.build.resolve(), arguments.programs)
