"""Routes for deployments."""

import msgspec
from starlette.responses import Response

from corelet.api._http import ApiError, json_response
from corelet.api._rules import READ_JOB, Rule, in_namespace
from corelet.api.server._listing import LISTING, alloc_stubs, oldest_first, page
from corelet.api.server._routing import READ, WRITE, ApiBody, ApiCall, Endpoint
from corelet.api.server._wire.deployments import deployment_to_wire
from corelet.model import quote
from corelet.scheduler import Fail, OperatorCommand, Pause, Promote, SetHealth


class _Change(ApiBody):
    deployment_id: str = msgspec.field(default="", name="DeploymentID")


class _Promote(_Change):
    all: bool = False
    groups: tuple[str, ...] = ()
    promoted_at: int = 0  # The caller's clock. Ours is the one that counts.


class _Pause(_Change):
    pause: bool = False


class _Health(_Change):
    healthy: tuple[str, ...] = msgspec.field(default=(), name="HealthyAllocationIDs")
    unhealthy: tuple[str, ...] = msgspec.field(default=(), name="UnhealthyAllocationIDs")


async def _list(call: ApiCall) -> Response:
    table, prefix = call.state.deployments, call.text("prefix")
    index = await call.block(lambda: table.index)
    rows = (row for row in table.values() if row.id.startswith(prefix) and call.sees(row.namespace))
    return await page(call, rows, oldest_first, deployment_to_wire, index)


async def _deployment(call: ApiCall) -> Response:
    rows = call.state.deployments
    index = await call.block(lambda: rows[call.id].modify_index if call.id in rows else rows.index)
    return json_response(deployment_to_wire(call.state.deployment(call.id)), index=index)


async def _allocations(call: ApiCall) -> Response:
    state = call.state
    index = await call.block(lambda: state.allocs.index)
    allocs = state.allocs.of(state.deployment(call.id).uid)
    return await alloc_stubs(call, (row for row in allocs if row.deployment_id == call.id), index)


async def _carry_out(call: ApiCall, body: _Change, command: OperatorCommand) -> Response:
    if body.deployment_id not in ("", call.id):
        raise ApiError(
            400,
            f"cannot use DeploymentID {quote(body.deployment_id)}: the path names {quote(call.id)}",
        )
    result = await call.scheduler.carry_out(command)
    after = call.state.deployments.get(call.id)
    reply = {
        "EvalID": result.outcome.eval_id,
        "EvalCreateIndex": result.index,
        "DeploymentModifyIndex": result.index,
        "RevertedJobVersion": after.reverted_to if after else None,
        "Index": result.index,
    }
    return json_response(reply, index=result.index)


async def _promote(call: ApiCall) -> Response:
    body = await call.body(_Promote)
    if not (body.all or body.groups):
        raise ApiError(400, "cannot promote no group: set All, or name some in Groups")
    return await _carry_out(call, body, Promote(call.id, () if body.all else body.groups))


async def _fail(call: ApiCall) -> Response:
    return await _carry_out(call, await call.body(_Change), Fail(call.id))


async def _pause(call: ApiCall) -> Response:
    body = await call.body(_Pause)
    return await _carry_out(call, body, Pause(call.id, body.pause))


async def _set_health(call: ApiCall) -> Response:
    body = await call.body(_Health)
    verdicts = dict.fromkeys(body.healthy, True) | dict.fromkeys(body.unhealthy, False)
    if not verdicts or not set(body.healthy).isdisjoint(body.unhealthy):
        raise ApiError(
            400,
            "cannot set health: name each allocation in one of HealthyAllocationIDs and "
            "UnhealthyAllocationIDs",
        )
    return await _carry_out(call, body, SetHealth(call.id, verdicts))


def _changing(capability: str) -> Rule:
    return in_namespace("submit-job", capability, of="deployment")


ENDPOINTS = (
    Endpoint("/deployments", READ, _list, LISTING, needs=READ_JOB),
    Endpoint(
        "/deployment/{id}", READ, _deployment, needs=in_namespace("read-job", of="deployment")
    ),
    Endpoint(
        "/deployment/allocations/{id}",
        READ,
        _allocations,
        needs=in_namespace("read-job", of="deployment"),
    ),
    Endpoint("/deployment/promote/{id}", WRITE, _promote, needs=_changing("promote-deployment")),
    Endpoint("/deployment/fail/{id}", WRITE, _fail, needs=_changing("fail-deployment")),
    Endpoint("/deployment/pause/{id}", WRITE, _pause, needs=_changing("pause-deployment")),
    Endpoint(
        "/deployment/allocation-health/{id}",
        WRITE,
        _set_health,
        needs=_changing("set-alloc-health-deployment"),
    ),
)
