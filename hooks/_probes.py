"""One try of an HTTP or TCP check."""

import functools
import os
import ssl
import time
from collections.abc import Mapping
from urllib.parse import quote as escape

import attrs
import h11
import trio

from corelet.hooks._check_results import CheckResult
from corelet.model import Check, format_duration

_URL_PUNCTUATION = "/?&=%:@!$'()*+,;[]"


@attrs.frozen(kw_only=True)
class Probe:
    check: Check  # With `${...}` filled in.
    host: str
    port: int

    @property
    def place(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


async def run_probe(probe: Probe) -> CheckResult:
    code, cause = 0, f"no answer within {format_duration(probe.check.timeout_ns)}"
    # Loading the certificates is slow, and no fault of the task's.
    tls = await _tls_for(probe.check)
    with trio.move_on_after(probe.check.timeout_ns / 1e9):
        try:
            code = await _ask(probe, tls)
            cause = f"HTTP status {code}" if code >= 400 else ""
        except (OSError, trio.BrokenResourceError, h11.ProtocolError, UnicodeError) as error:
            cause = _cause_of(error)
    return CheckResult(
        status="failure" if cause else "success",
        output=f"{probe.place}: {cause}" if cause else f"nomad: {probe.check.type} ok",
        status_code=code,
        time_s=int(time.time()),
    )


async def _ask(probe: Probe, tls: ssl.SSLContext | None) -> int:
    check = probe.check
    async with await trio.open_tcp_stream(probe.host, probe.port) as socket:
        if check.type == "tcp":
            return 0
        stream: trio.abc.Stream = socket
        if tls is not None:
            stream = trio.SSLStream(
                socket, tls, server_hostname=check.tls_server_name or probe.host
            )
        body, http = check.body.encode(), h11.Connection(h11.CLIENT)
        path = check.path if check.path.startswith("/") else f"/{check.path}"
        request = h11.Request(
            method=check.method.upper() or "GET",
            target=escape(path, _URL_PUNCTUATION),
            headers=_headers(check.header, probe.place, body),
        )
        events = (request, h11.Data(body), h11.EndOfMessage())
        await stream.send_all(b"".join(http.send(event) or b"" for event in events))
        while not isinstance(reply := http.next_event(), h11.Response):
            if reply is h11.NEED_DATA:
                http.receive_data(bytes(await stream.receive_some()))
        return reply.status_code


def _headers(
    given: Mapping[str, tuple[str, ...]], place: str, body: bytes
) -> list[tuple[bytes, bytes]]:
    headers: dict[str, tuple[str, ...]] = {"Host": (place,), "User-Agent": ("corelet",)}
    headers |= {"Connection": ("close",)}
    headers |= {"Content-Length": (str(len(body)),)} if body else {}
    headers |= {name.title(): values for name, values in given.items()}
    return [(name.encode(), one.encode()) for name, values in headers.items() for one in values]


async def _tls_for(check: Check) -> ssl.SSLContext | None:
    if check.type != "http" or check.protocol != "https":
        return None
    return await trio.to_thread.run_sync(_tls_context, check.tls_skip_verify)


@functools.cache
def _tls_context(skips_verifying: bool) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if skips_verifying:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _cause_of(error: BaseException) -> str:
    """In our own words, since a library's may quote a header."""
    if isinstance(error, h11.RemoteProtocolError):
        return "the answer is not HTTP"
    if isinstance(error, h11.ProtocolError | UnicodeError):
        return "the check's address, method or header cannot be sent"
    while deeper := error.exceptions[0] if isinstance(error, ExceptionGroup) else error.__cause__:
        error = deeper
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {getattr(error, 'verify_message', None) or error.reason}"
    if isinstance(error, OSError) and error.errno:
        return (os.strerror(error.errno) if error.errno > 0 else str(error.strerror)).lower()
    return "the connection was closed"
