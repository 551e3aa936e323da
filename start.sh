#!/usr/bin/env bash
# Installs what is missing, builds build/moraine and runs it.
#
#   ./start.sh                 the built-in model answers a prompt
#   ./start.sh COMMAND ...     as `moraine COMMAND ...`; see ./start.sh --help
#
# MORAINE_GPU_TARGETS, if set, names the GPUs to build for: auto, all, none, or a list such as "sm_86 sm_120".
set -euo pipefail
# shellcheck source=tools/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/tools/setup.sh"

# shellcheck disable=SC2119 # the arguments are the program's, not CMake's
set_up
compile moraine
if (($#)); then
    exec "$build/moraine" "$@"
fi

prompt="What is the capital of France?"
say "Asking pico, the tiny built-in test model: $prompt"
"$build/moraine" run --config off --think off --temperature 0 -p "$prompt" </dev/null
cat >&2 <<'END'

./start.sh takes every command of `moraine`. For the real model, Qwen3.8-Flash-Next:

  ./start.sh list          which releases fit this PC
  ./start.sh run q2_0      download one, and chat
  ./start.sh serve q2_0    serve it to agents and the browser
END
