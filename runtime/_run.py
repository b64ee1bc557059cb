"""The I/O of one run of a task: its hooks, its cgroup and its driver."""

import contextlib
import functools
import math
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from signal import Signals
from typing import Any

import attrs
import structlog

from corelet.cgroupslib import (
    NO_CPUS,
    CgroupError,
    CpuSet,
    Limits,
    TaskCgroup,
    kill_escaped,
    ticks_since_boot,
)
from corelet.descriptors import why_out_of_descriptors
from corelet.drivers import (
    DriverError,
    ExitResult,
    LogSpec,
    Mount,
    NetworkNamespace,
    Started,
    TaskDirs,
    TaskRun,
    decode_config,
)
from corelet.hooks import AllocSetup, HookError, TaskSetup
from corelet.model import Allocation, EventType, InvalidError, Task, task_level, why_too_weak
from corelet.runtime._context import Context
from corelet.runtime._core_books import KILL_TIMEOUT_S
from corelet.runtime._discovery import AnyDriver
from corelet.runtime._driver_calls import DriverTimeoutError, call_driver, contained
from corelet.runtime._store import wait_durable
from corelet.runtime._task_state import Ended, Note, unknown_exit
from corelet.runtime._unclaimed import UnclaimedDriver
from corelet.runtime._validation import ask_no_cgroup, ask_preferred_cpus, ask_refusals

START_DEADLINE_S = 300.0
CALL_DEADLINE_S = 120.0

log = structlog.get_logger()


@attrs.frozen(kw_only=True)
class RunSpec:
    """What the hooks made of a run. It is saved, so that adopting a task depends on no hook."""

    number: int
    config: Mapping[str, Any]
    env: Mapping[str, str]
    user: str
    dirs: TaskDirs
    logs: LogSpec
    cgroup: TaskCgroup
    device_files: tuple[str, ...] = ()
    network: NetworkNamespace | None = None
    resolv_conf: Path | None = None
    mounts: tuple[Mount, ...] = ()


def run_id_of(alloc: Allocation, task: Task, number: int) -> str:
    """Built from no name in the job, so it is safe as a path, a unit or a container's name."""
    index = [one.name for one in alloc.group.tasks].index(task.name)
    return f"{alloc.id.replace('-', '')}.{index}.{number}"


def task_key(alloc_id: str, task: str) -> str:
    return f"{alloc_id}/{task}"


