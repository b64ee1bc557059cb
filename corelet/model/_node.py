"""A host, as placement sees it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import attrs

from corelet.cgroupslib import CpuSet, Topology
from corelet.model.meta._alignment import Alignment

DEFAULT_MBITS = 1000  # Of a card that does not tell its speed, as in Nomad.


@attrs.frozen(kw_only=True)
class DriverInfo:
    """What the fingerprint found out about one driver."""

    detected: bool
    healthy: bool
    description: str  # Why it is not healthy, and the fix.
    # Why it is not healthy, if that has a known fix. It is not sent to servers.
    cause: Literal["needs_root", "no_access", "not_running"] | None = None
    attributes: Mapping[str, str] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class DeviceInstance:
    id: str  # Unique on the node.
    group: str  # VENDOR/TYPE/MODEL
    healthy: bool = True
    numa_node: int | None = None
    attributes: Mapping[str, str] = attrs.field(factory=dict)
    files: tuple[str, ...] = ()
    env: Mapping[str, str] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Nic:
    name: str
    addresses: tuple[str, ...]
    mbits: int = DEFAULT_MBITS


@attrs.frozen(kw_only=True)
class HostNetwork:
    """A named set of the node's addresses, on which a job may ask for ports."""

    addresses: tuple[str, ...]
    cidr: str = ""
    interface: str = ""
    reserved_ports: frozenset[int] = frozenset()


@attrs.frozen(kw_only=True)
class HostVolume:
    """A directory of the host that jobs may mount."""

    path: Path
    read_only: bool = False


@attrs.frozen(kw_only=True)
class Node:
    id: str
    name: str
    datacenter: str = "dc1"
    region: str = "global"
    node_class: str = ""
    node_pool: str = "default"
    attributes: Mapping[str, str] = attrs.field(factory=dict)
    meta: Mapping[str, str] = attrs.field(factory=dict)
    drivers: Mapping[str, DriverInfo] = attrs.field(factory=dict)
    cpus: CpuSet  # The usable ones.
    # The totals, before what the operator keeps for the host.
    cpu_mhz: int
    memory_mb: int
    disk_mb: int
    reserved_cpu_mhz: int = 0
    reserved_memory_mb: int = 0
    reserved_disk_mb: int = 0
    reserved_ports: frozenset[int] = frozenset()
    addresses: tuple[str, ...] = ("127.0.0.1",)  # A port is taken on all of them.
    min_dynamic_port: int = 20000
    max_dynamic_port: int = 32000
    nics: tuple[Nic, ...] = ()  # If unknown, one card has all the addresses.
    topology: Topology | None = None  # If unknown, each cpu is a core, and there is one NUMA node.
    devices: tuple[DeviceInstance, ...] = ()
    alignment: Alignment = Alignment()  # The defaults, for what a job does not set.
    host_networks: Mapping[str, HostNetwork] = attrs.field(factory=dict)
    host_volumes: Mapping[str, HostVolume] = attrs.field(factory=dict)
    missing_network_modes: Mapping[str, str] = attrs.field(factory=dict)  # With the reasons.
    cni_modes: tuple[str, ...] = ()  # Each `cni/NAME` that a group can use.
    # How many huge pages tasks may have, by a size such as "2MB". Empty if they are not counted.
    huge_pages: Mapping[str, int] = attrs.field(factory=dict)
    max_realtime_priority: int = 0

    @property
    def must_leave_a_cpu(self) -> bool:
        """Whether reserving every usable cpu would leave the rest of the machine with none."""
        is_host_level = self.attributes.get("corelet.isolation") == "host"
        return is_host_level and self.topology is not None and self.topology.cpus <= self.cpus


def node_variables(node: Node) -> dict[str, str]:
    """Gives the values of `${node.*}`, `${attr.*}` and `${meta.*}`."""
    return {
        "node.unique.id": node.id,
        "node.unique.name": node.name,
        "node.datacenter": node.datacenter,
        "node.region": node.region,
        "node.class": node.node_class,
        "node.pool": node.node_pool,
        **{f"attr.{key}": value for key, value in node.attributes.items()},
        **{f"meta.{key}": value for key, value in node.meta.items()},
    }
