# shellcheck shell=bash
# The set-up that start.sh, test.sh and .ci/run share. Its functions write only to standard error.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$root/build
# NVIDIA's packages and Arch's leave nvcc off the path.
PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin:${CUDA_HOME:-/opt/cuda}/bin

# A need is a program, a header or a pkg-config library, and then its package for apt-get, dnf and pacman.
program_needs=(
    "program cc gcc gcc gcc"
    "header stdio.h libc6-dev glibc-devel glibc"
    "program cmake cmake cmake cmake"
    "program ninja ninja-build ninja-build ninja"
    "program pkg-config pkg-config pkgconf-pkg-config pkgconf"
    "header gif_lib.h libgif-dev giflib-devel giflib"
    "library hwloc libhwloc-dev hwloc-devel hwloc"
    "library json-c libjson-c-dev json-c-devel json-c"
    "library libcrypto libssl-dev openssl-devel openssl"
    "library libcurl libcurl4-openssl-dev libcurl-devel curl"
    "library libjpeg libjpeg-dev libjpeg-turbo-devel libjpeg-turbo"
    "library libmicrohttpd libmicrohttpd-dev libmicrohttpd-devel libmicrohttpd"
    "library libpcre2-8 libpcre2-dev pcre2-devel pcre2"
    "library libpng libpng-dev libpng-devel libpng"
    "library libutf8proc libutf8proc-dev utf8proc-devel libutf8proc"
    "library libwebp libwebp-dev libwebp-devel libwebp"
    "library libxxhash libxxhash-dev xxhash-devel xxhash"
    "library libzstd libzstd-dev libzstd-devel zstd"
)
test_needs=(
    "program c++ g++ gcc-c++ gcc"
    "program python3 python3 python3 python"
    "library cmocka libcmocka-dev libcmocka-devel cmocka"
)
editor_need="library libedit libedit-dev libedit-devel libedit"

say() {
    printf '%s\n' "$*" >&2
}

die() {
    say "$*"
    exit 1
}

has_program() {
    command -v "$1" >/dev/null
}

has_library() {
    has_program pkg-config && pkg-config --exists "$1"
}

has_header() {
    has_program cc && cc -E -include "$1" -x c /dev/null &>/dev/null
}

package_manager() {
    local manager
    for manager in apt-get dnf pacman; do
        if has_program "$manager"; then
            echo "$manager"
            return
        fi
    done
}

# Prints the packages of the needs that are not met. Without a known package manager they have Debian's names.
missing_packages() {
    local need kind name apt dnf pacman manager
    manager=$(package_manager)
    for need in "$@"; do
        read -r kind name apt dnf pacman <<<"$need"
        "has_$kind" "$name" && continue
        case $manager in
        dnf) printf '%s ' "$dnf" ;;
        pacman) printf '%s ' "$pacman" ;;
        *) printf '%s ' "$apt" ;;
        esac
    done
}

as_root() {
    if [[ $(id -u) == 0 ]]; then
        "$@"
    elif has_program sudo; then
        sudo "$@"
    else
        say "This needs root, and there is no sudo: $*"
        return 1
    fi
}

# One unreachable repository fails the update, and need not fail the installation.
update_apt() {
    [[ ${apt_updated-} ]] || as_root apt-get update -qq || true
    apt_updated=yes
} >&2 </dev/null

# Standard input stays unread, because it may hold the user's prompt.
install_packages() {
    local manager
    manager=$(package_manager)
    [[ $manager ]] || return 1
    say "Installing with $manager: $*"
    case $manager in
    apt-get)
        update_apt
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@"
        ;;
    dnf) as_root dnf install -q -y "$@" ;;
    pacman) as_root pacman -S --needed --noconfirm "$@" ;;
    esac
} >&2 </dev/null

