"""The actor that owns one task: it feeds the state machine and carries out its effects."""

from collections.abc import Awaitable, Callable

import attrs
import structlog
import trio

from corelet.concurrency import Backoff, Mailbox
from corelet.drivers import DriverError, StartInDoubtError
from corelet.hooks import AllocSetup, RunningTask, TaskControl
from corelet.model import EventType, Task
from corelet.runtime.runners import _task_state as machine
from corelet.runtime.runners._context import Context
from corelet.runtime.runners._hook_calls import describe_fault, with_background_work
from corelet.runtime.runners._redaction import without_secrets
from corelet.runtime.runners._run import ADOPTION_BACKOFF, Run, RunControl, describe_failure
from corelet.runtime.runners._run_records import RunOwner, RunSpec, new_run_id, task_key
from corelet.runtime.runners._task_state import ALIVE, MAY_BE_ALIVE, TASKS, Ended, Input, TaskRecord

CLEANUP_TRIES = 6  # About half a minute. After that the task fails, and the tries go on.

log = structlog.get_logger()


@attrs.frozen
class SavedTask:
    """What an earlier agent left of a task. Either part may have been lost."""

    record: TaskRecord | None = None
    spec: RunSpec | None = None


class TaskRunner:
    """Runs one task through all its runs, and reports each change of its record."""

    def __init__(
        self,
        context: Context,
        task: Task,
        saved: SavedTask,
        *,
        setup: Callable[[], AllocSetup],
        report: Callable[[str, TaskRecord], None],
    ) -> None:
        self._context, self._setup, self._report = context, setup, report
        self.task = self._with_capped_timeout(task)
        self.record = saved.record or TaskRecord()
        self.run: Run | None = None
        self._saved_spec = saved.spec
        self._mailbox = Mailbox[Input]()
        self._work = trio.CancelScope()  # Around what the current phase is waiting for.
        self._prestop_done: trio.Event | None = None
        if saved.record is None:
            self.send(machine.NewEvent(EventType.RECEIVED, "Task received by client"))
            if saved.spec is not None:
                self.record = TaskRecord(phase="starting", run_number=saved.spec.number)
        if run_id := self._saved_run_id():
            self.run = self._new_run(run_id)

    def _saved_run_id(self) -> str:
        """Give the id of the run that an earlier agent left, or "" if it left none."""
        if self._saved_spec is not None:
            return self._saved_spec.id
        if self.record.phase not in (*MAY_BE_ALIVE, "cleaning"):
            return ""
        if self.record.phase in ("starting", *ALIVE):  # Its own record is damaged.
            for run in self._context.cores.run_cgroups():
                if (run.alloc_id, run.task) == (self._setup().alloc.id, self.task.name):
                    return run.id
        return self._new_run_id()  # There is nothing to adopt, and what is left is an orphan.

    @property
    def is_launching(self) -> bool:
        """Whether a run is being started or adopted."""
        phase, run = self.record.phase, self.run
        return phase == "starting" or (phase in ALIVE and run is not None and not run.is_launched)

    def update(self, task: Task) -> None:
        self.task = self._with_capped_timeout(task)
        if self.run is not None:
            self.run.update(self._owner())

    def _with_capped_timeout(self, task: Task) -> Task:
        most_ns = self._context.max_kill_timeout_ns
        is_too_long = 0 < most_ns < task.kill_timeout_ns
        return attrs.evolve(task, kill_timeout_ns=most_ns) if is_too_long else task

    def send(self, input_: Input) -> None:
        self._mailbox.send(input_)

    def close(self) -> None:
        """Have `serve` return, once what was sent is handled and the last run is cleaned up."""
        self._mailbox.close()

    async def serve(self, rebooted: machine.StopPurpose | None) -> None:
        async with trio.open_nursery() as self._nursery:
            await self._resume(rebooted)
            while (input_ := await self._next_input()) is not None:
                self._step(input_)

    async def _next_input(self) -> Input | None:
        if not (deadline_s := self.record.deadline_s):
            return await self._mailbox.receive()
        with trio.move_on_at(deadline_s - self._context.clock.offset_s):
            return await self._mailbox.receive()
        return "overdue"

    def _machine(self) -> machine.TaskMachine:
        return machine.TaskMachine(self.task, is_batch=self._setup().alloc.job.is_batch)

    def _step(self, input_: Input) -> None:
        alloc = self._setup().alloc
        if self.run is not None and self.run.hidden:
            input_ = without_secrets(input_, self.run.hidden)
        record, effect = self._machine().step(self.record, input_, self._context.clock.now())
        if self.record.phase == "running" and record.phase in ("delaying", "stopping", "killing"):
            self._prestop_done = trio.Event()
            self._nursery.start_soon(self._guard, self._prestop, self.run)
        if record != self.record:
            self.record = record
            self._context.store.stage(TASKS, task_key(alloc.id, self.task.name), record)
            self._report(self.task.name, record)
        elif input_ == "launched":  # An adoption, for which a resize may be waiting.
            self._report(self.task.name, record)
        if input_ == "launched" and record.phase in ALIVE:
            self._begin(self._watch)
        if effect is not None:
            self._carry_out(effect)

    def _carry_out(self, effect: machine.Effect) -> None:
        match effect:
            case "prepare":
                self.run = self._new_run(self._new_run_id())
                self._begin(self._prepare)
            case "cancel":
                self._work.cancel()
            case "launch":
                self._begin(self._launch)
            case "signal":
                self._nursery.start_soon(self._guard, self._interrupt, self.run)
            case "kill":
                self._nursery.start_soon(self._guard, Run.kill, self.run)
            case "clean":
                self._work.cancel()
                self._nursery.start_soon(self._guard, self._clean, self.run)

    def _new_run_id(self) -> str:
        alloc_id, chance = self._setup().alloc.id, self._context.clock.rng.random()
        return new_run_id(alloc_id, self.task.name, self.record.run_number, chance)

    def _new_run(self, run_id: str) -> Run:
        return Run(context=self._context, id=run_id, owner=self._owner(), add_event=self.send)

    def _owner(self) -> RunOwner:
        return RunOwner.of(
            self._setup().alloc,
            self.task,
            pids_limit=self._context.pids_limit,
            page_sizes=self._context.node().huge_pages,
        )

    def _begin(self, work: Callable[[Run], Awaitable[Input]]) -> None:
        """Start the phase's work. However it goes, it is answered with exactly one input."""
        run, scope = self.run, trio.CancelScope()
        self._work = scope
        assert run is not None

        async def answer() -> None:
            result: Input = Ended("void")
            with scope:
                try:
                    result = await work(run)
                except Exception as error:
                    result = describe_failure(error)
            if self.run is run:
                self.send(result)

        self._nursery.start_soon(answer)

    async def _guard(self, work: Callable[[Run], Awaitable[None]], run: Run | None) -> None:
        assert run is not None
        try:
            await work(run)
        except Exception:
            log.exception("a fault while stopping a task", run=run.id)

    async def _prepare(self, run: Run) -> Input:
        await run.prepare(self._setup(), self.task, self.record.run_number)
        return "prepared"

    async def _launch(self, run: Run) -> Input:
        await run.launch()
        return "launched"

    async def _watch(self, run: Run) -> Input:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._run_hooks, self._running(run))
            ended = await run.wait()
            nursery.cancel_scope.cancel()
        return ended

    async def _run_hooks(self, running: RunningTask) -> None:
        async def guarded(method: Callable[[RunningTask], Awaitable[None]]) -> bool:
            try:
                await method(running)
            except Exception as error:
                running.control.fail(describe_fault(error))
                return False
            return True

        async with trio.open_nursery() as nursery:
            for hook in with_background_work(self._context.task_hooks):
                nursery.start_soon(guarded, hook.run_in_background)
            for hook in self._context.task_hooks:
                if not await guarded(hook.poststart):
                    return
            self.send("ready")

    def control(self) -> TaskControl | None:
        run = self.run if self.record.phase in ALIVE else None
        return self._running(run).control if run and run.task_run else None

    def _running(self, run: Run) -> RunningTask:
        def send(input_: Input) -> None:
            if self.run is run and self.record.phase in ALIVE:
                self.send(input_)

        assert run.task_run is not None
        return RunningTask(
            parent=self._setup(),
            node=self._context.node(),
            task=self.task,
            env=run.task_run.env,
            control=RunControl(run, send, lambda: self.record.stop_request is not None),
            driver_address=run.started.address,
            driver_advertises=run.started.advertises,
            driver_ports=run.started.ports,
            was_ready=self.record.has_started,
        )

    async def _prestop(self, run: Run) -> None:
        done = self._prestop_done
        assert done is not None
        try:
            for hook in self._context.task_hooks:
                await hook.prestop(self._running(run))
        finally:
            done.set()

    async def _interrupt(self, run: Run) -> None:
        try:
            with trio.move_on_after(self.task.kill_timeout_ns / 1e9):
                if self._prestop_done is not None:
                    await self._prestop_done.wait()
                for hook in self._context.task_hooks:
                    await hook.prekill(self._running(run))
        except Exception:
            log.exception("a hook failed before a task was stopped", run=run.id)
        if self.run is run and self.record.phase == "stopping":
            await run.interrupt()

    async def _clean(self, run: Run) -> None:
        error = None
        try:
            for hook in reversed(self._context.task_hooks):
                await hook.exited(self._setup().alloc, self.task)
        except Exception as fault:
            error = f"a hook failed after the task ended: {fault}"
        async for tries in Backoff().tries():
            try:
                await run.clean(lambda: self._machine().has_completed(self.record))
            except Exception as fault:
                log.warning("cannot clean up after a task yet", run=run.id, reason=str(fault))
                if tries == CLEANUP_TRIES:
                    self.send(machine.Cleaned(f"cannot clean up, so the cores stay held: {fault}"))
            else:
                self.send(machine.Cleaned(error))
                return

    async def _resume(self, rebooted: machine.StopPurpose | None) -> None:
        """Ask the driver what became of an earlier agent's run, and tell the state machine."""
        phase, spec = self.record.phase, self._saved_spec
        self._saved_spec = None
        if (run := self.run) is None:
            return
        if spec is not None:
            await run.restore(spec)
        elif phase in ("starting", *ALIVE):
            try:
                spec = await run.describe(self._setup(), self.task, self.record.run_number)
            except Exception as error:
                self._step(describe_failure(error))
                return
        if run.id not in self._context.cores.inventoried:
            run.add_to_inventory()
        if phase not in MAY_BE_ALIVE:
            self._carry_out("clean")
        elif rebooted:
            self._step(machine.Rebooted(rebooted))
        elif spec is not None and (found := await self._adopt(run, spec)):
            self._step(found)
        else:
            gone = machine.unknown_exit("the task is gone")
            self._step(gone if phase in ALIVE else Ended("void"))

    async def _adopt(self, run: Run, spec: RunSpec) -> Input | None:
        """Ask the driver for the run until it can answer. Gives None if it has no such run."""
        tries = 0
        while True:
            try:
                return "launched" if await run.adopt() else None
            except StartInDoubtError as error:
                return describe_failure(error)
            except DriverError as error:
                tries += 1
                if error.recoverable or run.has_fallback_driver:
                    log.warning("cannot adopt a task yet", run=run.id, reason=str(error))
                    await ADOPTION_BACKOFF.sleep(tries)
                else:
                    run.use_fallback_driver(spec, str(error))
