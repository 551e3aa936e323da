"""Servers on loopback for the tests of the page and of `bench --url`: mocks, and the real one."""

import contextlib
import json
import sys
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

sys.path.extend(str(Path(__file__).resolve().parents[1] / folder) for folder in ("cli", "server"))
from harness import CPU, ROOT, TIMEOUT, ProgramTest, golden
from running import Server, eventually

__all__ = ["ROOT", "TIMEOUT", "ProgramTest", "eventually", "golden"]


class Request(BaseHTTPRequestHandler):
    def do_GET(self):
        self.json = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        with contextlib.suppress(ConnectionError):
            self.server.answer(self)

    do_POST = do_GET

    def log_message(self, *_):
        pass

    def begin(self, status, content_type, headers=()):
        self.send_response(status)
        for name, value in [("Content-Type", content_type), *headers]:
            self.send_header(name, value)
        self.end_headers()

    def reply(self, value, status=200):
        self.begin(status, "application/json")
        self.wfile.write(json.dumps(value).encode())

    def refuse(self, status, message):
        self.reply({"error": {"message": message}}, status)

    def event(self, value):
        self.wfile.write(f"data: {value if isinstance(value, str) else json.dumps(value)}\n\n".encode())

    def delta(self, finish_reason=None, **delta):
        self.event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


class Mock(ThreadingHTTPServer):
    """Subclasses define answer(request)."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


def fetch(url, key=None):
    """The status, headers and body of a GET."""
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"} if key else {})
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=TIMEOUT)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.headers, response.read()


def serve_pico(test, *arguments):
    """Starts `moraine serve` until the test ends, and returns its address once it is ready."""
    server = Server(*CPU, *arguments)
    test.addCleanup(server.close)
    return server.wait_until_ready().url
