#!/usr/bin/env bash
# Checks that the program's sources compile for Windows without a warning, and runs clang-tidy on those that only
# Windows uses. It needs mingw-w64's headers and Linux's development packages, and builds no library.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

# Only the libraries' headers are lent: the rest of /usr/include would hide a use of POSIX.
lent=$(mktemp -d)
trap 'rm -r "$lent"' EXIT
for header in curl hwloc hwloc.h json-c microhttpd.h pcre2.h utf8proc.h xxhash.h zstd.h \
    gif_lib.h jconfig.h jerror.h jmorecfg.h jpeglib.h png.h pngconf.h pnglibconf.h webp; do
    for folder in /usr/include /usr/include/x86_64-linux-gnu; do
        [[ ! -e $folder/$header ]] || cp -rL "$folder/$header" "$lent"
    done
done
echo '#define MR_PAGE_FILES(X) X(mr_page, "/index.html", "text/html")' >"$lent/page_files.h"

flags=(--target=x86_64-w64-mingw32 --sysroot=/usr -D_UCRT -D__MSVCRT_VERSION__=0xE00 -D_WIN32_WINNT=0x0A00 -D_GNU_SOURCE
    -DMR_SOURCE_DIR='"."' -std=gnu17 -Wall -Wextra -Werror -Iinclude -Isrc -isystem "$lent" -isystem "$lent/json-c")
# The files for one instruction set call nothing of the system, and take longest.
find src -name '*.c' ! -path '*/linux/*' ! -name '*_avx*' -print0 |
    xargs -0 -n 20 -P "$(nproc)" clang-19 "${flags[@]}" -fsyntax-only
# windows.h includes every intrinsic, which would take four fifths of the time.
find src -path '*/windows/*.c' -print0 |
    xargs -0 -I {} -P "$(nproc)" clang-tidy-14 --quiet {} -- "${flags[@]}" -D__X86INTRIN_H -D__EMMINTRIN_H 2>&1 |
    sed -E '/^[0-9]+ warnings? generated/d'
