#!/usr/bin/env python3
"""Checks in the kernels' machine code what a compiler could quietly get wrong: that the hot kernels use the dot and
matrix instructions, that the mailbox's flags reach the host, that no kernel uses scratch memory, and that a kernel
which exchanges values between lanes has a portable version which does not use the same instructions.

AMD's code needs llvm-objdump and llvm-readelf, 19 or later, and NVIDIA's needs cuobjdump and nvdisasm. The exit status
is 1 after a fault, and otherwise 77 if a target went unchecked for lack of them.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# The kernels that need each kind of instruction. Every pattern must name some.
NEEDS = {
    "dot": ["expert_matvec_gate_up_.*", "expert_matvec_down_.*", "matvec_.*", "hc_up_one", "moe_route"],
    "matrix": [
        "(hc_)?gemm_.*",
        "attention_(dense_)?(f16|int8)",
        "indexer_score",
        "delta_(prepare|scan.*)",
    ],
    "integer_matrix": ["q2_0_expert_gemm.*"],
    "release": ["moe_route", "copy_buffer"],
    "acquire": ["moe_combine"],
    "clock": ["moe_combine"],
}
# These need "matrix" on the targets that dequantise (kernels/mmq_choice.h), and else "integer_matrix".
QUANTISED_GEMMS, DEQUANTISING = ["mmq.*", "expert_gemm.*"], ("gfx11", "gfx12", "sm_90", "compute_90")


@dataclass(frozen=True)
class Family:
    dot: str
    matrix: str
    integer_matrix: str
    release: str
    acquire: str
    clock: str
    cross_lane: str


AMD_CROSS_LANE = "_dpp|permlane|permute|swizzle|wmma"
# By the start of a target's name.
FAMILIES = {
    "gfx10": Family(
        "v_dot4c?_i32_i8",
        "v_dot2c_f32_f16_dpp",
        "v_dot4c_i32_i8_dpp",
        "s_waitcnt_vscnt",
        "buffer_gl1_inv",
        "s_memrealtime",
        AMD_CROSS_LANE,
    ),
    "gfx11": Family(
        "v_dot4_i32_iu8",
        "v_wmma_f32",
        "v_wmma_i32",
        "s_waitcnt_vscnt",
        "buffer_gl1_inv",
        "GET_REALTIME",
        AMD_CROSS_LANE,
    ),
    "gfx12": Family(
        "v_dot4_i32_iu8",
        "v_wmma_f32",
        "v_wmma_i32",
        "global_wb scope:SCOPE_SYS",
        "global_inv scope:SCOPE_SYS",
        "GET_REALTIME",
        AMD_CROSS_LANE,
    ),
    "sm_": Family(
        r"IDP\.4A",
        "HMMA",
        "IMMA",
        r"MEMBAR\.\w+\.SYS",
        r"LDG?\.E\.STRONG\.SYS",
        "GLOBALTIMER",
        "SHFL|REDUX|[HI]MMA|LDSM",
    ),
    "compute_": Family(
        "dp4a",
        r"mma\.sync.*f16",
        r"mma\.sync.*s8",
        r"st\.release\.sys",
        r"ld\.acquire\.sys",
        "%globaltimer",
        "shfl|redux|mma|ldmatrix",
    ),
}
# Tuned kernels, and the general ones whose portable versions replace them.
TUNED = r"^(matvec|hc_up|expert_matvec_(?:gate_up|down))_.*", r"\1_any"


@dataclass(frozen=True)
class Kernel:
    name: str
    code: str
    scratch: int


class MissingTool(Exception):
    pass


def run(tool: str, *arguments: str | Path) -> str:
    """The output of a tool from the path, from ROCm, from the CUDA toolkit or from NVIDIA's Python packages."""
    wheels = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin")
    folders = os.pathsep.join([*os.get_exec_path(), "/opt/rocm/llvm/bin", "/usr/local/cuda/bin", *map(str, wheels)])
    names = [*(f"{tool}-{release}" for release in range(23, 18, -1)), tool]
    for path in filter(None, (shutil.which(name, path=folders) for name in names)):
        done = subprocess.run([path, *arguments], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{path} failed: {done.stderr}")
        return done.stdout
    raise MissingTool(tool)


def sections(heading: str, text: str) -> dict[str, str]:
    """What follows each line that matches `heading`, by that pattern's one group."""
    parts = re.split(heading, text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2]))