@attrs.define(eq=False, kw_only=True)
class Run:
    _context: Context
    _alloc: Allocation
    _task: Task
    _number: int
    _note: Callable[[Note], None]
    # Both are None until the run is prepared or adopted.
    driver: AnyDriver | None = None
    handle: TaskRun[Any] | None = None

    @property
    def id(self) -> str:
        return run_id_of(self._alloc, self._task, self._number)

    async def prepare(self, setup: AllocSetup) -> None:
        spec = await self.describe(setup)
        driver, handle = self.attached()
        await call_driver(math.inf, driver.prepare, handle)
        self._context.store.stage("run", task_key(self._alloc.id, self._task.name), spec)
        await wait_durable(self._context.store)

    async def describe(self, parent: AllocSetup) -> RunSpec:
        driver = await self._context.drivers.get(self._task.driver)
        no_cgroup = await ask_no_cgroup(driver, self._context.cores.partitions)
        setup = TaskSetup(
            parent=parent,
            node=self._context.node(),
            task=self._task,
            capabilities=driver.capabilities,
            is_first_run=self._number == 1,
            emit=lambda type_, message: self._note(Note(type_, message, {"message": message})),
            isolation=self._check_isolation(no_cgroup),
        )
        for hook in self._context.task_hooks:
            setup = await hook.prestart(setup)
        config = _decode(driver, setup.config)
        if problems := ask_refusals(type(driver), config, driver.config):
            raise InvalidError(problems)
        assert setup.logs is not None
        seat = (self._alloc.id, self._task.name, self.id, ask_preferred_cpus(type(driver), config))
        spec = RunSpec(
            number=self._number,
            config=setup.config,
            env=setup.env,
            user=setup.user,
            dirs=setup.dirs,
            logs=setup.logs,
            device_files=setup.device_files,
            network=parent.network,
            resolv_conf=parent.resolv_conf,
            mounts=setup.mounts,
            cgroup=await self._context.cores.seat(*seat, is_loose=bool(no_cgroup)),
        )
        self._attach(driver, config, spec)
        return spec

    def _check_isolation(self, no_cgroup: str) -> str:
        """Describe the run's level. It may have fallen since the allocation was placed."""
        alloc, node_level = self._alloc, self._context.cores.partitions.level
        if why := why_too_weak(alloc.job, alloc.group, self._task, node_level, no_cgroup):
            raise CgroupError(why)
        level = f"Isolation level {task_level(node_level, no_cgroup)}"
        if not no_cgroup:
            return level
        message = f"{level}: its driver pins the task, as {no_cgroup}"
        if self._number > 1:  # Only the first run has a `Task Setup` event.
            self._emit(message)
        return message

    async def restore(self, spec: RunSpec) -> None:
        try:
            driver = await self._context.drivers.get(self._task.driver)
            self._attach(driver, _decode(driver, spec.config), spec)
        except (DriverError, InvalidError) as error:
            self.disown(spec, str(error))

    def disown(self, spec: RunSpec, why: str) -> None:
        """Carry on without the driver, by the task's cgroup alone."""
        self._emit(f"Watching the task without its driver: {why}")
        self._attach(UnclaimedDriver(self._context.cores, self._context.keeper), None, spec)

    async def launch(self) -> None:
        driver, handle = self.attached()
        cores, began = self._context.cores, ticks_since_boot()
        async with cores.starting(handle.cgroup, handle.limits, self._pin) as cpus:
            self.handle = handle = attrs.evolve(handle, cpus=cpus)
            started = await call_driver(START_DEADLINE_S, driver.start, handle, returns=Started)
        if started.pid and (escape := await cores.find_escape(handle.cgroup, started.pid)):
            # Neither the cgroup nor such a driver can be relied on to end it.
            kill = functools.partial(kill_escaped, born_since=began, timeout_s=KILL_TIMEOUT_S)
            try:
                await cores.blocking(kill, started.pid)
            except CgroupError as error:
                self._emit(str(error))
            await self.kill()
            raise DriverError(f"stopped the task, as its driver let it escape: {escape}")

    async def adopt(self) -> bool:
        """Whether an earlier agent had started the run."""
        driver, handle = self.attached()
        async with self._context.cores.starting(handle.cgroup, None, self._pin):
            try:
                found = await call_driver(
                    CALL_DEADLINE_S, driver.recover, handle, returns=Started | None
                )
            except DriverTimeoutError as error:  # Until it is adopted, it cannot be stopped.
                raise DriverError(str(error)) from None
        return found is not None

    async def wait(self) -> Ended:
        driver, handle = self.attached()
        try:
            result = await call_driver(math.inf, driver.wait, handle, returns=ExitResult)
        except DriverError as error:
            return unknown_exit(str(error))
        cores = self._context.cores
        # The kernel may have killed only a child, and a task that then succeeds has coped.
        if result.exit_code != 0:
            with contextlib.suppress(CgroupError):  # The exit status matters more than its cause.
                if await cores.blocking(cores.partitions.oom_kills, handle.cgroup):
                    result = attrs.evolve(result, oom_killed=True)
        return _describe_exit(result)

    async def interrupt(self) -> None:
        named = self._task.kill_signal
        driver, _ = self.attached()
        await self._stop(Signals[named] if named else driver.capabilities.stop_signal)

    async def kill(self) -> None:
        _, handle = self.attached()
        with contextlib.suppress(CgroupError):  # Cleaning up tries again, and reports it.
            await self._context.cores.kill(handle.cgroup)
        await self._stop(Signals.SIGKILL)

    async def clean(self, must_be_saved: Callable[[], bool]) -> None:
        """Safe to repeat, and for a run that got only part of the way."""
        # The driver is about to forget the exit status.
        await wait_durable(self._context.store, must_be_saved)
        if self.driver is not None and self.handle is not None:
            try:
                await call_driver(CALL_DEADLINE_S, self.driver.destroy, self.handle)
            except DriverError:
                await self._context.cores.kill(self.handle.cgroup)
                raise
        await self._context.cores.vacate(self.id)
        self._context.store.stage("run", task_key(self._alloc.id, self._task.name), None)

    async def _stop(self, signal: Signals) -> None:
        driver, handle = self.attached()
        await self._try(driver.stop, handle, signal)

    async def _pin(self, cpus: CpuSet) -> None:
        driver, handle = self.attached()
        if error := await self._try(driver.pin, handle, cpus):
            name = f"{self._alloc.name}.{self._task.name}"
            raise CgroupError(f"{name} has no cgroup, and its driver did not move it: {error}")

    async def _try(self, method: Callable[..., Awaitable[None]], *arguments: Any) -> str:
        """Gives the error, of which the task's events tell too."""
        try:
            await call_driver(CALL_DEADLINE_S, method, *arguments)
        except DriverError as error:
            self._emit(str(error))
            return str(error) or "it gives no reason"
        return ""

    def _emit(self, message: str) -> None:
        message = str(message)  # A driver may pass anything, and events must be saved.
        self._note(Note(EventType.DRIVER, message, {"driver_message": message}))

    def attached(self) -> tuple[AnyDriver, TaskRun[Any]]:
        assert self.driver is not None and self.handle is not None
        return self.driver, self.handle

    def _attach(self, driver: AnyDriver, config: object, spec: RunSpec) -> None:
        alloc, node = self._alloc, self._context.node()
        resources = alloc.resources[self._task.name]
        self.driver = driver
        self.handle = TaskRun(
            id=self.id,
            alloc_id=alloc.id,
            namespace=alloc.job.namespace,
            job_id=alloc.job.id,
            job_name=alloc.job.name,
            group_name=alloc.group_name,
            task_name=self._task.name,
            config=config,
            env=spec.env,
            user=spec.user,
            dirs=spec.dirs,
            logs=spec.logs,
            device_files=spec.device_files,
            network=spec.network,
            resolv_conf=spec.resolv_conf,
            mounts=spec.mounts,
            ports=tuple(port for port in alloc.ports if port.task in ("", self._task.name)),
            limits=Limits(
                cpu_mhz=resources.cpu_mhz,
                memory_mb=resources.memory_mb,
                memory_max_mb=resources.memory_max_mb,
                pids=self._context.pids_limit,
            ),
            node_cpu_mhz=node.cpu_mhz,
            node_cpu_count=len(node.cpus),
            cgroup=spec.cgroup,
            cpus=NO_CPUS,
            create_child_cgroup=functools.partial(self._context.cores.create_child, spec.cgroup),
            emit=self._emit,
        )


