"""Stands between the plugin and podman, to give an answer that podman gives only in a rare race."""

import contextlib
import re
import select
import socket
import socketserver
import threading

_START = re.compile(rb"POST \S+/containers/\w+/start")
_INSPECT = re.compile(rb"GET \S+/containers/\w+/json")
_FAILURE = b"HTTP/1.1 500 Internal Server Error\r\nContent-Length: 0\r\n\r\n"


@contextlib.contextmanager
def failing_the_first_inspection(podman):
    """Give a socket on which the first look at a container that was started gets a 500."""
    has_started, has_failed = threading.Event(), threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as engine, contextlib.suppress(OSError):
                engine.connect(str(podman.socket))
                other = {engine: self.request, self.request: engine}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                    if _START.match(data):
                        has_started.set()
                    if _INSPECT.match(data) and has_started.is_set() and not has_failed.is_set():
                        has_failed.set()
                        source.sendall(_FAILURE)
                    else:
                        other[source].sendall(data)

    path = podman.socket.with_name("proxy.sock")
    with socketserver.ThreadingUnixStreamServer(str(path), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever).start()
        try:
            yield path
        finally:
            server.shutdown()
