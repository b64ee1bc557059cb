"""The changes to the ledger and the runs' records that a resize is made of."""

import contextlib

import attrs

from corelet.cgroupslib import CgroupError, CpuAssignment, Limits, Partitions, hard_limit_mb
from corelet.runtime.cores._reports import CpuReports
from corelet.runtime.cores._run_cgroups import RunCgroup
from corelet.runtime.cores._state import GRANTS, CpuManagerState, RunBlocking
from corelet.store import Store, StoreError


@attrs.frozen(kw_only=True)
class ResizeSteps:
    """Like the methods of `CpuManagerState`, these run in the `CpuManager` actor."""

    _state: CpuManagerState
    _partitions: Partitions
    _store: Store
    _inventory: Store
    _blocking: RunBlocking
    _reports: CpuReports

    async def change(self, new: CpuAssignment) -> None:
        """Save one step of a resize, for the caller to apply. If it raises, nothing has changed."""
        if new == (old := self._state.ledger.assignments[new.alloc_id]):
            return
        resized = {task: cpus for task, cpus in new.cpus.items() if cpus != old.cpus[task]}
        if resized and (decision := old.decision):
            decision = attrs.evolve(decision, resized={**decision.resized, **resized})
            new = attrs.evolve(new, decision=decision)
        after = self._state.ledger.with_assignment(new)
        runs = [run for run in self._state.run_cgroups.values() if run.alloc_id == new.alloc_id]
        try:
            # The evidence goes first: at every step it then agrees with the ledger that is saved.
            for run in runs:
                self._state.save_run(attrs.evolve(run, cgroup=run.to_record(after)))
            await self._inventory.flush()
            self._store.stage(GRANTS, new.alloc_id, new)
            await self._store.flush()
        except StoreError:
            for run in runs:
                self._state.save_run(run)
            self._store.stage(GRANTS, new.alloc_id, old)
            raise
        self._state.ledger = after
        if resized:
            self._reports.count(resizes=len(resized))
            self._reports.changed("resized", new, after.split, *resized)

    async def widen_owners(self, alloc_id: str) -> None:
        for run in list(self._state.run_cgroups.values()):
            if run.alloc_id == alloc_id and not run.is_shared:
                await self._blocking(self._partitions.widen, run.to_apply(self._state.ledger))

    async def check_memory(self, run_id: str, limits: Limits) -> None:
        """Refuse limits below what a run uses. It changes no record, so anyone may call it."""
        run, most_mb = self._state.run_cgroups.get(run_id), hard_limit_mb(limits)
        if run and run.limits and most_mb < hard_limit_mb(run.limits):
            usage = await self._blocking(self._partitions.usage, run.cgroup)
            if (used_mb := (usage.memory_bytes - usage.reclaimable_bytes) >> 20) >= most_mb:
                raise CgroupError(
                    f"cannot limit task {run.task} to {most_mb} MB of memory while it uses "
                    f"{used_mb} MB. Have it free some, or restart it"
                )

    async def set_limits(self, run_id: str, limits: Limits) -> None:
        """Give a run the cpu weight and memory of `limits`.

        An audit enforces the record, so that never has a lower hard limit than the kernel.
        """
        if not (run := self._state.run_cgroups.get(run_id)) or not (old := run.limits):
            return
        sizes = {name: getattr(limits, name) for name in ("cpu_mhz", "memory_mb", "memory_max_mb")}
        if (new := attrs.evolve(old, **sizes)) == old:
            return
        await self.check_memory(run_id, new)
        try:
            if hard_limit_mb(new) > hard_limit_mb(old):
                await self._save_limits(run, new)
            await self._blocking(self._partitions.set_limits, run.cgroup, new)
        except (CgroupError, StoreError):
            self._state.save_run(run)
            with contextlib.suppress(CgroupError):  # The audit tries again.
                await self._blocking(self._partitions.set_limits, run.cgroup, old)
            raise
        with contextlib.suppress(StoreError):  # It stays staged.
            await self._save_limits(run, new)

    async def _save_limits(self, run: RunCgroup, limits: Limits) -> None:
        self._state.save_run(attrs.evolve(run, limits=limits))
        await self._inventory.flush()
