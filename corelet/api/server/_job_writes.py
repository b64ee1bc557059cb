"""Routes that read a job from the caller, or change one."""

from typing import Annotated, Any

import msgspec
import trio
from starlette.responses import Response

from corelet.api._http import ApiError, denied, flag, json_response
from corelet.api._rules import in_namespace
from corelet.api.server import _job_reads, _services
from corelet.api.server._routing import (
    DELETE,
    WRITE,
    ApiBody,
    ApiCall,
    Endpoint,
    describe,
    query_meta,
    refuse_if_set,
    render,
)
from corelet.api.server._wire.jobs import plan_to_wire
from corelet.errors import NotFoundError
from corelet.model import InvalidError, Job, job_from_wire, job_to_wire, quote
from corelet.scheduler import CommandResult, Dispatch, Force, ScalingEvent, SetStable, Submission

MAX_SOURCE_CHARACTERS = 1 << 20
MAX_SCALING_NOTE_BYTES = 16 << 10
MAX_NAME_CHARACTERS = 256  # Of an idempotency token, and of the prefix for a dispatched job's ID.
_REGISTER = in_namespace("submit-job", "register-job", of="body")
_PURGE = in_namespace("submit-job", "purge-job")
_ROUTE_ENDINGS = tuple(
    endpoint.path.removeprefix("/job/{id:path}")
    for endpoint in (*_job_reads.ENDPOINTS, *_services.ENDPOINTS)
    if endpoint.path.startswith("/job/{id:path}/")
)


class _JobBody(ApiBody):
    job: dict[str, Any]


class _Source(msgspec.Struct, rename="pascal"):
    source: str = ""
    format: str = ""
    variables: str = ""
    variable_flags: dict[str, str] | None = None


class _Register(_JobBody):
    submission: _Source | None = None
    enforce_index: bool = False
    job_modify_index: int = 0
    preserve_counts: bool = False
    preserve_resources: bool = False
    eval_priority: int = 0


class _PlanBody(_JobBody):
    diff: bool = False


class _Parse(ApiBody):
    job_hcl: str = msgspec.field(name="JobHCL")
    variables: str = ""
    canonicalize: bool = False
    hcl_v1: bool = msgspec.field(default=False, name="HCLv1")


class _Scale(ApiBody):
    target: dict[str, str]
    count: Annotated[int, msgspec.Meta(ge=0)] | None = None
    message: str = ""
    error: bool = False
    meta: dict[str, Any] = {}  # noqa: RUF012 - msgspec copies it.
    job_modify_index: int = 0


class _EvalOptions(msgspec.Struct, rename="pascal", forbid_unknown_fields=True):
    force_reschedule: bool = False


class _AboutJob(ApiBody, kw_only=True):
    job_id: str = msgspec.field(default="", name="JobID")


class _Revert(_AboutJob):
    job_version: int
    enforce_prior_version: int | None = None
    consul_token: str = ""  # Older CLIs send whatever their environment has. No job here uses one.
    vault_token: str = ""


class _Stable(_AboutJob):
    job_version: int
    stable: bool = False


class _Dispatch(_AboutJob):
    payload: bytes = b""
    meta: dict[str, str] = {}  # noqa: RUF012 - msgspec copies it.
    id_prefix_template: Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARACTERS)] = ""
    priority: int = 0
    token: str = msgspec.field(default="", name="idempotency_token")  # python-nomad puts it here.


class _Evaluate(_AboutJob):
    eval_options: _EvalOptions = msgspec.field(default_factory=_EvalOptions)


async def _read_job(call: ApiCall, body: _JobBody) -> Job:
    """Decode the job. As in Nomad, the query's namespace beats the job's, then the body's."""
    data = dict(body.job)
    key = next((key for key in data if key.lower() == "namespace"), "Namespace")
    data[key] = call.text("namespace") or data.get(key) or body.namespace
    job = await trio.to_thread.run_sync(job_from_wire, data)
    call.demand(job.namespace)
    if job.id.endswith(_ROUTE_ENDINGS):
        raise ApiError(
            400,
            f"cannot use the job ID {quote(job.id)}: the API would take its last part for the "
            "name of a route. Rename the job.",
        )
    if "id" in call.request.path_params:
        _check_same_job(call, job.id)
    return job


