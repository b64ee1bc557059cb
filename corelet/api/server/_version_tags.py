"""Routes that name a version of a job."""

from typing import Annotated

import msgspec
from starlette.responses import Response

from corelet.api._http import json_response
from corelet.api._rules import in_namespace
from corelet.api.server._routing import DELETE, WRITE, ApiBody, ApiCall, Endpoint, query_meta
from corelet.api.server._wire.jobs import tag_to_wire
from corelet.scheduler import Tag, Untag

_PATH = "/job/{id:path}/versions/{name}/tag"
_SUBMIT = in_namespace("submit-job", "tag-job-version")


class _Tag(ApiBody):
    version: Annotated[int, msgspec.Meta(ge=0)] | None = None
    description: str = ""


async def _apply(call: ApiCall) -> Response:
    body, name = await call.body(_Tag), call.request.path_params["name"]
    command = Tag(call.namespace, call.id, name, body.description, body.version)
    index = (await call.scheduler.carry_out(command)).index
    tag = call.state.tagged(call.state.job(call.namespace, call.id).record, name).tag
    return json_response(query_meta(index) | (tag_to_wire(tag) if tag else {}), index=index)


async def _unset(call: ApiCall) -> Response:
    command = Untag(call.namespace, call.id, call.request.path_params["name"])
    index = (await call.scheduler.carry_out(command)).index
    return json_response(query_meta(index), index=index)


ENDPOINTS = (
    Endpoint(_PATH, WRITE, _apply, needs=_SUBMIT),
    Endpoint(_PATH, DELETE, _unset, needs=_SUBMIT),
)
