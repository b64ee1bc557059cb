"""Routes that show scaling policies, as Nomad's autoscaler reads them."""

from starlette.responses import Response

from corelet.api._http import ApiError, json_response
from corelet.api._rules import in_namespace
from corelet.api.server._listing import LISTING, page
from corelet.api.server._routing import READ, ApiCall, Endpoint
from corelet.api.server._wire.scaling import PolicyView, policies_of, policy_in_full, policy_stub
from corelet.model import quote

_SEES_JOBS = in_namespace("list-jobs") & in_namespace("read-job")
_LIST = in_namespace("list-scaling-policies") | _SEES_JOBS
_READ = in_namespace("read-scaling-policy", of="body") | _SEES_JOBS


def visible_policies(call: ApiCall) -> list[PolicyView]:
    jobs = (job for job in call.state.list_jobs() if call.sees(job.record.namespace, _LIST))
    return [policy for job in jobs for policy in policies_of(job)]


async def _list(call: ApiCall) -> Response:
    state = call.state
    index = await call.block(lambda: state.jobs.index)
    found = [
        view
        for view in visible_policies(call)
        if call.text("job") in ("", view.job.record.id)
        and view.policy.type.startswith(call.text("type"))
        and view.id.startswith(call.text("prefix"))
    ]
    return await page(call, found, lambda view: view.id, policy_stub, index)


def _find(call: ApiCall) -> PolicyView | None:
    policies = (policy for job in call.state.list_jobs() for policy in policies_of(job))
    return next((policy for policy in policies if policy.id == call.id), None)


async def _read(call: ApiCall) -> Response:
    state, known = call.state, _find(call)

    def policy_index() -> int:
        job = known and state.find_job(known.job.record.namespace, known.job.record.id)
        return job.version.create_index if job else state.index

    index = await call.block(policy_index)
    if (found := _find(call)) is None:
        raise ApiError(404, f"policy not found: no job has the scaling policy {quote(call.id)}")
    call.demand(found.job.record.namespace)
    return json_response(policy_in_full(found), index=index)


ENDPOINTS = (
    Endpoint("/scaling/policies", READ, _list, (*LISTING, "job", "type"), needs=_LIST),
    Endpoint("/scaling/policy/{id}", READ, _read, needs=_READ),
)
