"""Which owners lend their cpus now, and the events that tell the tasks so."""

from collections.abc import Awaitable, Callable, Iterable

import attrs

from corelet.cgroupslib import CpuSet, Ledger, Partitions
from corelet.concurrency import Changes
from corelet.runtime.cores._reports import CpuReports
from corelet.runtime.cores._run_cgroups import RunCgroup


@attrs.define(eq=False, kw_only=True)
class Lenders:
    """The runs that consent to lend, and can. Only the `CpuManager` actor changes it."""

    _partitions: Partitions
    _blocking: Callable[..., Awaitable[str]]
    _reports: CpuReports
    _physical_cores: Callable[[], tuple[CpuSet, ...]]
    _on_added: Callable[[str], None]  # It must watch that run's wait.
    changed: Changes = attrs.field(init=False, factory=Changes)
    _runs: dict[str, RunCgroup] = attrs.field(init=False, factory=dict)
    _paused: set[str] = attrs.field(init=False, factory=set)
    # By run, the lent cpus that its events last named. None where an earlier agent named them.
    _told: dict[str, CpuSet | None] = attrs.field(init=False, factory=dict)

    def __contains__(self, run_id: str) -> bool:
        return run_id in self._runs

    async def join(self, run: RunCgroup, ledger: Ledger) -> RunCgroup:
        """Make an owner a lender, or a shared task a borrower, if the host allows it."""
        if not await self._is_able(run, ledger):
            return run
        if run.is_shared:
            self._reports.tell(run, "Borrowing: it runs at idle priority, on shared and lent cpus")
            return attrs.evolve(run, cgroup=self._partitions.as_borrower(run.cgroup))
        self._add(run)
        return attrs.evolve(run, lends=True)

    async def restore(self, runs: Iterable[RunCgroup], ledger: Ledger) -> None:
        for run in runs:
            if run.lends and await self._is_able(run, ledger):
                self._told[run.id] = None
                self._add(run)

    async def _is_able(self, run: RunCgroup, ledger: Ledger) -> bool:
        if why := await self._blocking(self._partitions.prepare_lending, run.cgroup, ledger.split):
            what = (
                "borrowing cpus, so it runs as any shared task" if run.is_shared else "lending cpus"
            )
            self._reports.tell(run, f"Not {what}: {why}")
        return not why

    def _add(self, run: RunCgroup) -> None:
        self._runs[run.id] = run
        self._on_added(run.id)

    def remove(self, run_id: str) -> None:
        self._runs.pop(run_id, None)
        self._paused.discard(run_id)
        self._told.pop(run_id, None)

    def pause(self, run_id: str, why: str) -> None:
        if run := self._runs.get(run_id):
            self._paused.add(run_id)
            self._told.pop(run_id, None)
            self._reports.lending_paused(run, why)

    def resume(self, run_id: str) -> None:
        self._paused.discard(run_id)

    def enter_into(self, ledger: Ledger) -> Ledger:
        """Give the ledger with the present lenders."""
        lenders = frozenset((run.alloc_id, run.task) for run in self._lending())
        cores = self._physical_cores() if lenders else ()
        if (lenders, cores) == (ledger.lenders, ledger.physical_cores):
            return ledger
        return attrs.evolve(ledger, lenders=lenders, physical_cores=cores)

    def report(self, ledger: Ledger) -> None:
        """Tell each lender of a change in what it lends. The ledger is in force."""
        for run in self._lending():
            if (assignment := ledger.assignments.get(run.alloc_id)) and assignment.in_transit:
                continue  # It is told once its resize is over.
            cpus = run.under(ledger).reserved
            lent = cpus & ledger.split.lent
            if run.id not in self._told or self._told[run.id] not in (None, lent):
                self._reports.tell(run, _describe(lent, cpus - lent))
            self._told[run.id] = lent
        self.changed.announce()

    def _lending(self) -> Iterable[RunCgroup]:
        return (run for run in self._runs.values() if run.id not in self._paused)


def _describe(lent: CpuSet, kept: CpuSet) -> str:
    sentences = [f"Lending the idle time of cpus {lent}"] if lent else []
    if kept:
        sentences.append(
            f"Not lending cpus {kept}: each shares a physical core with an owner that does not lend"
        )
    return ". ".join(sentences)
