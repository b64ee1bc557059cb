"""Explains why a task has its cpus, and why a cpu is reserved, shared or unusable."""

import time
from collections.abc import Iterable, Iterator, Mapping

from corelet.api._http import ApiError
from corelet.api.cores._facts import Facts, TaskCpus, Wire
from corelet.cgroupslib import NO_CPUS, CpuSet, DecisionRecord, Rules, Topology, list_some
from corelet.model import quote

SHORTEST_ID = 4  # Any shorter, and the start of an id is too easily a name or a cpu.

_Reason = tuple[str, str]

_POLICIES = {
    "none": "NUMA nodes set no limit",
    "best-effort": "the fewest NUMA nodes that had room",
    "restricted": "no more NUMA nodes than it would need on an empty machine",
    "single-numa-node": "one NUMA node, or it is not placed",
}
_OPTIONS = {
    "whole-cores": "no core is split",
    "align-l3": "the fewest L3 caches",
    "align-socket": "the fewest sockets",
    "spread-cores": "one thread of each core first",
    "spread-numa": "evenly over the NUMA nodes that it needs",
    "prefer-closest": "the NUMA nodes nearest to each other",
    "performance-cores": "no efficiency cores",
}
_LEVELS = {
    "host": "reserved cpus are closed to the whole machine",
    "cpuset": "reserved cpus are closed to other tasks, but not to the host's own processes",
    "affinity": "other tasks are pinned away from reserved cpus, and could undo that",
}


def explain(facts: Facts, subject: str) -> list[Wire]:
    """Give an answer for the cpu, or for each task, that `subject` names."""
    cpus = {str(cpu): cpu for cpu in facts.topology.cpus | facts.offline}
    if subject in cpus:
        return [_explain_cpu(facts, cpus[subject])]
    return [
        _answer(f"{task.name} owns {_cpus(task.cpus)}.", _of_owner(facts, task), task)
        if task.key
        else _answer(f"{task.name} shares {_cpus(task.cpus)}.", _of_sharer(facts, task), task)
        for task in named_tasks(facts, subject)
    ]


def named_tasks(facts: Facts, subject: str) -> list[TaskCpus]:
    named = [task for task in (*facts.owners, *facts.sharers) if _is_named(facts, task, subject)]
    return named or [task for task in facts.owners if task.key == subject]


def unknown_subject(facts: Facts, subject: str) -> ApiError:
    return ApiError(
        404,
        f"cannot find {quote(subject)} among this node's cpus ({facts.topology.cpus}) or the "
        "tasks that have cpus now. Give a cpu, a task, a job, an allocation or JOB/TASK.",
    )


def _is_named(facts: Facts, task: TaskCpus, subject: str) -> bool:
    assignment = task.assignment
    known = facts.allocations.get(assignment.alloc_id)
    wholes = {assignment.label, known[0].job.id} if known else {assignment.label}
    return subject == task.task or any(
        whole in wholes or (len(whole) >= SHORTEST_ID and assignment.alloc_id.startswith(whole))
        for whole in (subject, subject.removesuffix(f"/{task.task}"))
    )


def _answer(summary: str, reasons: Iterable[_Reason], task: TaskCpus | None = None) -> Wire:
    return {
        "Summary": summary,
        "AllocID": task and task.assignment.alloc_id,
        "Task": task and task.task,
        "Reasons": [{"Label": label, "Text": text} for label, text in reasons],
    }


def _explain_cpu(facts: Facts, cpu: int) -> Wire:
    if cpu in facts.offline:
        fix = f"As root: echo 1 > /sys/devices/system/cpu/cpu{cpu}/online"
        return _answer(f"Cpu {cpu} is offline.", [("To use it", fix)])
    this = CpuSet.of([cpu])
    place = _place(facts.topology, this)
    if siblings := CpuSet.union(core for core in facts.topology.cores if cpu in core) - this:
        owners = [owner.name for owner in facts.owners if owner.cpus & siblings]
        place += f", on one core with {_cpus(siblings)}"
        place += f" (owned by {list_some(owners)})" if owners else ""
    where = ("Where", place)
    if owner := facts.owner_by_cpu.get(cpu):
        summary = f"Cpu {cpu} is reserved by {owner.name}."
        return _answer(summary, [where, *_of_owner(facts, owner)], owner)
    if cpu in facts.ledger.usable:
        return _answer(f"Cpu {cpu} is shared.", [where, *_of_shared_cpu(facts, cpu)])
    return _answer(f"Cpu {cpu} is unusable.", [where, *_of_unusable_cpu(facts, cpu)])


