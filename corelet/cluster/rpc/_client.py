"""Calls Nomad's servers over one connection at a time, and moves to another server if need be."""

import contextlib
import functools
import random
import ssl
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import attrs
import structlog
import trio

from corelet.cluster.rpc._dial import DialError, dial, resolve
from corelet.cluster.rpc._errors import (
    CertificateError,
    JoinError,
    RpcError,
    RpcErrorKind,
    TransportError,
)
from corelet.cluster.rpc._messages import CALL, MessageStream
from corelet.cluster.rpc._session import YamuxSession, YamuxStream
from corelet.cluster.rpc._settings import Address, RpcSettings, parse_address
from corelet.cluster.rpc._tls import load_certificates
from corelet.concurrency import Backoff, Changes

if TYPE_CHECKING:  # A node that has no Consul never imports it.
    from corelet.consul import ConsulSettings

Handler = Callable[[MessageStream], Awaitable[None]]

MAX_REQUEST_BYTES = 4 * 1024 * 1024  # In one message of a call from a server.
MAX_LEARNED_SERVERS = 64
LONG_POLL_NS = 300 * 10**9
LONG_POLL_TIMEOUT_S = 340.0  # A server adds up to a sixteenth.
LONGEST_PAUSE_ONCE_JOINED_S = 5.0  # A node that stays away for longer misses a heartbeat.
STEADY_AFTER_S = 10.0  # A connection that ends sooner counts as a failure to connect.
_JITTER = 0.5  # Nodes that lose a server together must not all come back together.
_NO_LEADER_BACKOFF = Backoff(first_s=1.0, most_s=1.0, jitter=_JITTER)

log = structlog.get_logger()


@attrs.frozen
class RpcStatistics:
    """A snapshot of which servers the client knows, and how connecting to them has gone."""

    server: str | None  # The one that we are connected to.
    known_servers: tuple[str, ...]
    connections: int  # How many have been made in all.
    last_error: str | None


@attrs.define(eq=False)
class _Connection:
    address: Address  # As configured or learned.
    peer: Address  # What that resolved to.
    session: YamuxSession
    since: float
    needs_replacing: trio.Event = attrs.Factory(trio.Event)


