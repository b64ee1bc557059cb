"""Asks a server for its health by gRPC's health checking protocol."""

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import trio

from corelet.hooks.services._check_requests import ProbeError

_MAX_BYTES = 64 << 10
_STREAM = 1
_SERVING = b"\x00\x00\x00\x00\x02\x08\x01"  # Not compressed, 2 bytes, and field 1 is SERVING.


async def require_serving(stream: trio.abc.Stream, authority: str, service: str) -> None:
    """Raise `ProbeError` unless `service`, or with "" the whole server, is serving."""
    http = h2.connection.H2Connection(h2.config.H2Configuration(client_side=True))
    headers = {
        ":method": "POST",
        ":scheme": "https" if isinstance(stream, trio.SSLStream) else "http",
        ":authority": authority,
        ":path": "/grpc.health.v1.Health/Check",
        "content-type": "application/grpc",
        "te": "trailers",
    }
    body, status, read_bytes = b"", None, 0
    try:
        http.initiate_connection()
        http.send_headers(_STREAM, list(headers.items()))
        http.send_data(_STREAM, _request(service), end_stream=True)
        while status is None:
            await stream.send_all(http.data_to_send())
            data = await stream.receive_some()
            if not data or (read_bytes := read_bytes + len(data)) > _MAX_BYTES:
                raise ProbeError("the answer is not gRPC")
            for event in http.receive_data(bytes(data)):
                if isinstance(event, h2.events.DataReceived):
                    body += event.data or b""
                elif isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                    status = dict(event.headers or ()).get(b"grpc-status")
                elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
                    status = status or b""
    except h2.exceptions.H2Error:
        raise ProbeError("the answer is not gRPC") from None
    if status != b"0":
        is_code = status.isdigit() and len(status) <= 2
        raise ProbeError(f"gRPC status {int(status)}" if is_code else "the answer is not gRPC")
    if body != _SERVING:
        raise ProbeError("it is not serving")


def _request(service: str) -> bytes:
    name, length = service.encode(), bytearray()
    left = len(name)
    while left >= 0x80:  # Protobuf's varint.
        length.append(left & 0x7F | 0x80)
        left >>= 7
    message = b"\x0a" + length + bytes([left]) + name if name else b""
    return b"\x00" + len(message).to_bytes(4) + message
