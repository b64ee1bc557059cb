"""The interface between the runners and the hooks, which do the work around a task.

To add a hook, subclass `AllocHook` or `TaskHook`, override the methods that it needs, and add it
to the agent's list of hooks. Every method must be safe to call again after a crash.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from signal import Signals
from typing import Any, ClassVar, Protocol

import attrs

from corelet.cgroupslib import CpuSet
from corelet.drivers import Capabilities, ExecSession, LogSpec, Mount, NetworkNamespace, TaskDirs
from corelet.model import Allocation, AllocHealth, AllocStatus, EventType, Node, Task, network_of

Emit = Callable[[EventType, str], None]


class HookError(Exception):
    """A failure to show to the user. The restart policy retries only a `recoverable` one."""

    def __init__(
        self, message: str, *, event: EventType = EventType.SETUP_FAILURE, recoverable: bool = False
    ) -> None:
        super().__init__(message)
        self.event = event
        self.recoverable = recoverable


@attrs.frozen(kw_only=True)
class AllocSetup:
    """An allocation, and what the hooks have prepared for it so far."""

    alloc: Allocation
    directory: Path  # Holds `alloc`, which the tasks share, and a folder for each task.
    emit: Emit  # Adds an event to every task that is not over.
    cpus: Mapping[str, CpuSet] = attrs.field(factory=dict)  # Reserved, by task.
    devices: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict)  # Instance ids, by task.
    network: NetworkNamespace | None = None  # None on the host's network.
    resolv_conf: Path | None = None  # None for the host's.
    has_disk: bool = False  # It has taken over all that was left of its slot's sticky disk.

    @property
    def bridge_address(self) -> str:
        """The allocation's address on the bridge or on its CNI network, or else ""."""
        if self.network and network_of(self.alloc.group).mode != "none":
            return self.network.address
        return ""

    def task_dirs(self, task: str) -> TaskDirs:
        return _task_dirs(self.directory, task)


@functools.lru_cache(maxsize=32)  # Several hooks ask during one start, and paths are slow to join.
def _task_dirs(directory: Path, task: str) -> TaskDirs:
    root, alloc = directory / task, directory / "alloc"
    return TaskDirs(root=root, alloc=alloc, local=root / "local", secrets=root / "secrets")


@attrs.frozen(kw_only=True)
class TaskSetup:
    """One run of a task, and what the hooks have prepared for it so far."""

    parent: AllocSetup
    node: Node
    task: Task
    capabilities: Capabilities
    is_first_run: bool
    emit: Emit
    isolation: str = ""  # The run's level, and why if it is below the node's.
    logs: LogSpec | None = None
    env: Mapping[str, str] = attrs.field(factory=dict)
    unexported: Mapping[str, str] = attrs.field(factory=dict)  # Such as `node.region`.
    hidden: Mapping[str, str] = attrs.field(factory=dict, repr=False)  # Values kept out of events.
    config: Mapping[str, Any] = attrs.field(factory=dict)
    user: str = ""
    device_files: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()

    @property
    def dirs(self) -> TaskDirs:
        return self.parent.task_dirs(self.task.name)

    @property
    def variables(self) -> dict[str, str]:
        """The variables that `${...}` may name."""
        return {**self.unexported, **self.env}


class TaskControl(Protocol):
    """What a hook may do to a running task. It has no effect once that run is over."""

    def is_stopping(self) -> bool:
        """Whether this agent, or an earlier one, has told the task to stop or restart."""

    def emit(self, type_: EventType, message: str) -> None: ...

    def restart(self, reason: str, *, is_failure: bool = False) -> None:
        """Restart the task. With `is_failure`, this uses an attempt of the restart policy."""

    def fail(self, message: str) -> None: ...

    async def signal(self, signal: Signals) -> None: ...

    def exec(self, argv: Sequence[str]) -> AbstractAsyncContextManager[ExecSession]: ...


@attrs.frozen(kw_only=True)
class RunningTask:
    """What a hook is told about a task that has started."""

    parent: AllocSetup
    node: Node
    task: Task
    env: Mapping[str, str]
    control: TaskControl
    driver_address: str = ""  # The task's own address, if its driver gave it one.
    driver_advertises: bool = True  # If not, a service has that address only if it asks for it.
    driver_ports: Mapping[str, int] = attrs.field(factory=dict)  # By label, where not `to`.
    was_ready: bool = False  # The `poststart` hooks have returned before, under an earlier agent.


class AllocControl(Protocol):
    """What a background hook may read of its allocation, and do to it."""

    @property
    def setup(self) -> AllocSetup: ...

    @property
    def status(self) -> AllocStatus: ...

    @property
    def is_ending(self) -> bool: ...

    async def wait_changed(self) -> None:
        """Wait until the status or the allocation next changes."""

    def control_of(self, task: str) -> TaskControl | None:
        """Give the control of a task, or None if it is not running."""

    def abort(self, type_: EventType, message: str) -> None:
        """Fail the allocation with this event, and kill its tasks at once."""

    def report_health(self, health: AllocHealth) -> None:
        """Save the allocation's health, which soon shows in `status`."""


class Hook:
    """What every hook has: the classes of hooks that it must follow or precede in its list.

    A class that is not in the list is ignored. `check_hook_order` checks the rest.
    """

    comes_after: ClassVar[tuple[type["Hook"], ...]] = ()
    comes_before: ClassVar[tuple[type["Hook"], ...]] = ()


class AllocHook(Hook):
    """Work done around a whole allocation.

    `prerun`, `update` and `prekill` are called in the list's order, and the rest in reverse.
    """

    async def prerun(self, setup: AllocSetup) -> AllocSetup:
        """Prepare, before any task starts. Cancelled if the allocation is stopped first."""
        return setup

    async def run_in_background(self, control: AllocControl) -> None:
        """Work beside the tasks, from the end of `prerun` until every task is over.

        It may return if it has nothing to do. It is then called again after an update in place.
        """

    async def update(self, setup: AllocSetup) -> None:
        """Follow an update of the allocation in place."""

    async def prekill(self, setup: AllocSetup) -> None:
        """Act before running tasks are stopped for good. Cancelled if they are to be killed."""

    async def postrun(self, setup: AllocSetup) -> None:
        """Release what the tasks needed, once all are over. Called even if `prerun` was not."""

    async def destroy(self, setup: AllocSetup) -> None:
        """Remove what is left of the allocation. If it raises, it is called again later."""

    async def reap(self, live_alloc_ids: frozenset[str]) -> None:
        """Release what was made for any other allocation, whose records were lost.

        No process of such an allocation is left, and its files are to be kept. No allocation
        outside `live_alloc_ids` is set up meanwhile.
        """


class TaskHook(Hook):
    """Work done around each run of a task. Only `exited` is called in reverse order."""

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        """Prepare a run, before it starts. Cancelled if the task is stopped first."""
        return setup

    async def poststart(self, running: RunningTask) -> None:
        """Act once the task has started or been adopted. Tasks that follow it wait for this."""

    async def run_in_background(self, running: RunningTask) -> None:
        """Work beside the task, from its start until the run ends."""

    async def prestop(self, running: RunningTask) -> None:
        """Act once the task is told to stop or restart, as its `shutdown_delay` begins."""

    async def prekill(self, running: RunningTask) -> None:
        """Act just before the stop signal. The time counts towards the task's `kill_timeout`."""

    async def exited(self, alloc: Allocation, task: Task) -> None:
        """Clean up after a run, whether or not it started."""
