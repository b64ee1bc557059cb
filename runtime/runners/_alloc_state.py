"""The state machine of one allocation: every transition, with no I/O.

`step` records an input, follows `TRANSITIONS` until none applies, and gives the effects for
`AllocRunner` to carry out. A restored allocation begins at `prerun` again, unless it was over.
`_lifecycle` decides which tasks start and stop within a stage.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import attrs

from corelet.cgroupslib import NO_CPUS, CpuAssignment, CpuSet
from corelet.hooks import AllocSetup
from corelet.model import Allocation, AllocHealth, AllocStatus, ClientStatus, EventType
from corelet.runtime.cores._reports import CpuEvent
from corelet.runtime.runners import _task_state as task_machine
from corelet.runtime.runners._lifecycle import Ending, TaskView, find_ending, is_reset, plan
from corelet.runtime.runners._task_state import ALIVE, NewEvent, Start, StopRequest, TaskRecord
from corelet.store import Kind

Stage = Literal["prerun", "running", "prekill", "stopping", "postrun", "over"]


@attrs.frozen(kw_only=True)
class AllocProgress:
    """The part of an allocation's state that is saved."""

    boot_id: str
    ending: Ending | None = None
    restarting: frozenset[str] = frozenset()  # Tasks that are being stopped to start again.
    # The ledger owns these four. They are kept only for the status, which outlives the grant.
    cpus: Mapping[str, CpuSet] = attrs.field(factory=dict)
    mems: Mapping[str, CpuSet] = attrs.field(factory=dict)
    devices: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict)
    bound_memory_mb: Mapping[int, int] = attrs.field(factory=dict)
    has_disk: bool = False
    health: AllocHealth | None = None
    resizes_done: int = 0
    hook_failed: bool = False
    is_over: bool = False


PROGRESS = Kind("progress", AllocProgress)


@attrs.frozen(kw_only=True)
class AllocState:
    stage: Stage
    setup: AllocSetup
    progress: AllocProgress
    tasks: Mapping[str, TaskRecord] = attrs.field(factory=dict)  # As last reported.
    hooks_returned: bool = False  # Those of the present stage.
    is_prepared: bool = False  # Every `prerun` hook has succeeded.
    is_killed: bool = False

    @property
    def is_ending(self) -> bool:
        return self.progress.ending is not None

    @property
    def unfinished_tasks(self) -> list[str]:
        return [name for name, record in self.tasks.items() if record.phase != "dead"]


def _needs_prekill(state: AllocState) -> bool:
    is_any_alive = any(task.phase in ALIVE for task in state.tasks.values())
    return state.is_ending and is_any_alive and not state.is_killed


class Transition(NamedTuple):
    """A move between stages. The first whose guard holds is taken."""

    source: Stage
    target: Stage
    label: str  # For the manual's diagram.
    guard: Callable[[AllocState], bool]


TRANSITIONS = (
    Transition("prerun", "running", "hooks returned", lambda state: state.hooks_returned),
    Transition("running", "prekill", "ending, with a task alive", _needs_prekill),
    Transition("running", "stopping", "killed, or ending otherwise", lambda state: state.is_ending),
    Transition("prekill", "stopping", "hooks returned", lambda state: state.hooks_returned),
    Transition("stopping", "postrun", "all tasks dead", lambda state: not state.unfinished_tasks),
    Transition("postrun", "over", "hooks returned", lambda state: state.hooks_returned),
)


@attrs.frozen
class Prepared:
    """Every `prerun` hook has succeeded."""

    setup: AllocSetup
    assignment: CpuAssignment | None


@attrs.frozen
class CpusChanged:
    event: CpuEvent
    assignment: CpuAssignment | None


@attrs.frozen
class Resized:
    """The tasks have the sizes that the allocation had after this many resizes."""

    resizes: int
    assignment: CpuAssignment | None


@attrs.frozen
class TaskChanged:
    name: str
    record: TaskRecord


@attrs.frozen
class Restart:
    tasks: frozenset[str]


@attrs.frozen
class Fail:
    message: str
    type: EventType = EventType.SETUP_FAILURE


# An `Allocation` is an update from the control plane, and an `AllocHealth` is a hook's verdict.
AllocInput = (
    Allocation | AllocHealth | Prepared | CpusChanged | Resized | TaskChanged | Restart | Fail
) | Literal["stop", "kill", "took-disk", "hooks-returned"]


