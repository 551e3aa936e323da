"""Ten times the job may take about ten times the processor time and RAM. A square would take a hundred times."""

import base64
import contextlib
import struct
import time
import unittest
import zlib

from running import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PICO,
    RESPONSES,
    Server,
    ServerTest,
    ask,
    endless,
    ram_bytes,
    sanitizer,
    user,
)

MIB = 1 << 20
MOST_GROWTH = 30
NOISE_SECONDS, NOISE_BYTES = 0.02, 4 * MIB
COUNT, TEMPLATE = f"{MESSAGES}/count_tokens", "/apply-template"
SANITIZED = sanitizer()
SENTENCE = "The quick brown fox, número 17, jumps over the 犬. "


def processor_seconds(server):
    return time.clock_gettime(~server.process.pid << 3 | 2)  # Linux's id of that process's clock


def tools(count, **fields):
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    return [{"name": f"tool_{i}", "description": SENTENCE, "parameters": parameters, **fields} for i in range(count)]


def call(number):
    return {"id": f"call_{number}", "function": {"name": f"gone_{number}", "arguments": '{"path": "a"}'}}


def result(number):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": "Done."}


def picture(number, side):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header, rows = struct.pack(">IIB4x", side, side, 8), zlib.compress((b"\0" + bytes([number]) * side) * side)
    data = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + rows) + chunk(b"IEND")
    return {"type": "image", "source": {"type": "base64", "data": base64.b64encode(data).decode()}}


def formatted(schema):
    return ask(CHAT, max_tokens=4, response_format={"type": "json_schema", "json_schema": {"schema": schema}})


@unittest.skipIf(SANITIZED, "it would measure the sanitizer")
class Growth(unittest.TestCase):
    def cost(self, path, body, status=200):
        """Seconds and bytes, on a server of its own."""
        with contextlib.closing(Server(*PICO, "--max-context", 2048)) as server:
            server.wait_until_ready()
            if path == CHAT and status == 200:  # the model's first answer costs more than what is measured
                server.ok(CHAT, ask(CHAT, max_tokens=1))
            seconds, peak = processor_seconds(server), ram_bytes(server)
            reply, data = server.call(path, body)
            self.assertEqual(reply.status, status, str(data)[:500])
            return processor_seconds(server) - seconds, ram_bytes(server) - peak

    def check(self, path, usual, make, status=200):
        (seconds, ram), (more_seconds, more_ram) = (self.cost(path, make(n), status) for n in (usual, 10 * usual))
        figures = f"{seconds * 1e3:.0f} to {more_seconds * 1e3:.0f} ms, {ram / MIB:.1f} to {more_ram / MIB:.1f} MiB"
        print(figures, end=" ", flush=True)
        self.assertLess(more_seconds, MOST_GROWTH * seconds + NOISE_SECONDS, figures)
        self.assertLess(more_ram, MOST_GROWTH * ram + NOISE_BYTES, figures)
        return more_ram

    def test_messages(self):
        turn = [user(SENTENCE), {"role": "assistant", "content": SENTENCE, "reasoning_content": SENTENCE}]
        self.check(TEMPLATE, 500, lambda n: {"messages": turn * n})

    def test_parts_of_one_message(self):
        self.check(COUNT, 1000, lambda n: {"messages": [user([{"type": "text", "text": SENTENCE}] * n)]})

    def test_tools(self):
        self.check(f"{RESPONSES}/input_tokens", 400, lambda n: {"input": "Hi", "tools": tools(n)})

    def test_tools_and_their_calls_together(self):
        def session(n):
            answer = {"role": "assistant", "tool_calls": list(map(call, range(n)))}
            return {"messages": [user("Go."), answer, *map(result, reversed(range(n)))], "tools": tools(n)}

        self.check(TEMPLATE, 400, session)

    def test_one_long_line_or_word(self):
        for unit in (SENTENCE, "the", " ", "犬"):
            with self.subTest(unit):
                copies = 100_000 // len(unit.encode())
                ram = self.check(CHAT, copies, lambda n, unit=unit: {"messages": [user(f"a{unit * n}a")]}, 400)
                self.assertLess(ram, 18 * 1_000_000)

    def test_a_schema(self):
        self.check(CHAT, 100, lambda n: formatted({"properties": {f"p{i}": {"maxLength": i} for i in range(n)}}))
        self.check(CHAT, 1000, lambda n: formatted({"enum": [f"choice {i}" for i in range(n)]}))

        def references(n):
            names = [f"d{i}" for i in range(n)]
            properties = {name: {"$ref": f"#/$defs/{name}"} for name in names}
            return formatted({"properties": properties, "$defs": dict.fromkeys(names, {"type": "string"})})

        self.check(CHAT, 100, references)

    def test_stop_strings(self):
        self.check(CHAT, 6, lambda n: ask(CHAT, stop=[f"Hello{'!' * 16 * n}{i}" for i in range(n)]))

    def test_pictures(self):
        self.check(COUNT, 20, lambda n: {"messages": [user([picture(i, 64) for i in range(n)])]})
        self.check(COUNT, 500_000, lambda n: {"messages": [user([picture(0, int(n**0.5))])]})

    def test_a_long_stream(self):
        self.check(RESPONSES, 50, lambda n: endless(RESPONSES, stream=True, max_output_tokens=n, top_logprobs=5))


class LargeRequests(ServerTest):
    def test_a_text_that_can_never_fit_is_not_read_to_its_end(self):
        text = "q" * (3 * MIB)
        for path, body in ((CHAT, {"messages": [user(text)]}), (COMPLETIONS, {"prompt": text})):
            _, error = self.refused(400, r"^prompt is too long: over 2097152 tokens > \d+ maximum", path, body)
            self.assertEqual(error["code"], "context_length_exceeded")
        self.refused(400, "over 2097152 tokens", COUNT, {"messages": [user(text)]})
        self.refused(400, "over 2097152 tokens", "/tokenize", {"content": text})

    @unittest.skipIf(SANITIZED, "a sanitizer keeps what is freed")
    def test_their_ram_goes_back_to_the_system(self):
        before = ram_bytes(self.server, "VmRSS")
        self.server.ok("/tokenize", {"content": "a", "ignored": [{}] * 100_000})
        self.assertLess(ram_bytes(self.server, "VmRSS"), before + 16 * MIB)


if __name__ == "__main__":
    unittest.main(verbosity=2)
