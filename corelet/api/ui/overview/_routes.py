"""Two routes that answer at once, so that no page holds one of a browser's six connections."""

import time
from collections.abc import Callable

import msgspec
import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from corelet.api._guard import ApiRoute, Guard
from corelet.api._http import json_response
from corelet.api._rules import NODE_READ, READ_JOB
from corelet.api.ui.overview._facts import Facts, jobs_of, scheduled_jobs
from corelet.api.ui.overview._wire import Wire, drivers_to_wire, overview_to_wire, usage_to_wire
from corelet.hooks import CheckResults
from corelet.runtime.operations import Operations
from corelet.scheduler import Scheduler


def overview_routes(
    operations: Operations,
    scheduler: Scheduler | None,
    check_results: CheckResults,
    *,
    why_unhealthy: Callable[[], object] = lambda: None,
) -> list[BaseRoute]:
    """Make the routes. A joined node has no `scheduler`, and asks its servers nothing."""
    one_at_a_time = trio.CapacityLimiter(1)  # Many pages must not hold up the start of a task.

    def gather(sees: Callable[[str], bool]) -> Facts:
        here = [pair for pair in operations.allocations() if sees(pair[0].job.namespace)]
        state = scheduler.state if scheduler else None
        return Facts(
            node=operations.node,
            is_joined=state is None,
            jobs=scheduled_jobs(state, sees) if state else jobs_of(here),
            allocs=[one for one in state.list_allocs() if sees(one.job.namespace)]
            if state
            else here,
            checks={one.id: check_results.of(one) for one, now in here if not now.is_terminal},
        )

    def host() -> Wire:
        maintenance = scheduler.state.node.maintenance if scheduler else None
        return {
            "Drivers": drivers_to_wire(operations.node),
            "Trouble": str(why_unhealthy() or ""),
            "IsDraining": bool(maintenance and maintenance.drain),
            "IsIneligible": bool(maintenance and not maintenance.is_eligible),
        }

    async def overview(request: Request) -> Response:
        facts, known = gather(_namespace_test(request)), request.query_params.get("unless")
        of_host = host() if Guard.of(request).allows(NODE_READ, "") else None

        def build() -> Response:
            import hashlib  # Late, since it loads OpenSSL.

            encoded = msgspec.json.encode(overview_to_wire(facts) | {"Host": of_host})
            digest = hashlib.sha256(encoded).hexdigest()[:32]
            changed = None if digest == known else msgspec.Raw(encoded)
            return json_response({"Time": time.time() * 1e3, "Digest": digest, "Overview": changed})

        return await trio.to_thread.run_sync(build, limiter=one_at_a_time)

    async def usage(request: Request) -> Response:
        sees = _namespace_test(request)
        ids = [alloc.id for alloc, _ in operations.allocations() if sees(alloc.job.namespace)]
        return json_response(usage_to_wire(await operations.usage(ids)))

    return [
        ApiRoute("/v1/corelet/overview", overview, needs=READ_JOB | NODE_READ),
        ApiRoute("/v1/corelet/overview/usage", usage, needs=READ_JOB | NODE_READ),
    ]


def _namespace_test(request: Request) -> Callable[[str], bool]:
    """Give a test of whether a namespace is asked for, and the caller may read its jobs."""
    guard, asked = Guard.of(request), request.query_params.get("namespace") or "default"
    verdicts: dict[str, bool] = {}

    def sees(namespace: str) -> bool:
        if namespace not in verdicts:
            verdicts[namespace] = asked in ("*", namespace) and guard.allows(READ_JOB, namespace)
        return verdicts[namespace]

    return sees
