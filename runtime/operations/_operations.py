"""Finds the allocation and the task that a call names, and checks that it can be done."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from signal import Signals
from typing import Any, TypeVar

import attrs
import trio

from corelet.cgroupslib import TaskCgroup, Usage
from corelet.drivers import DriverError, ExecSession, TaskRun
from corelet.hooks import CheckResults
from corelet.model import Allocation, AllocStatus, EventType, Node, quote
from corelet.runtime.cores._manager import CpuManager
from corelet.runtime.cores._reports import CpuEvent
from corelet.runtime.noise._monitor import NoiseMonitor
from corelet.runtime.noise._shares import mean
from corelet.runtime.operations import _streams as streams
from corelet.runtime.operations._errors import OperationError
from corelet.runtime.operations._files import AllocFiles, FileInfo
from corelet.runtime.operations._followers import LogFollowers
from corelet.runtime.operations._log_files import LogCursor, Stream
from corelet.runtime.operations._sampler import HostUsage, Sampler, TaskUsage
from corelet.runtime.operations._streams import Frames, Position
from corelet.runtime.operations._watcher import Watcher
from corelet.runtime.operations._wire import checks_to_wire
from corelet.runtime.plugins._loaded import LoadedDriver
from corelet.runtime.runners._alloc_runner import AllocRunner
from corelet.runtime.runners._client import Client
from corelet.runtime.runners._context import Context
from corelet.runtime.runners._task_runner import TaskRunner
from corelet.runtime.runners._task_state import ALIVE, NewEvent
from corelet.store import StoreError

T = TypeVar("T")

SIGNAL_DEADLINE_S = 30.0


class Operations:
    """The operator's calls on this node. One that cannot be carried out raises `OperationError`."""

    def __init__(
        self,
        client: Client,
        context: Context,
        watcher: Watcher,
        check_results: CheckResults,
        *,
        disable_remote_exec: bool = False,
    ) -> None:
        self._check_results, self._disable_remote_exec = check_results, disable_remote_exec
        self._client, self._context, self._watcher = client, context, watcher
        self._threads = trio.CapacityLimiter(8)  # Readers must not hold up the start of a task.
        self._followers = LogFollowers(self._blocking)
        self._sampler = Sampler(
            context.cores.partitions, self._blocking, self._running_cgroups, self._driver_statistics
        )
        self.noise = NoiseMonitor(context.cores, self._blocking, self._report_cpu_event)

    @property
    def node(self) -> Node:
        return self._context.node()

    @property
    def cores(self) -> CpuManager:
        return self._context.cores

    def allocations(self) -> list[tuple[Allocation, AllocStatus]]:
        return [(runner.setup.alloc, runner.status) for runner in self._client.runners.values()]

    def allocation(self, alloc_id: str) -> Allocation:
        return self._runner(alloc_id).setup.alloc

    def sees_host_files(self, alloc_id: str, task: str) -> bool:
        """Say whether a command in that running task would have no filesystem isolation."""
        driver, _ = _live_run(_task(self._runner(alloc_id), task), "run a command in")
        return driver.capabilities.filesystem == "none"

    def checks(self, alloc_id: str) -> dict[str, object]:
        alloc = self.allocation(alloc_id)
        return checks_to_wire(alloc, self.node, self._check_results.of(alloc))

    @contextlib.asynccontextmanager
    async def logs(
        self, alloc_id: str, task: str, stream: Stream, position: Position, *, follow: bool
    ) -> AsyncIterator[Frames]:
        runner = self._runner(alloc_id)
        found = _task(runner, task)
        action = f"cannot read the logs of task {quote(task)}"
        if found.task.log_config.disabled:
            raise OperationError("missing", f"{action}: its job has disabled them")
        if not found.record.state.started_at_ns:
            raise OperationError("missing", f"{action}: it has not started yet")
        cursor = LogCursor(runner.setup.task_dirs(task).alloc / "logs", task, stream)
        watch = functools.partial(self._watcher.watching, cursor.directory)
        with streams.following(watch) if follow else contextlib.nullcontext() as changed:
            backlog_bytes = await self._blocking(streams.seek, cursor, position)
            if changed:
                frames = self._followers.frames(cursor, changed)
            else:
                frames = streams.log_frames(self._blocking, cursor, backlog_bytes)
            async with contextlib.aclosing(frames):
                yield frames

    async def list_files(self, alloc_id: str, path: str) -> list[FileInfo]:
        return await self._blocking(self._files(alloc_id).entries, path)

    async def stat_file(self, alloc_id: str, path: str) -> FileInfo:
        return await self._blocking(self._files(alloc_id).stat, path)

    @contextlib.asynccontextmanager
    async def read_file(
        self,
        alloc_id: str,
        path: str,
        position: Position,
        *,
        limit_bytes: int = 0,
        follow: bool = False,
    ) -> AsyncIterator[Frames]:
        """Stream a file. `limit_bytes` does not apply if it is zero, or when following."""
        with contextlib.ExitStack() as stack:
            file = await self._blocking(self._files(alloc_id).open, path)
            stack.callback(os.close, file)
            size = (await self._blocking(os.fstat, file)).st_size
            start = position.within(size)
            if follow:
                watch = functools.partial(self._watcher.watching_file, file)
                changed = stack.enter_context(streams.following(watch))
                real_path = streams.path_of(file).removesuffix(" (deleted)")
                frames = streams.followed_file_frames(
                    self._blocking, file, path, start, changed, real_path=real_path
                )
            else:
                end = min(start + (limit_bytes or size), size)
                frames = streams.file_frames(self._blocking, file, path, start, end)
            async with contextlib.aclosing(frames):
                yield frames

    @contextlib.asynccontextmanager
    async def exec(
        self, alloc_id: str, task: str, argv: Sequence[str], *, tty: bool
    ) -> AsyncIterator[ExecSession]:
        if self._disable_remote_exec:
            raise OperationError(
                "forbidden", "Permission denied: this node has set client.disable_remote_exec"
            )
        if not argv or not argv[0] or any("\0" in word for word in argv):
            raise OperationError("invalid", "cannot run the command: it is empty or has a NUL")
        driver, run = _live_run(_task(self._runner(alloc_id), task), "run a command in")
        if not driver.capabilities.exec:
            message = f"cannot run a command in task {quote(task)}: its driver has no exec"
            raise OperationError("invalid", message)
        with _driver_errors():
            async with driver.exec(run, argv, tty=tty) as session:
                yield session

    async def signal(self, alloc_id: str, task: str, name: str) -> None:
        """Send a signal to a task, or to every running task if none is named."""
        signal = Signals.__members__.get("SIG" + name.upper().removeprefix("SIG"))
        if signal is None:
            message = f"cannot send the signal {quote(name)}: name one such as SIGHUP"
            raise OperationError("invalid", message)
        chosen = _choose(self._runner(alloc_id), task, "signal")
        targets = [(target, *_live_run(target, "signal")) for target in chosen]
        for target, driver, _ in targets:
            if not driver.capabilities.signal:
                message = f"cannot signal task {quote(target.task.name)}: its driver sends none"
                raise OperationError("invalid", message)
        message, details = f"Task being sent signal {signal.name}", {"task_signal": signal.name}
        # Not cancelled halfway, with only some of the tasks signalled.
        with trio.CancelScope(shield=True), _driver_errors():
            for target, driver, run in targets:
                target.send(NewEvent(EventType.SIGNALING, message, details))
                await driver.signal(run, signal, SIGNAL_DEADLINE_S)

    async def restart(self, alloc_id: str, task: str, *, all_tasks: bool) -> None:
        """Restart one task, or the running ones, or with `all_tasks` the finished ones too."""
        if task and all_tasks:
            raise OperationError("invalid", "cannot restart both one task and all: ask for one")
        await self._flush("cannot restart")  # So that a full disk is a refusal.
        runner = self._runner(alloc_id)
        if runner.is_ending or runner.status.is_terminal:
            raise OperationError(
                "conflict", f"cannot restart allocation {alloc_id}: it is stopping or has ended"
            )
        if all_tasks:
            chosen = [target for target in runner.tasks.values() if not _is_poststop(target)]
        else:
            chosen = _choose(runner, task, "restart")
        await runner.restart(frozenset(target.task.name for target in chosen))
        await self._flush("the restart has begun, but would not outlive the agent")

    async def usage(self, alloc_ids: Sequence[str]) -> dict[str, dict[str, TaskUsage]]:
        """Give the use of each running task, by allocation and then by task."""
        cgroups = {alloc_id: _cgroups(self._runner(alloc_id)) for alloc_id in alloc_ids}
        names = {cgroup.name for tasks in cgroups.values() for cgroup in tasks.values()}
        usages: dict[str, TaskUsage] = {}

        async def sample() -> None:
            usages.update(await self._sampler.tasks(names, self._mhz_per_cpu()))

        async with trio.open_nursery() as nursery:  # Each may have to wait for a second sample.
            nursery.start_soon(sample)
            percents, waits = await self.noise.measure(names)
        owners = self.noise.cpus.owners()

        def with_noise(alloc_id: str, task: str, run_id: str) -> TaskUsage:
            cpus = owners[alloc_id, task][0] if (alloc_id, task) in owners else ()
            own = mean([percents[cpu] for cpu in cpus if cpu in percents])
            return attrs.evolve(usages[run_id], waits=waits.get(run_id), reserved_percents=own)

        return {
            alloc_id: {
                task: with_noise(alloc_id, task, run.name)
                for task, run in tasks.items()
                if run.name in usages
            }
            for alloc_id, tasks in cgroups.items()
        }

    async def host_usage(self) -> HostUsage:
        return await self._sampler.host(self._context.allocs_dir, self._mhz_per_cpu())

    def _report_cpu_event(self, event: CpuEvent) -> None:
        if runner := self._client.runners.get(event.alloc_id):
            runner.report_cpu_event(event)

    def _mhz_per_cpu(self) -> float:
        return self.node.cpu_mhz / len(self.node.cpus)

    async def _driver_statistics(self) -> dict[str, Usage]:
        counters = {}

        async def ask(task: TaskRunner) -> None:
            with contextlib.suppress(OperationError, DriverError):  # The cgroup's will do.
                driver, run = _live_run(task, "measure")
                counters[run.cgroup.name] = await driver.statistics(run)

        async with trio.open_nursery() as nursery:
            for runner in self._client.runners.values():
                for task in runner.tasks.values():
                    if task.run and task.run.driver and task.run.driver.capabilities.statistics:
                        nursery.start_soon(ask, task)
        return counters

    def _running_cgroups(self) -> list[TaskCgroup]:
        runners = self._client.runners.values()
        return [cgroup for runner in runners for cgroup in _cgroups(runner).values()]

    def _runner(self, alloc_id: str) -> AllocRunner:
        if alloc_id not in self._client.runners:
            raise OperationError(
                "missing",
                f"Unknown allocation {quote(alloc_id)}: it is not on this node, or has been "
                "collected. Give a whole ID.",
            )
        return self._client.runners[alloc_id]

    def _files(self, alloc_id: str) -> AllocFiles:
        runner = self._runner(alloc_id)
        return AllocFiles(runner.setup.directory, tuple(runner.tasks))

    async def _flush(self, otherwise: str) -> None:
        try:
            await self._context.store.flush()
        except StoreError as error:
            raise OperationError("unavailable", f"{otherwise}: {error}") from None

    async def _blocking(self, function: Callable[..., T], /, *arguments: Any) -> T:
        return await trio.to_thread.run_sync(function, *arguments, limiter=self._threads)


