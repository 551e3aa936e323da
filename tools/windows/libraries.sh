# shellcheck shell=bash
# How Moraine's libraries are built for Windows, each with only the parts that Moraine uses. The caller sets $work,
# $prefix and $jobs.
# shellcheck disable=SC2154

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
toolchain=(--toolchain "$here/toolchain.cmake")
c_flags="-O2 -DNDEBUG"
# shellcheck source=tools/release/libraries.sh
source "$here/../release/libraries.sh"

# compile_archive NAME [FLAG...] FILE... makes libNAME.a.
compile_archive() {
    "$here/cc.sh" -O2 -DNDEBUG -c "${@:2}"
    x86_64-w64-mingw32-ar rcs "lib$1.a" ./*.o
}

# ---- The libraries, each built in its source's folder ----

build_xxhash() {
    compile_archive xxhash xxhash.c
    headers . xxhash.h
    provide libxxhash libxxhash.a
}

build_utf8proc() {
    compile_archive utf8proc -DUTF8PROC_STATIC utf8proc.c
    headers . utf8proc.h
    provide libutf8proc libutf8proc.a -DUTF8PROC_STATIC
}

build_libzstd() {
    compile_archive zstd -DZSTD_DISABLE_ASM -DDYNAMIC_BMI2=0 lib/{common,decompress}/*.c
    headers . lib/zstd.h lib/zstd_errors.h
    provide libzstd libzstd.a
}

build_zlib() {
    compile_archive zlib -Wno-deprecated-non-prototype {adler32,crc32,deflate,inffast,inflate,inftrees,trees,zutil}.c
    headers . zlib.h zconf.h
    provide zlib libzlib.a
}

build_json-c() {
    cmake_target . json-c -DDISABLE_WERROR=ON -DBUILD_TESTING=OFF -DDISABLE_EXTRA_LIBS=ON
    headers json-c ./*.h out/json.h out/json_config.h
    provide json-c out/libjson-c.a
}

build_pcre2() {
    cmake_target . pcre2-8-static -DPCRE2_SUPPORT_JIT=ON -DPCRE2_BUILD_PCRE2GREP=OFF -DPCRE2_BUILD_TESTS=OFF
    headers . out/pcre2.h
    provide libpcre2-8 out/libpcre2-8.a -DPCRE2_STATIC
}

# Its x86 part would visit every core, to learn nothing that Windows does not tell.
build_hwloc() {
    sed -i 's/set(HWLOC_HAVE_X86_CPUID 1)/set(HWLOC_HAVE_X86_CPUID 0)/; /topology-x86.c/d' \
        contrib/windows-cmake/CMakeLists.txt
    sed -i s/BaseTsd.h/basetsd.h/ contrib/windows/hwloc_config.h
    cmake_target contrib/windows-cmake install -DHWLOC_ENABLE_TESTING=OFF -DHWLOC_SKIP_LSTOPO=ON -DHWLOC_SKIP_TOOLS=ON
    provide hwloc out/libhwloc.a
}

build_libmicrohttpd() {
    ./configure --host=x86_64-w64-mingw32 CC="$here/cc.sh" CFLAGS=-O2 --disable-shared \
        --disable-{dependency-tracking,https,curl,doc,examples,bauth,dauth,postprocessor,httpupgrade}
    make -C src/microhttpd -j "$jobs" libmicrohttpd.la
    headers . src/include/microhttpd.h
    provide libmicrohttpd src/microhttpd/.libs/libmicrohttpd.a "" -lws2_32
}

# TLS and its certificates are Windows' own.
build_curl() {
    cmake_target . libcurl -DHTTP_ONLY=ON -DCURL_USE_SCHANNEL=ON -DBUILD_{CURL_EXE,TESTING}=OFF -DCURL_ZLIB=OFF \
        -DCURL_USE_{LIBPSL,LIBSSH2}=OFF -DUSE_LIBIDN2=OFF -DPICKY_COMPILER=OFF -DENABLE_UNIX_SOCKETS=OFF \
        -DCURL_DISABLE_{ALTSVC,COOKIES,DOH,HSTS,NETRC}=ON -DCURL_TARGET_WINDOWS_VERSION=0x0A00
    headers curl include/curl/*.h
    provide libcurl out/lib/libcurl.a -DCURL_STATICLIB "-lws2_32 -lcrypt32 -lbcrypt"
}

build_libpng1.6() {
    cp scripts/pnglibconf.h.prebuilt pnglibconf.h
    compile_archive png -I"$prefix/include" \
        png{,error,get,mem,pread,read,rio,rtran,rutil,set,trans,wio,write,wtran,wutil}.c
    headers . png.h pngconf.h pnglibconf.h
    provide libpng libpng.a "" -lzlib
}

build_libjpeg-turbo() {
    cmake_target . jpeg-static -DENABLE_SHARED=OFF -DWITH_{SIMD,TURBOJPEG,ARITH_ENC}=OFF
    headers . jpeglib.h jerror.h jmorecfg.h out/jconfig.h
    provide libjpeg out/libjpeg.a
}

build_libwebp() {
    cmake_target . webpdecoder -DWEBP_USE_THREAD=OFF \
        -DWEBP_BUILD_{ANIM_UTILS,CWEBP,DWEBP,GIF2WEBP,IMG2WEBP,VWEBP,WEBPINFO,LIBWEBPMUX,WEBPMUX,EXTRAS}=OFF
    headers webp src/webp/{decode,types}.h
    provide libwebpdecoder out/libwebpdecoder.a
    provide libwebp out/libwebpdecoder.a
}

build_giflib() {
    compile_archive gif dgif_lib.c gifalloc.c openbsd-reallocarray.c
    headers . gif_lib.h
    provide libgif libgif.a
}
