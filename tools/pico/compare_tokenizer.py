"""Compares `moraine tokenize` with transformers' Qwen3.5 tokenizer, over a real vocabulary.

compare_tokenizer.py MORAINE VOCABULARY TEXT_FILE...

VOCABULARY is a tokenizer.json, or a .tiktoken file of ranks. Random strings of its tokens are compared too.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests" / "tools"))
import random_model  # noqa: E402
from gguf_writer import CONTROL, NORMAL, Keys  # noqa: E402

Merges = list[tuple[str, str]]


def read_vocabulary(path: Path) -> tuple[list[str], Merges]:
    if path.suffix == ".json":
        model = json.loads(path.read_text("utf-8"))["model"]
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        return sorted(model["vocab"], key=model["vocab"].get), [(left, right) for left, right in pairs]
    letters = bytes_to_unicode()
    tokens = ["".join(letters[b] for b in base64.b64decode(line.split()[0])) for line in path.read_text().splitlines()]
    known = set(tokens)
    cuts = ((token[:at], token[at:]) for token in tokens for at in range(1, len(token)))
    return tokens, [(left, right) for left, right in cuts if left in known and right in known]


def write_model(path: Path, tokens: list[str], merges: Merges) -> None:
    added = [token for token in random_model.ADDED_TOKENS if token not in tokens]
    variant = dataclasses.replace(random_model.VARIANTS["e"], vocabulary=len(tokens) + len(added))
    keys: Keys = {
        "tokenizer.ggml.tokens": ("str[]", tokens + added),
        "tokenizer.ggml.token_type": ("i32[]", [NORMAL] * len(tokens) + [CONTROL] * len(added)),
        "tokenizer.ggml.merges": ("str[]", [" ".join(pair) for pair in merges]),
        "tokenizer.ggml.eos_token_id": ("u32", len(tokens) + added.index("<|im_end|>")),
    }
    random_model.write_file(path, random_model.model_keys(variant) | keys, random_model.Builder(variant).model())


def main() -> None:
    program, vocabulary, *files = sys.argv[1:]
    tokens, merges = read_vocabulary(Path(vocabulary))
    ids = {token: index for index, token in enumerate(tokens)}
    theirs = Qwen3_5Tokenizer(vocab=ids, merges=merges, unk_token=None, eos_token=None, pad_token=None)
    texts = {name: Path(name).read_bytes().decode("utf-8-sig") for name in files}
    texts["every token, shuffled"] = theirs.decode(random.Random(1).sample(range(len(tokens)), len(tokens)))
    differing = 0
    with tempfile.TemporaryDirectory() as folder:
        write_model(model := Path(folder) / "model.gguf", tokens, merges)
        for name, text in texts.items():
            ours = subprocess.check_output([program, "tokenize", model, "--json"], input=text.encode())
            expected = theirs.encode(text)
            differing += (differs := json.loads(ours) != expected)
            print(f"{name}: {len(expected):,} tokens, {'DIFFERENT' if differs else 'the same'}")
    sys.exit(differing > 0)


if __name__ == "__main__":
    main()
