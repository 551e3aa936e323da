"""A model hub on the loopback interface, which misbehaves on request."""

from __future__ import annotations

import contextlib
import re
import socket
import ssl
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: MockHub

    def log_message(self, *_: object) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # clients hang up
            super().handle()

    def do_GET(self) -> None:
        with self.server.lock:
            self.number = len(self.server.requests)
            self.server.requests.append((self.path, self.headers))
        self.server.behave(self)

    def answer(self, status: int, body: bytes = b"", headers: dict[str, str] | None = None, cut: int | None = None):
        """With `cut`, sends only that many bytes of the body and then hangs up."""
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(body))} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = cut is not None
        with self.server.lock:
            self.server.sent += len(body[:cut])
        self.wfile.write(body[:cut])

    def serve(self, ranges: bool = True, cut: int | None = None) -> None:
        data = self.server.files.get(unquote(urlsplit(self.path).path))
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if data is None:
            self.answer(404, b"Entry not found")
        elif not (wanted and ranges):
            self.answer(200, data, cut=cut)
        elif int(wanted[1]) >= len(data):
            self.answer(416)
        else:
            first, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
            self.answer(206, data[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, cut)


class MockHub(ThreadingHTTPServer):
    addresses: set[str] = set()  # of those that listen now
    request_queue_size = 64

    def __init__(self, host: str = "127.0.0.1", tls: ssl.SSLContext | None = None) -> None:
        super().__init__((host, 0), Request)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.address = f"{host}:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.files: dict[str, bytes] = {}
        self.behave: Callable[[Request], None] = Request.serve
        self.lock = threading.Lock()
        self.requests: list = []  # paths and headers
        self.sent = 0  # bytes of bodies
        self.closing = threading.Event()
        self.thread = threading.Thread(target=self.listen, daemon=True)
        self.thread.start()
        self.addresses.add(self.address)

    def server_bind(self) -> None:
        """Without the base class's look-up of its own name."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def listen(self) -> None:
        while not self.closing.is_set():
            self.handle_request()

    def close(self) -> None:
        self.addresses.remove(self.address)
        self.closing.set()
        self.socket.shutdown(socket.SHUT_RDWR)
        self.thread.join()
        self.server_close()