def _check_volumes(call: ApiCall, job: Job) -> None:
    for group in job.task_groups:
        mounts = [mount for task in group.tasks for mount in task.volume_mounts]
        shared = {mount.volume for mount in mounts if mount.propagation_mode == "bidirectional"}
        for name, volume in group.volumes.items():
            is_read_only = volume.is_read_only and name not in shared
            if not call.permissions.allows_host_volume(volume.source, is_read_only=is_read_only):
                need = "mount-readonly" if is_read_only else "mount-readwrite"
                raise denied(f"the token needs {need} on the host_volume {quote(volume.source)}")


def _check_same_job(call: ApiCall, job_id: str) -> None:
    if job_id != call.id:
        raise ApiError(
            400, f"cannot use the job {quote(job_id)} here: the path names {quote(call.id)}"
        )


def _acknowledge(eval_id: str, index: int, job_modify_index: int, warnings: str = "") -> Response:
    reply = query_meta(index) | {
        "EvalID": eval_id,
        "EvalCreateIndex": index if eval_id else 0,
        "JobModifyIndex": job_modify_index,
        "Warnings": warnings,
    }
    return json_response(reply, index=index)


def _done(result: CommandResult, warnings: str = "") -> Response:
    return _acknowledge(result.outcome.eval_id, result.index, result.job_modify_index, warnings)


async def _register(call: ApiCall) -> Response:
    body = await call.body(_Register)
    refuse_if_set(PreserveResources=body.preserve_resources, EvalPriority=body.eval_priority)
    submission, warnings = None, ""
    if (given := body.submission) is not None:
        if len(given.source) + len(given.variables) > MAX_SOURCE_CHARACTERS:
            warnings = f"The job's source is over {MAX_SOURCE_CHARACTERS} characters, and not kept."
        else:
            submission = Submission(
                source=given.source,
                format=given.format,
                variables=given.variables,
                variable_flags=given.variable_flags or {},
            )
    job = await _read_job(call, body)
    _check_volumes(call, job)
    result = await call.scheduler.register(
        job,
        submission=submission,
        enforce_index=body.job_modify_index if body.enforce_index else None,
        preserve_counts=body.preserve_counts,
    )
    return _done(result, warnings)


async def _plan(call: ApiCall) -> Response:
    body = await call.body(_PlanBody)
    result = await call.scheduler.plan(await _read_job(call, body))
    node = call.node
    return await render(lambda: plan_to_wire(result, node, with_diff=body.diff), call.state.index)


async def _validate(call: ApiCall) -> Response:
    body = await call.body(_JobBody)
    errors = []
    try:
        await call.scheduler.check(await _read_job(call, body))
    except InvalidError as error:
        errors = [describe(problem) for problem in error.problems]
    reply = {"ValidationErrors": errors or None, "Error": "\n".join(errors), "Warnings": ""}
    return json_response(reply | {"DriverConfigValidated": True})


async def _parse(call: ApiCall) -> Response:
    body = await call.body(_Parse)
    refuse_if_set(HCLv1=body.hcl_v1)

    def parse() -> object:
        from corelet.jobspec import JobFileError, parse_job  # Late, and here in a thread.

        try:
            file = parse_job(body.job_hcl, filename="input.hcl", var_text=body.variables)
        except JobFileError as error:
            raise ApiError(400, str(error)) from None
        try:
            return job_to_wire(job_from_wire(file.runnable)) if body.canonicalize else file.runnable
        except InvalidError as error:
            raise ApiError(400, "\n".join(map(file.explain, error.problems))) from None

    return await render(parse)


async def _scale(call: ApiCall) -> Response:
    body = await call.body(_Scale)
    _check_same_job(call, body.target.get("Job") or call.id)
    if body.error and body.count is not None:
        raise ApiError(400, "cannot both scale and report an error: leave out Count or Error")
    if len(msgspec.json.encode((body.message, body.meta))) > MAX_SCALING_NOTE_BYTES:
        raise ApiError(400, f"cannot keep over {MAX_SCALING_NOTE_BYTES} bytes of Message and Meta")
    event = ScalingEvent(
        group=body.target.get("Group", ""),
        count=body.count,
        message=body.message,
        is_error=body.error,
        meta=body.meta,
    )
    enforced = body.job_modify_index or None
    return _done(await call.scheduler.scale(call.namespace, call.id, event, enforce_index=enforced))


async def _evaluate(call: ApiCall) -> Response:
    body = await call.body(_Evaluate)
    _check_same_job(call, body.job_id or call.id)
    force = body.eval_options.force_reschedule
    return _done(await call.scheduler.reevaluate(call.namespace, call.id, force_reschedule=force))


