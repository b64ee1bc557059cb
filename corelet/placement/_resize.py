"""Fits a running allocation's new size on its node, for the scheduler and the ledger alike."""

from collections.abc import Mapping, Sequence
from functools import partial

import attrs

from corelet.cgroupslib import NO_CPUS, CpuAssignment, CpuSet, ResizeRequest, Shortage
from corelet.model import Allocation, Job, Node, TaskResources, quote, resizes_live
from corelet.placement._refusal import Refusal
from corelet.placement.cpus._layout import layout_of, topology_of
from corelet.placement.cpus._picking import PickError
from corelet.placement.cpus._resizing import resized_cpus
from corelet.placement.feasibility._fit import shortages, task_resources
from corelet.placement.numa._assign import bind_memory
from corelet.placement.numa._demands import (
    STRICT,
    AllocChoice,
    Demand,
    Taken,
    TaskChoice,
    demands_of,
    sum_by_node,
)
from corelet.placement.preemption._cores import taken_by

_FIX = "Stop another allocation, or `corelet alloc stop` this one to place it afresh."


def changes_size(alloc: Allocation, job: Job) -> bool:
    """Whether `job`, which can update the allocation in place, gives a task another size."""
    old, new = alloc.group, attrs.evolve(alloc, job=job).group
    return {task.name: task.resources for task in old.tasks} != {
        task.name: task.resources for task in new.tasks
    }


def resize(
    alloc: Allocation, job: Job, node: Node, others: Sequence[Allocation]
) -> Allocation | Refusal:
    """Give the allocation with the sizes that `job` asks for. It evicts nobody."""
    old, alloc = alloc, attrs.evolve(alloc, job=job)
    resources = {
        task.name: attrs.evolve(
            task_resources(task, node), cpus=held.cpus, mems=held.mems, devices=held.devices
        )
        for task in alloc.group.tasks
        if (held := old.resources[task.name]) and resizes_live(job, alloc.group, task)
    }
    alloc = attrs.evolve(alloc, resources={**old.resources, **resources})
    # A node that has shrunk may be over its limits already, which must not stop a shrink.
    grows = {
        "cores": alloc.usage.cores > old.usage.cores,
        "cpu": alloc.usage.cpu_mhz > old.usage.cpu_mhz,
        "memory": alloc.usage.memory_mb > old.usage.memory_mb,
    }
    for refusal in shortages(alloc.usage, node, others):
        if grows.get(refusal.label):
            return refusal
    present = {
        task: TaskChoice(cpus=held.cpus, mems=held.mems) for task, held in old.resources.items()
    }
    choice = _choose(alloc, node, taken_by(others), AllocChoice(present, old.bound_memory_mb))
    if isinstance(choice, Refusal):
        return choice
    resources = {
        task: attrs.evolve(held, cpus=choice.tasks[task].cpus)
        for task, held in alloc.resources.items()
    }
    return attrs.evolve(alloc, resources=resources, bound_memory_mb=choice.bound_memory_mb)


def larger_of(
    first: Mapping[str, TaskResources], second: Mapping[str, TaskResources]
) -> dict[str, TaskResources]:
    """Give what each task holds of the node while it changes from one size to the other."""
    return {
        task: attrs.evolve(
            one,
            cpu_mhz=max(one.cpu_mhz, second[task].cpu_mhz),
            cores=max(one.cores, second[task].cores),
            cpus=one.cpus | second[task].cpus,
            memory_mb=max(one.memory_mb, second[task].memory_mb),
        )
        for task, one in first.items()
    }


def resize_request_of(alloc: Allocation, node: Node) -> ResizeRequest:
    cores = {demand.task: demand.cores for demand in _resizable(alloc, node)}
    return ResizeRequest(alloc_id=alloc.id, cores=cores, choose=partial(_reassign, alloc, node))


def _reassign(
    alloc: Allocation, node: Node, old: CpuAssignment, others: Sequence[CpuAssignment]
) -> CpuAssignment | Shortage:
    taken = Taken(
        cpus=CpuSet.union(other.all_cpus for other in others),
        bound_memory_mb=sum_by_node(other.bound_memory_mb for other in others),
    )
    present = {
        task: TaskChoice(cpus=cpus, mems=old.mems.get(task, NO_CPUS))
        for task, cpus in old.cpus.items()
    }
    choice = _choose(alloc, node, taken, AllocChoice(present, old.bound_memory_mb))
    if isinstance(choice, Refusal):
        return Shortage("no-choice", choice.message)
    cpus = {task: chosen.cpus for task, chosen in choice.tasks.items()}
    return attrs.evolve(old, label=alloc.name, cpus=cpus, bound_memory_mb=choice.bound_memory_mb)


def _resizable(alloc: Allocation, node: Node) -> list[Demand]:
    job, group = alloc.job, alloc.group
    live = {task.name for task in group.tasks if resizes_live(job, group, task)}
    return [one for one in demands_of(job, group, node) if one.cores and one.task in live]


def _choose(alloc: Allocation, node: Node, taken: Taken, old: AllocChoice) -> AllocChoice | Refusal:
    """Choose each task's cpus. Its memory stays on the NUMA nodes that it is bound to."""
    topology, tasks = topology_of(node), dict(old.tasks)
    # Those that shrink go first, as the others may need what they give up.
    for demand in sorted(
        _resizable(alloc, node), key=lambda demand: demand.cores - len(tasks[demand.task].cpus)
    ):
        held, rules = tasks[demand.task], demand.alignment
        free = node.cpus - taken.cpus - CpuSet.union(one.cpus for one in tasks.values())
        nodes = layout_of(topology).nodes_of(held.cpus) | frozenset(held.mems)
        is_strict = rules.policy in STRICT
        try:
            cpus = resized_cpus(
                topology,
                held.cpus,
                free,
                demand.cores,
                rules.options,
                nodes=nodes,
                is_strict=is_strict,
            )
        except PickError as error:
            where = f" on NUMA nodes {CpuSet.of(nodes)}" if is_strict else ""
            what = f"cannot resize task {quote(demand.task)} to {demand.cores} cores{where}"
            label = "numa-cores" if is_strict else "cores"
            return Refusal(kind="exhausted", label=label, message=f"{what}: {error}. {_FIX}")
        tasks[demand.task] = attrs.evolve(held, cpus=cpus)
    mems = {task: held.mems for task, held in tasks.items() if held.mems}
    bound_mb, short = bind_memory(demands_of(alloc.job, alloc.group, node), node, taken, mems)
    if short and sum(bound_mb.values()) > sum(old.bound_memory_mb.values()):
        message = (
            f"cannot resize task {quote(short)}: its memory is bound to NUMA nodes {mems[short]}, "
            f"which have too little left. {_FIX}"
        )
        return Refusal(kind="exhausted", label="numa-memory", message=message)
    return AllocChoice(tasks, bound_mb)
