"""Who is at the other end of a local socket, by the kernel's record. Reading /proc blocks."""

import array
import contextlib
import errno
import os
import re
import select
import socket
import struct
from collections import deque
from collections.abc import Collection, Iterator, Mapping

import attrs
import trio

from corelet.api._processes import is_contained, is_task, read_proc
from corelet.concurrency import Changes

_SO_PEERGROUPS, _SO_PEERPIDFD = 59, 77
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_TCP_ESTABLISHED = 1
_MANY_DESCRIPTORS = 1000
_SOCKET_LINK = re.compile(r"socket:\[([0-9]+)\]")
_NETLINK_HEADER = struct.Struct("=IHHII")
_DIAG_REPLY = struct.Struct("=BB2x4s32s12x12xII")  # Family, state, ports, addresses, uid, inode.

_recent_holders = deque[int](maxlen=16)  # Where to look first. Each is checked afresh.


class UnknownCallerError(Exception):
    """The kernel cannot say who is calling."""


@attrs.frozen(kw_only=True)
class Caller:
    """The user and the process behind a connection."""

    uid: int
    gids: frozenset[int]
    is_task: bool = False
    is_contained: bool = False  # In a pid or mount namespace that is not the host's or the agent's.


@attrs.define(eq=False)
class _Search:
    uids: dict[int, int] = attrs.Factory(dict)  # By inode.
    callers: Mapping[int, Caller] | None = None


@attrs.define(eq=False)
class TcpCallers:
    """Finds the processes behind sockets. Those that come during one search share the next."""

    _next: _Search = attrs.Factory(_Search)
    _is_searching: bool = False
    _searched: Changes = attrs.Factory(Changes)
    _thread: trio.CapacityLimiter = attrs.Factory(lambda: trio.CapacityLimiter(1))  # Not a task's.

    async def find(self, uid: int, inode: int) -> Caller:
        search = self._next  # It has not begun, so all that it reads is newer than the request.
        search.uids[inode] = uid
        while search.callers is None:
            if self._is_searching:
                await self._searched.wait()
                continue
            self._is_searching = True
            if search is self._next:  # Or whoever began it was cancelled.
                self._next = _Search()
            try:
                search.callers = await trio.to_thread.run_sync(
                    tcp_callers, search.uids, limiter=self._thread
                )
            finally:
                self._is_searching = False
                self._searched.announce()
        if inode not in search.callers:
            # An agent that is not root cannot look into other users' processes.
            raise UnknownCallerError("no process in sight holds its socket")
        return search.callers[inode]


def unix_caller(connection: socket.socket) -> Caller:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, gid = struct.unpack("=iII", credentials)
    gids = array.array("I", [gid])
    with contextlib.suppress(OSError):  # Over 256 groups do not fit, and then only one counts.
        gids.frombytes(connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024))
    try:
        caller = _caller(pid, uid, frozenset(gids))
        if _has_peer_ended(connection):  # Then the pid may have been another process's.
            raise ProcessLookupError
    except OSError:
        raise UnknownCallerError("the process that connected is gone, or out of sight") from None
    return caller


