"""`corelet agent`: the runtime, its control plane and the API, until a signal ends them."""

import contextlib
import functools
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import structlog
import trio

from corelet.agent._api import open_api
from corelet.agent._collector import pace_collections
from corelet.agent._data_dir import DataDir
from corelet.agent._drivers import fingerprint_drivers, watch_drivers
from corelet.agent._log import Log, open_log
from corelet.agent._log_file import LogFile
from corelet.agent._serving import (
    advertised_address,
    collection_settings,
)
from corelet.agent._systemd import ServiceManager
from corelet.agent._wiring import Runtime, open_runtime
from corelet.agent.config._agent import AgentConfig, ConfigError
from corelet.api import (
    ApiHandle,
    ApiStartError,
)
from corelet.cgroupslib import Claim, Topology, claim_cpus, read_topology, usable_cpus
from corelet.concurrency import keep_running
from corelet.hooks import remove_tree
from corelet.runtime import (
    Client,
    ControlPlane,
    installed_drivers,
    run_event_loop,
    watch_for_crashes,
)
from corelet.scheduler import Scheduler
from corelet.store import StoreError

if TYPE_CHECKING:
    from corelet.agent._joining import Joining

# Each runs its program to learn the version, unless an earlier agent has.
_SLOW_DRIVERS = ("java", "qemu")
_FIRST_FINGERPRINT_S = 1.0  # A driver that is slower than this joins the node later.

log = structlog.get_logger()


def serve(load: Callable[[], AgentConfig], *, dev: bool) -> None:
    config = load()
    if not (config.data_dir or (config.state_dir and config.alloc_dir) or dev):
        raise ConfigError(
            "cannot start without a data directory. Give -data-dir=DIR or set data_dir; "
            "to try things out, give -dev."
        )
    if dev and config.cluster:
        raise ConfigError(
            "cannot join servers with -dev, which forgets the node and stops its tasks when it "
            "ends. Give -data-dir=DIR instead."
        )
    with open_log(
        level=config.log_level, as_json=config.log_json, file=_log_file(config)
    ) as output:
        for warning in config.warnings:
            log.warning(warning)
        run_event_loop(_Agent(load=load, config=config, output=output, is_dev=dev).run)


def _log_file(config: AgentConfig) -> LogFile | None:
    try:
        return LogFile(config.log_file) if config.log_file else None
    except OSError as error:
        raise ConfigError(
            f"cannot write the log to {error.filename}: {error.strerror}. Change log_file."
        ) from None