def _decode(driver: AnyDriver, config: Mapping[str, Any]) -> Any:
    with contained(type(driver), "task_config", InvalidError):
        return decode_config(driver.task_config, config)


def describe_failure(error: Exception) -> Ended:
    """Why a run did not start, as its last event."""
    message, recoverable = str(error), False
    match error:
        case HookError():
            type_, recoverable = error.event, error.recoverable
        case DriverError():
            type_, recoverable = EventType.DRIVER_FAILURE, error.recoverable
        case InvalidError():
            type_ = EventType.FAILED_VALIDATION
        case CgroupError():
            type_, recoverable = EventType.SETUP_FAILURE, True
        case _ if why := why_out_of_descriptors(error):
            type_, message, recoverable = EventType.SETUP_FAILURE, f"cannot start: {why}", True
        case _:
            log.error("a fault while starting a task", exc_info=error)
            type_, message = EventType.SETUP_FAILURE, f"internal error: {error!r}"
    key = {
        EventType.DRIVER_FAILURE: "driver_error",
        EventType.FAILED_VALIDATION: "validation_error",
        EventType.ARTIFACT_FAILED: "download_error",
    }.get(type_, "setup_error")
    return Ended("failure" if recoverable else "fatal", Note(type_, message, {key: message}))


def _describe_exit(result: ExitResult) -> Ended:
    if result.exit_code is None:
        return unknown_exit(result.message or "it ended while nothing was watching")
    message = result.message or ("OOM Killed" if result.oom_killed else "")
    parts = [f"Exit Code: {result.exit_code}"]
    details = {
        "exit_code": str(result.exit_code),
        "signal": str(result.signal),
        "oom_killed": str(result.oom_killed).lower(),
    }
    if result.signal:
        parts.append(f"Signal: {result.signal}")
    if message:
        parts.append(f'Exit Message: "{message}"')
        details["exit_message"] = message
    note = Note(EventType.TERMINATED, ", ".join(parts), details)
    return Ended("success" if result.exit_code == 0 else "failure", note)