def _task(runner: AllocRunner, name: str) -> TaskRunner:
    if name not in runner.tasks:
        known = ", ".join(map(quote, runner.tasks))
        raise OperationError("missing", f"cannot find task {quote(name)}: choose from {known}")
    return runner.tasks[name]


def _choose(runner: AllocRunner, name: str, verb: str) -> list[TaskRunner]:
    candidates = [_task(runner, name)] if name else runner.tasks.values()
    running = [task for task in candidates if task.record.phase in ALIVE]
    if not running:
        raise _not_running(verb, f"task {quote(name)}" if name else "any task")
    return running


def _live_run(task: TaskRunner, verb: str) -> tuple[LoadedDriver, TaskRun[Any]]:
    run = task.run
    if task.record.phase not in ALIVE or run is None or run.driver is None or run.task_run is None:
        raise _not_running(verb, f"task {quote(task.task.name)}")
    return run.driver, run.task_run


def _not_running(verb: str, what: str) -> OperationError:
    return OperationError("conflict", f"cannot {verb} {what}: Task not running")  # Nomad's words.


def _cgroups(runner: AllocRunner) -> dict[str, TaskCgroup]:
    return {
        name: task.run.task_run.cgroup
        for name, task in runner.tasks.items()
        if task.record.phase in ALIVE and task.run and task.run.task_run
    }


def _is_poststop(task: TaskRunner) -> bool:
    return task.task.lifecycle is not None and task.task.lifecycle.hook == "poststop"


@contextlib.contextmanager
def _driver_errors() -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        raise OperationError(
            "unavailable" if error.recoverable else "invalid", str(error)
        ) from None