def read_amd(image: Path) -> list[Kernel]:
    code = sections(r"^[0-9a-f]+ <(\w+)>:$", run("llvm-objdump", "--disassemble", image))
    notes = run("llvm-readelf", "--notes", image)
    sizes = re.findall(r"\.private_segment_fixed_size: +(\d+).*?\.symbol: +(\w+)\.kd", notes, re.DOTALL)
    return [Kernel(name, code[name], int(scratch)) for scratch, name in sizes]


def read_cubin(image: Path) -> list[Kernel]:
    code = sections(r"^\.text\.(\w+):$", run("nvdisasm", "--print-code", "--no-dataflow", image))
    sizes = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", run("cuobjdump", "--dump-resource-usage", image))
    return [Kernel(name, code[name], int(scratch)) for name, scratch in sizes]


def read_ptx(image: Path) -> list[Kernel]:
    """Registers are allotted by the driver, so only arrays in scratch memory show."""
    return [
        Kernel(name, code, sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", code))))
        for name, code in sections(r"^\.visible \.entry (\w+)\($", image.read_text()).items()
    ]


def find_faults(target: str, kernels: list[Kernel]) -> list[str]:
    family = next(family for start, family in FAMILIES.items() if target.startswith(start))
    faults = [f"{k.name} uses {k.scratch} bytes of scratch" for k in kernels if k.scratch]
    names = {k.name for k in kernels}
    for k in kernels:
        twins = {f"portable_{re.sub(*TUNED, k.name)}", f"portable_{k.name}_thin"}
        if re.search(family.cross_lane, k.code) and not twins & names:
            faults.append(f"{k.name} has a cross-lane instruction, and no portable version without one")
    gemms_need = "matrix" if target.startswith(DEQUANTISING) else "integer_matrix"
    up_needs = "dot" if target.startswith("gfx") else "integer_matrix"  # only CUDA has MR_NARROW_MMA
    for need, patterns in [*NEEDS.items(), (gemms_need, QUANTISED_GEMMS), (up_needs, ["hc_up_any"])]:
        instruction = getattr(family, need)
        for pattern in patterns:
            named = [k for k in kernels if re.fullmatch(pattern, k.name)]
            if not named:
                faults.append(f"no kernel is named {pattern}")
            faults += [f"{k.name} lacks {need} ({instruction})" for k in named if not re.search(instruction, k.code)]
    return faults


def built_images(build: Path) -> dict[str, list[Path]]:
    """The images that the build embeds, by target. Those of earlier settings may still lie beside them."""
    listing = build / "kernels" / "images.cmake"
    match = re.search(r'set\(images "(.+)"\)', listing.read_text()) if listing.exists() else None
    if not match:
        sys.exit(f"{build} has no GPU targets: configure it with MORAINE_GPU_TARGETS")
    images: dict[str, list[Path]] = {}
    for image in map(Path, match[1].split(";")):
        if not image.exists():
            sys.exit(f"{image} is missing: build the target `kernels`")
        images.setdefault(image.suffix[1:], []).append(image)
    return images


def compile_kernels(targets: list[str]) -> Path:
    build = ROOT / "build-kernels"
    options = ["-DMORAINE_TESTS=OFF", "-DMORAINE_WERROR=ON", f"-DMORAINE_GPU_TARGETS={' '.join(targets) or 'all'}"]
    for command in (
        ["cmake", "-S", str(ROOT), "-B", str(build), "-G", "Ninja", *options],
        ["cmake", "--build", str(build), "--target", "kernels", "--parallel", str(os.cpu_count())],
    ):
        if subprocess.run(command).returncode:
            sys.exit(1)
    return build


def check(images: dict[str, list[Path]]) -> int:
    failed = skipped = False
    for target, files in images.items():
        read = read_amd if target.startswith("gfx") else read_cubin if target.startswith("sm_") else read_ptx
        try:
            kernels = [kernel for image in files for kernel in read(image)]
        except MissingTool as tool:
            print(f"{target}: not checked, because {tool} is not installed")
            skipped = True
            continue
        faults = find_faults(target, kernels)
        print(f"{target}: {len(kernels)} kernels, {len(faults)} faults")
        for fault in faults:
            print(f"  {fault}")
        failed |= bool(faults)
    return 1 if failed else 77 if skipped else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("targets", nargs="*", default=[], help="to compile in build-kernels/ (default: all)")
    source.add_argument("--build", type=Path, help="check what this build folder has compiled instead")
    arguments = parser.parse_args()
    return check(built_images(arguments.build or compile_kernels(arguments.targets)))


if __name__ == "__main__":
    sys.exit(main())
