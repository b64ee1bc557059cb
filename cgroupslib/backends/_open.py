"""Chooses the strongest backend that works on this host."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._base import choose_parent
from corelet.cgroupslib._claim import Claim
from corelet.cgroupslib._cpuset import CpuSet
from corelet.cgroupslib._findings import Shortfall
from corelet.cgroupslib._layout import Layout, read_layout
from corelet.cgroupslib._partitions import CgroupError, Partitions
from corelet.cgroupslib._processes import within_own_cpuset
from corelet.cgroupslib._topology import Topology
from corelet.cgroupslib.backends._affinity import AffinityPartitions
from corelet.cgroupslib.backends._former import FormerTrees, WithFormerTrees
from corelet.cgroupslib.backends._host import (
    FlatPartitions,
    FlatSystemdPartitions,
    flat_reserves,
    not_closed,
    steer_around_partitions,
)
from corelet.cgroupslib.backends._systemd import SystemdPartitions, systemd_is_init
from corelet.cgroupslib.backends._tree import CgroupTree
from corelet.cgroupslib.backends._v1 import V1Partitions
from corelet.cgroupslib.backends._v2 import V2Partitions

_SYSTEM_SLICES = ("system", "user", "machine")


def own_cpus(topology: Topology, *parents: str | None) -> CpuSet:
    """The cpus that are online and in this process's cpuset.

    Those that the `host` level has taken from this process still count: for these `parents`, where
    None stands for any corelet's.
    """
    ours = within_own_cpuset(topology.cpus)
    # The layout comes from the list of mounts, to which each task adds.
    if ours != topology.cpus and (top := _true_root(read_layout())):
        for parent in parents:
            for reserve in flat_reserves(top, parent and Path(parent).name):
                ours |= files.read_cpus_if_present(reserve / "cpuset.cpus") & topology.cpus
    return ours


def usable_cpus(
    topology: Topology,
    allowed: CpuSet | None = None,
    *,
    parent: str | None = None,
    former_parents: Iterable[str] = (),
) -> CpuSet:
    """Those of `own_cpus` that are `allowed` (if that is given). There must be one."""
    ours = own_cpus(topology, parent, *former_parents)
    usable = ours if allowed is None else ours & allowed
    if not usable:
        configured = "" if allowed is None else f", but the configuration allows {_cpus(allowed)}"
        raise CgroupError(
            f"cannot find a cpu to use: the machine has {_cpus(topology.cpus)} online and this "
            f"process's cpuset has {_cpus(ours)}{configured}. Allow a cpu that is in all of these."
        )
    return usable


def _cpus(cpus: CpuSet) -> str:
    return f"cpus {cpus}" if cpus else "no cpu"


def open_partitions(
    parent: str,
    *,
    topology: Topology,
    allowed: CpuSet | None = None,
    host_level: bool = False,
    inside: str = "",
    former_parents: Iterable[str] = (),
    owner: str = "",
    claim: Claim | None = None,
) -> Partitions:
    """Set up `parent`, `share` and `reserve`, or take them over as they are.

    `inside` names a cgroup to hold `parent`, which other corelets may use as well. The `host`
    level has no room for one.

    The trees of `former_parents`, and those that `parent` has under another backend or level, are
    managed too until they are empty. A former parent is left alone if another corelet has it in
    its `claim`, or has since opened it as another `owner`.
    """
    name, inside = _parent_name(parent), inside and _parent_name(inside)
    layout = read_layout()
    former_parents = [
        former
        for former in dict.fromkeys(filter(None, former_parents))
        if claim is None or claim.take_parent(former)
    ]
    usable = usable_cpus(topology, allowed, parent=name, former_parents=former_parents)
    if top := _true_root(layout):
        with contextlib.suppress(CgroupError):  # At the `host` level it becomes a shortfall.
            steer_around_partitions(top)  # Puts back what a corelet that crashed has left.
    known = {tree.share: tree for tree in _every_shape(layout, name, usable) if tree.is_present()}
    for former in former_parents:
        for tree in _every_shape(layout, former, usable):
            if files.read_label(tree.share, "owner") in ("", owner):
                known.setdefault(tree.share, tree)

    def take_over_all_but(share: Path | None) -> FormerTrees:
        former = FormerTrees((tree for tree in known.values() if tree.share != share), claim)
        former.take_over()
        return former

    causes = []
    for tree in _candidates(layout, name, usable, inside=inside, host_level=host_level):
        others = take_over_all_but(tree.share)  # First, as one of them may still be a partition.
        if isinstance(tree, FlatPartitions):
            tree.closes, tree.former = True, others
        try:
            tree.set_up()
        except CgroupError as error:
            causes.append(str(error))
            continue
        files.write_label(tree.share, "owner", owner)
        cost = "Containers under Docker's systemd driver get only the `affinity` level"
        tree.shortfalls += tuple(Shortfall("no-slices", cause, cost=cost) for cause in causes)
        if host_level and not isinstance(tree, FlatPartitions):
            tree.shortfalls += (_why_not_flat(layout),)
        return WithFormerTrees(tree, others) if others.trees else tree
    cause = causes[-1] if causes else "no cgroup hierarchy with the cpuset controller is mounted"
    no_cpusets = "Cpus are kept apart only by affinity, which a task can undo"
    no_limits = "Limits on memory and processes, and cpu weights, are not enforced without a cgroup"
    shortfalls = (
        Shortfall("no-cgroup", cause, cost=no_cpusets, advice=_fix(layout)),
        Shortfall("no-limits", "", cost=no_limits),
    )
    affinity, others = AffinityPartitions(usable, shortfalls), take_over_all_but(None)
    return WithFormerTrees(affinity, others) if others.trees else affinity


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


def _why_not_flat(layout: Layout) -> Shortfall:
    if layout.v1_top("cpuset"):
        advice = "Boot with systemd.unified_cgroup_hierarchy=1."
        return not_closed("host-needs-v2", "the `host` level needs cgroup v2", advice)
    cause = "the `host` level needs the machine's root cgroup"
    return not_closed("host-needs-root-cgroup", cause, "Run as root, outside any container.")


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


def _candidates(
    layout: Layout, name: str, usable: CpuSet, *, inside: str, host_level: bool
) -> Iterator[CgroupTree]:
    """The trees that could be the present one, the best first."""
    flat = host_level and bool(_true_root(layout))
    if inside and not flat:
        if outer := choose_parent(layout, inside):
            yield from _trees_at(layout, outer / name, usable, is_inside=True)
    elif parent := choose_parent(layout, name):
        yield from _trees_at(layout, parent, usable, flat=flat)


def _every_shape(layout: Layout, parent: str, usable: CpuSet) -> Iterator[CgroupTree]:
    """The trees that a parent may have, given by its name or as in `Partitions.parents`."""
    path = Path(parent.strip("/"))
    if not layout.with_cpusets or not path.parts or ".." in path.parts:
        return
    top = layout.with_cpusets.top
    directory = top / path if parent.startswith("/") else choose_parent(layout, parent)
    if directory:
        yield from _trees_at(layout, directory, usable)
        if _true_root(layout) and directory.parent == top:
            yield from _trees_at(layout, directory, usable, flat=True)


def _trees_at(
    layout: Layout, parent: Path, usable: CpuSet, *, flat: bool = False, is_inside: bool = False
) -> Iterator[CgroupTree]:
    if top := layout.v1_top("cpuset"):
        yield V1Partitions(layout, top, parent, usable, is_inside=is_inside)
    elif layout.v2:
        top, outermost = layout.v2.top, parent.parent if is_inside else parent
        if _has_slices(layout, top) and outermost.parent == top:
            slices = FlatSystemdPartitions if flat else SystemdPartitions
            yield slices(top, parent.name, usable, inside=outermost.name if is_inside else "")
        yield (FlatPartitions if flat else V2Partitions)(top, parent, usable, is_inside=is_inside)


def _has_slices(layout: Layout, top: Path) -> bool:
    # From inside a cgroup namespace, systemd's slices may be out of sight.
    sees_slices = systemd_is_init() and (top / "init.scope").exists()
    return layout.kind == "v2" and os.geteuid() == 0 and sees_slices


def _fix(layout: Layout) -> str:
    if os.geteuid() == 0:
        return "Mount the cpuset controller writable; a container needs `--privileged` for that."
    if layout.kind == "v2" and systemd_is_init():
        return (
            "Run corelet as root, or set `Delegate=cpuset cpu memory pids` for user@.service and "
            "start it with `systemd-run --user --scope -p Delegate=yes`."
        )
    return "Run corelet as root, or see `corelet doctor` for a cgroup of your own."
