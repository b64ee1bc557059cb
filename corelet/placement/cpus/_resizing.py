"""Picks the cpus that a running owner gains, or those that it keeps."""

from collections.abc import Collection, Iterator

from corelet.cgroupslib import NO_CPUS, CpuSet, Topology
from corelet.model import CpuOption
from corelet.placement.cpus._layout import CpuLayout, Mask, layout_of
from corelet.placement.cpus._picking import check_count, eligible_cpus, pick_cpus, reach


def resized_cpus(
    topology: Topology,
    present: CpuSet,
    free: CpuSet,
    count: int,
    options: Collection[CpuOption],
    *,
    nodes: Mask,
    is_strict: bool,
) -> CpuSet:
    """Give `count` cpus: part of `present`, or all of it and the nearest of `free`.

    `nodes` are the task's NUMA nodes, which a strict policy does not let it leave.
    """
    if count <= len(present):
        return present if count == len(present) else pick_cpus(topology, present, count, options)
    layout = layout_of(topology)
    near = reach(layout, nodes, options)
    free = eligible_cpus(layout, free & near if is_strict else free, options)
    check_count(layout, free, count - len(present), options)
    if "spread-numa" in options or "spread-cores" in options:
        return _spread_further(layout, present, free, count, options, near)
    # Siblings first, so that the task does not share more physical cores than it must.
    siblings = list(_whole_cores_of(layout, present) & free)[: count - len(present)]
    cpus = present | CpuSet.of(siblings)
    if "align-l3" in options:
        cache = CpuSet.union(group for group in topology.l3_groups if group & present)
        if count - len(cpus) <= len(eligible_cpus(layout, (free - cpus) & cache, options)):
            free &= cache
    if len(cpus) == count:
        return cpus
    return cpus | pick_cpus(topology, free - cpus, count - len(cpus), options, nodes)


def _whole_cores_of(layout: CpuLayout, cpus: CpuSet) -> CpuSet:
    return CpuSet.union(layout.core_of.get(cpu, NO_CPUS) for cpu in cpus)


def _spread_further(
    layout: CpuLayout,
    cpus: CpuSet,
    free: CpuSet,
    count: int,
    options: Collection[CpuOption],
    near: CpuSet,
) -> CpuSet:
    """Add one cpu or whole core at a time, where the task has the fewest."""

    def crowding(unit: CpuSet) -> tuple[bool, int, int]:
        on_core = len(cpus & _whole_cores_of(layout, unit))
        if "spread-cores" in options:
            return not unit <= near, on_core, 0
        return not unit <= near, len(cpus & layout.cpus_in(layout.nodes_of(unit))), -on_core

    def units() -> Iterator[CpuSet]:
        for cpu in free - cpus:
            unit = layout.core_of[cpu] if "whole-cores" in options else CpuSet.of([cpu])
            if len(cpus | unit) <= count:
                yield unit

    first = cpus
    while len(cpus) < count:
        if (unit := min(units(), key=crowding, default=None)) is None:  # Cores differ in size.
            return first | pick_cpus(layout.topology, free, count - len(first), options)
        cpus |= unit
    return cpus
