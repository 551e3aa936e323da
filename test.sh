#!/usr/bin/env bash
# Installs what is missing, builds everything and runs the tests. Needs no GPU and no download. Where the packages of
# .ci/requirements.txt are installed, graft/weights also fetches a trained model: see tools/graft/README.md.
#
#   ./test.sh [--sanitize] [CTEST_OPTION...]    such as: ./test.sh -R format/
#
# --sanitize builds in build-sanitize/, with AddressSanitizer and UndefinedBehaviorSanitizer.
set -euo pipefail
# shellcheck source=tools/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/tools/setup.sh"

# ctest names the programs that were skipped whole, but not the cases that were skipped inside one.
list_skipped_cases() {
    awk '/^[0-9]+\/[0-9]+ Test: / { program = $3 }
         /^skipped: / { reason = " (" substr($0, 10) ")" }
         /^\[ RUN +\]/ { running = 1 }
         /^\[ +SKIPPED +\]/ && running { print "Skipped: " program ": " $4 reason; running = 0 }
         /^\[ +(OK|FAILED|SKIPPED) +\]/ { running = 0; reason = "" }
         / \.\.\. skipped |^OK \(skipped=/ { print "Skipped: " program ": " $0 }' "$1"
}

if [[ ${1-} == --sanitize ]]; then
    shift
    build=$root/build-sanitize
    # The CUDA driver does not start under AddressSanitizer, so only the simulator runs kernels.
    MORAINE_GPU_TARGETS=none set_up_tests -DMORAINE_SANITIZE=ON
else
    set_up_tests
fi
compile all

status=0
ctest --test-dir "$build" --parallel "$(nproc)" --output-on-failure --no-tests=error "$@" || status=$?
list_skipped_cases "$build/Testing/Temporary/LastTest.log"
exit "$status"
