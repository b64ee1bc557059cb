"""A loopback relay in front of a server's RPC port, which can cut one process off."""

import contextlib
import functools
import select
import socket
import socketserver
import threading

from corelet.api._callers import UnknownCallerError, held_sockets, tcp_owner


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
            contextlib.suppress(OSError, UnknownCallerError),
            socket.create_connection(("127.0.0.1", self._target_port)) as far,
        ):
            for end in near, far:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _, inode = tcp_owner(near)
            # The servers' own traffic passes here too, and a slow look each time costs a leader.
            is_from = functools.cache(lambda pid: held_sockets(pid, {inode}))
            while True:
                source = select.select([near, far], [], [])[0][0]
                if (pid := self._cut_pid) and is_from(pid):
                    self._mended.wait()
                    return
                if not (data := source.recv(1 << 16)):
                    return
                (far if source is near else near).sendall(data)
