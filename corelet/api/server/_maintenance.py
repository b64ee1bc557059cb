"""Routes that drain the node, open or close it to new allocations, and change its meta."""

from typing import Annotated, Literal

import msgspec
from starlette.responses import Response

from corelet.api._http import ApiError, json_response
from corelet.api._rules import NODE_READ, NODE_WRITE
from corelet.api.server._cluster import check_node
from corelet.api.server._routing import READ, WRITE, ApiBody, ApiCall, Endpoint
from corelet.model import quote
from corelet.scheduler import CancelDrain, SetEligibility, StartDrain

MAX_DRAIN_META_BYTES = 16 << 10
MAX_DEADLINE_NS = 10 * 365 * 86_400 * 10**9


class _AboutNode(ApiBody, kw_only=True):
    node_id: str = msgspec.field(default="", name="NodeID")


class _DrainSpec(msgspec.Struct, rename="pascal", forbid_unknown_fields=True):
    deadline: Annotated[int, msgspec.Meta(ge=-MAX_DEADLINE_NS, le=MAX_DEADLINE_NS)] = 0
    ignore_system_jobs: bool = False


class _Drain(_AboutNode):
    drain_spec: _DrainSpec | None = None
    mark_eligible: bool = False
    meta: dict[str, str] = {}  # noqa: RUF012 - msgspec copies it.


class _Eligibility(_AboutNode):
    eligibility: Literal["eligible", "ineligible"]


class _Meta(_AboutNode):
    meta: dict[str, str | None] = {}  # noqa: RUF012 - msgspec copies it.


def _check_named(call: ApiCall, node_id: str) -> None:
    if node_id not in ("", call.node.id):
        raise ApiError(404, f"cannot find node {quote(node_id)}: this is {call.node.id}")


def _changed(call: ApiCall, index: int) -> Response:
    reply = {"NodeModifyIndex": call.state.node.modify_index, "EvalIDs": None, "EvalCreateIndex": 0}
    return json_response(reply | {"Index": index}, index=index)


async def _drain(call: ApiCall) -> Response:
    body = await call.body(_Drain)
    check_node(call)
    _check_named(call, body.node_id)
    if len(msgspec.json.encode(body.meta)) > MAX_DRAIN_META_BYTES:
        raise ApiError(400, f"cannot keep over {MAX_DRAIN_META_BYTES} bytes of a drain's Meta")
    change: StartDrain | CancelDrain
    if spec := body.drain_spec:
        change = StartDrain(
            deadline_ns=spec.deadline, ignores_system_jobs=spec.ignore_system_jobs, meta=body.meta
        )
    else:
        change = CancelDrain(makes_eligible=body.mark_eligible, meta=body.meta)
    return _changed(call, await call.scheduler.change_node(change))


async def _set_eligibility(call: ApiCall) -> Response:
    body = await call.body(_Eligibility)
    check_node(call)
    _check_named(call, body.node_id)
    change = SetEligibility(body.eligibility == "eligible")
    return _changed(call, await call.scheduler.change_node(change))


async def _read_meta(call: ApiCall) -> Response:
    _check_named(call, call.text("node_id"))
    return json_response(call.scheduler.node_meta.to_wire(), index=call.state.index)


async def _apply_meta(call: ApiCall) -> Response:
    body = await call.body(_Meta)
    for node_id in (body.node_id, call.text("node_id")):
        _check_named(call, node_id)
    await call.scheduler.node_meta.apply(body.meta)
    return await _read_meta(call)


ENDPOINTS = (
    Endpoint("/node/{id}/drain", WRITE, _drain, needs=NODE_WRITE),
    Endpoint("/node/{id}/eligibility", WRITE, _set_eligibility, needs=NODE_WRITE),
    Endpoint("/client/metadata", READ, _read_meta, ("node_id",), needs=NODE_READ),
    Endpoint("/client/metadata", WRITE, _apply_meta, ("node_id",), needs=NODE_WRITE),
)
