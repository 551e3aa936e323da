#!/usr/bin/env python3
"""Writes tests/golden/unsloth_prompts.json: a digest of what Unsloth's chat template makes of each conversation of
tests/chat/test_jinja.py, or null where it refuses. It needs Jinja2, and the program in $MORAINE as a tokenizer."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import templates

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "chat"))
from test_jinja import UNSLOTH_PROMPTS, compile_template, digest, normalise, program, random_conversations, render


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, nargs="?", help="a release's first shard; without it, one is downloaded")
    gguf = parser.parse_args().gguf
    template = compile_template(templates.embedded_in(gguf) if gguf else templates.unsloth())
    texts = [render(template, normalise(conversation)) for conversation in random_conversations()]
    digests = [None if text is None else digest(program("--special", stdin=text).stdout) for text in texts]
    UNSLOTH_PROMPTS.write_text(json.dumps(digests, indent=0) + "\n")


if __name__ == "__main__":
    main()
