"""The I/O of one run of a task: its hooks, its cgroup and its driver."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from signal import Signals
from typing import Any

import attrs
import structlog
import trio

from corelet.cgroupslib import NO_CPUS, CgroupError, CpuSet, Limits, kill_escaped, ticks_since_boot
from corelet.concurrency import Backoff
from corelet.descriptors import why_out_of_descriptors
from corelet.drivers import DriverError, ExecSession, ExitResult, Started, TaskRun
from corelet.hooks import AllocSetup, HookError, TaskSetup
from corelet.model import (
    Allocation,
    EventType,
    InvalidError,
    Task,
    borrows,
    lends,
    task_level,
    why_too_weak,
)
from corelet.runtime.cores._state import KILL_TIMEOUT_S
from corelet.runtime.plugins._calls import DriverTimeoutError
from corelet.runtime.plugins._levels import LevelLimit, limit_of
from corelet.runtime.plugins._loaded import LoadedDriver
from corelet.runtime.runners import _run_records as records
from corelet.runtime.runners._context import Context
from corelet.runtime.runners._fallback_driver import FallbackDriver
from corelet.runtime.runners._foreign_run import locate_run
from corelet.runtime.runners._run_records import RUNS, STARTED_RUNS, RunOwner, RunSpec, StartedRun
from corelet.runtime.runners._task_state import Ended, Input, NewEvent, StopRequest, unknown_exit
from corelet.store import wait_durable

ADOPTION_BACKOFF = Backoff(most_s=5)

log = structlog.get_logger()


@attrs.define(eq=False, kw_only=True)
class Run:
    """One attempt at a task, from its `prestart` hooks until its cgroup is gone."""

    _context: Context
    id: str
    owner: RunOwner
    _add_event: Callable[[NewEvent], None] = lambda _: None
    # These are None until the run is prepared or adopted.
    driver: LoadedDriver | None = None
    task_run: TaskRun[Any] | None = None
    _spec: RunSpec | None = None
    started: Started = Started(None)  # As its driver last said.
    has_fallback_driver: bool = False
    hidden: Mapping[str, str] = attrs.field(factory=dict, repr=False)  # As in `TaskSetup`.
    _why_too_weak: Callable[[str, str], str | None] = lambda why, level: None  # For its job.
    is_launched: bool = False  # Started or adopted by this agent.
    sized_to: Limits | None = None  # The limits that this agent last gave its driver.

    async def prepare(self, setup: AllocSetup, task: Task, number: int) -> None:
        """Run the hooks and the driver's `prepare`, and make the run's id durable."""
        spec = await self.describe(setup, task, number)
        driver, task_run = self.attached()
        await driver.prepare(task_run)
        self._save(spec)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait_durable, self._context.inventory)
            await wait_durable(self._context.store)

    def _save(self, spec: RunSpec) -> None:
        self._spec = spec
        self._context.store.stage(RUNS, self._key, spec)
        self.add_to_inventory()

    def add_to_inventory(self) -> None:
        if self._spec is not None:
            self._context.inventory.stage(STARTED_RUNS, self.id, StartedRun(self.owner, self._spec))

    def update(self, owner: RunOwner) -> None:
        """Follow an update in place, which may ask for another way to stop the task."""
        if owner != self.owner:
            self.owner = owner
            if self.task_run is not None:
                self.task_run = attrs.evolve(self.task_run, kill_signal=self._kill_signal)
            self.add_to_inventory()

    @property
    def limits(self) -> Limits:
        """The limits that the task is to have, as its job now stands."""
        driver, task_run = self.attached()
        return driver.spec.limits(task_run.config, self.owner.limits)

    async def resize(self, limits: Limits) -> None:
        if limits != self.sized_to:
            await self._context.cores.resizes.set_limits(self.id, limits)
            driver, task_run = self.attached()
            self.task_run, self.sized_to = attrs.evolve(task_run, limits=limits), None
            await driver.resize(self.task_run)
            self.sized_to = limits

    @property
    def _key(self) -> str:
        return records.task_key(self.owner.alloc_id, self.owner.task_name)

    @property
    def _kill_signal(self) -> Signals | None:
        return Signals[self.owner.kill_signal] if self.owner.kill_signal else None

    async def describe(self, parent: AllocSetup, task: Task, number: int) -> RunSpec:
        """Run the `prestart` hooks, and plan the run's cgroup."""
        driver = await self._context.drivers.load(task.driver)
        no_cgroup = await driver.why_no_cgroup(self._context.cores.partitions)
        setup = TaskSetup(
            parent=parent,
            node=self._context.node(),
            task=task,
            capabilities=driver.capabilities,
            is_first_run=number == 1,
            emit=lambda type_, message: self._add_event(NewEvent.of(type_, message)),
            isolation=self._check_isolation(parent.alloc, task, number, no_cgroup, driver),
        )
        for hook in self._context.task_hooks:
            setup = await hook.prestart(setup)
            assert setup, f"{type(hook).__name__}.prestart must return the setup"
            self.hidden = setup.hidden
        config = driver.spec.decode_task_config(setup.config)
        if problems := driver.refusals(config):
            raise InvalidError(problems)
        assert setup.logs is not None
        where = (parent.alloc.id, task.name, self.id, driver.spec.preferred_cpus(config))
        asker = parent.alloc.job, parent.alloc.group, task
        cgroup = await self._context.cores.assign_cgroup(
            *where,
            is_affinity_only=bool(no_cgroup),
            joins_lending=lends(*asker) or borrows(*asker),
            is_foreign=driver.capabilities.cgroup != "given",
        )
        spec = records.assemble(RunSpec, parent, setup, number=number, cgroup=cgroup)
        self._attach(driver, config, spec)
        return spec

    def _check_isolation(
        self, alloc: Allocation, task: Task, number: int, no_cgroup: str, driver: LoadedDriver
    ) -> str:
        """Describe the run's level. It may have fallen since the allocation was placed."""
        node_level = self._context.cores.partitions.level
        limit = LevelLimit("affinity", no_cgroup) if no_cgroup else driver.levels.limit
        asker = alloc.job, alloc.group, task
        self._why_too_weak = functools.partial(why_too_weak, *asker, node_level)
        if why := self._why_too_weak(limit.why, limit.level):
            raise CgroupError(why)
        level = f"Isolation level {task_level(node_level, limit.why, limit.level)}"
        if not no_cgroup:
            return limit.describe(node_level)
        message = f"{level}: its driver pins the task, as {no_cgroup}"
        if number > 1:  # Only the first run has a `Task Setup` event.
            self._emit(message)
        return message

    async def restore(self, spec: RunSpec) -> None:
        self.hidden = spec.hidden
        try:
            driver = await self._context.drivers.load(self.owner.driver)
            self._attach(driver, driver.spec.decode_task_config(spec.config), spec)
        except (DriverError, InvalidError) as error:
            self.use_fallback_driver(spec, str(error))

    def use_fallback_driver(self, spec: RunSpec, why: str) -> None:
        """Carry on without the driver, by the task's cgroup alone."""
        self._emit(f"Watching the task without its driver: {why}")
        fallback = FallbackDriver(self._context.cores, self._context.keeper)
        self._attach(LoadedDriver.of(self.owner.driver, fallback), None, spec)
        self.has_fallback_driver = True

    async def launch(self) -> None:
        driver, task_run = self.attached()
        cores, began = self._context.cores, ticks_since_boot()
        task_run = attrs.evolve(task_run, limits=self.limits)  # It may have been resized by now.
        async with cores.starting(task_run.cgroup, task_run.limits, self._pin) as cpus:
            self.task_run = task_run = attrs.evolve(task_run, cpus=cpus)
            self.started = started = await driver.start(task_run)
            if started.handle and self._spec:
                self.task_run = attrs.evolve(self.task_run, handle=started.handle)
                self._save(attrs.evolve(self._spec, handle=started.handle))
            await self._locate(started.pid, cpus)
        self.sized_to, self.is_launched = task_run.limits, True
        if started.pid and (escape := await cores.find_escape(self.task_run.cgroup, started.pid)):
            # Neither the cgroup nor such a driver can be relied on to end it.
            kill = functools.partial(kill_escaped, born_since=began, timeout_s=KILL_TIMEOUT_S)
            try:
                await cores.blocking(kill, started.pid)
            except CgroupError as error:
                self._emit(str(error))
            await self.kill()
            raise DriverError(f"killed the task: it started outside its cgroup: {escape}")

    async def adopt(self) -> bool:
        """Take the run over from an earlier agent, and say whether it had been started."""
        driver, task_run = self.attached()
        self._context.cores.assume_limits(self.id, task_run.limits)
        async with self._context.cores.starting(task_run.cgroup, None, self._pin):
            try:
                found = await driver.recover(task_run)
            except DriverTimeoutError as error:  # Until it is adopted, it cannot be stopped.
                raise DriverError(str(error)) from None
            if found:
                await self._locate(found.pid, self._context.cores.partitions.usable)
        self.started, self.is_launched = found or self.started, found is not None
        return found is not None

    async def _locate(self, pid: int | None, born_on: CpuSet) -> None:
        """Find a task whose driver chooses its cgroup, and hold it to the level that it needs."""
        driver, task_run = self.attached()
        if not (task_run.cgroup.foreign and self._spec):
            return
        cores, expected = self._context.cores, driver.levels.limit
        cgroup = await locate_run(cores, driver, task_run, pid, born_on)
        if cgroup.foreign != task_run.cgroup.foreign:
            self.task_run = attrs.evolve(self.attached()[1], cgroup=cgroup)
            self._save(attrs.evolve(self._spec, cgroup=cgroup))
            if (limit := limit_of(cgroup.foreign)) != expected:
                self._emit(limit.describe(cores.partitions.level))
            if why := self._why_too_weak(limit.why, limit.level):
                await self.kill()
                raise DriverError(why)

    async def wait(self) -> Ended:
        driver, task_run = self.attached()
        try:
            result = await driver.wait(task_run)
        except DriverError as error:
            return unknown_exit(str(error))
        cores = self._context.cores
        # Also after exit code 0: a script seldom notices that the kernel killed one of its steps.
        with contextlib.suppress(CgroupError):  # The exit status matters more than its cause.
            if await cores.blocking(cores.partitions.oom_kills, task_run.cgroup):
                result = attrs.evolve(result, oom_killed=True)
        return _describe_exit(result)

    async def interrupt(self) -> None:
        driver, _ = self.attached()
        await self._stop(self._kill_signal or driver.capabilities.stop_signal)

    async def kill(self) -> None:
        _, task_run = self.attached()
        with contextlib.suppress(CgroupError):  # Cleaning up tries again, and reports it.
            await self._context.cores.kill(task_run.cgroup)
        await self._stop(Signals.SIGKILL)

    async def clean(self, must_be_saved: Callable[[], bool]) -> None:
        """Remove all trace of the run, however far it got. It is safe to repeat."""
        # The driver is about to forget the exit status.
        await wait_durable(self._context.store, must_be_saved)
        await self.destroy()
        self._context.store.stage(RUNS, self._key, None)

    async def destroy(self) -> None:
        if self.driver is not None and self.task_run is not None:
            try:
                await self.driver.destroy(self.task_run)
            except DriverError:
                await self._context.cores.kill(self.task_run.cgroup)
                raise
        self._spec = None
        self._context.inventory.stage(STARTED_RUNS, self.id, None)
        await self._context.cores.remove_cgroup(self.id)

    async def _stop(self, signal: Signals) -> None:
        driver, task_run = self.attached()
        try:
            await driver.stop(task_run, signal)
        except DriverError as error:
            self._emit(str(error))

    async def _pin(self, cpus: CpuSet) -> None:
        driver, task_run = self.attached()
        try:
            await driver.pin(task_run, cpus)
        except DriverError as error:
            self._emit(str(error))
            what = f"{self.owner.name} has no cgroup, and its driver did not move it"
            raise CgroupError(f"{what}: {str(error) or 'it gives no reason'}") from None

    def _emit(self, message: str) -> None:
        message = str(message)  # A driver may pass anything, and events must be saved.
        self._add_event(NewEvent.of(EventType.DRIVER, message, "driver_message"))

    def attached(self) -> tuple[LoadedDriver, TaskRun[Any]]:
        assert self.driver is not None and self.task_run is not None
        return self.driver, self.task_run

    def _attach(self, driver: LoadedDriver, config: object, spec: RunSpec) -> None:
        node = self._context.node()
        self.driver, self._spec = driver.hiding(self.hidden), spec
        self.task_run = records.assemble(
            TaskRun,
            self.owner,
            spec,
            id=self.id,
            config=config,
            limits=driver.spec.limits(config, self.owner.limits),
            kill_signal=self._kill_signal,
            node_cpu_mhz=node.cpu_mhz,
            node_cpu_count=len(node.cpus),
            cpus=NO_CPUS,
            create_child_cgroup=functools.partial(self._context.cores.create_child, spec.cgroup),
            emit=self._emit,
        )


