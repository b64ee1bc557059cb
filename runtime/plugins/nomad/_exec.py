"""A command inside a plugin's task, as an `ExecSession`."""

import contextlib
from collections.abc import Sequence

import trio

from corelet.drivers import DriverError
from corelet.runtime.plugins.grpc import Call, Channel, Code, GrpcError, Message
from corelet.runtime.plugins.nomad import _protocol as protocol
from corelet.terminal import one_line

_BUFFERED_CHUNKS = 16
_WHOLE_COMMAND_S = 24 * 3600  # The plugin needs a limit. The caller has its own.
_NO_STREAMING = "driver does not support exec"  # What Nomad's plugin library answers.


class _Output(trio.abc.ReceiveStream):
    def __init__(self) -> None:
        self.sender, self._chunks = trio.open_memory_channel[bytes](_BUFFERED_CHUNKS)
        self._rest = b""

    async def put(self, data: bytes) -> None:
        if data:
            with contextlib.suppress(trio.BrokenResourceError):  # Nobody wants it.
                await self.sender.send(data)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        with contextlib.suppress(trio.EndOfChannel):
            self._rest = self._rest or await self._chunks.receive()
        data = self._rest[:max_bytes]
        self._rest = self._rest[len(data) :]
        return data

    async def aclose(self) -> None:
        await self._chunks.aclose()


class _Input(trio.abc.SendStream):
    def __init__(self, call: Call) -> None:
        self._call = call

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self.send(stdin={"data": bytes(data)})

    async def send(self, **fields: object) -> None:
        with contextlib.suppress(GrpcError):  # `wait` reports it.
            await self._call.send(is_last=False, **fields)

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        await self.send(stdin={"close": True})


class PluginExecSession:
    """`relay` must run beside its user."""

    def __init__(self, channel: Channel, call: Call, task_id: str, argv: Sequence[str]) -> None:
        self.stdin, self.stdout, self.stderr = _Input(call), _Output(), _Output()
        self._channel, self._call = channel, call
        self._command = {"id": task_id, "argv": argv}
        self._ended = trio.Event()
        self._exit: Message | None = None
        self._why = "the plugin did not say how it ended"
        self._relaying = trio.CancelScope()

    async def begin(self, *, tty: bool) -> None:
        await self.stdin.send(setup={**self._command, "tty": tty})

    async def relay(self, tty: bool) -> None:
        with self._relaying, self.stdout.sender, self.stderr.sender:
            try:
                await self._relay_either_way(tty)
            except GrpcError as error:
                self._why = one_line(str(error)[:500])
        self._ended.set()

    async def _relay_either_way(self, tty: bool) -> None:
        try:
            while (output := await self._call.receive()) is not None:
                await self.stdout.put(output.stdout.data)
                await self.stderr.put(output.stderr.data)
                if output.has_exited:
                    self._exit = output.exit
                    return
        except GrpcError as error:
            if tty or not (error.code == Code.UNIMPLEMENTED or _NO_STREAMING in str(error)):
                raise
            # Such a plugin takes no input, and gives all the output at the end.
            limit = {"seconds": _WHOLE_COMMAND_S}
            result = await self._channel.call(protocol.EXEC_TASK, **self._command, timeout=limit)
            await self.stdout.put(result.stdout)
            await self.stderr.put(result.stderr)
            self._exit = result.exit

    async def resize(self, *, rows: int, columns: int) -> None:
        rows, columns = (min(max(length, 0), 0xFFFF) for length in (rows, columns))
        await self.stdin.send(size={"rows": rows, "columns": columns})

    async def wait(self) -> int:
        await self._ended.wait()
        if self._exit is None:
            raise DriverError(f"cannot run the command in the task: {self._why}")
        return int(self._exit.code or (self._exit.signal and 128 + self._exit.signal))

    def close(self) -> None:
        self._relaying.cancel()
