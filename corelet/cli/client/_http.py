"""HTTP/1.1 on a plain socket, one connection a request.

`http.client` alone would take a third of the time that a command has to start in.
"""

import contextlib
import functools
import io
import re
import socket
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from corelet.cli._format import CliError

if TYPE_CHECKING:
    import ssl

CONNECT_TIMEOUT_S = 10
MAX_LINE_BYTES = 16 << 10
MAX_HEADERS = 100
MAX_BODY_BYTES = 256 << 20  # Of a reply that is read whole. A stream has no limit.
READ_BYTES = 64 << 10


class TlsOptions(NamedTuple):
    ca_cert: str | None = None
    ca_path: str | None = None
    client_cert: str | None = None
    client_key: str | None = None
    tls_server_name: str | None = None
    tls_skip_verify: bool = False


class Reply:
    """An HTTP response whose headers have been read. Close it when done."""

    def __init__(self, address: str, connection: socket.socket, *, is_upgrade: bool) -> None:
        self.address = address
        self.connection = connection
        raw = socket.SocketIO(connection, "rb")
        # What follows the head of an upgrade belongs to the next protocol, so read none of it.
        self._file = raw if is_upgrade else io.BufferedReader(raw, READ_BYTES)
        self._read_some = getattr(self._file, "read1", self._file.read)
        status = re.match(r"HTTP/1\.[01] ([0-9]{3})", self._line())
        if not status:
            raise not_an_agent(self.address, "it is not HTTP")
        self.status = int(status[1])
        self.headers: dict[str, str] = {}
        for _ in range(MAX_HEADERS + 1):
            name, _colon, value = self._line().partition(":")
            if not name:
                return
            self.headers[name.lower()] = value.strip()
        raise not_an_agent(self.address, f"it has over {MAX_HEADERS} headers")

    def close(self) -> None:
        self.connection.close()

    def chunks(self) -> Iterator[bytes]:
        """Yields the body as it arrives."""
        with explain_io_errors(self.address):
            if self.headers.get("transfer-encoding", "").lower() == "chunked":
                while size := self._number(self._line().partition(";")[0], base=16):
                    yield from self._exactly(size)
                    if self._line():
                        raise not_an_agent(self.address, "a chunk is longer than it says")
            elif "content-length" in self.headers:
                yield from self._exactly(self._number(self.headers["content-length"], base=10))
            else:
                yield from iter(lambda: self._read_some(READ_BYTES), b"")

    def read(self) -> bytes:
        body = bytearray()
        for chunk in self.chunks():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise not_an_agent(self.address, f"it is over {MAX_BODY_BYTES} bytes")
        return bytes(body)

    def _exactly(self, size: int) -> Iterator[bytes]:
        while size:
            chunk = self._read_some(min(size, READ_BYTES))
            if not chunk:
                raise EOFError
            size -= len(chunk)
            yield chunk

    def _line(self) -> str:
        line = self._file.readline(MAX_LINE_BYTES + 1)
        if len(line) > MAX_LINE_BYTES:
            raise not_an_agent(self.address, f"a line is over {MAX_LINE_BYTES} bytes")
        if not line.endswith(b"\n"):
            raise EOFError
        return line.decode("latin-1").strip()

    def _number(self, text: str, *, base: int) -> int:
        with contextlib.suppress(ValueError):
            if text.isalnum():
                return int(text, base)
        raise not_an_agent(self.address, f"{text[:20]!r} is not a length")


def request(
    address: str,
    method: str,
    target: str,
    *,
    tls: TlsOptions,
    headers: Mapping[str, str],
    body: bytes = b"",
    timeout_s: float | None,
) -> Reply:
    """Sends one request. `timeout_s` is how long the agent may stay silent."""
    connection, host = _connect(address, tls)
    fields = {"Host": host, "Connection": "close", **headers}
    if method != "GET":
        fields["Content-Length"] = str(len(body))
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    with contextlib.ExitStack() as on_failure, explain_io_errors(address):
        on_failure.callback(connection.close)  # From 3.15 on, `enter_context` loads `inspect`.
        connection.settimeout(timeout_s)
        # An agent that refuses a request may hang up on the rest of it. Its reply says why.
        with contextlib.suppress(ConnectionError):
            connection.sendall(f"{method} {target} HTTP/1.1\r\n{head}\r\n".encode() + body)
        reply = Reply(address, connection, is_upgrade="Upgrade" in headers)
        on_failure.pop_all()
    return reply


