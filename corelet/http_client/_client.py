"""One request and its whole reply. No redirect is followed, and no proxy is used."""

import importlib
import json
import logging
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

import attrs
import trio

from corelet.addresses import host_and_port
from corelet.errors import why_connection_failed
from corelet.http_client._address import Address
from corelet.http_client._errors import BadReplyError, HttpError, UnreachableError
from corelet.http_client._tls import TlsError, TlsSettings, load_tls

if TYPE_CHECKING:
    from httpcore import AsyncHTTPConnection

MAX_REPLY_BYTES = 32 << 20

_MAX_IDLE_CONNECTIONS = 4
_IDLE_S = 60
_CONNECT_TIMEOUT_S = 10
# A blocking read is silent for minutes, so a dead server is found by TCP's own probes.
_PROBES = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
]

logging.getLogger("httpcore").setLevel(logging.WARNING)  # Below that it logs headers.


@attrs.frozen
class Reply:
    status: int
    headers: Mapping[str, str] = attrs.field(repr=False)  # By name in lower case.
    body: bytes = attrs.field(repr=False)

    def json(self) -> Any:
        """Give the body's value, which is None for an empty body."""
        try:
            return json.loads(self.body or b"null")
        except (ValueError, RecursionError):
            raise BadReplyError(f"cannot read a reply (HTTP {self.status}) as JSON") from None


class HttpClient:
    """Calls one server, which errors call `name`. Any number of tasks may use it at once."""

    def __init__(self, address: Address, tls: TlsSettings, *, name: str) -> None:
        self._address, self._tls = address, tls
        self._server = f"{name} at {address}"
        # Not the library's pool, whose work for each request grows with the open requests.
        self._idle: list[AsyncHTTPConnection] = []
        self._is_loaded = False

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, str] | Sequence[tuple[str, str]] = (),
        headers: Mapping[str, str] | None = None,
        body: object = None,
        timeout_s: float,
        max_bytes: int = MAX_REPLY_BYTES,
    ) -> Reply:
        """Give the reply, whatever its status, or raise an `HttpError`.

        `path` is plain text, which is escaped here. `body` is sent as JSON, unless it is None.
        """
        if not self._is_loaded:  # It takes a tenth of a second that the event loop cannot spare.
            await trio.to_thread.run_sync(importlib.import_module, "httpcore")
            self._is_loaded = True
        httpcore, address = sys.modules["httpcore"], self._address
        query = f"?{urlencode(params, errors='replace')}" if params else ""
        target = address.prefix + quote(path, safe="/:@,=", errors="replace") + query
        content = b"" if body is None else json.dumps(body).encode()
        sent = {"Host": host_and_port(address.host, address.port), "User-Agent": "corelet"}
        sent |= {"Content-Type": "application/json"} if content else {}
        sent |= headers or {}
        if not all(text.isascii() and text.isprintable() for text in sent.values()):
            raise HttpError(f"cannot call {self._server}: a header, such as a token, is not ASCII")
        url = httpcore.URL(
            scheme=address.scheme, host=address.host, port=address.port, target=target
        )
        cause = f"no answer within {timeout_s:g}s"
        try:
            with trio.move_on_after(timeout_s):
                return await self._exchange(method, url, sent, content, max_bytes)
        except TlsError as error:
            cause = str(error)
        except httpcore.TimeoutException:
            cause = f"no connection within {_CONNECT_TIMEOUT_S}s"
        except httpcore.LocalProtocolError:
            raise HttpError(f"cannot call {self._server}: a header cannot be sent") from None
        except httpcore.RemoteProtocolError:
            cause = "it hung up, or its answer is not HTTP"
        except (httpcore.NetworkError, OSError, UnicodeError) as error:
            cause = why_connection_failed(error)
        raise UnreachableError(f"cannot reach {self._server}: {cause}")

    async def aclose(self) -> None:
        """Close the connections that are not in use. The client can still be used."""
        while self._idle:
            await _close(self._idle.pop())

    async def _exchange(
        self, method: str, url: Any, headers: dict[str, str], content: bytes, max_bytes: int
    ) -> Reply:
        extensions: dict[str, Any] = {"timeout": {"connect": _CONNECT_TIMEOUT_S}}
        if self._tls.server_name:
            extensions["sni_hostname"] = self._tls.server_name
        connection = await self._connection_to(url)
        try:
            async with connection.stream(
                method, url, headers=list(headers.items()), content=content, extensions=extensions
            ) as reply:
                body = bytearray()
                async for chunk in reply.stream:  # type: ignore[union-attr]
                    body += chunk
                    if len(body) > max_bytes:
                        raise BadReplyError(
                            f"cannot read a reply of {self._server}: it is over {max_bytes} bytes"
                        )
        except BaseException:
            await _close(connection)
            raise
        if connection.is_available() and len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            await _close(connection)
        given = {
            key.decode("latin-1").lower(): text.decode("latin-1") for key, text in reply.headers
        }
        return Reply(reply.status, given, bytes(body))

    async def _connection_to(self, url: Any) -> "AsyncHTTPConnection":
        from httpcore import AsyncHTTPConnection

        while self._idle:
            connection = self._idle.pop()
            if not connection.has_expired():  # Which it has if the server closed it.
                return connection
            await _close(connection)
        context = None
        if self._address.scheme == "https":
            context = await trio.to_thread.run_sync(load_tls, self._tls)
        socket_path = self._address.socket_path
        return AsyncHTTPConnection(
            url.origin,
            ssl_context=context,
            keepalive_expiry=_IDLE_S,
            uds=socket_path or None,
            socket_options=None if socket_path else _PROBES,
        )


async def _close(connection: "AsyncHTTPConnection") -> None:
    with trio.CancelScope(shield=True, deadline=trio.current_time() + 1):
        await connection.aclose()
