"""The listeners. We accept, so that each request is tied to its socket; hypercorn speaks HTTP."""

import contextlib
import errno
import functools
import os
import socket
import ssl
from collections import Counter
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

import attrs
import hypercorn
import structlog
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from starlette.routing import BaseRoute

from corelet.addresses import host_and_port
from corelet.api._access import Access
from corelet.api._connection import Connection, linger
from corelet.api._gate import Gate
from corelet.api._settings import (
    ApiLimits,
    ApiSettings,
    ApiStartError,
    find_group,
    load_certificates,
)
from corelet.concurrency import Backoff
from corelet.descriptors import ADVICE, descriptors_above, why_out_of_descriptors

_BACKLOG = 1024
_PING_EVERY_S = 10  # Finds a caller that left while its input was waiting to be read.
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
    tls_context: ssl.SSLContext | None
    _server: "_Server" = attrs.field(init=False)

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
        connections = _OpenConnections(attrs.evolve(limits, connections=limits.task_connections))
        handler = functools.partial(self._server.handle, connections, is_task_api=True)
        own = trio.socket.socket(fileno=listening.detach())
        await trio.serve_listeners(handler, [_Listener(own)])


async def serve_api(
    routes: Sequence[BaseRoute],
    settings: ApiSettings,
    *,
    task_status: trio.TaskStatus[ApiHandle] = trio.TASK_STATUS_IGNORED,
) -> None:
    settings.check()
    gid = await trio.to_thread.run_sync(find_group, settings.group)
    handle = ApiHandle(settings.address, settings.port, settings, None)
    await handle.reload_certificates()
    server = handle._server = _Server(Gate(routes, Access(settings, gid)), settings, handle)
    with contextlib.ExitStack() as stack:
        sockets = []
        for address in settings.addresses:
            sockets.append(stack.enter_context(_listen_on_tcp(address, handle.port)))
            handle.port = sockets[0].getsockname()[1]
        if settings.socket_path is not None:
            sockets.append(stack.enter_context(_listen_on_unix(settings.socket_path, gid)))
        listeners = [_Listener(trio.socket.from_stdlib_socket(sock)) for sock in sockets]
        async with trio.open_nursery() as nursery:
            for listener in listeners:
                handler = functools.partial(server.handle, _OpenConnections(settings.limits))
                nursery.start_soon(trio.serve_listeners, handler, [listener])
            task_status.started(handle)


class _Listener(trio.abc.Listener[trio.SocketStream]):
    """Leaves callers in the backlog while descriptors are out, where trio would log each try."""

    def __init__(self, listening: trio.socket.SocketType) -> None:
        self._listener = trio.SocketListener(listening)

    async def accept(self) -> trio.SocketStream:
        async for tries in _ACCEPT_BACKOFF.tries():
            try:
                stream = await self._listener.accept()
                break
            except OSError as error:
                if not (why := why_out_of_descriptors(error)):
                    raise
            if tries == 1:
                log.error(f"cannot take a connection yet: {why}")
        return stream

    async def aclose(self) -> None:
        await self._listener.aclose()


class _Http(TCPServer):
    async def _read_data(self) -> None:
        await super()._read_data()
        # Or a caller that left between requests would stay counted until the idle timeout.
        await self.context.terminated.set()


@attrs.define(eq=False)
class _OpenConnections:
    """The open connections of one listener, by the caller's address. A Unix socket's has none."""

    _limits: ApiLimits
    _counts: Counter[str] = attrs.Factory(Counter)

    def why_full(self, address: str) -> str | None:
        if self._counts.total() >= self._limits.connections:
            return f"{self._limits.connections} are open. Close some."
        if address and 0 < (most := self._limits.connections_per_address) <= self._counts[address]:
            return f"{address} has {most} open. Close some, or raise http_max_conns_per_client."
        return None

    @contextlib.contextmanager
    def counting(self, address: str) -> Iterator[None]:
        self._counts[address] += 1
        try:
            yield
        finally:
            self._counts[address] -= 1
            if not self._counts[address]:
                del self._counts[address]


class _Server:
    def __init__(self, gate: Gate, settings: ApiSettings, handle: ApiHandle) -> None:
        app: Any = gate  # starlette and hypercorn each have their own types for ASGI.
        self._app = ASGIWrapper(app)
        self._limits, self._handle = settings.limits, handle
        self._config = hypercorn.Config.from_mapping(
            include_server_header=False,
            keep_alive_timeout=settings.limits.idle_s,
            keep_alive_max_requests=1 << 62,
            h11_max_incomplete_size=settings.limits.header_bytes,
            websocket_max_message_size=settings.limits.message_bytes,
            websocket_ping_interval=_PING_EVERY_S,
        )

    async def handle(
        self, connections: _OpenConnections, stream: trio.SocketStream, *, is_task_api: bool = False
    ) -> None:
        is_unix = stream.socket.family == socket.AF_UNIX
        tls = None if is_unix else self._handle.tls_context
        try:
            address = "" if is_unix else stream.socket.getpeername()[0]
        except OSError:  # The caller has left already.
            return
        status, why = HTTPStatus.TOO_MANY_REQUESTS, connections.why_full(address)
        reserved = _RESERVED_FROM_UNIX if is_unix and not is_task_api else _RESERVED_FROM_TCP
        if descriptors_above(stream.socket.fileno()) < reserved:
            status = HTTPStatus.SERVICE_UNAVAILABLE
            why = f"the agent is near its limit on open files. {ADVICE}"
        if why:
            if tls is None:
                await _reject(stream, status, f"cannot take another connection: {why}")
            return
        with connections.counting(address):
            connection = Connection(
                stream, self._limits, has_tls=tls is not None, is_task_api=is_task_api
            )
            await self._serve_http(connection, tls)

    async def _serve_http(self, connection: Connection, tls: ssl.SSLContext | None) -> None:
        transport: Any = connection
        if tls is not None:
            transport = trio.SSLStream(connection, tls, server_side=True, https_compatible=True)
        state: Any = {"connection": connection}
        try:
            await connection.run(
                _Http(self._app, self._config, WorkerContext(None), state, transport).run
            )
        except Exception:
            log.exception("a fault in a connection to the API")


async def _reject(stream: trio.SocketStream, status: HTTPStatus, why: str) -> None:
    reply = f"HTTP/1.1 {status.value} {status.phrase}\r\nConnection: close\r\n"
    reply += f"Content-Type: text/plain\r\nContent-Length: {len(why)}\r\n\r\n{why}"
    # Only for a moment: these connections are not counted.
    with trio.move_on_after(0.05), contextlib.suppress(trio.BrokenResourceError):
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
