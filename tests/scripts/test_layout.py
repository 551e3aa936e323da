"""tools/check_layout.py refuses each thing that it is there to refuse."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

CHECKER = Path(__file__).resolve().parents[2] / "tools" / "check_layout.py"
SOUND = {
    "base/text.h": "typedef struct mr_text mr_text;\n",
    "base/linux/text.c": '#include "base/text.h"\nstruct mr_text {\n};\n',
    "base/windows/text.c": '#include "base/text.h"\nstruct mr_text {\n};\n',
    "format/gguf.h": '#include "base/text.h"\ntypedef struct mr_gguf {\n} mr_gguf;\n',
    "model/model.c": '#include "format/gguf.h"\n',
}


class Layout(unittest.TestCase):
    def check(self, files, built=False):
        with tempfile.TemporaryDirectory() as folder:
            for name, text in (SOUND | files).items():
                source, target = Path(folder, "src", name), Path(folder, "CMakeFiles/all.dir/src", f"{name}.o")
                for path in source, target:
                    path.parent.mkdir(parents=True, exist_ok=True)
                source.write_text(text)
                if built and name in files:
                    subprocess.run(["cc", "-c", source, "-o", target], check=True)
            command = [sys.executable, CHECKER, "--source", Path(folder, "src"), *["--build", folder] * built]
            return subprocess.run(command, capture_output=True, text=True)

    def refused(self, complaint, files, built=False):
        done = self.check(files, built)
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertIn(complaint, done.stdout)

    def test_a_sound_tree_passes(self):
        self.assertEqual(self.check({}).returncode, 0)

    def test_an_upward_include(self):
        self.refused("base/ may not include format/", {"base/up.c": '#include "format/gguf.h"\n'})

    def test_an_include_that_the_table_lacks(self):
        self.refused("format/ may not include json/", {"format/more.c": '#include "json/json.h"\n'})

    def test_a_folder_without_a_row(self):
        self.refused("has no row", {"extras/more.c": ""})

    def test_a_cycle_of_headers(self):
        self.refused("include each other", {"base/a.h": '#include "base/b.h"\n', "base/b.h": '#include "base/a.h"\n'})

    def test_a_type_name_twice(self):
        self.refused("mr_gguf is defined in", {"model/other.h": "typedef uint32_t mr_gguf;\n"})

    def test_an_upward_call(self):
        caller, callee = "int high(void);\nint low(void) { return high(); }\n", "int high(void) { return 1; }\n"
        self.assertEqual(self.check({"model/a.c": caller, "base/b.c": callee}, built=True).returncode, 0)
        self.refused("refers to high of model/b.c", {"base/a.c": caller, "model/b.c": callee}, built=True)


if __name__ == "__main__":
    unittest.main(verbosity=2)