def _of_shared_cpu(facts: Facts, cpu: int) -> Iterator[_Reason]:
    yield "Because", "It is usable, and no task has reserved it."
    users = [sharer.name for sharer in facts.sharers if cpu in sharer.cpus]
    yield (
        "Open to",
        list_some(users) or "Any task without resources.cores. There is none on it now.",
    )
    sharing = [other.label for other in facts.ledger.assignments.values() if other.has_shared]
    if (names := list_some(sharing)) and len(facts.ledger.split.share) == 1:
        yield "Kept", f"It is the last shared cpu, so it cannot be reserved before {names} ends."


def _of_unusable_cpu(facts: Facts, cpu: int) -> Iterator[_Reason]:
    for_host, reservable = facts.exclusions.for_host, facts.exclusions.reservable
    if cpu in for_host:
        yield "Because", f"client.reserved.cores keeps {_cpus(for_host)} for the host."
        yield "To use it", "Take it out of that setting, and restart the agent."
    elif reservable is not None and cpu not in reservable:
        yield "Because", f"client.reservable_cores allows only {_cpus(reservable)}."
        yield "To use it", "Add it to that setting, and restart the agent."
    else:
        yield "Because", "The settings allow it, but it is outside the agent's own cpuset."
        yield "To use it", "Widen the cpuset of the agent's container or unit."


def _of_sharer(facts: Facts, task: TaskCpus) -> Iterator[_Reason]:
    split, borrows = facts.ledger.split, task.id in facts.borrowers
    share = split.borrow if borrows else split.share
    yield "Allocation", task.assignment.alloc_id
    yield "Because", "It does not set resources.cores, so it runs where no task has reserved."
    if borrows:
        lent = _owned(facts, task.cpus) or "nothing now, since no cpu is lent to it"
        yield "Borrows", f"At idle priority, by corelet_borrow: {lent}"
    if task.cpus != share:
        yield "Narrowed", f"Its driver's config picks these out of the shared {_cpus(share)}."
    if owned := _owned(facts, split.reserve - task.cpus):
        yield "Kept off", owned


def _owned(facts: Facts, cpus: CpuSet) -> str:
    owners = (owner for owner in facts.owners if owner.cpus & cpus)
    return list_some([f"{owner.cpus & cpus} ({owner.name})" for owner in owners])


def _of_lender(facts: Facts, owner: TaskCpus) -> Iterator[_Reason]:
    if lent := owner.cpus & facts.ledger.split.lent:
        sharers = (task for task in facts.sharers if task.id in facts.borrowers)
        names = list_some([task.name for task in sharers if task.cpus & lent])
        to = f"to {names}" if names else "which no task borrows now"
        yield "Lends", f"By corelet_lend, the idle time of {_cpus(lent)}, {to}"
    if owner.id in facts.ledger.lenders and (kept := owner.cpus - lent):
        yield "Not lent", f"{_cpus(kept)}: the owner of a sibling thread does not lend."


def _of_owner(facts: Facts, owner: TaskCpus) -> Iterator[_Reason]:
    assignment, decision = owner.assignment, owner.assignment.decision
    yield "Allocation", assignment.alloc_id
    granted = decision.granted.get(owner.task, NO_CPUS) if decision else NO_CPUS
    if decision and granted:
        yield from _of_grant(facts.topology, decision, owner.task)
    else:
        yield "Granted", "There is no record of how. It keeps the cpus that it was found with."
    if mems := assignment.mems.get(owner.task):
        yield "Memory", f"Bound to {_ids('NUMA node', mems)}"
    if devices := assignment.devices.get(owner.task):
        yield "Devices", ", ".join(devices)
    if decision and (resized := decision.resized.get(owner.task)):
        yield "Resized", f"To {_cpus(resized)}, by an update in place."
        granted = resized
    if lost := granted - owner.cpus:
        text = f"It lost {_cpus(lost)}, which stopped being usable, and was given "
        yield "Since then", f"{text}{_cpus(owner.cpus - granted)} instead."
    if assignment.stopping:
        yield "Now", "Its allocation is stopping. The cpus are released once it has gone."
    elif facts.state_of(owner) != "running":
        yield "Now", "It is not running. An allocation holds all its tasks' cpus until it is over."
    yield from _of_lender(facts, owner)
    if noisy := owner.cpus & CpuSet.of(facts.noisy):
        yield "Noisy", f"{_cpus(noisy)}: `corelet cores noise {min(noisy)}` names the cause."
    yield "Enforced", f"At level {facts.level}: {_LEVELS[facts.level]}."


