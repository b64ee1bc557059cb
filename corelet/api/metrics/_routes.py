"""The route. What answers it is imported at the first request."""

import functools
import importlib
from typing import TYPE_CHECKING

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from corelet.api._guard import ApiRoute
from corelet.api._http import ApiError
from corelet.api._rules import METRICS, PUBLIC
from corelet.model import quote
from corelet.runtime.operations import Operations, Telemetry
from corelet.scheduler import Scheduler

if TYPE_CHECKING:
    from corelet.api.metrics._scraper import Scraper

_TEXT_TYPES = ("text/plain", "application/openmetrics-text")


def metrics_routes(
    operations: Operations,
    telemetry: Telemetry,
    scheduler: Scheduler | None,
    *,
    is_public: bool = False,
) -> list[BaseRoute]:
    @functools.cache
    def scraper() -> "Scraper":
        module = importlib.import_module("corelet.api.metrics._scraper")
        made: Scraper = module.Scraper(operations, telemetry, scheduler)
        return made

    async def metrics(request: Request) -> Response:
        # Prometheus names its formats in Accept, so it needs no parameter.
        wants_text = any(kind in request.headers.get("accept", "") for kind in _TEXT_TYPES)
        format_ = request.query_params.get("format") or ("prometheus" if wants_text else "json")
        if format_ not in ("prometheus", "json"):
            raise ApiError(
                400, f"cannot give metrics as {quote(format_)}: ask for prometheus or json"
            )
        return await (await trio.to_thread.run_sync(scraper)).respond(as_text=format_ != "json")

    return [ApiRoute("/v1/metrics", metrics, needs=PUBLIC if is_public else METRICS)]
