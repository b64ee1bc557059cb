"""The client of the Docker Engine. Nothing here waits without a deadline, or blocks our exit.

Calls go through the SDK, in threads. Streams are opened here, on trio: the SDK's have no deadline,
cannot be cancelled, and keep whatever arrives with the headers from the socket's next reader.
"""

import contextlib
import json
import os
import re
import socket
import struct
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from urllib.parse import urlencode, urlsplit

import attrs
import trio

from corelet.concurrency import Backoff
from corelet.drivers import DriverError
from corelet.drivers.docker._config import EngineTls, PluginConfig

if TYPE_CHECKING:
    import ssl

    from docker import APIClient

T = TypeVar("T")

NEWEST_TESTED_API = "1.45"  # Docker Engine 26.

# Starts a task that lives as long as the driver serves.
Spawn = Callable[[Callable[[], Awaitable[None]]], None]
ErrorKind = Literal["unchanged", "invalid", "gone", "conflict", "other"]

MAX_MESSAGE_BYTES = 16 << 20

_KINDS: dict[int, ErrorKind] = {304: "unchanged", 400: "invalid", 404: "gone", 409: "conflict"}
_RETRY = Backoff(first_s=0.1, most_s=2)
_DEFAULT_ENDPOINT = "unix:///var/run/docker.sock"
_ABOUT_ITSELF = "ask Docker about itself"
_MAX_HEAD_BYTES = 64 << 10
# The engine quotes the options of a volume that it cannot mount.
_PASSWORD_OPTION = re.compile(r"\b(password2?|pass|secret)=[^,\s]+")
_END_OF_HEAD = b"\r\n\r\n"


@attrs.frozen
class Deadlines:
    health_s: float = 10
    quick_s: float = 30
    slow_s: float = 120  # For calls that mount or unmount.


DEADLINES = Deadlines()


class NoAnswerError(DriverError):
    """The engine hung or went away. It may have done what it was asked."""

    def __init__(self, message: str) -> None:
        super().__init__(message, recoverable=True)


class NoEngineError(NoAnswerError):
    """Nothing takes connections at the endpoint."""

    @property
    def cause(self) -> Literal["no_access", "not_running"]:
        return "no_access" if isinstance(self.__cause__, PermissionError) else "not_running"


class EngineError(DriverError):
    """The engine answered with an error. Callers decide by `kind`, and never by the text."""

    def __init__(self, action: str, status: int, reason: str) -> None:
        self.kind = _KINDS.get(status, "other")
        reason = _PASSWORD_OPTION.sub(r"\1=<redacted>", reason)
        super().__init__(f"cannot {action}: {reason}", recoverable=self.kind != "invalid")


@contextlib.contextmanager
def ignoring(*kinds: ErrorKind) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        if error.kind not in kinds:
            raise


def error_in(message: Mapping[str, Any]) -> str | None:
    """Give the error that one message of a pull or a load reports, if it reports one."""
    detail = message.get("errorDetail")
    return str(detail.get("message")) if detail else None


