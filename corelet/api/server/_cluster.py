"""Routes for the cluster, which is this one node: itself, namespaces, search and settings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from starlette.responses import Response

from corelet.api._http import ApiError, flag, json_response
from corelet.api._rules import (
    ANY_CALLER,
    MANAGEMENT,
    NODE_READ,
    OPERATOR_READ,
    OPERATOR_WRITE,
    READ_JOB,
    Rule,
    in_namespace,
)
from corelet.api.server._listing import LISTING, page
from corelet.api.server._routing import (
    DELETE,
    READ,
    WRITE,
    ApiBody,
    ApiCall,
    Endpoint,
    Handler,
    query_meta,
    refuse_if_set,
    render,
)
from corelet.api.server._scaling import visible_policies
from corelet.api.server._scheduler_configuration import read_configuration, write_configuration
from corelet.api.server._variables import visible_variables
from corelet.api.server._wire import nodes
from corelet.api.server._wire.allocs import allocs_in_full
from corelet.api.server._wire.jobs import namespace_to_wire
from corelet.model import quote

MAX_MATCHES = 20
_SEE_NAMESPACE = Rule("a right in the namespace", lambda held, _, name: held.sees_namespace(name))
_SEE_JOB = in_namespace("list-jobs", "read-job")
_NOT_HERE = ("host_volumes", "plugins", "volumes")


class _Namespace(msgspec.Struct, rename="pascal", forbid_unknown_fields=True):
    name: str = ""
    description: str = ""
    meta: dict[str, str] | None = None
    quota: str = ""
    capabilities: Any = None
    node_pool_configuration: Any = None
    vault_configuration: Any = None
    consul_configuration: Any = None
    # Sent back by clients that read it first.
    create_index: int = 0
    modify_index: int = 0


class _Search(msgspec.Struct, rename="pascal"):
    """Nomad's clients put all of their query options in this body too."""

    prefix: str = ""
    context: str = "all"


async def _nodes(call: ApiCall) -> Response:
    state, settings = call.state, call.scheduler.settings
    resources, with_os = flag(call.request, "resources"), flag(call.request, "os")
    index = await call.block(lambda: state.node.modify_index)
    found = [state.node] if call.node.id.startswith(call.text("prefix")) else []
    stub = partial(nodes.node_stub, settings=settings, with_resources=resources, with_os=with_os)
    in_full = partial(nodes.node, settings=settings)
    return await page(call, found, lambda view: view.node.id, stub, index, in_full=in_full)


def check_node(call: ApiCall) -> None:
    if call.id != call.node.id:
        raise ApiError(404, f"node not found: the only node is {call.node.id}")


async def _node(call: ApiCall) -> Response:
    check_node(call)
    index = await call.block(lambda: call.state.node.modify_index)
    return json_response(nodes.node(call.state.node, call.scheduler.settings), index=index)


async def _node_allocs(call: ApiCall) -> Response:
    check_node(call)
    state = call.state
    index = await call.block(lambda: max(state.allocs.index, state.jobs.index))
    allocs, node = state.list_allocs(), call.node
    found = [view for view in allocs if call.guard.allows(READ_JOB, view.job.namespace)]
    return await render(lambda: allocs_in_full(found, node), index)


async def _namespaces(call: ApiCall) -> Response:
    table = call.state.namespaces
    index = await call.block(lambda: table.index)
    seen = (row for row in table.values() if call.permissions.sees_namespace(row.name))
    found = [row for row in seen if row.name.startswith(call.text("prefix"))]
    return await page(call, found, lambda row: row.name, namespace_to_wire, index)


async def _namespace(call: ApiCall) -> Response:
    index = await call.block(lambda: call.state.namespaces.index)
    return json_response(namespace_to_wire(call.state.namespace(call.id)), index=index)


async def _put_namespace(call: ApiCall) -> Response:
    body = await call.body(_Namespace)
    refuse_if_set(
        Quota=body.quota,
        Capabilities=body.capabilities,
        NodePoolConfiguration=body.node_pool_configuration,
        VaultConfiguration=body.vault_configuration,
        ConsulConfiguration=body.consul_configuration,
    )
    name = call.request.path_params.get("id", body.name)
    if body.name not in ("", name):
        raise ApiError(400, f"cannot use Name {quote(body.name)}: the path names {quote(name)}")
    await call.scheduler.put_namespace(name, body.description, body.meta or {})
    return json_response(None, index=call.state.index)


