"""`moraine bench --url` against `moraine serve`, with pico and a context that takes only the short prompts."""

import json
import sys
import unittest
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "web"))
from servers import ProgramTest, fetch, serve_pico


class Served(ProgramTest):
    def test_the_report_agrees_with_the_server(self):
        url = serve_pico(self, "--max-context", 1024, "--batch", 4, "--api-key", "a-test-key")
        report = self.report("bench", "--url", url, "--api-key", "a-test-key", "--concurrency", "--ladder")
        self.assertEqual((report["model"], report["context"]), ("pico", 1024))
        self.assertEqual(report["hardware"], {"source": "server", "gpu": None, "vram": None, "driver": None})
        self.assertEqual(report["caveats"], ["Not every case was measured."])
        done = [case for case in report["cases"] if case["outcome"] != "skipped"]
        self.assertEqual([case["name"] for case in done], ["short", "1 client", "2 clients", "4 clients"])

        measured = [request for case in done for request in case["requests"]]
        served = json.loads(fetch(f"{url}/status", "a-test-key")[2])["recent"][: len(measured)]
        self.assertCountEqual(
            [(request["prompt_tokens"], request["output_tokens"]) for request in measured],
            [(request["cache_n"] + request["prompt_n"], request["predicted_n"]) for request in served],
        )
        self.assertAlmostEqual(measured[0]["decode_per_second"] / served[-1]["predicted_per_second"], 1, delta=0.01)
        self.assertGreaterEqual(measured[0]["first_token_ms"], served[-1]["prompt_ms"])


if __name__ == "__main__":
    unittest.main()
