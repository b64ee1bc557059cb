"""Which of the free cpus a task gets."""

from corelet.cgroupslib import NO_CPUS, CpuSet, Topology


def pick_cpus(topology: Topology, free: CpuSet, count: int) -> CpuSet:
    """Take whole physical cores while they fit, then single cpus from the fullest cores.

    So tasks share a physical core only when their counts leave no choice.
    """
    free &= topology.cpus
    if not 0 <= count <= len(free):
        raise ValueError(f"cannot pick {count} cpus: {len(free)} are free")
    picked = NO_CPUS
    for core in topology.cores:
        if core <= free and len(picked) + len(core) <= count:
            picked |= core
    free -= picked
    # A core that is already split comes before a whole one, however small.
    fullest_first = sorted(topology.cores, key=lambda core: (core <= free, len(core & free)))
    singles = [cpu for core in fullest_first for cpu in core & free]
    return picked | CpuSet.of(singles[: count - len(picked)])
