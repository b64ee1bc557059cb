"""The listeners, and the limits on how many callers they take."""

import contextlib
import errno
import functools
import itertools
import os
import socket
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import structlog
import trio
from starlette.routing import BaseRoute

from corelet.addresses import host_and_port
from corelet.api._access import Access
from corelet.api._connection import Connection, linger
from corelet.api._gate import Gate
from corelet.api._http_server import serve_http
from corelet.api._settings import (
    ApiLimits,
    ApiSettings,
    ApiStartError,
    find_group,
    load_certificates,
)
from corelet.concurrency import Backoff
from corelet.descriptors import ADVICE, descriptors_above, why_out_of_descriptors

if TYPE_CHECKING:
    import ssl

_BACKLOG = 1024
_ACCEPTS_AT_ONCE = 64
# What accept(2) says of one connection, and not of the listener.
_LOST_CALLER = frozenset(
    getattr(errno, name)
    for name in (
        *("ECONNABORTED", "EPERM", "EPROTO", "ENETDOWN", "ENOPROTOOPT", "EHOSTDOWN", "ENONET"),
        *("EHOSTUNREACH", "EOPNOTSUPP", "ENETUNREACH", "ETIMEDOUT"),
    )
)
# Callers leave this many descriptors for the agent. Those on TCP also leave some for the socket.
_RESERVED_FROM_UNIX, _RESERVED_FROM_TCP = 32, 64
_ACCEPT_BACKOFF = Backoff(first_s=0.1, most_s=0.1)

log = structlog.get_logger()


@attrs.define(eq=False)
class ApiHandle:
    """Says where a running API listens, and reloads its certificates."""

    host: str
    port: int
    _settings: ApiSettings
    gate: Gate
    tls_context: "ssl.SSLContext | None" = None

    @property
    def address(self) -> str:
        """The host and port, as in a node's `HTTPAddr`."""
        return host_and_port(self.host, self.port)

    @property
    def url(self) -> str:
        return f"{'https' if self.tls_context else 'http'}://{self.address}"

    async def reload_certificates(self) -> None:
        """Load the files for new connections. After an `ApiStartError` the old ones stay."""
        if tls := self._settings.tls:
            self.tls_context = await trio.to_thread.run_sync(load_certificates, tls)

    async def serve_task_api(self, listening: socket.socket) -> None:
        """Take over one task's socket, and serve it until cancelled."""
        limits = self._settings.limits
        limits = attrs.evolve(limits, connections=limits.task_connections)
        with socket.socket(fileno=listening.detach()) as own:
            await _Listener(self, limits, is_task_api=True).serve(own)


async def serve_api(
    routes: Sequence[BaseRoute],
    settings: ApiSettings,
    *,
    task_status: trio.TaskStatus[ApiHandle] = trio.TASK_STATUS_IGNORED,
) -> None:
    settings.check()
    gid = await trio.to_thread.run_sync(find_group, settings.group)
    gate = Gate(routes, Access(settings, gid))
    handle = ApiHandle(settings.address, settings.port, settings, gate)
    await handle.reload_certificates()
    with contextlib.ExitStack() as stack:
        sockets = []
        for address in settings.addresses:
            sockets.append(stack.enter_context(_listen_on_tcp(address, handle.port)))
            handle.port = sockets[0].getsockname()[1]
        if settings.socket_path is not None:
            sockets.append(stack.enter_context(_listen_on_unix(settings.socket_path, gid)))
        async with trio.open_nursery() as nursery:
            for listening in sockets:
                nursery.start_soon(_Listener(handle, settings.limits).serve, listening)
            task_status.started(handle)