@attrs.define(eq=False, kw_only=True)
class _Agent:
    """The running agent, with the state that its signal handler needs."""

    _load: Callable[[], AgentConfig]
    _config: AgentConfig
    _output: Log
    _is_dev: bool
    _service_manager: ServiceManager = attrs.Factory(ServiceManager.from_environment)
    _starting: trio.CancelScope = attrs.Factory(trio.CancelScope)
    _stop_wanted: trio.Event = attrs.Factory(trio.Event)
    _is_interrupted: bool = False
    _joining: "Joining | None" = None
    # Both are None until the agent is ready.
    _api: ApiHandle | None = None
    _client: Client | None = None

    async def run(self) -> None:
        topology = read_topology()
        cpus = usable_cpus(topology, self._config.client.allowed_cpus(topology.cpus))
        async with trio.open_nursery() as nursery:
            await nursery.start(self._handle_signals)
            nursery.start_soon(self._service_manager.feed_watchdog)
            with (
                self._data_dir() as data,
                data.locked(),
                claim_cpus(cpus, exclusive=True, parent=self._config.client.cgroup_parent) as claim,
            ):
                await self._serve(data, topology, claim)
            nursery.cancel_scope.cancel()

    @contextlib.contextmanager
    def _data_dir(self) -> Iterator[DataDir]:
        config = self._config
        given = config.data_dir or config.state_dir
        if given and not self._is_dev:
            yield DataDir(given, alloc_dir=config.alloc_dir, state_dir=config.state_dir)
            return
        # Never `data_dir` itself: -dev stops every job that it finds.
        if given:
            given.mkdir(mode=0o711, parents=True, exist_ok=True)
        root = Path(tempfile.mkdtemp(prefix="corelet_dev_", dir=given))
        try:
            root.chmod(0o711)
            yield DataDir(root)
        finally:
            remove_tree(root)

    async def _serve(self, data: DataDir, topology: Topology, claim: Claim) -> None:
        """Start the runtime, the control plane, the client and the API, and wait for a stop."""
        config = self._config.client.for_one_user() if self._is_dev else self._config.client
        address = advertised_address(self._config.http)
        config = attrs.evolve(config, node=attrs.evolve(config.node, advertised_address=address))
        with self._starting, contextlib.ExitStack() as stack:
            joining = self._joining = await _prepare_to_join(self._config, data)
            async with (
                open_runtime(
                    config,
                    data,
                    topology,
                    outlive=not self._is_dev,
                    has_variables=True,
                    claim=claim,
                    join=joining.restore if joining else None,
                ) as runtime,
                trio.open_nursery() as nursery,
            ):
                _log_isolation(runtime)
                with trio.move_on_after(_FIRST_FINGERPRINT_S):
                    await fingerprint_drivers(runtime, _first_drivers(runtime, data))
                await nursery.start(pace_collections)
                plane: ControlPlane
                if cluster := runtime.resources.cluster:
                    scheduler, plane = None, cluster.plane
                    await nursery.start(cluster.serve, runtime)
                else:
                    scheduler = plane = _make_scheduler(self._config, data, runtime)
                    await nursery.start(scheduler.serve)
                blamed = stack.enter_context(watch_for_crashes(data.private))
                client = Client(runtime.context, plane, blamed)
                await nursery.start(client.serve)
                nursery.start_soon(watch_drivers, runtime, client, plane.update_node)
                node, audited = runtime.local_node, runtime.context.cores.wait_audited
                follow = functools.partial(node.follow_machine, audited, plane.update_node)
                nursery.start_soon(keep_running, "the node's fingerprint", follow)
                for fingerprint in runtime.resources.fingerprints:
                    follow = functools.partial(node.follow, fingerprint, plane.update_node)
                    nursery.start_soon(keep_running, "a fingerprint", follow)
                async with (
                    open_api(
                        self._config,
                        runtime,
                        client,
                        self._output,
                        scheduler=scheduler,
                        joining=joining,
                    ) as api,
                    self._advertising(runtime),
                ):
                    self._api, self._client = api, client
                    log.info(
                        "agent is ready", api=api.url, data_dir=data.root, node=runtime.node.id
                    )
                    self._service_manager.notify("READY=1")
                    await self._stop_wanted.wait()
                    if joining and cluster:
                        await joining.leave(cluster, is_interrupt=self._is_interrupted)
                if self._is_dev and scheduler:
                    await _remove_every_job(scheduler, client)
                else:
                    log.info("agent is stopping; its tasks keep running")
                nursery.cancel_scope.cancel()

    def _advertising(self, runtime: Runtime) -> contextlib.AbstractAsyncContextManager[None]:
        if (consul := runtime.resources.consul) is None:
            return contextlib.nullcontext()
        from corelet.agent._consul import own_service

        settings = consul.client.settings
        return consul.advertising(own_service(settings, self._config.http, runtime.node))

    async def _handle_signals(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
            task_status.started()
            stops = 0
            async for number in signals:
                if number == signal.SIGHUP:
                    try:
                        await self._reload()
                    except Exception:
                        log.exception("a fault while reloading the configuration")
                elif (stops := stops + 1) == 1:
                    self._is_interrupted = number == signal.SIGINT
                    self._stop()
                elif stops == 2 and self._is_dev and self._client:
                    log.info("killing the tasks")
                    self._client.kill_all()
                else:
                    signal.signal(number, signal.SIG_DFL)
                    os.kill(os.getpid(), number)

    def _stop(self) -> None:
        self._service_manager.notify("STOPPING=1")
        if self._is_dev:
            log.info("stopping the tasks in order; press Ctrl-C again to kill them")
        self._stop_wanted.set()
        if self._api is None:
            self._starting.cancel()

    async def _reload(self) -> None:
        try:
            config = await trio.to_thread.run_sync(self._load)
        except ConfigError as error:
            log.error("cannot reload, so nothing has changed", reason=str(error))
            return
        self._output.level = config.log_level
        try:
            if self._joining is not None:
                await self._joining.load_certificates()
            if self._api is not None:
                await self._api.reload_certificates()
        except (ApiStartError, ConfigError) as error:
            log.error("the old certificates stay in use", reason=str(error))
            return
        log.info("reloaded the log level and the certificates", log_level=config.log_level)
        if attrs.evolve(config, log_level=self._config.log_level) != self._config:
            log.warning("other settings have changed too, and need a restart of the agent")


async def _prepare_to_join(config: AgentConfig, data: DataDir) -> "Joining | None":
    if config.cluster is None:
        return None
    from corelet.agent._joining import Joining

    joining = Joining(config, config.cluster, data)
    await joining.load_certificates()
    return joining


def _make_scheduler(config: AgentConfig, data: DataDir, runtime: Runtime) -> Scheduler:
    return Scheduler(
        store=runtime.context.store,
        node=runtime.node,
        settings=attrs.evolve(
            collection_settings(config, data),
            http_address=runtime.node.attributes["unique.advertise.address"],
            tls_enabled=config.http.tls is not None,
        ),
        check_job=lambda job: trio.to_thread.run_sync(runtime.config.problems_with, job),
        catalogue=runtime.resources.catalogue,
        variables=runtime.resources.variables,
        clock=runtime.context.clock,
        set_meta=runtime.set_meta,
    )


def _first_drivers(runtime: Runtime, data: DataDir) -> list[str]:
    """Name the drivers that the start waits for. An allocation on disk may need any of them."""
    has_allocs = any(data.allocs.glob("*"))
    installed = installed_drivers(runtime.config.driver_binaries)
    return [name for name in installed if has_allocs or name not in _SLOW_DRIVERS]


def _log_isolation(runtime: Runtime) -> None:
    partitions, shortfalls = runtime.context.cores.partitions, runtime.describe_shortfalls()
    write = log.warning if shortfalls else log.info
    write(
        f"isolation level {partitions.level}",
        backend=partitions.backend,
        cpus=partitions.usable,
        shortfalls=" ".join(shortfalls) or "none",
    )


async def _remove_every_job(scheduler: Scheduler, client: Client) -> None:
    for view in scheduler.state.list_jobs():
        with contextlib.suppress(StoreError):  # A stop is carried out even if it is not saved.
            await scheduler.stop_job(view.record.namespace, view.record.id, purge=True)
    await client.wait_empty()
