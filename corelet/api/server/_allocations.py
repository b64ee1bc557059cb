"""Routes for allocations and evaluations."""

from functools import partial

from starlette.responses import Response

from corelet.api._http import ApiError, flag, json_response
from corelet.api._rules import READ_JOB, in_namespace
from corelet.api.server._listing import LISTING, alloc_stubs, oldest_first, page
from corelet.api.server._routing import READ, WRITE, ApiCall, Endpoint, render
from corelet.api.server._wire.allocs import alloc_in_full, alloc_stub, allocs_in_full
from corelet.api.server._wire.evals import evaluation_to_wire, related_evaluation
from corelet.model import quote
from corelet.scheduler import Evaluation, State


async def _list_allocs(call: ApiCall) -> Response:
    state, resources = call.state, flag(call.request, "resources")
    with_states = not call.text("task_states") or flag(call.request, "task_states")
    index = await call.block(lambda: max(state.allocs.index, state.jobs.index))
    views = state.list_allocs(call.text("prefix"))
    found = (view for view in views if call.sees(view.job.namespace))
    stub = partial(alloc_stub, node=call.node, with_resources=resources, with_states=with_states)
    in_full = partial(alloc_in_full, node=call.node, job=None)
    return await page(
        call, found, lambda view: oldest_first(view.record), stub, index, in_full=in_full
    )


async def _alloc(call: ApiCall) -> Response:
    state = call.state

    def alloc_index() -> int:
        view = state.find_alloc(call.id)
        return view.record.modify_index if view else state.index

    index = await call.block(alloc_index)
    view, node = state.alloc(call.id), call.node
    return await render(lambda: allocs_in_full([view], node)[0], index)


async def _stop_alloc(call: ApiCall) -> Response:
    no_delay = flag(call.request, "no_shutdown_delay")
    flag(call.request, "reschedule")  # Either way its slot is filled again.
    result = await call.scheduler.stop_alloc(call.id, no_delay=no_delay)
    reply = {"EvalID": result.outcome.eval_id, "Index": result.index}
    return json_response(reply, index=result.index)


async def _list_evals(call: ApiCall) -> Response:
    state = call.state
    index = await call.block(lambda: state.evals.index)
    prefix, job_id, status = call.text("prefix"), call.text("job"), call.text("status")
    found = (
        row
        for row in state.evals.values()
        if row.id.startswith(prefix)
        and call.sees(row.namespace)
        and job_id in ("", row.job_id)
        and status in ("", row.status)
    )
    node = call.node
    return await page(
        call,
        found,
        oldest_first,
        lambda row: related_evaluation(row) | evaluation_to_wire(row, node),
        index,
    )


async def _eval(call: ApiCall) -> Response:
    state, rows, with_related = call.state, call.state.evals, flag(call.request, "related")
    index = await call.block(lambda: rows[call.id].modify_index if call.id in rows else rows.index)
    if (found := state.evals.get(call.id)) is None:
        raise ApiError(404, f"eval not found: there is no evaluation {quote(call.id)}")
    reply = evaluation_to_wire(found, call.node)
    if with_related:
        reply["RelatedEvals"] = [related_evaluation(row) for row in _related(state, found)]
    return json_response(reply, index=index)


def _related(state: State, first: Evaluation) -> list[Evaluation]:
    chain = [first]
    for evaluation in chain:
        for eval_id in (evaluation.previous_id, evaluation.next_id, evaluation.blocked_id):
            if (other := state.evals.get(eval_id)) and other not in chain:
                chain.append(other)
    return chain[1:]


async def _eval_allocs(call: ApiCall) -> Response:
    state = call.state
    index = await call.block(lambda: state.allocs.index)
    evaluation = state.evals.get(call.id)
    allocs = state.allocs.of(evaluation.uid) if evaluation else ()
    return await alloc_stubs(call, (alloc for alloc in allocs if alloc.eval_id == call.id), index)


ENDPOINTS = (
    Endpoint(
        "/allocations", READ, _list_allocs, (*LISTING, "resources", "task_states"), needs=READ_JOB
    ),
    Endpoint("/allocation/{id}", READ, _alloc, needs=in_namespace("read-job", of="alloc")),
    Endpoint(
        "/allocation/{id}/stop",
        WRITE,
        _stop_alloc,
        ("no_shutdown_delay", "reschedule"),
        needs=in_namespace("alloc-lifecycle", of="alloc"),
    ),
    Endpoint("/evaluations", READ, _list_evals, (*LISTING, "job", "status"), needs=READ_JOB),
    Endpoint(
        "/evaluation/{id}", READ, _eval, ("related",), needs=in_namespace("read-job", of="eval")
    ),
    Endpoint(
        "/evaluation/{id}/allocations",
        READ,
        _eval_allocs,
        needs=in_namespace("read-job", of="eval"),
    ),
)
