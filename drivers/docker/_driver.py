"""The life of a run's container, from its image to its removal."""

import contextlib
import functools
import math
import os
from collections.abc import Awaitable, Callable, Sequence
from signal import Signals

import attrs
import structlog
import trio

from corelet.drivers import (
    INTERFACE_VERSION,
    NO_CPUS,
    Capabilities,
    CpuSet,
    Driver,
    DriverError,
    ExecSession,
    ExitResult,
    Fingerprint,
    Host,
    Problem,
    Started,
    StartInDoubtError,
    TaskCgroup,
)
from corelet.drivers.docker._check import find_problems
from corelet.drivers.docker._config import DockerRun, PluginConfig, TaskConfig
from corelet.drivers.docker._confinement import (
    confinement,
    engines_cpus,
    is_in_container,
    sees_our_cgroups,
    why_foreign,
    why_wrong_cgroup_driver,
)
from corelet.drivers.docker._containers import Container, Containers
from corelet.drivers.docker._engine import Engine, NoAnswerError, NoEngineError, ignoring
from corelet.drivers.docker._events import ContainerWatch, EngineEvents
from corelet.drivers.docker._exec import open_session
from corelet.drivers.docker._exits import MADE_UP_CODES, exit_result
from corelet.drivers.docker._images import Images
from corelet.drivers.docker._netns_helper import NetnsHelpers
from corelet.drivers.docker._orphans import reap_orphans
from corelet.drivers.docker._output import ContainerOutput
from corelet.drivers.docker._paths import HostPaths
from corelet.drivers.docker._realtime import make_realtime
from corelet.drivers.docker._request import (
    NETNS_HELPER_SUFFIX,
    Json,
    build_request,
    container_name,
    resized_fields,
)

_RETRY_S = 5  # After an inspection failed, if no event comes first.
_EXIT_NOTICE_S = 1  # How long after its output has ended the engine may take to report an exit.

_log = structlog.get_logger(__name__)


@attrs.define(eq=False)
class _RunState:
    cpus: CpuSet = NO_CPUS  # The latest that `pin` asked for.
    pinned: CpuSet = NO_CPUS  # What the engine last took from us, for a run with no cgroup.
    # So that a repair cannot overtake a move, and put the container back on an owner's cpus.
    pinning: trio.Lock = attrs.Factory(trio.Lock)
    # `EngineEvents.connection` when we attached. Unless it is unbroken, output may be missing.
    attached_in: object = None
    may_have_container: bool = True
    result: ExitResult | None = None


