"""Compares the runs that allocations claim with those on the host, and stops the rest in order.

The host's runs are the cgroups of every tree, those in the inventory, and the keeper's. One that is
in the inventory is stopped through its driver, as its job asked. Any other gets SIGTERM. Their
files are kept. A cgroup that nothing shows to be this data directory's may be another agent's, so
it is only named: `CpuManager` keeps it off reserved cpus, and leaves it its own until it is empty.
"""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from signal import Signals

import attrs
import structlog
import trio

from corelet.cgroupslib import TaskCgroup
from corelet.concurrency import Backoff, keep_running
from corelet.drivers import DriverError
from corelet.runtime.cores._manager import AUDIT_EVERY_S
from corelet.runtime.runners._context import Context
from corelet.runtime.runners._fallback_driver import signal_all, wait_empty
from corelet.runtime.runners._orphans import Orphan
from corelet.runtime.runners._run import ADOPTION_BACKOFF, Run
from corelet.runtime.runners._run_records import STARTED_RUNS, StartedRun, is_run_of

UNKNOWN_KILL_TIMEOUT_S = 30.0  # For a run whose job is not known. Nomad's most, by default.
_ADOPTION_S = 30.0  # For a driver whose engine is still starting.
_SWEEP_S = 30.0  # For one hook's `reap`, which new allocations wait for.

log = structlog.get_logger()


