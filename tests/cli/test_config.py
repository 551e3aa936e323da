"""The config file: what it sets, what overrides it, and how it reports a mistake."""

import json
import re
import unittest

from harness import CPU, GREEDY, ROOT, SHARDS, ProgramTest

VERSION_1 = """{
  "version": 1,
  "devices": "cpu",
  "max-context": 512,
  "threads": 2,
  "port": 9000,
  "plan": {"max_context": 256, "prefill": 32}
}
"""


class ConfigTest(ProgramTest):
    def config(self, contents):
        data = contents if isinstance(contents, bytes) else json.dumps(contents).encode()
        return "--config", self.write("config.json", data)

    def planned(self, *arguments):
        plan = self.report("plan", *arguments)
        return plan["max_context"], plan["threads"], plan["prefill"]


class Settings(ConfigTest):
    def test_flags_go_before_a_section_and_that_before_the_rest(self):
        config = self.config(VERSION_1.encode())
        self.assertEqual(self.planned(*config), (256, 2, 32))
        self.assertEqual(self.planned("--threads", 1, *config, "-c", 128), (128, 1, 32))
        self.assertEqual(self.planned(*config, "--prefill", "auto"), self.planned(*CPU, "-c", 256, "-t", 2))
        self.refused(1, "the context is 512", "run", *config, "-p", "7" * 600)

    def test_the_default_places(self):
        places = {"MORAINE_HOME": "home", "XDG_CONFIG_HOME": "xdg/moraine", None: "user/.config/moraine"}
        self.environment["XDG_CONFIG_HOME"] = str(self.folder / "xdg")
        for threads, place in enumerate(places.values(), 3):
            (self.folder / place).mkdir(parents=True)
            self.write(f"{place}/config.json", b'{"threads": %d, "max-context": 64}' % threads)
        for threads, variable in enumerate(places, 3):
            self.assertEqual(self.planned("--devices", "cpu")[:2], (64, threads))
            self.environment.pop(variable, None)
        self.assertNotEqual(self.planned(*CPU, "--config", "off")[0], 64)

    def test_values_of_each_kind(self):
        options = {"think": False, "json": True, "temperature": 0.0, "seed": 2**64 - 1, "ram": "2G", "system": None}
        answer = json.loads(self.output("run", *CPU, *self.config(options | {"prompt": "What is 17 + 25?"})))
        self.assertEqual(
            ("42" in answer["content"], answer["reasoning_content"], answer["seed"]), (True, "", 2**64 - 1)
        )
        self.refused(2, "not 'pp0'", "bench", *self.config({"tests": ["tg1", "pp0"]}))
        self.assertEqual(
            self.output("tokenize", "-p", "", *self.config({"json": True, "tokenize": {"json": False}})), "\n"
        )

    def test_a_flag_displaces_its_alternatives(self):
        config = self.config({"prompt-file": "absent"})
        self.assertIn("42", self.output("run", *CPU, *GREEDY, *config, "--think", "off", "-p", "What is 17 + 25?"))

    def test_paths_start_from_the_file(self):
        (self.folder / "user").mkdir()
        self.write("user/text", b"Hello")
        (self.folder / "pico").symlink_to(SHARDS[0].parent)
        for path in ["user/text", "~/text", str(self.folder / "user" / "text")]:
            config = self.config({"prompt-file": path, "model": "pico"})
            self.assertEqual(self.output("tokenize", *config), self.output("tokenize", "-p", "Hello"))
        self.refused(1, "q2_0 is not downloaded", "bench", *self.config({"model": "q2_0"}))
        self.refused(1, f"{self.folder}/absent.gguf", "plan", *self.config({"model": "absent.gguf"}))

    def test_a_flag_may_start_from_home_too(self):
        folder = self.report("list", "--devices", "cpu", "--models-dir=~/ssd")["folder"]
        self.assertEqual(folder, str(self.folder / "user" / "ssd"))

    def test_a_windows_path_that_reads_as_escapes(self):
        config = self.config(rb'{"models-dir": "D:\new\tools"}')
        self.refused(2, "a backslash in models-dir must be doubled", "list", *config)

    def test_every_option_is_a_key(self):
        commands = re.findall(r"(?m)^  (\w+) ", self.output("--help"))
        options = {c: re.findall(r"(?m)^  (?:-\w, )?--([\w-]+)", self.output(c, "--help")) for c in commands}
        sections = {c: dict.fromkeys(set(names) - {"help", "config"}) for c, names in options.items()}
        self.output("tokenize", "-p", "", *self.config(sections))

    def test_the_examples_in_the_docs_are_valid(self):
        pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
        examples = re.findall(r"(?s)```jsonc\n(.*?)```", pages)
        self.assertTrue(examples)
        for example in examples:
            self.output("tokenize", SHARDS[0], "-p", "", *self.config(example.encode()))


