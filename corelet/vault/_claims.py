"""What the `extra_claims` of the agent's `default_identity` may name."""

from collections.abc import Callable, Mapping

from corelet.model import Allocation, Node, Task

CLAIM_VARIABLES: Mapping[str, Callable[[Allocation, Task, Node], str]] = {
    "alloc.id": lambda alloc, _task, _node: alloc.id,
    "group.name": lambda alloc, _task, _node: alloc.group_name,
    "job.id": lambda alloc, _task, _node: alloc.job.parent_id or alloc.job.id,
    "job.namespace": lambda alloc, _task, _node: alloc.job.namespace,
    "job.node_pool": lambda alloc, _task, _node: alloc.job.node_pool,
    "job.region": lambda alloc, _task, _node: alloc.job.region,
    "node.class": lambda _alloc, _task, node: node.node_class,
    "node.datacenter": lambda _alloc, _task, node: node.datacenter,
    "node.id": lambda _alloc, _task, node: node.id,
    "node.pool": lambda _alloc, _task, node: node.node_pool,
    "task.name": lambda _alloc, task, _node: task.name,
    "vault.cluster": lambda _alloc, task, _node: task.vault.cluster if task.vault else "",
    "vault.namespace": lambda _alloc, task, _node: task.vault.namespace if task.vault else "",
    "vault.role": lambda _alloc, task, _node: task.vault.role if task.vault else "",
}


def claim_variables(alloc: Allocation, task: Task, node: Node) -> dict[str, str]:
    return {name: give(alloc, task, node) for name, give in CLAIM_VARIABLES.items()}
