"""The zip that tools/windows/zip.sh made, or the one that $MORAINE_ZIP names, under Wine."""

import array
import hashlib
import http.client
import json
import math
import os
import pty
import random
import re
import select
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import termios
import time
import unittest
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tests" / "cli"))

from harness import CPU, GOLDEN, GREEDY, SHARDS, TIMEOUT, VOCABULARY, golden  # noqa: E402
from published import HubTest  # noqa: E402

ZIP = os.environ.get("MORAINE_ZIP") or next((ROOT / "build-windows").glob("moraine-*.zip"), None)
WINE = shutil.which("wine")
FOREIGN_NAME = "Zoë 模型 🗻"
PIECE = 1 << 18


def setUpModule():
    global SCRATCH, PACKAGE, WINE_SETTINGS
    SCRATCH = Path(tempfile.mkdtemp())
    unittest.addModuleCleanup(shutil.rmtree, SCRATCH)
    zipfile.ZipFile(ZIP).extractall(SCRATCH / FOREIGN_NAME)
    (PACKAGE,) = (SCRATCH / FOREIGN_NAME).iterdir()
    WINE_SETTINGS = {
        "WINEPREFIX": str(SCRATCH / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=;dxgi=n",
        "LC_ALL": "C.UTF-8",
    }
    # Wine's own processes start here, or they would inherit a test's pipes and keep them open.
    (SCRATCH / "wine").mkdir()
    environment = {"PATH": os.environ["PATH"], "HOME": str(SCRATCH)} | WINE_SETTINGS
    quietly = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run(["wineserver", "--persistent=30"], check=True, **quietly)
    unittest.addModuleCleanup(subprocess.run, ["wineserver", "--wait"], **quietly)
    unittest.addModuleCleanup(subprocess.run, ["wineserver", "--kill"], **quietly)
    subprocess.run([WINE, "wineboot"], check=True, **quietly)


def dos(path):
    return "Z:" + str(path).replace("/", "\\")


def log_chances(logits):
    highest = max(logits)
    total = highest + math.log(sum(math.exp(value - highest) for value in logits))
    return [value - total for value in logits]


class ZipTest(HubTest):
    def setUp(self):
        os.environ["MORAINE"] = WINE
        super().setUp()
        self.home = self.folder / FOREIGN_NAME
        self.home.mkdir()
        self.models_dir, self.catalog = self.home / "models", self.home / "catalog.json"
        self.environment |= WINE_SETTINGS | {"MORAINE_HOME": dos(self.home)}

    def start(self, *arguments, **options):
        paths = (dos(item) if isinstance(item, Path) else item for item in arguments)
        return super().start(PACKAGE / "moraine.exe", *paths, **options)


class Package(ZipTest):
    def test_has_a_licence_for_each_library(self):
        names = re.findall(r"(?m)^(\S+) \d\S*$", (PACKAGE / "LICENSES" / "LIBRARIES.txt").read_text())
        self.assertIn("libmicrohttpd", names)
        for name in [*names, "mingw-w64"]:
            self.assertIn("Copyright", (PACKAGE / "LICENSES" / f"{name}.txt").read_text())

    def test_needs_only_libraries_of_windows(self):
        command = ["x86_64-w64-mingw32-objdump", "-p", PACKAGE / "moraine.exe"]
        names = re.findall(r"DLL Name: (\S+)", subprocess.check_output(command, text=True))
        others = {name.lower() for name in names if not name.startswith("api-ms-win-crt-")}
        self.assertEqual(others, {"advapi32.dll", "bcrypt.dll", "crypt32.dll", "kernel32.dll", "ws2_32.dll"})


class Logits(ZipTest):
    def rows(self, *options):
        """Each stored row of pico's goldens, beside the program's. The bytes go through standard output."""
        stored = array.array("f", (GOLDEN / "logits.f32").read_bytes())
        for name in ["one", "five", "short", "long"]:
            case = golden("logits.json", name)
            line = ("logits", SHARDS[0], "--tokens-file", "-", "--out", "-", *options)
            got = array.array("f", self.expect(0, *line, feed=json.dumps(case["tokens"]).encode())[0])
            self.assertEqual(len(got), len(case["tokens"]) * VOCABULARY)
            for i, position in enumerate(case["positions"]):
                first = case["IQ3_S"]["logits"]["offset"] + i * VOCABULARY
                yield got[position * VOCABULARY : (position + 1) * VOCABULARY], stored[first : first + VOCABULARY]

    def test_the_reference_meets_the_goldens(self):
        for got, wanted in self.rows("--devices", "reference"):
            self.assertTrue(all(abs(a - b) < 1e-3 for a, b in zip(got, wanted)))

    def test_the_fast_kernels_meet_the_goldens(self):
        """With the limits of tests/support/suite_logits.c."""
        for pass_rows in [1, 64]:
            errors, divergences = [], []
            for got, wanted in self.rows("--devices", "cpu", "--threads", 2, "--rows", pass_rows):
                errors.append(max(abs(a - b) for a, b in zip(got, wanted)))
                divergences.append(sum(math.exp(w) * (w - g) for g, w in zip(log_chances(got), log_chances(wanted))))
            self.assertLess(statistics.median(errors), 0.5)
            self.assertLess(statistics.mean(divergences), 1e-3)

    def test_a_file_is_replaced_whole(self):
        out = self.home / "out.f32"
        out.write_bytes(b"earlier")
        self.expect(0, "logits", *CPU, "--tokens-file", "-", "--out", out, feed=b"1 2 3\r\n")
        self.assertEqual([path.stat().st_size for path in self.home.glob("out*")], [3 * 4 * VOCABULARY])


class Run(ZipTest):
    def test_answers_beyond_ascii_with_a_model_under_a_long_foreign_path(self):
        folder = self.home.joinpath(*["глубоко" * 10] * 4)
        folder.mkdir(parents=True)
        for path in SHARDS[0].parent.glob("*.gguf"):
            shutil.copy(path, folder)
        case = golden("chats.json", "repeat_escapes")
        reply = self.report("run", folder, *CPU, *GREEDY, "--think", "off", "-p", case["messages"][0]["content"])
        self.assertEqual(reply["content"], case["content"])
        plan = self.report("plan", folder / SHARDS[0].name, *CPU)
        self.assertRegex(plan["model"]["draft_path"], r"глубоко\\mtp-pico")
        self.refused(1, "模型.*absent.gguf", "run", self.home / "absent.gguf", "-p", "Hello")

    def check_picture(self, path):
        """A damaged one leaves libpng and libjpeg by longjmp, which is easily broken on Windows."""
        line = ("run", *CPU, *GREEDY, "--think", "off", "-p", "What is in this picture?", "--image")
        self.assertEqual(self.output(*line, path), "The picture shows one red circle.\n")
        self.refused(1, "damaged", *line, self.write("cut", path.read_bytes()[:100]))

    def test_png(self):
        self.check_picture(GOLDEN / "red_circle.png")

    @unittest.skipUnless(shutil.which("cwebp") and shutil.which("cjpeg"), "this needs cwebp and cjpeg")
    def test_webp_and_jpeg(self):
        webp, plain, jpeg = (self.home / f"circle.{ending}" for ending in ["webp", "ppm", "jpg"])
        subprocess.run(["cwebp", "-quiet", "-q", "95", GOLDEN / "red_circle.png", "-o", webp], check=True)
        subprocess.run(["dwebp", "-quiet", webp, "-ppm", "-o", plain], check=True)
        subprocess.run(["cjpeg", "-quality", "95", "-outfile", jpeg, plain], check=True)
        self.check_picture(webp)
        self.check_picture(jpeg)

    @unittest.skipUnless(shutil.which("pamtogif"), "this needs netpbm")
    def test_gif(self):
        gif = self.home / "circle.gif"
        plain = subprocess.check_output(["pngtopam", GOLDEN / "red_circle.png"])
        gif.write_bytes(subprocess.check_output(["pamtogif", "-quiet"], input=plain))
        self.check_picture(gif)

    def test_a_release_is_planned_before_its_download(self):
        """From sparse stand-ins for its files."""
        self.assertEqual(self.report("plan", "q2_0", *CPU, "--max-context", 777)["max_context"], 777)

    def test_doctor_reports(self):
        self.assertRegex(self.output("doctor"), r"System +Windows .*Wine")

    def test_a_star_is_not_a_pattern(self):
        self.assertEqual(self.output("tokenize", "-p", "*"), self.output("tokenize", feed=b"*"))

    def test_settings_are_in_the_usual_folder(self):
        del self.environment["MORAINE_HOME"]
        folder = next((SCRATCH / "wine" / "drive_c" / "users").glob("*/AppData/Local")) / "moraine"
        folder.mkdir(exist_ok=True)
        self.addCleanup(shutil.rmtree, folder)
        (folder / "config.json").write_text(json.dumps({"model": dos(SHARDS[0]), "max-context": 777}))
        self.assertEqual(self.report("plan", *CPU)["max_context"], 777)

    def test_a_chat_at_a_console(self):
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        modes = termios.tcgetattr(theirs)
        modes[3] &= ~termios.ISIG  # so that Ctrl-Z reaches the console
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        process = self.start("run", *CPU, *GREEDY, "--think", "off", start_new_session=True, **streams)
        os.close(theirs)

        def type_after(pattern, keys):
            """Wine draws the console with escape sequences, some of them for spaces."""
            screen = b""
            while not re.search(pattern, re.sub(r"\x1b\[[\d;?]*\w|\s", "", screen.decode(errors="ignore"))):
                self.assertTrue(select.select([ours], [], [], TIMEOUT / 4)[0], screen)
                screen += os.read(ours, 4096)
            while termios.tcgetattr(ours)[3] & termios.ICANON:  # until Wine reads keys
                time.sleep(0.02)
            os.write(ours, keys.encode())

        type_after(">", "Repeat: hello café\r")
        type_after(r"hellocafé\[prefill.*>", "\x1a\r")
        self.assertEqual(process.wait(TIMEOUT), 0)


class Serve(ZipTest):
    def serve(self, *options):
        self.server = self.start("serve", "--port", 0, *CPU, *GREEDY, *options)
        self.port = int(re.search(rb"listening on http://127.0.0.1:(\d+)\n", self.server.stderr.readline())[1])
        self.assertTrue(any(b"ready after" in line for line in self.server.stderr))

    def stop(self):
        """Wine turns SIGINT into Ctrl-C."""
        self.server.send_signal(signal.SIGINT)
        self.assertEqual(self.server.wait(TIMEOUT), 0)

    def send(self, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        self.addCleanup(connection.close)
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        return connection

    def chat(self, name, **fields):
        case = golden("chats.json", name)
        return self.send("/v1/chat/completions", {"messages": case["messages"], **case["options"], **fields})

    def test_answers_streams_and_stops(self):
        self.serve()
        wanted = golden("chats.json", "japanese")["content"]
        self.assertEqual(json.load(self.chat("japanese").getresponse())["choices"][0]["message"]["content"], wanted)
        lines = self.chat("japanese", stream=True).getresponse()
        events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        self.assertEqual("".join(c["delta"].get("content") or "" for e in events for c in e["choices"]), wanted)
        self.assertEqual(self.send("/").getresponse().read(), (ROOT / "web" / "index.html").read_bytes())
        self.refused(1, "choose another --port", "serve", "--port", self.port, *CPU)
        self.stop()

    def test_a_client_that_leaves_frees_its_place(self):
        self.serve("--batch", 1)
        leaver = self.chat("hello", ignore_eos=True)
        while not json.load(self.send("/status").getresponse())["running"]:
            time.sleep(0.02)
        leaver.close()
        self.assertEqual(self.chat("capital").getresponse().status, 200)
        self.stop()

    def test_the_key_is_checked(self):
        self.serve("--api-key", "secret")
        for key, status in [("secret", 200), ("secreu", 401)]:
            self.assertEqual(self.send("/v1/models", Authorization=f"Bearer {key}").getresponse().status, status)
        self.stop()

    def test_conversations_survive_a_restart(self):
        usages = []
        for _ in range(2):
            self.serve("--cache-dir", self.home / "беседы" / "cache")
            reply = json.load(self.chat("recall_long").getresponse())
            self.assertEqual(reply["choices"][0]["message"]["content"], golden("chats.json", "recall_long")["content"])
            usages.append(reply["usage"])
            self.stop()
        self.assertEqual(usages[0]["prompt_tokens_details"]["cached_tokens"], 0)
        self.assertGreater(usages[1]["prompt_tokens_details"]["cached_tokens"], 0.9 * usages[1]["prompt_tokens"])


class Pull(ZipTest):
    FILES = {"Q2/big.gguf": random.Random(1).randbytes(10 * PIECE + 777), "MTP/mtp-draft.gguf": b"\r\n\x1a\n"}

    def setUp(self):
        super().setUp()
        (self.home / "config.json").write_text(json.dumps({"catalog": "catalog.json"}))
        self.publish("one", self.FILES)

    def test_resumes_and_links_what_it_has(self):
        self.hub.behave = lambda request: request.serve(cut=1000) if request.number < 8 else request.answer(404)
        self.refused(1, "404", "pull", "one")
        self.hub.behave = lambda request: request.serve()
        before = self.hub.sent
        self.output("pull", "one")
        self.assert_holds("one", self.FILES)
        self.assertLess(self.hub.sent - before, sum(map(len, self.FILES.values())))

        self.publish("two", self.FILES)
        self.output("pull", "two")
        self.assertTrue((self.models_dir / "two" / "big.gguf").samefile(self.models_dir / "one" / "big.gguf"))

    def test_a_wrong_hash_or_a_full_disk_is_refused(self):
        self.publish("one", self.FILES, sha256=hashlib.sha256(b"other").hexdigest())
        self.refused(1, "another SHA-256", "pull", "one")
        self.publish("one", self.FILES, size=2 * shutil.disk_usage(self.home).free)
        self.refused(1, "GiB free", "pull", "one")


class Drivers(ZipTest):
    """With the mocks of tests/device, which run nothing."""

    def setUp(self):
        super().setUp()
        self.system = SCRATCH / "wine" / "drive_c" / "windows" / "system32"
        self.target = re.search(r"sm_(\d+)", self.output("--version"))

    def install(self, folder, name, *sources, budget=0):
        """The first definition of a function wins, since Windows has no weak ones."""
        mocks = ROOT / "tests" / "device"
        path = folder / name
        path.unlink(missing_ok=True)
        self.addCleanup(path.unlink, missing_ok=True)
        settings = [f"-DCAPABILITY={self.target[1] if self.target else 86}", f"-DBUDGET_MIB={budget}", "-Dweak=used"]
        settings += ["-DMOCK_HIP=7"] * ("hip" in sources)
        files = [Path(__file__).with_name("mock_drivers.c"), *(mocks / f"mock_{s}.c" for s in ["nvml", *sources])]
        includes = [f"-I{ROOT / part}" for part in ["include", "src", "tests"]]
        linker = "-Wl,--allow-multiple-definition,--export-all-symbols"
        compiler = ROOT / "tools" / "windows" / "cc.sh"
        built = subprocess.run(
            [compiler, "-shared", linker, *settings, *includes, *files, "-o", path], capture_output=True
        )
        self.assertEqual(built.returncode, 0, built.stderr)

    def test_only_the_system_may_supply_nvidias_driver(self):
        self.install(PACKAGE, "nvcuda.dll", "cuda", "defaults")
        self.refused(1, "no NVIDIA driver is installed", "plan", "--devices", 0, cwd=PACKAGE)
        self.install(self.system, "nvcuda.dll", "cuda", "defaults")
        out, err = self.expect(0 if self.target else 1, "plan", "--devices", 0)
        self.assertIn("Mock 9000", out.decode() + err)

    def test_the_plan_keeps_to_the_budget(self):
        if not self.target:
            self.skipTest("the zip has no kernels for NVIDIA's GPUs")
        self.install(self.system, "nvcuda.dll", "cuda", "defaults")
        self.install(self.system, "nvml.dll")
        unbounded = self.report("plan", "--devices", 0)["vram_limit"]
        self.assertTrue(20 << 30 < unbounded <= 22 << 30, unbounded)
        self.install(self.system, "dxgi.dll", budget=10 << 10)
        self.assertEqual(self.report("plan", "--devices", 0)["vram_limit"], unbounded - (12 << 30))

    def test_amds_runtime_is_found(self):
        self.refused(1, "no AMD driver is installed", "plan", "--devices", 0)
        (self.home / "bin").mkdir()
        self.environment["HIP_PATH"] = dos(self.home)
        for folder, name in [(self.home / "bin", "amdhip64_7.dll"), (self.system, "amdhip64_6.dll")]:
            self.install(folder, name, "hip", "defaults")
            self.refused(1, rf"{folder.name}\\{name}\) finds no GPU", "plan", "--devices", 0)


if __name__ == "__main__":
    if not ZIP or not WINE:
        print("skipped: this needs Wine, and the zip that tools/windows/zip.sh makes")
        sys.exit(77)
    unittest.main(verbosity=2)
