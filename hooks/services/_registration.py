"""Keeps an allocation's services in the catalogue for as long as they should be called.

The group's are there from before its first task starts, and a task's while it runs. All of them
go as soon as a stop is ordered, and so before any `shutdown_delay`. With
`corelet_register = "healthy"`, a service also waits for its checks.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import attrs

from corelet.concurrency import Changes
from corelet.hooks._interface import AllocControl, AllocHook, AllocSetup, RunningTask, TaskHook
from corelet.hooks._shutdown_delay import GroupShutdownDelay
from corelet.hooks.services._check_results import CheckResults, is_held_back, service_key
from corelet.hooks.services._instances import ConsulProvider, ServiceInstance, instances_of
from corelet.model import Allocation, Node, Registration, Task

GROUP = ""  # In place of a task's name.


class ServiceCatalogue(Protocol):
    """Where one provider's services are published."""

    def publish(self, alloc_id: str, task: str, services: Sequence[Registration]) -> None:
        """Replace all that this task published before. A blank `task` stands for the group."""


@attrs.define(eq=False)
class _AllocServices:
    control: AllocControl | None = None
    # A task that is being adopted is not here yet, and keeps what it published.
    up: dict[str, RunningTask] = attrs.Factory(dict)
    came_up: Changes = attrs.Factory(Changes)


@attrs.define(eq=False)
class ServiceRegistrar(AllocHook):
    """Publishes each service in its provider's catalogue. `for_tasks()` gives its task hook."""

    comes_before = (GroupShutdownDelay,)  # The delay is for callers to notice the withdrawal.

    _catalogues: Mapping[str, ServiceCatalogue]  # By `provider`.
    _node: Callable[[], Node]
    _results: CheckResults | None = None  # Needed only for services that wait for their checks.
    consul: ConsulProvider | None = None
    _allocs: dict[str, _AllocServices] = attrs.Factory(dict)

    def for_tasks(self) -> TaskHook:
        return _TaskServiceRegistrar(self)

    async def run_in_background(self, control: AllocControl) -> None:
        self.refresh(control)

    def refresh(self, control: AllocControl) -> None:
        """Publish the allocation's services as they now should be."""
        state = self._allocs.setdefault(control.setup.alloc.id, _AllocServices())
        state.control = control
        self._publish(control, None, None)
        for task in control.setup.alloc.group.tasks:
            if task.name in state.up:
                self._publish(control, task, state.up[task.name])

    async def wait_up(self, alloc_id: str, task: str) -> RunningTask:
        """Give a task's run, once it has started or been adopted, and unless it is stopping."""
        state = self._allocs.setdefault(alloc_id, _AllocServices())
        await state.came_up.wait_until(lambda: task in state.up)
        return state.up[task]

    async def prekill(self, setup: AllocSetup) -> None:
        for name in (GROUP, *(task.name for task in setup.alloc.group.tasks)):
            self._replace(setup.alloc.id, name, ())

    async def postrun(self, setup: AllocSetup) -> None:
        await self.prekill(setup)
        self._allocs.pop(setup.alloc.id, None)

    def task_is_up(self, running: RunningTask) -> None:
        state = self._allocs.setdefault(running.parent.alloc.id, _AllocServices())
        state.up[running.task.name] = running
        state.came_up.announce()
        if state.control is not None:
            self._publish(state.control, running.task, running)

    def task_is_down(self, alloc_id: str, task: str) -> None:
        if state := self._allocs.get(alloc_id):
            state.up.pop(task, None)
        self._replace(alloc_id, task, ())

    def _publish(
        self, control: AllocControl, task: Task | None, running: RunningTask | None
    ) -> None:
        alloc = control.setup.alloc
        is_poststop = task and task.lifecycle and task.lifecycle.hook == "poststop"
        wanted = is_poststop or not control.is_ending
        services = instances_of(control.setup, self._node(), task, running) if wanted else []
        ready = [one for one in services if not self._awaits_checks(alloc, one)]
        self._replace(alloc.id, task.name if task else GROUP, ready)

    def _awaits_checks(self, alloc: Allocation, one: ServiceInstance) -> bool:
        if self._results is None or not is_held_back(alloc, one.task, one.service):
            return False
        return service_key(one.task, one.service) not in self._results.passed(alloc.id)

    def _replace(self, alloc_id: str, task: str, services: Sequence[ServiceInstance]) -> None:
        """Publish once in every catalogue, since several providers may share one."""
        default = self._catalogues["nomad"]  # For a job admitted before its provider was removed.
        wanted = {catalogue: list[Registration]() for catalogue in self._catalogues.values()}
        for_consul = []
        for one in services:
            if self.consul and one.service.provider == "consul":
                for_consul.append(one)
            else:
                wanted[self._catalogues.get(one.service.provider, default)].append(one.registration)
        if self.consul:
            self.consul.publish(alloc_id, task, for_consul)
        for catalogue, registrations in wanted.items():
            catalogue.publish(alloc_id, task, registrations)


@attrs.frozen
class _TaskServiceRegistrar(TaskHook):
    _services: ServiceRegistrar

    async def poststart(self, running: RunningTask) -> None:
        if running.control.is_stopping():
            await self.prestop(running)
        else:
            self._services.task_is_up(running)

    async def prestop(self, running: RunningTask) -> None:
        self._services.task_is_down(running.parent.alloc.id, running.task.name)

    async def exited(self, alloc: Allocation, task: Task) -> None:
        self._services.task_is_down(alloc.id, task.name)
