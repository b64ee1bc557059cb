"""Whether a node has the cores, MHz, memory and disk for one more allocation."""

import heapq
import operator
from collections.abc import Callable, Iterator, Sequence

from corelet.model import (
    Allocation,
    AllocUsage,
    Node,
    Task,
    TaskResources,
    quote,
    why_no_huge_pages,
)
from corelet.placement._refusal import Refusal

_SHOWN = 5  # Allocations that one message names.


def mhz_per_core(node: Node) -> int:
    """Give the MHz that a core counts as: a share of the usable MHz, so all cores always fit."""
    return max(node.cpu_mhz - node.reserved_cpu_mhz, 0) // max(len(node.cpus), 1)


def task_resources(task: Task, node: Node) -> TaskResources:
    asked = task.resources
    return TaskResources(
        cpu_mhz=asked.cores * mhz_per_core(node) if asked.cores else asked.cpu,
        cores=asked.cores,
        memory_mb=asked.memory_mb,
        memory_max_mb=asked.memory_max_mb,
    )


def shortages(wanted: AllocUsage, node: Node, others: Sequence[Allocation]) -> Iterator[Refusal]:
    usages = [other.usage for other in others]
    yield from _check_cores(wanted, node, others, usages)
    for label, field, unit, total, kept, setting in (
        ("cpu", "cpu_mhz", "MHz", node.cpu_mhz, node.reserved_cpu_mhz, "resources.cpu or cores"),
        ("memory", "memory_mb", "MB", node.memory_mb, node.reserved_memory_mb, "resources.memory"),
        ("disk", "disk_mb", "MB", node.disk_mb, node.reserved_disk_mb, "ephemeral_disk.size"),
    ):
        amount = operator.attrgetter(field)
        usable = max(total - kept, 0)
        free = max(usable - sum(map(amount, usages)), 0)
        if amount(wanted) > free:
            facts = [
                f"cannot fit {amount(wanted)} {unit} of {label}: {free} of {total} {unit} are free."
            ]
            if kept:
                facts.append(f"The node's configuration keeps {kept} {unit} for the host.")
            facts += held_by(others, amount)
            if label == "cpu" and (wanted.cores or any(usage.cores for usage in usages)):
                facts.append(f"A reserved core counts as {usable // max(len(node.cpus), 1)} MHz.")
            excess = f"{amount(wanted) - free} {unit}"
            facts.append(_fix(setting, excess, can_wait=amount(wanted) <= usable))
            yield Refusal(kind="exhausted", label=label, message=" ".join(facts))
    for size, count in wanted.huge_pages.items():
        held = sum(usage.huge_pages.get(size, 0) for usage in usages)
        if why := why_no_huge_pages(size, count, node.huge_pages.get(size), held):
            yield Refusal(kind="exhausted", label="huge pages", message=why)


def _check_cores(
    wanted: AllocUsage, node: Node, others: Sequence[Allocation], usages: Sequence[AllocUsage]
) -> Iterator[Refusal]:
    total = len(node.cpus)
    free = max(total - sum(usage.cores for usage in usages), 0)
    if wanted.cores + 1 <= free:
        return
    sharers = [other for other in others if other.usage.has_shared_task]
    keeps_one = wanted.has_shared_task or bool(sharers) or node.must_leave_a_cpu
    if wanted.cores + keeps_one <= free:
        return

    holders = held_by(others, operator.attrgetter("cores"))
    if not wanted.cores:
        facts = [f"cannot run a shared task: all {_cores(total)} are reserved.", *holders]
        facts.append("Stop an allocation that holds cores.")
    else:
        facts = [f"cannot reserve {_cores(wanted.cores)}: {free} of {total} are free."]
        if node.must_leave_a_cpu and free:
            facts.append("One must stay open to the rest of the machine, at the host level.")
        elif keeps_one and free:
            whose = "this group"
            if not wanted.has_shared_task:
                whose = _some([quote(alloc.name) for alloc in sharers[:_SHOWN]], len(sharers))
            facts.append(f"One must stay in the share partition, for the shared tasks of {whose}.")
        if any(usage.has_realtime_task for usage in (wanted, *usages)):
            facts.append("A real-time task counts as a shared one, so that the agent keeps a cpu.")
        facts += holders
        excess = wanted.cores - max(free - keeps_one, 0)
        can_wait = wanted.cores + (wanted.has_shared_task or node.must_leave_a_cpu) <= total
        setting = "resources.cores, summed over all tasks,"
        facts.append(_fix(setting, str(excess), can_wait=can_wait))
    yield Refusal(kind="exhausted", label="cores", message=" ".join(facts))


def _cores(count: int) -> str:
    return "1 core" if count == 1 else f"{count} cores"


def held_by(others: Sequence[Allocation], amount: Callable[[AllocUsage], int]) -> list[str]:
    holders = [other for other in others if amount(other.usage)]
    largest = heapq.nlargest(_SHOWN, holders, key=lambda other: amount(other.usage))
    shown = [f"{quote(other.name)} ({amount(other.usage)})" for other in largest]
    return [f"Held by {_some(shown, len(holders))}."] if holders else []


def _some(shown: Sequence[str], count: int) -> str:
    return ", ".join(shown) + (f" and {count - len(shown)} more" if count > len(shown) else "")


def _fix(setting: str, excess: str, *, can_wait: bool) -> str:
    otherwise = "stop another allocation" if can_wait else "use a larger node"
    return f"Lower {setting} by {excess}, or {otherwise}."
