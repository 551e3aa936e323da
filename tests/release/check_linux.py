"""The Linux packages in the folder $MORAINE_RELEASE, in a minimal Debian 12 that has no other package.

It needs root, and debootstrap unless $MORAINE_SYSTEM names the result of `debootstrap --variant=minbase`.
"""

import hashlib
import http.client
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tests" / "cli"))

from harness import CPU, GOLDEN, GREEDY, SHARDS, TIMEOUT, golden  # noqa: E402
from published import HubTest  # noqa: E402

RELEASE = Path(os.environ["MORAINE_RELEASE"])
# Enters the system $0, in mounts of its own: the kernel's, and the test's folder $1 under the same path.
ENTER = """for path in /proc /sys "$1"; do mkdir -p "$0$path" && mount --rbind "$path" "$0$path" || exit; done
           shift; exec chroot "$0" "$@" """
BUNDLES = {
    "Debian, Ubuntu and Arch": "etc/ssl/certs/ca-certificates.crt",
    "Fedora": "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "openSUSE": "etc/ssl/ca-bundle.pem",
}


def setUpModule():
    global SYSTEM, PACKAGE
    scratch = tempfile.TemporaryDirectory()
    unittest.addModuleCleanup(scratch.cleanup)
    SYSTEM = Path(scratch.name, "system")
    if made := os.environ.get("MORAINE_SYSTEM"):
        subprocess.run(["cp", "-a", made, SYSTEM], check=True)
    else:
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", SYSTEM], check=True, stdout=subprocess.DEVNULL)
    (archive,) = RELEASE.glob("*.tar.gz")
    subprocess.run(["tar", "-xf", archive, "-C", SYSTEM / "opt"], check=True)
    (PACKAGE,) = (SYSTEM / "opt").iterdir()


class SystemTest(HubTest):
    def setUp(self):
        os.environ["MORAINE"] = "unshare"
        super().setUp()
        self.inner_program = "/" / PACKAGE.relative_to(SYSTEM) / "bin" / "moraine"

    def start(self, *arguments, **options):
        enter = ("--mount", "--propagation", "private", "sh", "-c", ENTER, SYSTEM, self.folder)
        return super().start(*enter, self.inner_program, *arguments, **options)

    def assert_answers(self, *model):
        case = golden("chats.json", "capital")
        reply = self.report("run", *model, *CPU, *GREEDY, "--think", "off", "-p", case["messages"][0]["content"])
        self.assertEqual(reply["content"], case["content"])


class Archive(SystemTest):
    def test_every_file_has_its_checksum(self):
        sums = {name: value for value, name in map(str.split, (RELEASE / "SHA256SUMS").read_text().splitlines())}
        files = [path for path in RELEASE.iterdir() if path.name != "SHA256SUMS"]
        self.assertEqual(sums, {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files})

    def test_has_a_licence_for_each_library(self):
        folder = PACKAGE / "share" / "doc" / "moraine" / "LICENSES"
        names = re.findall(r"(?m)^(\S+) \d\S*$", (folder / "LIBRARIES.txt").read_text())
        self.assertLessEqual({"curl", "libmicrohttpd", "openssl"}, set(names))
        for name in names:
            self.assertIn("Copyright", (folder / f"{name}.txt").read_text())

    def test_answers(self):
        self.assert_answers()

    def test_reads_images(self):
        line = ("run", *CPU, *GREEDY, "--think", "off", "-p", "What is in this picture?", "--image")
        image = shutil.copy(GOLDEN / "red_circle.png", self.folder)
        self.assertEqual(self.output(*line, image), "The picture shows one red circle.\n")

    def test_serves(self):
        server = self.start("serve", "--port", 0, *CPU, *GREEDY)
        port = int(re.search(rb"listening on http://127.0.0.1:(\d+)\n", server.stderr.readline())[1])
        self.assertTrue(any(b"ready after" in line for line in server.stderr))
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
        self.addCleanup(connection.close)
        case = golden("chats.json", "japanese")
        connection.request(
            "POST", "/v1/chat/completions", json.dumps({"messages": case["messages"], **case["options"]})
        )
        self.assertEqual(json.load(connection.getresponse())["choices"][0]["message"]["content"], case["content"])
        connection.request("GET", "/")
        self.assertIn(b"<title>", connection.getresponse().read())
        self.output("stop", "--port", port)
        self.assertEqual(server.wait(TIMEOUT), 0)

    def test_pulls_over_tls_with_each_distributions_certificates(self):
        files = {shard.name: shard.read_bytes() for shard in SHARDS}
        self.publish("one", files)
        hub, certificate = self.secure_hub()
        self.refused(1, "install the system's CA certificates", "pull", "one", "--retries", 0)
        self.assertEqual(hub.requests, [])
        for distribution, path in BUNDLES.items():
            with self.subTest(distribution):
                bundle = SYSTEM / path
                bundle.parent.mkdir(parents=True, exist_ok=True)
                self.addCleanup(bundle.unlink, missing_ok=True)
                shutil.copy(certificate, bundle)
                self.output("pull", "one", "--retries", 0)
                bundle.unlink()
                self.assert_holds("one", files)
                self.assert_answers("one")
                self.output("rm", "one")


class Deb(SystemTest):
    def test_installs_and_answers(self):
        (deb,) = RELEASE.glob("*.deb")
        depends = subprocess.check_output(["dpkg-deb", "--field", deb, "Depends"], text=True)
        self.assertEqual({entry.split()[0] for entry in depends.split(",")}, {"ca-certificates", "libc6"})
        self.inner_program = "dpkg"
        self.output("--install", "--ignore-depends=ca-certificates", shutil.copy(deb, self.folder))
        self.inner_program = "/usr/bin/moraine"
        self.assert_answers()


if __name__ == "__main__":
    unittest.main(verbosity=2)
