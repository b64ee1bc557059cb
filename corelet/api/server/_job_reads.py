"""Routes that show jobs."""

import itertools
import urllib.parse
from collections import Counter
from collections.abc import Callable

from starlette.responses import Response

from corelet.api._http import ApiError, flag, json_response
from corelet.api._rules import READ_JOB, in_namespace
from corelet.api.server._listing import LISTING, alloc_stubs, page
from corelet.api.server._routing import READ, ApiCall, Endpoint, query_meta, render
from corelet.api.server._wire.common import Wire
from corelet.api.server._wire.deployments import deployment_to_wire
from corelet.api.server._wire.diffs import job_diff
from corelet.api.server._wire.evals import evaluation_to_wire
from corelet.api.server._wire.jobs import (
    JobCounts,
    job_actions,
    job_in_full,
    job_stub,
    job_summary,
    scale_status,
    submission_to_wire,
)
from corelet.scheduler import JobView, State


async def _list(call: ApiCall) -> Response:
    return await job_list(call, lambda view: call.sees(view.record.namespace))


async def job_list(call: ApiCall, is_wanted: Callable[[JobView], bool]) -> Response:
    state, with_meta = call.state, flag(call.request, "meta")
    index = await call.block(lambda: max(state.jobs.index, state.allocs.index))
    prefix = call.text("prefix")
    views = (view for view in state.list_jobs() if view.record.id.startswith(prefix))
    found = [(view, _counts_of(state, view)) for view in views if is_wanted(view)]

    def stub(pair: tuple[JobView, JobCounts]) -> Wire:
        return job_stub(*pair, with_meta=with_meta)

    def in_full(pair: tuple[JobView, JobCounts]) -> Wire:
        # Or a filter would let a token that can only list jobs guess at what is in them.
        return job_in_full(pair[0]) if call.guard.allows(READ_JOB, pair[0].record.namespace) else {}

    return await page(call, found, _token, stub, index, in_full=in_full)


def _token(pair: tuple[JobView, JobCounts]) -> str:
    # A token goes in a header, and an ID may hold any character.
    return urllib.parse.quote(f"{pair[0].record.namespace}.{pair[0].record.id}")


def _summary_index(state: State, view: JobView) -> int:
    has_allocs = state.allocs.of(view.record.uid)
    return max(
        # A parent's counts move with its children, even those that are collected.
        state.jobs.index if view.version.job.is_parent else view.record.modify_index,
        state.allocs.index_of(view.record.uid) if has_allocs else 0,
    )


def _counts_of(state: State, view: JobView) -> JobCounts:
    children = state.children_of(view.record.namespace, view.record.id)
    statuses = Counter[str](child.status for child in children if not child.is_purged)
    return JobCounts(state.counts(view.record.uid), statuses, _summary_index(state, view))


async def _watch(call: ApiCall, index_of: Callable[[JobView], int]) -> tuple[JobView | None, int]:
    def index() -> int:
        view = call.state.find_job(call.namespace, call.id)
        return index_of(view) if view else call.state.jobs.index

    current = await call.block(index)
    return call.state.find_job(call.namespace, call.id), current


async def _watch_known(
    call: ApiCall, index_of: Callable[[JobView], int] | None = None
) -> tuple[JobView, int]:
    def own_index(view: JobView) -> int:
        return max(view.record.modify_index, call.state.versions.index_of(view.record.uid))

    _, index = await _watch(call, index_of or own_index)
    return call.state.job(call.namespace, call.id), index


async def _job(call: ApiCall) -> Response:
    view, index = await _watch_known(call)
    return await render(lambda: job_in_full(view), index)


async def _summary(call: ApiCall) -> Response:
    view, index = await _watch_known(call, lambda view: _summary_index(call.state, view))
    return json_response(job_summary(view, _counts_of(call.state, view)), index=index)


async def _scale(call: ApiCall) -> Response:
    view, index = await _watch_known(call, lambda view: _summary_index(call.state, view))
    summary, allocs = _counts_of(call.state, view), call.state.allocs.of(view.record.uid)
    return json_response(scale_status(view, summary, allocs), index=index)


