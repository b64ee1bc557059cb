"""What an earlier agent saved of its allocations' progress, for their runners to take up."""

import time
from collections import defaultdict
from collections.abc import Container

import attrs

from corelet.model import Allocation, EventType, TaskEvent, TaskState
from corelet.runtime.runners._alloc_state import PROGRESS, AllocProgress
from corelet.runtime.runners._run_records import RUNS, task_key
from corelet.runtime.runners._task_runner import SavedTask
from corelet.runtime.runners._task_state import TASKS, TaskRecord
from corelet.store import Kind, Store
from corelet.terminal import well_formed

ALLOCS = Kind("alloc", Allocation)


@attrs.frozen
class SavedAllocs:
    """The saved records that no runner has taken yet."""

    progress: dict[str, AllocProgress]
    tasks: dict[str, dict[str, SavedTask]]  # By allocation, then by task.

    @classmethod
    async def load(cls, store: Store) -> "SavedAllocs":
        records = await store.load(TASKS)
        specs = await store.load(RUNS)
        tasks: dict[str, dict[str, SavedTask]] = defaultdict(dict)
        for key in records.keys() | specs.keys():
            alloc_id, _, name = key.partition("/")
            tasks[alloc_id][name] = SavedTask(records.get(key), specs.get(key))
        return cls(await store.load(PROGRESS), dict(tasks))

    def take(self, alloc_id: str) -> tuple[AllocProgress | None, dict[str, SavedTask]]:
        return self.progress.pop(alloc_id, None), self.tasks.pop(alloc_id, {})

    def run_ids(self) -> set[str]:
        specs = (task.spec for tasks in self.tasks.values() for task in tasks.values())
        return {spec.id for spec in specs if spec}

    def urgency(self, alloc: Allocation, running_run_ids: Container[str]) -> int:
        """Rank an allocation by how likely it is that its saved status is no longer true."""
        if (progress := self.progress.get(alloc.id)) and progress.is_over:
            return 0
        specs = [task.spec for task in self.tasks.get(alloc.id, {}).values() if task.spec]
        return 1 if specs and all(spec.id in running_run_ids for spec in specs) else 2

    def drop_all(self, store: Store) -> None:
        """Delete the records that are left, whose allocation is neither saved nor desired."""
        for alloc_id in self.progress.keys() | self.tasks.keys():
            store.stage(PROGRESS, alloc_id, None)
            for name in self.take(alloc_id)[1]:
                store.stage(TASKS, task_key(alloc_id, name), None)
                store.stage(RUNS, task_key(alloc_id, name), None)

    def record_as_failed(self, store: Store, alloc: Allocation, why: str, *, boot_id: str) -> None:
        """Record the allocation as failed and over, which leaves its runs to be orphans."""
        dead = TaskRecord(phase="dead", state=failed_state(why))
        self.tasks[alloc.id] = {task.name: SavedTask(dead) for task in alloc.group.tasks}
        self.progress[alloc.id] = AllocProgress(boot_id=boot_id, hook_failed=True, is_over=True)
        store.stage(PROGRESS, alloc.id, self.progress[alloc.id])
        for name in self.tasks[alloc.id]:
            store.stage(TASKS, task_key(alloc.id, name), dead)
            store.stage(RUNS, task_key(alloc.id, name), None)


def failed_state(why: str) -> TaskState:
    event = TaskEvent(
        type=EventType.SETUP_FAILURE,
        time_ns=time.time_ns(),
        message=well_formed(why),
        fails_task=True,
    )
    return TaskState(state="dead", failed=True, events=(event,))
