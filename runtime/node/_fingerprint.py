"""Describes this host as a Nomad node. It reads local files only."""

import contextlib
import importlib.metadata
import os
import platform
import re
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import attrs
import ifaddr
import structlog

from corelet.addresses import host_and_port
from corelet.cgroupslib import CpuSet, Topology, read_huge_pages, read_mounts
from corelet.hooks import CniSettings, fingerprint_cni, why_no_namespaces
from corelet.model import Alignment, DriverInfo, HostVolume, Nic, Node
from corelet.runtime.node._declared_devices import DeclaredDevice, find_device
from corelet.runtime.node._host_networks import DeclaredNetwork, find_addresses, find_network

DEFAULT_MHZ = 1000  # A cpu, on a host that reports no clock speed.
NOMAD_VERSION = "1.11.3"  # The Nomad whose behaviour corelet follows.

_GO_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "i686": "386", "armv7l": "arm"}

log = structlog.get_logger()


class FingerprintError(Exception):
    """The settings name something that the host does not have."""


@attrs.frozen(kw_only=True)
class NodeSettings:
    """The operator's settings for the node. Zero or blank means "find out"."""

    name: str = ""
    datacenter: str = "dc1"
    region: str = "global"
    node_class: str = ""
    node_pool: str = "default"
    meta: Mapping[str, str] = attrs.field(factory=dict)
    network_interface: str = ""
    advertised_address: str = "127.0.0.1:4646"  # The API's. ":PORT" is on the node's own address.
    cpu_total_compute: int = 0
    memory_total_mb: int = 0
    disk_total_mb: int = 0
    reserved_cpu_mhz: int = 0
    reserved_memory_mb: int = 0
    reserved_disk_mb: int = 0
    reserved_ports: frozenset[int] = frozenset()
    min_dynamic_port: int = 20000
    max_dynamic_port: int = 32000
    network_mbits: int = 0
    alignment: Alignment = Alignment()
    devices: tuple[DeclaredDevice, ...] = ()
    host_networks: Mapping[str, DeclaredNetwork] = attrs.field(factory=dict)
    host_volumes: Mapping[str, HostVolume] = attrs.field(factory=dict)
    cni: CniSettings = CniSettings()
    max_realtime_priority: int = 0
    counts_huge_pages: bool = False


class Isolation(Protocol):
    """The part of `Partitions` that describes the node."""

    @property
    def usable(self) -> CpuSet: ...

    @property
    def level(self) -> str: ...

    @property
    def backend(self) -> str: ...


def fingerprint_host(
    node_id: str,
    settings: NodeSettings,
    topology: Topology,
    partitions: Isolation,
    disk: Path,
    *,
    root: Path = Path("/"),
) -> Node:
    """Describe the host, without its drivers. Cpus and devices are read under `root`. Blocks."""
    host, usable = os.uname(), partitions.usable
    cpuinfo = path.read_text() if (path := root / "proc/cpuinfo").exists() else ""
    mhz = _mhz_per_cpu(settings, topology, cpuinfo)
    memory_bytes = _memory_bytes()
    space = shutil.disk_usage(disk)
    mount = read_mounts().at(disk.resolve())
    interface = settings.network_interface or _default_interface()
    addresses = _addresses(interface)
    total_mhz = settings.cpu_total_compute or int(mhz * len(topology.cpus))
    usable_mhz = total_mhz * len(usable) // len(topology.cpus)
    missing_modes = why_no_namespaces()
    cni = fingerprint_cni(settings.cni, missing_modes.get("none", ""))
    huge_pages = read_huge_pages() if settings.counts_huge_pages else {}
    attributes = {
        "corelet.version": importlib.metadata.version("corelet"),
        "corelet.isolation": partitions.level,
        "corelet.backend": partitions.backend,
        "corelet.max_realtime_priority": settings.max_realtime_priority or "",
        **{f"corelet.huge_pages.{size}": count for size, count in huge_pages.items()},
        **cni.attributes,
        "nomad.version": NOMAD_VERSION,
        "kernel.name": "linux",
        "kernel.version": host.release,
        "kernel.arch": host.machine,
        "cpu.arch": _GO_ARCHITECTURES.get(host.machine, host.machine),
        "cpu.modelname": _field(cpuinfo, "model name"),
        "cpu.frequency": int(mhz),
        "cpu.numcores": len(topology.cpus),
        "cpu.reservablecores": len(usable),
        "cpu.totalcompute": total_mhz,
        "cpu.usablecompute": usable_mhz - settings.reserved_cpu_mhz,
        "numa.node.count": len(topology.nodes) or 1,
        **{f"numa.node{id_}.cores": node.cpus for id_, node in topology.nodes.items()},
        "memory.totalbytes": memory_bytes,
        "os.cgroups.version": {"v1": "1", "affinity": ""}.get(partitions.backend, "2"),
        "os.signals": ",".join(signal.Signals.__members__),
        "plugins.secrets.nomad.version": "1.0.0",
        "plugins.secrets.vault.version": "1.0.0",
        **_distribution(),
        "unique.advertise.address": _with_host(settings.advertised_address, addresses[0]),
        "unique.hostname": host.nodename,
        "unique.network.ip-address": addresses[0],
        "unique.storage.bytestotal": space.total,
        "unique.storage.bytesfree": space.free,
        # By this the nomad CLI finds the disk among the node's statistics.
        "unique.storage.volume": mount.source if mount else "",
    }
    return Node(
        id=node_id,
        name=settings.name or host.nodename,
        datacenter=settings.datacenter,
        region=settings.region,
        node_class=settings.node_class,
        node_pool=settings.node_pool,
        meta=settings.meta,
        attributes={key: str(value) for key, value in attributes.items() if str(value)},
        cpus=usable,
        cpu_mhz=usable_mhz,
        memory_mb=settings.memory_total_mb or memory_bytes >> 20,
        # Not what is free: the allocations' own data would then count twice after a restart.
        disk_mb=settings.disk_total_mb or space.total >> 20,
        reserved_cpu_mhz=settings.reserved_cpu_mhz,
        reserved_memory_mb=settings.reserved_memory_mb,
        reserved_disk_mb=settings.reserved_disk_mb,
        reserved_ports=settings.reserved_ports,
        addresses=addresses,
        nics=(_nic(interface, addresses, settings.network_mbits),),
        topology=topology,
        devices=tuple(find_device(declared, root) for declared in settings.devices),
        alignment=settings.alignment,
        host_networks={name: find_network(net) for name, net in settings.host_networks.items()},
        host_volumes=settings.host_volumes,
        missing_network_modes={**missing_modes, **cni.missing_modes},
        cni_modes=cni.modes,
        huge_pages=huge_pages,
        max_realtime_priority=settings.max_realtime_priority,
        min_dynamic_port=settings.min_dynamic_port,
        max_dynamic_port=settings.max_dynamic_port,
    )


