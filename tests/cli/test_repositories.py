"""-hf, which takes any repository of the mock hub, and rm."""

import fcntl
import hashlib
import json
import socket
import subprocess
import sys
import unittest

from harness import CPU, GREEDY, ROOT, SHARDS
from published import REPOSITORY, REVISION, HubTest, address_of

ASK = (*CPU, *GREEDY, "--think", "off", "-p", "What is 17 + 25?")
MTP, VISION = (next(SHARDS[0].parent.glob(pattern)) for pattern in ["mtp-*.gguf", "mmproj-*.gguf"])
MODEL = {f"IQ3_S/{path.name}": path.read_bytes() for path in SHARDS}
PICO = MODEL | {f"MTP/{MTP.name}": MTP.read_bytes(), VISION.name: VISION.read_bytes()}
NAME = "tester--models--IQ3_S"
HF = ("-hf", f"{REPOSITORY}:IQ3_S")


class Repositories(HubTest):
    def setUp(self):
        super().setUp()
        self.publish("other", {"other.gguf": b"GGUF"})
        self.environment["TMPDIR"] = str(self.folder / "temporary")
        self.upload(PICO)

    def upload(self, files):
        """The list comes in two pages, as that of a large repository does."""
        api = f"/api/models/{REPOSITORY}"
        branches = [{"name": "old", "targetCommit": "f" * 40}, {"name": "main", "targetCommit": REVISION}]
        entries = [{"type": "directory", "path": "MTP"}, {"type": "file", "path": "README.md", "size": 9, "oid": "0"}]
        for path, data in files.items():
            entries.append({"path": path, "size": len(data), "lfs": {"oid": hashlib.sha256(data).hexdigest()}})
        self.hub.files = {address_of(path): data for path, data in files.items()}
        self.hub.files[f"{api}/refs"] = json.dumps({"branches": branches}).encode()
        tree = f"{api}/tree/{REVISION}?recursive=true"

        def behave(request):
            if request.path == tree:
                link = {"Link": f'<{self.hub.url}{tree}&cursor=3>; rel="next"'}
                request.answer(200, json.dumps(entries[:3]).encode(), link)
            elif request.path == f"{tree}&cursor=3":
                request.answer(200, json.dumps(entries[3:]).encode())
            else:
                request.serve(ranges=self.ranges)

        self.hub.behave, self.ranges = behave, True

    def held(self, name=NAME):
        return {path.name for path in (self.models_dir / name).glob("*.gguf")}

    def test_a_repository_runs_with_its_companions_and_then_needs_no_hub(self):
        self.assertIn("42", self.output("run", *HF, *ASK))
        self.assertEqual(self.held(), {SHARDS[0].name, SHARDS[1].name, MTP.name, VISION.name})
        self.hub.requests.clear()
        self.assertIn("42", self.output("run", "--hf-repo", f"{REPOSITORY}:iq3_s", "--offline", *ASK))
        model = self.report("plan", NAME, *CPU)["model"]
        self.assertEqual(model["draft_path"], str(self.models_dir / NAME / MTP.name))
        self.assertEqual(model["vision_path"], str(self.models_dir / NAME / VISION.name))
        self.assertEqual((self.listed(NAME)["state"], self.hub.requests), ("downloaded", []))
        self.assertEqual(list((self.folder / "temporary").iterdir()), [])

    def test_plan_reads_only_headers(self):
        self.ranges = False
        early = self.report("plan", *HF, *CPU, "--ram", "1G")
        self.assertFalse(self.models_dir.exists())
        self.expect(0, "pull", *HF)
        self.assertEqual(early, self.report("plan", *HF, *CPU, "--ram", "1G"))

    def test_what_cannot_run_or_fit_is_not_downloaded(self):
        self.refused(1, "Nothing was downloaded", "serve", *HF, *CPU, "--ram", "1M")
        self.hub.sent = 0
        self.upload({path: data.replace(b"qwen4exp", b"qwen9exp") for path, data in MODEL.items()})
        err = self.expect(1, "pull", *HF)[1]
        self.assertRegex(err, f"moraine: {SHARDS[0].name}.*qwen9exp")
        self.assertLess(self.hub.sent, 600_000)
        self.assertFalse(self.models_dir.exists())

    def test_scales_that_are_not_downloaded_yet_are_no_fault(self):
        path = self.folder / "random-NVFP4.gguf"
        subprocess.run([sys.executable, "-B", ROOT / "tests" / "tools" / "random_model.py", "f", path], check=True)
        self.upload({path.name: path.read_bytes()})
        self.expect(0, "pull", f"{REPOSITORY}:NVFP4")
        self.assertTrue((self.models_dir / "tester--models--NVFP4" / path.name).read_bytes() == path.read_bytes())

    def test_a_long_header_is_read_whole(self):
        path = self.sparse_model("unsloth-ud-iq4_xs")
        self.upload({"large-Q8_0.gguf": path.read_bytes()})
        self.refused(1, "large-Q8_0.gguf is shard 1 of 3", "pull", REPOSITORY)

    def test_the_choice_follows_llama_cpp(self):
        names = ["a.imatrix", "mmproj-Q8_0", "a-MTP-Q4_K_M", "a-BF16", "a-F16", "a-Q8_0", "b/a-UD-Q4_K_XL"]
        names += ["a-Q8_0-imatrix", "a-IQ4_XS-imatrix"]
        self.upload({f"{name}.gguf": b"no model" for name in names})
        for quant, name in {
            "": "a-Q8_0",
            ":f16": "a-F16",
            ":IQ4_XS": "a-IQ4_XS-imatrix",
            ":Q4_K_XL": "a-UD-Q4_K_XL",
            ":Q4_K_M": "a-MTP-Q4_K_M",
        }.items():
            self.refused(1, f"{name}.gguf is not a GGUF", "pull", "-hf", REPOSITORY + quant)
        self.refused(1, "a-BF16.gguf is not a GGUF", "pull", *HF, "-hff", "a-BF16.gguf")
        self.refused(1, "has no IQ3_S, but has: .*BF16 F16 Q8_0 Q4_K_XL", "pull", *HF)

    def test_a_companion_is_confirmed_by_its_header(self):
        self.upload(MODEL | {"mtp-wrong.gguf": b"none", "pico-MTP-Q4_K_M.gguf": MTP.read_bytes()})
        err = self.expect(0, "pull", f"hf.co/{REPOSITORY}:IQ3_S")[1]
        self.assertRegex(err, "(?s)leaving out mtp-wrong.gguf.*has no vision encoder")
        self.assertEqual(self.held(), {SHARDS[0].name, SHARDS[1].name, "pico-MTP-Q4_K_M.gguf"})

    def test_launch_takes_it_as_the_model(self):
        self.expect(0, "pull", *HF)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = ("--port", free.getsockname()[1])
        launch = ("launch", "aider", *HF, *port, "--print")
        self.assertNotIn("no model is named", self.expect(0, *launch, *CPU)[1])
        server = self.start("serve", *CPU, *port)
        next(line for line in server.stderr if b"ready" in line)
        self.refused(1, f"runs another model .*leave out {HF[1]}", *launch)
        server.terminate()
        server.wait()
        server = self.start("serve", *HF, *CPU, *port)
        next(line for line in server.stderr if b"ready" in line)
        self.assertNotIn("moraine stop", self.expect(0, *launch)[1])

    def test_mistakes(self):
        for text in ["models", "../x/y", "a/b/c", "a/b:../c", "a/"]:
            self.refused(1, "USER/REPO", "pull", "-hf", text)
        self.refused(2, "only one of --model and --hf-repo", "run", "other", *HF)
        self.refused(1, "--offline forbids", "run", *HF, "--offline")
        self.assertEqual(self.hub.requests, [])
        self.refused(1, "404 for tester/absent", "pull", "tester/absent")
        self.upload(dict(list(MODEL.items())[:1]))
        self.refused(1, "lacks the shard IQ3_S/pico-IQ3_S-00002", "pull", *HF)

    def test_rm_removes_a_download_and_nothing_else(self):
        self.expect(0, "pull", *HF)
        with (self.models_dir / ".lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.refused(1, "a pull into .* is under way", "rm", NAME)
        self.expect(0, "rm", f"{REPOSITORY}:IQ3_S")
        self.assertFalse((self.models_dir / NAME).exists())
        self.refused(1, "other is not in", "rm", "other")
        (self.models_dir / "other").mkdir()
        for name in ["other.gguf.partial", "other.gguf.progress", "mine.gguf"]:
            (self.models_dir / "other" / name).write_bytes(b"1")
        self.refused(2, "rm needs a name", "rm", "--config", self.write("config", b'{"model": "other"}'))
        self.assertIn("other stays", self.expect(0, "rm", "other")[1])
        self.assertEqual([path.name for path in (self.models_dir / "other").iterdir()], ["mine.gguf"])


if __name__ == "__main__":
    unittest.main(verbosity=2)
