"""Carries out the steps of a resize, which `cgroupslib.begin_resize` describes."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Literal

import attrs

from corelet.cgroupslib import (
    CgroupError,
    CpuAssignment,
    Limits,
    ResizeRequest,
    Shortage,
    begin_resize,
    with_transit_taken,
    without_transit,
)
from corelet.concurrency import CallQueue
from corelet.runtime.cores._resize_steps import ResizeSteps
from corelet.runtime.cores._state import CpuManagerState
from corelet.store import StoreError


@attrs.frozen(kw_only=True)
class Resizes:
    """The part of `CpuManager` that resizes. Each call may be repeated after a failure or a crash.

    It runs in the caller's task, since it waits for drivers. The actor takes each step.
    """

    _state: CpuManagerState
    _steps: ResizeSteps
    _calls: CallQueue
    _move_neighbours_away: Callable[[], Awaitable[None]]
    _widen_neighbours: Callable[[], Awaitable[object]]

    async def set_cpus(self, request: ResizeRequest) -> None:
        """Give each task its count of cpus. Raises `CgroupError` or `StoreError`."""
        alloc_id = request.alloc_id
        await self._finish_narrowing(alloc_id)  # An earlier try may have been cut short.
        while step := await self._calls.call(self._begin, request):
            await (self._grow if step == "grow" else self._finish_narrowing)(alloc_id)

    async def check_memory(self, run_id: str, limits: Limits) -> None:
        """Raise `CgroupError` if the run uses more memory than these limits would allow."""
        await self._steps.check_memory(run_id, limits)

    async def set_limits(self, run_id: str, limits: Limits) -> None:
        await self._calls.call(self._steps.set_limits, run_id, limits)

    async def _grow(self, alloc_id: str) -> None:
        try:
            await self._calls.call(self._state.apply_or_raise)
            await self._move_neighbours_away()
            await self._calls.call(self._step, alloc_id, with_transit_taken)
        except (CgroupError, StoreError):
            with contextlib.suppress(StoreError):
                await self._release_transit(alloc_id)
            raise
        await self._move_owners(alloc_id)
        await self._calls.call(self._steps.widen_owners, alloc_id)

    async def _finish_narrowing(self, alloc_id: str) -> None:
        await self._move_owners(alloc_id)
        if (assignment := self._assignment(alloc_id)) and assignment.in_transit:
            await self._release_transit(alloc_id)

    async def _release_transit(self, alloc_id: str) -> None:
        await self._calls.call(self._step, alloc_id, without_transit)
        await self._widen_neighbours()
        await self._calls.call(self._state.serve_waiters)

    async def _move_owners(self, alloc_id: str) -> None:
        """Put the allocation's runs on the ledger's cpus, as read back or as their drivers say."""
        await self._calls.call(self._state.apply_or_raise)
        runs = [run.id for run in self._state.run_cgroups.values() if run.alloc_id == alloc_id]
        for error in await self._state.affinity_owners.repin_all(only=runs):
            raise error

    def _assignment(self, alloc_id: str) -> CpuAssignment | None:
        return self._state.ledger.assignments.get(alloc_id)

    async def _begin(self, request: ResizeRequest) -> Literal["grow", "shrink"] | None:
        old = self._assignment(request.alloc_id)
        if old is None or (old.missing_cpus and request.is_met_by(old)):
            return None
        new = begin_resize(self._state.ledger_for_decisions(), request)
        if isinstance(new, Shortage):
            raise CgroupError(new.message)
        await self._steps.change(new)  # Even with the same cpus, its bound memory may differ.
        if not new.in_transit:
            return None
        await self._state.reapply()
        return "grow" if new.cpus == old.cpus else "shrink"

    async def _step(self, alloc_id: str, step: Callable[[CpuAssignment], CpuAssignment]) -> None:
        """Save and apply in one call, or an audit in between would blame an outside change."""
        if old := self._assignment(alloc_id):
            await self._steps.change(step(old))
            await self._state.reapply()
