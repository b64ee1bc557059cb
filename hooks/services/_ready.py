"""`corelet_ready = "checks"`: a prestart sidecar holds the main tasks until its checks pass."""

from collections.abc import Iterator

import attrs
import trio

from corelet.durations import parse_duration
from corelet.hooks._interface import HookError, RunningTask, TaskHook
from corelet.hooks.services._check_results import CheckResults
from corelet.model import (
    READY_DEADLINE_KEY,
    READY_KEY,
    EventType,
    Problem,
    Task,
    TaskGroup,
    format_duration,
    quote,
)

DEFAULT_DEADLINE = "5m"


def holds_main_tasks(task: Task) -> bool:
    return READY_KEY in task.meta


@attrs.frozen
class Ready(TaskHook):
    """Delays a sidecar's `poststart`, and so the main tasks, until its checks pass."""

    _results: CheckResults

    async def poststart(self, running: RunningTask) -> None:
        task, alloc = running.task, running.parent.alloc
        if not holds_main_tasks(task) or running.was_ready:
            return
        deadline_ns = _deadline_ns(task)
        deadline = format_duration(deadline_ns)
        message = f"Holding the main tasks until this task's checks pass, for up to {deadline}"
        running.control.emit(EventType.SETUP, message)
        with trio.move_on_after(deadline_ns / 1e9):
            while self._not_passing(running):
                await self._results.wait_changed(alloc.id)
        if causes := self._not_passing(running):
            if running.control.is_stopping():
                await trio.sleep_forever()  # It is being stopped, which is not a failure.
            raise HookError(
                f"cannot start the main tasks: this task was not ready within {deadline} "
                f"({'; '.join(causes)}). Mend it, or raise {READY_DEADLINE_KEY}."
            )
        running.control.emit(EventType.SETUP, "Checks have passed")

    def _not_passing(self, running: RunningTask) -> list[str]:
        return [
            f"check {quote(declared.check.name)}: {result.output}"
            for declared, result in self._results.of(running.parent.alloc)
            if declared.task_name == running.task.name and not declared.accepts(result)
        ]


def check_ready(task: Task, group: TaskGroup) -> Iterator[Problem]:
    def problem(key: str, why: str) -> Problem:
        return Problem(("Meta", key), f"cannot use {key} = {quote(task.meta[key])}: {why}")

    if not holds_main_tasks(task):
        if READY_DEADLINE_KEY in task.meta:
            yield problem(READY_DEADLINE_KEY, f'add {READY_KEY} = "checks"')
        return
    lifecycle = task.lifecycle
    in_group = (check.task_name for service in group.services for check in service.checks)
    if task.meta[READY_KEY] != "checks":
        yield problem(READY_KEY, 'write "checks"')
    elif not (lifecycle and lifecycle.hook == "prestart" and lifecycle.sidecar):
        yield problem(READY_KEY, "make the task a prestart sidecar, in its lifecycle block")
    elif task.name not in in_group and not any(service.checks for service in task.services):
        yield problem(READY_KEY, "give the task a service with a check")
    if _deadline_ns(task) <= 0:
        yield problem(READY_DEADLINE_KEY, 'write a duration such as "30s"')


def _deadline_ns(task: Task) -> int:
    try:
        return parse_duration(task.meta.get(READY_DEADLINE_KEY, DEFAULT_DEADLINE))
    except ValueError:
        return 0
