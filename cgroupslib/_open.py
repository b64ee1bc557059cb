"""Choosing the strongest backend that works on this host."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._affinity import AffinityPartitions
from corelet.cgroupslib._base import choose_parent
from corelet.cgroupslib._cpuset import CpuSet
from corelet.cgroupslib._host import (
    FlatPartitions,
    FlatSystemdPartitions,
    choose_tree,
    flat_reserves,
    not_closed,
    steer_around_partitions,
)
from corelet.cgroupslib._layout import Layout, read_layout
from corelet.cgroupslib._partitions import CgroupError, Partitions
from corelet.cgroupslib._processes import within_own_cpuset
from corelet.cgroupslib._systemd import SystemdPartitions, systemd_is_init
from corelet.cgroupslib._topology import Topology
from corelet.cgroupslib._v1 import V1Partitions
from corelet.cgroupslib._v2 import V2Partitions

_SYSTEM_SLICES = ("system", "user", "machine")


def own_cpus(topology: Topology, parent: str | None) -> CpuSet:
    """The cpus that are online and in this process's cpuset.

    Those that the `host` level has taken from this process still count: for `parent` if that is
    given, or else for any corelet.
    """
    ours = within_own_cpuset(topology.cpus)
    if top := _true_root(read_layout()):
        for reserve in flat_reserves(top, parent and _parent_name(parent)):
            ours |= CpuSet.parse(files.read_if_present(reserve / "cpuset.cpus")) & topology.cpus
    return ours


def usable_cpus(
    topology: Topology, allowed: CpuSet | None = None, *, parent: str | None = None
) -> CpuSet:
    """Those of `own_cpus` that are `allowed` (if that is given). There must be one."""
    ours = own_cpus(topology, parent)
    usable = ours if allowed is None else ours & allowed
    if not usable:
        asked = "" if allowed is None else f", but the configuration allows {allowed or 'none'}"
        raise CgroupError(
            f"cannot find a cpu to use: {topology.cpus} are online and this process's cpuset has "
            f"{ours or 'none'} of them{asked}. Allow a cpu that is in all of these."
        )
    return usable


def open_partitions(
    parent: str, *, topology: Topology, allowed: CpuSet | None = None, host_level: bool = False
) -> Partitions:
    """Set up `parent`, `share` and `reserve`, or take them over as they are."""
    name = _parent_name(parent)
    usable = usable_cpus(topology, allowed, parent=name)
    layout = read_layout()
    causes = []
    top = _true_root(layout)
    if top:
        with contextlib.suppress(CgroupError):  # At the `host` level it becomes a shortfall.
            steer_around_partitions(top)  # Puts back what a corelet that crashed has left.
    for partitions in _candidates(layout, name, usable):
        try:
            if top and isinstance(partitions, V2Partitions):
                flat = _flat_twin(partitions, top, name)
                partitions = choose_tree(partitions, flat, closes=host_level)
            partitions.set_up()
        except CgroupError as error:
            causes.append(str(error))
            continue
        partitions.shortfalls += tuple(
            f"Containers under Docker's systemd driver get only the `affinity` level: {cause}."
            for cause in causes
        )
        if host_level and not isinstance(partitions, FlatPartitions):
            partitions.shortfalls += (not_closed(_why_not_flat(layout)),)
        return partitions
    cause = causes[-1] if causes else "no cgroup hierarchy with the cpuset controller is mounted"
    return AffinityPartitions(
        usable,
        shortfalls=(
            f"Cpus are kept apart only by affinity, which a task can undo: {cause}. {_fix(layout)}",
            "Limits on memory and processes, and cpu weights, are not enforced without a cgroup.",
        ),
    )


def has_host_level_tree() -> bool:
    """Whether a parent set up now could void another corelet's partition, by naming its cpus."""
    top = _true_root(read_layout())
    return bool(top and flat_reserves(top))


def _true_root(layout: Layout) -> Path | None:
    """The top of cgroup v2, if it has cpusets, is the whole machine's, and is ours to change."""
    if layout.v2 is None or layout.v1_top("cpuset"):
        return None
    top = layout.v2.top
    return top if os.access(top, os.W_OK) and not (top / "cgroup.type").exists() else None


def _flat_twin(nested: V2Partitions, top: Path, name: str) -> FlatPartitions:
    if isinstance(nested, SystemdPartitions):
        return FlatSystemdPartitions(top, name, nested.usable)
    return FlatPartitions(top, top / name, nested.usable)


def _why_not_flat(layout: Layout) -> str:
    if _true_root(layout):
        return "tasks from before the `host` level still run. Stop them, then restart corelet"
    if layout.v1_top("cpuset"):
        return "the `host` level needs cgroup v2. Boot with systemd.unified_cgroup_hierarchy=1"
    return "the `host` level needs the machine's root cgroup. Run as root, outside any container"


def _parent_name(parent: str) -> str:
    name = parent.strip("/")
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", name):
        problem = "it must be one name of up to 64 letters, digits, `_`, `.` and `-`"
    elif name.endswith(".slice") and "-" in name:
        problem = "a dash would put the slice inside another"
    elif name.removesuffix(".slice") in _SYSTEM_SLICES:
        problem = "the system's own processes live there"
    else:
        return name
    raise CgroupError(
        f'cannot use {parent[:200]!r} as the parent cgroup: {problem}. Use one such as "corelet".'
    )


def _candidates(layout: Layout, name: str, usable: CpuSet) -> Iterator[V1Partitions | V2Partitions]:
    if not (parent := choose_parent(layout, name)):
        return
    if top := layout.v1_top("cpuset"):
        yield V1Partitions(layout, top, parent, usable)
    elif layout.v2:
        top = layout.v2.top
        # From inside a cgroup namespace, systemd's slices may be out of sight.
        sees_slices = systemd_is_init() and (top / "init.scope").exists()
        if layout.kind == "v2" and os.geteuid() == 0 and sees_slices:
            yield SystemdPartitions(top, name, usable)
        yield V2Partitions(top, parent, usable)


def _fix(layout: Layout) -> str:
    if os.geteuid() == 0:
        return "Mount the cpuset controller writable; a container needs `--privileged` for that."
    if layout.kind == "v2" and systemd_is_init():
        return (
            "Run corelet as root, or set `Delegate=cpuset cpu memory pids` for user@.service and "
            "start it with `systemd-run --user --scope -p Delegate=yes`."
        )
    return "Run corelet as root, or see `corelet doctor` for a cgroup of your own."
