"""The map that the terminal and the page both draw."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import attrs

from corelet.api.cores._facts import Facts, TaskCpus, Wire
from corelet.cgroupslib import CpuSet, Topology
from corelet.runtime.operations import CpuTime, cpu_time_to_wire, mean


@attrs.frozen(kw_only=True)
class Measured:
    """What is measured for the map, beside each cpu's load."""

    percents: Mapping[int, CpuTime] = attrs.field(factory=dict)  # By reserved cpu.
    wait_percents: Mapping[tuple[str, str], float] = attrs.field(factory=dict)  # By owner.


def map_to_wire(facts: Facts, loads: Mapping[int, float], measured: Measured | None = None) -> Wire:
    """Build the map. `loads` are percents, by cpu."""
    percents, wait_percents = attrs.astuple(measured or Measured(), recurse=False)
    split, online = facts.ledger.split, facts.topology.cpus
    keys = {cpu: owner.key for cpu, owner in facts.owner_by_cpu.items()}

    def cpu_to_wire(cpu: int) -> Wire:
        state = "reserved" if cpu in keys else "shared" if cpu in split.share else "unusable"
        return {
            "ID": cpu,
            "State": state,
            "Owner": keys.get(cpu),
            "Load": load(CpuSet.of([cpu])),
            "Time": cpu_time_to_wire(percents.get(cpu) if cpu in keys else None),
            "Lent": cpu in split.lent,
            "Noisy": cpu in facts.noisy,
        }

    def load(cpus: CpuSet) -> int:
        return round(sum(loads.get(cpu, 0) for cpu in cpus) / max(len(cpus), 1))

    def task_to_wire(task: TaskCpus) -> Wire:
        names = {"AllocID": task.assignment.alloc_id, "Alloc": task.assignment.label}
        return names | {"Task": task.task, "Cpus": str(task.cpus), "State": facts.state_of(task)}

    def owner_to_wire(owner: TaskCpus) -> Wire:
        noisy = owner.cpus & CpuSet.of(facts.noisy)
        return {
            "Key": owner.key,
            **task_to_wire(owner),
            "Load": load(owner.cpus),
            "Time": cpu_time_to_wire(mean([percents[c] for c in owner.cpus if c in percents])),
            "Lent": str(owner.cpus & split.lent),
            "Noisy": str(noisy),
            "NoiseCauses": sorted({cause.title() for cpu in noisy for cause in facts.noisy[cpu]}),
            "RunQueueWait": wait_percents.get(owner.id),
        }

    def partition(cpus: CpuSet) -> Wire:
        return {"Cpus": str(cpus), "Count": len(cpus), "Load": load(cpus)}

    return {
        "Node": facts.node_name,
        "Level": facts.level,
        "Shortfalls": list(map(str, facts.shortfalls)),
        "Waiting": facts.waiting,
        "Reserved": partition(split.reserve),
        "Shared": partition(split.share),
        "Lent": partition(split.lent),
        "Unusable": partition(online - split.share - split.reserve),
        "Offline": partition(facts.offline),
        "Groups": [
            dict(zip(("Socket", "NumaNode", "L3", "Efficiency"), place, strict=True))
            | {"Cores": [[cpu_to_wire(cpu) for cpu in core] for core in cores]}
            for place, cores in _groups(facts.topology)
        ],
        "Owners": list(map(owner_to_wire, facts.owners)),
        "Sharers": [
            task_to_wire(task) | {"Borrows": task.id in facts.borrowers} for task in facts.sharers
        ],
    }


_Place = tuple[int | None, int | None, int | None, bool]


def _groups(topology: Topology) -> list[tuple[_Place, list[CpuSet]]]:
    """The cores that have a socket, a NUMA node, an L3 cache and a speed in common."""
    sockets = _by_cpu(topology.sockets.items())
    nodes = _by_cpu((id_, node.cpus) for id_, node in topology.nodes.items())
    caches = _by_cpu(enumerate(topology.l3_groups))
    groups: dict[_Place, list[CpuSet]] = defaultdict(list)
    for core in topology.cores:
        cpu = min(core)
        place = sockets.get(cpu), nodes.get(cpu), caches.get(cpu), cpu in topology.efficiency_cpus
        groups[place].append(core)
    return sorted(groups.items(), key=lambda group: [(id_ is None, id_) for id_ in group[0]])


def _by_cpu(units: Iterable[tuple[int, CpuSet]]) -> dict[int, int]:
    return {cpu: id_ for id_, cpus in units for cpu in cpus}
