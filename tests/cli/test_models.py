"""Models by name: the catalog, `list`, and the offer to download."""

import json
import os
import re
import unittest

from harness import CPU, GOLDEN, GREEDY, ROOT, SHARDS, TIMEOUT, ProgramTest
from published import HubTest

PICO = {f"IQ3_S/{path.name}": path.read_bytes() for path in SHARDS} | {
    f"{folder}{path.name}": path.read_bytes()
    for folder, pattern in [("MTP/", "mtp-*.gguf"), ("", "mmproj-*.gguf")]
    for path in SHARDS[0].parent.glob(pattern)
}
ASK = (*CPU, *GREEDY, "--think", "off", "-p", "What is 17 + 25?")


class Names(HubTest):
    def setUp(self):
        super().setUp()
        self.publish("tiny", PICO)

    def test_yes_downloads_and_then_the_name_works_everywhere(self):
        self.assertIn("42", self.output("run", "tiny", "--yes", *ASK))
        self.assert_holds("tiny", PICO)
        self.hub.files.clear()
        self.assertIn("42", self.output("run", "TINY", *ASK))
        draft = self.report("plan", "tiny", *CPU)["model"]["draft_path"]
        self.assertEqual(draft, f"{self.models_dir}/tiny/mtp-pico-shared-Q4_K_M.gguf")
        self.assertEqual(self.output("tokenize", "tiny", "-p", "Hi"), self.output("tokenize", "-p", "Hi"))

    def test_nothing_is_downloaded_without_consent(self):
        self.refused(1, "tiny is not downloaded .*`moraine pull tiny`, or add --yes", "run", "tiny", feed=b"y\n")
        self.refused(1, "or add --yes", "serve", "tiny", "--port", 0)
        self.refused(1, "`moraine pull tiny`$", "bench", "tiny")
        self.assertEqual(self.hub.requests, [])

    def test_a_terminal_is_asked(self):
        for answer, status in [(b"\n", 1), (b"no\n", 1), (b"y\n", 0)]:
            self.assertEqual(self.hub.requests, [])
            master, slave = os.openpty()
            self.addCleanup(os.close, master)
            self.addCleanup(os.close, slave)
            process = self.start("run", "tiny", *ASK, stdin=slave, stderr=slave)
            os.write(master, answer)
            out = process.communicate(timeout=TIMEOUT)[0]
            self.assertEqual((process.returncode, b"42" in out), (status, status == 0))
            screen = b""
            while b"[y/N]" not in screen:
                screen += os.read(master, 4096)
            self.assertRegex(screen, rb"(?s)MiB to download.*Test Licence 1.0.*Download it now")

    def test_a_file_goes_before_a_name(self):
        (self.folder / "tiny").symlink_to(SHARDS[0].parent)
        self.expect(0, "plan", "tiny", *CPU, cwd=self.folder)

    def test_a_mistyped_name_gets_a_suggestion(self):
        self.refused(1, "'tiyn' is not a name.*did you mean 'tiny'", "pull", "tiyn")
        self.refused(1, "'iq3s' is neither a file.*did you mean 'iq3_s'", "run", "iq3s")
        self.refused(1, "'my model' is neither a file, nor a folder, nor a name", "serve", "my model")

    def test_the_folder_follows_the_environment(self):
        def folder(*arguments):
            return self.report("list", "--devices", "cpu", *arguments)["folder"]

        self.assertEqual(folder(), str(self.models_dir))
        self.assertEqual(folder("--models-dir", self.folder / "disk"), f"{self.folder}/disk")
        del self.environment["MORAINE_HOME"]
        self.assertEqual(folder(), f"{self.folder}/user/.local/share/moraine/models")
        self.environment["XDG_DATA_HOME"] = str(self.folder / "data")
        self.assertEqual(folder(), f"{self.folder}/data/moraine/models")

    def test_a_bad_catalog(self):
        valid = self.catalog.read_text()
        cases = {
            ('"version": 1', '"version": 2'): '"version" must be 1',
            ('"releases"', '"models"'): '"releases" must be a list',
            ('"tiny"', '"../tiny"'): 'release 1: "name" must be',
            ('"tiny"', '".."'): '"name" must be',
            ('"licence"', '"terms"'): '"licence" must be',
            ("IQ3_S/", "../"): '"path" must be',
            (".gguf", ".partial"): '"path" must be',
            ("00002-of", "00001-of"): "different names",
            ('"tester/models"', '"@host/x"'): '"repository" must be',
            ('"sha256": "', '"sha256": "0'): '"sha256" must be',
            ('"size": ', '"size": -'): '"size" must be',
            ('"files": [', '"files": [7, '): '"path" must be',
            ("]}]}", "]}]"): "line 1: the file ends",
        }
        for (old, new), message in cases.items():
            with self.subTest(new):
                self.catalog.write_text(valid.replace(old, new, 1))
                self.refused(1, f"catalog.json.*{re.escape(message)}", "pull", "tiny")
        self.assertEqual(self.hub.requests, [])

    def test_another_pc_is_not_judged_by_this_disk(self):
        self.publish("vast", {"vast.gguf": b"GGUF"}, size=2**46)
        self.assertRegex(self.output("list", "--devices", "cpu"), r"(?s)vast .* GiB short.*\n--models-dir")
        self.assertNotIn("disk", self.output("list", "--assume-vram", "12G", "--assume-ram", "64G"))


class BuiltIn(ProgramTest):
    def releases(self, *arguments):
        return {release["name"]: release for release in self.report("list", "--devices", "cpu", *arguments)["releases"]}

    def test_list_agrees_with_its_json_and_respects_ram(self):
        text = self.output("list", "--devices", "cpu", "--ram", "1G")
        self.assertEqual(re.findall(r"(?m)^[ *] (\S+) +[\d.]+ GiB", text), list(self.releases()))
        self.assertIn("None can be recommended", text)
        self.assertEqual({release["tier"] for release in self.releases("--ram", "1G").values()}, {"none"})

    def test_what_list_prints_is_a_catalog(self):
        catalog = self.write("all.json", self.output("list", "--devices", "cpu", "--json").encode())
        self.assertEqual(
            *([r["files"] for r in self.releases(*more).values()] for more in [(), ("--catalog", catalog)])
        )

    def test_the_page_names_every_release(self):
        page = (ROOT / "docs" / "models.md").read_text("utf-8").partition("\n## The Qwen3.5 family")[0]
        self.assertEqual(re.findall(r"(?m)^\| `([\w.-]+)` ", page), list(self.releases()))

    def test_the_facts_are_the_published_ones(self):
        expected = json.loads((GOLDEN / "catalog.json").read_bytes())
        found = {name: [list(file.values()) for file in release["files"]] for name, release in self.releases().items()}
        self.assertEqual(found, expected)


if __name__ == "__main__":
    unittest.main(verbosity=2)
