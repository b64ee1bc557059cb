"""What a job asks of a host: cpus, memory, disk, ports, devices and volumes."""

from collections.abc import Mapping
from typing import Literal

import attrs

from corelet.model._policies import Affinity, Constraint

CNI_PREFIX = "cni/"  # Of a network mode, before the name of a CNI network.


@attrs.frozen(kw_only=True)
class Port:
    label: str = ""
    value: int = 0  # Zero for a dynamic port.
    to: int = 0
    host_network: str = "default"
    ignore_collision: bool = False

    def host_network_on(self, node_meta: Mapping[str, str]) -> str:
        """Gives the name of its host network. As in Nomad, that may be written `${meta.KEY}`."""
        name = self.host_network or "default"
        is_meta = name.startswith("${meta.") and name.endswith("}")
        return node_meta.get(name.removeprefix("${meta.")[:-1], name) if is_meta else name


@attrs.frozen(kw_only=True)
class Dns:
    servers: tuple[str, ...] = ()
    searches: tuple[str, ...] = ()
    options: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Cni:
    args: Mapping[str, str] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Network:
    """A `network` block: its mode, its ports and its name servers."""

    mode: str = ""  # Blank means "host".
    device: str = ""
    cidr: str = ""
    ip: str = ""
    hostname: str = ""
    mbits: int = 0
    dns: Dns | None = None
    reserved_ports: tuple[Port, ...] = ()
    dynamic_ports: tuple[Port, ...] = ()
    cni: Cni | None = None

    @property
    def is_isolated(self) -> bool:
        """Whether the group has a network namespace of its own."""
        return self.mode in ("bridge", "none") or self.mode.startswith(CNI_PREFIX)


@attrs.frozen(kw_only=True)
class Device:
    """A `device` block: a request for devices of one kind."""

    name: str = ""
    count: int = 1
    constraints: tuple[Constraint, ...] = ()
    affinities: tuple[Affinity, ...] = ()


@attrs.frozen(kw_only=True)
class Numa:
    """A `numa` block: whether a task's cores must share a NUMA node."""

    affinity: Literal["none", "prefer", "require"] = "none"
    devices: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Resources:
    cores: int = 0
    cpu: int = attrs.field()  # In MHz.
    memory_mb: int = 300
    memory_max_mb: int = 0  # Zero means `memory_mb`, and -1 no limit.
    secrets_mb: int = 0  # Zero means 1 MB, which is not counted against the node's memory.
    disk_mb: int = 0
    iops: int = 0
    networks: tuple[Network, ...] = ()
    devices: tuple[Device, ...] = ()
    numa: Numa | None = None

    @cpu.default
    def _default_cpu(self) -> int:
        return 0 if self.cores else 100


@attrs.frozen(kw_only=True)
class EphemeralDisk:
    """An `ephemeral_disk` block: the space for an allocation's own files."""

    sticky: bool = False
    size_mb: int = 300
    migrate: bool = False


@attrs.frozen(kw_only=True)
class MountOptions:
    fs_type: str = ""
    mount_flags: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Volume:
    """A `volume` block: storage that a group asks the node for."""

    name: str = ""
    type: str = ""
    source: str = ""
    read_only: bool = False
    sticky: bool = False
    access_mode: str = ""
    attachment_mode: str = ""
    mount_options: MountOptions | None = None
    per_alloc: bool = False

    @property
    def is_read_only(self) -> bool:
        return self.read_only or self.access_mode == "single-node-reader-only"

    def source_for(self, alloc_index: int) -> str:
        return f"{self.source}[{alloc_index}]" if self.per_alloc else self.source


@attrs.frozen(kw_only=True)
class VolumeMount:
    """A `volume_mount` block: where a task sees one of its group's volumes."""

    volume: str = ""
    destination: str = ""
    read_only: bool = False
    propagation_mode: str = "private"
    selinux_label: str = ""
