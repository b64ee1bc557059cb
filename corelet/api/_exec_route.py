"""`alloc exec`: a command's input and output as JSON messages on a websocket."""

from collections.abc import Sequence

import msgspec
import trio
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from corelet.api._guard import Guard
from corelet.api._http import ApiError, denied, flag, unwrap_single_error
from corelet.drivers import DriverError, ExecSession
from corelet.model import Allocation, quote
from corelet.runtime.operations import (
    ExecInputs,
    ExecMessage,
    ExecOutput,
    Operations,
    exec_output_to_json,
    exit_to_json,
    relay,
)

_BAD_MESSAGE, _FAILED = 1007, 1011
_MAX_REASON_BYTES = 123
_CLOSE_TIMEOUT_S = 5


async def serve_exec(operations: Operations, websocket: WebSocket, alloc_id: str) -> None:
    if flag(websocket, "ws_handshake"):
        raise ApiError(400, "cannot use ws_handshake: send the token in a header")
    alloc, task = operations.allocation(alloc_id), websocket.query_params.get("task", "")
    argv, namespace = _command(alloc, task, websocket), alloc.job.namespace
    may_enter_host = Guard.of(websocket).permissions.allows_namespace(namespace, "alloc-node-exec")
    if not may_enter_host and operations.sees_host_files(alloc_id, task):
        raise denied(
            f"the token needs alloc-node-exec, as task {quote(task)} sees the host's files"
        )
    # The command starts first, so that a refusal is an HTTP reply, which has room for its reason.
    async with operations.exec(alloc_id, task, argv, tty=flag(websocket, "tty")) as session:
        await websocket.accept()
        code, reason = await _relay_session(session, websocket)
    await close_gracefully(websocket, code, reason)


def _command(alloc: Allocation, task: str, websocket: WebSocket) -> Sequence[str]:
    if name := websocket.query_params.get("action"):
        if argv := alloc.action(task, name):
            return argv
        raise ApiError(404, f"cannot find the action {quote(name)} in the task {quote(task)}")
    try:
        return msgspec.json.decode(websocket.query_params.get("command", ""), type=list[str])
    except msgspec.DecodeError:
        raise ApiError(400, "cannot read the command: write a JSON list of strings") from None


async def close_gracefully(websocket: WebSocket, code: int, reason: str) -> None:
    if websocket.client_state is WebSocketState.DISCONNECTED:
        return
    await websocket.close(code, reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore"))
    # Hanging up on unread input would reset the connection, and lose the last of the output.
    with trio.move_on_after(_CLOSE_TIMEOUT_S):
        while (await websocket.receive())["type"] != "websocket.disconnect":
            pass


async def _relay_session(session: ExecSession, websocket: WebSocket) -> tuple[int, str]:
    """Relay a command until it ends, and give the code and reason for closing the websocket."""

    async def receive() -> ExecMessage:
        event = await websocket.receive()
        if event["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        return msgspec.json.decode(event.get("text") or event.get("bytes") or b"", type=ExecMessage)

    async def send_output(output: ExecOutput) -> None:
        await websocket.send_text(exec_output_to_json(output).decode())

    try:
        with unwrap_single_error():
            exit_code = await relay(session, ExecInputs(receive), send_output)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        return _BAD_MESSAGE, f"cannot read the message: {error}"
    except DriverError as error:
        return _FAILED, str(error)
    await websocket.send_text(exit_to_json(exit_code).decode())
    return 1000, ""