def tcp_owner(connection: socket.socket | trio.socket.SocketType) -> tuple[int, int]:
    """Give the uid and the inode of the socket at the other end. This does not block."""
    family = connection.family
    try:
        ends = (connection.getpeername(), connection.getsockname())
        ports = struct.pack("!HH", *(end[1] for end in ends))
        addresses = b"".join(socket.inet_pton(family, end[0]).ljust(16, b"\0") for end in ends)
        query = struct.pack("=BB2xI", family, socket.IPPROTO_TCP, 1 << _TCP_ESTABLISHED)
        query += ports + addresses + bytes(4) + b"\xff" * 8  # Any interface, any cookie.
        size = _NETLINK_HEADER.size + len(query)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            header = _NETLINK_HEADER.pack(size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
            kernel.send(header + query)
            reply, (sender, _) = kernel.recvfrom(8192, socket.MSG_DONTWAIT)
    except OSError as error:
        raise UnknownCallerError(f"cannot look up its socket ({error.strerror})") from None
    if sender != 0 or _NETLINK_HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        raise UnknownCallerError("the kernel has no record of its socket")
    _, state, found_ports, _, uid, inode = _DIAG_REPLY.unpack_from(reply, _NETLINK_HEADER.size)
    # A closed socket reads as root's, and with no match the kernel may offer a listener.
    if state != _TCP_ESTABLISHED or not inode or found_ports != ports:
        raise UnknownCallerError("its socket is closed")
    return uid, inode


def tcp_callers(uids: Mapping[int, int]) -> dict[int, Caller]:
    """Find a process that holds each socket, since a TCP socket records none.

    Both mappings are by the socket's inode. One that no process in sight holds is left out.
    """
    callers: dict[int, Caller] = {}
    wanted = set(uids)
    for pid in _likeliest_first(set(uids.values())):
        with contextlib.suppress(OSError):
            if held := held_sockets(pid, wanted):
                process = _caller(pid, -1, _gids_of_process(pid))
                for inode, link in held.items():
                    if _socket_at(link) == inode:  # So the pid was not reused meanwhile.
                        callers[inode] = attrs.evolve(process, uid=uids[inode])
                        wanted.remove(inode)
                with contextlib.suppress(ValueError):
                    _recent_holders.remove(pid)
                _recent_holders.appendleft(pid)
        if not wanted:
            break
    return callers


def held_sockets(pid: int, inodes: Collection[int]) -> dict[int, str]:
    """Give the link in /proc to each of these sockets that the process holds."""
    held = {}
    with contextlib.suppress(OSError):
        for name in reversed(os.listdir(f"/proc/{pid}/fd")):  # A new one tends to be high.
            if (inode := _socket_at(link := f"/proc/{pid}/fd/{name}")) in inodes:
                held[inode] = link
                if len(held) == len(inodes):
                    break
    return held


def _socket_at(link: str) -> int:
    """Give the inode of the socket that a descriptor is, or 0."""
    try:
        match = _SOCKET_LINK.fullmatch(os.readlink(link))
    except FileNotFoundError:
        return 0
    return int(match[1]) if match else 0


def _caller(pid: int, uid: int, gids: frozenset[int]) -> Caller:
    return Caller(uid=uid, gids=gids, is_contained=is_contained(pid), is_task=is_task(pid))


def _has_peer_ended(connection: socket.socket) -> bool:
    try:
        pidfd = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
    except OSError as error:
        return error.errno != errno.ENOPROTOOPT  # Before Linux 6.5 there is no telling.
    try:
        poller = select.poll()
        poller.register(pidfd, select.POLLIN)
        return bool(poller.poll(0))
    finally:
        os.close(pidfd)


def _likeliest_first(uids: Collection[int]) -> Iterator[int]:
    """Yield recent callers, then every pid, newest first.

    Other users' processes, and those with many descriptors, are last.
    """
    yield from _recent_holders.copy()
    pids = sorted((int(name) for name in os.listdir("/proc") if name.isdecimal()), reverse=True)
    later = []
    for pid in pids:
        with contextlib.suppress(OSError):
            stat = os.stat(f"/proc/{pid}/fd")  # Since Linux 6.2 its size is their number.
            if stat.st_uid in uids and stat.st_size < _MANY_DESCRIPTORS:
                yield pid
            else:
                later.append(pid)
    yield from later


def _gids_of_process(pid: int) -> frozenset[int]:
    lines = read_proc(pid, "status").split(b"\n")
    fields = {name: value.split() for name, _, value in (line.partition(b":") for line in lines)}
    # The real group: anyone can hand a socket to a setgid program.
    return frozenset(map(int, [fields[b"Gid"][0], *fields[b"Groups"]]))
