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
"$build/moraine" run --think off --temperature 0 -p "$prompt"
cat >&2 <<'END'

The real model, Qwen3.8-Flash-Next, is a download of 66 GB as Q2_0:

  url=https://huggingface.co/ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF/resolve/main/Q2_0
  curl -L -C - --fail --create-dirs --output-dir ~/models/q2_0 \
      -O "$url/Qwen3.8-Flash-Next-GSQ-RCO-Q2_0-0000[1-2]-of-00002.gguf"

  ./start.sh plan ~/models/q2_0    what would go where on this machine
  ./start.sh run ~/models/q2_0     chat
END