@attrs.frozen
class RunControl:
    """The `TaskControl` that hooks are given for one run."""

    _run: Run
    _send: Callable[[Input], None]
    is_stopping: Callable[[], bool]

    def emit(self, type_: EventType, message: str) -> None:
        self._send(NewEvent.of(type_, message))

    def restart(self, reason: str, *, is_failure: bool = False) -> None:
        self._send(StopRequest("restart", reason=reason, is_failure=is_failure))

    def fail(self, message: str) -> None:
        self._send(NewEvent(EventType.HOOK_FAILED, message, {"message": message}, fails_task=True))
        self._send(StopRequest("stop"))

    async def signal(self, signal: Signals) -> None:
        driver, task_run = self._run.attached()
        await driver.signal(task_run, signal)

    def exec(self, argv: Sequence[str]) -> contextlib.AbstractAsyncContextManager[ExecSession]:
        driver, task_run = self._run.attached()
        return driver.exec(task_run, argv, tty=False)


def describe_failure(error: Exception) -> Ended:
    """Turn the error that kept a run from starting into the run's end."""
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
    return Ended("failure" if recoverable else "fatal", NewEvent.of(type_, message, key))


def _describe_exit(result: ExitResult) -> Ended:
    if result.exit_code is None:
        return unknown_exit(result.message or "it ended while nothing was watching")
    is_success = result.exit_code == 0 and not result.oom_killed
    message = result.message
    if result.oom_killed and result.exit_code == 0:
        message = "OOM Killed: one of its processes ran out of memory, so the task has failed"
    elif result.oom_killed:
        message = message or "OOM Killed"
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
    event = NewEvent(EventType.TERMINATED, ", ".join(parts), details)
    return Ended("success" if is_success else "failure", event)
