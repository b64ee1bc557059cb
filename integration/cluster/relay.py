"""A loopback relay in front of a server's RPC port, which can cut one process off."""

import contextlib
import os
import select
import socket
import socketserver
import threading
from pathlib import Path


def _is_held_by(pid, port):
    """Whether the process has a TCP socket with that local port."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    sockets = {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{port:04X}")}
    for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor) in sockets:
                return True
    return False


class Relay(socketserver.ThreadingTCPServer):
    """What a process that is cut off sends or is sent vanishes, as when a cable is pulled."""

    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self._target_port, self._cut_pid, self._mended = target_port, None, threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def cut(self, pid):
        self._mended = threading.Event()
        self._cut_pid = pid

    def mend(self):
        self._cut_pid = None
        self._mended.set()

    def close(self):
        self.mend()
        self.shutdown()
        self.server_close()

    def finish_request(self, near, address):
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self._target_port)) as far,
        ):
            while True:
                source = select.select([near, far], [], [])[0][0]
                if (pid := self._cut_pid) and _is_held_by(pid, address[1]):
                    self._mended.wait()
                    return
                if not (data := source.recv(1 << 16)):
                    return
                (far if source is near else near).sendall(data)
