"""Gives the loop guard real texts that repeat honestly, from Debian's packages, which it downloads and unpacks.

    python3 tests/chat/loop_corpus.py build/tests/chat/test_loop_guard [--held-out]

A text is the first 256 KiB of a UTF-8 file that a source names and that has 2 KiB or more. From each source come the 40
that zlib compresses best, and the 10 others with the longest run of one character. A turn writes each as a call's
argument and as thinking, with the text in the prompt (copied) and without it (unprompted).

No text may be stopped in any of these ways. The turn has no token limit. --held-out takes HELD_OUT for SOURCES."""

import argparse
import codecs
import re
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

SOURCES = (
    ("tables", "unicode-data", r"\.txt$"),
    ("tables", "iso-codes", r"\.(json|xml)$"),
    ("tables", "locales", r"/i18n/locales/"),
    ("tables", "perl-modules-5.36", r"/unicore/"),
    ("code", "fpc-source-3.2.2", r"\.(inc|pas|pp)$"),
    ("code", "golang-1.19-src", r"\.(go|s)$"),
    ("code", "mingw-w64-common", r"\.h$"),
    ("logs", "fail2ban", r"/files/logs/|\.log$"),
    ("logs", "golang-1.19-src", r"/test2json/testdata/|\.log$"),
)
# Other packages, which had no part in setting the guard's limits.
HELD_OUT = (
    ("tables", "libtcl8.6", r"\.(enc|msg)$"),
    ("tables", "poppler-data", r"/poppler/"),
    ("tables", "python3-sklearn", r"\.(csv|txt)$"),
    ("code", "libboost1.74-dev", r"\.[hi]pp$"),
    ("code", "rust-src", r"\.rs$"),
    ("logs", "rust-src", r"\.(stderr|stdout)$"),
    ("logs", "mariadb-test-data", r"\.(result|log)$"),
)
WAYS = ("unprompted call", "unprompted thinking", "copied call", "copied thinking")
SMALLEST, LARGEST = 2 << 10, 256 << 10
COMPRESSIBLE, RUNS = 40, 10


def unpack(package, folder):
    root = folder / package
    if not root.exists():
        subprocess.run(["apt-get", "download", "-qq", package], cwd=folder, check=True, capture_output=True)
        subprocess.run(["dpkg-deb", "--extract", *folder.glob(f"{package}_*.deb"), root], check=True)
    return root


def read_texts(root, pattern):
    for path in sorted(root.rglob("*")):
        if path.is_file() and not path.is_symlink() and re.search(pattern, str(path)):
            try:
                text = codecs.getincrementaldecoder("utf-8")().decode(path.read_bytes()[:LARGEST]).encode()
            except UnicodeDecodeError:
                continue
            if len(text) >= SMALLEST:
                yield path.relative_to(root), text


def longest_run(text):
    """With each byte XORed with the one before it, a run is zeros."""
    number = int.from_bytes(text, "big")
    return max(map(len, re.findall(b"\0\0\0\0+", (number ^ number >> 8).to_bytes(len(text), "big"))), default=0)


def select(texts):
    ranked = sorted(texts, key=lambda each: len(zlib.compress(each[1], 1)) / len(each[1]))
    return ranked[:COMPRESSIBLE] + sorted(ranked[COMPRESSIBLE:], key=lambda each: -longest_run(each[1]))[:RUNS]


def judge(program, text, folder):
    """The byte at which it is stopped in each of WAYS, or 0."""
    (folder / "text").write_bytes(text)
    return [int(word) for word in subprocess.check_output([program, folder / "text"]).split()[: len(WAYS)]]


def count_stopped(program, sources, folder):
    files, total, stopped = 0, 0, dict.fromkeys(WAYS, 0)
    for kind, package, pattern in sources:
        candidates = list(read_texts(unpack(package, folder), pattern))
        texts = select(candidates)
        files, total = files + len(candidates), total + len(texts)
        print(f"{package} ({kind}): {len(texts)} of {len(candidates)} files", flush=True)
        for path, text in texts:
            for way, at in zip(WAYS, judge(program, text, folder), strict=True):
                if at:
                    stopped[way] += 1
                    print(f"    STOPPED: {way}, at byte {at} of {path}")
    print(
        f"Stopped, of {total} texts from {files} files:", ", ".join(f"{way} {count}" for way, count in stopped.items())
    )
    if total < 200:
        sys.exit("Fewer than 200 texts were found: check the packages and patterns.")
    return sum(stopped.values())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("program")
    parser.add_argument("--held-out", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        return count_stopped(options.program, HELD_OUT if options.held_out else SOURCES, Path(name)) > 0


if __name__ == "__main__":
    sys.exit(main())
