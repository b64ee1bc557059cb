"""The order in which a group's tasks start and stop, as one pure function.

A first run, a restart and a restore all ask `plan` what to do next, after every change.
Tasks start prestart, main, poststart; they stop leader, the other non-sidecars, sidecars.
Poststop tasks run once all the rest are over.
"""

from collections.abc import Sequence
from typing import Literal

import attrs

from corelet.model import EventType, Task
from corelet.runtime.runners._task_state import TaskRecord


@attrs.frozen(kw_only=True)
class TaskView:
    """As much of a task as its place in the order depends on."""

    name: str
    hook: Literal["prestart", "main", "poststart", "poststop"]
    sidecar: bool
    rank: int  # See `stop_rank`.
    leader: bool
    phase: Literal["waiting", "active", "dead"]
    has_started: bool  # Since the group began, or was last told to restart the task.
    failed: bool

    @classmethod
    def of(cls, task: Task, record: TaskRecord) -> "TaskView":
        return cls(
            name=task.name,
            hook=task.lifecycle.hook if task.lifecycle else "main",
            sidecar=task.lifecycle is not None and task.lifecycle.sidecar,
            rank=stop_rank(task),
            leader=task.leader,
            phase=record.phase if record.phase in ("waiting", "dead") else "active",
            has_started=record.has_started,
            failed=record.state.failed,
        )


@attrs.frozen
class Ending:
    """Why an allocation is coming to an end. A stop from outside has no event of its own."""

    event: EventType | None = None
    message: str = ""
    runs_poststop: bool = True


@attrs.frozen
class TaskOrders:
    start: tuple[str, ...] = ()
    stop: tuple[str, ...] = ()
    restart: tuple[str, ...] = ()  # To be stopped, and to wait for their turn again.


def find_ending(tasks: Sequence[TaskView]) -> Ending | None:
    """Say why the tasks' own states end the allocation, if they do."""
    body = [task for task in tasks if task.hook != "poststop"]
    dead = [task for task in body if task.phase == "dead"]
    if failed := next((task for task in dead if task.failed), None):
        return Ending(EventType.SIBLING_FAILED, f'Task\'s sibling "{failed.name}" failed')
    if any(task.leader for task in dead):
        return Ending(EventType.LEADER_DEAD, "Leader Task in Group dead")
    if all(task.sidecar or task.phase == "dead" for task in body):
        return Ending(EventType.MAIN_DEAD, "Main tasks in the group died")
    return None


def is_reset(tasks: Sequence[TaskView], restarting: frozenset[str]) -> bool:
    """Whether all the tasks of a restart are waiting to start again."""
    return not _not_yet_reset(tasks, restarting)


def plan(
    tasks: Sequence[TaskView], ending: Ending | None, restarting: frozenset[str]
) -> TaskOrders:
    if ending is not None:
        return _plan_the_end(tasks, ending)
    to_run_again = {task.hook for task in tasks if task.name in restarting}
    may_start = {
        "prestart": True,
        "main": _is_prestart_done(tasks) and "prestart" not in to_run_again,
        "poststart": _has_main_started(tasks) and "main" not in to_run_again,
        "poststop": False,
    }
    waiting = [task for task in tasks if task.phase == "waiting" and task.name not in restarting]
    return TaskOrders(
        start=tuple(task.name for task in waiting if may_start[task.hook]),
        restart=_next_to_stop(_not_yet_reset(tasks, restarting)),
    )


def stop_rank(task: Task) -> int:
    """Give the round in which a task is stopped: the leader's is first, and sidecars' last."""
    return 0 if task.leader else 2 if task.lifecycle and task.lifecycle.sidecar else 1


def _plan_the_end(tasks: Sequence[TaskView], ending: Ending) -> TaskOrders:
    live = [task for task in tasks if task.phase != "dead"]
    if to_stop := [task for task in live if task.hook != "poststop" or not ending.runs_poststop]:
        return TaskOrders(stop=_next_to_stop(to_stop))
    return TaskOrders(start=tuple(task.name for task in live if task.phase == "waiting"))


def _not_yet_reset(tasks: Sequence[TaskView], restarting: frozenset[str]) -> list[TaskView]:
    return [
        task
        for task in tasks
        if task.name in restarting and (task.phase != "waiting" or task.has_started)
    ]


def _next_to_stop(tasks: Sequence[TaskView]) -> tuple[str, ...]:
    """Pick the active tasks of the first rank, and all that have nothing running."""
    first = min((task.rank for task in tasks if task.phase == "active"), default=0)
    return tuple(task.name for task in tasks if task.phase != "active" or task.rank == first)


def _has_main_started(tasks: Sequence[TaskView]) -> bool:
    return all(task.has_started or task.phase == "dead" for task in tasks if task.hook == "main")


def _is_prestart_done(tasks: Sequence[TaskView]) -> bool:
    return all(
        task.has_started if task.sidecar else task.phase == "dead" and not task.failed
        for task in tasks
        if task.hook == "prestart"
    )
