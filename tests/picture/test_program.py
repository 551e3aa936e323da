"""Pictures through the command line and each API: on the CPU, the simulated GPU, and a real one if there is one.

`test_program.py RealGpu` runs only the last, and fails without a GPU.
"""

import base64
import json
import math
import os
import shutil
import struct
import sys
import unittest
import unittest.mock
import zlib
from pathlib import Path

sys.path.extend(str(Path(__file__).resolve().parents[1] / folder) for folder in ("cli", "server", "tools"))
import random_model
from gguf_writer import vocabulary_keys
from harness import CPU, GOLDEN, GREEDY, SHARDS, ProgramTest
from running import CHAT, MESSAGES, RESPONSES, Server, ServerTest, text_of, user

CIRCLE, TRIANGLE = CASES = json.loads((GOLDEN / "images.json").read_bytes())
QUESTION = CIRCLE["messages"][0]["content"][1]["text"]
MMPROJ = SHARDS[0].with_name("mmproj-pico-BF16.gguf")
APIS = (CHAT, RESPONSES, MESSAGES)
MARK = "<|vision_start|><|image_pad|><|vision_end|>"
PLAIN = (*GREEDY, "--think", "off", "--max-context", 512, "--max-new", 16)


def reply_of(case):
    return case["reply"].removesuffix("<|im_end|>")


def bytes_of(case):
    return (GOLDEN / case["image"]).read_bytes()


