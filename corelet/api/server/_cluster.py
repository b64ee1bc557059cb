"""Routes for the cluster, which is this one node: itself, namespaces, search and settings."""

from collections.abc import Callable
from typing import Any

import msgspec
from starlette.responses import Response

from corelet.api._http import ApiError, flag, json_response
from corelet.api.server import _wire
from corelet.api.server._listing import LISTING, page
from corelet.api.server._routing import (
    DELETE,
    READ,
    WRITE,
    Body,
    Call,
    Endpoint,
    Handler,
    query_meta,
    refuse_if_set,
    render,
)
from corelet.api.server._scheduler_configuration import read_configuration, write_configuration
from corelet.model import quote

MAX_MATCHES = 20
_NOT_HERE = ("host_volumes", "plugins", "scaling_policy", "volumes")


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


async def _nodes(call: Call) -> Response:
    state, settings = call.state, call.scheduler.settings
    with_resources, with_os = flag(call.request, "resources"), flag(call.request, "os")
    index = await call.block(lambda: state.node.modify_index)
    return await page(
        call,
        [state.node] if state.node.node.id.startswith(call.text("prefix")) else [],
        token=lambda one: one.node.id,
        to_wire=lambda one: _wire.node_stub(
            one, settings, with_resources=with_resources, with_os=with_os
        ),
        index=index,
    )


def _check_node(call: Call) -> None:
    if call.id != call.state.node.node.id:
        raise ApiError(404, f"node not found: the only node is {call.state.node.node.id}")


async def _node(call: Call) -> Response:
    _check_node(call)
    index = await call.block(lambda: call.state.node.modify_index)
    return json_response(_wire.node(call.state.node, call.scheduler.settings), index=index)


async def _node_allocs(call: Call) -> Response:
    _check_node(call)
    state = call.state
    index = await call.block(lambda: max(state.allocs.index, state.jobs.index))
    found, node = state.list_allocs(), state.node.node
    return await render(lambda: _wire.allocations(found, node), index)


async def _namespaces(call: Call) -> Response:
    table = call.state.namespaces
    index = await call.block(lambda: table.index)
    found = [one for one in table.values() if one.name.startswith(call.text("prefix"))]
    return await page(call, found, token=lambda one: one.name, to_wire=_wire.namespace, index=index)


async def _namespace(call: Call) -> Response:
    table = call.state.namespaces
    index = await call.block(lambda: table.index)
    if call.id not in table:
        raise ApiError(404, f"namespace not found: there is none named {quote(call.id)}")
    return json_response(_wire.namespace(table[call.id]), index=index)


async def _put_namespace(call: Call) -> Response:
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


async def _delete_namespace(call: Call) -> Response:
    await call.scheduler.delete_namespace(call.id)
    return json_response(None, index=call.state.index)


async def _search(call: Call) -> Response:
    body, state = await call.body(_Search), call.state
    names: dict[str, list[str]] = {
        "jobs": [one.record.id for one in state.list_jobs() if call.sees(one.record.namespace)],
        "allocs": [one.record.id for one in state.list_allocs() if call.sees(one.job.namespace)],
        "evals": [one.id for one in state.evals.values() if call.sees(one.namespace)],
        "deployment": [one.id for one in state.deployments.values() if call.sees(one.namespace)],
        "nodes": [state.node.node.id],
        "node_pools": [state.node.node.node_pool],
        "namespaces": list(state.namespaces),
        "vars": [one.path for one in call.scheduler.variables if call.sees(one.namespace)],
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


async def _collect_garbage(call: Call) -> Response:
    await call.body(Body)
    await call.scheduler.collect_garbage()
    return json_response(None, index=call.state.index)


def _unchanging(reply: Callable[[Call], object]) -> Handler:
    async def handler(call: Call) -> Response:
        return json_response(reply(call), index=await call.block(lambda: 1))

    return handler


def _address(call: Call) -> str:
    return call.scheduler.settings.http_address


ENDPOINTS = (
    Endpoint("/nodes", READ, _nodes, (*LISTING, "resources", "os")),
    Endpoint("/node/{id}", READ, _node),
    Endpoint("/node/{id}/allocations", READ, _node_allocs),
    Endpoint("/namespaces", READ, _namespaces, LISTING),
    Endpoint("/namespace", WRITE, _put_namespace),
    Endpoint("/namespace/{id}", READ, _namespace),
    Endpoint("/namespace/{id}", WRITE, _put_namespace),
    Endpoint("/namespace/{id}", DELETE, _delete_namespace),
    Endpoint("/search", WRITE, _search),
    Endpoint("/system/gc", WRITE, _collect_garbage),
    Endpoint("/status/leader", READ, _unchanging(_address)),
    Endpoint("/status/peers", READ, _unchanging(lambda call: [_address(call)])),
    Endpoint("/regions", READ, _unchanging(lambda call: [call.state.node.node.region])),
    Endpoint("/operator/scheduler/configuration", READ, read_configuration),
    Endpoint("/operator/scheduler/configuration", WRITE, write_configuration, ("cas",)),
)
