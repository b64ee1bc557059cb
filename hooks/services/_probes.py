"""One try of an HTTP, TCP or gRPC check. No answer's body is read."""

import contextlib
import functools
import ipaddress
import math
import socket
import time
from typing import TYPE_CHECKING

import attrs
import h11
import trio

from corelet.addresses import host_and_port
from corelet.errors import why_connection_failed
from corelet.hooks.services._check_requests import (
    MAX_REDIRECTS,
    CheckRequest,
    ProbeError,
    first_request,
    follow_redirect,
)
from corelet.hooks.services._check_results import CheckResult
from corelet.model import Check, format_duration

if TYPE_CHECKING:
    import ssl

MAX_HEAD_BYTES = 64 << 10  # Of an answer, with any interim answers before it.

_READ_BYTES = 4096  # So that little is parsed between one checkpoint and the next.
_LOOKUP_THREADS = 8
_FAILURES = (OSError, trio.BrokenResourceError, h11.ProtocolError, UnicodeError, ProbeError)

# A look-up keeps its thread after the check's timeout, so it takes none that others need.
_lookups = trio.lowlevel.RunVar[trio.CapacityLimiter]("look-ups for checks")


@attrs.frozen(kw_only=True)
class Probe:
    check: Check  # With `${...}` filled in.
    host: str
    port: int


async def run_probe(probe: Probe) -> CheckResult:
    code, cause = 0, f"no answer within {format_duration(probe.check.timeout_ns)}"
    with trio.move_on_after(probe.check.timeout_ns / 1e9) as timeout:
        try:
            code = await _connect_and_request(probe, timeout)
            cause = f"HTTP status {code}" if code >= 400 else ""
        except _FAILURES as error:
            cause = _cause_of(error)
    address = host_and_port(probe.host, probe.port)
    return CheckResult(
        status="failure" if cause else "success",
        output=f"{address}: {cause}" if cause else f"nomad: {probe.check.type} ok",
        status_code=code,
        time_s=int(time.time()),
    )


async def _connect_and_request(probe: Probe, timeout: trio.CancelScope) -> int:
    """Give the last HTTP status, or 0 for another type of check."""
    if probe.check.type == "tcp":
        async with await _connect(probe.host, probe.port):
            return 0
    if probe.check.type == "grpc":
        await _ask_by_grpc(probe, timeout)
        return 0
    request, tls = first_request(probe.check, probe.host, probe.port), None
    for _ in range(MAX_REDIRECTS + 1):
        if request.scheme == "https" and tls is None:
            tls = await _load_tls(probe.check, timeout)
        async with await _connect(request.host, request.port) as tcp:
            stream: trio.abc.Stream = tcp
            if request.scheme == "https":
                assert tls is not None
                stream = trio.SSLStream(tcp, tls, server_hostname=request.tls_server_name)
            reply = await _exchange(stream, request)
        location = next((value for name, value in reply.headers if name == b"location"), b"")
        following = follow_redirect(request, reply.status_code, location)
        if following is None:
            return reply.status_code
        request = following
    raise ProbeError(f"more than {MAX_REDIRECTS} redirects")


async def _ask_by_grpc(probe: Probe, timeout: trio.CancelScope) -> None:
    from corelet.hooks.services._grpc_health import require_serving  # Few checks need HTTP/2.

    check = probe.check
    tls = await _load_tls(check, timeout) if check.grpc_use_tls else None
    async with await _connect(probe.host, probe.port) as tcp:
        name = check.tls_server_name or probe.host
        stream = trio.SSLStream(tcp, tls, server_hostname=name) if tls else tcp
        await require_serving(stream, host_and_port(probe.host, probe.port), check.grpc_service)


async def _exchange(
    stream: trio.abc.Stream, request: CheckRequest
) -> h11.Response | h11.InformationalResponse:
    http = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD_BYTES)
    head = h11.Request(method=request.method, target=request.target, headers=request.header_lines())
    events = (head, h11.Data(request.body), h11.EndOfMessage())
    await stream.send_all(b"".join(http.send(event) or b"" for event in events))
    left_bytes = MAX_HEAD_BYTES
    while True:
        match event := http.next_event():
            case h11.Response() | h11.InformationalResponse(status_code=101):
                return event
            case h11.InformationalResponse():
                await trio.lowlevel.checkpoint()
            case _ if event is not h11.NEED_DATA:
                raise h11.RemoteProtocolError("no answer can follow")
            case _ if not left_bytes:
                raise ProbeError(f"the answer's headers are over {MAX_HEAD_BYTES} bytes")
            case _:
                data = await stream.receive_some(min(left_bytes, _READ_BYTES))
                left_bytes -= len(data)
                http.receive_data(bytes(data))


async def _connect(host: str, port: int) -> trio.SocketStream:
    *others, last = await _addresses_of(host)
    for address in others:
        with contextlib.suppress(OSError):
            return await trio.open_tcp_stream(address, port)
    return await trio.open_tcp_stream(last, port)


async def _addresses_of(host: str) -> list[str]:
    with contextlib.suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    limiter = _lookups.get(trio.CapacityLimiter(_LOOKUP_THREADS))
    _lookups.set(limiter)
    found = await trio.to_thread.run_sync(
        functools.partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM),
        abandon_on_cancel=True,
        limiter=limiter,
    )
    return [str(address[0]) for *_, address in found]


async def _load_tls(check: Check, timeout: trio.CancelScope) -> "ssl.SSLContext":
    """Load the certificates. That is slow and not the task's fault, so the timeout is paused."""
    left_s, timeout.deadline = timeout.deadline - trio.current_time(), math.inf
    context = await trio.to_thread.run_sync(_tls_context, check.tls_skip_verify, check.type)
    timeout.deadline = trio.current_time() + left_s
    return context


@functools.cache
def _tls_context(skips_verifying: bool, check_type: str) -> "ssl.SSLContext":
    import ssl  # Late, since it loads OpenSSL.

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # The default one is stricter than Nomad.
    context.load_default_certs()
    if check_type == "grpc":
        context.set_alpn_protocols(["h2"])
    if skips_verifying:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _cause_of(error: BaseException) -> str:
    """Describe a failure without using a library's message, which may quote a header."""
    if isinstance(error, ProbeError):
        return str(error)
    if isinstance(error, h11.RemoteProtocolError):
        return "the answer is not HTTP"
    if isinstance(error, h11.ProtocolError | UnicodeError):
        return "the check's address, method or header cannot be sent"
    return why_connection_failed(error)
