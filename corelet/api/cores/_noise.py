"""The request for a survey of noise, and its answer, with the fix for each finding."""

import os

from corelet.api._http import ApiError
from corelet.api.cores._facts import Facts, Wire
from corelet.api.cores._reasons import named_tasks, unknown_subject
from corelet.cgroupslib import CpuSet
from corelet.durations import parse_duration
from corelet.model import quote
from corelet.runtime.operations import (
    CpuNoise,
    Intruder,
    Source,
    Survey,
    causes_of,
    cpu_time_to_wire,
)

SHORTEST_S, USUAL_S, LONGEST_S = 1, 3, 30
NAMED = 10  # Processes, and sources of interrupts, for each cpu.

_LEAST_PERCENT = 0.1
_LEAST_PER_S = 1.0

_HOST_LEVEL = 'set corelet { isolation = "host" }'
_OWN_WAKEUPS = "Other cpus send these to wake a thread or to run a call here"
_TICK_WORK = "TIMER", "SCHED", "HRTIMER", "LOC", "arch_timer"
_FIXES = {
    "RES": f"{_OWN_WAKEUPS}. They fall once the processes that are not the owner's have gone.",
    "TLB": "A process with threads here and on other cpus is changing its memory map. If it is "
    "the owner, huge pages help.",
    "NET_RX": "Packets are handled where they arrive, or on loopback where they are sent, so these "
    "may be the owner's. If not, move the card's interrupts, and take the cpu out of rps_cpus.",
    "BLOCK": "Disk requests complete where they were made, or where the disk's interrupt is. If "
    "they are not the owner's, move that interrupt.",
}
_FIXES |= {"CAL": _FIXES["RES"], "NET_TX": _FIXES["NET_RX"]}
_STEAL = (
    "The hypervisor ran something else. Use dedicated vCPUs, or pin this machine's on its host."
)


def survey_length_s(text: str | None) -> float:
    try:
        length_s = parse_duration(text) / 1e9 if text else USUAL_S
    except ValueError as error:
        raise ApiError(400, str(error)) from None
    if not SHORTEST_S <= length_s <= LONGEST_S:
        limits = f"give a duration from {SHORTEST_S}s to {LONGEST_S}s"
        raise ApiError(400, f"cannot watch for {quote(text or '')}: {limits}")
    return length_s


def cpus_to_survey(facts: Facts, subject: str | None) -> CpuSet:
    reserve = facts.ledger.split.reserve
    if not subject:
        return reserve
    numbers = {str(cpu): cpu for cpu in facts.topology.cpus | facts.offline}
    if subject in numbers:
        cpus = CpuSet.of([numbers[subject]]) & reserve
    elif tasks := named_tasks(facts, subject):
        cpus = CpuSet.union(task.cpus for task in tasks if task.key)
    else:
        raise unknown_subject(facts, subject)
    if not cpus:
        raise ApiError(
            400,
            f"cannot measure the noise on {quote(subject)}: only reserved cpus are measured "
            f"({reserve or 'there are none'}). `alloc status -stats` has any task's wait.",
        )
    return cpus


def survey_to_wire(facts: Facts, survey: Survey) -> Wire:
    owners = {cpu: owner for owner in facts.owners for cpu in owner.cpus}
    return {
        "Level": facts.level,
        "Began": survey.began_ns,
        "Seconds": survey.length_s,
        "Cpus": [
            {
                "ID": cpu,
                "AllocID": owner.assignment.alloc_id,
                "Alloc": owner.assignment.label,
                "Task": owner.task,
                **_findings(facts, survey, cpu, noise),
            }
            for cpu, noise in survey.cpus.items()
            if (owner := owners.get(cpu))
        ],
    }


