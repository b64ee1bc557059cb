import contextlib
import json
import os
import socketserver
import tempfile
import threading
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.cli.running import run_main


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        method, target, _ = self.rfile.readline().decode().split()
        lines = iter(lambda: self.rfile.readline().decode().strip(), "")
        headers = dict(line.split(": ", 1) for line in lines)
        body = self.rfile.read(int(headers.get("Content-Length", 0)))
        url = urlsplit(target)
        self.server.requests.append(
            Request(method, url.path, dict(parse_qsl(url.query)), headers, body)
        )
        reply = self.server.routes.get(url.path, b"HTTP/1.1 404 Not Found\r\n\r\nnot found")
        if not isinstance(reply, bytes):
            reply = b"HTTP/1.1 200 OK\r\nX-Nomad-Index: 7\r\n\r\n" + json.dumps(reply).encode()
        with contextlib.suppress(OSError):
            self.wfile.write(reply)


@pytest.fixture
def canned():
    """A server whose `routes` map a path to a JSON value, or to the bytes of a whole reply."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,  # A socket's path must be short.
        socketserver.UnixStreamServer(f"{folder}/sock", _Handler) as server,
    ):
        server.routes, server.requests, server.address = {}, [], f"unix://{folder}/sock"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def cli(canned, monkeypatch):
    """Runs a command in this process, against `canned`."""
    for name in [name for name in os.environ if name.startswith("NOMAD_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NOMAD_ADDR", canned.address)
    return run_main
