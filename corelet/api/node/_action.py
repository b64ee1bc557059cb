"""`job action`: an exec whose command the job declares."""

from starlette.routing import BaseRoute
from starlette.websockets import WebSocket

from corelet.api._exec_route import serve_exec
from corelet.api._guard import ApiWebSocketRoute, Guard
from corelet.api._http import ApiError
from corelet.api._rules import in_namespace
from corelet.model import quote
from corelet.runtime.operations import OperationError, Operations

_EXEC = in_namespace("alloc-exec", of="body")


def action_route(operations: Operations) -> BaseRoute:
    async def run(websocket: WebSocket) -> None:
        query, job_id = websocket.query_params, websocket.path_params["id"]
        if not (query.get("action") and query.get("allocID")):
            raise ApiError(400, "cannot run an action: give the parameters action and allocID")
        try:
            alloc = operations.allocation(query["allocID"])
            Guard.of(websocket).demand(_EXEC, alloc.job.namespace)
            if alloc.job.id != job_id:
                raise ApiError(
                    400, f"cannot use allocation {alloc.id}: its job is not {quote(job_id)}"
                )
            await serve_exec(operations, websocket, alloc.id)
        except OperationError as error:
            raise ApiError(error.http_status, str(error)) from None

    return ApiWebSocketRoute("/v1/job/{id:path}/action", run, needs=_EXEC)
