#!/usr/bin/env bash
# Fuzzes the parsers with libFuzzer, under AddressSanitizer and UndefinedBehaviorSanitizer.
#
#   tools/fuzz.sh [SECONDS [TARGET...]]
#
# Each target, by default all of tests/fuzz/seeds/, gets SECONDS of CPU time (600). Its corpus, its log and its
# findings stay in build-fuzz/TARGET/, and the next run goes on from there.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=tools/setup.sh
source tools/setup.sh
build=$root/build-fuzz

# shellcheck disable=SC2317 # `require` calls it
has_fuzzer_runtime() {
    has_program clang-14 && [[ -e $(clang-14 -print-runtime-dir)/libclang_rt.fuzzer-x86_64.a ]]
}

configure_fuzzer() {
    mkdir -p "$build"
    # Arithmetic on weights has no branch that an input decides, and would take most of the time.
    printf 'src:*/backend/cpu/simd/*\nsrc:*/backend/cpu/kernels_*\n' >"$build/unwatched"
    local flags="-O1 -g1 -fno-omit-frame-pointer -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"
    flags+=" -fsanitize-ignorelist=$build/unwatched -fsanitize-coverage-ignorelist=$build/unwatched"
    CC=clang-14 CXX=clang++-14 cmake -S . -B "$build" -G Ninja -DMORAINE_GPU_TARGETS=none -DCMAKE_BUILD_TYPE=None \
        -DCMAKE_C_FLAGS="$flags" >/dev/null
}

# The strings in the code that a target reaches.
write_dictionary() {
    local -A sources=(
        [gguf]="format/gguf*.c model/*.c" [tokenizer]="format/tokenizer.c chat/markers.h"
        [request]="server/*.c server/api/*.c picture/*.c chat/document.c chat/history.c chat/markers.h"
        [answer]="chat/markers.h chat/arguments.c chat/code_spans.c" [schema]="grammar/*.[ch] chat/tools.c"
        [cache]="prefix_cache/disk_*.c" [records]="selftest/result_file.c plan/reservations.c hub/partial.c"
        [config]="cli/*.c cli/options/*.c hub/catalog.c"
    )
    # shellcheck disable=SC2086 # the patterns are to be expanded
    (cd src && grep -hv '^#include' ${sources[$1]}) | LC_ALL=C grep -oE '"[!#$&-[^-~]{2,40}"' | sort -u
}

# One run, until a finding or the end of its time. Prints its CPU seconds.
run() {
    local target=$1 seconds=$2 TIMEFORMAT='%U + %S'
    { time (
        cd "$build/$target" && ulimit -S -t "$seconds" &&
            ../fuzzer "--$target" corpus -dict=dictionary -max_len=16384 -len_control=20 -timeout=30 -rss_limit_mb=2048 \
                -entropic_scale_per_exec_time=1 -print_final_stats=1 &>last.log
    ) || true; } 2>&1 | awk 'END { print int($1 + $3) }'
}

fuzz() {
    local target=$1 folder=$build/$1 spent
    mkdir -p "$folder/corpus"
    write_dictionary "$target" >"$folder/dictionary"
    spent=$(run "$target" "$seconds")
    awk -v name="$target" -v spent="$spent" '
        / cov: / { edges = $4 }
        /number_of_executed_units/ { inputs = $2 }
        END { print name ": " spent " CPU seconds, " inputs + 0 " inputs, " edges + 0 " edges" }' "$folder/last.log" |
        tee -a "$folder/runs.log"
    if ! grep -q 'exiting as requested' "$folder/last.log"; then
        echo "$target has a finding: see $folder/last.log" >&2
        return 1
    fi
}

seconds=${1:-600}
(($# > 1)) && targets=("${@:2}") || targets=(gguf tokenizer request answer schema cache records config)
require "${program_needs[@]}" "${test_needs[@]}" "program clang-14 clang-14" "fuzzer_runtime any libclang-rt-14-dev"
configure_fuzzer
compile fuzzer
scratch=$(mktemp -d "${TMPDIR:-/dev/shm}/moraine-fuzz-XXXXXX")
trap 'rm -rf "$scratch"' EXIT
export TMPDIR=$scratch UBSAN_OPTIONS=print_stacktrace=1 ASAN_OPTIONS=quarantine_size_mb=32:malloc_context_size=8
status=0
for target in "${targets[@]}"; do
    fuzz "$target" || status=1
done
exit "$status"