@attrs.define(eq=False)
class _Listener:
    """Serves the callers of one socket, and turns away those that are too many."""

    _handle: ApiHandle
    _limits: ApiLimits
    _is_task_api: bool = False
    # By the caller's address. A Unix socket's callers have none.
    _open: dict[str, set[Connection]] = attrs.Factory(dict)
    _count: int = 0

    async def serve(self, listening: socket.socket) -> None:
        listening.setblocking(False)
        async with trio.open_nursery() as nursery:
            try:
                while True:
                    await trio.lowlevel.wait_readable(listening)
                    async for tries in _ACCEPT_BACKOFF.tries():
                        if not (why := self._accept(listening, nursery)):
                            break
                        if tries == 1:
                            log.error(f"cannot take a connection yet: {why}")
            finally:
                for connection in itertools.chain.from_iterable(self._open.values()):
                    connection.end()

    def _accept(self, listening: socket.socket, nursery: trio.Nursery) -> str:
        """Take some of the callers that wait, or say why they must stay in the backlog."""
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                accepted, peer = listening.accept()
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno in _LOST_CALLER:
                    continue
                if why := why_out_of_descriptors(error):
                    return why
                if error.errno in (errno.ENOMEM, errno.ENOBUFS):
                    return "the host is out of memory"
                raise
            stream = trio.SocketStream(trio.socket.from_stdlib_socket(accepted))
            if not self._take(stream, peer[0] if isinstance(peer, tuple) else "", nursery):
                break  # Those that are turned away hold descriptors too.
        return ""

    def _take(self, stream: trio.SocketStream, address: str, nursery: trio.Nursery) -> bool:
        """Serve a caller if there is room. The last places go to those who came first."""
        tls = self._handle.tls_context if address else None
        status, why = HTTPStatus.TOO_MANY_REQUESTS, self._why_full(address)
        reserved = _RESERVED_FROM_TCP if address or self._is_task_api else _RESERVED_FROM_UNIX
        if descriptors_above(stream.socket.fileno()) < reserved:
            status = HTTPStatus.SERVICE_UNAVAILABLE
            why = f"the agent is near its limit on open files. {ADVICE}"
        if not why:
            connection = Connection(stream, self._limits, tls, is_task_api=self._is_task_api)
            self._open.setdefault(address, set()).add(connection)
            self._count += 1
            nursery.start_soon(self._serve_caller, connection, address)
        elif tls is None:
            nursery.start_soon(_reject, stream, status, f"cannot take another connection: {why}")
        else:
            stream.socket.close()
        return not why

    async def _serve_caller(self, connection: Connection, address: str) -> None:
        try:
            await connection.run(functools.partial(serve_http, self._handle.gate))
        except Exception:
            log.exception("a fault in a connection to the API")
        finally:
            connection.socket.close()
            self._count -= 1
            self._open[address].remove(connection)
            if not self._open[address]:
                del self._open[address]

    def _why_full(self, address: str) -> str | None:
        if self._count >= self._limits.connections:
            return f"{self._limits.connections} are open. Close some."
        most = self._limits.connections_per_address
        if address and 0 < most <= len(self._open.get(address, ())):
            return f"{address} has {most} open. Close some, or raise http_max_conns_per_client."
        return None


async def _reject(stream: trio.SocketStream, status: HTTPStatus, why: str) -> None:
    reply = f"HTTP/1.1 {status.value} {status.phrase}\r\nConnection: close\r\n"
    reply += f"Content-Type: text/plain\r\nContent-Length: {len(why)}\r\n\r\n{why}"
    # Only for a moment: these connections are not counted.
    with stream.socket, trio.move_on_after(0.05), contextlib.suppress(trio.BrokenResourceError):
        await stream.send_all(reply.encode())
        await linger(stream)


def _listen_on_tcp(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        fix = "Choose another address or port."
        if error.errno == errno.EADDRINUSE:
            fix = "Stop the agent or program that has it, or set ports { http = ... }."
        raise ApiStartError(
            f"cannot listen on {address} port {port}: "
            f"{os.strerror(error.errno or errno.EINVAL)}. {fix}"
        ) from None


@contextlib.contextmanager
def _listen_on_unix(path: Path, gid: int | None) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            _remove_stale_socket(path)
            listener.bind(os.fspath(path))
            if gid is not None:
                os.chown(path, -1, gid)
            path.chmod(0o600 if gid is None else 0o660)
            listener.listen(_BACKLOG)  # Nobody can connect before this.
        except OSError as error:
            raise ApiStartError(
                f"cannot listen on the socket {path}: {error.strerror or error}. Choose a free "
                "path of under 108 bytes, and a group that the agent's user belongs to."
            ) from None
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _remove_stale_socket(path: Path) -> None:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(os.fspath(path)) == errno.ECONNREFUSED:
                path.unlink()