@attrs.frozen
class StartRunner:
    """Start a task's runner. After a reboot, `rebooted` says what becomes of the lost run."""

    task: str
    rebooted: task_machine.StopPurpose | None


@attrs.frozen
class SendToTask:
    task: str
    input: task_machine.Input


AllocEffect = (
    (StartRunner | SendToTask)
    | Literal["prerun", "background", "update", "prekill"]  # Start these hooks.
    | Literal["cancel-hooks", "update-tasks", "expect-release"]
)
AllocStep = tuple[AllocState, list[AllocEffect]]


def begin(state: AllocState, boot_id: str) -> AllocStep:
    """Take the first step of a new or restored allocation."""
    if state.stage == "over":
        return state, [StartRunner(name, None) for name in state.tasks]
    rebooted = state.progress.boot_id != boot_id
    goes_on = not state.is_ending and state.setup.alloc.desired_status == "run"
    body = frozenset(view.name for view in _views(state) if view.hook != "poststop")
    effects: list[AllocEffect] = []
    for name in state.tasks:
        purpose: task_machine.StopPurpose = "stop" if name in body and not goes_on else "restart"
        effects.append(StartRunner(name, purpose if rebooted else None))
    if rebooted:
        state = _record(state, boot_id=boot_id, restarting=body)
    if state.is_ending:
        effects.append("expect-release")
    return state, [*effects, "prerun"]


def step(state: AllocState, input_: AllocInput) -> AllocStep:
    """Give the state that follows an input, and the effects to carry out, in order."""
    effects: list[AllocEffect] = []
    state = _apply(state, input_, effects)
    return (state if state.stage == "over" else _advance(state, effects)), effects


def status_of(state: AllocState) -> AllocStatus:
    progress, tasks = state.progress, {name: task.state for name, task in state.tasks.items()}
    status: ClientStatus = "pending"
    if progress.is_over:
        failed = progress.hook_failed or any(task.failed for task in tasks.values())
        status = "failed" if failed else "complete"
    elif any(task.state == "running" for task in tasks.values()):
        status = "running"
    elif state.is_ending and any(task.started_at_ns for task in tasks.values()):
        status = "running"  # It holds its cores and ports until it is over.
    return AllocStatus(
        alloc_id=state.setup.alloc.id,
        client_status=status,
        tasks=tasks,
        cpus=progress.cpus,
        mems=progress.mems,
        devices=progress.devices,
        bound_memory_mb=progress.bound_memory_mb,
        has_disk=progress.has_disk,
        health=progress.health,
        resizes_done=progress.resizes_done,
        bridge_address=state.setup.bridge_address,
    )


def _apply(state: AllocState, input_: AllocInput, effects: list[AllocEffect]) -> AllocState:
    match input_:
        case Allocation() as alloc:
            return _update(state, alloc, effects)
        case AllocHealth() as health:
            return _record(state, health=health)
        case Prepared(setup, assignment):
            effects.append("background")
            setup = attrs.evolve(setup, alloc=state.setup.alloc)
            return _with_cpus(attrs.evolve(state, setup=setup, is_prepared=True), assignment)
        case CpusChanged(event, assignment) if state.stage != "over":
            state = _with_cpus(state, assignment)
            if event.task in state.unfinished_tasks:
                if event.is_fatal:
                    return _fail(state, Fail(event.message), effects)
                effects.append(SendToTask(event.task, NewEvent.of(EventType.SETUP, event.message)))
        case Resized(resizes, assignment) if state.stage != "over":
            return _record(_with_cpus(state, assignment), resizes_done=resizes)
        case TaskChanged(name, record):
            return attrs.evolve(state, tasks={**state.tasks, name: record})
        case Restart(tasks):
            return _record(state, restarting=state.progress.restarting | tasks)
        case Fail() as failure:
            return _fail(state, failure, effects)
        case "stop":
            return _end(state, Ending(), effects)
        case "kill":
            state = attrs.evolve(_end(state, Ending(), effects), is_killed=True)
            effects.append("cancel-hooks")
            return _record(state, ending=Ending(runs_poststop=False))
        case "took-disk":
            return _record(state, has_disk=True)
        case "hooks-returned":
            return attrs.evolve(state, hooks_returned=True)
    return state


