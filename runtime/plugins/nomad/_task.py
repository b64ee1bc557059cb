"""One run of a plugin's task: its start, its end, and what a crash on either side leaves of it.

A plugin is *sure* of a task that it started, or that it took over while the task still ran. Any
other plugin may report the exit code 0 for a task that failed, so the code is then unknown.
"""

import contextlib
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from signal import Signals

import attrs
import structlog
import trio

from corelet.cgroupslib import count_oom_kills, find_own_cgroup, ticks_since_boot
from corelet.concurrency import Backoff
from corelet.drivers import DriverError, ExitResult, TaskRun
from corelet.runtime.plugins.grpc import ChannelClosedError, Code, GrpcError, Message, Method
from corelet.runtime.plugins.nomad import _protocol as protocol
from corelet.runtime.plugins.nomad import _saved as saved
from corelet.runtime.plugins.nomad._finder import find_task
from corelet.runtime.plugins.nomad._processes import ProcessId
from corelet.runtime.plugins.nomad._requests import task_id
from corelet.runtime.plugins.nomad._schema import SchemaConfig
from corelet.runtime.plugins.nomad._supervisor import Connection, Supervisor
from corelet.terminal import one_line

FIND_S = 3.0  # For a task to appear, after its plugin has said that it runs.
LATE_START_S = 10.0  # For a start whose caller has died to end by itself.
ENGINE_LAG_S = 3.0  # For an engine to finish a start whose plugin has died.
EXIT_NEWS_S = 60.0  # For a plugin to report the end of a task whose process is gone.
_ANSWER_S = 20.0
_AGAIN = Backoff(first_s=0.05, most_s=0.5)
_WHILE_LOST = Backoff(first_s=0.25, most_s=5)

log = structlog.get_logger()


class TaskLostError(DriverError):
    """The plugin does not know the task."""


@attrs.frozen(kw_only=True)
class TaskRecord:
    """Saved before the plugin is asked to start the task, so that no start can go unnoticed."""

    since_ticks: int
    plugin: ProcessId | None  # The one that has the task, or may be starting it.
    is_sure: bool = True
    has_started: bool = False
    process: ProcessId | None = None  # The task's first, if it was found.


