"""The actor that owns one allocation: it feeds the state machine and carries out its effects."""

from collections.abc import Awaitable, Callable, Mapping

import attrs
import structlog
import trio

from corelet.concurrency import Backoff, Changes, Mailbox, keep_running
from corelet.hooks import AllocSetup, TaskControl
from corelet.model import Allocation, AllocHealth, AllocStatus, EventType, TaskState
from corelet.runtime.cores._reports import CpuEvent
from corelet.runtime.runners import _alloc_state as machine
from corelet.runtime.runners._context import Context
from corelet.runtime.runners._hook_calls import BackgroundHooks, describe_fault, run_final_hooks
from corelet.runtime.runners._resizer import Resizer, resizable_tasks
from corelet.runtime.runners._run_records import task_key
from corelet.runtime.runners._task_runner import SavedTask, TaskRunner
from corelet.runtime.runners._task_state import TASKS, NewEvent

_DESTROY_BACKOFF = Backoff(most_s=600)

_Message = tuple[machine.AllocInput, trio.Event | None]  # The event is set once it is handled.

log = structlog.get_logger()


class AllocRunner:
    """Runs one allocation's hooks and task runners. It is also the hooks' `AllocControl`."""

    def __init__(
        self,
        context: Context,
        alloc: Allocation,
        saved: machine.AllocProgress | None,
        saved_tasks: Mapping[str, SavedTask],
        report: Callable[[AllocStatus], None],
    ) -> None:
        self._context, self._report, self._id, self._saved = context, report, alloc.id, saved
        progress = saved or machine.AllocProgress(boot_id=context.boot_id)
        assignment = context.assignment_of(alloc.id)
        cpus, directory = assignment.cpus if assignment else {}, context.allocs_dir / alloc.id
        setup = AllocSetup(alloc=alloc, directory=directory, emit=self._emit, cpus=cpus)
        stage: machine.Stage = "over" if progress.is_over else "prerun"
        self._state = machine.AllocState(stage=stage, setup=setup, progress=progress)
        self.tasks = {
            task.name: TaskRunner(
                context,
                task,
                saved_tasks.get(task.name, SavedTask()),
                setup=lambda: self.setup,
                report=lambda name, record: self._post(machine.TaskChanged(name, record)),
            )
            for task in alloc.group.tasks
        }
        records = {name: runner.record for name, runner in self.tasks.items()}
        self._state = attrs.evolve(self._state, tasks=records)
        self.status = machine.status_of(self._state)
        self._mailbox = Mailbox[_Message]()
        self._stage_scope = trio.CancelScope()  # Around the `prerun` or `prekill` hooks.
        self._background = BackgroundHooks(context.alloc_hooks, self, self._guard)
        self._changes = Changes()
        self._unwanted = trio.Event()
        self._resizer: Resizer | None = None
        if resizable := {name: self.tasks[name] for name in resizable_tasks(alloc)}:
            self._resizer = Resizer(
                context=context, tasks=resizable, state=lambda: self._state, report=self._post
            )
        self.update(alloc)  # It may be stopped already. Any newer update must come after this.

    @property
    def setup(self) -> AllocSetup:
        return self._state.setup

    @property
    def is_ending(self) -> bool:
        return self._state.is_ending

    async def wait_changed(self) -> None:
        await self._changes.wait()

    def control_of(self, task: str) -> TaskControl | None:
        return self.tasks[task].control()

    def report_health(self, health: AllocHealth) -> None:
        self._post(health)

    def update(self, alloc: Allocation) -> None:
        self._post(alloc)

    def kill(self) -> None:
        """Stop at once, with no delay, no stop signal and no poststop task."""
        self._post("kill")

    def fail(self, message: str) -> None:
        self._post(machine.Fail(message))

    def abort(self, type_: EventType, message: str) -> None:
        self._post(machine.Fail(message, type_))
        self.kill()

    def report_cpu_event(self, event: CpuEvent) -> None:
        self._post(machine.CpusChanged(event, self._context.assignment_of(self._id)))

    async def restart(self, tasks: frozenset[str]) -> None:
        """Restart these tasks. Returns once the request is staged in the store."""
        if self._mailbox.send((machine.Restart(tasks), handled := trio.Event())):
            await handled.wait()

    def destroy(self) -> None:
        """Stop if need be, then remove the allocation's files and records."""
        self._unwanted.set()
        self._post("stop")

    async def serve(self, on_settled: Callable[[], None] = lambda: None) -> None:
        """Run the allocation to its end, and remove it once `destroy` has been called.

        `on_settled` is called, at least once, when it has been started or adopted, or is over.
        """
        self._on_settled = on_settled
        self._report(self.status)
        async with trio.open_nursery() as self._nursery:
            self._commit(*machine.begin(self._state, self._context.boot_id))
            if self._state.stage != "over":
                await self._run_to_the_end()
            elif self._context.assignment_of(self._id):
                # It ended with a run that could not be cleaned up, which its runner now tries.
                await self._context.cores.release(self._id)
            on_settled()
            self._mailbox.close()
            while message := await self._mailbox.receive():
                self._step(*message)
            for runner in self.tasks.values():
                runner.close()
        await self._unwanted.wait()
        async for _ in _DESTROY_BACKOFF.tries():
            if await run_final_hooks(self._context.alloc_hooks, "destroy", self.setup):
                break
        for name in self.tasks:
            self._context.store.stage(TASKS, task_key(self._id, name), None)
        self._context.store.stage(machine.PROGRESS, self._id, None)

    async def _run_to_the_end(self) -> None:
        if self._resizer is None:
            await self._step_until_postrun()
        else:
            async with trio.open_nursery() as resizing:
                resizing.start_soon(keep_running, "the resizing of tasks", self._resizer.serve)
                await self._step_until_postrun()
                resizing.cancel_scope.cancel()
        self._background.cancel()
        await run_final_hooks(self._context.alloc_hooks, "postrun", self.setup)
        self._step("hooks-returned")
        self._publish()
        alloc_name = self.setup.alloc.name
        for name, state in self.status.tasks.items():
            if state.failed:
                log.warning("a task failed", alloc=alloc_name, task=name, why=_why_failed(state))

    async def _step_until_postrun(self) -> None:
        while self._state.stage != "postrun":
            message = await self._mailbox.receive()
            assert message is not None
            self._step(*message)
            if self._mailbox.is_empty:  # Nobody else could have seen the statuses in between.
                self._publish()
                if self._is_settled():
                    self._on_settled()
            if self._resizer and not isinstance(message[0], machine.Resized):
                self._resizer.wakeup.set()
        self._publish()

    def _is_settled(self) -> bool:
        has_begun = self._state.stage != "prerun" and self.status.client_status != "pending"
        return has_begun and not any(task.is_launching for task in self.tasks.values())

    def _post(self, input_: machine.AllocInput) -> None:
        self._mailbox.send((input_, None))

    def _step(self, input_: machine.AllocInput, handled: trio.Event | None = None) -> None:
        self._commit(*machine.step(self._state, input_))
        if handled is not None:
            handled.set()

    def _commit(self, state: machine.AllocState, effects: list[machine.AllocEffect]) -> None:
        self._state = state
        if state.progress != self._saved:
            self._context.store.stage(machine.PROGRESS, self._id, state.progress)
            self._saved = state.progress
        for effect in effects:
            self._carry_out(effect)

    def _carry_out(self, effect: machine.AllocEffect) -> None:
        match effect:
            case machine.StartRunner(task, rebooted):
                self._nursery.start_soon(self.tasks[task].serve, rebooted)
            case machine.SendToTask(task, input_):
                self.tasks[task].send(input_)
            case "prerun" | "prekill":
                self._stage_scope = trio.CancelScope()
                hooks = self._prerun if effect == "prerun" else self._prekill
                self._nursery.start_soon(self._run_stage, hooks, self._stage_scope)
            case "background":
                self._background.start_idle(self._nursery)
            case "update":
                self._nursery.start_soon(self._guard, self._update)
            case "cancel-hooks":
                self._stage_scope.cancel()
            case "update-tasks":
                self._changes.announce()
                for updated in self.setup.alloc.group.tasks:
                    self.tasks[updated.name].update(updated)
            case "expect-release":
                self._context.cores.expect_release(self._id)

    def _publish(self) -> None:
        if (status := machine.status_of(self._state)) != self.status:
            self.status = status
            self._report(status)
            self._changes.announce()

    def _emit(self, type_: EventType, message: str) -> None:
        for name in self._state.unfinished_tasks:
            self.tasks[name].send(NewEvent.of(type_, message))

    async def _run_stage(
        self, hooks: Callable[[], Awaitable[None]], scope: trio.CancelScope
    ) -> None:
        with scope:
            await self._guard(hooks)
        self._post("hooks-returned")

    async def _guard(self, hooks: Callable[[], Awaitable[None]]) -> None:
        try:
            await hooks()
        except Exception as error:
            self.fail(describe_fault(error))

    async def _prerun(self) -> None:
        setup = self.setup
        for hook in self._context.alloc_hooks:
            had_disk, setup = setup.has_disk, await hook.prerun(setup)
            assert setup, f"{type(hook).__name__}.prerun must return the setup"
            if setup.has_disk and not had_disk:  # It stays so even if a later hook fails.
                self._post("took-disk")
        # The cpus come from the ledger, since the machine may have changed after the grant.
        self._post(machine.Prepared(setup, self._context.assignment_of(self._id)))

    async def _update(self) -> None:
        for hook in self._context.alloc_hooks:
            await hook.update(self.setup)

    async def _prekill(self) -> None:
        for hook in self._context.alloc_hooks:
            await hook.prekill(self.setup)


def _why_failed(state: TaskState) -> str:
    """Give the message of the event that failed a task, or of the cause of a `Not Restarting`."""
    events = state.events
    fatal = next((at for at, event in enumerate(events) if event.fails_task), len(events) - 1)
    return events[fatal - (events[fatal].type == EventType.NOT_RESTARTING)].message
