"""Calls to Nomad's HTTP API, whether corelet or Nomad serves it."""

import binascii
import codecs
import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from corelet.cli._format import CliError
from corelet.cli.client._http import Reply, TlsOptions, not_an_agent, request
from corelet.cli.client._server_texts import needs_token

DEFAULT_ADDRESS = "http://127.0.0.1:4646"
BLOCKING_WAIT_S = 30
MAX_FRAME_BYTES = 16 << 20
MAX_ERROR_BYTES = 64 << 10

Wire = dict[str, Any]  # One of the API's objects.


class ResponseError(CliError):
    """The agent answered with an error."""

    def __init__(self, status: int, reason: str, headers: Mapping[str, str]) -> None:
        self.status, self.reason, self.headers = status, reason, headers
        fix = ""
        if needs_token(status, reason):
            fix = "\nIf the agent asks for a token, set NOMAD_TOKEN or -token to a valid one."
        super().__init__(f"the agent answered {status}: {reason}{fix}")


class Api(NamedTuple):
    """A client of one agent's API.

    A path is what follows `/v1/`, not yet escaped. Keyword arguments become the query string.
    """

    address: str
    token: str | None = None
    namespace: str | None = None
    region: str | None = None
    tls: TlsOptions = TlsOptions()
    timeout_s: float | None = 60

    def in_namespace(self, resource: Wire) -> "Api":
        """Gives a client for the namespace of a job, an allocation or a deployment."""
        return self._replace(namespace=resource.get("Namespace") or self.namespace)

    def without_timeout(self) -> "Api":
        """Gives a client for calls that take as long as a task does."""
        return self._replace(timeout_s=None)

    def get(self, path: str, /, **query: object) -> Any:
        return self._call("GET", path, None, query)[0]

    def get_if_any(self, path: str, /, **query: object) -> Any:
        try:
            return self.get(path, **query)
        except ResponseError as error:
            if error.status != 404:
                raise
            return None

    def put(self, path: str, body: Wire, /, **query: object) -> Any:
        return self._call("PUT", path, body, query)[0]

    def upload(self, path: str, data: bytes, /) -> None:
        headers = {"Content-Type": "application/octet-stream"}
        self._open("PUT", path, {}, data, headers).close()

    def delete(self, path: str, /, **query: object) -> Any:
        return self._call("DELETE", path, None, query)[0]

    def get_after(
        self, path: str, index: int, wait_s: float = BLOCKING_WAIT_S, /, **query: object
    ) -> tuple[Any, int]:
        """Gives the value and its index once that is past `index`, or once the wait is over."""
        query |= {"index": index or None, "wait": f"{max(1, round(wait_s * 1000))}ms"}
        value, headers = self._call("GET", path, None, query)
        latest = headers.get("x-nomad-index", "")
        if not latest.isdecimal():
            raise not_an_agent(self.address, "it has no X-Nomad-Index")
        return value, max(1, int(latest))

    def watch(self, path: str, /, **query: object) -> Iterator[Any]:
        """Yields the value now, and again whenever it may have changed."""
        index = 0
        while True:
            value, index = self.get_after(path, index, **query)
            yield value

    def stream(self, path: str, /, **query: object) -> Iterator[bytes]:
        with contextlib.closing(self.without_timeout()._open("GET", path, query)) as reply:
            yield from reply.chunks()

    def stream_frames(self, path: str, /, **query: object) -> Iterator[bytes]:
        """Yields the data of JSON frames, which Nomad sends with nothing between them."""
        decoder, text = json.JSONDecoder(), ""
        for part in codecs.iterdecode(self.stream(path, **query), "utf-8", "replace"):
            text += part
            while "}" in part and (text := text.lstrip()):
                try:
                    frame, end = decoder.raw_decode(text)
                    data = binascii.a2b_base64(frame.get("Data") or "")
                except (ValueError, AttributeError):
                    break  # The rest of the frame is yet to come.
                text = text[end:]
                yield data
            if len(text) > MAX_FRAME_BYTES:
                raise not_an_agent(self.address, f"a frame is over {MAX_FRAME_BYTES} bytes")
        if text.strip():
            # Once it has begun to answer, this is how Nomad reports an error.
            raise CliError(f"cannot read on: the agent sent {text.strip()[:500]!r}. Try again.")

    def open_websocket(self, path: str, /, **query: object) -> Reply:
        headers = {
            "Connection": "Upgrade",
            "Upgrade": "websocket",
            "Sec-WebSocket-Version": "13",
            "Sec-WebSocket-Key": binascii.b2a_base64(os.urandom(16), newline=False).decode(),
        }
        return self._open("GET", path, query, headers=headers, success=101)

    def _call(
        self, method: str, path: str, body: Wire | None, query: Mapping[str, object]
    ) -> tuple[Any, Mapping[str, str]]:
        data = b"" if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} if data else {}
        with contextlib.closing(self._open(method, path, query, data, headers)) as reply:
            try:
                return json.loads(reply.read() or b"null"), reply.headers
            except (ValueError, RecursionError):
                raise not_an_agent(self.address, "it is not JSON") from None

    def _open(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        body: bytes = b"",
        headers: Mapping[str, str] = {},
        success: int = 200,
    ) -> Reply:
        if token := (self.token or "").strip():
            if not (token.isascii() and token.isprintable()):
                raise CliError("cannot send the token: it is not one line of ASCII. Check it.")
            headers = {**headers, "X-Nomad-Token": token}
        target = _target(path, {"namespace": self.namespace, "region": self.region, **query})
        reply = request(
            self.address,
            method,
            target,
            tls=self.tls,
            headers=headers,
            body=body,
            timeout_s=self.timeout_s,
        )
        if reply.status == success or (method, reply.status) == ("DELETE", 204):
            return reply
        reason = b""
        with contextlib.closing(reply):
            for chunk in reply.chunks():
                if len(reason := reason + chunk) >= MAX_ERROR_BYTES:
                    break
        text = reason[:MAX_ERROR_BYTES].decode(errors="replace").strip()
        raise ResponseError(reply.status, text or "it gave no reason", reply.headers)


def _target(path: str, query: Mapping[str, object]) -> str:
    given = {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in query.items()
        if value is not None
    }
    target = f"/v1/{quote(path, errors='surrogateescape')}"
    return f"{target}?{urlencode(given, errors='surrogateescape')}" if given else target