class DockerDriver(Driver[TaskConfig, PluginConfig]):
    """Runs each task in a container. A run's handle is its container's id."""

    interface_version = INTERFACE_VERSION
    task_config = TaskConfig
    plugin_config = PluginConfig
    capabilities = Capabilities(
        filesystem="image",
        stop_signal=Signals.SIGTERM,
        signal=True,
        exec=True,
        network=True,
        resolv_conf=True,
        mounts=True,
        mount_propagation=True,
        realtime=True,
    )

    def __init__(self, config: PluginConfig, host: Host) -> None:
        super().__init__(config, host)
        spawner, self._spawned = trio.open_memory_channel[Callable[[], Awaitable[None]]](math.inf)
        self._spawn = spawner.send_nowait
        self._engine = Engine(config)
        self._containers = Containers(self._engine, host.agent_id)
        self._netns_helpers = NetnsHelpers(self._engine, self._containers, host.agent_id)
        self._events = EngineEvents(self._engine, host.agent_id)
        self._images = Images(self._engine, config, self._spawn, host.state_dir)
        self._output = ContainerOutput(self._engine, host.keeper, self._spawn)
        self._states: dict[str, _RunState] = {}
        self._judged: tuple[Json | None, str] = None, ""  # An `info`, and why it is foreign.
        if unused := config.settings_without_effect():
            _log.warning("these docker plugin settings have no effect", settings=unused)

    @classmethod
    def check(cls, config: TaskConfig, plugin: PluginConfig) -> Sequence[Problem]:
        return find_problems(config, plugin, filled_in=False)

    @classmethod
    def preferred_cpus(cls, config: TaskConfig) -> CpuSet:
        with contextlib.suppress(ValueError):  # `check` reports it.
            return CpuSet.parse(config.cpuset_cpus)
        return NO_CPUS

    @classmethod
    def memory_max_mb(cls, config: TaskConfig, memory_mb: int) -> int:
        return config.memory_hard_limit

    async def serve(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._events.follow)
            async for task in self._spawned:
                nursery.start_soon(_contain_faults, task)

    async def fingerprint(self) -> Fingerprint:
        engine = self._engine
        describe = functools.partial(engine.describe, timeout_s=engine.deadlines.health_s)
        attributes: dict[str, str] = {}
        try:
            info = await describe("/info")
            with ignoring("gone"):
                for subnet in (await describe("/networks/bridge"))["IPAM"]["Config"] or ():
                    if gateway := subnet.get("Gateway"):
                        attributes.setdefault("bridge_ip", gateway)
            if await self._why_foreign(info):
                attributes["foreign_cgroups"] = "true"
        except NoEngineError as error:
            return Fingerprint(healthy=False, detected=False, reason=str(error), cause=error.cause)
        except DriverError as error:
            return Fingerprint(healthy=False, reason=str(error))
        attributes["version"] = info["ServerVersion"]
        attributes["cgroup_driver"] = info["CgroupDriver"]
        attributes["cpusets"] = str(info["CPUSet"]).lower()
        attributes["os_type"] = info["OSType"]
        attributes["runtimes"] = ",".join(sorted(info["Runtimes"]))
        if self.config.allow_privileged:
            attributes["privileged.enabled"] = "true"
        if self.config.volumes.enabled:
            attributes["volumes.enabled"] = "true"
        return Fingerprint(healthy=True, attributes=attributes)

    async def why_no_cgroup(self, cgroup: TaskCgroup) -> str:
        info = await self._events.engine_info(timeout_s=self._engine.deadlines.health_s)
        return await self._why_no_cgroup(info, cgroup)

    async def prepare(self, run: DockerRun) -> None:
        self._state(run).may_have_container = False
        self._require_allowed(run)
        await self._engine.retry_while_away(lambda: self._images.acquire(run, self._paths(run)))

    async def start(self, run: DockerRun) -> Started:
        self._require_allowed(run)
        state = self._state(run)
        state.may_have_container = True
        agent_id, paths = self.host.agent_id, self._paths(run)
        build = functools.partial(build_request, run, self.config, agent_id=agent_id, paths=paths)
        request = await trio.to_thread.run_sync(build)
        create = functools.partial(self._create, run, state)
        retry = self._engine.retry_while_away

        async def attempt() -> None:
            await create(run.id, request)
            if self._is_logged(run) and not await self.host.keeper.find(run):
                state.attached_in = await self._events.connection()
                await self._output.attach(run)
            try:
                await self._containers.start(run.id)
            except NoEngineError:
                raise
            except NoAnswerError as error:  # A second call could be a second run.
                raise DriverError(str(error), recoverable=True) from error

        async with contextlib.AsyncExitStack() as stack:
            await retry(lambda: stack.enter_async_context(self._netns_helpers.running(run, create)))
            await retry(attempt)
        container = await retry(lambda: self._containers.find(run.id))
        await make_realtime(run)
        return _started(run, container) if container else Started(None)

    async def wait(self, run: DockerRun) -> ExitResult:
        state = self._state(run)
        with self._events.watch(run.id) as watch:
            while state.result is None:
                try:
                    await self._check_container(run, state, watch)
                except DriverError:  # A failed inspection is not an exit.
                    state.attached_in = None
                    with trio.move_on_after(_RETRY_S):
                        await watch.changed.wait()
        return state.result

    async def stop(self, run: DockerRun, signal: Signals) -> None:
        async def attempt() -> None:
            if run.kill_signal is None and signal == self.capabilities.stop_signal:
                await self._containers.send_default_stop_signal(run.id)
            else:
                await self._containers.signal(run.id, signal)

        await self._engine.retry_while_away(attempt)

    async def signal(self, run: DockerRun, signal: Signals) -> None:
        if not await self._containers.signal(run.id, signal):
            raise DriverError(f"cannot send {signal.name} to the task: it is not running")

    async def destroy(self, run: DockerRun) -> None:
        is_known = run.id in self._states
        try:
            if self._state(run).may_have_container:
                await self._engine.retry_while_away(lambda: self._remove(run))
        except NoEngineError:
            if is_known:
                raise
            # An earlier agent's run, which may have failed for the very lack of an engine.
        await self.host.keeper.forget(run)
        self._images.release(run)
        self._states.pop(run.id, None)

    async def recover(self, run: DockerRun) -> Started | None:
        state = self._state(run)
        container = await self._engine.retry_while_away(lambda: self._containers.find(run.id))
        # Another id means that the run's container was removed, and a copy made under its name.
        if container is None or run.handle not in ("", container.id):
            return None
        if not container.has_started:
            if await self._events.remembers("create", container.id):
                return None
            # An engine that is killed in the middle of a start keeps no record of it.
            raise StartInDoubtError(
                "cannot start the container: the Docker Engine may have restarted in the middle "
                "of that, so the program may have begun. The task's restart policy applies."
            )
        self._images.hold(run)
        if not run.handle:  # Its `start` may not have got that far.
            try:
                await make_realtime(run)
            except DriverError as error:
                run.emit(str(error))
        await self._netns_helpers.kill(run)
        connection = await self._events.connection()
        if await self.host.keeper.find(run):
            state.attached_in = connection
        return _started(run, container)

    def exec(
        self, run: DockerRun, argv: Sequence[str], *, tty: bool
    ) -> contextlib.AbstractAsyncContextManager[ExecSession]:
        return open_session(self._engine, self._spawn, container_name(run.id), argv, tty=tty)

    async def pin(self, run: DockerRun, cpus: CpuSet) -> None:
        state = self._states.get(run.id) or _RunState()
        state.cpus = cpus
        async with state.pinning:
            info = await self._engine.describe("/info")
            cpus = engines_cpus(info, run.cgroup, cpus, kernel=os.uname().release)
            state.pinned = NO_CPUS  # A call that fails may have worked.
            await self._containers.pin(run.id, cpus)
            state.pinned = cpus
        if run.network:
            await self._containers.pin(run.id + NETNS_HELPER_SUFFIX, cpus)

    async def resize(self, run: DockerRun) -> None:
        fields = resized_fields(run, self.config)
        # The agent has checked the use of a container that is in its cgroups.
        used = 0 if run.cgroup.path else await self._containers.memory_in_use(run.id)
        if used >= fields["mem_limit"]:
            raise DriverError(
                f"cannot limit the container to {fields['mem_limit'] >> 20} MB of memory while "
                f"it uses {used >> 20} MB. Have it free some, or restart it"
            )
        await self._containers.resize(run.id, fields)

    async def reap(self, live_run_ids: Callable[[], frozenset[str]]) -> None:
        await self._images.collect_unused()
        if self.config.gc.dangling_containers.enabled:
            with contextlib.suppress(NoEngineError):
                await reap_orphans(self._containers, self.config.gc, live_run_ids)

    async def _why_no_cgroup(self, info: Json, cgroup: TaskCgroup) -> str:
        judged, why = self._judged
        if judged is not info:  # `engine_info` repeats an answer only for the very same engine.
            self._judged = info, (why := await self._why_foreign(info))
        return why or why_wrong_cgroup_driver(info, cgroup)

    async def _why_foreign(self, info: Json) -> str:
        sees = await trio.to_thread.run_sync(sees_our_cgroups, await self._engine.find_pid())
        return why_foreign(info, kernel=os.uname().release, sees_our_cgroups=sees)

    async def _create(self, run: DockerRun, state: _RunState, run_id: str, request: Json) -> None:
        """Create a container on the run's cpus. `run_id` is the run's, or its network helper's."""
        # After a restart with another cgroup driver, a parent would mean another place.
        info = await self._events.engine_info()
        if run.cgroup.path and (why := await self._why_no_cgroup(info, run.cgroup)):
            raise DriverError(f"cannot start the container in its cgroup: {why}", recoverable=True)
        cpus = state.cpus or run.cpus
        place = confinement(info, run.cgroup, cpus, kernel=os.uname().release)
        request["HostConfig"] |= place
        container_id = await self._containers.create(run_id, request)
        if not run.cgroup.path:
            state.pinned = CpuSet.parse(place["CpusetCpus"])
            if state.cpus:  # `pin` may have come while this try, or an earlier one, made it.
                await self.pin(run, state.cpus)
        elif info["CgroupDriver"] == "cgroupfs":
            await run.create_child_cgroup(container_id)

    async def _check_container(
        self, run: DockerRun, state: _RunState, watch: ContainerWatch
    ) -> None:
        """Record the container's exit, or else keep it attached until it may have changed."""
        # In this order, since output that has ended is a loss only if the container runs on.
        is_detached = self._is_logged(run) and not await self.host.keeper.find(run)
        container = await self._containers.find(run.id)
        if container and container.hides_exit_code:
            watch.ignore_exit_code()
        if not (container and container.is_running):
            was_watched = self._events.is_unbroken(state.attached_in)
            is_unseen = not was_watched and watch.exit_code is None
            if is_unseen and container and container.exit_code in MADE_UP_CODES:
                was_watched = await self._events.remembers("die", container.id)
            state.result = exit_result(container, watch, was_watched=was_watched)
            return
        if not run.cgroup.path and container.cpus != state.pinned:
            await self._undo_update(run, state)
        if is_detached:
            state.attached_in = None  # It may exit as we attach, and then we get nothing.
            await self._output.attach(run, backfill=True)

        async def notice_end_of_output() -> None:
            with contextlib.suppress(DriverError):
                await self.host.keeper.wait_logged(run)
            await trio.sleep(_EXIT_NOTICE_S)
            watch.changed.set()

        async with trio.open_nursery() as nursery:
            if self._is_logged(run):
                nursery.start_soon(notice_end_of_output)
            await watch.changed.wait()
            nursery.cancel_scope.cancel()

    async def _undo_update(self, run: DockerRun, state: _RunState) -> None:
        async with state.pinning:
            container = await self._containers.find(run.id)  # A move may have ended since.
            if container and state.pinned and container.cpus != state.pinned:
                await self._containers.pin(run.id, state.pinned)
                drift = f"the container had cpus {container.cpus} instead of {state.pinned}"
                _log.warning(f"repaired a change made from outside: {drift}", run_id=run.id)
                run.emit(f"Repaired a change made from outside: {drift}")

    async def _remove(self, run: DockerRun) -> None:
        await self._netns_helpers.remove(run)
        container = await self._containers.find(run.id)
        if container is None:
            return
        if container.is_running:
            await self._containers.signal(run.id, Signals.SIGKILL)
        if container.has_started and self._is_logged(run):
            await self._finish_log(run)
        if self.config.gc.container or not container.has_started:
            await self._containers.remove(run.id)

    async def _finish_log(self, run: DockerRun) -> None:
        is_whole = self._events.is_unbroken(self._state(run).attached_in)
        # A stream that was attached just as the container exited never ends.
        timeout_s = self._engine.deadlines.quick_s if is_whole else _EXIT_NOTICE_S
        with trio.move_on_after(timeout_s):
            await self.host.keeper.wait_logged(run)
        if not is_whole:
            await self.host.keeper.forget(run)
            await self._output.backfill(run)

    def _require_allowed(self, run: DockerRun) -> None:
        if problems := find_problems(run.config, self.config, filled_in=True):
            raise DriverError("\n".join(problem.message for problem in problems))

    def _state(self, run: DockerRun) -> _RunState:
        return self._states.setdefault(run.id, _RunState())

    def _paths(self, run: DockerRun) -> HostPaths:
        return HostPaths(run.dirs, may_leave=self.config.volumes.enabled)

    def _is_logged(self, run: DockerRun) -> bool:
        return not (run.logs.disabled or self.config.disable_log_collection)


async def _contain_faults(task: Callable[[], Awaitable[None]]) -> None:
    """Log a task's fault, which must not end the events stream that every container needs."""
    try:
        await task()
    except Exception:
        _log.exception("a background task of the docker driver failed")


def _started(run: DockerRun, container: Container) -> Started:
    pid = container.pid if is_in_container(container.pid, container.id) else None
    address = (run.config.advertise_ipv6_address and container.ipv6_address) or container.address
    return Started(
        pid,
        address=address or container.bridge_address,
        advertises=bool(address),  # Only this host reaches the default bridge.
        ports=run.config.port_map,
        handle=container.id,
    )
