"""Routes that save and restore a snapshot."""

import base64
import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import structlog
import trio
from starlette.responses import Response
from starlette.routing import BaseRoute

from corelet.api._http import json_response
from corelet.api._rules import MANAGEMENT, on_operator
from corelet.api.server._routing import READ, WRITE, ApiCall, Endpoint
from corelet.scheduler import Scheduler
from corelet.store import Store

if TYPE_CHECKING:
    from corelet.scheduler.backup import Backup, Part

log = structlog.get_logger()


def snapshot_routes(scheduler: Scheduler, store: Store, parts: Sequence["Part"]) -> list[BaseRoute]:
    """Make the routes. `parts` own the records that a snapshot holds beside the scheduler's."""
    one_at_a_time = trio.Lock()  # Each holds a whole snapshot in memory.

    async def load() -> "Backup":
        module = await trio.to_thread.run_sync(importlib.import_module, "corelet.scheduler.backup")
        backup: Backup = module.Backup(scheduler, store, parts)
        return backup

    async def save(call: ApiCall) -> Response:
        import hashlib  # Late, since it loads OpenSSL.

        async with one_at_a_time:
            data = await (await load()).save()
        digest = (await trio.to_thread.run_sync(hashlib.sha256, data)).digest()
        log.info("saved a snapshot", size_bytes=len(data))
        headers = {
            "Digest": f"sha-256={base64.b64encode(digest).decode()}",
            "X-Nomad-Index": str(call.state.index),
        }
        return Response(data, headers=headers, media_type="application/x-gzip")

    async def restore(call: ApiCall) -> Response:
        async with one_at_a_time:
            await (await load()).restore(await call.request.body())
        log.info("restored a snapshot", jobs=len(call.state.list_jobs()))
        return json_response(None, index=call.state.index)

    endpoints = (
        Endpoint("/operator/snapshot", READ, save, needs=on_operator("snapshot-save")),
        Endpoint("/operator/snapshot", WRITE, restore, needs=MANAGEMENT),
    )
    return [endpoint.bind(scheduler) for endpoint in endpoints]