async def _stop(call: ApiCall) -> Response:
    refuse_if_set(eval_priority=call.number("eval_priority"))
    purge, no_delay = flag(call.request, "purge"), flag(call.request, "no_shutdown_delay")
    if purge:
        call.demand(call.namespace, _PURGE)
    try:
        result = await call.scheduler.stop_job(
            call.namespace, call.id, purge=purge, no_delay=no_delay
        )
    except NotFoundError:  # Nomad's clients count on being able to delete twice.
        return _acknowledge("", call.state.index, 0)
    return _done(result)


async def _revert(call: ApiCall) -> Response:
    body = await call.body(_Revert)
    _check_same_job(call, body.job_id or call.id)
    current = call.state.job(call.namespace, call.id)
    wanted, number = call.state.version(current.record, body.job_version), current.version.number
    for applies, why in (
        (wanted.number == number, "it is the current one"),
        (wanted.job.stop, "it is the job being stopped; stop the job instead"),
        (body.enforce_prior_version not in (None, number), f"the job is now at version {number}"),
    ):
        if applies:
            raise ApiError(400, f"cannot revert to version {wanted.number}: {why}")
    _check_volumes(call, wanted.job)
    result = await call.scheduler.register(
        wanted.job, submission=wanted.submission, enforce_index=current.version.create_index
    )
    return _done(result)


async def _set_stable(call: ApiCall) -> Response:
    body = await call.body(_Stable)
    _check_same_job(call, body.job_id or call.id)
    command = SetStable(call.namespace, call.id, body.job_version, body.stable)
    return _done(await call.scheduler.carry_out(command))


async def _dispatch(call: ApiCall) -> Response:
    body = await call.body(_Dispatch)
    token = call.text("idempotency_token") or body.token
    _check_same_job(call, body.job_id or call.id)
    if len(token) > MAX_NAME_CHARACTERS:
        raise ApiError(
            400, f"cannot keep an idempotency_token of over {MAX_NAME_CHARACTERS} characters"
        )
    command = Dispatch(
        call.namespace,
        call.id,
        payload=body.payload,
        meta=body.meta,
        id_prefix=body.id_prefix_template,
        priority=body.priority,
        idempotency_token=token,
    )
    result = await call.scheduler.carry_out(command)
    eval_id, index = result.outcome.eval_id, call.state.index
    reply = {
        "DispatchedJobID": result.job.id,
        "JobCreateIndex": result.job_modify_index,
        "EvalID": eval_id,
        "EvalCreateIndex": result.index if eval_id else 0,
        "Index": index,
    }
    return json_response(reply, index=index)


async def _force(call: ApiCall) -> Response:
    await call.body(ApiBody)
    return _done(await call.scheduler.carry_out(Force(call.namespace, call.id)))


ENDPOINTS = (
    Endpoint("/jobs", WRITE, _register, needs=_REGISTER),
    Endpoint("/jobs/parse", WRITE, _parse, needs=in_namespace("parse-job", "submit-job")),
    Endpoint("/validate/job", WRITE, _validate, needs=in_namespace("read-job", of="body")),
    Endpoint(
        "/job/{id:path}/plan", WRITE, _plan, needs=in_namespace("submit-job", "plan-job", of="body")
    ),
    Endpoint("/job/{id:path}/scale", WRITE, _scale, needs=in_namespace("scale-job", "submit-job")),
    Endpoint(
        "/job/{id:path}/evaluate",
        WRITE,
        _evaluate,
        needs=in_namespace("submit-job", "evaluate-job"),
    ),
    Endpoint(
        "/job/{id:path}/revert", WRITE, _revert, needs=in_namespace("submit-job", "revert-job")
    ),
    Endpoint(
        "/job/{id:path}/stable", WRITE, _set_stable, needs=in_namespace("submit-job", "stable-job")
    ),
    Endpoint(
        "/job/{id:path}/dispatch",
        WRITE,
        _dispatch,
        needs=in_namespace("dispatch-job"),
    ),
    Endpoint(
        "/job/{id:path}/periodic/force",
        WRITE,
        _force,
        needs=in_namespace("submit-job", "dispatch-job", "force-periodic-job"),
    ),
    Endpoint("/job/{id:path}", WRITE, _register, needs=_REGISTER),
    # `global` asks for every region, and there is only this one.
    Endpoint(
        "/job/{id:path}",
        DELETE,
        _stop,
        ("purge", "global", "no_shutdown_delay", "eval_priority"),
        needs=in_namespace("submit-job", "deregister-job", "purge-job"),
    ),
)
