"""Finds, before a job runs, why this host would not register its services."""

from collections.abc import Callable, Iterator

import attrs

from corelet.drivers import Capabilities
from corelet.model import (
    REGISTER_KEY,
    Check,
    Job,
    Problem,
    Service,
    Task,
    TaskGroup,
    check_service_ports,
    quote,
    under,
    wire_name,
)

_OF_CONSULS_SERVICES = ("enable_tag_override", "tagged_addresses", "weights", "identity", "kind")
_OF_CONSULS_CHECKS = (
    *("command", "args", "grpc_service", "grpc_use_tls", "initial_status"),
    *("success_before_passing", "failures_before_critical", "failures_before_warning"),
)
_NAME_CONSUL = 'set consul { address = "127.0.0.1:8500" } on the agent'


@attrs.frozen(kw_only=True)
class ServiceChecks:
    capabilities_of: Callable[[str], Capabilities | None]  # By driver. None if there is none.
    has_consul: bool
    registers_consul_services: bool  # In its own catalogue, if it has no Consul.

    def refusals(self, job: Job) -> Iterator[Problem]:
        yield from _check_register_key(job)
        for index, group in enumerate(job.task_groups):
            yield from under(self._of_block(None, group), "TaskGroups", index)
            for number, task in enumerate(group.tasks):
                yield from under(self._of_block(task, group), "TaskGroups", index, "Tasks", number)

    def _of_block(self, task: Task | None, group: TaskGroup) -> Iterator[Problem]:
        yield from _check_register_key(task or group)
        # Older servers give every group an empty block.
        if task and task.consul and not self.has_consul:
            why = f"this agent has no Consul. Remove the block, or {_NAME_CONSUL}"
            yield Problem(("Consul",), f"cannot use a consul block: {why}")
        for index, service in enumerate((task or group).services):
            yield from under(self._of_service(service, task, group), "Services", index)

    def _of_service(
        self, service: Service, task: Task | None, group: TaskGroup
    ) -> Iterator[Problem]:
        yield from _check_register_key(service)
        if service.meta.get(REGISTER_KEY) == "healthy" and not service.checks:
            message = f'cannot use {REGISTER_KEY} = "healthy": give the service a check'
            yield Problem(("Meta", REGISTER_KEY), message)
        if service.provider != "consul":
            yield from _needing_consul(service, 'write provider = "consul"')
        elif self.has_consul:
            yield from check_service_ports(service, task, group)
            for index, check in enumerate(service.checks):
                yield from under(self._of_script(check, task, group), "Checks", index)
        elif self.registers_consul_services:
            yield from check_service_ports(service, task, group)
            yield from _needing_consul(service, _NAME_CONSUL)
        else:
            yield Problem(
                ("Provider",),
                f"cannot register the service {quote(service.name)} with Consul, since this agent "
                f'has none: add provider = "nomad" to it, or {_NAME_CONSUL}',
            )

    def _of_script(self, check: Check, task: Task | None, group: TaskGroup) -> Iterator[Problem]:
        if check.type != "script":
            return
        named = (member for member in group.tasks if check.task_name in ("", member.name))
        task = task or next(named, None)
        if task and (able := self.capabilities_of(task.driver)) and not able.exec:
            why = f"the driver {quote(task.driver)} cannot run one; use another type of check"
            yield Problem(("Type",), f"cannot use a script check: {why}")


def _needing_consul(service: Service, fix: str) -> Iterator[Problem]:
    def problem(field: str, what: str) -> Problem:
        message = f"cannot use {what}, which needs Consul: remove it, or {fix}"
        return Problem((wire_name(field),), message)

    yield from (problem(name, name) for name in _OF_CONSULS_SERVICES if getattr(service, name))
    for index, check in enumerate(service.checks):
        found = [problem(name, name) for name in _OF_CONSULS_CHECKS if getattr(check, name)]
        if check.type not in ("http", "tcp"):
            found = [problem("type", f"type = {quote(check.type)}")]
        yield from under(found, "Checks", index)


def _check_register_key(block: Job | TaskGroup | Task | Service) -> Iterator[Problem]:
    if (text := block.meta.get(REGISTER_KEY, "always")) not in ("always", "healthy"):
        message = f'cannot use {REGISTER_KEY} = {quote(text)}: write "healthy" or "always"'
        yield Problem(("Meta", REGISTER_KEY), message)
