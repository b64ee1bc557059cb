"""`alloc exec`: a command's input and output as JSON messages on a websocket."""

from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
import trio
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from corelet.api._http import ApiError, flag, lone_errors
from corelet.drivers import DriverError, ExecSession
from corelet.runtime.operations import (
    ExecInput,
    ExecOutput,
    Operations,
    Resize,
    exec_output_to_json,
    exit_to_json,
    relay,
)

_BAD_MESSAGE, _FAILED = 1007, 1011
_MAX_REASON_BYTES = 123
_CLOSE_PATIENCE_S = 5

_Length = Annotated[int, msgspec.Meta(ge=0, le=0xFFFF)]


class _Stdin(msgspec.Struct):
    data: bytes | None = None
    close: bool = False


class _Size(msgspec.Struct):
    height: _Length = 0
    width: _Length = 0


class _Message(msgspec.Struct):
    """An empty one is a heartbeat."""

    stdin: _Stdin | None = None
    tty_size: _Size | None = None


async def serve_exec(operations: Operations, websocket: WebSocket) -> None:
    query = websocket.query_params
    if query.get("action") or flag(websocket, "ws_handshake"):
        raise ApiError(400, "cannot use action or ws_handshake: give a command, and send headers")
    try:
        argv = msgspec.json.decode(query.get("command", ""), type=list[str])
    except msgspec.DecodeError:
        raise ApiError(400, "cannot read the command: write a JSON list of strings") from None
    alloc_id, task = websocket.path_params["id"], query.get("task", "")
    # The command starts first, so that a refusal is an HTTP reply, which has room for its reason.
    async with operations.exec(alloc_id, task, argv, tty=flag(websocket, "tty")) as session:
        await websocket.accept()
        code, reason = await _converse(session, websocket)
    await close_gently(websocket, code, reason)


async def close_gently(websocket: WebSocket, code: int, reason: str) -> None:
    if websocket.client_state is WebSocketState.DISCONNECTED:
        return
    await websocket.close(code, reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore"))
    # Hanging up on unread input would reset the connection, and lose the last of the output.
    with trio.move_on_after(_CLOSE_PATIENCE_S):
        while (await websocket.receive())["type"] != "websocket.disconnect":
            pass


async def _converse(session: ExecSession, websocket: WebSocket) -> tuple[int, str]:
    async def send_output(output: ExecOutput) -> None:
        await websocket.send_text(exec_output_to_json(output).decode())

    try:
        with lone_errors():
            exit_code = await relay(session, _Inputs(websocket), send_output)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        return _BAD_MESSAGE, f"cannot read the message: {error}"
    except DriverError as error:
        return _FAILED, str(error)
    await websocket.send_text(exit_to_json(exit_code).decode())
    return 1000, ""


class _Inputs(AsyncIterator[ExecInput]):
    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket
        self._ready: list[ExecInput] = []

    async def __anext__(self) -> ExecInput:
        while not self._ready:
            event = await self._websocket.receive()
            if event["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            text = event.get("text") or event.get("bytes") or b""
            message = msgspec.json.decode(text, type=_Message)
            if size := message.tty_size:
                self._ready.append(Resize(rows=size.height, columns=size.width))
            if message.stdin and message.stdin.data:
                self._ready.append(message.stdin.data)
            if message.stdin and message.stdin.close:
                self._ready.append("close")
        return self._ready.pop(0)