def _of_grant(topology: Topology, decision: DecisionRecord, task: str) -> Iterator[_Reason]:
    granted, rules = decision.granted[task], decision.rules.get(task, Rules())
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(decision.time_ns // 10**9))
    yield "Asked for", f"cores = {len(granted)}"
    scope = ", for the whole group" if rules.scope == "group" and rules.policy != "none" else ""
    yield "NUMA policy", f"{rules.policy}{scope}: {_POLICIES[rules.policy]}"
    yield "Options", "; ".join(f"{name}: {_OPTIONS[name]}" for name in rules.options) or "none"
    if decision.preempted:
        yield "Preempted", list_some([f"allocation {id_[:8]}" for id_ in decision.preempted])
    if decision.waited_because:
        yield "Waited", f"{decision.waited_s:.1f}s: {decision.waited_because}"
    free = f"{decision.free} ({len(decision.free)} of {len(decision.usable)} usable)"
    if len(nodes := _node_cpus(topology)) > 1:
        counts = (f"{len(cpus & decision.free)} on node {id_}" for id_, cpus in nodes.items())
        free += f": {', '.join(counts)}"
    yield "Free then", free
    holders = [f"{cpus} by {label}" for label, cpus in decision.holders]
    if rest := decision.usable - decision.free - CpuSet.union(cpus for _, cpus in decision.holders):
        holders.append(f"{rest} by smaller allocations")
    yield "Held then", "; ".join(holders) or "nothing"
    yield "Chosen", _how(decision, task, rules)
    yield "Granted", f"{_cpus(granted)} at {when}: {_shape(topology, granted)}"
    if others := [f"{cpus} for {name}" for name, cpus in decision.granted.items() if name != task]:
        yield "In one grant", list_some(others)


def _how(decision: DecisionRecord, task: str, rules: Rules) -> str:
    proposed, granted = decision.proposed.get(task), decision.granted[task]
    if granted == decision.free:
        return "There was no choice: it took every free cpu."
    rule = "the largest whole units that fit, from the fullest parts of the machine"
    if rules.policy != "none" or rules.options:
        rule = f"by its policy and options, and otherwise {rule}"
    if proposed == granted:
        return f"At placement: {rule}. They were still free at the grant."
    if proposed:
        fault = "were not all free" if proposed - decision.free else "could not be granted"
        return f"Placement proposed {proposed}, which {fault}. The node chose again: {rule}."
    return f"By the node: {rule}."


def _shape(topology: Topology, cpus: CpuSet) -> str:
    whole = [core for core in topology.cores if core <= cpus]
    parts = [_count(len(whole), "whole core")] if whole else []
    if rest := (cpus & topology.cpus) - CpuSet.union(whole):
        parts.append(_count(len(rest), "lone thread"))
    return f"{' and '.join(parts)} in {_place(topology, cpus)}" if parts else "now offline"


def _place(topology: Topology, cpus: CpuSet) -> str:
    kinds: dict[str, Mapping[int, CpuSet]] = {
        "socket": topology.sockets,
        "NUMA node": _node_cpus(topology),
        "L3 group": dict(enumerate(topology.l3_groups)),
    }
    touched = {
        kind: CpuSet.of(id_ for id_, unit in units.items() if unit & cpus)
        for kind, units in kinds.items()
    }
    return ", ".join(_ids(kind, ids) for kind, ids in touched.items() if ids) or "this machine"


def _node_cpus(topology: Topology) -> dict[int, CpuSet]:
    return {id_: node.cpus for id_, node in topology.nodes.items() if node.cpus}


def _ids(noun: str, ids: CpuSet) -> str:
    return f"{noun}{'s' * (len(ids) > 1)} {ids}" if ids else f"no {noun}"


def _cpus(cpus: CpuSet) -> str:
    return _ids("cpu", cpus)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number > 1)}"
