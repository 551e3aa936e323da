"""The page's own code has no way to turn a string into HTML or script."""

import unittest
from pathlib import Path

WEB = Path(__file__).resolve().parents[2] / "web"


class Sources(unittest.TestCase):
    def test_no_string_becomes_markup(self):
        scripts = sorted(WEB.glob("*.js"))
        self.assertTrue(scripts)
        for script in scripts:
            sinks = r"(inner|outer|Adjacent|set)HTML|DOMParser|ContextualFragment|document\.write|srcdoc|\beval\("
            self.assertNotRegex(script.read_text("utf-8"), sinks, script.name)


if __name__ == "__main__":
    unittest.main()