def _findings(facts: Facts, survey: Survey, cpu: int, noise: CpuNoise) -> Wire:
    intruders = [one for one in noise.intruders if one.percent >= _LEAST_PERCENT][:NAMED]
    counts = sorted(noise.interrupts.items(), key=lambda pair: -pair[1])[:NAMED]
    causes, total = causes_of(noise.percents), sum(noise.interrupts.values())
    return {
        "Time": cpu_time_to_wire(noise.percents),
        "Causes": [cause.title() for cause in causes],
        "Processes": [
            {
                "Pid": intruder.pid,
                "Name": intruder.process.name,
                "Of": _belongs_to(facts, intruder),
                "Percent": round(intruder.percent, 1),
                "Fix": _fix_for_process(facts, cpu, intruder),
            }
            for intruder in intruders
        ],
        "Unnamed": round(max(noise.percents.others - sum(one.percent for one in intruders), 0), 1),
        "Interrupts": [
            {
                "Kind": source.kind,
                "ID": source.id,
                "Name": source.name,
                "PerSecond": round(count / survey.length_s, 1),
                "Share": round(100 * count / total, 1),
                "Fix": _fix_for_source(facts, survey, cpu, source),
            }
            for source, count in counts
            if count / survey.length_s >= _LEAST_PER_S
        ],
        "StealFix": _STEAL if "steal" in causes else "",
    }


def _belongs_to(facts: Facts, intruder: Intruder) -> str:
    if run := intruder.run:
        assignment = facts.ledger.assignments.get(run.alloc_id)
        return f"task {assignment.label if assignment else run.alloc_id}/{run.task}"
    if intruder.process.is_kernel:
        return "kernel"
    return "corelet" if intruder.pid == os.getpid() else intruder.process.unit or "host"


def _fix_for_process(facts: Facts, cpu: int, intruder: Intruder) -> str:
    name = intruder.process.name
    if intruder.run:
        if facts.level == "affinity" or not intruder.run.cgroup.path:
            return "This task has no cpuset to hold it. `corelet doctor` says how to get one."
        return "No other task should be here. Run `corelet cores -verify`."
    if intruder.pid == os.getpid():
        return "The agent has no other cpu. Keep one for it with client.reserved.cores."
    if not intruder.process.is_kernel:
        if facts.level == "host":
            return "It is in the reserve cgroup, or ran before the grant. Move it out, or stop it."
        return (
            f"To close reserved cpus to the host's processes, {_HOST_LEVEL}. Or keep one "
            "away, with taskset or with CPUAffinity= in its unit."
        )
    if name.startswith("rcu"):
        return f"Boot with rcu_nocbs={cpu}, so that RCU's work can run elsewhere."
    if name.startswith(("ksoftirqd/", "irq/")):
        return "It does the work of interrupts. See those."
    if facts.level != "host" and ("/" not in name or name.startswith("kworker/u")):
        return f"To move the kernel's unbound threads and workqueues, {_HOST_LEVEL}."
    return "The kernel binds it to this cpu. It does work that processes and interrupts here queue."


def _fix_for_source(facts: Facts, survey: Survey, cpu: int, source: Source) -> str:
    if source.id in _TICK_WORK or source.name in _TICK_WORK:
        if cpu in survey.tickless:
            return "nohz_full is on, so timers cause these, or a second runnable thread does."
        if cpu == 0:
            return "The boot cpu keeps its tick. For nohz_full, give the task another cpu."
        return f"Boot with nohz_full={cpu} to stop the tick while one thread runs. Timers remain."
    if source.id == "RCU":
        return f"Boot with rcu_nocbs={cpu}, so that RCU's work can run elsewhere."
    if source.kind == "device" and facts.level == "host":
        return (
            "The kernel manages this interrupt, or irqbalance moves it back. Boot with "
            f"isolcpus=managed_irq,{cpu}, or ban the cpu in irqbalance."
        )
    if source.kind == "device":
        return (
            f"To move devices' interrupts, {_HOST_LEVEL}. Or write other cpus to "
            f"/proc/irq/{source.id}/smp_affinity_list."
        )
    return _FIXES.get(
        source.id, "The kernel raises these for work on this cpu. No setting moves them."
    )