def blank_png(width, height):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header, rows = struct.pack(">IIB4x", width, height, 1), zlib.compress(bytes((1 + width // 8) * height))
    return bytes_of(CIRCLE)[:8] + chunk(b"IHDR" + header) + chunk(b"IDAT" + rows) + chunk(b"IEND")


def picture(api, data=None, url=None):
    coded = base64.b64encode(data or b"").decode()
    if api == MESSAGES:
        source = {"type": "url", "url": url} if url else {"type": "base64", "media_type": "image/png", "data": coded}
        return {"type": "image", "source": source}
    url = url or f"data:image/png;base64,{coded}"
    return (
        {"type": "input_image", "image_url": url}
        if api == RESPONSES
        else {"type": "image_url", "image_url": {"url": url}}
    )


def text(api, words):
    return {"type": "input_text" if api == RESPONSES else "text", "text": words}


def request(api, *messages):
    return {"input" if api == RESPONSES else "messages": list(messages), "enable_thinking": False}


def question(api, data):
    return request(api, user([picture(api, data), text(api, QUESTION)]))


def with_result(api, parts):
    if api == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
        return request(api, user("Look."), call, {"type": "function_call_output", "call_id": "1", "output": parts})
    if api == MESSAGES:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        return request(api, user("Look."), call, user([{"type": "tool_result", "tool_use_id": "1", "content": parts}]))
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
    return request(api, user("Look."), call, {"role": "tool", "tool_call_id": "1", "content": parts})


def tokens_read(api, reply):
    """All of the prompt's, and those from the prefix cache."""
    usage = reply["usage"]
    if api == MESSAGES:
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
    name = "prompt_tokens" if api == CHAT else "input_tokens"
    return usage[name], usage[f"{name}_details"]["cached_tokens"]


class Naming:
    """What every device must do."""

    def test_the_command_line(self):
        plan = self.output("plan", *self.devices, "--max-context", 512)
        self.assertRegex(plan, f"Images .*mmproj-pico.*, on the {self.encoder}")
        for case in CASES:
            answer = self.output("run", *self.devices, *PLAIN, "--image", GOLDEN / case["image"], "-p", QUESTION)
            self.assertEqual(answer, reply_of(case) + "\n")

    def test_each_api(self):
        with unittest.mock.patch.dict(os.environ, MORAINE=self.program):
            server = Server(*self.devices, *PLAIN)
        self.addCleanup(server.close)
        server.wait_until_ready()
        for case in CASES:
            for api in APIS:
                reply = server.ok(api, question(api, bytes_of(case)))
                self.assertEqual(text_of(api, reply), reply_of(case))
                count, cached = tokens_read(api, reply)
                self.assertEqual(count, len(case["prompt_tokens"]))
                self.assertEqual(cached > case["rows"] * case["columns"], api != APIS[0])


class Cpu(Naming, ProgramTest):
    devices, encoder = CPU, "CPU"


class SimulatedGpu(Naming, ProgramTest):
    devices, encoder = ("--devices", 0, "--threads", 1, "--mtp", "off", "--spec", 1), "GPU"

    def setUp(self):
        super().setUp()
        self.program = str(Path(self.program).parent / "tests" / "picture" / "moraine_simulated")

    def test_split_layers_with_drafts(self):
        split = ("--devices", "0,0", "--threads", 1, "--prefill", 32)
        answer = self.output("run", *split, *PLAIN, "--image", GOLDEN / TRIANGLE["image"], "-p", QUESTION)
        self.assertEqual(answer, reply_of(TRIANGLE) + "\n")

    def test_a_qwen35_model_sees_what_the_reference_does(self):
        """The random qwen35moe is as wide as pico, so it takes pico's encoder."""
        variant, model = random_model.VARIANTS["d"], self.folder / "qwen35moe.gguf"
        added = [*random_model.ADDED_TOKENS, "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
        keys = random_model.model_keys(variant) | vocabulary_keys(random_model.WORDS, added, variant.vocabulary)
        random_model.write_file(model, keys, random_model.Builder(variant).model())

        def log_chances(devices, *cases):
            options = ("--mmproj", MMPROJ, "--image-max-tokens", 6, "--max-context", 256, "--threads", 1)
            with unittest.mock.patch.dict(os.environ, MORAINE=self.program):
                server = Server(model, "--devices", devices, *options)
            self.addCleanup(server.close)
            server.wait_until_ready()
            for case in cases:
                body = request(CHAT, user([picture(CHAT, bytes_of(case))]))
                reply = server.ok(CHAT, body | {"max_tokens": 1, "logprobs": True, "top_logprobs": 5})
                yield [top["logprob"] for top in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]

        expected, other = log_chances("reference", CIRCLE, TRIANGLE)
        for devices in ("cpu", 0):
            (got,) = log_chances(devices, CIRCLE)
            self.assertLess(math.dist(got, expected), math.dist(other, expected) / 5)


class RealGpu(Naming, ProgramTest):
    devices, encoder = (), "GPU"

    def setUp(self):
        super().setUp()
        if not self.report("plan")["device"] and "RealGpu" not in sys.argv:
            self.skipTest("there is no GPU")


class CommandLine(ProgramTest):
    def copy_model(self, folder):
        (self.folder / folder).mkdir(parents=True)
        return [shutil.copy(shard, self.folder / folder) for shard in SHARDS][0]

    def encoder_of(self, *arguments):
        return self.report("plan", *CPU, *arguments)["model"]["vision_path"]

    def test_a_chat(self):
        spaced = self.write("a triangle, blue.png", bytes_of(TRIANGLE))
        lines = [QUESTION, "/clear", f"/image '{spaced}'", QUESTION, "/clear", "What is 17 + 25?"]
        out = self.output("run", *CPU, *PLAIN, "--image", GOLDEN / CIRCLE["image"], feed="\n".join(lines).encode())
        self.assertEqual(out.splitlines(), [reply_of(CIRCLE), reply_of(TRIANGLE), "17 + 25 = 42"])

    def test_several_pictures_and_their_sizes(self):
        def tokens(*arguments):
            return self.report("run", *CPU, *PLAIN, "-p", QUESTION, *arguments)["timings"]["prompt_n"]

        circle, triangle, bare = GOLDEN / CIRCLE["image"], GOLDEN / TRIANGLE["image"], len(CIRCLE["prompt_tokens"]) - 82
        self.assertEqual(tokens("--image", circle, "--image", f"{triangle},{circle}"), bare + 82 + 72 + 82)
        self.assertEqual(tokens("--image", circle, "--image-max-tokens", 20), bare + 22)
        self.assertEqual(tokens("--image", circle, "--image-min-tokens", 320), bare + 322)

    def test_refusals(self):
        def refused(complaint, path, *arguments):
            self.refused(1, complaint, "run", *CPU, "-p", "Hello!", "--image", path, *arguments)

        refused(r"cut\.png: the PNG image is damaged \(it is cut short", self.write("cut.png", bytes_of(CIRCLE)[:-20]))
        refused("cannot open .*absent", self.folder / "absent")
        for off in [("--vision", "off"), ("--vision", "no"), ("--mmproj", "off"), ("--no-mmproj",)]:
            refused("has no vision encoder", GOLDEN / CIRCLE["image"], *off)
        refused("is not a vision encoder", GOLDEN / CIRCLE["image"], "--mmproj", SHARDS[0])
        refused("cannot have 9 to 8 tokens", GOLDEN / CIRCLE["image"], "--image-min-tokens", 9, "--image-max-tokens", 8)
        self.refused(2, "--vision takes auto, gpu, cpu or off", "run", "--vision=maybe")

    def test_an_encoder_is_taken_as_its_file_says(self):
        def asking(encoder):
            options = ("--mmproj", self.write("mmproj.gguf", encoder), "--cache-dir", self.folder / "cache")
            return ("run", *CPU, *PLAIN, "--image", GOLDEN / CIRCLE["image"], "-p", QUESTION, *options)

        sound = MMPROJ.read_bytes()
        for key in ("image_mean", "image_std"):
            start = key.encode() + struct.pack("<IIQ2f", 9, 6, 3, 0.5, 0.5)
            other = sound.replace(start + struct.pack("<f", 0.5), start + struct.pack("<f", 0.25))
            self.refused(1, f"{key} has 0.25", *asking(other))
        renamed = sound.replace(b"mm.2.weight", b"mm.1.weight").replace(b"mm.2.bias", b"mm.1.bias")
        command = asking(renamed)
        self.assertEqual(self.output(*command), reply_of(CIRCLE) + "\n")
        self.assertGreater(self.report(*command)["timings"]["cache_n"], 80)
        edited = renamed[:-64] + bytes([renamed[-64] ^ 1]) + renamed[-63:]
        self.assertLess(self.report(*asking(edited))["timings"]["cache_n"], 5)

    def test_a_model_with_another_mrope_takes_none(self):
        usual = struct.pack("<4i", 11, 11, 10, 0)
        first, _ = (
            self.write(shard.name, shard.read_bytes().replace(usual, struct.pack("<4i", 16, 8, 8, 0)))
            for shard in SHARDS
        )
        seeing = ("--mmproj", MMPROJ, "--image", GOLDEN / CIRCLE["image"])
        self.refused(1, "rope.dimension_sections has 16", "run", first, *CPU, *seeing, "-p", QUESTION)
        self.assertIn("42", self.output("run", first, *CPU, *PLAIN, "-p", "What is 17 + 25?"))

    def test_the_encoder_is_found_beside_the_model(self):
        model = self.copy_model("release/IQ3_S")
        self.assertIsNone(self.encoder_of(model))
        self.assertIn("going on without images", self.expect(0, "plan", *CPU, "--vision", model)[1])
        self.assertEqual(self.encoder_of(model, "-mm", MMPROJ), str(MMPROJ))
        sound = MMPROJ.read_bytes()
        width = b"projection_dim" + struct.pack("<II", 4, 256)
        self.write("release/IQ3_S/mmproj-pico-other.gguf", sound.replace(width, width[:-4] + struct.pack("<I", 512)))
        self.write("release/mmproj-F16.gguf", sound)
        self.assertRegex(self.encoder_of(model), r"\.\./mmproj-F16\.gguf$")
        self.write("release/IQ3_S/mmproj-pico-cut.gguf", sound[:-64])
        self.assertRegex(self.expect(0, "plan", *CPU, model)[1], "going on without images: .*mmproj-pico-cut")
        for name in ("mmproj-A.gguf", "mmproj-pico-F16.gguf", "mmproj-pico-Q8_0.gguf"):
            self.write(f"release/IQ3_S/{name}", sound)
        self.assertRegex(self.encoder_of(model), r"mmproj-pico-F16\.gguf$")
        self.assertIsNone(self.encoder_of(model, "--vision", "off"))


class Requests(ServerTest):
    arguments = ("--max-context", 1024)

    def test_a_picture_stands_where_it_was_sent(self):
        for api in APIS:
            parts = [text(api, " a "), picture(api, bytes_of(CIRCLE)), text(api, f" {MARK} ")]
            if api != MESSAGES:
                self.assertIn(f"user\na {MARK} {MARK}<|im_end|>", self.prompt(**request(api, user(parts))))
            counted = self.server.ok(api, request(api, user(parts)) | {"max_tokens": 1, "max_output_tokens": 1})
            self.assertLess(tokens_read(api, counted)[0], 2 * 80)  # the spelt one is only text

    def test_tool_results_and_counts(self):
        for api, route in [(CHAT, None), (RESPONSES, "/input_tokens"), (MESSAGES, "/count_tokens")]:
            counts = []
            for parts in ([], [picture(api, bytes_of(CIRCLE))]):
                body = with_result(api, [text(api, "Here"), *parts]) | {"max_tokens": 1, "max_output_tokens": 1}
                counts.append(tokens_read(api, self.server.ok(api, body))[0])
                if route:
                    self.assertEqual(self.server.ok(api + route, body)["input_tokens"], counts[-1])
            self.assertEqual(counts[1] - counts[0], 82)
        shown = self.prompt(**with_result(CHAT, [picture(CHAT, bytes_of(CIRCLE)), picture(CHAT, b"<svg/>")]))
        self.assertIn(f"<tool_response>\n{MARK}[An image was left out here: the image is not JPEG", shown)

    def test_a_stream(self):
        events = self.server.ok(CHAT, question(CHAT, bytes_of(TRIANGLE)) | {"stream": True, "return_progress": True})
        self.assertEqual("".join(text_of(CHAT, event) for event in events), reply_of(TRIANGLE))

    def test_refusals(self):
        sound = bytes_of(CIRCLE)
        huge = sound[:16] + struct.pack(">II", 9000, 8000) + sound[24:]
        for api in APIS:
            for pattern, part in [
                ("cut short", picture(api, sound[:-1])),
                ("PNG image is damaged", picture(api, sound[:-40] + bytes(4) + sound[-36:])),
                ("over 67 megapixels", picture(api, huge)),
                ("not JPEG, PNG, WebP or GIF", picture(api, b"%PDF-1.7")),
                ("fetches nothing", picture(api, url=f"{self.server.url}/icon.svg")),
                ("not base64", picture(api, url="data:image/png;base64,%%")),
                ("no data", {"type": picture(api)["type"], "file_id": "1"}),
            ]:
                self.refused(400, rf"\[0\]\.content\[0\]` .*{pattern}", api, request(api, user([part])))
            system = {"role": "system", "content": [picture(api, sound)]}
            self.refused(400, "only a user's message", api, request(api, system, user("Hello!")))
        many = request(RESPONSES, user([picture(RESPONSES, sound)] * 256))
        self.assertGreater(self.server.ok(RESPONSES + "/input_tokens", many)["input_tokens"], 256 * 82)
        self.refused(400, "prompt is too long", RESPONSES, many)
        self.refused(400, r"\[256\]` is one image too many", CHAT, request(CHAT, user([picture(CHAT, sound)] * 257)))
        large = picture(CHAT, blank_png(4000, 2000))
        self.refused(400, "over 2000 megapixels", CHAT, request(CHAT, user([large] * 251)))

    def test_the_server_says_whether_it_sees(self):
        blind = self.start("--vision", "off").wait_until_ready()
        for server, sees in [(self.server, True), (blind, False)]:
            modalities = server.ok("/v1/models")["data"][0]["architecture"]["input_modalities"]
            self.assertEqual(modalities, ["text", "image"][: 1 + sees])
            self.assertEqual([server.ok("/health")["images"], server.ok("/props")["modalities"]["vision"]], [sees] * 2)
        for api in APIS:
            self.refused(400, "reads only text.*--vision off", api, question(api, bytes_of(CIRCLE)), server=blind)
        shown = blind.ok("/apply-template", with_result(CHAT, [picture(CHAT, bytes_of(CIRCLE))]))["prompt"]
        self.assertIn("<tool_response>\n[An image was left out here: this server reads only text", shown)


if __name__ == "__main__":
    unittest.main()