@attrs.define(eq=False, kw_only=True)
class OrphanStopper:
    """Finds and stops orphans, when the agent starts and at each audit."""

    _context: Context
    _nursery: trio.Nursery
    _claimed_run_ids: Callable[[], frozenset[str]]
    _known_alloc_ids: Callable[[], frozenset[str]]
    _orphans: dict[str, Orphan] = attrs.Factory(dict)  # Until they are gone.
    _foreign: set[str] = attrs.Factory(set)

    @property
    def run_ids(self) -> frozenset[str]:
        return frozenset(self._orphans.keys() | self._foreign)

    async def keepers_run_ids(self) -> frozenset[str]:
        keeper = self._context.keeper
        with contextlib.suppress(DriverError):  # The next search asks again.
            return await keeper.held_run_ids() if keeper else frozenset()
        return frozenset()

    async def serve(self) -> None:
        while True:
            await trio.sleep(AUDIT_EVERY_S)
            await self._context.cores.find_unrecorded_cgroups()
            self.stop_unclaimed(await self.keepers_run_ids())

    def stop_unclaimed(self, own_run_ids: frozenset[str]) -> None:
        """Begin to stop every unclaimed run. Whatever must wait for one waits from now on."""
        cores = self._context.cores
        run_cgroups = {run.id: run for run in cores.run_cgroups()}
        self._foreign &= run_cgroups.keys()
        found, known = [], self._known_alloc_ids()
        unclaimed = (run_cgroups.keys() | own_run_ids) - self._claimed_run_ids()
        for run_id in sorted(unclaimed - self.run_ids):
            run_cgroup = run_cgroups.get(run_id)
            if run_cgroup and run_cgroup.alloc_id not in known:
                cores.expect_release(run_cgroup.alloc_id)
            alloc_id = run_cgroup.alloc_id if run_cgroup and not run_cgroup.is_unrecorded else ""
            found.append(Orphan(run_id, alloc_id))
            self._track(found[-1])
        if found:
            stop = functools.partial(self._stop_all, found, own_run_ids)
            self._nursery.start_soon(keep_running, "the stopping of runs with no record", stop)

    def sweep(self) -> None:
        """Have the hooks give back what they made for allocations that are gone."""
        self._context.orphans.begin_sweep()
        self._nursery.start_soon(self._sweep)

    async def _sweep(self) -> None:
        try:
            for hook in reversed(self._context.alloc_hooks):
                busy = {orphan.alloc_id for orphan in self._orphans.values()}
                try:
                    with trio.fail_after(_SWEEP_S):
                        # An orphan of no known allocation sweeps again when it has been placed.
                        if "" not in busy:
                            await hook.reap(self._known_alloc_ids() | busy)
                except Exception:
                    log.exception("cannot remove what a forgotten allocation left")
        finally:
            self._context.orphans.end_sweep()

    def _track(self, orphan: Orphan) -> None:
        self._orphans[orphan.run_id] = orphan
        self._context.orphans.hold_for(orphan)

    def _forget(self, run_ids: Iterable[str]) -> None:
        self.sweep()  # Its ports must be free before anything that waited goes on.
        for run_id in run_ids:
            self._orphans.pop(run_id, None)
            self._context.orphans.release(run_id)

    async def _stop_all(self, found: Collection[Orphan], own_run_ids: frozenset[str]) -> None:
        context = self._context
        inventory = await context.inventory.load(STARTED_RUNS)
        alloc_ids = {*self._known_alloc_ids()}
        if not all(orphan.alloc_id for orphan in found):
            alloc_ids |= await context.cores.blocking(_list, context.allocs_dir)
        by_alloc: dict[str, list[Orphan]] = defaultdict(list)
        for orphan in found:
            run_id = orphan.run_id
            owners = (id_ for id_ in alloc_ids if is_run_of(run_id, id_))
            started = inventory.get(run_id)
            alloc_id = started.owner.alloc_id if started else orphan.alloc_id or next(owners, "")
            if alloc_id or run_id in own_run_ids:
                self._track(orphan := Orphan(run_id, alloc_id or run_id, started))
                by_alloc[orphan.alloc_id].append(orphan)
            else:
                await self._leave_alone(run_id)
        async with trio.open_nursery() as nursery:
            for orphans in by_alloc.values():
                nursery.start_soon(self._stop_in_order, orphans)

    async def _leave_alone(self, run_id: str) -> None:
        cores, cgroup = self._context.cores, self._cgroup_of(run_id)
        self._foreign.add(run_id)
        self._forget([run_id])
        if pids := await cores.blocking(cores.partitions.pids, cgroup):
            log.warning(
                "found processes that this data directory did not start, in a task's cgroup. "
                "They keep their cpus until they end. Stop them, or give each agent a "
                "cgroup_parent of its own",
                cgroup=cgroup.path,
                pids=pids[:10],
            )

    async def _stop_in_order(self, orphans: Collection[Orphan]) -> None:
        for rank in sorted(set(map(_rank, orphans))):
            async with trio.open_nursery() as nursery:
                for orphan in orphans:
                    if _rank(orphan) == rank:
                        nursery.start_soon(self._stop, orphan)
        self._forget(orphan.run_id for orphan in orphans)

    async def _stop(self, orphan: Orphan) -> None:
        async for _ in Backoff().tries():
            try:
                if orphan.started:
                    await self._stop_through_driver(orphan, orphan.started)
                else:
                    await self._stop_processes(orphan)
                return
            except Exception as error:
                log.error("cannot stop a run with no record", run=orphan.name, reason=str(error))
            if orphan.started is None:  # It must not hold up every job for ever.
                self._context.orphans.release(orphan.run_id)

    async def _stop_through_driver(self, orphan: Orphan, started: StartedRun) -> None:
        run = Run(context=self._context, id=orphan.run_id, owner=started.owner)
        await run.restore(started.spec)
        if await _adopt(run, started):
            self._announce(orphan)
            await run.interrupt()
            with trio.move_on_after(started.owner.kill_timeout_ns / 1e9) as timeout:
                await run.wait()
            if timeout.cancelled_caught:
                await run.kill()
        await run.destroy()

    async def _stop_processes(self, orphan: Orphan) -> None:
        cores, keeper = self._context.cores, self._context.keeper
        cgroup = self._cgroup_of(orphan.run_id)
        if await cores.blocking(cores.partitions.pids, cgroup):
            self._announce(orphan)
            await signal_all(cores, cgroup, Signals.SIGTERM)
            with trio.move_on_after(UNKNOWN_KILL_TIMEOUT_S):
                await wait_empty(cores, cgroup)
            await cores.kill(cgroup)
        if keeper:
            await keeper.forget_run(orphan.run_id)
        await cores.remove_cgroup(orphan.run_id)

    def _announce(self, orphan: Orphan) -> None:
        self._track(attrs.evolve(orphan, is_running=True))
        log.warning(
            "stopping a task that has no record; its files are kept",
            task=orphan.name,
            run=orphan.run_id,
            files=self._context.allocs_dir / orphan.alloc_id,
        )

    def _cgroup_of(self, run_id: str) -> TaskCgroup:
        return self._context.cores.current(TaskCgroup(name=run_id).without_cgroup())


async def _adopt(run: Run, started: StartedRun) -> bool:
    deadline = trio.current_time() + _ADOPTION_S
    async for _ in ADOPTION_BACKOFF.tries():
        try:
            return await run.adopt()
        except DriverError as error:
            if not error.recoverable or trio.current_time() > deadline:
                run.use_fallback_driver(started.spec, str(error))
                break
    return await run.adopt()


def _rank(orphan: Orphan) -> int:
    return orphan.started.owner.stop_rank if orphan.started else 0


def _list(directory: Path) -> set[str]:
    try:
        return set(os.listdir(directory))
    except FileNotFoundError:
        return set()
