#!/usr/bin/env bash
# Makes a release on Debian 12 with nvcc: the Linux archive, the .deb, the Windows zip and SHA256SUMS.
#
#   tools/release.sh FOLDER
#
# The kernels are compiled once, for all three. Nothing reaches FOLDER unless the AMD machine code in each package has
# passed the self-test in the interpreter. For a trial, MORAINE_GPU_TARGETS names fewer targets than `all`.
set -euo pipefail
# shellcheck source=tools/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

[[ $# == 1 && $1 != -* ]] || die "Usage: tools/release.sh FOLDER"
folder=$1
[[ ! -e $folder || ! $(ls -A "$folder") ]] || die "$folder is not empty: name a new folder."
[[ $(package_manager) == apt-get ]] || die "The libraries come from Debian's packages, so this needs Debian 12."
mkdir -p "$folder"
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
require "program clang++-22 clang-22" "program ld.lld-22 lld-22" "program llvm-objdump-22 llvm-22" "program unzip unzip"

say "== The kernels and the interpreter"
build=$root/build-release/kernels
MORAINE_GPU_TARGETS=${MORAINE_GPU_TARGETS:-all} set_up_tests "-DMR_HIP_CLANG=$(command -v clang++-22)"
cmake --build "$build" --target rdna test_selftest_card >&2
# 77 means that it has checked all but NVIDIA's code, for lack of the disassembler.
"$root/tools/check_kernels.py" --build "$build" >&2 || (($? == 77))

say "== Linux"
"$root/tools/release/linux.sh" "-DMORAINE_KERNELS_FROM=$build"
archive=$(echo "$root"/build-release/linux/packages/*.tar.gz)
deb=$(echo "$root"/build-release/linux/packages/*.deb)

say "== Windows"
zip=$("$root/tools/windows/zip.sh" "-DMORAINE_KERNELS_FROM=$build")

say "== AMD's machine code, as it is packed"
programs=$root/build-release/programs
mkdir -p "$programs"
tar -xOf "$archive" --wildcards '*/bin/moraine' >"$programs/tar.gz"
dpkg-deb --fsys-tarfile "$deb" | tar -xO ./usr/bin/moraine >"$programs/deb"
unzip -p "$zip" '*/moraine.exe' >"$programs/zip"
"$root/tools/release/check_amd_code.py" --build "$build" "$programs"/{tar.gz,deb,zip} >&2

cp "$archive" "$deb" "$zip" "$folder"
cd "$folder"
sha256sum -- "${archive##*/}" "${deb##*/}" "${zip##*/}" | tee SHA256SUMS
