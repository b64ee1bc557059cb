"""Calls to the host's Consul agent. Each names its token, so none is sent by accident."""

import base64
from collections.abc import Mapping
from typing import Any

import attrs
import trio

from corelet.consul._settings import ConsulSettings
from corelet.http_client import HttpClient, HttpError, Reply, UnreachableError
from corelet.terminal import one_line

BLOCKING_WAIT_S = 300

_MAX_CALLS = 16  # At once, besides blocking reads. Consul takes 200 connections from one address.
_MAX_REASON_CHARS = 300
_PARSED_IN_THREAD_BYTES = 256 << 10


class ConsulError(Exception):
    """A call to Consul failed. The message holds no token, and may be shown to a user."""


class ConsulUnreachableError(ConsulError):
    """Consul gave no answer."""


class ConsulRefusedError(ConsulError):
    """Consul answered with an error, such as 403 for a token that does not allow the call."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"Consul answered {status}: {reason}")
        self.status, self.reason = status, reason


@attrs.frozen
class Indexed:
    """The answer to a read that can block."""

    value: Any = attrs.field(repr=False)  # None if Consul has no such thing.
    index: int  # To give to the next read. At least 1.


class ConsulClient:
    """A `path` is plain text such as `/v1/kv/a b`. A `token` of "" sends none."""

    def __init__(self, settings: ConsulSettings) -> None:
        self.settings = settings
        self._http = HttpClient(settings.address, settings.tls, name="Consul")
        self._calls = trio.Semaphore(_MAX_CALLS)

    async def call(
        self,
        method: str,
        path: str,
        *,
        token: str,
        params: Mapping[str, str] | None = None,
        body: object = None,
    ) -> Any:
        """Give the reply's JSON, or None if it is empty. Raises `ConsulError`."""
        async with self._calls:
            reply = await self._send(method, path, token, params, body, self.settings.timeout_s)
        return await self._value_of(reply, token)

    async def read(
        self,
        path: str,
        *,
        token: str,
        params: Mapping[str, str] | None = None,
        index: int = 0,
        wait_s: float = BLOCKING_WAIT_S,
    ) -> Indexed:
        """Read, once Consul's index has passed `index` or `wait_s` has. Raises `ConsulError`."""
        blocking = {"index": str(index), "wait": f"{round(wait_s * 1000)}ms"} if index else {}
        # Consul adds up to a sixteenth of the wait at random.
        timeout_s = self.settings.timeout_s + (wait_s * 17 / 16 if index else 0)
        reply = await self._send(
            "GET", path, token, {**(params or {}), **blocking}, None, timeout_s
        )
        given = reply.headers.get("x-consul-index", "")
        has_index = given.isascii() and given.isdigit() and len(given) <= 20
        # A 404 with no index is for a path that is not Consul's, or comes from a proxy.
        value = None if reply.status == 404 and has_index else await self._value_of(reply, token)
        return Indexed(value, max(int(given), 1) if has_index else 1)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _send(
        self,
        method: str,
        path: str,
        token: str,
        params: Mapping[str, str] | None,
        body: object,
        timeout_s: float,
    ) -> Reply:
        headers = {"X-Consul-Token": token} if token else {}
        if auth := self.settings.auth:
            pair = auth if ":" in auth else f"{auth}:"
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        try:
            return await self._http.request(
                method, path, params=params or {}, headers=headers, body=body, timeout_s=timeout_s
            )
        except UnreachableError as error:
            raise ConsulUnreachableError(str(error)) from None
        except HttpError as error:
            raise ConsulError(str(error)) from None

    async def _value_of(self, reply: Reply, token: str) -> Any:
        if reply.status != 200:
            reason = reply.body[: _MAX_REASON_CHARS * 16].decode(errors="replace").strip()
            for secret in filter(None, (token, self.settings.token)):
                reason = reason.replace(secret, "<token>")
            raise ConsulRefusedError(reply.status, one_line(reason[:_MAX_REASON_CHARS]))
        try:
            if len(reply.body) > _PARSED_IN_THREAD_BYTES:
                return await trio.to_thread.run_sync(reply.json)
            return reply.json()
        except HttpError:
            address = self.settings.address
            raise ConsulError(
                f"cannot read the answer from {address}: it is not Consul's"
            ) from None
