"""Routes for node pools."""

from functools import partial
from typing import Any

import msgspec
from starlette.responses import Response

from corelet.api._http import ApiError, flag, json_response
from corelet.api._rules import ANY_CALLER, NODE_READ, in_namespace, on_node_pool
from corelet.api.server._job_reads import job_list
from corelet.api.server._listing import LISTING, page
from corelet.api.server._routing import DELETE, READ, WRITE, ApiCall, Endpoint, refuse_if_set
from corelet.api.server._wire.nodes import node_pool, node_stub
from corelet.model import quote
from corelet.scheduler import DeleteNodePool, PutNodePool

_READ, _WRITE = on_node_pool("read"), on_node_pool("write")
_SEE_JOB = in_namespace("list-jobs", "read-job")


class _Pool(msgspec.Struct, rename="pascal", forbid_unknown_fields=True):
    name: str = ""
    description: str = ""
    meta: dict[str, str] | None = None
    scheduler_configuration: Any = None
    node_identity_ttl: Any = msgspec.field(default=None, name="NodeIdentityTTL")
    # Sent back by clients that read it first.
    create_index: int = 0
    modify_index: int = 0


async def _list(call: ApiCall) -> Response:
    table = call.state.node_pools
    index = await call.block(lambda: table.index)
    seen = (pool for pool in table.values() if call.permissions.allows_node_pool(pool.name, "read"))
    found = [pool for pool in seen if pool.name.startswith(call.text("prefix"))]
    return await page(call, found, lambda pool: pool.name, node_pool, index)


async def _read(call: ApiCall) -> Response:
    index = await call.block(lambda: call.state.node_pools.index)
    return json_response(node_pool(call.state.node_pool(call.id)), index=index)


async def _put(call: ApiCall) -> Response:
    body = await call.body(_Pool)
    name = call.request.path_params.get("id", body.name)
    call.guard.demand(_WRITE, "*", name)
    refuse_if_set(
        SchedulerConfiguration=body.scheduler_configuration, NodeIdentityTTL=body.node_identity_ttl
    )
    if body.name not in ("", name):
        raise ApiError(400, f"cannot use Name {quote(body.name)}: the path names {quote(name)}")
    index = await call.scheduler.change_node(PutNodePool(name, body.description, body.meta or {}))
    return json_response(None, index=index)


async def _delete(call: ApiCall) -> Response:
    return json_response(None, index=await call.scheduler.change_node(DeleteNodePool(call.id)))


async def _nodes(call: ApiCall) -> Response:
    call.demand("*", NODE_READ)
    state, settings = call.state, call.scheduler.settings
    resources, with_os = flag(call.request, "resources"), flag(call.request, "os")
    index = await call.block(lambda: max(state.node.modify_index, state.node_pools.index))
    found = [state.node] if state.node_pool(call.id).name in ("all", call.node.node_pool) else []
    stub = partial(node_stub, settings=settings, with_resources=resources, with_os=with_os)
    return await page(call, found, lambda view: view.node.id, stub, index)


async def _jobs(call: ApiCall) -> Response:
    name = call.state.node_pool(call.id).name
    return await job_list(
        call,
        lambda view: (
            view.version.job.node_pool == name and call.sees(view.record.namespace, _SEE_JOB)
        ),
    )


ENDPOINTS = (
    Endpoint("/node/pools", READ, _list, LISTING, needs=ANY_CALLER),
    Endpoint("/node/pools", WRITE, _put, needs=_WRITE),
    Endpoint("/node/pool/{id}", READ, _read, needs=_READ),
    Endpoint("/node/pool/{id}", WRITE, _put, needs=_WRITE),
    Endpoint("/node/pool/{id}", DELETE, _delete, needs=on_node_pool("delete")),
    Endpoint("/node/pool/{id}/nodes", READ, _nodes, (*LISTING, "resources", "os"), needs=_READ),
    Endpoint("/node/pool/{id}/jobs", READ, _jobs, (*LISTING, "meta"), needs=_READ),
)
