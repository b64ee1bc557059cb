"""Checks of services and their health checks, whichever provider registers them."""

import itertools
import re

from corelet.model._job import TaskGroup
from corelet.model._policies import SECOND
from corelet.model._problem import Problem, quote, suggest, wire_name
from corelet.model._services import Check, Service
from corelet.model._task import Task
from corelet.model.validate._checking import Problems, at_most, check_each, in_range, under

MAX_SERVICES = MAX_CHECKS = 200  # In one block.
MAX_GROUP_CHECKS = 1000  # Of a group and its tasks together, since one allocation runs them all.
_SERVICE_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?")
_BREAKS_A_HEADER = re.compile(r"[\r\n]")
_ON_UPDATE = ("require_healthy", "ignore_warnings", "ignore")
_ADDRESS_MODES = ("", "auto", "host", "driver", "alloc", "alloc_ipv6")
_KINDS = ("", "api-gateway", "ingress-gateway", "mesh-gateway", "terminating-gateway")
_THRESHOLDS = ("success_before_passing", "failures_before_critical", "failures_before_warning")
_HTTP_METHODS = ("", "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "CONNECT", "OPTIONS", "TRACE")


def check_services(task: Task | None, group: TaskGroup) -> Problems:
    """Checks the task's services, or with no task the group's own."""
    services, seen = (task or group).services, set()
    yield from at_most(MAX_SERVICES, len(services), "Services")
    if task is None:
        every = [*services, *(service for member in group.tasks for service in member.services)]
        if (total := sum(len(service.checks) for service in every)) > MAX_GROUP_CHECKS:
            fix = f"keep to {MAX_GROUP_CHECKS}"
            yield Problem((), f"cannot have {total} checks in a group and its tasks: {fix}")
    for index, service in enumerate(services):
        if (key := (service.name, service.port_label, service.task_name)) in seen:
            message = f"cannot have two services named {quote(service.name)} on one port"
            yield Problem(("Services", index, "Name"), f"{message}: rename one")
        seen.add(key)
        yield from under(_check_service(service, task, group), "Services", index)


def _one_of(value: object, field: str, choices: tuple[str, ...]) -> Problems:
    if (text := getattr(value, field)) not in choices:
        fix = f"write one of {', '.join(filter(None, choices))}"
        yield Problem((wire_name(field),), f"cannot use {field} = {quote(text)}: {fix}")


def _check_service(service: Service, task: Task | None, group: TaskGroup) -> Problems:
    if not _SERVICE_NAME.fullmatch(re.sub(r"\$\{[^${}]*\}", "x", service.name)):
        fix = "use up to 63 letters, digits and dashes, with no dash at either end"
        yield Problem(("Name",), f"cannot name a service {quote(service.name)}: {fix}")
    yield from _one_of(service, "provider", ("nomad", "consul"))
    yield from _one_of(service, "on_update", _ON_UPDATE)
    yield from _one_of(service, "kind", _KINDS)
    yield from _check_address_mode(service, task)
    if service.address and service.address_mode not in ("", "auto", "host"):
        message = f"cannot use address with address_mode = {quote(service.address_mode)}"
        yield Problem(("AddressMode",), f"{message}: remove one of them")
    if service.weights:
        for field, least in (("passing", 1), ("warning", 0)):
            yield from under(in_range(service.weights, field, least), "Weights")
    yield from at_most(MAX_CHECKS, len(service.checks), "Checks")
    if service.provider == "nomad":
        yield from check_service_ports(service, task, group)
    yield from check_each(lambda check: _check_check(check, task, group), service.checks, "Checks")


def _check_address_mode(block: Service | Check, task: Task | None) -> Problems:
    yield from _one_of(block, "address_mode", _ADDRESS_MODES)
    if block.address_mode == "driver" and task is None:
        fix = 'move the service into a task, or write "alloc"'
        message = f'cannot use address_mode = "driver" in a group, which has no driver: {fix}'
        yield Problem(("AddressMode",), message)


def check_service_ports(service: Service, task: Task | None, group: TaskGroup) -> Problems:
    networks = (*group.networks, *(task.resources.networks if task else ()))
    ports = ((*network.reserved_ports, *network.dynamic_ports) for network in networks)
    labels = [port.label for port in itertools.chain(*ports)]

    def check_label(label: str) -> Problems:
        is_number = re.fullmatch("[0-9]{1,5}", label) and 0 < int(label) <= 65535
        if label and label not in labels and "${" not in label and not is_number:
            fix = suggest(label, labels, "declare it in the group's network block")
            yield Problem(("PortLabel",), f"cannot find the port {quote(label)}: {fix}")

    yield from check_label(service.port_label)
    for index, check in enumerate(service.checks):
        yield from under(check_label(check.port_label), "Checks", index)
        if check.type != "script" and not (check.port_label or service.port_label):
            message = "cannot check no port: set port in the check or its service"
            yield Problem(("Checks", index, "PortLabel"), message)


def _check_check(check: Check, task: Task | None, group: TaskGroup) -> Problems:
    yield from _one_of(check, "type", ("http", "tcp", "grpc", "script"))
    yield from _one_of(check, "on_update", _ON_UPDATE)
    yield from _one_of(check, "initial_status", ("", "passing", "warning", "critical"))
    yield from _check_address_mode(check, task)
    for field in _THRESHOLDS:
        yield from in_range(check, field, 0)
    if check.type == "script":
        yield from _check_script(check, task, group)
    yield from in_range(check, "interval_ns", SECOND)
    yield from in_range(check, "timeout_ns", SECOND)
    if check.type == "http":
        yield from _one_of(check, "protocol", ("", "http", "https"))
        if not check.path or re.match(r"[A-Za-z][\w+.-]*://", check.path):
            yield Problem(("Path",), 'cannot check with no path of its own: write path = "/health"')
        for name, values in check.header.items():
            if any(_BREAKS_A_HEADER.search(text.strip()) for text in (name, *values)):
                message = f"cannot send the header {quote(name)}: keep it to one line"
                yield Problem(("Header", name), message)
        if check.method.upper() not in _HTTP_METHODS:
            yield from _one_of(check, "method", _HTTP_METHODS)
    names = [member.name for member in group.tasks]
    if check.task_name and check.task_name not in names:
        fix = suggest(check.task_name, names, "name one of the group's tasks")
        yield Problem(("TaskName",), f"cannot find the task {quote(check.task_name)}: {fix}")
    if check.check_restart:
        for field in ("limit", "grace_ns"):
            yield from under(in_range(check.check_restart, field, 0), "CheckRestart")
        if check.check_restart.limit and check.on_update == "ignore":
            message = 'cannot use check_restart with on_update = "ignore": remove one of them'
            yield Problem(("OnUpdate",), message)


def _check_script(check: Check, task: Task | None, group: TaskGroup) -> Problems:
    if not check.command:
        yield Problem(("Command",), "cannot run a script check with no command: set one")
    if task is None and not check.task_name and len(group.tasks) > 1:
        yield Problem(("TaskName",), "cannot tell which task is to run the script: set task")
    for field in _THRESHOLDS:
        if getattr(check, field):
            message = f"cannot use {field} in a script check, since Consul ignores it: remove it"
            yield Problem((wire_name(field),), message)
