"""Checks of a group's network and ports."""

import ipaddress
import re
from collections.abc import Iterator

from corelet.model._job import TaskGroup, network_of
from corelet.model._problem import Problem, WirePath, quote, wire_name
from corelet.model._resources import CNI_PREFIX, Dns, Network, Port, Resources
from corelet.model.validate._checking import Problems, in_range, under
from corelet.model.validate._texts import check_text

_MAX_PORT = 65535
_MAX_HOSTNAME = 64  # The kernel's.
_HOSTNAME = re.compile(rf"[\w.-]{{1,{_MAX_HOSTNAME}}}", re.ASCII)
_WORD = re.compile(r"[!-~]{1,255}")


def check_bandwidth(network: Network) -> Problems:
    yield from in_range(network, "mbits", 0)


def _ports(group: TaskGroup) -> Iterator[tuple[WirePath, Port]]:
    owners: list[tuple[WirePath, TaskGroup | Resources]] = [((), group)]
    for index, task in enumerate(group.tasks):
        owners.append((("Tasks", index, "Resources"), task.resources))
    for path, owner in owners:
        for number, network in enumerate(owner.networks):
            for field in ("reserved_ports", "dynamic_ports"):
                for index, port in enumerate(getattr(network, field)):
                    yield (*path, "Networks", number, wire_name(field), index), port


def check_ports(group: TaskGroup) -> Problems:
    labels: set[tuple[WirePath, str]] = set()
    statics: dict[tuple[str, int], str] = {}
    for path, port in _ports(group):
        # Each task has labels of its own, but none may hide one of the group's.
        owner = path[: path.index("Networks")]
        if not port.label or not labels.isdisjoint({((), port.label), (owner, port.label)}):
            message = f"cannot label a port {quote(port.label)}: give each port a label of its own"
            yield Problem((*path, "Label"), message)
        labels.add((owner, port.label))
        if port.label:
            yield from under(check_text(port, "label"), *path)
        is_static = "ReservedPorts" in path
        yield from under(in_range(port, "value", int(is_static), _MAX_PORT * is_static), *path)
        yield from under(in_range(port, "to", -1, _MAX_PORT), *path)
        if is_static and not port.ignore_collision:
            if (key := (port.host_network, port.value)) in statics:
                message = f"cannot take port {port.value} twice: {quote(statics[key])} has it"
                yield Problem((*path, "Value"), f"{message}; choose another")
            statics[key] = port.label


def unsupported_networks(group: TaskGroup) -> Problems:
    """Finds network settings that Nomad accepts and corelet does not support."""
    network = network_of(group)
    yield from under(_check_group_network(network), "Networks", 0)
    for index, later in enumerate(group.networks[1:], 1):
        yield from under(_only_ports(later, "the group's first network block"), "Networks", index)
    for number, task in enumerate(group.tasks):
        for index, own in enumerate(task.resources.networks):
            problems = _only_ports(own, "the group's network block")
            yield from under(problems, "Tasks", number, "Resources", "Networks", index)


def _check_group_network(network: Network) -> Problems:
    if network.mode not in ("", "host") and not network.is_isolated:
        fix = 'write "bridge", "host", "none" or "cni/NAME"'
        yield Problem(("Mode",), f"cannot run a job with mode = {quote(network.mode)}: {fix}")
    elif network.hostname and not network.is_isolated:
        message = 'cannot set a hostname on the host\'s network: add mode = "bridge"'
        yield Problem(("Hostname",), message)
    if network.cni and network.cni.args and not network.mode.startswith(CNI_PREFIX):
        message = 'cannot use a cni block: no CNI plugin runs in this mode; write mode = "cni/NAME"'
        yield Problem(("CNI",), message)
    yield from check_network_names(network, filled_in=False)


def check_network_names(network: Network, *, filled_in: bool) -> Problems:
    """Checks the hostname, DNS and CNI settings. Until `filled_in`, it skips those with `${`."""

    def is_known(text: str) -> bool:
        return filled_in or "${" not in text

    if (name := network.hostname) and is_known(name) and not _HOSTNAME.fullmatch(name):
        fix = f"use up to {_MAX_HOSTNAME} letters, digits, dashes and dots"
        yield Problem(("Hostname",), f"cannot use the hostname {quote(name)}: {fix}")
    dns = network.dns or Dns()
    for server in filter(is_known, dns.servers):
        if not (_WORD.fullmatch(server) and _is_address(server)):
            message = f"cannot use {quote(server)} as a dns server: give an IP address"
            yield Problem(("DNS", "Servers"), message)
    for key, words in (("Searches", dns.searches), ("Options", dns.options)):
        for word in filter(is_known, words):
            if not _WORD.fullmatch(word):
                message = f"cannot use {quote(word)} in dns {key.lower()}: give one ASCII word"
                yield Problem(("DNS", key), message)
    for key, value in network.cni.args.items() if network.cni else ():
        if not key or {*key} & {*";=\0"} or {*value} & {*";\0"}:  # Plugins get KEY=VALUE;KEY=VALUE.
            fix = 'give a name with no ";" or "=", and a value with no ";"'
            yield Problem(("CNI", "Args", key), f"cannot pass {quote(key)} to CNI plugins: {fix}")


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _only_ports(network: Network, home: str) -> Problems:
    given = {"Mode": network.mode not in ("", "host"), "Hostname": network.hostname}
    for key, is_given in (given | {"DNS": network.dns is not None, "CNI": network.cni}).items():
        if is_given:
            yield Problem((key,), f"cannot set {key.lower()} here: move it to {home}")
