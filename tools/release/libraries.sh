# shellcheck shell=bash
# Builds static libraries from Debian's source packages into $prefix, each once, and keeps their licences. The caller
# sets $work, $prefix, $jobs, $c_flags and $toolchain (CMake's options), and defines build_NAME for each package.
# shellcheck disable=SC2154

# ---- Sources ----

# private_apt LIST ARGUMENT... runs apt-get with its own lists, and so leaves the system's alone.
private_apt() {
    apt-get -qq -o "Dir::Etc::SourceList=$work/apt/$1" -o Dir::Etc::SourceParts=- -o "Dir::Cache=$work/apt" \
        -o "Dir::State::Lists=$work/apt/lists" -o "APT::Sandbox::User=$(id -un)" "${@:2}"
}

# The source repositories that go with the system's binary ones.
list_sources() {
    [[ -z ${sources_listed-} ]] || return 0
    mkdir -p "$work/apt/lists/partial"
    # shellcheck disable=SC2016
    apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' 'Origin: Debian' 'Component: main' |
        sort -u >"$work/apt/all.list"
    [[ -s $work/apt/all.list ]] || die "The libraries come from Debian's sources: run apt-get update, on Debian 12."
    grep -v -- '-security ' "$work/apt/all.list" >"$work/apt/release.list"
    private_apt all.list update
    sources_listed=yes
}

# Unpacks the newest source of a package into the current folder, with Debian's patches.
fetch() {
    private_apt all.list source --only-source "$1" && return
    rm -rf ./*
    echo "$1" >>"$prefix/outdated"
    private_apt release.list source --only-source "$1"
}

# ---- Ways to build ----

# cmake_target FOLDER TARGET [OPTION...] builds in the folder `out`.
cmake_target() {
    cmake -S "$1" -B out -G Ninja "${toolchain[@]}" -DCMAKE_INSTALL_PREFIX="$prefix" \
        -DCMAKE_BUILD_TYPE=Release -DCMAKE_C_FLAGS_RELEASE="$c_flags" -DBUILD_SHARED_LIBS=OFF "${@:3}"
    cmake --build out --parallel "$jobs" --target "$2"
}

# headers FOLDER FILE... installs below $prefix/include.
headers() {
    install -D -m 644 -t "$prefix/include/$1" "${@:2}"
}

# provide NAME ARCHIVE [COMPILER_FLAGS [LINKER_FLAGS]] installs the library that pkg-config knows as NAME.
provide() {
    install -D -m 644 "$2" "$prefix/lib/lib${1#lib}.a"
    mkdir -p "$prefix/lib/pkgconfig"
    cat >"$prefix/lib/pkgconfig/$1.pc" <<END
Name: $1
Description: $1
Version: ${library_version#*:}
Cflags: -I\${pcfiledir}/../../include ${3-}
Libs: -L\${pcfiledir}/.. -l${1#lib} ${4-}
END
}

# ---- All of them ----

# The licence comes last, and so marks a library as built.
build_library() {
    fetch "$1"
    cd ./*/ || exit
    library_version=$(dpkg-parsechangelog -S Version)
    "build_$1"
    echo "$1 $library_version" >"$prefix/versions/$1"
    cp debian/copyright "$prefix/licenses/$1.txt"
}

# build_libraries NAME...
build_libraries() {
    local name
    mkdir -p "$prefix"/{licenses,versions}
    for name in "$@"; do
        [[ ! -e $prefix/licenses/$name.txt ]] || continue
        list_sources
        say "Building $name"
        rm -rf "$work/source"
        mkdir "$work/source"
        (
            trap '(($? == 0)) || say "$name does not build: see $work/$name.log"' EXIT
            cd "$work/source" || exit
            build_library "$name" &>"$work/$name.log"
        )
    done
    rm -rf "$work/source"
}

# copy_licences FOLDER NOTICE gathers the licences, and writes LIBRARIES.txt: the notice, then each library's version.
# Debian's licence files refer to the texts in common-licenses.
copy_licences() {
    mkdir -p "$1"
    cp "$prefix"/licenses/* /usr/share/common-licenses/{LGPL-2.1,GPL-3} "$1"
    cat "$2" "$prefix"/versions/* >"$1/LIBRARIES.txt"
    if [[ -s $prefix/outdated ]]; then
        say "Warning: the source of the latest security update could not be had for $(sort -u "$prefix/outdated" | xargs)." \
            "Before you publish this build, remove $prefix and build again."
    fi
}
