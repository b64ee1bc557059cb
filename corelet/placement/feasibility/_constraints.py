"""Whether a group may run on a node at all, however much room there is."""

import fnmatch
import re
from collections.abc import Iterator, Mapping, Sequence

from corelet.model import (
    NO_CGROUP_ATTRIBUTE,
    UNEQUAL,
    Allocation,
    Constraint,
    Job,
    Node,
    TaskGroup,
    node_variables,
    quote,
    value_test,
    why_too_weak,
)
from corelet.placement._refusal import Refusal

_FALSE = ("false", "False", "FALSE", "f", "F", "0")


def unmet_constraints(
    job: Job, group: TaskGroup, node: Node, others: Sequence[Allocation]
) -> Iterator[Refusal]:
    yield from _check_location(job, node)
    yield from _check_drivers(group, node)
    yield from _check_isolation(job, group, node)
    scoped: list[tuple[Constraint, TaskGroup | None]] = [(rule, None) for rule in job.constraints]
    scoped += [(rule, group) for rule in group.constraints]
    scoped += [(rule, group) for task in group.tasks for rule in task.constraints]
    known = node_variables(node) if scoped else {}
    for constraint, scope in scoped:
        if constraint.operand.startswith("distinct_"):
            peers = [
                other
                for other in others
                if (other.job.id, other.job.namespace) == (job.id, job.namespace)
                and (scope is None or other.group_name == scope.name)
            ]
            yield from _check_distinct(constraint, known, peers)
        elif not _holds(constraint, known):
            value = _resolve(constraint.l_target, known)
            yield _refusal(
                str(constraint),
                f"cannot meet the constraint {str(constraint).strip()[:200]!r}: on this node the "
                f"attribute is {'not set' if value is None else quote(value)}. "
                "Change or remove the constraint.",
            )


def _refusal(label: str, message: str) -> Refusal:
    return Refusal(kind="constraint", label=label, message=message)


def _check_location(job: Job, node: Node) -> Iterator[Refusal]:
    in_datacenter = any(_glob_matches(pattern, node.datacenter) for pattern in job.datacenters)
    in_pool = job.node_pool in ("all", node.node_pool)
    for label, field, matches, wanted, actual in (
        ("region", "region", job.region in ("global", node.region), job.region, node.region),
        ("datacenter", "datacenters", in_datacenter, list(job.datacenters), node.datacenter),
        ("node pool", "node_pool", in_pool, job.node_pool, node.node_pool),
    ):
        if not matches:
            yield _refusal(
                label,
                f"cannot run in {label} {quote(wanted)}: this node is in {quote(actual)}. "
                f"Change or remove the job's {field}.",
            )


def _glob_matches(pattern: str, name: str) -> bool:
    """In a datacenter's pattern only `*` is special."""
    return fnmatch.fnmatchcase(name, re.sub(r"[?\[]", r"[\g<0>]", pattern))


def _check_drivers(group: TaskGroup, node: Node) -> Iterator[Refusal]:
    for task in group.tasks:
        driver = node.drivers.get(task.driver)
        if driver is None:
            why = f"this node has no such driver. Use one of: {', '.join(sorted(node.drivers))}."
        elif not (driver.detected and driver.healthy):
            why = driver.description
        else:
            continue
        yield _refusal(
            "missing drivers",
            f"cannot run task {quote(task.name)} with the driver {quote(task.driver)}: {why}",
        )


def _check_isolation(job: Job, group: TaskGroup, node: Node) -> Iterator[Refusal]:
    level = node.attributes.get("corelet.isolation")  # A machine that is only described has none.
    for task in group.tasks:
        no_cgroup = node.attributes.get(f"driver.{task.driver}.{NO_CGROUP_ATTRIBUTE}", "")
        most = node.attributes.get(f"driver.{task.driver}.isolation")
        driver_level = "cpuset" if most == "cpuset" else "affinity"
        if level and (why := why_too_weak(job, group, task, level, no_cgroup, driver_level)):
            yield _refusal("isolation level", why)


def _check_distinct(
    constraint: Constraint, known: Mapping[str, str], peers: Sequence[Allocation]
) -> Iterator[Refusal]:
    """Every peer is on this node, so all of them share its value of any property."""
    target = constraint.l_target
    if constraint.operand == "distinct_hosts":
        if peers and constraint.r_target not in _FALSE:
            yield _refusal(
                "distinct_hosts",
                f"cannot meet distinct_hosts: {quote(peers[0].name)} is already on this node. "
                "Lower count, or remove the constraint.",
            )
    elif (value := _resolve(target, known)) is None:
        yield _refusal(
            f'missing property "{target}"',
            f"cannot meet distinct_property: this node has no {quote(target)}. "
            "Set it on the node, or remove the constraint.",
        )
    elif len(peers) >= int(constraint.r_target or 1):
        yield _refusal(
            f"distinct_property: {target}={value} used by {len(peers)} allocs",
            f"cannot meet distinct_property: {len(peers)} of this job's allocations already have "
            f"{quote(value)} for {quote(target)}. Lower count, or raise the constraint's value.",
        )


def _holds(constraint: Constraint, known: Mapping[str, str]) -> bool:
    left, right = _resolve(constraint.l_target, known), _resolve(constraint.r_target, known)
    return compare(constraint.operand, left, right)


def compare(operand: str, left: str | None, right: str | None) -> bool:
    """Apply a constraint's operator. None stands for an attribute that is not set."""
    if operand in ("is_set", "is_not_set"):
        return (left is not None) == (operand == "is_set")
    if left is None or right is None:
        return operand in UNEQUAL and left != right
    try:
        return value_test(operand, right)(left)
    except ValueError:  # The pattern came from the node, so validation never saw it.
        return False


def _resolve(target: str, known: Mapping[str, str]) -> str | None:
    if not target.startswith("${"):
        return target
    return known.get(target[2:-1]) if target.endswith("}") else None
