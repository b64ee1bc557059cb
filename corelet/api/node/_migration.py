"""Hands an allocation's disk to the node of its successor."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import Receive, Scope, Send

from corelet.api._access import given_token
from corelet.api._guard import ApiRoute
from corelet.api._http import ApiError, denied, until_disconnect
from corelet.api._rules import PUBLIC
from corelet.model import Allocation
from corelet.runtime.operations import OperationError, Operations

_READERS = 4


def migration_routes(
    operations: Operations, allocs_dir: Path, is_token_for: Callable[[str, str], bool]
) -> list[BaseRoute]:
    """Make the route. It takes only the token that servers make for that allocation's migration."""
    threads = trio.CapacityLimiter(_READERS)

    async def snapshot(request: Request) -> Response:
        alloc_id = request.path_params["id"]
        if not is_token_for(alloc_id, given_token(request.headers)):
            raise denied("only the node of the allocation's successor may copy its disk")
        request.scope["state"]["connection"].admit()  # Or it would soon be closed.
        try:
            alloc = operations.allocation(alloc_id)
        except OperationError as error:
            raise ApiError(error.http_status, str(error)) from None
        return _Archive(allocs_dir / alloc.id, alloc, threads)

    return [ApiRoute("/v1/client/allocation/{id}/snapshot", snapshot, needs=PUBLIC)]


class _Archive(Response):
    def __init__(self, directory: Path, alloc: Allocation, threads: trio.CapacityLimiter) -> None:
        self._directory, self._alloc, self._threads = directory, alloc, threads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from corelet.hooks.storage.disk_archive import pack  # A lone host never needs it.

        headers = [(b"content-type", b"application/x-tar")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        with contextlib.closing(pack(self._directory, self._alloc)) as chunks:
            async with until_disconnect(Request(scope, receive)):
                while data := await trio.to_thread.run_sync(
                    lambda: next(chunks, b""), limiter=self._threads
                ):
                    await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body"})
