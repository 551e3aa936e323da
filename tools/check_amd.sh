#!/usr/bin/env bash
# Runs the machine code of AMD's targets in the interpreter, from each clang that CI has: the self-test with the fast
# and the portable kernels, every type's GEMMs, pico's goldens, and the graft's trained weights. It takes about an hour.
#
#   tools/check_amd.sh [TARGET...]
set -euo pipefail
# shellcheck source=tools/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
# shellcheck source=tools/amd_build.sh
source "$root/tools/amd_build.sh"

(($#)) || set -- gfx1012 gfx1030 gfx1100 gfx1103 gfx1151 gfx1201
require "program clang++-19 clang-19" "program ld.lld-19 lld-19" "program clang++-22 clang-22" \
    "program ld.lld-22 lld-22" "program llc-22 llvm-22"

for clang in clang++-22 clang++-19; do
    targets=("$@")
    [[ $clang == clang++-22 ]] || targets=("${targets[@]/gfx12*/}") # 19 lacks gfx12's hazard waits
    [[ ${targets[*]} == *gfx* ]] || continue
    say "== $clang: ${targets[*]}"
    build_for_amd "$clang" "${targets[*]}" moraine test_selftest_card test_gpu_port test_gpu_full test_gpu_kernels
    "$root/tools/check_kernels.py" --build "$build"
    export MORAINE=$build/moraine
    python3 -B "$root/tests/rdna/test_selftest.py"
    python3 -B "$root/tests/rdna/check_models.py" -k Types -k Pico
    if [[ $clang == clang++-22 ]]; then
        "$root/tools/check_structurizer.py" "$build"
        python3 -B "$root/tests/rdna/check_models.py" -k Graft
    fi
done
