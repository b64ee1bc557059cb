"""Routes for variables."""

from typing import Any

import attrs
import msgspec
from starlette.responses import Response

from corelet.api._http import ApiError, json_response
from corelet.api._rules import LIST_VARIABLES, on_variable
from corelet.api.server._listing import LISTING, page
from corelet.api.server._routing import DELETE, READ, WRITE, ApiCall, Endpoint, refuse_if_set
from corelet.model import Variable, quote
from corelet.registry import StaleIndexError


class _Variable(msgspec.Struct, rename="pascal", forbid_unknown_fields=True):
    namespace: str = ""
    items: dict[str, str] = msgspec.field(default_factory=dict)
    lock: Any = None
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
    return await page(
        call, found, lambda var: f"{var.namespace}.{var.path}", Variable.metadata, index
    )


async def _read(call: ApiCall) -> Response:
    variables = call.scheduler.variables

    def variable_index() -> int:
        found = variables.get(call.namespace, call.id)
        return found.modify_index if found else variables.index

    index = await call.block(variable_index, variables.wait_until)
    if found := variables.get(call.namespace, call.id):
        return _reply(found, index)
    headers = json_response(None, index=index).headers
    marks = {name: value for name, value in headers.items() if name.startswith("x-nomad-")}
    return Response("variable not found", 404, marks, media_type="text/plain")


async def _write(call: ApiCall) -> Response:
    body, variables = await call.body(_Variable), call.scheduler.variables
    refuse_if_set(Lock=body.lock)
    namespace = call.text("namespace") or body.namespace or "default"
    call.demand(namespace)
    if namespace not in call.state.namespaces:
        raise ApiError(400, f"cannot find the namespace {quote(namespace)}: make it first")
    try:
        saved = await variables.put(namespace, call.id, body.items, if_index=_if_index(call))
    except StaleIndexError as error:
        return _conflict(call, error.current)
    return _reply(saved, variables.index)


async def _delete(call: ApiCall) -> Response:
    variables = call.scheduler.variables
    try:
        await variables.delete(call.namespace, call.id, if_index=_if_index(call))
    except StaleIndexError as error:
        return _conflict(call, error.current)
    return Response(status_code=204, headers={"X-Nomad-Index": str(variables.index)})


def _if_index(call: ApiCall) -> int | None:
    refuse_if_set(**{name: name.startswith("lock-") for name in call.request.query_params})
    return call.number("cas") if call.text("cas") else None


def _conflict(call: ApiCall, current: Variable) -> Response:
    if not call.permissions.allows_variable(current.namespace, current.path, "read"):
        current = attrs.evolve(current, items={})
    return _reply(current, call.scheduler.variables.index, status=409)


def _reply(variable: Variable, index: int, *, status: int = 200) -> Response:
    response = json_response(variable.metadata() | {"Items": variable.items or None}, index=index)
    response.status_code = status
    return response


ENDPOINTS = (
    Endpoint("/vars", READ, _list, LISTING, needs=LIST_VARIABLES),
    Endpoint("/var/{id:path}", READ, _read, needs=on_variable("read")),
    Endpoint("/var/{id:path}", WRITE, _write, ("cas",), needs=on_variable("write", "body")),
    Endpoint("/var/{id:path}", DELETE, _delete, ("cas",), needs=on_variable("destroy")),
)
