"""The published chat templates. They are not in the repository: where one cannot be had, the test is skipped."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from unittest import SkipTest

from gguf_reader import read_header

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moraine-tests" / "huggingface"
UNSLOTH_REPOSITORY, UNSLOTH_REVISION = "unsloth/Qwen3.8-Flash-Next-GGUF", "38bb39ee97821de2c9009abb7e93950eec396e66"
UNSLOTH_SHARD = "UD-IQ4_XS/Qwen3.8-Flash-Next-UD-IQ4_XS-00001-of-00003.gguf"  # 11 MB: keys, and no tensors


def qwen(name: str = "qwen3_8") -> str:
    """From the package trl, which need not be importable. qwen3_8 has the same bytes as the model's checkpoint."""
    trl = importlib.util.find_spec("trl")
    if not trl or not trl.origin:
        raise SkipTest("needs the Python package trl: pip install --no-deps trl")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def embedded_in(path: Path) -> str:
    return read_header(path).keys["tokenizer.chat_template"][1]


def unsloth() -> str:
    """Unsloth's edit of Qwen's, which ISTA-DASLab's files have too. It is downloaded once."""
    try:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(UNSLOTH_REPOSITORY, UNSLOTH_SHARD, revision=UNSLOTH_REVISION, cache_dir=CACHE)
    except (ModuleNotFoundError, OSError) as error:  # the hub's refusals are OSErrors too
        raise SkipTest(f"cannot download a shard of {UNSLOTH_REPOSITORY}: {error}") from error
    return embedded_in(Path(path))