class RpcClient:
    """The node's connection to its servers, which carries calls in both directions."""

    def __init__(self, settings: RpcSettings) -> None:
        self._settings = settings
        self._configured = [parse_address(text) for text in settings.servers]
        self._learned: list[Address] = []
        self._discovered: list[Address] = []
        self._last_failure: dict[Address, float] = {}
        self._tls: ssl.SSLContext | None = None
        self._current: _Connection | None = None
        self._connections = 0
        self._connected = Changes()
        # By subject, the kinds of error that have been logged since it last went well.
        self._logged: dict[Address | str, set[str]] = {}
        self._last_error: str | None = None

    def statistics(self) -> RpcStatistics:
        current = self._usable()
        return RpcStatistics(
            server=str(current.address) if current else None,
            known_servers=tuple(map(str, self._known())),
            connections=self._connections,
            last_error=self._last_error,
        )

    def learn_servers(self, addresses: Iterable[str]) -> None:
        """Replace the learned servers, unless none is given. The configured ones stay."""
        self._learned = _parsed(addresses) or self._learned
        self._forget_unknown()

    def _forget_unknown(self) -> None:
        for gone in self._last_failure.keys() - self._known():
            del self._last_failure[gone]
            self._logged.pop(gone, None)

    async def reload_certificates(self) -> None:
        """Load the files for new connections. After a `CertificateError` the old ones stay."""
        if tls := self._settings.tls:
            self._tls = await trio.to_thread.run_sync(
                load_certificates, tls, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
            )

    async def wait_connection(self, *, after: int = 0) -> int:
        """Wait for a connection whose number is above `after`, and give its number."""
        await self._connected.wait_until(lambda: self._connections > after and self._usable())
        return self._connections

    async def call(
        self, method: str, arguments: Mapping[str, Any], *, token: str = "", timeout_s: float = 30
    ) -> dict[str, Any]:
        """Make one call. For a blocking query, `timeout_s` must be well above `MaxQueryTime`."""
        request = {"Region": self._settings.region, "AuthToken": token, **arguments}
        asked, why = None, None
        with trio.move_on_after(timeout_s):
            async for _ in _NO_LEADER_BACKOFF.tries():
                while (asked := self._usable()) is None:
                    await self._connected.wait()
                asked_at = trio.current_time()
                try:
                    return await self._ask(asked, method, request)
                except TransportError as error:
                    raise TransportError(f"cannot call {method}: {error}") from None
                except RpcError as error:
                    if error.kind not in (RpcErrorKind.NO_LEADER, RpcErrorKind.LEADER_LOST):
                        raise
                    why = f"the server answered: {error.text}"
                    asked.needs_replacing.set()
                    if error.kind is RpcErrorKind.LEADER_LOST:
                        raise TransportError(f"cannot call {method}: {why}") from None
                asked = None
        if asked and trio.current_time() - asked_at >= timeout_s / 2:
            asked.needs_replacing.set()  # It answers pings, but may be cut off from the leader.
        if why is None:
            why = f"{asked.address} did not answer" if asked else "no server is in reach"
        raise TransportError(f"cannot call {method} within {timeout_s:g} seconds: {why}")

    async def serve(self, handler: Handler) -> NoReturn:
        """Keep a connection, and give `handler` the servers' calls. It may raise `JoinError`."""
        async with trio.open_nursery() as nursery:
            if connection := await self._join():
                await self._stay_connected(connection, nursery, handler)
        raise JoinError(
            f"cannot join the cluster, and server_join's retry_max of {self._settings.retry_max} "
            f"is used up: {self._last_error}"
        )

    def _usable(self) -> _Connection | None:
        return self._current if self._current and self._current.session.is_usable else None

    def _known(self) -> list[Address]:
        return list(dict.fromkeys(self._learned + self._configured + self._discovered))

    async def _ask(
        self, connection: _Connection, method: str, request: Mapping[str, Any]
    ) -> dict[str, Any]:
        with contextlib.closing(await connection.session.open(CALL)) as stream:
            messages = MessageStream(stream)
            await messages.send({"ServiceMethod": method, "Seq": 1}, request)
            text = str((await messages.receive()).get("Error") or "")
            if not text:
                reply = await messages.receive()
                self._logged.pop("region", None)
                return reply
        error = RpcError(method, text)
        if error.kind is RpcErrorKind.UNKNOWN_REGION and request["Region"] == self._settings.region:
            self._warn(
                "region",
                "unknown",
                f"cannot join the region {self._settings.region!r}: the server at "
                f"{connection.address} does not know it. Set region to the servers' region, "
                "which `nomad server members` shows.",
            )
        raise error

    async def _join(self) -> _Connection | None:
        settings = self._settings
        give_up_at = trio.current_time() + settings.retry_max * settings.retry_interval_s
        backoff = Backoff(first_s=0.5, most_s=settings.retry_interval_s, jitter=_JITTER)
        async for _ in backoff.tries():
            if connection := await self._dial_any():
                return connection
            if settings.retry_max and trio.current_time() >= give_up_at:
                break
        return None

    async def _stay_connected(
        self, current: _Connection, nursery: trio.Nursery, handler: Handler
    ) -> NoReturn:
        longest_s = min(LONGEST_PAUSE_ONCE_JOINED_S, self._settings.retry_interval_s)
        backoff, failures = Backoff(first_s=0.25, most_s=longest_s, jitter=_JITTER), 0
        self._switch_to(current, nursery, handler)
        while True:
            if current.session.is_usable:
                await current.needs_replacing.wait()
                self._last_failure[current.address] = trio.current_time()
                if trio.current_time() - current.since >= STEADY_AFTER_S:
                    failures = 0
            await backoff.sleep(failures := failures + 1)
            # The old connection is kept until there is a new one: it may be the only server.
            found = await self._dial_any(but=current.peer if current.session.is_usable else None)
            current.needs_replacing = trio.Event()
            if found:
                current.session.retire()
                self._switch_to(current := found, nursery, handler)

    def _switch_to(self, connection: _Connection, nursery: trio.Nursery, handler: Handler) -> None:
        self._current = connection
        self._connections += 1
        self._connected.announce()
        log.info("connected to a server", server=str(connection.address))
        # Two tasks, so that a handler which is slow to clean up does not delay the next dial.
        nursery.start_soon(connection.session.run, functools.partial(_handle, handler))
        nursery.start_soon(self._watch_for_loss, connection)

    async def _dial_any(self, *, but: Address | None = None) -> _Connection | None:
        """Try each known server, and then those that Consul knows."""
        if self._settings.tls and not await self._has_fresh_certificates():
            return None
        tried = self._known()
        connection = await self._dial_first(tried, but)
        if connection is None and self._settings.consul:
            await self._ask_consul(self._settings.consul)
            fresh = [address for address in self._discovered if address not in tried]
            connection = await self._dial_first(fresh, but)
        return connection

    async def _ask_consul(self, settings: "ConsulSettings") -> None:
        from corelet.consul import ConsulClient, ConsulError, find_servers

        try:
            async with contextlib.aclosing(ConsulClient(settings)) as client:
                found = _parsed(await find_servers(client))
        except ConsulError as error:
            self._warn("consul", "error", f"cannot ask Consul for servers: {error}")
            return
        if not found:
            self._warn(
                "consul",
                "none",
                f"cannot find servers yet: Consul shows the agent's token no service "
                f'{settings.server_service_name!r} with the tag "rpc". If this host is to run jobs '
                "alone, write server { enabled = true }.",
            )
            return
        self._logged.pop("consul", None)
        self._discovered = found
        self._forget_unknown()

    async def _dial_first(self, known: list[Address], but: Address | None) -> _Connection | None:
        """Try first the servers that never failed, then those that failed longest ago."""
        order = list(known)
        random.shuffle(order)
        order.sort(key=lambda peer: (self._last_failure.get(peer, -1), peer not in self._learned))
        for address in order:
            try:
                if connection := await self._dial(address, but):
                    return connection
            except DialError as error:
                self._last_failure[address] = trio.current_time()
                self._warn(address, error.kind, f"cannot join the server at {address}: {error}")
            except Exception:
                self._last_failure[address] = trio.current_time()
                log.exception("a fault in dialling a server", server=str(address))
        return None

    async def _dial(self, address: Address, but: Address | None) -> _Connection | None:
        failures = []
        for peer in await resolve(address):
            if peer != but:
                try:
                    session = await dial(peer, self._tls, self._settings.region)
                    return _Connection(address, peer, session, trio.current_time())
                except DialError as error:
                    failures.append(error)
        if failures:  # One that got past connecting says the most.
            raise min(failures, key=lambda error: error.kind == "connect")
        return None

    async def _has_fresh_certificates(self) -> bool:
        """Read the files anew for each round, so that to correct them is all that it takes."""
        try:
            await self.reload_certificates()
            self._logged.pop("certificates", None)
        except CertificateError as error:
            self._warn("certificates", str(error), str(error))
        return self._tls is not None

    async def _watch_for_loss(self, connection: _Connection) -> None:
        address, why = connection.address, await connection.session.wait_ended()
        if trio.current_time() - connection.since >= STEADY_AFTER_S:
            self._logged.pop(address, None)
        if connection is self._current:
            connection.needs_replacing.set()
            self._warn(address, "lost", f"lost the server at {address}: {why}. Dialling again.")

    def _warn(self, subject: Address | str, kind: str, message: str) -> None:
        """Log a message, unless one of this kind has been logged about this subject."""
        self._last_error = message
        logged = self._logged.setdefault(subject, set())
        if kind not in logged:
            logged.add(kind)
            log.warning(message)


def _parsed(addresses: Iterable[str]) -> list[Address]:
    parsed = []
    for text in addresses:
        with contextlib.suppress(ValueError):
            parsed.append(parse_address(text))
    return parsed[:MAX_LEARNED_SERVERS]


async def _handle(handler: Handler, stream: YamuxStream) -> None:
    with contextlib.closing(stream):
        try:
            await handler(MessageStream(stream, max_message_bytes=MAX_REQUEST_BYTES))
        except* TransportError as errors:
            log.debug("a call from a server ended early", why=str(errors.exceptions[0]))
        except* Exception:
            log.exception("a fault in a call from a server")
