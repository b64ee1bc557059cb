"""Tasks that have no cgroup, so that their drivers must move them when their cpus change."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection

import attrs
import trio

from corelet.cgroupslib import CgroupError

Repin = Callable[[], Awaitable[None]]  # Moves a task to whichever cpus it has by then.


@attrs.define(eq=False)
class AffinityOnlyTasks:
    """The runs of one partition that have no cgroup, each with the means to move it."""

    # The lock is held while the task starts, so that a move waits for the start and cannot miss it.
    _by_run: dict[str, tuple[Repin, trio.Lock]] = attrs.Factory(dict)
    _expected: dict[str, trio.Event] = attrs.Factory(dict)

    def __bool__(self) -> bool:
        return bool(self._by_run)

    def expect(self, run_id: str) -> None:
        """Note an earlier agent's run, which nothing can move until it has been adopted."""
        self._expected[run_id] = trio.Event()

    async def wait_none_expected(self) -> None:
        for adopted in list(self._expected.values()):
            await adopted.wait()

    @contextlib.asynccontextmanager
    async def joining(self, run_id: str, repin: Repin) -> AsyncIterator[None]:
        self._stop_expecting(run_id)
        self._by_run[run_id] = repin, (lock := trio.Lock())
        async with lock:
            yield

    def leave(self, run_id: str) -> None:
        self._stop_expecting(run_id)
        self._by_run.pop(run_id, None)

    def _stop_expecting(self, run_id: str) -> None:
        if run_id in self._expected:
            self._expected.pop(run_id).set()

    async def repin_all(self, only: Collection[str] | None = None) -> list[CgroupError]:
        """Move every run, or `only` these, and give the errors of those that did not move."""
        errors = []

        async def move(repin: Repin, lock: trio.Lock) -> None:
            async with lock:
                try:
                    await repin()
                except CgroupError as error:
                    errors.append(error)

        async with trio.open_nursery() as nursery:
            for run_id, (repin, lock) in self._by_run.items():
                if only is None or run_id in only:
                    nursery.start_soon(move, repin, lock)
        return errors
