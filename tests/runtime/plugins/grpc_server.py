"""A small gRPC server for one connection. A handler gets a `ServerCall`, and may misbehave."""

import contextlib
import math
import struct

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import trio

from corelet.concurrency import Changes, Wakeup


class ServerCall:
    def __init__(self, server, stream_id):
        self._server, self._id = server, stream_id
        self.incoming, self._received = trio.open_memory_channel(math.inf)
        self.scope, self._buffer = trio.CancelScope(), b""

    async def receive(self, cls):
        while len(self._buffer) < 5 or len(self._buffer) < (end := self._end()):
            self._buffer += await self._received.receive()
        body, self._buffer = self._buffer[5:end], self._buffer[end:]
        return cls.FromString(body)

    def _end(self):
        return 5 + int.from_bytes(self._buffer[1:5])

    async def send(self, message):
        body = message.SerializeToString()
        await self.send_raw(struct.pack(">BI", 0, len(body)) + body)

    async def send_raw(self, data):
        http = self._server.http
        while data:
            await self._server.window.wait_until(lambda: http.local_flow_control_window(self._id))
            length = min(http.local_flow_control_window(self._id), http.max_outbound_frame_size)
            http.send_data(self._id, data[:length])
            data = data[length:]
            self._server.has_output.set()


class Server:
    """`handle(path, call)` returns the trailers, or None for success."""

    def __init__(self, stream, handle):
        self.http = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        self.window, self.has_output = Changes(), Wakeup()
        self._stream, self._handle, self._calls = stream, handle, {}

    async def serve(self):
        self.http.initiate_connection()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._write)
            with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                async for data in self._stream:
                    for event in self.http.receive_data(bytes(data)):
                        self._on(event, nursery)
                    self.window.announce()
                    self.has_output.set()
            nursery.cancel_scope.cancel()

    def _on(self, event, nursery):
        match event:
            case h2.events.RequestReceived():
                call = self._calls[event.stream_id] = ServerCall(self, event.stream_id)
                path = dict(event.headers)[b":path"].decode()
                nursery.start_soon(self._answer, event.stream_id, path, call)
            case h2.events.DataReceived():
                self.http.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                self._calls[event.stream_id].incoming.send_nowait(event.data)
            case h2.events.StreamReset():
                self._calls[event.stream_id].scope.cancel()

    async def _answer(self, stream_id, path, call):
        with call.scope, contextlib.suppress(h2.exceptions.ProtocolError):
            self.http.send_headers(stream_id, [(":status", "200")])
            trailers = await self._handle(path, call) or {"grpc-status": "0"}
            self.http.send_headers(stream_id, list(trailers.items()), end_stream=True)
            self.has_output.set()

    async def _write(self):
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            while True:
                await self._stream.send_all(self.http.data_to_send())
                await self.has_output.wait()
