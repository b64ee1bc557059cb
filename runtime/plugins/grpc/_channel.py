"""gRPC's calls, over one HTTP/2 connection.

Only `Channel.serve` touches the connection, so a caller may be cancelled at any moment. A call's
data is acknowledged as its caller takes it, so one that is not read holds up no other.
"""

import base64
import binascii
import contextlib
import enum
import struct
from collections import deque
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

import attrs
import h2.config
import h2.connection
import h2.errors
import h2.events
import h2.exceptions
import trio
from google.protobuf.message import DecodeError

from corelet.concurrency import Changes, Wakeup
from corelet.runtime.plugins.grpc._messages import Message, build_messages

MAX_MESSAGE_BYTES = 4 << 20  # As gRPC's own libraries have it.
_CONNECTION_WINDOW = 1 << 30
_PREFIX = struct.Struct(">BI")  # Whether the message is compressed, and its length.
_STATUS = build_messages({"Status": "3 details *Any", "Any": "1 type string, 2 value bytes"}).Status


class Code(enum.IntEnum):
    """The statuses that callers tell apart."""

    UNKNOWN = 2
    NOT_FOUND = 5
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14


class GrpcError(Exception):
    """A call failed. `details` holds the encoded messages of its status, by their types' names."""

    def __init__(self, code: int, message: str, details: Mapping[str, bytes] = {}) -> None:
        super().__init__(message or f"gRPC status {code}")
        self.code, self.details = code, details


class ChannelClosedError(GrpcError):
    """The connection ended, so the server may or may not have carried the call out."""

    def __init__(self, why: str) -> None:
        super().__init__(Code.UNAVAILABLE, why)


@attrs.frozen
class Method:
    path: str  # /SERVICE/METHOD
    request: type[Message]
    reply: type[Message]