def _advance(state: AllocState, effects: list[AllocEffect]) -> AllocState:
    if state.stage == "prerun" and not state.hooks_returned:
        # Tasks that are already running need their cores and folders in order to stop.
        if state.is_ending and not any(task.run_number for task in state.tasks.values()):
            effects.append("cancel-hooks")
            return _record(state, ending=Ending(runs_poststop=False))
        return state
    views = _views(state)
    if ending := find_ending(views):
        state = _end(state, ending, effects)
    if state.progress.restarting and is_reset(views, state.progress.restarting):
        state = _record(state, restarting=frozenset())
    while stage := _next_stage(state):
        state = attrs.evolve(state, stage=stage, hooks_returned=False)
        if stage == "prekill":
            effects.append("prekill")
    if state.stage in ("running", "stopping"):
        effects += _task_orders(state, views)
    return _record(state, is_over=True) if state.stage == "over" else state


def _next_stage(state: AllocState) -> Stage | None:
    moves = (move for move in TRANSITIONS if move.source == state.stage and move.guard(state))
    return next((move.target for move in moves), None)


def _task_orders(state: AllocState, views: list[TaskView]) -> list[SendToTask]:
    alloc, ending = state.setup.alloc, state.progress.ending
    orders = plan(views, ending, state.progress.restarting)
    is_wanted = alloc.desired_status == "run" and not state.is_killed
    stop = StopRequest(
        "stop",
        "kill" if state.is_killed else "no-delay" if alloc.skip_shutdown_delay else "graceful",
        is_by_sibling=bool(is_wanted and ending and ending.event),
    )
    return [
        *(SendToTask(name, Start()) for name in orders.start),
        *(SendToTask(name, StopRequest("restart")) for name in orders.restart),
        *(SendToTask(name, stop) for name in (state.tasks if state.is_killed else orders.stop)),
    ]


def _update(state: AllocState, alloc: Allocation, effects: list[AllocEffect]) -> AllocState:
    old_job = state.setup.alloc.job
    state = attrs.evolve(state, setup=attrs.evolve(state.setup, alloc=alloc))
    effects.append("update-tasks")
    if alloc.desired_status != "run":
        return _end(state, Ending(), effects)
    if state.stage == "running" and alloc.job is not old_job and alloc.job != old_job:
        effects.append("update")
    if state.is_prepared and not state.is_ending:
        effects.append("background")
    return state


def _fail(state: AllocState, failure: Fail, effects: list[AllocEffect]) -> AllocState:
    details = {"setup_error": failure.message}
    event = NewEvent(failure.type, failure.message, details, fails_task=True)
    effects += (SendToTask(name, event) for name in state.unfinished_tasks)
    state = _end(state, Ending(runs_poststop=False), effects)
    if state.stage == "prerun":  # It may have been ending already, and now lacks its cpus.
        state = _record(state, ending=Ending(runs_poststop=False))
    return _record(state, hook_failed=True)


def _end(state: AllocState, ending: Ending, effects: list[AllocEffect]) -> AllocState:
    if state.is_ending:
        return state
    effects.append("expect-release")
    if ending.event is not None:
        effects += (
            SendToTask(view.name, NewEvent(ending.event, ending.message))
            for view in _views(state)
            if view.phase != "dead" and view.hook != "poststop"
        )
    return _record(state, ending=ending)


def _with_cpus(state: AllocState, assignment: CpuAssignment | None) -> AllocState:
    if assignment is None:
        return state
    return _record(
        attrs.evolve(state, setup=attrs.evolve(state.setup, cpus=assignment.cpus)),
        cpus=assignment.cpus,
        mems={**dict.fromkeys(assignment.cpus, NO_CPUS), **assignment.mems},
        devices=assignment.devices,
        bound_memory_mb=assignment.bound_memory_mb,
    )


def _record(state: AllocState, **changes: Any) -> AllocState:
    return attrs.evolve(state, progress=attrs.evolve(state.progress, **changes))


def _views(state: AllocState) -> list[TaskView]:
    tasks = {task.name: task for task in state.setup.alloc.group.tasks}
    return [TaskView.of(tasks[name], record) for name, record in state.tasks.items()]
