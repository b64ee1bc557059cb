"""The moments at which hooks run, and what they hand on to each other.

A hook overrides only the moments that it needs. Every moment is safe to run again after a crash.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from corelet.cgroupslib import CpuSet
from corelet.drivers import Capabilities, LogSpec, TaskDirs
from corelet.model import Allocation, EventType, Node, Task

Emit = Callable[[EventType, str], None]


class HookError(Exception):
    """A failure that the user should read. Only a `recoverable` one is tried again by policy."""

    def __init__(
        self, message: str, *, event: EventType = EventType.SETUP_FAILURE, recoverable: bool = False
    ) -> None:
        super().__init__(message)
        self.event = event
        self.recoverable = recoverable


@attrs.frozen(kw_only=True)
class AllocSetup:
    alloc: Allocation
    directory: Path
    emit: Emit  # Adds an event to every task that is not over.
    cpus: Mapping[str, CpuSet] = attrs.field(factory=dict)  # Reserved, by task.

    def task_dirs(self, task: str) -> TaskDirs:
        root = self.directory / task
        alloc = self.directory / "alloc"
        return TaskDirs(root=root, alloc=alloc, local=root / "local", secrets=root / "secrets")


@attrs.frozen(kw_only=True)
class TaskSetup:
    """One run of a task, as far as the hooks have prepared it."""

    parent: AllocSetup
    node: Node
    task: Task
    capabilities: Capabilities
    is_first_run: bool
    emit: Emit
    logs: LogSpec | None = None
    env: Mapping[str, str] = attrs.field(factory=dict)
    config: Mapping[str, Any] = attrs.field(factory=dict)
    user: str = ""

    @property
    def dirs(self) -> TaskDirs:
        return self.parent.task_dirs(self.task.name)


class AllocHook:
    """Hooks run in order at `prerun`, `update` and `prekill`, and in reverse afterwards."""

    async def prerun(self, setup: AllocSetup) -> AllocSetup:
        """Before any task starts. Cancelled if the allocation is stopped first."""
        return setup

    async def update(self, setup: AllocSetup) -> None:
        """The allocation has changed in place."""

    async def prekill(self, setup: AllocSetup) -> None:
        """Before running tasks are stopped for good. Cancelled if they are to be killed."""

    async def postrun(self, setup: AllocSetup) -> None:
        """Every task is over. Runs even if `prerun` did not."""

    async def destroy(self, setup: AllocSetup) -> None:
        """The allocation is being forgotten."""


class TaskHook:
    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        """Before each run. Cancelled if the task is stopped first."""
        return setup

    async def poststart(self, alloc: Allocation, task: Task) -> None:
        """The task has started, or has been adopted."""

    async def prekill(self, alloc: Allocation, task: Task) -> None:
        """Before the stop signal, and within the task's `kill_timeout`."""

    async def exited(self, alloc: Allocation, task: Task) -> None:
        """A run is over, whether or not it started."""
