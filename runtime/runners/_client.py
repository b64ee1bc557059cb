"""The actor that owns the allocation runners, and keeps them in step with the control plane."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

import attrs
import structlog
import trio

from corelet.concurrency import Changes, keep_running
from corelet.drivers import DriverError
from corelet.hooks import AllocHook, AllocSetup
from corelet.model import Allocation, AllocStatus
from corelet.runtime.runners._alloc_runner import AllocRunner
from corelet.runtime.runners._context import Context, ControlPlane
from corelet.runtime.runners._crashes import blame
from corelet.runtime.runners._orphan_stopper import OrphanStopper
from corelet.runtime.runners._pacing import Pacer
from corelet.runtime.runners._run_records import STARTED_RUNS
from corelet.runtime.runners._saved_allocs import ALLOCS, SavedAllocs, failed_state
from corelet.store import StoreError

# A group is failed once the agent has died this often in a row while it worked for that group.
MAX_CRASHES = 3

log = structlog.get_logger()


class Client:
    """Runs the allocations of a control plane. Cancelling it leaves their tasks running."""

    def __init__(self, context: Context, control: ControlPlane, blamed: Sequence[str] = ()) -> None:
        """`blamed` is what `watch_for_crashes` gives."""
        self._context, self._control, self._blamed = context, control, blamed
        self._runners: dict[str, AllocRunner] = {}
        self._allocs: dict[str, Allocation] = {}  # As last told, for each runner.
        self._broken: set[str] = set()  # Allocations that could not even be given a runner.
        self._quarantined: set[str] = set()  # Those that no hook or driver is to touch.
        self._leaving: set[str] = set()
        self._saved = SavedAllocs({}, {})
        self._pending: Sequence[Allocation] | None = None  # Kept, so that a fault does not lose it.
        self._has_desired = trio.Event()
        self._runner_ended = Changes()
        self._pacer = Pacer()

    @property
    def runners(self) -> Mapping[str, AllocRunner]:
        return self._runners

    async def serve(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        self._saved = await SavedAllocs.load(self._context.store)
        async with trio.open_nursery() as self._nursery:
            self._stopper = OrphanStopper(
                context=self._context,
                nursery=self._nursery,
                claimed_run_ids=self._claimed_run_ids,
                known_alloc_ids=self._known_alloc_ids,
            )
            own_run_ids = await self._stopper.keepers_run_ids() | self._context.cores.inventoried
            self._add_all(await self._load_most_urgent_first())
            self._stopper.stop_unclaimed(own_run_ids)  # Before any runner takes a step.
            start = self._nursery.start_soon
            start(self._pacer.serve, self._nursery)
            start(keep_running, "the search for runs with no record", self._stopper.serve)
            start(keep_running, "the forwarding of events about cpus", self._forward_cpu_events)
            task_status.started()
            await keep_running("the client", functools.partial(self._follow, own_run_ids))

    async def _load_most_urgent_first(self) -> list[Allocation]:
        allocs, running = await self._context.store.load(ALLOCS), frozenset[str]()
        if keeper := self._context.keeper:
            with contextlib.suppress(DriverError):
                running = await keeper.running_run_ids()
        return sorted(allocs.values(), key=lambda alloc: -self._saved.urgency(alloc, running))

    async def wait_restored(self) -> None:
        """Wait until the control plane has first said what should run."""
        await self._has_desired.wait()

    async def wait_empty(self) -> None:
        await self._has_desired.wait()
        while self._runners:
            await self._runner_ended.wait()
        await self._context.orphans.wait_none()

    def kill_all(self) -> None:
        for runner in self._runners.values():
            runner.kill()

    def live_run_ids(self) -> frozenset[str]:
        """List the runs that a driver must not reap, including orphans not yet stopped."""
        return self._claimed_run_ids() | self._stopper.run_ids

    def _claimed_run_ids(self) -> frozenset[str]:
        tasks = (task for runner in self._runners.values() for task in runner.tasks.values())
        return frozenset(task.run.id for task in tasks if task.run) | self._saved.run_ids()

    def _known_alloc_ids(self) -> frozenset[str]:
        return frozenset(self._runners.keys() | self._saved.tasks.keys()) - self._quarantined

    async def _forward_cpu_events(self) -> None:
        while True:
            event = await self._context.cores.next_event()
            if runner := self._runners.get(event.alloc_id):
                runner.report_cpu_event(event)

    async def _follow(self, own_run_ids: frozenset[str]) -> None:
        while True:
            if self._pending is None:
                self._pending = await self._control.next_desired()
            self._reconcile(self._pending)
            self._pending = None
            if not self._has_desired.is_set():
                self._saved.drop_all(self._context.store)
                self._context.cores.keep_only(self._runners)
                self._stopper.stop_unclaimed(own_run_ids)
                self._stopper.sweep()
                self._has_desired.set()

    def _reconcile(self, desired: Sequence[Allocation]) -> None:
        desired_ids = {alloc.id for alloc in desired}
        for alloc_id in self._broken - desired_ids:
            self._broken.remove(alloc_id)
            self._context.store.stage(ALLOCS, alloc_id, None)
        # Stops go first, so that a newcomer waits for their cores and is not refused.
        for alloc_id in self._runners.keys() - desired_ids - self._leaving:
            self._leaving.add(alloc_id)
            self._context.cores.expect_release(alloc_id)
            self._runners[alloc_id].destroy()
        for alloc in desired:
            if alloc.id in self._runners:
                self._update(alloc)
        is_known = self._runners.keys() | self._broken
        self._add_all([alloc for alloc in desired if alloc.id not in is_known], is_new=True)

    def _update(self, alloc: Allocation) -> None:
        known, runner = self._allocs[alloc.id], self._runners[alloc.id]
        self._allocs[alloc.id] = alloc
        if known is alloc or known == alloc:
            return
        try:
            self._context.store.stage(ALLOCS, alloc.id, alloc)
        except StoreError as error:
            runner.fail(str(error))
            return
        if alloc.desired_status != "run":
            self._context.cores.expect_release(alloc.id)
        runner.update(alloc)

    def _add_all(self, allocs: Sequence[Allocation], *, is_new: bool = False) -> None:
        self._allocs |= {alloc.id: alloc for alloc in allocs}
        for alloc in allocs:
            try:
                if is_new:
                    self._context.store.stage(ALLOCS, alloc.id, alloc)
                runner = self._make_runner(alloc, self._saved)
                self._pacer.add(functools.partial(self._supervise, runner))
            except Exception as error:
                log.exception("cannot take up an allocation", alloc_id=alloc.id)
                del self._allocs[alloc.id]
                self._broken.add(alloc.id)
                self._report_failed(alloc, f"internal error: {error!r}")

    def _count_crashes(self, alloc: Allocation) -> int:
        """Count the crashes blamed on any copy of the group, since copies take turns to crash."""
        blamed = filter(None, map(self._allocs.get, self._blamed))
        return [(copy.group_name, copy.job) for copy in blamed].count((alloc.group_name, alloc.job))

    def _make_runner(self, alloc: Allocation, saved: SavedAllocs) -> AllocRunner:
        context, crashes = self._context, self._count_crashes(alloc)
        why = (
            f"cannot run the allocation: the agent hung or died {crashes} times in a row while it "
            "worked for this group. Change the job to try again, and report this as a fault of "
            "corelet"
        )
        if crashes >= MAX_CRASHES:
            log.error(why, alloc=alloc.name, alloc_id=alloc.id)
            hooks = tuple(map(_OnlyCleanUp, context.alloc_hooks))
            context = attrs.evolve(context, alloc_hooks=hooks, task_hooks=())
        if crashes >= 2 * MAX_CRASHES:  # Even stopping it is fatal, so its processes are signalled.
            context = attrs.evolve(context, alloc_hooks=())
            self._quarantined.add(alloc.id)
            for task in saved.tasks.get(alloc.id, {}).values():
                if task.spec:
                    context.inventory.stage(STARTED_RUNS, task.spec.id, None)
            saved.record_as_failed(context.store, alloc, why, boot_id=context.boot_id)
        runner = AllocRunner(context, alloc, *saved.take(alloc.id), self._control.update_status)
        if crashes >= MAX_CRASHES and not runner.status.is_terminal:
            runner.fail(why)
        self._runners[alloc.id] = runner
        return runner

    async def _supervise(self, runner: AllocRunner, end_turn: Callable[[], None]) -> None:
        alloc_id = runner.setup.alloc.id
        blame(alloc_id)
        try:
            await runner.serve(end_turn)
        except Exception as error:
            log.exception("a fault in an allocation's runner", alloc_id=alloc_id)
            if not await self._adopt_and_fail(alloc_id, f"internal error: {error!r}"):
                return
        del self._runners[alloc_id], self._allocs[alloc_id]
        self._leaving.discard(alloc_id)
        self._context.store.stage(ALLOCS, alloc_id, None)
        self._runner_ended.announce()

    async def _adopt_and_fail(self, alloc_id: str, why: str) -> bool:
        """Adopt the allocation afresh, as after a crash, only to fail it."""
        try:
            with contextlib.suppress(StoreError):
                await self._context.store.flush()
            saved = await SavedAllocs.load(self._context.store)
            runner = self._make_runner(self._allocs[alloc_id], saved)
            runner.fail(why)
            if alloc_id in self._leaving:
                runner.destroy()
            await runner.serve()
        except Exception:
            log.exception("cannot stop the allocation, so it keeps its cores", alloc_id=alloc_id)
            self._report_failed(self._allocs[alloc_id], why)
            return False
        return True

    def _report_failed(self, alloc: Allocation, why: str) -> None:
        tasks = dict.fromkeys(alloc.resources, failed_state(why))
        try:
            self._control.update_status(
                AllocStatus(alloc_id=alloc.id, client_status="failed", tasks=tasks)
            )
        except Exception:
            log.exception("cannot report that an allocation has failed", alloc_id=alloc.id)


@attrs.frozen
class _OnlyCleanUp(AllocHook):
    _hook: AllocHook

    async def postrun(self, setup: AllocSetup) -> None:
        await self._hook.postrun(setup)

    async def destroy(self, setup: AllocSetup) -> None:
        await self._hook.destroy(setup)
