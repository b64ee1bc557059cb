"""Chooses the API's routes for a lone host or a joined node, and serves them."""

import contextlib
import functools
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import attrs
import trio
from starlette.routing import BaseRoute

from corelet.agent._log import Log
from corelet.agent._serving import api_settings, live_alloc, names_of, with_host_acl
from corelet.agent._wiring import Runtime
from corelet.agent.config._agent import AgentConfig, ConfigError
from corelet.api import (
    ApiHandle,
    ApiStartError,
    Exclusions,
    Workloads,
    agent_routes,
    client_routes,
    core_routes,
    identity_routes,
    page_routes,
    serve_api,
)
from corelet.api.metrics import metrics_routes
from corelet.api.node import lone_routes, migration_routes
from corelet.api.server import acl_routes, server_routes, snapshot_routes
from corelet.api.ui.overview import overview_routes
from corelet.concurrency import keep_running
from corelet.runtime import Client, open_watcher
from corelet.runtime.operations import Operations
from corelet.scheduler import Scheduler

if TYPE_CHECKING:
    from corelet.agent._joining import Joining


@contextlib.asynccontextmanager
async def open_api(
    config: AgentConfig,
    runtime: Runtime,
    client: Client,
    log: Log,
    *,
    scheduler: Scheduler | None,
    joining: "Joining | None",
) -> AsyncIterator[ApiHandle]:
    """Serve for the block. A lone host has a `scheduler`, and a joined node a `joining`."""
    resources, data = runtime.resources, runtime.resources.data
    settings = await trio.to_thread.run_sync(api_settings, config.http, data)
    settings = attrs.evolve(settings, own_names=names_of(runtime.node))
    workloads = Workloads(resources.signer.verify, functools.partial(live_alloc, client))
    async with open_watcher() as watcher, trio.open_nursery() as nursery:
        operations = Operations(
            client,
            runtime.context,
            watcher,
            resources.check_results,
            disable_remote_exec=runtime.config.disable_remote_exec,
        )
        nursery.start_soon(keep_running, "the watch on noise", operations.noise.intrusions.serve)
        routes = _routes_of_any_node(config, runtime, operations, scheduler)
        if joining and (cluster := resources.cluster):
            nursery.start_soon(joining.serve_rpc, cluster, operations)
            routes += migration_routes(operations, data.allocs, cluster.disks.is_token_for)
            routes, settings = joining.join_api(routes, settings, operations, workloads)
        elif scheduler:
            in_snapshots = (resources.acl, resources.host_signer)
            routes += [
                *server_routes(scheduler),
                *lone_routes(operations, log.following),
                *acl_routes(scheduler, resources.acl),
                *snapshot_routes(scheduler, runtime.context.store, in_snapshots),
            ]
            settings = with_host_acl(settings, resources.acl, workloads, scheduler)
        try:
            api = await nursery.start(serve_api, [*page_routes(), *routes], settings)
        except ApiStartError as error:
            raise ConfigError(str(error)) from None
        assert isinstance(api, ApiHandle)
        if resources.task_api:
            resources.task_api.attach(api.serve_task_api)
        yield api
        nursery.cancel_scope.cancel()


def _routes_of_any_node(
    config: AgentConfig, runtime: Runtime, operations: Operations, scheduler: Scheduler | None
) -> list[BaseRoute]:
    def why_unhealthy() -> str:
        return runtime.context.store.trouble

    resources, is_public = runtime.resources, config.http.has_public_metrics
    exclusions = Exclusions(
        for_host=runtime.config.host_cpus, reservable=runtime.config.reservable_cpus
    )
    return [
        *agent_routes(operations, why_unhealthy=why_unhealthy, is_server=scheduler is not None),
        *metrics_routes(operations, config.telemetry, scheduler, is_public=is_public),
        *client_routes(operations),
        *identity_routes(resources.signer.public_keys),
        *core_routes(operations, exclusions, scheduler),
        *overview_routes(
            operations, scheduler, resources.check_results, why_unhealthy=why_unhealthy
        ),
    ]
