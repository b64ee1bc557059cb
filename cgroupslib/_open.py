"""Choosing the strongest backend that works on this host."""

import os
import re
from collections.abc import Iterator

from corelet.cgroupslib._affinity import AffinityPartitions
from corelet.cgroupslib._cpuset import CpuSet
from corelet.cgroupslib._layout import Layout, read_layout
from corelet.cgroupslib._partitions import CgroupError, Partitions
from corelet.cgroupslib._processes import within_own_cpuset
from corelet.cgroupslib._systemd import SystemdPartitions, systemd_is_init
from corelet.cgroupslib._topology import Topology
from corelet.cgroupslib._v1 import V1Partitions
from corelet.cgroupslib._v2 import V2Partitions, writable_base

_SYSTEM_SLICES = ("system", "user", "machine")


def usable_cpus(topology: Topology, allowed: CpuSet | None = None) -> CpuSet:
    """The cpus that are online, in this process's cpuset, and `allowed` (if that is given)."""
    ours = within_own_cpuset(topology.cpus)
    usable = ours if allowed is None else ours & allowed
    if not usable:
        asked = "" if allowed is None else f", but the configuration allows {allowed or 'none'}"
        raise CgroupError(
            f"cannot find a cpu to use: {topology.cpus} are online and this process's cpuset has "
            f"{ours or 'none'} of them{asked}. Allow a cpu that is in all of these."
        )
    return usable


def open_partitions(
    parent: str, *, topology: Topology, allowed: CpuSet | None = None
) -> Partitions:
    """Set up `parent`, `share` and `reserve`, or take them over as they are."""
    name = _parent_name(parent)
    usable = usable_cpus(topology, allowed)
    layout = read_layout()
    causes = []
    for partitions in _candidates(layout, name, usable):
        try:
            partitions.set_up()
        except CgroupError as error:
            causes.append(str(error))
            continue
        partitions.shortfalls += tuple(
            f"Containers under Docker's systemd driver cannot join the partitions: {cause}."
            for cause in causes
        )
        return partitions
    cause = causes[-1] if causes else "no cgroup hierarchy with the cpuset controller is mounted"
    return AffinityPartitions(
        usable,
        shortfalls=(
            f"Cpus are kept apart only by affinity, which a task can undo: {cause}. {_fix(layout)}",
            "Memory limits and cpu weights are not enforced without a cgroup.",
        ),
    )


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
    if top := layout.v1_top("cpuset"):
        yield V1Partitions(layout, top, name, usable)
    elif layout.v2:
        if layout.kind == "v2" and os.geteuid() == 0 and systemd_is_init():
            yield SystemdPartitions(layout.v2.top, name, usable)
        yield V2Partitions(layout.v2.top, writable_base(layout.v2) / name, usable)


def _fix(layout: Layout) -> str:
    if os.geteuid() == 0:
        return "Mount the cpuset controller writable; a container needs `--privileged` for that."
    if layout.kind == "v2" and systemd_is_init():
        return (
            "Run corelet as root, or set `Delegate=cpuset cpu memory` for user@.service and start "
            "it with `systemd-run --user --scope -p Delegate=yes`."
        )
    return "Run corelet as root."
