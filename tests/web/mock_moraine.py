"""Serves web/ as the program does, with answers that a test dictates and the status of a full-size model."""

import mimetypes
import random
import time

from servers import ROOT, Mock

POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'"
GIB = 1 << 30
TIMINGS = {
    "cache_n": 3900,
    "prompt_n": 100,
    "prompt_per_second": 476.2,
    "predicted_n": 80,
    "predicted_per_second": 61.5,
    "draft_n": 70,
    "draft_n_accepted": 49,
}


def full_map():
    dice = random.Random(1)
    weights = [(6 + abs(layer - 30) // 5, 70, 22) for layer in range(48)]
    return ["".join(dice.choices("VRD", shares, k=512)) for shares in weights]


class MockMoraine(Mock):
    """By default, it answers with the user's own text."""

    def __init__(self):
        self.started = time.monotonic()
        self.loading, self.key, self.down = None, None, False
        self.state = "ready"
        self.model, self.context = "Qwen3.8-Flash-Next", 131072
        self.layers = full_map()
        self.bodies = []
        self.script = self.echo
        super().__init__()

    def echo(self, request):
        request.begin(200, "text/event-stream")
        request.wfile.write(b": keep-alive\n\n")
        request.delta(reasoning_content="Let me <b>think</b>.")
        text = request.json["messages"][-1]["content"]
        for start in range(0, len(text), 7):
            request.delta(content=text[start : start + 7])
        request.delta("stop")
        request.event({"choices": [], "timings": TIMINGS})
        request.event("[DONE]")

    def status(self):
        done = {"id": 12, "api": "messages", "finish": "stop", "hit_rate": 0.93} | TIMINGS
        active = {"api": "chat", "prompt_tokens": 4000, "predicted_n": 0}
        loaded = {
            "plan": {"max_context": self.context},
            "memory": {
                "vram": {"limit": 11 * GIB, "peak": 10 * GIB, "driver": GIB // 2, "dense": 4 * GIB, "work": GIB // 4}
                | {"experts": 5 * GIB, "sequences": GIB // 4},
                "ram": {"limit": 56 * GIB, "dense": 0, "experts": 40 * GIB, "work": GIB}
                | {"sequences": 0, "conversations": 3 * GIB},
                "disk": {"experts": 12 * GIB, "table": 27 * GIB, "conversations": 0},
            },
            "experts": {"swaps": 1204, "file_reads": 310},
        }
        return (dict.fromkeys(loaded) if self.loading else loaded) | {
            "state": "loading" if self.loading else self.state,
            "version": "0.1.0",
            "uptime_s": time.monotonic() - self.started,
            "loading": self.loading,
            "model": {"name": self.model, "file_bytes": 84 * GIB},
            "device": {"gpu": "Mock GPU", "driver": "1.2", "cpu_kernels": "AVX2", "threads": 8},
            "rates": {"prompt_per_second": 0, "predicted_per_second": 58.5, "hit_rate": 0.91},
            "totals": {"requests": 12} | TIMINGS,
            "running": 1,
            "waiting": 0,
            "active": [active | {"id": 13, "phase": "reading", "prompt_done": 1000}],
            "recent": [done, done | {"id": 11, "api": "responses", "finish": "error", "hit_rate": None}],
        }

    def answer(self, request):
        file = ROOT / "web" / (request.path[1:] or "index.html")
        if file.is_file():
            request.begin(200, mimetypes.guess_type(file)[0], [("Content-Security-Policy", POLICY)])
            request.wfile.write(file.read_bytes())
        elif self.down:
            request.close_connection = True
        elif request.path == "/health" and self.loading:
            request.reply({"status": "loading", "loading": self.loading, "api_key": bool(self.key)}, 503)
        elif request.path == "/health":
            request.reply({"model": self.model, "max_context": self.context, "api_key": bool(self.key)})
        elif self.key and request.headers["Authorization"] != f"Bearer {self.key}":
            request.refuse(401, "wrong key")
        elif request.path == "/status":
            request.reply(self.status())
        elif request.path == "/status/experts":
            request.reply({"layers": self.layers})
        elif request.path in ("/load", "/unload") and request.command == "POST":
            self.state = "ready" if request.path == "/load" else "unloaded"
            request.reply({"state": self.state})
        elif request.path == "/v1/chat/completions":
            self.bodies.append(request.json)
            self.script(request)
        else:
            request.refuse(404, "no such route")