async def _versions(call: ApiCall) -> Response:
    with_diffs = flag(call.request, "diffs")
    view, index = await _watch_known(call)
    newest_first = sorted(call.state.versions.of(view.record.uid), key=lambda row: -row.number)

    pairs = list(itertools.pairwise(newest_first))
    if call.text("diff_version") and call.text("diff_tag"):
        raise ApiError(400, "cannot use both diff_version and diff_tag: leave one out")
    if call.text("diff_version"):
        base = call.state.version(view.record, call.number("diff_version"))
        pairs = [(version, base) for version in newest_first]
    elif tag := call.text("diff_tag"):
        pairs = [(version, call.state.tagged(view.record, tag)) for version in newest_first]

    def build() -> object:
        return query_meta(index) | {
            "Versions": [job_in_full(JobView(view.record, version)) for version in newest_first],
            "Diffs": [job_diff(old.job, new.job) for new, old in pairs if with_diffs] or None,
        }

    return await render(build, index)


async def _submission(call: ApiCall) -> Response:
    view, index = await _watch_known(call)
    number = call.number("version") if call.text("version") else view.version.number
    for version in call.state.versions.of(view.record.uid):
        if version.number == number and version.submission:
            return json_response(submission_to_wire(version, version.submission), index=index)
    raise ApiError(404, f"job source not found: none was kept for version {number}")


async def _allocations(call: ApiCall) -> Response:
    state = call.state
    if flag(call.request, "all"):  # With those that a purged job of this ID is still stopping.
        index = await call.block(lambda: max(state.allocs.index, state.jobs.index))
        name = call.namespace, call.id
        uids = [job.uid for job in state.jobs.values() if (job.namespace, job.id) == name]
    else:
        view, index = await _watch(call, lambda view: state.allocs.index_of(view.record.uid))
        uids = [view.record.uid] if view else []
    return await alloc_stubs(call, (alloc for uid in uids for alloc in state.allocs.of(uid)), index)


async def _evaluations(call: ApiCall) -> Response:
    state = call.state
    view, index = await _watch(call, lambda view: state.evals.index_of(view.record.uid))
    found, node = list(state.evals.of(view.record.uid)) if view else [], call.node
    return await render(lambda: [evaluation_to_wire(row, node) for row in reversed(found)], index)


async def _watch_deployments(call: ApiCall) -> tuple[list[object], int]:
    """Block as the caller asks, and give the job's deployments, newest first."""
    table = call.state.deployments
    view, index = await _watch(call, lambda view: table.index_of(view.record.uid))
    found = list(table.of(view.record.uid)) if view else []
    return [deployment_to_wire(row) for row in reversed(found)], index


async def _deployments(call: ApiCall) -> Response:
    found, index = await _watch_deployments(call)
    return json_response(found, index=index)


async def _latest_deployment(call: ApiCall) -> Response:
    found, index = await _watch_deployments(call)
    return json_response(found[0] if found else None, index=index)


async def _actions(call: ApiCall) -> Response:
    view, index = await _watch(call, lambda view: view.version.create_index)
    return json_response(job_actions(view.version.job) if view else [], index=index)


ENDPOINTS = (
    Endpoint("/jobs", READ, _list, (*LISTING, "meta"), needs=in_namespace("list-jobs")),
    Endpoint("/job/{id:path}/summary", READ, _summary, needs=READ_JOB),
    Endpoint(
        "/job/{id:path}/scale", READ, _scale, needs=in_namespace("read-job", "read-job-scaling")
    ),
    Endpoint(
        "/job/{id:path}/versions",
        READ,
        _versions,
        ("diffs", "diff_version", "diff_tag"),
        needs=READ_JOB,
    ),
    Endpoint("/job/{id:path}/submission", READ, _submission, ("version",), needs=READ_JOB),
    Endpoint("/job/{id:path}/allocations", READ, _allocations, ("all",), needs=READ_JOB),
    Endpoint("/job/{id:path}/evaluations", READ, _evaluations, needs=READ_JOB),
    Endpoint("/job/{id:path}/deployments", READ, _deployments, ("all",), needs=READ_JOB),
    Endpoint("/job/{id:path}/deployment", READ, _latest_deployment, needs=READ_JOB),
    Endpoint("/job/{id:path}/actions", READ, _actions, needs=READ_JOB),
    Endpoint("/job/{id:path}", READ, _job, needs=READ_JOB),
)