async def _delete_namespace(call: ApiCall) -> Response:
    await call.scheduler.delete_namespace(call.id)
    return json_response(None, index=call.state.index)


async def _search(call: ApiCall) -> Response:
    body, state = await call.body(_Search), call.state
    held = call.permissions
    names: dict[str, list[str]] = {
        "jobs": [
            job.record.id for job in state.list_jobs() if call.sees(job.record.namespace, _SEE_JOB)
        ],
        "allocs": [
            alloc.record.id
            for alloc in state.list_allocs()
            if call.sees(alloc.job.namespace, READ_JOB)
        ],
        "evals": [row.id for row in state.evals.values() if call.sees(row.namespace, READ_JOB)],
        "deployment": [
            row.id for row in state.deployments.values() if call.sees(row.namespace, READ_JOB)
        ],
        "nodes": [call.node.id] if held.allows_node("read") else [],
        "node_pools": [name for name in state.node_pools if held.allows_node_pool(name, "read")],
        "scaling_policy": [policy.id for policy in visible_policies(call)],
        "namespaces": [name for name in state.namespaces if held.sees_namespace(name)],
        "vars": [var.path for var in visible_variables(call)],
    } | {context: [] for context in _NOT_HERE}
    if body.context != "all" and body.context not in names:
        raise ApiError(
            400, f"cannot search {quote(body.context)}: write all, or one of {', '.join(names)}"
        )
    matches = {
        context: sorted(name for name in names[context] if name.startswith(body.prefix))
        for context in (names if body.context == "all" else [body.context])
    }
    reply = query_meta(state.index) | {
        "Matches": {context: found[:MAX_MATCHES] or None for context, found in matches.items()},
        "Truncations": {context: len(found) > MAX_MATCHES for context, found in matches.items()},
    }
    return json_response(reply, index=state.index)


async def _collect_garbage(call: ApiCall) -> Response:
    await call.body(ApiBody)
    await call.scheduler.collect_garbage()
    return json_response(None, index=call.state.index)


def _unchanging(reply: Callable[[ApiCall], object]) -> Handler:
    async def handler(call: ApiCall) -> Response:
        return json_response(reply(call), index=await call.block(lambda: 1))

    return handler


def _address(call: ApiCall) -> str:
    return call.scheduler.settings.http_address


ENDPOINTS = (
    Endpoint("/nodes", READ, _nodes, (*LISTING, "resources", "os"), needs=NODE_READ),
    Endpoint("/node/{id}", READ, _node, needs=NODE_READ),
    Endpoint("/node/{id}/allocations", READ, _node_allocs, needs=NODE_READ),
    Endpoint("/namespaces", READ, _namespaces, LISTING, needs=ANY_CALLER),
    Endpoint("/namespace", WRITE, _put_namespace, needs=MANAGEMENT),
    Endpoint("/namespace/{id}", READ, _namespace, needs=_SEE_NAMESPACE),
    Endpoint("/namespace/{id}", WRITE, _put_namespace, needs=MANAGEMENT),
    Endpoint("/namespace/{id}", DELETE, _delete_namespace, needs=MANAGEMENT),
    Endpoint("/search", WRITE, _search, needs=ANY_CALLER),
    Endpoint("/system/gc", WRITE, _collect_garbage, needs=MANAGEMENT),
    Endpoint("/status/leader", READ, _unchanging(_address), needs=ANY_CALLER),
    Endpoint("/status/peers", READ, _unchanging(lambda call: [_address(call)]), needs=ANY_CALLER),
    Endpoint("/regions", READ, _unchanging(lambda call: [call.node.region]), needs=ANY_CALLER),
    Endpoint("/operator/scheduler/configuration", READ, read_configuration, needs=OPERATOR_READ),
    Endpoint(
        "/operator/scheduler/configuration",
        WRITE,
        write_configuration,
        ("cas",),
        needs=OPERATOR_WRITE,
    ),
)
