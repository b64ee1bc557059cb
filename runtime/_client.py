"""The actor that owns the allocation runners, and keeps them in step with the control plane."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs
import structlog
import trio

from corelet.model import Allocation, AllocStatus, EventType, TaskEvent, TaskState
from corelet.runtime._alloc_runner import AllocRecord, AllocRunner
from corelet.runtime._context import Context, ControlPlane
from corelet.runtime._run import RunSpec, run_id_of, task_key
from corelet.runtime._store import Store, StoreError
from corelet.runtime._task_runner import SavedTask
from corelet.runtime._task_state import TaskRecord

log = structlog.get_logger()


@attrs.frozen
class _Saved:
    progress: dict[str, AllocRecord]
    tasks: dict[str, dict[str, SavedTask]]  # By allocation, then by task.

    @classmethod
    async def load(cls, store: Store) -> "_Saved":
        records = await store.load("task", TaskRecord)
        specs = await store.load("run", RunSpec)
        tasks: dict[str, dict[str, SavedTask]] = defaultdict(dict)
        for key in records.keys() | specs.keys():
            alloc_id, _, name = key.partition("/")
            tasks[alloc_id][name] = SavedTask(records.get(key), specs.get(key))
        return cls(await store.load("progress", AllocRecord), dict(tasks))


class Client:
    """Cancelling it leaves the tasks running, for the next client to adopt."""

    def __init__(self, context: Context, control: ControlPlane) -> None:
        self._context, self._control = context, control
        self._runners: dict[str, AllocRunner] = {}
        self._allocs: dict[str, Allocation] = {}  # As last told, for each runner.
        self._leaving: set[str] = set()
        self._has_desired = trio.Event()
        self._runner_ended = trio.Event()

    @property
    def runners(self) -> Mapping[str, AllocRunner]:
        return self._runners

    async def serve(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        store = self._context.store
        saved = await _Saved.load(store)
        async with trio.open_nursery() as self._nursery:
            for alloc in (await store.load("alloc", Allocation)).values():
                self._add(alloc, saved)
            self._nursery.start_soon(self._pass_on_notices)
            task_status.started()
            while True:
                self._reconcile(await self._control.next_desired(), saved)
                if not self._has_desired.is_set():
                    self._drop_unclaimed(saved)
                    self._has_desired.set()

    async def wait_restored(self) -> None:
        """Until the control plane has first said what should run."""
        await self._has_desired.wait()

    async def wait_empty(self) -> None:
        await self._has_desired.wait()
        while self._runners:
            await self._runner_ended.wait()

    def kill_all(self) -> None:
        for runner in self._runners.values():
            runner.kill()

    def live_run_ids(self) -> frozenset[str]:
        return frozenset(
            run_id_of(runner.setup.alloc, task.task, task.record.run_number)
            for runner in self._runners.values()
            for task in runner.tasks.values()
        )

    async def _pass_on_notices(self) -> None:
        while True:
            notice = await self._context.cores.next_notice()
            if runner := self._runners.get(notice.alloc_id):
                runner.hear(notice)

    def _reconcile(self, desired: Sequence[Allocation], saved: _Saved) -> None:
        # Stops go first, so that a newcomer waits for their cores and is not refused.
        for alloc_id in self._runners.keys() - {alloc.id for alloc in desired} - self._leaving:
            self._leaving.add(alloc_id)
            self._context.cores.expect_release(alloc_id)
            self._runners[alloc_id].destroy()
        for alloc in desired:
            known = self._allocs.get(alloc.id, alloc)
            if known is not alloc and known != alloc:
                self._context.store.stage("alloc", alloc.id, alloc)
                if alloc.desired_status != "run":
                    self._context.cores.expect_release(alloc.id)
                self._runners[alloc.id].update(alloc)
            if alloc.id in self._allocs:
                self._allocs[alloc.id] = alloc
        for alloc in desired:
            if alloc.id not in self._runners:
                self._context.store.stage("alloc", alloc.id, alloc)
                self._add(alloc, saved)

    def _drop_unclaimed(self, saved: _Saved) -> None:
        """Forget the records whose allocation's own was lost, and that nobody has asked for."""
        store = self._context.store
        for alloc_id in saved.progress:
            store.stage("progress", alloc_id, None)
        for alloc_id, tasks in saved.tasks.items():
            for name in tasks:
                store.stage("task", task_key(alloc_id, name), None)
                store.stage("run", task_key(alloc_id, name), None)
        self._context.cores.keep_only(self._runners)

    def _add(self, alloc: Allocation, saved: _Saved) -> None:
        self._allocs[alloc.id] = alloc
        self._nursery.start_soon(self._supervise, self._make_runner(alloc, saved))

    def _make_runner(self, alloc: Allocation, saved: _Saved) -> AllocRunner:
        record, tasks = saved.progress.pop(alloc.id, None), saved.tasks.pop(alloc.id, {})
        runner = AllocRunner(self._context, alloc, record, tasks, self._control.update_status)
        self._runners[alloc.id] = runner
        return runner

    async def _supervise(self, runner: AllocRunner) -> None:
        alloc_id = runner.setup.alloc.id
        try:
            await runner.serve()
        except Exception as error:
            log.exception("a fault in an allocation's runner", alloc_id=alloc_id)
            if not await self._wind_down(alloc_id, f"internal error: {error!r}"):
                return
        del self._runners[alloc_id], self._allocs[alloc_id]
        self._leaving.discard(alloc_id)
        self._context.store.stage("alloc", alloc_id, None)
        self._runner_ended.set()
        self._runner_ended = trio.Event()

    async def _wind_down(self, alloc_id: str, why: str) -> bool:
        """Adopt the allocation afresh, as after a crash, only to fail it."""
        try:
            with contextlib.suppress(StoreError):
                await self._context.store.flush()
            saved = await _Saved.load(self._context.store)
            runner = self._make_runner(self._allocs[alloc_id], saved)
            runner.fail(why)
            if alloc_id in self._leaving:
                runner.destroy()
            await runner.serve()
        except Exception:
            log.exception("cannot stop the allocation, so it keeps its cores", alloc_id=alloc_id)
            self._control.update_status(_failed(self._allocs[alloc_id], why))
            return False
        return True


def _failed(alloc: Allocation, why: str) -> AllocStatus:
    event = TaskEvent(
        type=EventType.SETUP_FAILURE, time_ns=time.time_ns(), message=why, fails_task=True
    )
    state = TaskState(state="dead", failed=True, events=(event,))
    tasks = {task.name: state for task in alloc.group.tasks}
    return AllocStatus(alloc_id=alloc.id, client_status="failed", tasks=tasks)
