#!/usr/bin/env bash
# Cross-builds Moraine for Windows on Debian 12, into build-windows/moraine-VERSION-windows-x86_64.zip.
# MORAINE_GPU_TARGETS chooses the GPUs, as on Linux, but is `all` unless it is set. Arguments go to CMake.
set -euo pipefail
# shellcheck source=tools/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../setup.sh"
work=$root/build-windows
prefix=$work/prefix
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
# shellcheck source=tools/windows/libraries.sh
source "$root/tools/windows/libraries.sh"

[[ $(package_manager) == apt-get ]] || die "The libraries come from Debian's sources, so this needs Debian 12."
require "program clang-19 clang-19" "program ld.lld-19 lld-19" "program cmake cmake" "program ninja ninja-build" \
    "program x86_64-w64-mingw32-gcc-posix gcc-mingw-w64-x86-64-posix" "program dpkg-source dpkg-dev" \
    "program make make" "program pkg-config pkg-config" "program zip zip" \
    "program clang++-22 clang-22" "program ld.lld-22 lld-22" # for gfx12's kernels
build_libraries xxhash utf8proc libzstd zlib json-c pcre2 hwloc libmicrohttpd curl libpng1.6 libjpeg-turbo libwebp giflib

PKG_CONFIG_LIBDIR=$prefix/lib/pkgconfig PKG_CONFIG_PATH='' cmake -S "$root" -B "$work/program" -G Ninja \
    -DCMAKE_TOOLCHAIN_FILE="$root/tools/windows/toolchain.cmake" -DCMAKE_INSTALL_PREFIX="$prefix" -DMORAINE_TESTS=OFF \
    -DMORAINE_GPU_TARGETS="${MORAINE_GPU_TARGETS:-all}" -DMORAINE_KERNELS_FROM= "$@" >&2
cmake --build "$work/program" --parallel "$jobs" --target moraine >&2

name=moraine-$(sed -n 's/^#define MORAINE_VERSION "\(.*\)"/\1/p' "$root/include/moraine.h")-windows-x86_64
folder=$work/$name
rm -rf "$work"/moraine-*
mkdir "$folder"
x86_64-w64-mingw32-strip -o "$folder/moraine.exe" "$work/program/moraine.exe"
cp -r "$root"/{README.md,LICENSE,LICENSES,docs} "$folder"
sed 's/$/\r/' "$root/packaging/windows/START.txt" >"$folder/START.txt"
copy_licences "$folder/LICENSES" "$root/packaging/windows/LIBRARIES.txt"
cp /usr/share/doc/mingw-w64-common/copyright "$folder/LICENSES/mingw-w64.txt"
cp /usr/share/doc/gcc-mingw-w64-base/copyright "$folder/LICENSES/libgcc.txt"
(cd "$work" && zip -qr9X "$name.zip" "$name")
rm -r "$folder"
echo "$work/$name.zip"
