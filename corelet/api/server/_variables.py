"""Routes for variables and their locks."""

from collections.abc import Awaitable, Callable

import attrs
import msgspec
from starlette.responses import Response

from corelet.api._http import ApiError, json_response
from corelet.api._rules import LIST_VARIABLES, on_variable
from corelet.api.server._listing import LISTING, page
from corelet.api.server._routing import DELETE, READ, WRITE, ApiCall, Endpoint
from corelet.durations import format_duration, parse_duration
from corelet.model import Variable, quote
from corelet.registry import Lock, LockedError, StaleIndexError

_Saved = tuple[Variable, Lock | None]


class _Lock(msgspec.Struct, rename="pascal", forbid_unknown_fields=True):
    id: str = msgspec.field(default="", name="ID")
    ttl: str | int = msgspec.field(default=0, name="TTL")
    lock_delay: str | int = 0


class _Variable(msgspec.Struct, rename="pascal", forbid_unknown_fields=True):
    namespace: str = ""
    items: dict[str, str] = msgspec.field(default_factory=dict)
    lock: _Lock = msgspec.field(default_factory=_Lock)
    # Sent back by clients that read it first. The path is the URL's.
    path: str = ""
    create_index: int = 0
    modify_index: int = 0
    create_time: int = 0
    modify_time: int = 0


def visible_variables(call: ApiCall) -> list[Variable]:
    return [
        variable
        for variable in call.scheduler.variables
        if call.namespace in ("*", variable.namespace)
        and call.permissions.allows_variable(variable.namespace, variable.path, "list")
    ]


async def _list(call: ApiCall) -> Response:
    variables, prefix = call.scheduler.variables, call.text("prefix")
    index = await call.block(lambda: variables.index, variables.wait_until)
    found = (var for var in visible_variables(call) if var.path.startswith(prefix))
    stubs = [_metadata(var, _lock_for_reader(call, var)) for var in found]
    return await page(call, stubs, "{0[Namespace]}.{0[Path]}".format, dict, index)


async def _read(call: ApiCall) -> Response:
    variables = call.scheduler.variables

    def variable_index() -> int:
        found = variables.get(call.namespace, call.id)
        return found.modify_index if found else variables.index

    index = await call.block(variable_index, variables.wait_until)
    if found := variables.get(call.namespace, call.id):
        return _reply(found, index, _lock_for_reader(call, found))
    headers = json_response(None, index=index).headers
    marks = {name: value for name, value in headers.items() if name.startswith("x-nomad-")}
    return Response("variable not found", 404, marks, media_type="text/plain")


async def _write(call: ApiCall) -> Response:
    body = await call.body(_Variable)
    namespace = call.text("namespace") or body.namespace or "default"
    call.demand(namespace)
    if namespace not in call.state.namespaces:
        raise ApiError(400, f"cannot find the namespace {quote(namespace)}: make it first")
    asked = [name for name in _ON_LOCKS if name in call.request.query_params]
    if len(asked) + bool(call.text("cas")) > 1:
        raise ApiError(400, f"cannot use more than one of cas, {', '.join(_ON_LOCKS)}")
    write = _ON_LOCKS[asked[0]] if asked else _put
    try:
        saved, lock = await write(call, namespace, body)
    except (StaleIndexError, LockedError) as error:
        return _conflict(call, namespace, error)
    return _reply(saved, call.scheduler.variables.index, lock)


async def _put(call: ApiCall, namespace: str, body: _Variable) -> _Saved:
    variables = call.scheduler.variables
    saved = await variables.put(
        namespace, call.id, body.items, if_index=_if_index(call), lock_id=body.lock.id
    )
    return saved, variables.lock_of(saved) if body.lock.id else None


async def _acquire(call: ApiCall, namespace: str, body: _Variable) -> _Saved:
    ttl_ns, delay_ns = _duration("TTL", body.lock.ttl), _duration("LockDelay", body.lock.lock_delay)
    saved, lock = await call.scheduler.variables.acquire(
        namespace, call.id, body.items, ttl_ns=ttl_ns, delay_ns=delay_ns
    )
    return attrs.evolve(saved, items=body.items), lock  # A writer may have no right to read.


async def _renew(call: ApiCall, namespace: str, body: _Variable) -> _Saved:
    saved, lock = call.scheduler.variables.renew(namespace, call.id, body.lock.id)
    return attrs.evolve(saved, items={}), lock


async def _release(call: ApiCall, namespace: str, body: _Variable) -> _Saved:
    if body.items:
        raise ApiError(400, "cannot write Items while releasing a lock: write them first")
    saved = await call.scheduler.variables.release(namespace, call.id, body.lock.id)
    return attrs.evolve(saved, items={}), None


_ON_LOCKS: dict[str, Callable[[ApiCall, str, _Variable], Awaitable[_Saved]]] = {
    "lock-acquire": _acquire,
    "lock-renew": _renew,
    "lock-release": _release,
}


async def _delete(call: ApiCall) -> Response:
    variables = call.scheduler.variables
    try:
        await variables.delete(call.namespace, call.id, if_index=_if_index(call))
    except (StaleIndexError, LockedError) as error:
        return _conflict(call, call.namespace, error)
    return Response(status_code=204, headers={"X-Nomad-Index": str(variables.index)})


def _if_index(call: ApiCall) -> int | None:
    return call.number("cas") if call.text("cas") else None


def _duration(name: str, given: str | int) -> int:
    try:
        return given if isinstance(given, int) else parse_duration(given or "0")
    except ValueError:
        raise ApiError(400, f"cannot read {name} {quote(given)}: write one such as 15s") from None


def _conflict(call: ApiCall, namespace: str, error: StaleIndexError | LockedError) -> Response:
    """Nomad's clients read a variable from the body of every 409."""
    index = call.scheduler.variables.index
    if isinstance(error, StaleIndexError):
        may_read = call.permissions.allows_variable(namespace, call.id, "read")
        current = error.current if may_read else attrs.evolve(error.current, items={})
        return _reply(current, index, status=409)
    blank = Variable(namespace=namespace, path=call.id)
    response = json_response(blank.metadata() | {"Error": str(error)}, index=index)
    response.status_code = 409
    return response


def _lock_for_reader(call: ApiCall, variable: Variable) -> Lock | None:
    """Give the lock. Only an operator sees its id, with which it can be released."""
    lock = call.scheduler.variables.lock_of(variable)
    return attrs.evolve(lock, id="") if lock and not call.permissions.is_unlimited else lock


def _metadata(variable: Variable, lock: Lock | None) -> dict[str, object]:
    if lock is None:
        return variable.metadata()
    ttl, delay = format_duration(lock.ttl_ns), format_duration(lock.delay_ns)
    return variable.metadata() | {"Lock": {"ID": lock.id, "TTL": ttl, "LockDelay": delay}}


def _reply(
    variable: Variable, index: int, lock: Lock | None = None, *, status: int = 200
) -> Response:
    response = json_response(
        _metadata(variable, lock) | {"Items": variable.items or None}, index=index
    )
    response.status_code = status
    return response


ENDPOINTS = (
    Endpoint("/vars", READ, _list, LISTING, needs=LIST_VARIABLES),
    Endpoint("/var/{id:path}", READ, _read, needs=on_variable("read")),
    Endpoint(
        "/var/{id:path}", WRITE, _write, ("cas", *_ON_LOCKS), needs=on_variable("write", "body")
    ),
    Endpoint("/var/{id:path}", DELETE, _delete, ("cas",), needs=on_variable("destroy")),
)
