"""An OpenAI-compatible server with known timings, which solves the benchmark's tasks by reading them."""

import json
import re
import sys
import threading
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "web"))
from servers import TIMEOUT, Mock

TEMPLATE_TOKENS = 40
PIECES = 4  # deltas of an answer: one of thinking, then the answer in thirds
INSTRUCTIONS = {
    "granite": "granite and ice",
    "largest": "9, 7, 3, 1",
    '"sum"': '{"even":true,"sum":42}',
    "lengths": "[3,5,6]",
}
CALLS = {
    "Oslo": ("get_weather", {"city": "Oslo"}),
    "add 19": ("add", {"b": 23, "a": 19}),
    "attic": ("set_lamp", {"room": "attic", "on": False}),
    "parcel": ("find_parcel", {"code": "40417"}),
}


def prompt_of(body):
    return body["messages"][0]["content"]


def count_tokens(body):
    """Every digit is a token, and so are every four letters of a word."""
    return TEMPLATE_TOKENS + len(re.findall(r"[a-zA-Z]{1,4}|\S", prompt_of(body)))


def thirds(text):
    return [text[len(text) * i // 3 : len(text) * (i + 1) // 3] for i in range(3)]


class MockOpenAI(Mock):
    def __init__(self, **options):
        self.routes = {"/v1/models": {"data": [{"id": "mock"}]}}  # for GET
        self.key = None
        self.usage = self.timings = True
        self.cached, self.pause = 0, 0
        self.garble = lambda text: text  # applied to answers and arguments
        self.extra_call = False
        self.intercept = lambda request: False  # true if it has answered
        self.bodies, self.lock = [], threading.Lock()
        vars(self).update(options)
        super().__init__()

    def streams(self):
        return [body for body in self.bodies if body.get("stream")]

    def answer(self, request):
        if self.key and request.headers["Authorization"] != f"Bearer {self.key}":
            return request.refuse(401, "wrong key")
        if request.json:
            self.bodies.append(request.json)
        if self.intercept(request):
            return None
        if request.path in self.routes:
            return request.reply(self.routes[request.path])
        if request.path != "/v1/chat/completions":
            return request.refuse(404, "no such route")
        usage = {"prompt_tokens": count_tokens(request.json), "completion_tokens": 101}
        usage["prompt_tokens_details"] = {"cached_tokens": self.cached}
        counts = {"usage": usage} if self.usage else {}
        if not request.json.get("stream"):
            return request.reply({"choices": []} | counts)
        return self.stream(request, counts)

    def deltas(self, body):
        prompt = prompt_of(body)
        if "tools" in body:
            name, arguments = next(call for word, call in CALLS.items() if word in prompt)
            parts = [{"arguments": part} for part in thirds(self.garble(json.dumps(arguments)))]
            parts[0]["name"] = name
            calls = [{"index": 0, "function": part} for part in parts]
            calls += [{"index": 1, "function": {"name": name, "arguments": "{}"}}] * self.extra_call
            return [{"tool_calls": [call]} for call in calls]
        known = [answer for word, answer in INSTRUCTIONS.items() if word in prompt]
        text = " ".join(re.findall(r"vault is (\d+)", prompt) or known or ["Some prose."])
        return [{"content": part} for part in thirds(f"\n{self.garble(text)}\n")]

    def stream(self, request, counts):
        request.begin(200, "text/event-stream")
        request.wfile.write(b": keep-alive\r\n\r\n")
        request.delta(role="assistant", content="")
        for delta in [{"reasoning_content": "Hm."}, *self.deltas(request.json)]:
            time.sleep(self.pause)
            line = f"data:{json.dumps({'choices': [{'delta': delta}]})}\r\n\r\n".encode()
            request.wfile.write(line[:20])
            request.wfile.write(line[20:])
        request.delta("stop")
        rate = {1: 10, 2: 90, 3: 20}[request.json["seed"]]
        timings = {"prompt_per_second": 100 * rate, "predicted_per_second": rate, "draft_n": 8, "draft_n_accepted": 6}
        request.event({"choices": []} | counts | ({"timings": timings} if self.timings else {}))
        request.event("[DONE]")

    def gather(self, sizes):
        """From now on, requests wait for one another in groups of these sizes, in turn."""
        barriers = iter([barrier for size in sizes for barrier in [threading.Barrier(size)] * size])

        def wait(request):
            if request.json and request.json.get("stream"):
                with self.lock:
                    barrier = next(barriers)
                barrier.wait(TIMEOUT)

        self.intercept = wait
