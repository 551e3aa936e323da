#!/usr/bin/env bash
# Builds, on Debian 12, a program that needs only glibc, and packs it as a .tar.gz and a .deb in
# build-release/linux/packages. Arguments go to CMake.
set -euo pipefail
# shellcheck source=tools/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../setup.sh"
work=$root/build-release/linux
prefix=$work/prefix
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
toolchain=()
c_flags="-O2 -DNDEBUG -D_FORTIFY_SOURCE=2 -fstack-protector-strong"
# shellcheck source=tools/release/libraries.sh
source "$root/tools/release/libraries.sh"

# ---- Built from source, because Debian's builds need udev, GnuTLS, Kerberos and more ----

build_hwloc() {
    ./configure CFLAGS="$c_flags" --prefix="$prefix" --enable-static --disable-{shared,dependency-tracking} \
        --disable-{io,libudev,libxml2,cairo,plugins}
    make -C hwloc -j "$jobs"
    make -C include install
    provide hwloc hwloc/.libs/libhwloc.a
}

build_libmicrohttpd() {
    ./configure CFLAGS="$c_flags" --disable-shared \
        --disable-{dependency-tracking,https,curl,doc,examples,bauth,dauth,postprocessor,httpupgrade}
    make -C src/microhttpd -j "$jobs" libmicrohttpd.la
    headers . src/include/microhttpd.h
    provide libmicrohttpd src/microhttpd/.libs/libmicrohttpd.a
}

# Without a place for certificates, which src/hub/linux/certificates.c finds on the user's system.
build_curl() {
    cmake_target . libcurl -DHTTP_ONLY=ON -DCURL_USE_OPENSSL=ON -DCURL_CA_{BUNDLE,PATH}=none -DCURL_ZLIB=OFF \
        -DBUILD_{CURL_EXE,TESTING}=OFF -DCURL_USE_{LIBPSL,LIBSSH2}=OFF -DUSE_LIBIDN2=OFF -DPICKY_COMPILER=OFF \
        -DENABLE_UNIX_SOCKETS=OFF -DCURL_DISABLE_{ALTSVC,COOKIES,DOH,HSTS,NETRC}=ON
    headers curl include/curl/*.h
    provide libcurl out/lib/libcurl.a -DCURL_STATICLIB "-lssl -lcrypto"
}

# ---- Taken from the installed packages, and so as new as they are ----

# take NAME ARCHIVE [COMPILER_FLAGS [LINKER_FLAGS]] is `provide` for one of the system's static libraries.
take() {
    local archive=/usr/lib/x86_64-linux-gnu/$2 package source
    package=$(dpkg-query --search "$archive")
    package=${package%%: *}
    # shellcheck disable=SC2016
    read -r source library_version < <(dpkg-query --show --showformat '${source:Package} ${source:Version}\n' "$package")
    provide "$1" "$archive" "${@:3}"
    echo "$source $library_version" >"$prefix/versions/$source"
    cp "/usr/share/doc/${package%:*}/copyright" "$prefix/licenses/$source.txt"
}

take_libraries() {
    take json-c libjson-c.a -I/usr/include/json-c
    take libpcre2-8 libpcre2-8.a
    take libutf8proc libutf8proc.a
    take libxxhash libxxhash.a
    take libzstd libzstd.a
    take libcrypto libcrypto.a
    take libssl libssl.a
    take libgif libgif.a
    take libjpeg libjpeg.a
    take libwebp libwebp.a
    take libpng libpng16.a "" "-lz -lm"
    take libz libz.a
    take libedit libedit.a -I/usr/include/editline "-ltinfo -lbsd -lmd"
    take libtinfo libtinfo.a
    take libbsd libbsd.a
    take libmd libmd.a
}

[[ $(package_manager) == apt-get ]] || die "The libraries come from Debian's packages, so this needs Debian 12."
require "${program_needs[@]}" "$editor_need" "program dpkg-source dpkg-dev" "program file file" "program make make"
build_libraries hwloc libmicrohttpd curl
take_libraries
rm -rf "$work"/{licences,packages}
copy_licences "$work/licences" "$root/packaging/LIBRARIES.txt"

# The libraries export nothing, or their functions would replace those that a GPU's driver means to call.
PKG_CONFIG_LIBDIR=$prefix/lib/pkgconfig PKG_CONFIG_PATH='' cmake -S "$root" -B "$work/program" -G Ninja \
    -DCMAKE_PREFIX_PATH="$prefix" -DMORAINE_TESTS=OFF -DMORAINE_BUNDLED_LICENSES="$work/licences" \
    -DCMAKE_EXE_LINKER_FLAGS=-Wl,--exclude-libs,ALL "$@" >&2
cmake --build "$work/program" --parallel "$jobs" --target manual >&2

others=$(readelf --dynamic "$work/program/moraine" | sed -nE 's/.*\(NEEDED\).*\[(.*)\]/\1/p' |
    sed -E '/^(lib[cm]\.so\.6|ld-linux-x86-64\.so\.2)$/d' | xargs)
[[ ! $others ]] || die "The program needs more than glibc: $others. Add each to take_libraries, in ${BASH_SOURCE[0]}."
cpack --config "$work/program/CPackConfig.cmake" -G "TGZ;DEB" -B "$work/packages" >&2
