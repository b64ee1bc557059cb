"""Whether a node has the volumes, the networks and the priority that a group names."""

from collections.abc import Iterable, Iterator

from corelet.model import CNI_PREFIX, Node, TaskGroup, network_of, quote, why_no_realtime
from corelet.placement._refusal import Refusal
from corelet.placement.feasibility._ports import addresses_for, nics_of, ports_of


def unmet_host_needs(group: TaskGroup, index: int, node: Node) -> Iterator[Refusal]:
    for label, message in (*_volumes(group, index, node), *_networks(group, node)):
        yield Refusal(kind="constraint", label=label, message=message)
    for why in filter(None, (why_no_realtime(t, node.max_realtime_priority) for t in group.tasks)):
        yield Refusal(kind="constraint", label="real-time priority", message=why)


def _volumes(group: TaskGroup, index: int, node: Node) -> Iterator[tuple[str, str]]:
    for volume in group.volumes.values():
        name = volume.source_for(index)
        declared = node.host_volumes.get(name)
        if declared is None:
            why = _undeclared("host_volume", name, node.host_volumes)
        elif declared.read_only and not volume.is_read_only:
            why = "it is read-only on this node. Add read_only = true to the volume block."
        else:
            continue
        yield "missing compatible host volumes", f"cannot use the host volume {quote(name)}: {why}"


def _networks(group: TaskGroup, node: Node) -> Iterator[tuple[str, str]]:
    mode = network_of(group).mode
    if why := node.missing_network_modes.get(mode):
        yield "missing network", f"cannot use the network mode {quote(mode)}: {why}"
    elif mode.startswith(CNI_PREFIX) and mode not in node.cni_modes:
        has = ", ".join(map(quote, node.cni_modes)) or "no CNI network"
        why = f"this node has {has}. Add its file to client.cni_config_dir, and restart the agent."
        yield "missing network", f"cannot use the network mode {quote(mode)}: {why}"
    for _, port in ports_of(group):
        name = port.host_network_on(node.meta)
        if name != "default" and name not in node.host_networks:
            why = _undeclared("host_network", name, node.host_networks)
        elif not any(addresses_for(port, group, node, nic) for nic in nics_of(node)):
            why = f"it has no {'IPv4 ' * (mode == 'bridge')}address on this node. Give it one."
        else:
            continue
        yield (
            f'missing host network "{name}" for port "{port.label}"',
            f"cannot put port {quote(port.label)} on the host network {quote(name)}: {why}",
        )


def _undeclared(block: str, name: str, declared: Iterable[str]) -> str:
    has = ", ".join(map(quote, sorted(declared))) or "none"
    return f'this node has {has}. Add {block} "{name[:100]}" {{ }} to the agent\'s client block.'
