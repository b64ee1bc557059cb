"""A `service` block as one allocation offers it, and what Consul's part is asked to do with it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

import attrs

from corelet.hooks._interface import AllocControl, AllocSetup, RunningTask
from corelet.hooks.environment._variables import filler_for
from corelet.hooks.services._addresses import Addresses
from corelet.hooks.services._check_results import DeclaredCheck
from corelet.hooks.services._scripts import ScriptResult
from corelet.model import Node, Registration, Service, Task


@attrs.frozen(kw_only=True)
class ServiceInstance:
    setup: AllocSetup
    task: Task | None  # None for one of the group's services.
    running: RunningTask | None
    service: Service  # As the job has it.
    registration: Registration
    addresses: Addresses
    fill: Callable[[str], str]


class ConsulProvider(Protocol):
    """Registers services with Consul, which runs their checks."""

    def publish(self, alloc_id: str, task: str, services: Sequence[ServiceInstance]) -> None:
        """Replace all that this task published before. May raise `HookError`."""

    async def follow(
        self,
        declared: DeclaredCheck,
        control: AllocControl,
        run_script: Callable[[], Awaitable[ScriptResult]],
    ) -> None:
        """Record a check's status and apply its `check_restart`, until cancelled."""


def instances_of(
    setup: AllocSetup, node: Node, task: Task | None, running: RunningTask | None
) -> list[ServiceInstance]:
    """Give the task's services, or with no task the group's."""
    alloc = setup.alloc
    services = (task or alloc.group).services
    if not services:
        return []
    fill = filler_for(alloc, node, task, running.env if running else None)
    addresses = Addresses(setup, task, running, fill)

    def instance(service: Service) -> ServiceInstance:
        name, (address, port) = fill(service.name), addresses.of_service(service)
        owner = task.name if task else f"group-{alloc.group_name}"
        registration = Registration(
            id=f"_nomad-task-{alloc.id}-{owner}-{name}-{fill(service.port_label)}",
            name=name,
            namespace=alloc.job.namespace,
            node_id=node.id,
            datacenter=node.datacenter,
            job_id=alloc.job.id,
            alloc_id=alloc.id,
            tags=tuple(map(fill, (alloc.is_canary and service.canary_tags) or service.tags)),
            address=address,
            port=port,
        )
        return ServiceInstance(
            setup=setup,
            task=task,
            running=running,
            service=service,
            registration=registration,
            addresses=addresses,
            fill=fill,
        )

    return [instance(service) for service in services]
