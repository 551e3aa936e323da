# shellcheck shell=bash disable=SC2154
# The build that run_amd.sh and check_amd.sh share. It needs setup.sh.

# build_for_amd CLANG GPU_TARGETS PROGRAM... builds the programs and the interpreter, and sets $build. Each compiler
# has a folder of its own, and an empty CLANG is the newest.
build_for_amd() {
    local clang=$1 targets=$2
    shift 2
    build=$root/build-amd${clang:+-$(basename "$clang")}
    mkdir -p "$build"
    install_amd_compiler
    MORAINE_GPU_TARGETS=$targets set_up_tests "-DMR_HIP_CLANG=${clang:+$(command -v "$clang")}"
    [[ -e $build/rdna/run ]] || die "The interpreter needs the libLLVM of LLVM 21 or later: install it, and try again."
    compile rdna "$@"
}
