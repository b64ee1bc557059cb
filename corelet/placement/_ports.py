"""Host ports for an allocation. A port is taken per address."""

import random
from collections.abc import Sequence

from corelet.model import AllocatedPort, Allocation, Node, Port, TaskGroup, quote
from corelet.placement._refusal import Refusal

_Endpoint = tuple[str, int]


def assign_ports(
    group: TaskGroup, node: Node, others: Sequence[Allocation], rng: random.Random
) -> tuple[AllocatedPort, ...] | Refusal:
    networks = [("", network) for network in group.networks]
    networks += [(task.name, one) for task in group.tasks for one in task.resources.networks]
    # Static ports go first, so that a dynamic one never takes their number.
    asks = [(task, port) for task, network in networks for port in network.reserved_ports]
    asks += [(task, port) for task, network in networks for port in network.dynamic_ports]
    if not asks:
        return ()

    taken = {(port.host_ip, port.value) for other in others for port in other.ports}
    assigned = []
    for task, port in asks:
        endpoint = _find_free(port, node, taken, rng)
        if endpoint is None:
            return _collision(port, node, others) if port.value else _none_left(port, node)
        taken.add(endpoint)
        host_ip, value = endpoint
        assigned.append(
            AllocatedPort(label=port.label, value=value, to=port.to, host_ip=host_ip, task=task)
        )
    return tuple(assigned)


def _find_free(
    port: Port, node: Node, taken: set[_Endpoint], rng: random.Random
) -> _Endpoint | None:
    if port.value:
        numbers, start = range(port.value, port.value + 1), 0
    else:
        numbers = range(node.min_dynamic_port, node.max_dynamic_port + 1)
        start = rng.randrange(len(numbers) or 1)
    for address in node.addresses:
        for step in range(len(numbers)):
            number = numbers[(start + step) % len(numbers)]
            if number not in node.reserved_ports and (address, number) not in taken:
                return address, number
    return None


def _collision(port: Port, node: Node, others: Sequence[Allocation]) -> Refusal:
    if port.value in node.reserved_ports:
        why = "the node's configuration keeps it for the host. Choose another port"
    else:
        holders = ", ".join(
            f"{quote(other.name)} on {held.host_ip}"
            for other in others
            for held in other.ports
            if held.value == port.value
        )
        why = f"it is held by {holders}. Stop the holder, or choose another port"
    return Refusal(
        kind="exhausted",
        label=f"network: reserved port collision {port.label}={port.value}",
        message=f"cannot take port {port.value} for {quote(port.label)}: {why}, "
        "or drop `static` to get a free one.",
    )


def _none_left(port: Port, node: Node) -> Refusal:
    return Refusal(
        kind="exhausted",
        label="network: dynamic port selection failed",
        message=f"cannot find a port for {quote(port.label)}: all from {node.min_dynamic_port} to "
        f"{node.max_dynamic_port} are taken. Stop an allocation that holds ports, or widen the "
        "node's range.",
    )