def with_driver(node: Node, name: str, info: DriverInfo) -> Node:
    prefix = f"driver.{name}"
    attributes = {
        key: value
        for key, value in node.attributes.items()
        if key != prefix and not key.startswith(f"{prefix}.")
    }
    if info.healthy:
        attributes[prefix] = "1"
        attributes |= {f"{prefix}.{key}": value for key, value in info.attributes.items()}
    return attrs.evolve(node, attributes=attributes, drivers={**node.drivers, name: info})


def is_out_of_date(node: Node, topology: Topology, partitions: Isolation) -> bool:
    level, memory = node.attributes["corelet.isolation"], node.attributes["memory.totalbytes"]
    now = (topology, partitions.usable, partitions.level, _memory_bytes())
    return (node.topology, node.cpus, level, int(memory)) != now


def with_machine(node: Node, fresh: Node) -> Node:
    """Give the node with the cpus, memory and isolation level of a later fingerprint."""
    prefixes = ("cpu.", "numa.", "memory.", "corelet.isolation")
    kept = {key: value for key, value in node.attributes.items() if not key.startswith(prefixes)}
    new = {key: value for key, value in fresh.attributes.items() if key.startswith(prefixes)}
    return attrs.evolve(
        node,
        attributes=kept | new,
        topology=fresh.topology,
        cpus=fresh.cpus,
        cpu_mhz=fresh.cpu_mhz,
        memory_mb=fresh.memory_mb,
    )


def _with_host(address: str, host: str) -> str:
    return host_and_port(host, address[1:]) if address.startswith(":") else address


def _memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _mhz_per_cpu(settings: NodeSettings, topology: Topology, cpuinfo: str) -> float:
    if settings.cpu_total_compute:
        return settings.cpu_total_compute / len(topology.cpus)
    speeds = [mhz for mhz in (topology.base_mhz or topology.max_mhz).values() if mhz]
    if speeds:
        return sum(speeds) / len(speeds)
    reported = re.match(r"[1-9][0-9]*", _field(cpuinfo, "cpu MHz") or _field(cpuinfo, "clock"))
    if reported:
        return int(reported[0])
    log.warning(
        f"this host reports no clock speed, so each cpu counts as {DEFAULT_MHZ} MHz. "
        "Set client.cpu_total_compute to choose another total."
    )
    return DEFAULT_MHZ


def _field(cpuinfo: str, name: str) -> str:
    match = re.search(rf"^{name}\s*: (.*)$", cpuinfo, re.MULTILINE)
    return match[1] if match else ""


def _distribution() -> dict[str, str]:
    with contextlib.suppress(OSError):
        release = platform.freedesktop_os_release()
        return {"os.name": release["ID"], "os.version": release.get("VERSION_ID", "")}
    return {"os.name": "linux"}


def _default_interface() -> str:
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    return next((route[0] for route in routes if route[1] == "00000000"), "lo")


def _nic(name: str, addresses: tuple[str, ...], mbits: int) -> Nic:
    nic = Nic(name=name, addresses=addresses)
    with contextlib.suppress(OSError, ValueError):  # A virtual card has no speed, or says -1.
        mbits = mbits or int(Path("/sys/class/net", name, "speed").read_text())
    return attrs.evolve(nic, mbits=mbits) if mbits > 0 else nic


def _addresses(interface: str) -> tuple[str, ...]:
    if addresses := find_addresses(interface):
        return addresses
    if interface == "lo":
        return ("127.0.0.1",)  # In a bare network namespace it is down, and jobs may need none.
    names = ", ".join(adapter.name for adapter in ifaddr.get_adapters())
    raise FingerprintError(
        f'cannot use network interface "{interface}": it is missing or has no address. '
        f"Set client.network_interface to one of: {names}."
    )
