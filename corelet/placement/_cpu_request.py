"""Builds an allocation's request to the ledger, which chooses cpus by the placer's rules."""

from collections.abc import Mapping, Sequence
from functools import partial

import attrs

from corelet.cgroupslib import CpuAssignment, CpuRequest, CpuSet, Rules, Shortage
from corelet.model import Alignment, Allocation, Node, resizes_live
from corelet.placement._refusal import Refusal
from corelet.placement.numa._assign import assign
from corelet.placement.numa._demands import Demand, Taken, TaskChoice, demands_of, sum_by_node


def cpu_request_of(alloc: Allocation, node: Node) -> CpuRequest:
    resources, demands = alloc.resources, demands_of(alloc.job, alloc.group, node)
    aligned = [demand.alignment for demand in demands]
    request = CpuRequest(
        alloc_id=alloc.id,
        label=alloc.name,
        cores={task: given.cores for task, given in resources.items() if given.cores},
        has_shared=alloc.usage.has_shared_task,
        has_devices=any(demand.devices for demand in demands),
        proposed={task: given.cpus for task, given in resources.items() if given.cpus},
        after=frozenset(alloc.preempts),
        resizable=frozenset(
            task.name for task in alloc.group.tasks if resizes_live(alloc.job, alloc.group, task)
        ),
        rules={demand.task: _rules_of(demand.alignment) for demand in demands if demand.cores},
    )
    if request.has_devices or any(rule.policy != "none" or rule.options for rule in aligned):
        return attrs.evolve(request, choose=partial(_choose, request, alloc, demands, node))
    return request


def _rules_of(rule: Alignment) -> Rules:
    return Rules(policy=rule.policy, scope=rule.scope, options=tuple(sorted(rule.options)))


def _choose(
    request: CpuRequest,
    alloc: Allocation,
    demands: Sequence[Demand],
    node: Node,
    others: Sequence[CpuAssignment],
    running: Mapping[str, CpuSet],
) -> CpuAssignment | Shortage:
    taken = Taken(
        cpus=CpuSet.union([*running.values(), *(held.all_cpus for held in others)]),
        devices=frozenset(id_ for held in others for id_ in held.all_devices),
        bound_memory_mb=sum_by_node(held.bound_memory_mb for held in others),
    )
    demands = [attrs.evolve(old, cores=0) if old.task in running else old for old in demands]
    proposed = {
        task: TaskChoice(cpus=given.cpus, mems=given.mems, devices=given.devices)
        for task, given in alloc.resources.items()
        if given.cpus or given.devices
    }
    result = assign(demands, node, taken, proposed)
    if isinstance(result, Refusal):
        return Shortage("no-choice", result.message)
    tasks = result.tasks
    return CpuAssignment(
        alloc_id=request.alloc_id,
        label=request.label,
        cpus={task: running.get(task) or tasks[task].cpus for task in request.cores},
        has_shared=request.has_shared,
        mems={task: chosen.mems for task, chosen in tasks.items() if chosen.mems},
        bound_memory_mb=result.bound_memory_mb,
        devices={task: chosen.devices for task, chosen in tasks.items() if chosen.devices},
    )
