"""Turns what `CpuManager` does into log lines, task events and counts for the metrics."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

import attrs
import structlog
import trio

from corelet.cgroupslib import CgroupError, CpuAssignment, CpuSet, Drift, Ledger, Partitions, Split
from corelet.runtime.cores._reassign import Eviction, Move
from corelet.runtime.cores._run_cgroups import RunCgroup

_Verb = Literal["reserved", "released", "moved", "resized"]

log = structlog.get_logger()


@attrs.frozen(kw_only=True)
class CpuManagerCounts:
    """The numbers behind the metrics. All but `waiting` are totals since the agent started."""

    waiting: int = 0  # Allocations that are waiting for cpus now.
    waits: int = 0
    waited_s: float = 0.0  # Of the waits that are over.
    drifts: int = 0  # Differences that audits have found in the kernel.
    failed_repairs: int = 0
    machine_changes: int = 0
    moves: int = 0  # Tasks whose reserved cpus changed.
    evictions: int = 0  # Runs that were ended for want of a cpu.
    resizes: int = 0  # Times that a running owner's count of cpus changed.
    reclaims: int = 0  # Times that a lender was held up, and got its cpus back.


@attrs.frozen
class CpuEvent:
    """A message about a task's cpus, to be added to its events. A fatal one fails the task."""

    alloc_id: str
    task: str
    message: str
    is_fatal: bool = False


@attrs.frozen
class CpuChange:
    """A change to the cpus that one task owns, with the split that it left."""

    verb: _Verb
    alloc_label: str
    alloc_id: str
    task: str
    cpus: CpuSet
    split: Split


def log_cpu_change(change: CpuChange) -> None:
    log.info(
        f"cpus {change.verb}",
        alloc=change.alloc_label,
        alloc_id=change.alloc_id,
        task=change.task,
        cpus=str(change.cpus),
        reserve=str(change.split.reserve),
        share=str(change.split.share),
    )


class CpuReports:
    def __init__(self, partitions: Partitions, on_change: Callable[[CpuChange], None]) -> None:
        self._partitions, self._on_change = partitions, on_change
        self.counts = CpuManagerCounts()
        self._send, self.events = trio.open_memory_channel[CpuEvent](math.inf)
        self._isolation = partitions.level, partitions.shortfalls  # The agent logs these itself.
        self._drifts: Sequence[Drift] = ()
        self._evicted: set[str] = set()

    def count(self, **amounts: float) -> None:
        totals = {name: getattr(self.counts, name) + more for name, more in amounts.items()}
        self.counts = attrs.evolve(self.counts, **totals)

    def changed(self, verb: _Verb, assignment: CpuAssignment, split: Split, *tasks: str) -> None:
        """Report the cpus of these tasks, or with none named, of all that have any."""
        for task in tasks or assignment.cpus:
            label, cpus = assignment.label, assignment.cpus[task]
            self._on_change(CpuChange(verb, label, assignment.alloc_id, task, cpus, split))

    def tell(self, run: RunCgroup, message: str) -> None:
        self._send.send_nowait(CpuEvent(run.alloc_id, run.task, message))

    def lending_paused(self, run: RunCgroup, why: str) -> None:
        self.count(reclaims=1)
        log.warning(why, alloc_id=run.alloc_id, task=run.task)
        self.tell(run, why)

    def lent_changed(self, split: Split) -> None:
        log.info("lent cpus changed", lent=str(split.lent) or "none", reserve=str(split.reserve))

    def machine_changed(self, before: CpuSet, after: CpuSet) -> None:
        self.count(machine_changes=1)
        log.warning(
            "the usable cpus have changed",
            cpus=str(after),
            lost=str(before - after) or "none",
            gained=str(after - before) or "none",
        )

    def moved(self, move: Move, ledger: Ledger) -> None:
        self.count(moves=1)
        assignment = ledger.assignments[move.alloc_id]
        self.changed("moved", assignment, ledger.split, move.task)
        lost = move.before - move.after
        cause = f"Cpus {lost} are no longer usable" if lost else "Lost cpus have been replaced"
        message = f"{cause}, so the task's reserved cpus are now {move.after or 'none'}"
        rules = assignment.decision and assignment.decision.rules.get(move.task)
        if move.after - move.before and rules and (rules.policy != "none" or rules.options):
            message += ". They may not be aligned as it asks; `corelet alloc stop` places it afresh"
        self._send.send_nowait(CpuEvent(move.alloc_id, move.task, message))

    def evicted(self, evictions: Sequence[Eviction]) -> None:
        for eviction in evictions:
            if (run := eviction.run).id not in self._evicted:
                self.count(evictions=1)
                log.error(eviction.why, alloc_id=run.alloc_id)
                self._send.send_nowait(CpuEvent(run.alloc_id, run.task, eviction.why, True))
        self._evicted = {eviction.run.id for eviction in evictions}

    def killing_unrecorded(self, run: RunCgroup, pids: Sequence[int]) -> None:
        self.count(evictions=1)
        log.error(
            "killing processes that have no record, and are on another task's reserved cpus",
            run=run.id,
            cpus=str(run.cgroup.reserved),
            pids=pids[:10],
        )

    def drifted(self, drifts: Sequence[Drift], runs: Mapping[str, RunCgroup]) -> None:
        self.count(drifts=len(drifts))
        # A task keeps only ten events, so it gets one for each audit, and none for a repeat.
        told = set()
        earlier, self._drifts = set(self._drifts), drifts
        for drift in drifts:
            log.warning(f"repaired a change made from outside: {drift.description}")
            run = runs.get(drift.run_id or "")
            if run and run.id not in told and drift not in earlier:
                told.add(run.id)
                message = f"Repaired a change made from outside: {drift.description}"
                self._send.send_nowait(CpuEvent(run.alloc_id, run.task, message))

    @contextlib.contextmanager
    def repairing(self) -> Iterator[None]:
        """Log and count the kernel's refusal of the block, which the next audit tries again."""
        try:
            yield
        except CgroupError as error:
            self.count(failed_repairs=1)
            log.error(str(error))

    def check_isolation(self, ledger: Ledger) -> None:
        """Report any change of the level or the shortfalls."""
        level, shortfalls = now = self._partitions.level, self._partitions.shortfalls
        before, self._isolation = self._isolation, now
        if now == before:
            return
        say = log.info if level == "host" else log.warning
        say(f"isolation level is now {level}", shortfalls=" ".join(map(str, shortfalls)) or "none")
        if level != before[0]:
            causes = [str(shortfall) for shortfall in shortfalls if shortfall not in before[1]]
            message = " ".join([f"Isolation level is now {level}.", *causes])
            for assignment in ledger.assignments.values():
                for task in assignment.cpus:
                    self._send.send_nowait(CpuEvent(assignment.alloc_id, task, message))
