"""The calls that stream: logs, files and exec. Each message that they send is one `Payload`."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import structlog
import trio

from corelet.cluster.calls._arguments import CallArguments, read
from corelet.cluster.rpc import MessageStream, bytes_from_wire
from corelet.drivers import ExecSession
from corelet.model import Allocation, quote
from corelet.runtime.operations import (
    ExecInputs,
    ExecMessage,
    ExecOutput,
    Frame,
    Frames,
    OperationError,
    Operations,
    exec_output_to_json,
    exit_to_json,
    frame_to_json,
    relay,
)

KEEP_ALIVE_S = 2

log = structlog.get_logger()


async def _logs(operations: Operations, request: CallArguments, stream: MessageStream) -> None:
    if not request.log_type:
        raise OperationError("invalid", "cannot read the logs: ask for stdout or stderr")
    source = operations.logs(
        request.alloc_id, request.task, request.log_type, request.position, follow=request.follow
    )
    await _send_frames(source, request, stream)


async def _file(operations: Operations, request: CallArguments, stream: MessageStream) -> None:
    source = operations.read_file(
        request.alloc_id,
        request.path,
        request.position,
        limit_bytes=max(request.limit, 0),
        follow=request.follow,
    )
    await _send_frames(source, request, stream)


async def _send_frames(
    source: AbstractAsyncContextManager[Frames], request: CallArguments, stream: MessageStream
) -> None:
    async def send(frame: Frame) -> None:
        await stream.send({"Payload": frame.data if request.plain_text else frame_to_json(frame)})

    async with source as frames:
        if request.follow:  # A server holds back its HTTP headers until there is a payload.
            await send(Frame())
        async for frame in frames:
            await send(frame)


async def _exec(operations: Operations, request: CallArguments, stream: MessageStream) -> None:
    alloc = operations.allocation(request.alloc_id)
    argv = _action(alloc, request) if request.action else request.cmd
    async with operations.exec(alloc.id, request.task, argv, tty=request.tty) as session:
        log.info("running a user's command", alloc=alloc.id, task=request.task, program=argv[0])
        exit_code = await _relay_session(session, stream)
    await stream.send({"Payload": exit_to_json(exit_code)})


def _action(alloc: Allocation, request: CallArguments) -> Sequence[str]:
    if request.job_id in ("", alloc.job.id) and (
        argv := alloc.action(request.task, request.action)
    ):
        return argv
    raise OperationError(
        "missing",
        f"cannot find action {quote(request.action)} in task {quote(request.task)} of job "
        f"{quote(request.job_id or alloc.job.id)} in allocation {alloc.id}",
    )


async def _relay_session(session: ExecSession, stream: MessageStream) -> int:
    has_exited = trio.Event()

    async def receive() -> ExecMessage:
        return read(_as_in_http(await stream.receive()), ExecMessage)

    async def send(output: ExecOutput) -> None:
        await stream.send({"Payload": exec_output_to_json(output)})

    async def keep_alive() -> None:
        """Send empty messages: a server may notice that its user has left only as it writes."""
        while not has_exited.is_set():
            with trio.move_on_after(KEEP_ALIVE_S) as quiet:
                await has_exited.wait()
            if quiet.cancelled_caught:
                await stream.send({"Payload": b"{}"})

    async with trio.open_nursery() as nursery:
        nursery.start_soon(keep_alive)
        exit_code = await relay(session, ExecInputs(receive), send)
        has_exited.set()  # Cancelling could leave half a message before the exit code.
    return exit_code


def _as_in_http(value: Any) -> Any:
    """Give an exec message the HTTP API's keys, and its data as bytes."""
    if isinstance(value, dict):
        return {
            "tty_size" if key == "TtySize" else str(key).lower(): _as_in_http(item)
            for key, item in value.items()
        }
    return bytes_from_wire(value) if isinstance(value, str) else value


_Handler = Callable[[Operations, CallArguments, MessageStream], Awaitable[None]]
STREAMING_METHODS: Mapping[str, _Handler] = {
    "Allocations.Exec": _exec,
    "FileSystem.Logs": _logs,
    "FileSystem.Stream": _file,
}
