#!/usr/bin/env python3
"""Writes tests/graft/transformers.npz, from Granite as transformers runs it in f32.

    make_graft_golden.py [MORAINE]

With a program, it also prints the KL divergence of its reference path over the whole vocabulary. Needs torch and
transformers, besides what graft.py needs.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests" / "graft"))
import graft_files  # noqa: E402

TOKENS, TOP = 384, 64


def main() -> None:
    folder = graft_files.checkpoint()
    text = graft_files.GOLDEN.with_name("text.txt").read_text("utf-8")
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:TOKENS]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].numpy()
    top = np.argsort(-expected, axis=1)[:, :TOP].astype(np.uint16)
    pooled = graft_files.pooled(expected, top).astype(np.float32)
    np.savez(graft_files.GOLDEN, tokens=np.array(ids, np.uint16), top=top, log_probabilities=pooled)
    if len(sys.argv) > 1:
        got = graft_files.logits(graft_files.model("BF16"), ids, "reference", program=sys.argv[1])
        print("whole vocabulary:", graft_files.summary(expected, got))
        print(f"the top {TOP} and the rest:", graft_files.summary(pooled, graft_files.pooled(got, top)))


if __name__ == "__main__":
    main()