@attrs.define(eq=False, kw_only=True)
class PluginTask:
    run: TaskRun[SchemaConfig]
    folder: Path
    record: TaskRecord | None = None
    handle: bytes = attrs.field(default=b"", repr=False)  # It holds the task's environment.
    _supervisor: Supervisor
    _result: ExitResult | None = None
    _was_oom_killed: bool = False
    _lock: trio.Lock = attrs.Factory(trio.Lock)

    @property
    def id(self) -> str:
        return task_id(self.run)

    @property
    def process(self) -> ProcessId | None:
        return self.record.process if self.record else None

    @property
    def live_pid(self) -> int | None:
        return self.process.pid if self.process and self.process.is_alive() else None

    async def load(self) -> None:
        self.record = self.record or await saved.load(self.folder / "run.json", TaskRecord)
        if self.handle:
            record = self.record or TaskRecord(since_ticks=0, plugin=None)
            self.record = attrs.evolve(record, has_started=True)

    async def note_start(self, connection: Connection) -> None:
        record = TaskRecord(since_ticks=ticks_since_boot(), plugin=connection.process.id)
        await saved.save(self.folder / "run.json", record)
        self.record = record

    async def _update(self, **changes: object) -> None:
        assert self.record
        self.record = attrs.evolve(self.record, **changes)  # type: ignore[arg-type]
        with contextlib.suppress(OSError):  # The older record only leaves more in doubt.
            await saved.save(self.folder / "run.json", self.record)

    async def start(self, connection: Connection, request: Message) -> Message:
        try:
            reply = await connection.channel.call(protocol.START_TASK, task=request)
        except GrpcError as error:
            await self._update(plugin=None)
            is_cut_off = isinstance(error, ChannelClosedError)
            await self._kill_strays(ENGINE_LAG_S if is_cut_off else 0)
            message = f"cannot start the task: {_explain(error)}"
            raise DriverError(message, recoverable=is_cut_off or _is_recoverable(error)) from None
        self.handle = reply.handle
        await self._update(has_started=True, process=await self._find_started(connection))
        return reply

    async def _find(self, stated_pid: int = 0) -> ProcessId | None:
        assert self.record
        since = self.record.since_ticks
        return await trio.to_thread.run_sync(
            lambda: find_task(self.run, since, stated_pid=stated_pid)
        )

    async def _find_started(self, connection: Connection) -> ProcessId | None:
        give_up_at = trio.current_time() + FIND_S
        async for _ in _AGAIN.tries():
            status = await self._inspect(connection)
            stated = status.driver.attributes.get("pid", "") if status else ""
            is_running = status is not None and status.task.state == protocol.RUNNING
            found = await self._find(int(stated) if stated.isdecimal() and len(stated) < 9 else 0)
            if found or not is_running or trio.current_time() > give_up_at:
                break
        return found

    async def _inspect(self, connection: Connection) -> Message | None:
        with contextlib.suppress(GrpcError), trio.move_on_after(_ANSWER_S):
            return await connection.channel.call(protocol.INSPECT_TASK, id=self.id)
        return None

    async def settle_start(self) -> bool:
        """Say whether a start whose answer was lost began the task. If not, it now never will."""
        assert self.record
        if self.record.has_started:
            if self.process is None:
                await self._update(process=await self._find())
            return True
        plugin = self.record.plugin
        if plugin and plugin.is_alive():
            if connection := await self._wait_for_late_start(plugin):
                await self._update(has_started=True, process=await self._find_started(connection))
                return True
            # A start cannot be cancelled, and would begin the task later on cpus that it has lost.
            log.warning("restarting a plugin, to call off a start that an earlier agent asked for")
            plugin.send(Signals.SIGKILL)
            await plugin.wait_ended()
        await self._kill_strays(ENGINE_LAG_S if plugin else 0)
        await self._update(plugin=None)
        return False

    async def _wait_for_late_start(self, plugin: ProcessId) -> Connection | None:
        with trio.move_on_after(LATE_START_S):
            async for _ in _AGAIN.tries():
                connection = await self._supervisor.connected(math.inf)
                if connection.process.id != plugin:
                    break
                if await self._inspect(connection) is not None:
                    return connection
        return None

    async def _kill_strays(self, watch_s: float) -> None:
        """Kill what a failed start has left running, or leaves within `watch_s`."""
        until = trio.current_time() + watch_s
        async for _ in _AGAIN.tries():
            with trio.move_on_after(_ANSWER_S):
                while stray := await self._find():
                    stray.send(Signals.SIGKILL)
                    await stray.wait_ended()
            if trio.current_time() >= until:
                return

    async def attach(self) -> Connection:
        """Give a plugin that has the task, handing it over if the plugin is a new one."""
        connection = await self._supervisor.connected()
        async with self._lock:
            if self.record and self.record.plugin == connection.process.id:
                return connection
            if self.record and self.handle:
                with contextlib.suppress(GrpcError):  # Success says little, so it is asked next.
                    recover = protocol.RECOVER_TASK
                    await connection.channel.call(recover, id=self.id, handle=self.handle)
            status = await _call(connection, protocol.INSPECT_TASK, id=self.id)
            is_alive = self.process is None or self.process.is_alive()
            is_sure = status.task.state == protocol.RUNNING and is_alive
            await self._update(plugin=connection.process.id, is_sure=is_sure)
            return connection

    async def call(self, method: Method, **fields: object) -> Message:
        return await _call(await self.attach(), method, id=self.id, **fields)

    async def wait(self) -> ExitResult:
        if self._result is None:
            result = _unknown("its plugin did not notice that it had ended")
            async with trio.open_nursery() as nursery:
                if self.process:
                    nursery.start_soon(self._watch_process, self.process, nursery.cancel_scope)
                result = await self._wait_for_report()
                nursery.cancel_scope.cancel()
            if self._was_oom_killed:
                result = attrs.evolve(result, oom_killed=True)
            self._result = self._result or result
        return self._result

    async def _watch_process(self, process: ProcessId, waiting: trio.CancelScope) -> None:
        _, cgroups = await trio.to_thread.run_sync(find_own_cgroup, process.pid)
        await process.wait_ended()
        # The engine is about to remove the cgroup, and its plugin may not ask why the task ended.
        self._was_oom_killed |= bool(await trio.to_thread.run_sync(count_oom_kills, cgroups))
        while other := await self._find():
            await other.wait_ended()
        waiting.relative_deadline = EXIT_NEWS_S

    async def _wait_for_report(self) -> ExitResult:
        async for _ in _WHILE_LOST.tries():
            try:
                await self.attach()
                assert self.record
                if not self.record.is_sure and not self.live_pid:
                    return _unknown("it ended while no plugin was watching it")
                reply = await self.call(protocol.WAIT_TASK)
            except TaskLostError:
                if not self.live_pid:
                    return _unknown("its plugin no longer knows of it")
            except DriverError:
                pass  # The plugin is being started again.
            else:
                if not self.live_pid:
                    return _believed(reply) if self.record.is_sure else _unknown(reply.error)
                await self._outwait_false_report()
        raise AssertionError("the tries never end")

    async def _outwait_false_report(self) -> None:
        """A plugin has called a running task ended. Unless it was only early, it is not sure."""
        assert self.process
        with trio.move_on_after(ENGINE_LAG_S):
            await self.process.wait_ended()
            return
        await self._update(is_sure=False)
        await self.process.wait_ended()

    async def signal(self, number: Signals) -> None:
        """Signal through the plugin. If that cannot be reached, signal the first process."""
        try:
            if self.live_pid and self._supervisor.connection is None:
                raise TaskLostError("the plugin is down")
            with trio.fail_after(_ANSWER_S):
                await self.call(protocol.SIGNAL_TASK, signal=number.name)
        except (DriverError, trio.TooSlowError) as error:
            if self.process:
                self.process.send(number)
            elif self._result is None:
                why = str(error) or "its plugin does not answer"
                raise DriverError(f"cannot signal the task: {why}") from None

    async def destroy(self, kill: Callable[[], object]) -> None:
        """End the task, and have the plugin remove it. `kill` asks the plugin for the former."""
        if self.record is None or not await self.settle_start():
            return
        if self._result is None or self.live_pid:
            if self.process:
                self.process.send(Signals.SIGKILL)
            else:
                kill()
            with trio.move_on_after(_ANSWER_S):  # A forced destroy would wait longer for it.
                await self.wait()
        try:
            await self.call(protocol.DESTROY_TASK, force=True)
        except TaskLostError:
            if self.handle and not self._supervisor.is_healthy:  # It could not look for it.
                message = "cannot remove the task yet: its plugin is unhealthy"
                raise DriverError(message, recoverable=True) from None
        await self._kill_strays(0)

    def remove_folder(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


async def _call(connection: Connection, method: Method, **fields: object) -> Message:
    try:
        return await connection.channel.call(method, **fields)
    except GrpcError as error:
        is_lost = error.code == Code.NOT_FOUND or "task not found" in str(error)
        message = f"the plugin's {method.path.rpartition('/')[2]} failed: {_explain(error)}"
        raise (TaskLostError if is_lost else DriverError)(message, recoverable=True) from None


def _explain(error: GrpcError) -> str:
    if isinstance(error, ChannelClosedError):
        return "the plugin ended before it answered"
    return one_line(str(error).removeprefix("rpc error: code = Unknown desc = ")[:1000])


def _is_recoverable(error: GrpcError) -> bool:
    wanted = protocol.messages.Recoverable(is_recoverable=True).SerializeToString()
    return bool(error.details.get("RecoverableError") == wanted)


def _unknown(why: str) -> ExitResult:
    return ExitResult(exit_code=None, message=one_line(why[:500]))


def _believed(reply: Message) -> ExitResult:
    exit_, message = reply.exit, one_line(reply.error[:500])
    code = exit_.code or (exit_.signal and 128 + exit_.signal)
    is_missing = not reply.HasField("exit") or code < 0
    if is_missing or (message and not code and not exit_.oom_killed):
        return _unknown(message or "its plugin gave no exit code")
    return ExitResult(
        exit_code=code, signal=exit_.signal, oom_killed=exit_.oom_killed, message=message
    )