require() {
    local packages
    read -ra packages <<<"$(missing_packages "$@")"
    ((${#packages[@]})) || return 0
    install_packages "${packages[@]}" || true
    read -ra packages <<<"$(missing_packages "$@")"
    ((${#packages[@]} == 0)) || die "Install these packages, or your system's equivalents, and try again: ${packages[*]}"
}

# Succeeds once for each name and build folder, so that an optional package that cannot be had is asked for once.
first_try() {
    [[ ! -e $build/tried-$1 ]] && : >"$build/tried-$1"
}

install_line_editor() {
    local package
    read -r package <<<"$(missing_packages "$editor_need")"
    if [[ $package ]] && first_try libedit; then
        install_packages "$package" || say "Without $package, chats have no line editing."
    fi
}

# Where NVIDIA's repository is set up, its compiler is a small package, and comes in the driver's own release.
install_nvcc() {
    local release=none
    # From driver 610 on, it says "CUDA UMD Version".
    [[ $(nvidia-smi) =~ CUDA(\ UMD)?\ Version\ *:\ +([0-9]+)\.([0-9]+) ]] &&
        release=${BASH_REMATCH[2]}-${BASH_REMATCH[3]}
    case $(package_manager) in
    apt-get)
        install_packages g++ "cuda-nvcc-$release" "cuda-cudart-dev-$release" ||
            install_packages g++ nvidia-cuda-toolkit
        ;;
    dnf) install_packages gcc-c++ "cuda-nvcc-$release" "cuda-cudart-devel-$release" ;;
    *) install_packages cuda ;;
    esac
}

has_nvidia_gpu() {
    nvidia-smi -L 2>/dev/null | grep -q '^GPU '
}

# From RDNA on. The kernel lists each GPU's target as a number, such as 110001 for gfx1101.
has_amd_gpu() {
    grep -qs '^gfx_target_version 1[0-2]' /sys/class/kfd/kfd/topology/nodes/*/properties
}

# Prints what is missing of the newest clang and lld. Only Debian's family has a package for each release: there it
# fails if the lists have none from 19 on.
missing_clang() {
    local version newest=
    if [[ $(package_manager) != apt-get ]]; then
        missing_packages "program clang++ clang clang clang" "program ld.lld lld lld lld"
        return
    fi
    # Each release's two packages make its number appear twice.
    for version in $(apt-cache search --names-only '^(clang|lld)-[0-9]+$' | sed -E 's/^[a-z]+-| .*//g' | sort -n | uniq -d); do
        ((version < 19)) || newest=$version
    done
    [[ $newest ]] && missing_packages "program clang++-$newest clang-$newest" "program ld.lld-$newest lld-$newest"
}

# The kernels need only clang and lld, and CMake says so if it finds none that will do. The runtime that loads them is
# ROCm's, and the program says so if it is missing.
install_amd_compiler() {
    local missing packages
    first_try newest-clang || return 0
    if missing=$(missing_clang) && [[ ! $missing ]]; then
        return
    fi
    [[ $(package_manager) != apt-get ]] || update_apt
    read -ra packages <<<"$(missing_clang)"
    if ((${#packages[@]})); then
        install_packages "${packages[@]}" || say "These compilers for the AMD GPU could not be installed: ${packages[*]}"
    fi
}

install_kernel_compiler() {
    if ! has_nvidia_gpu; then # beside which an AMD GPU is usually the processor's own
        if has_amd_gpu; then
            install_amd_compiler
        fi
        return
    fi
    if has_program nvcc; then
        return
    fi
    if first_try nvcc; then
        install_nvcc || true
    fi
    has_program nvcc ||
        say "The NVIDIA GPU cannot be used without nvcc. Install the CUDA toolkit, from" \
            "https://developer.nvidia.com/cuda-downloads, and start again."
}

# configure [CMAKE_OPTION...] runs CMake if its options or what it would find have changed since the last time.
configure() {
    local options=("$@" "-DMORAINE_GPU_TARGETS=${MORAINE_GPU_TARGETS:-auto}") state
    # CMake itself notices a further clang, but not one that was upgraded in place.
    state="${options[*]} $(command -v nvcc nvidia-smi || true) $(clang++ -dumpversion 2>/dev/null || true)"
    state+=" $(missing_packages "$editor_need")"
    if [[ ! -e $build/CMakeCache.txt ]]; then
        options=(-G Ninja -DMORAINE_TESTS=OFF "${options[@]}")
    elif [[ -e $build/configured && $(<"$build/configured") == "$state" ]]; then
        return
    fi
    rm -f "$build/configured"
    cmake -S "$root" -B "$build" "${options[@]}" >&2
    echo "$state" >"$build/configured"
}

# set_up [CMAKE_OPTION...] installs what the program needs and configures the folder $build.
set_up() {
    mkdir -p "$build"
    require "${program_needs[@]}"
    install_line_editor
    install_kernel_compiler
    configure "$@"
}

set_up_tests() {
    require "${program_needs[@]}" "${test_needs[@]}"
    set_up -DMORAINE_TESTS=ON "$@"
}

# Says nothing when there is nothing to do.
compile() {
    cmake --build "$build" --parallel "$(nproc)" --target "$@" </dev/null |
        sed -u -E '/^ninja: no work to do|Re-checking globbed directories/d' >&2
}
