"""Routes for allocations and evaluations."""

from starlette.responses import Response

from corelet.api._http import ApiError, flag, json_response
from corelet.api.server import _wire
from corelet.api.server._listing import LISTING, oldest_first, page
from corelet.api.server._routing import READ, WRITE, Call, Endpoint, render
from corelet.model import quote
from corelet.scheduler import Evaluation, State


async def _list_allocs(call: Call) -> Response:
    state, with_resources = call.state, flag(call.request, "resources")
    with_states = not call.text("task_states") or flag(call.request, "task_states")
    index = await call.block(lambda: max(state.allocs.index, state.jobs.index))
    prefix, node = call.text("prefix"), state.node.node
    return await page(
        call,
        (one for one in state.list_allocs(prefix) if call.sees(one.job.namespace)),
        token=lambda one: oldest_first(one.record),
        to_wire=lambda one: _wire.alloc_stub(
            one, node, with_resources=with_resources, with_states=with_states
        ),
        index=index,
    )


async def _alloc(call: Call) -> Response:
    state = call.state

    def alloc_index() -> int:
        view = state.find_alloc(call.id)
        return view.record.modify_index if view else state.index

    index = await call.block(alloc_index)
    if (view := state.find_alloc(call.id)) is None:
        raise ApiError(404, f"alloc not found: there is no allocation {quote(call.id)}")
    node = state.node.node
    return await render(lambda: _wire.allocations([view], node)[0], index)


async def _stop_alloc(call: Call) -> Response:
    no_delay = flag(call.request, "no_shutdown_delay")
    receipt = await call.scheduler.stop_alloc(call.id, no_delay=no_delay)
    reply = {"EvalID": receipt.outcome.eval_id, "Index": receipt.index}
    return json_response(reply, index=receipt.index)


async def _list_evals(call: Call) -> Response:
    state = call.state
    index = await call.block(lambda: state.evals.index)
    prefix, job_id, status = call.text("prefix"), call.text("job"), call.text("status")
    found = (
        one
        for one in state.evals.values()
        if one.id.startswith(prefix)
        and call.sees(one.namespace)
        and job_id in ("", one.job_id)
        and status in ("", one.status)
    )
    node = state.node.node
    return await page(
        call,
        found,
        token=oldest_first,
        to_wire=lambda one: _wire.related_evaluation(one) | _wire.evaluation(one, node),
        index=index,
    )


async def _eval(call: Call) -> Response:
    state, with_related = call.state, flag(call.request, "related")

    def eval_index() -> int:
        found = state.evals.get(call.id)
        return found.modify_index if found else state.evals.index

    index = await call.block(eval_index)
    if (found := state.evals.get(call.id)) is None:
        raise ApiError(404, f"eval not found: there is no evaluation {quote(call.id)}")
    reply = _wire.evaluation(found, state.node.node)
    if with_related:
        reply["RelatedEvals"] = [_wire.related_evaluation(one) for one in _related(state, found)]
    return json_response(reply, index=index)


def _related(state: State, first: Evaluation) -> list[Evaluation]:
    chain = [first]
    for one in chain:
        for eval_id in (one.previous_id, one.next_id, one.blocked_id):
            if (other := state.evals.get(eval_id)) and other not in chain:
                chain.append(other)
    return chain[1:]


async def _eval_allocs(call: Call) -> Response:
    state = call.state
    index = await call.block(lambda: state.allocs.index)
    evaluation = state.evals.get(call.id)
    allocs = state.allocs.of(evaluation.uid) if evaluation else ()
    found = [state.view_alloc(one) for one in allocs if one.eval_id == call.id]
    node = state.node.node
    return await render(lambda: [_wire.alloc_stub(one, node) for one in found], index)


ENDPOINTS = (
    Endpoint("/allocations", READ, _list_allocs, (*LISTING, "resources", "task_states")),
    Endpoint("/allocation/{id}", READ, _alloc),
    Endpoint("/allocation/{id}/stop", WRITE, _stop_alloc, ("no_shutdown_delay",)),
    Endpoint("/evaluations", READ, _list_evals, (*LISTING, "job", "status")),
    Endpoint("/evaluation/{id}", READ, _eval, ("related",)),
    Endpoint("/evaluation/{id}/allocations", READ, _eval_allocs),
)
