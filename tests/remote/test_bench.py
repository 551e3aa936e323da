"""`moraine bench --url` against mock servers."""

import json
import re
import signal
import threading
import unittest
from pathlib import Path

from mock_openai import PIECES, MockOpenAI, count_tokens, prompt_of
from servers import TIMEOUT, ProgramTest

STANDARD = {
    "temperature": 1,
    "top_p": 0.95,
    "top_k": 20,
    "min_p": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "reasoning_effort": "xhigh",
    "reasoning_budget_tokens": 0,
    "chat_template_kwargs": {"enable_thinking": True, "preserve_thinking": True},
    "stream_options": {"include_usage": True},
    "model": "mock",
}
GPU = {"gpu": "Mock GPU", "vram_total": 12878610432, "driver": "570.86"}


def by_name(report):
    return {case["name"]: case for case in report["cases"]}


def column(report, stage, key):
    return [case.get(key) for case in report["cases"] if case["stage"] == stage]


class Bench(ProgramTest):
    def mock(self, **options):
        server = MockOpenAI(**options)
        self.addCleanup(server.close)
        return server

    def bench(self, server, *arguments):
        return self.report("bench", "--url", server.url, *arguments)

    def assert_caveats(self, report, *words):
        self.assertEqual(len(report["caveats"]), len(words), report["caveats"])
        for caveat, word in zip(report["caveats"], words):
            self.assertIn(word, caveat)

    def test_the_standard_s_requests_and_medians(self):
        server = self.mock()
        report = self.bench(server)
        bodies = server.streams()
        stages = [(128, 1)] + [(512, 1), (512, 2), (512, 3)] * 3 + [(2048, 1)] * 12
        self.assertEqual([(body["max_tokens"], body["seed"]) for body in bodies], stages)
        for body in bodies:
            self.assertEqual({name: body[name] for name in STANDARD}, STANDARD)
        for body, size in zip(bodies[4:10], [4096] * 3 + [16384] * 3):
            self.assertAlmostEqual(count_tokens(body), size, delta=size * 0.02)

        case = by_name(report)["16K"]
        self.assertEqual([request["decode_per_second"] for request in case["requests"]], [10, 90, 20])
        figures = {"prompt_per_second": 2000, "decode_per_second": 20, "output_tokens": 101, "draft_acceptance": 0.75}
        self.assertEqual({name: case[name] for name in figures}, figures)
        self.assertEqual(column(report, "sanity", "right"), [4, 4, 4])
        self.assertEqual((report["version"], len(report["cases"]), report["context"]), (1, 6, None))
        self.assertIn("not results of Strata's tool", report["about"])
        self.assert_caveats(report)

        table = self.output("bench", "--url", f"{server.url}/v1/")
        self.assertRegex(table, r"\n  16K +16\d\d\d +101 +2000\.0 +20\.0 ")
        self.assertRegex(table, r"\n  tool call .* 4/4\n")
        openings = [prompt_of(body)[:12] for body in server.bodies]
        self.assertEqual(len(set(openings)), len(openings))

    def test_wrong_answers_are_counted(self):
        for options, right in [
            ({"garble": lambda text: re.sub(r"\b(42|23|5)\b", r"\1.0", text)}, [2, 4, 3]),
            ({"garble": lambda text: text.replace('"40417"', "40417").replace("false", "0")}, [4, 4, 2]),
            ({"garble": lambda text: f"{text}."}, [0, 0, 0]),
            ({"garble": lambda text: f"<think>So.</think> {text}"}, [4, 4, 0]),
            ({"extra_call": True}, [4, 4, 0]),
        ]:
            self.assertEqual(column(self.bench(self.mock(**options)), "sanity", "right"), right)

    def test_the_client_s_clock_stands_in_for_timings(self):
        """A busy machine can only make things later, so times have only lower bounds."""
        pause_ms = 10
        report = self.bench(self.mock(timings=False, pause=pause_ms / 1000, cached=30))
        self.assert_caveats(report, "no timings")
        for request in by_name(report)["4K"]["requests"]:
            first, between = request["first_token_ms"], request["inter_token_ms"]
            self.assertGreaterEqual(first, pause_ms)
            self.assertGreaterEqual(first + 100 * between, PIECES * pause_ms)
            self.assertAlmostEqual(request["decode_per_second"] * between, 1000, delta=0.01)
            self.assertAlmostEqual(
                request["prompt_per_second"] * first / 1000, request["prompt_tokens"] - 30, delta=0.1
            )
            self.assertLessEqual(100 * between, (PIECES - 1) * by_name(report)["4K"]["gap_max_ms"] * 1.001)
        self.assertLessEqual(by_name(report)["4K"]["total_per_second"], 101 / (PIECES * pause_ms / 1000))

    def test_a_bare_and_strict_server(self):
        def strict(request):
            if request.json and "top_k" in request.json:
                request.refuse(422, "unknown field top_k")
                return True

        report = self.bench(self.mock(routes={}, usage=False, timings=False, intercept=strict))
        self.assert_caveats(report, "refused the standard's", "guessed", "no timings", "each delta")
        self.assertEqual(column(report, "performance", "output_tokens"), [PIECES] * 3)
        self.assertEqual(column(report, "sanity", "right"), [4, 4, 4])

    def test_the_ladder_climbs_as_far_as_the_context(self):
        lose_middle = lambda text: " ".join(text.split()[::2])  # noqa: E731
        server = self.mock(routes={"/props": {"default_generation_settings": {"n_ctx": 262144}}}, garble=lose_middle)
        report = self.bench(server, "--ladder")
        self.assertEqual((column(report, "ladder", "right"), column(report, "ladder", "checks")), ([2] * 4, [3] * 4))
        for body, context in zip(server.streams()[-4:], [32768, 65536, 131072, 262144]):
            self.assertIn(count_tokens(body) + body["max_tokens"], range(int(context * 0.98), context))
            prompt = prompt_of(body)
            depths = [round(match.start() / len(prompt), 2) for match in re.finditer("vault is", prompt)]
            self.assertEqual(depths, [0.1, 0.5, 0.9])

        models = [{"id": "other", "max_model_len": 999}, {"id": "mine", "max_model_len": 65536}]
        server = self.mock(routes={"/v1/models": {"data": models}})
        report = self.bench(server, "--ladder", "--model-name", "mine")
        self.assertEqual(column(report, "ladder", "right"), [3, 3, None, None])
        self.assertRegex(by_name(report)["128K"]["reason"], r"context of 130048 tokens, and the server has 65536")
        self.assertEqual({body["model"] for body in server.bodies}, {"mine"})

    def test_a_context_that_is_not_declared(self):
        def limit(request):
            if request.json and count_tokens(request.json) > 8192:
                request.refuse(400, "too long")
                return True

        report = self.bench(self.mock(intercept=limit), "--ladder")
        self.assertEqual(column(report, "performance", "outcome"), ["done", "done", "refused"])
        self.assertEqual(column(report, "ladder", "outcome"), ["skipped"] * 4)
        self.assert_caveats(report, "Not every case")

    def test_a_prompt_that_is_cut_or_cached_is_reported(self):
        def cut(request):
            if request.json:
                request.json["messages"][0]["content"] = prompt_of(request.json)[-20000:]

        self.assert_caveats(self.bench(self.mock(intercept=cut)), "2% off")
        self.assert_caveats(self.bench(self.mock(cached=1000)), "cache")

    def test_clients_run_together(self):
        server = self.mock()
        server.gather([1] * 25 + [2] * 3 + [4] * 3)
        report = self.bench(server, "--concurrency")
        self.assertEqual(column(report, "concurrency", "clients"), [1, 2, 4])
        self.assertEqual([len(requests) for requests in column(report, "concurrency", "requests")], [3, 6, 12])

    def test_reports_are_fit_to_share(self):
        def fail(request):
            if request.json and "tools" in request.json:
                request.refuse(500, "/home/alice on alices-pc \x1b[2J")
                return True

        key = "sk-private"
        for model, shown in [
            ("/home/alice/model.gguf", "model.gguf"),
            ("C:\\Users\\alice\\model.gguf", "model.gguf"),
            (f"model-{key}", "(withheld)"),
        ]:
            routes = {
                "/v1/models": {"data": [{"id": model}]},
                "/props": {"model_path": "/home/alice/model.gguf", "build_info": "b1 at 127.0.0.1"},
                "/status": {"device": GPU},
            }
            server = self.mock(routes=routes, key=key, intercept=fail)
            table, log = self.expect(1, "bench", "--url", server.url, "--api-key", key)
            text, _ = self.expect(1, "bench", "--url", server.url, "--api-key", key, "--json")
            self.assertNotRegex((table + text).decode(), rf"alice|{key}|127\.0|{self.folder}")
            self.assertIn("alices-pc", log)
            self.assertNotIn("\x1b", log)
            self.assertIn(b"Mock GPU, 11.99 GiB VRAM, driver 570.86", table)
            report = json.loads(text)
            self.assertEqual((report["model"], server.bodies[0]["model"]), (shown, model))
            hardware = {"source": "server", "gpu": "Mock GPU", "vram": 12878610432, "driver": "570.86"}
            self.assertEqual(report["hardware"], hardware)
            self.assertEqual(column(report, "sanity", "outcome"), ["done", "done", "failed"])

    def test_this_machine_s_gpu_stands_in_only_for_a_server_that_does_not_say(self):
        self.program = Path(self.program).parent / "tests" / "remote" / "moraine_with_gpu"
        local = {"source": "local", "gpu": "Local GPU", "vram": 16 << 30, "driver": "CUDA 12.8"}
        self.assertEqual(self.bench(self.mock())["hardware"], local)
        on_cpu = self.mock(routes={"/status": {"device": {"gpu": None}}})
        self.assertEqual(self.bench(on_cpu)["hardware"], dict.fromkeys(local) | {"source": "server"})

    def test_broken_streams_are_never_measured(self):
        for ending, complaint in [
            ("", "broke off"),
            ("data: {\n\ndata: [DONE]\n\n", "not JSON"),
            ('data: {"error": {"message": "GPU lost"}}\n\ndata: [DONE]\n\n', "GPU lost"),
        ]:

            def broken(request, ending=ending):
                if request.json and request.json["seed"] == 2:
                    request.begin(200, "text/event-stream")
                    request.delta(content="Half")
                    request.wfile.write(ending.encode())
                    return True

            out, log = self.expect(1, "bench", "--url", self.mock(intercept=broken).url, "--json")
            self.assertRegex(log, f"performance, 4K: .*{complaint}")
            self.assertEqual(column(json.loads(out), "performance", "outcome"), ["failed"] * 3)
            self.assertEqual(column(json.loads(out), "performance", "decode_per_second"), [None] * 3)

    def test_waiting_for_the_model_and_an_interruption(self):
        stalled, release, loading = threading.Event(), threading.Event(), [503]
        self.addCleanup(release.set)

        def stall(request):
            if request.path == "/health" and loading:
                request.refuse(loading.pop(), "loading")
                return True
            if request.json and request.json["max_tokens"] == 2048:
                stalled.set()
                return release.wait(TIMEOUT)

        process = self.start("bench", "--url", self.mock(intercept=stall).url, "--json")
        self.assertTrue(stalled.wait(TIMEOUT))
        process.send_signal(signal.SIGINT)
        out, log = process.communicate(timeout=TIMEOUT)
        self.assertEqual((process.returncode, list(by_name(json.loads(out)))), (1, ["short", "4K", "16K"]))
        self.assertRegex(log.decode(), r"(?s)^Waiting for the server.*moraine: interrupted\n$")
        self.assert_caveats(json.loads(out), "Not every case")

    def test_a_stored_key_goes_only_to_loopback(self):
        seen = set()

        def note(request):
            seen.add(request.headers["Authorization"])
            request.refuse(401, "wrong key")
            return True

        def sent(url, *arguments):
            seen.clear()
            self.refused(1, "401.*--api-key", "bench", "--url", url, *arguments)
            return seen

        near = self.mock(intercept=note).url
        far = near.replace("127.0.0.1", "0.0.0.0")  # the same mock, by an address that is not a loopback one
        config = self.folder / "config.json"
        config.write_text('{"api-key": "filed"}')
        self.environment["MORAINE_API_KEY"] = "exported"
        for arguments, key in [((), "exported"), (("--config", config), "filed")]:
            self.assertEqual(sent(near, *arguments), {f"Bearer {key}"})
            self.assertEqual(sent(far, *arguments), {None})
            self.assertEqual(sent(far, *arguments, "--api-key=typed"), {"Bearer typed"})
        self.environment["MORAINE_API_KEY"] = "a\r\nHost: b"
        self.refused(2, "MORAINE_API_KEY holds a control character", "bench", "--url", near)

    def test_addresses_and_usage(self):
        server = self.mock(key="right")
        address = server.url.removeprefix("http://")
        for url in [address, f"{server.url}/", f"{server.url}/v1/chat/completions"]:
            self.refused(1, f"{server.url}/v1/chat/completions .*401.*--api-key", "bench", "--url", url)
        self.refused(1, "/other/v1/chat.*404.*--url", "bench", "--url", f"{server.url}/other", "--api-key", "right")
        self.refused(1, "no answer from .*start the server", "bench", "--url", self.mock(intercept=bool).url)
        for url in [f"ftp://{address}", f"http://user:word@{address}", f"{server.url}?key=1", "http://"]:
            self.refused(2, "--url takes an http", "bench", "--url", url)
        self.refused(2, "need --url", "bench", "--ladder")
        self.refused(2, "leave out --tests", "bench", "--url", server.url, "--tests", "tg8")
        self.refused(2, "control character", "bench", "--url", server.url, "--api-key", "a\r\nHost: b")


if __name__ == "__main__":
    unittest.main()
