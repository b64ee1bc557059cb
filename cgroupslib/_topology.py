"""Reads the shape of a machine from sysfs. Only online cpus appear in it."""

import errno
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import attrs

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._cpuset import NO_CPUS, CpuSet
from corelet.cgroupslib._partitions import CgroupError


@attrs.frozen(kw_only=True)
class NumaNode:
    cpus: CpuSet  # Empty for a node that has only memory.
    memory_bytes: int | None = None
    distances: Mapping[int, int] = attrs.field(factory=dict)  # By node id.


@attrs.frozen(kw_only=True)
class Topology:
    """How cpus are grouped. Each has a core and a socket, but maybe no node or L3 group."""

    cpus: CpuSet
    cores: tuple[CpuSet, ...]  # Groups of sibling threads, in the order of their lowest cpus.
    sockets: Mapping[int, CpuSet] = attrs.field(factory=dict)
    nodes: Mapping[int, NumaNode] = attrs.field(factory=dict)
    l3_groups: tuple[CpuSet, ...] = ()
    # These three are by cpu, and leave out the cpus that do not say.
    capacity: Mapping[int, int] = attrs.field(factory=dict)  # The fastest cpu has 1024.
    max_mhz: Mapping[int, int] = attrs.field(factory=dict)
    base_mhz: Mapping[int, int] = attrs.field(factory=dict)
    efficiency_cpus: CpuSet = NO_CPUS  # The slow class of a hybrid chip.

    @property
    def performance_cpus(self) -> CpuSet:
        return self.cpus - self.efficiency_cpus


def read_topology(root: Path = Path("/")) -> Topology:
    """Describe the machine whose sysfs is at `root`/sys."""
    try:
        return _read_devices(str(root / "sys/devices"))
    except (ValueError, OSError) as error:
        raise CgroupError(f"cannot read the cpu topology under {root}: {error}") from error


def read_online_cpus() -> CpuSet:
    return files.read_cpus("/sys/devices/system/cpu/online")


def _read_devices(devices: str) -> Topology:
    # Each audit does this. Making a `Path` for a file costs as much as reading it.
    online = f"{devices}/system/cpu/online"
    cpus = CpuSet.parse(_text(online))
    if not cpus:
        raise ValueError(f"{online} is missing or empty. Check that sysfs is mounted there.")
    directories = {cpu: f"{devices}/system/cpu/cpu{cpu}" for cpu in cpus}

    def numbers(name: str, *, unit: int = 1) -> dict[int, int]:
        texts = {cpu: _text(f"{directory}/{name}") for cpu, directory in directories.items()}
        return {cpu: int(text) // unit for cpu, text in texts.items() if text}

    sockets: dict[int, CpuSet] = {}
    packages = numbers("topology/physical_package_id")
    for cpu in cpus:
        socket = max(packages.get(cpu, 0), 0)  # Some firmware says -1.
        sockets[socket] = sockets.get(socket, NO_CPUS) | CpuSet.of([cpu])

    siblings = (
        _cpus(f"{directory}/topology", "thread_siblings_list", "thread_siblings") | CpuSet.of([cpu])
        for cpu, directory in directories.items()
    )
    capacity = numbers("cpu_capacity")
    max_mhz = numbers("cpufreq/cpuinfo_max_freq", unit=1000)
    atoms = CpuSet.parse(_text(f"{devices}/cpu_atom/cpus")) & cpus
    return Topology(
        cpus=cpus,
        cores=_disjoint(cpus, siblings),
        sockets=dict(sorted(sockets.items())),
        nodes=_read_nodes(f"{devices}/system/node", cpus),
        l3_groups=_disjoint(cpus, _l3_caches(directories.values())),
        capacity=capacity,
        max_mhz=max_mhz,
        base_mhz=numbers("cpufreq/base_frequency", unit=1000),
        efficiency_cpus=atoms or _slow_cpus(capacity) or _slow_cpus(max_mhz),
    )


def _slow_cpus(speeds: Mapping[int, int]) -> CpuSet:
    """The cpus that are much slower than the fastest. Those of one kind differ a little too."""
    threshold = 0.8 * max(speeds.values(), default=0)
    return CpuSet.of(cpu for cpu, speed in speeds.items() if speed < threshold)


def _l3_caches(cpu_directories: Iterable[str]) -> Iterator[CpuSet]:
    for directory in cpu_directories:
        for index in _numbered(f"{directory}/cache", "index"):
            cache = f"{directory}/cache/index{index}"
            if _text(f"{cache}/level") == "3":
                yield _cpus(cache, "shared_cpu_list", "shared_cpu_map")


def _disjoint(online: CpuSet, groups: Iterable[CpuSet]) -> tuple[CpuSet, ...]:
    found = []
    for group in groups:
        if fresh := group & online:
            found.append(fresh)
            online -= fresh
    return tuple(found)


def _read_nodes(directory: str, online: CpuSet) -> dict[int, NumaNode]:
    ids = _numbered(directory, "node")
    nodes = {}
    for id_ in ids:
        node = f"{directory}/node{id_}"
        total = re.search(r"MemTotal:\s*(\d+) kB", _text(f"{node}/meminfo"))
        # The row has no ids: it lists the online nodes in order.
        row = [int(distance) for distance in _text(f"{node}/distance").split()]
        nodes[id_] = NumaNode(
            cpus=_cpus(node, "cpulist", "cpumap") & online,
            memory_bytes=int(total[1]) * 1024 if total else None,
            distances=dict(zip(ids, row, strict=True)) if len(row) == len(ids) else {},
        )
    return nodes


def _cpus(directory: str, list_name: str, mask_name: str) -> CpuSet:
    if listed := _text(f"{directory}/{list_name}"):
        return CpuSet.parse(listed)
    return CpuSet(int(_text(f"{directory}/{mask_name}").replace(",", "") or "0", 16))


def _numbered(directory: str, prefix: str) -> list[int]:
    """The numbers of the entries that are named `prefix` and a number."""
    try:
        names = os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    numbers = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
    return sorted(int(number) for number in numbers if number.isdigit())


def _text(path: str) -> str:
    """A file's value, or "" if this machine has none. Some kernels end it with a NUL."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode().strip("\0 \r\n")
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):  # That says nothing of the machine.
            raise
        return ""
