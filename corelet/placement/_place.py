"""Placing one allocation on one node."""

import itertools
import random
from collections.abc import Sequence

from corelet.model import Allocation, Job, Node, TaskGroup, usage_of
from corelet.placement._constraints import unmet_constraints
from corelet.placement._fit import shortages, task_resources
from corelet.placement._ports import assign_ports
from corelet.placement._refusal import Refusal


def place(
    job: Job,
    group: TaskGroup,
    index: int,
    node: Node,
    others: Sequence[Allocation],
    *,
    alloc_id: str,
    rng: random.Random,
) -> Allocation | Refusal:
    """Place copy `index` of `group` beside `others`, the node's unfinished allocations.

    The allocation says how many cores each task gets. The node chooses which.
    """
    resources = {task.name: task_resources(task, node) for task in group.tasks}
    refusals = itertools.chain(
        unmet_constraints(job, group, node, others),
        shortages(usage_of(group, resources), node, others),
    )
    if refusal := next(refusals, None):
        return refusal
    ports = assign_ports(group, node, others, rng)
    if isinstance(ports, Refusal):
        return ports
    return Allocation(
        id=alloc_id, job=job, group_name=group.name, index=index, resources=resources, ports=ports
    )
