#!/usr/bin/env bash
# Runs moraine on an interpreted Radeon: the machine code of TARGET, executed on the CPU by tests/rdna/.
#
#   tools/run_amd.sh TARGET ARGS...    such as: tools/run_amd.sh gfx1100 doctor
#
# It installs and builds what it needs, in build-amd/. MORAINE_CLANG names the kernels' compiler, and
# MORAINE_RDNA_COUNTS a file for the counts of executed instructions.
set -euo pipefail
# shellcheck source=tools/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
# shellcheck source=tools/amd_build.sh
source "$root/tools/amd_build.sh"

[[ ${1-} == gfx* ]] || die "Usage: tools/run_amd.sh TARGET ARGS..., where TARGET is one such as gfx1100"
target=$1
shift
build_for_amd "${MORAINE_CLANG-}" "$target" moraine
exec "$build/rdna/run" "$target" "$build/moraine" "$@"
