"""The graft (tools/graft/README.md) for tests: its files, a text's token ids, logits and their KL divergence.

Importing this module ends the test with status 77, skipped, if a Python package is missing. So does `model` if it has
to download and cannot.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moraine-tests"
GOLDEN = Path(__file__).with_name("transformers.npz")
FUNCTION_PROMPT = "Write a Python function is_prime(n) that checks whether n is prime."
THREADS = min(len(os.sched_getaffinity(0)), 8)


def skip(reason):
    print(f"skipped: {reason}")
    sys.exit(77)


sys.path.insert(0, str(ROOT / "tools" / "graft"))
try:
    import graft
    import numpy as np
except ModuleNotFoundError as error:
    skip(f"needs the Python package {error.name}: pip install -r .ci/requirements.txt")


def checkpoint():
    """The folder with Granite's own files."""
    try:
        return graft.download(CACHE / "huggingface")
    except OSError as error:  # which the hub's refusals are too
        skip(f"cannot download {graft.REPOSITORY}: {error}")


def model(experts):
    """The GGUF file whose experts are "BF16" or "Q4_0". It is made again when the converter or `gguf` changes."""
    key = hashlib.sha256(Path(graft.__file__).read_bytes() + version("gguf").encode()).hexdigest()[:16]
    folder = CACHE / f"graft-{experts}"
    path = folder / f"{key}.gguf"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(folder.with_suffix(".lock"), "w") as lock:  # tests run side by side
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            source = checkpoint()
            shutil.rmtree(folder, ignore_errors=True)
            graft.convert(source, path, experts)
    return path


def token_ids(count=384):
    """The start of text.txt, as Granite's own tokenizer cuts it."""
    return np.load(GOLDEN)["tokens"][:count].tolist()


def moraine(*arguments, program=None, environment=None, feed=b""):
    """The standard output of a run that must succeed. `program` is a path or the start of a command, and by default
    $MORAINE. `environment` is added to this process's, less Moraine's own variables."""
    start = program if isinstance(program, list) else [program or os.environ["MORAINE"]]
    command = [*start, *arguments, "--config", "off", "--threads", THREADS]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MORAINE_")}
    done = subprocess.run(list(map(str, command)), env=inherited | (environment or {}), input=feed, capture_output=True)
    if done.returncode:
        raise AssertionError(f"{done.args} ended with {done.returncode}:\n{done.stderr.decode()}")
    return done.stdout


def logits(path, ids, devices, *options, rows=None, **how):
    """[len(ids)][vocabulary], in passes of `rows` tokens. Up to 8 use the decode kernels. `how` is for `moraine`."""
    options = ("--devices", devices, *options, *(("--rows", rows) if rows else ()))
    out = moraine("logits", path, "--tokens-file", "-", "--out", "-", *options, feed=json.dumps(ids).encode(), **how)
    return np.frombuffer(out, "<f4").reshape(len(ids), -1)


def answer(path, devices, *options, most=200, **how):
    """The first `most` tokens of the greedy answer to FUNCTION_PROMPT, as text."""
    greedy = ("--think", "off", "--temperature", 0, "--presence-penalty", 0, "--max-context", 512, "--max-new", most)
    return moraine("run", path, "-p", FUNCTION_PROMPT, "--devices", devices, *greedy, *options, **how).decode()


def primes_below(limit, text):
    """Runs the function in an answer, in a process of its own, and returns the numbers that it calls prime."""
    block = re.search(r"```(?:python)?\n(.*?)```", text, re.DOTALL)
    script = f"{block[1] if block else text}\nprint([n for n in range({limit}) if is_prime(n)])"
    done = subprocess.run([sys.executable, "-I", "-c", script], input="", capture_output=True, text=True, timeout=60)
    if done.returncode:
        raise AssertionError(f"the answer does not run:\n{text}\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def log_softmax(values):
    values = values.astype(np.float64)
    values -= values.max(axis=1, keepdims=True)
    return values - np.log(np.exp(values).sum(axis=1, keepdims=True))


def kl(expected, got):
    """KL(softmax(expected) || softmax(got)) of each row, in nats."""
    p, q = log_softmax(expected), log_softmax(got)
    return (np.exp(p) * (p - q)).sum(axis=1)


def median_kl(expected, got):
    """NaN if any row has one."""
    return float(np.median(kl(expected, got)))


def summary(expected, got):
    rows, same = kl(expected, got), np.mean(expected.argmax(axis=1) == got.argmax(axis=1))
    return f"median KL {np.median(rows):.1e}, mean {rows.mean():.1e}, same top token {same:.1%}"


def pooled(values, top):
    """Each row's log-probabilities of the tokens in `top`, and then that of all other tokens together."""
    p = log_softmax(values)
    kept = np.take_along_axis(p, top, axis=1)
    np.put_along_axis(p, top, -np.inf, axis=1)
    return np.column_stack([kept, np.log(np.exp(p).sum(axis=1))])