class Engine:
    """One Docker Engine, at the configured endpoint."""

    def __init__(self, config: PluginConfig) -> None:
        self.endpoint = config.endpoint or os.environ.get("DOCKER_HOST") or _DEFAULT_ENDPOINT
        self.deadlines = DEADLINES
        self._tls = config.tls if config.endpoint else _tls_from_environment()
        self._version = ""
        self._client: APIClient | None = None
        self._threads = trio.CapacityLimiter(8)

    async def call(
        self, action: str, request: "Callable[[APIClient], T]", *, timeout_s: float | None = None
    ) -> T:
        """Make a call through the SDK. `action` completes "cannot ..." in an error.

        A cancelled request still runs to its end.
        """
        with self._deadline(action, timeout_s):
            version = await self._api_version(action)
            return await trio.to_thread.run_sync(
                self._call, action, request, version, abandon_on_cancel=True, limiter=self._threads
            )

    async def describe(
        self, path: str, *, action: str = _ABOUT_ITSELF, timeout_s: float | None = None
    ) -> Any:
        """GET some JSON, without the SDK and without waiting behind other calls."""
        with self._deadline(action, timeout_s):
            return await self._get(action, f"/v{await self._api_version(action)}{path}")

    async def find_pid(self) -> int | None:
        """Find what listens on a Unix socket. Its pid is 0 outside our pid namespace."""
        if not self.endpoint.startswith("unix://"):
            return None
        with self._deadline(_ABOUT_ITSELF, self.deadlines.health_s):
            async with await self._connect(_ABOUT_ITSELF) as stream:
                assert isinstance(stream, trio.SocketStream)
                credentials = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int(struct.unpack("3i", credentials)[0])

    async def open(
        self,
        action: str,
        method: str,
        path: str,
        *,
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        body: object = None,
        timeout_s: float | None = None,
    ) -> trio.abc.Stream:
        """Make a request, and return its connection at the first byte of the answer's body."""
        with self._deadline(action, timeout_s):
            target = f"/v{await self._api_version(action)}{path}?{urlencode(query or {})}"
            return await self._open(action, f"{method} {target}", headers or {}, body)

    async def retry_while_away(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` while the engine is away, for about as long as one call may take."""
        give_up_at, failures = trio.current_time() + self.deadlines.quick_s, 0
        while True:
            try:
                return await attempt()
            except NoAnswerError:
                failures += 1
                if trio.current_time() + _RETRY.delay_s(failures) > give_up_at:
                    raise
            await _RETRY.sleep(failures)

    @contextlib.contextmanager
    def _deadline(self, action: str, timeout_s: float | None) -> Iterator[None]:
        timeout_s = self.deadlines.quick_s if timeout_s is None else timeout_s
        try:
            with trio.fail_after(timeout_s):
                yield
        except trio.TooSlowError:
            raise self._no_answer(action, f"did not answer in {timeout_s:g} s") from None
        except trio.BrokenResourceError as error:
            raise self._no_answer(action, f"dropped the connection ({error.__cause__})") from error

    def _no_answer(self, action: str, what: str) -> NoAnswerError:
        self._version = ""  # The next engine to answer may be another release.
        return NoAnswerError(
            f"cannot {action}: the Docker Engine at {self.endpoint} {what}. "
            "Check it with `docker info`, and restart it if it is stuck."
        )

    async def _api_version(self, action: str) -> str:
        if not self._version:
            self._version = choose_api_version(await self._get(action, "/version"))
        return self._version

    def _call(self, action: str, request: "Callable[[APIClient], T]", version: str) -> T:
        import docker  # 6 MB that a host without containers never needs.

        from corelet.drivers.docker._sdk_tls import TlsAdapter

        try:
            client = self._client
            if client is None or client.api_version != version:
                tls = self._tls
                client = docker.APIClient(
                    self.endpoint,
                    version=version,
                    timeout=int(self.deadlines.slow_s) + 1,
                    tls=docker.TLSConfig((tls.cert, tls.key), tls.ca, True) if tls else False,
                )
                client.mount("https://", TlsAdapter())
                client.trust_env = False  # No proxy stands between us and the engine.
                # The SDK would keep idle connections for each of the last 25 URLs.
                client.headers["Connection"] = "close"
                self._client = client
            return request(client)
        except docker.errors.APIError as error:
            raise EngineError(action, error.status_code or 500, str(error.explanation)) from error
        except (OSError, docker.errors.DockerException) as error:
            _drop_locals(error)
            raise self._no_answer(action, "cannot be reached") from error

    async def _get(self, action: str, target: str) -> Any:
        async with await self._open(action, f"GET {target}", {}, None) as stream:
            answer = await _read_message(stream)
        if not answer:
            raise self._no_answer(action, "gave an answer that is not Docker's")
        return answer

    async def _open(
        self, action: str, request_line: str, headers: Mapping[str, str], body: object
    ) -> trio.abc.Stream:
        content = b"" if body is None else json.dumps(body).encode()
        # In HTTP/1.0 a body is never chunked: it runs until the connection ends.
        lines = [
            f"{request_line} HTTP/1.0",
            "Host: docker",
            "Content-Type: application/json",
            f"Content-Length: {len(content)}",
            *(f"{name}: {value}" for name, value in headers.items()),
        ]
        stream = await self._connect(action)
        try:
            await stream.send_all("\r\n".join(lines).encode() + _END_OF_HEAD + content)
            status = await _read_status(stream)
            if status is None:
                raise self._no_answer(action, "dropped the connection")
            if status not in (200, 204):
                reason = (await _read_message(stream)).get("message", f"status {status}")
                raise EngineError(action, status, str(reason))
        except BaseException:
            await trio.aclose_forcefully(stream)
            raise
        return stream

    async def _connect(self, action: str) -> trio.abc.Stream:
        try:
            if self.endpoint.startswith("unix://"):
                return await trio.open_unix_socket("/" + self.endpoint[7:].lstrip("/"))
            url = urlsplit(self.endpoint)
            if url.scheme not in ("tcp", "http", "https") or not (url.hostname and url.port):
                raise ValueError("it is neither unix://PATH nor tcp://HOST:PORT")
            if not self._tls and url.scheme != "https":
                return await trio.open_tcp_stream(url.hostname, url.port)
            return await trio.open_ssl_over_tcp_stream(
                url.hostname,
                url.port,
                https_compatible=True,
                ssl_context=await trio.to_thread.run_sync(_ssl_context, self._tls),
            )
        except (OSError, ValueError) as error:
            self._version = ""  # As in `_no_answer`.
            fix = (
                "Run as root, or as a member of the docker group."
                if isinstance(error, PermissionError)
                else "Install and start Docker, or say where it is with DOCKER_HOST or the docker "
                "plugin's endpoint."
            )
            reason = getattr(error, "strerror", None) or error
            raise NoEngineError(
                f"cannot reach a Docker Engine at {self.endpoint}: {reason}. {fix}"
            ) from error


@attrs.define(eq=False)
class Messages(AsyncIterator[dict[str, Any]]):
    """The JSON objects on a stream, one a line, until it ends or breaks."""

    _stream: trio.abc.ReceiveStream
    _buffer: bytearray = attrs.field(factory=bytearray)

    async def __anext__(self) -> dict[str, Any]:
        await trio.lowlevel.checkpoint()  # One read may have brought thousands of lines.
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            data = await receive(self._stream)
            if not data or len(self._buffer) > MAX_MESSAGE_BYTES:
                raise StopAsyncIteration
            self._buffer += data
        line = self._buffer[:end]
        del self._buffer[: end + 1]
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            return {}
        return message if isinstance(message, dict) else {}


async def receive(stream: trio.abc.ReceiveStream) -> bytes:
    """Read some bytes, or none if the stream has ended or broken."""
    try:
        return bytes(await stream.receive_some())
    except (trio.BrokenResourceError, trio.ClosedResourceError):
        return b""


async def _read_message(stream: trio.abc.ReceiveStream) -> dict[str, Any]:
    return await anext(Messages(stream), {})


async def _read_status(stream: trio.abc.ReceiveStream) -> int | None:
    """Read an answer's head, and not a byte more."""
    head = b""
    while not head.endswith(_END_OF_HEAD):
        data = await stream.receive_some(await _bytes_still_in_head(stream, head))
        if not data or len(head) > _MAX_HEAD_BYTES:
            return None
        head += data
    status = head[9:12]
    return int(status) if head.startswith(b"HTTP/") and status.isdigit() else None


async def _bytes_still_in_head(stream: trio.abc.ReceiveStream, head: bytes) -> int:
    """How many bytes are sure to belong to the head. Only a plain socket can be peeked at."""
    if isinstance(stream, trio.SocketStream):
        with contextlib.suppress(OSError):
            if ahead := await stream.socket.recv(4096, socket.MSG_PEEK):
                start, end, _ = (head + ahead).partition(_END_OF_HEAD)
                return len(start + end) - len(head)
    matched = max(size for size in range(4) if head.endswith(_END_OF_HEAD[:size]))
    return len(_END_OF_HEAD) - matched


def _drop_locals(error: BaseException | None) -> None:
    """Free a socket that failed to connect: the SDK leaves it open, and a traceback keeps it."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _tls_from_environment() -> EngineTls | None:
    if not os.environ.get("DOCKER_TLS_VERIFY"):
        return None
    directory = os.environ.get("DOCKER_CERT_PATH") or Path.home() / ".docker"
    return EngineTls(
        cert=f"{directory}/cert.pem", key=f"{directory}/key.pem", ca=f"{directory}/ca.pem"
    )


def _ssl_context(tls: EngineTls | None) -> "ssl.SSLContext":
    import ssl  # Only an engine behind TLS needs OpenSSL.

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # The default one is stricter than Docker.
    if tls is None:
        context.load_default_certs()
        return context
    try:
        context.load_verify_locations(tls.ca)
        context.load_cert_chain(tls.cert, tls.key)
    except OSError as error:
        raise ValueError(f"{tls.ca}, {tls.cert} or {tls.key} is unusable ({error})") from error
    return context


def choose_api_version(engine: Mapping[str, Any]) -> str:
    """Give the engine's own version, but none newer than was tested unless it takes no other."""

    def numbers(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"[0-9]{1,9}", version)]

    capped: str = min(engine.get("ApiVersion", ""), NEWEST_TESTED_API, key=numbers)
    return max(capped, engine.get("MinAPIVersion", ""), key=numbers)
