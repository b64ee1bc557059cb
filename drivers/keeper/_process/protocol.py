"""What the agent and the keeper say to each other.

A message is one JSON object in one SOCK_SEQPACKET packet, with descriptors beside it. A program
to run may be larger than any packet, so it travels in a memfd.

- A *request* has `id`, `op` and the fields in `REQUESTS`. Each is safe to repeat.
- A *reply* has the same `id`, and either the results or `error` and `recoverable`.
- A *backup* has the field `BACKUP`: a request for the agent to keep with its descriptors, and to
  send to the next keeper. Its `key` tells it from the run's other backups.
- A *report* has `report`: how much of a run's output has been lost, and any fault in serving it.

`hello` comes first and never changes, so that any two versions can tell that they differ. An agent
replaces an older keeper, so backups and the journal must stay readable by every later version.
"""

import array
import json
import os
import re
import socket
from collections.abc import Iterable, Sequence
from typing import Any

VERSION = 4
SOCKET_NAME = "socket"
BACKUP = "spare"  # The name that every version has used.
MAX_MESSAGE_BYTES = 32 * 1024
MAX_FDS = 4

Message = dict[str, Any]

# For each op: its fields, and how many descriptors come with it.
REQUESTS: dict[str, tuple[dict[str, type], int]] = {
    "hello": ({"version": int, "outlive": bool}, 0),
    "launch": ({"run": str, "logs": dict}, 1),  # The program.
    "exec": ({"run": str, "parent": str}, 1),  # Likewise.
    # The socket, and a memfd for its checkpoint. With `only`, 0 for stdout or 1 for stderr, the
    # socket is not framed. A FIFO may take the socket's place: see `FifoStream`.
    "capture": ({"run": str, "logs": dict}, 2),
    "adopt": ({"run": str}, 3),  # The pidfd and both FIFOs.
    # The next runs' ids in order, and whether there are `more`.
    "list": ({"after": str, "only_running": bool}, 0),
    "find": ({"run": str}, 0),
    "wait": ({"run": str}, 0),
    "wait_logged": ({"run": str}, 0),
    "signal": ({"run": str, "signal": int}, 0),
    "forget": ({"run": str}, 0),
}
_LOG_FIELDS = {
    "directory": str,
    "prefix": str,
    "max_files": int,
    "max_file_bytes": int,
    "disabled": bool,
}
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_RUN_ID = re.compile(r"[A-Za-z0-9_.]{1,250}")


class KeeperError(Exception):
    """A request that cannot be carried out, in words for the user."""


def encode(message: Message) -> bytes:
    return _ENCODER.encode(message).encode()


def decode(packet: bytes) -> Message:
    try:
        message = json.loads(packet)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise KeeperError("cannot read a message: it is not a JSON object")
    return message


def check_fields(message: Message, fields: dict[str, type]) -> None:
    for name, kind in fields.items():
        if type(message.get(name)) is not kind:
            raise KeeperError(f"cannot read a message: {name!r} must be of type {kind.__name__}")


def check_logs(logs: Message) -> None:
    check_fields(logs, _LOG_FIELDS)
    if "/" in logs["prefix"] or not logs["prefix"].isprintable():
        raise KeeperError(f"cannot name log files after {logs['prefix']!r}: it is no file name")
    if min(logs["max_files"], logs["max_file_bytes"]) < 1 and not logs["disabled"]:
        raise KeeperError("cannot keep logs: their number and size must be at least 1")


def check_request(request: Message, fd_count: int) -> None:
    check_fields(request, {"id": int, "op": str})
    if request["op"] not in REQUESTS:
        raise KeeperError(f"cannot do {request['op'][:40]!r}: the keeper has no such request")
    fields, wanted = REQUESTS[request["op"]]
    check_fields(request, fields)
    if fd_count != wanted:
        raise KeeperError(f"cannot do {request['op']}: got {fd_count} of {wanted} descriptors")
    if "run" in fields and not _RUN_ID.fullmatch(request["run"]):
        raise KeeperError("cannot use the run's id: it must be letters, digits, `_` and `.`")
    if "logs" in fields:
        check_logs(request["logs"])


def send(sock: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    sock.sendmsg([encode(message)], rights, socket.MSG_NOSIGNAL)


def receive(sock: socket.socket) -> tuple[bytes, list[int]]:
    """One packet, empty at the end, and descriptors that the caller must close."""
    fds = array.array("i")
    sizes = MAX_MESSAGE_BYTES, socket.CMSG_SPACE(MAX_FDS * fds.itemsize)
    try:
        packet, ancillary, _, _ = sock.recvmsg(*sizes, socket.MSG_CMSG_CLOEXEC)
    except ConnectionResetError:  # Reported once, ahead of what the peer sent before it died.
        packet, ancillary, _, _ = sock.recvmsg(*sizes, socket.MSG_CMSG_CLOEXEC)
    for _, _, data in ancillary:
        fds.frombytes(data)
    return packet, list(fds)


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)
