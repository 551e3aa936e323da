#!/bin/sh
# The C compiler for Windows. Programs are static, apart from Windows' own libraries and its Universal C Runtime.
# Debian's thread library was built for the older runtime, which has another name for setjmp.
exec clang-19 --target=x86_64-w64-mingw32 -D_UCRT -D__MSVCRT_VERSION__=0xE00 -D_WIN32_WINNT=0x0A00 "$@" \
    --start-no-unused-arguments -static -fuse-ld=lld -lucrt -Wl,-Xlink=-alternatename:_setjmp=__intrinsic_setjmp \
    --end-no-unused-arguments