class AsPeopleSaveIt(ConfigTest):
    def test_forms_that_work(self):
        forms = {
            "byte-order mark": "\ufeff" + VERSION_1,
            "CRLF": VERSION_1.replace("\n", "\r\n"),
            "comments": "// mine\n" + VERSION_1.replace("2,\n", '2, // two\n /* "threads": 7 */') + "// the end",
            "trailing commas": VERSION_1.replace("32}", "32,},"),
            "no last newline": VERSION_1.strip(),
            "no version": VERSION_1.replace('"version": 1,', ""),
            "whole numbers with a point": VERSION_1.replace("256", "256.0").replace(": 1,", ": 1.0,"),
            "quoted numbers": VERSION_1.replace("256", '"256"'),
        }
        for name, text in forms.items():
            with self.subTest(name):
                self.assertEqual(self.planned(*self.config(text.encode())), (256, 2, 32))
        self.assertEqual(self.planned(*CPU, *self.config(b"\n")), self.planned(*CPU))

    def test_other_encodings_are_named(self):
        for encoding, message in [
            ("utf-16", "UTF-16"),
            ("utf-16-le", "UTF-16"),
            ("cp1252", "line 3: .*not in UTF-8"),
        ]:
            self.refused(2, message, "plan", *self.config(VERSION_1.replace("cpu", "café").encode(encoding)))

    def test_a_mistake_gets_its_line_and_cause(self):
        cases = {
            ('"threads"', '"treads"'): "line 5: unknown key 'treads'; did you mean 'threads'",
            ('"threads"', '"--threads"'): "line 5: .*did you mean 'threads'",
            ('"threads"', '"parallel"'): "line 5: .*did you mean 'batch'",
            ('"plan"', '"plam"'): "line 7: .*did you mean 'plan'",
            ('"prefill"', '"port"'): "line 7: port is not an option of plan",
            ('"port"', '"config"'): "line 6: config goes on the command line only",
            ('"port"', '"json"'): "line 6: json takes true or false",
            ('"port"', '"api-key"'): "line 6: api-key takes a string",
            ('"port"', '"run"'): "line 6: a command's options go between",
            ('"port": 9000', '"cors-origins": [null]'): "line 6: cors-origins takes a list of strings",
            ("9000", "90000"): "line 6: port takes a whole number from 0 to 65535, not '90000'",
            ("9000", "90.5"): "line 6: port takes a whole number",
            ("9000", "[1]"): "line 6: port takes a whole number",
            ("512,", "512"): "line 5: a comma is missing",
            ('"cpu"', "cpu"): "line 3: .*need quotation marks",
            ('"cpu"', "\u201ccpu\u201d"): "line 3: a curly quotation mark",
            ('"cpu"', '"C:\\models"'): "line 3: a backslash",
            ("}\n}", "}"): "the file ends before",
            ("}\n}", "}\n}}"): "line 8: more text follows",
            (": 1,", ": 2,"): "line 2: .*only version 1",
            (VERSION_1, "[1]"): "line 1: .*one JSON object",
        }
        for (old, new), message in cases.items():
            with self.subTest(new):
                self.refused(2, f"config.json.*{message}", "plan", *self.config(VERSION_1.replace(old, new).encode()))

    def test_a_missing_file(self):
        self.refused(2, "cannot open .*absent", "plan", "--config", self.folder / "absent")


if __name__ == "__main__":
    unittest.main(verbosity=2)
