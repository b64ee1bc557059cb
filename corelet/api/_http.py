"""What every route needs to read a request and to answer it."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec
import trio
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from corelet.model import quote

MAX_BODY_BYTES = 8 << 20
MAX_NESTING = 100


class ApiError(HTTPException):
    """An error that the caller gets as a plain-text reply with this status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message


def denied(why: str) -> ApiError:
    return ApiError(403, f"Permission denied: {why}.")  # Nomad's clients look for the first words.


def json_response(data: object, *, index: int | None = None) -> Response:
    headers = {}
    if index is not None:
        headers = {
            "X-Nomad-Index": str(index),
            "X-Nomad-KnownLeader": "true",
            "X-Nomad-LastContact": "0",
        }
    return Response(msgspec.json.encode(data), headers=headers, media_type="application/json")


async def read_json(request: Request) -> Any:
    """Give the request's body, or None if it is empty."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise body_too_large(MAX_BODY_BYTES)
    return decode_json(bytes(body), "the request's body") if body.strip() else None


def body_too_large(limit_bytes: int) -> ApiError:
    return ApiError(413, f"cannot read the request: its body is over {limit_bytes} bytes")


def decode_json(text: bytes, what: str) -> Any:
    too_deep = ApiError(400, f"cannot read {what}: it is nested over {MAX_NESTING} levels deep")
    try:
        data = msgspec.json.decode(text.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"cannot read {what}: {error}") from None
    level = [data]
    for _ in range(MAX_NESTING + 1):
        nested = [value for value in level if isinstance(value, dict | list)]
        if not nested:
            return data
        contents = (value.values() if isinstance(value, dict) else value for value in nested)
        level = list(itertools.chain.from_iterable(contents))
    raise too_deep


def flag(request: HTTPConnection, name: str) -> bool:
    """Read a query parameter in any of Go's spellings of a boolean. It is false if absent."""
    text = request.query_params.get(name, "")
    if text.lower() not in ("", "0", "f", "false", "1", "t", "true"):
        raise ApiError(400, f"cannot read the parameter {name}={quote(text)}: write true or false")
    return text.lower() in ("1", "t", "true")


@contextlib.asynccontextmanager
async def until_disconnect(request: Request) -> AsyncIterator[None]:
    """Cancel the block when the caller leaves, and then end the request with an `ApiError`.

    Read the body first: what is left of it is discarded. Such blocks begin one at each turn of
    the event loop, so that short requests pass a crowd of them.
    """

    async def cancel_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        block.cancel()

    async with request.scope["turnstile"]:
        pass
    with unwrap_single_error():
        async with trio.open_nursery() as nursery:
            with trio.CancelScope() as block:
                nursery.start_soon(cancel_on_disconnect)
                yield
            nursery.cancel_scope.cancel()
    if block.cancelled_caught:
        raise ApiError(499, "the caller has left")


@contextlib.contextmanager
def unwrap_single_error() -> Iterator[None]:
    """Raise a nursery's only error as itself, so that its usual handler sees it."""
    try:
        yield
    except ExceptionGroup as group:
        error: Exception = group
        while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from error.__cause__
