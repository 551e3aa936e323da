"""tools/release/check_amd_code.py on this build's programs, with a stand-in for the interpreter that always fails."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from radeons import BUILD, MORAINE, ROOT, SETTINGS, TARGETS

sys.path.insert(0, str(ROOT / "tools" / "release"))
import check_amd_code

IMAGE = next(Path(image) for image in SETTINGS["images"].split(";") if image.endswith(TARGETS[0]))


class ReleaseCheck(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.build = Path(folder.name)
        for name in ["kernels", "tests"]:
            (self.build / name).symlink_to(BUILD / name)
        (self.build / "rdna").mkdir()
        (self.build / "rdna" / "run").symlink_to("/bin/false")

    def refused(self, program, message):
        command = [sys.executable, "-B", check_amd_code.__file__, "--build", self.build, program]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stdout, message)

    def test_code_that_fails_or_cannot_be_run_is_refused_every_time(self):
        for _ in range(2):
            self.refused(MORAINE, f"{TARGETS[0]}.* has not passed the interpreter")
        (self.build / "rdna" / "run").unlink()
        self.refused(MORAINE, f"(?s)skipped.*{TARGETS[0]}.* has not passed the interpreter")

    def test_a_program_with_other_code_than_the_tested_is_refused(self):
        packed, program = Path(f"{IMAGE}.zst").read_bytes(), MORAINE.read_bytes()
        self.assertIn(packed, program)
        for changed in [program.replace(packed, bytes(len(packed))), program + packed]:
            (self.build / "changed").write_bytes(changed)
            self.refused(self.build / "changed", f"has other code for {TARGETS[0]} than")

    def test_only_the_targets_name_is_left_out_of_a_comparison(self):
        image = IMAGE.read_bytes()
        sections = list(check_amd_code.loaded_sections(image))
        renamed = image.replace(TARGETS[0].encode(), b"gfx9999")
        self.assertNotEqual(renamed, image)
        self.assertEqual(list(check_amd_code.loaded_sections(renamed)), sections)
        s_endpgm = bytes.fromhex("000081bf" if TARGETS[0] < "gfx11" else "0000b0bf")
        self.assertNotEqual(list(check_amd_code.loaded_sections(image.replace(s_endpgm, bytes(4)))), sections)


if __name__ == "__main__":
    unittest.main(verbosity=2)
