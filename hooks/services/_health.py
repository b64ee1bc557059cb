"""Judges an allocation that is part of a deployment, once for each deployment.

It is healthy when its tasks have run, and its checks have passed, for `min_healthy_time` without
a break. It is unhealthy when a task fails, or when `healthy_deadline` comes first. In a cluster
one outside any deployment is judged by its `migrate` block, and a drain waits for that.
"""

import math
import time
from collections.abc import Iterator, Sequence

import attrs
import trio

from corelet.hooks._interface import AllocControl, AllocHook
from corelet.hooks.services._check_results import CheckResults
from corelet.model import (
    AllocHealth,
    AllocStatus,
    EventType,
    TaskGroup,
    TaskState,
    UpdateStrategy,
    format_duration,
    quote,
)


@attrs.frozen
class _Progress:
    deadline_s: float
    healthy_at_s: float = math.inf
    starts: tuple[int, ...] = ()  # When each task last started. A restart is a break.


def _advance(
    progress: _Progress, status: AllocStatus, policy: UpdateStrategy, now_s: float
) -> _Progress:
    starts = tuple(state.started_at_ns for state in status.tasks.values())
    if starts != progress.starts:
        return _Progress(progress.deadline_s, now_s + policy.min_healthy_time_ns / 1e9, starts)
    return progress


def _tasks_not_running(group: TaskGroup, status: AllocStatus) -> Iterator[str]:
    for task in group.tasks:
        state = status.tasks.get(task.name, TaskState())
        hook = task.lifecycle.hook if task.lifecycle else "main"
        is_brief = task.lifecycle is not None and not task.lifecycle.sidecar
        is_done = is_brief and state.state == "dead"
        if hook != "poststop" and state.state != "running" and not is_done:
            yield f"task {quote(task.name)} is {state.state}"


@attrs.frozen
class DeploymentHealth(AllocHook):
    """Reports whether an allocation is healthy, for its deployment or for a drain."""

    _checks: CheckResults
    _judges_migrations: bool = False

    async def run_in_background(self, control: AllocControl) -> None:
        while policy := self._policy_if_due(control):
            await self._judge(control, policy)

    async def _judge(self, control: AllocControl, policy: UpdateStrategy) -> None:
        """Judge until the status shows a verdict, or this deployment no longer wants one."""
        alloc, waiting = control.setup.alloc, trio.CancelScope()

        async def follow_checks() -> None:
            while True:
                waiting.cancel()
                await self._checks.wait_changed(alloc.id)

        def is_due() -> bool:
            is_same = control.setup.alloc.deployment_id == alloc.deployment_id
            return is_same and self._policy_if_due(control) is not None

        progress = _Progress(trio.current_time() + policy.healthy_deadline_ns / 1e9)
        is_healthy: bool | None = None
        async with trio.open_nursery() as nursery:
            while is_healthy is None and is_due():
                status, now_s = control.status, trio.current_time()
                problems = list(_tasks_not_running(alloc.group, status))
                if policy.health_check == "checks" and self._checks.declared(control.setup.alloc):
                    problems += self._checks_not_passing(control)
                    if not nursery.child_tasks:
                        nursery.start_soon(follow_checks)
                if problems:
                    progress = _Progress(progress.deadline_s)
                else:
                    progress = _advance(progress, status, policy, now_s)
                if any(state.failed for state in status.tasks.values()):
                    is_healthy = False
                elif progress.healthy_at_s <= now_s:
                    is_healthy = True
                elif progress.deadline_s <= now_s:
                    is_healthy = False
                    control.setup.emit(EventType.ALLOC_UNHEALTHY, _too_late(policy, problems))
                else:
                    with trio.move_on_at(
                        min(progress.healthy_at_s, progress.deadline_s)
                    ) as waiting:
                        await control.wait_changed()
            nursery.cancel_scope.cancel()
        if is_healthy is not None:
            control.report_health(AllocHealth(alloc.deployment_id, is_healthy, time.time_ns()))
            while is_due():
                await control.wait_changed()

    def _checks_not_passing(self, control: AllocControl) -> Iterator[str]:
        for declared, result in self._checks.of(control.setup.alloc):
            if declared.decides_health and not declared.accepts(result):
                yield f"check {quote(declared.check.name)} does not pass: {result.output}"

    def _policy_if_due(self, control: AllocControl) -> UpdateStrategy | None:
        alloc, verdict = control.setup.alloc, control.status.health
        is_judged = verdict is not None and verdict.deployment_id == alloc.deployment_id
        if is_judged or alloc.desired_status != "run":
            return None
        update, migrate = alloc.group.update, alloc.group.migrate
        if alloc.deployment_id:
            return update if update and update.health_check != "manual" else None
        if not (migrate and self._judges_migrations):
            return None
        return UpdateStrategy(
            health_check=migrate.health_check or "task_states",
            min_healthy_time_ns=migrate.min_healthy_time_ns,
            healthy_deadline_ns=migrate.healthy_deadline_ns,
        )


def _too_late(policy: UpdateStrategy, problems: Sequence[str]) -> str:
    steady = format_duration(policy.min_healthy_time_ns)
    why = next(iter(problems), f"it has not been steady for the min_healthy_time of {steady}")
    deadline = format_duration(policy.healthy_deadline_ns)
    return f"Not healthy by the healthy_deadline of {deadline}: {why}"