def not_an_agent(address: str, why: str) -> CliError:
    """Gives the error for a reply that no agent would send."""
    return CliError(
        f"cannot read the reply from {address}: {why}. Check that NOMAD_ADDR names an agent."
    )


@contextlib.contextmanager
def explain_io_errors(address: str) -> Iterator[None]:
    """Turns a failed read or write on an open connection into a `CliError`."""
    try:
        yield
    except TimeoutError:
        raise CliError(
            f"cannot get an answer from the agent at {address} in time. Look at its log."
        ) from None
    except (OSError, EOFError) as error:
        why = getattr(error, "strerror", None) or "it closed the connection"
        raise CliError(
            f"cannot go on talking to the agent at {address}: {why}. Check that it is still "
            "running. If it uses TLS, it needs https:// and perhaps NOMAD_CLIENT_CERT."
        ) from None


def _connect(address: str, tls: TlsOptions) -> tuple[socket.socket, str]:
    """Opens a connection, and gives it with its Host header."""
    try:
        if address.startswith("unix://"):
            return _connect_unix(address.removeprefix("unix://")), "localhost"
        url = urlsplit(address)
        is_plain = url.path in ("", "/") and not (url.query or "@" in url.netloc)
        if url.scheme not in ("http", "https") or not url.hostname or not is_plain:
            raise ValueError
        port = url.port or (443 if url.scheme == "https" else 80)
        context = _tls_context(tls) if url.scheme == "https" else None
        connection = socket.create_connection((url.hostname, port), CONNECT_TIMEOUT_S)
    except ValueError:
        raise CliError(
            f"cannot use the address {address!r}. "
            "Write http://HOST:PORT, https://HOST:PORT or unix:///PATH."
        ) from None
    except OSError as error:
        fix = "Start one with `corelet agent`, or set NOMAD_ADDR or -address."
        if isinstance(error, PermissionError):
            fix = "Run as root, as the agent's user, or in the group that the agent lets in."
        raise CliError(
            f"cannot reach an agent at {address}: {error.strerror or error}. {fix}"
        ) from None
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    if context is None:
        return connection, url.netloc
    try:
        name = tls.tls_server_name or url.hostname
        return context.wrap_socket(connection, server_hostname=name), url.netloc
    except (OSError, ValueError) as error:
        connection.close()
        raise CliError(
            f"cannot start TLS with {address}: {error}. Check NOMAD_CACERT and "
            "NOMAD_TLS_SERVER_NAME, or write http:// if the agent has no TLS."
        ) from None


def _connect_unix(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(CONNECT_TIMEOUT_S)
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


@functools.cache
def _tls_context(tls: TlsOptions) -> "ssl.SSLContext":
    import ssl

    if bool(tls.client_cert) != bool(tls.client_key):
        raise CliError(
            "cannot use half of a client certificate. "
            "Set both NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY."
        )
    files = tls.ca_cert or tls.ca_path
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if tls.ca_cert:
            context.load_verify_locations(tls.ca_cert)
        elif tls.ca_path:
            from pathlib import Path

            # OpenSSL's own `capath` finds only files that are named by their hash.
            for path in filter(Path.is_file, Path(tls.ca_path).iterdir()):
                files = str(path)
                context.load_verify_locations(path)
        else:
            context.load_default_certs()
        if tls.client_cert:
            files = f"{tls.client_cert} and {tls.client_key}"
            context.load_cert_chain(tls.client_cert, tls.client_key, password="")
    except OSError as error:
        raise CliError(
            f"cannot load {files}: {error.strerror}. Name readable, unencrypted PEM files."
        ) from None
    if tls.tls_skip_verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