class Channel:
    """A client's connection. Calls make progress only while `serve` runs."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream
        self._http = h2.connection.H2Connection(h2.config.H2Configuration(client_side=True))
        self._http.initiate_connection()
        self._http.increment_flow_control_window(_CONNECTION_WINDOW)
        self._calls: dict[int, Call] = {}
        self._has_output = Wakeup()
        self._why_closed = ""

    async def serve(self) -> str:
        """Carry calls until the connection ends, and say why it did."""
        why = "the connection was closed"
        try:
            async with self._stream, trio.open_nursery() as nursery:
                nursery.start_soon(self._write)
                why = await self._read()
                nursery.cancel_scope.cancel()
        finally:
            self._why_closed = why
            for call in self._calls.values():
                call._end(ChannelClosedError(why))
        return why

    async def call(self, method: Method, **fields: object) -> Message:
        """Make a call that has one request and one reply."""
        with self.open(method) as call:
            await call.send(**fields, is_last=True)
            reply = await call.receive()
            if reply is None or await call.receive() is not None:
                raise GrpcError(Code.INTERNAL, f"{method.path} did not give exactly one reply")
            return reply

    @contextlib.contextmanager
    def open(self, method: Method) -> Iterator["Call"]:
        """Begin a call with any number of messages each way. Leaving the block cancels it."""
        if self._why_closed:
            raise ChannelClosedError(self._why_closed)
        headers = {":method": "POST", ":scheme": "http", ":path": method.path}
        headers |= {":authority": "localhost", "content-type": "application/grpc", "te": "trailers"}
        with self._sending():
            stream_id = self._http.get_next_available_stream_id()
            self._http.send_headers(stream_id, list(headers.items()))
        call = self._calls[stream_id] = Call(self, stream_id, method)
        try:
            yield call
        finally:
            del self._calls[stream_id]
            call._end(ChannelClosedError("the call was cancelled"))
            with contextlib.suppress(GrpcError), self._sending():
                unread = sum(length for _, length in call._chunks)
                self._http.acknowledge_received_data(unread, stream_id)
                self._http.reset_stream(stream_id, h2.errors.ErrorCodes.CANCEL)

    @contextlib.contextmanager
    def _sending(self) -> Iterator[None]:
        try:
            yield
        except h2.exceptions.ProtocolError as error:
            raise GrpcError(Code.UNAVAILABLE, f"HTTP/2 refused the call: {error!r}") from None
        finally:
            self._has_output.set()

    async def _write(self) -> None:
        with contextlib.suppress(trio.BrokenResourceError):  # The reader sees it too.
            while True:
                if data := self._http.data_to_send():
                    await self._stream.send_all(data)
                await self._has_output.wait()

    async def _read(self) -> str:
        try:
            async for data in self._stream:
                for event in self._http.receive_data(bytes(data)):
                    if isinstance(event, h2.events.ConnectionTerminated):
                        return "the server ended the connection"
                    self._handle(event)
                self._has_output.set()
        except trio.BrokenResourceError:
            pass
        except h2.exceptions.ProtocolError as error:
            return f"the server does not speak HTTP/2: {error!r:.200}"
        return "the server closed the connection"

    def _handle(self, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.WindowUpdated | h2.events.RemoteSettingsChanged):
            one = self._calls.get(getattr(event, "stream_id", 0))
            for sender in [one] if one else self._calls.values():
                sender._changes.announce()
        elif call := self._calls.get(getattr(event, "stream_id", 0)):
            call._handle(event)


class Call:
    """One call in progress. One task may send while another receives."""

    def __init__(self, channel: Channel, stream_id: int, method: Method) -> None:
        self._channel, self._http = channel, channel._http
        self._id, self._method = stream_id, method
        self._headers: dict[bytes, bytes] = {}
        self._chunks = deque[tuple[bytes, int]]()  # Each with what it took of the window.
        self._buffer = bytearray()
        self._changes = Changes()
        self._has_ended = False
        self._error: GrpcError | None = None
        self._send_lock = trio.Lock()

    async def send(self, *, is_last: bool = False, **fields: object) -> None:
        """Send a request with these fields. If the call has ended, `receive` says why."""
        body = self._method.request(**fields).SerializeToString()
        data = memoryview(_PREFIX.pack(0, len(body)) + body)
        async with self._send_lock:
            while data and not self._has_ended:
                with self._channel._sending():
                    window = self._http.local_flow_control_window(self._id)
                    length = min(len(data), window, self._http.max_outbound_frame_size)
                    if length > 0:
                        piece, data = bytes(data[:length]), data[length:]
                        self._http.send_data(self._id, piece, end_stream=is_last and not data)
                if length <= 0:
                    await self._changes.wait()

    async def receive(self) -> Message | None:
        """Give the next reply, or None once the call has ended well."""
        await trio.lowlevel.checkpoint()
        while (message := self._take_message()) is None:
            if self._chunks:
                data, length = self._chunks.popleft()
                self._buffer += data
                with contextlib.suppress(GrpcError), self._channel._sending():
                    self._http.acknowledge_received_data(length, self._id)
            elif not self._has_ended:
                await self._changes.wait()
            elif self._error or self._buffer:
                raise self._error or self._nonsense("its reply is cut short")
            else:
                break
        return message

    def _take_message(self) -> Message | None:
        if len(self._buffer) < _PREFIX.size:
            return None
        is_compressed, length = _PREFIX.unpack_from(self._buffer)
        if is_compressed or length > MAX_MESSAGE_BYTES:
            raise self._nonsense(f"its reply is compressed, or over {MAX_MESSAGE_BYTES >> 20} MB")
        if len(self._buffer) < (end := _PREFIX.size + length):
            return None
        body = bytes(self._buffer[_PREFIX.size : end])
        del self._buffer[:end]
        try:
            return self._method.reply.FromString(body)
        except DecodeError:
            raise self._nonsense("its reply cannot be decoded") from None

    def _nonsense(self, why: str) -> GrpcError:
        return GrpcError(Code.INTERNAL, f"{self._method.path.rpartition('/')[2]}: {why}")

    def _handle(self, event: h2.events.Event) -> None:
        match event:
            case h2.events.ResponseReceived() | h2.events.TrailersReceived():
                self._headers.update((bytes(key), bytes(value)) for key, value in event.headers)
            case h2.events.DataReceived():
                self._chunks.append((event.data, event.flow_controlled_length))
                self._changes.announce()
            case h2.events.StreamEnded():
                self._end(self._status())
            case h2.events.StreamReset():
                self._end(self._nonsense("the server reset the call"))

    def _status(self) -> GrpcError | None:
        code = self._headers.get(b"grpc-status", b"")
        if not (code.isdigit() and len(code) < 4):
            return self._nonsense("its reply has no gRPC status")
        if not int(code):
            return None
        details = {}
        with contextlib.suppress(binascii.Error, DecodeError):
            status = base64.b64decode(self._headers.get(b"grpc-status-details-bin", b"") + b"==")
            for detail in _STATUS.FromString(status).details:
                details[detail.type.rpartition(".")[2]] = detail.value
        return GrpcError(int(code), unquote(self._headers.get(b"grpc-message", b"")), details)

    def _end(self, error: GrpcError | None) -> None:
        if not self._has_ended:
            self._has_ended, self._error = True, error
            self._changes.announce()
