"""Stands in for a driver that cannot take its task back, so that the task keeps its cores."""

import contextlib
import os
from signal import Signals

import trio

from corelet.drivers import (
    Capabilities,
    Driver,
    DriverError,
    ExitResult,
    Fingerprint,
    Keeper,
    Started,
    TaskRun,
)
from corelet.runtime._cores import Cores


class UnclaimedDriver(Driver[None, None]):
    capabilities = Capabilities(stop_signal=Signals.SIGTERM)

    def __init__(self, cores: Cores, keeper: Keeper | None) -> None:
        self._cores, self._keeper = cores, keeper

    async def fingerprint(self) -> Fingerprint:
        return Fingerprint(healthy=False, reason="it only watches tasks that are running")

    async def start(self, run: TaskRun[None]) -> Started:
        raise DriverError("cannot start the task: its driver is missing")

    async def recover(self, run: TaskRun[None]) -> Started | None:
        is_known = await self._pids(run) or (self._keeper and await self._keeper.find(run))
        return Started(None) if is_known else None

    async def wait(self, run: TaskRun[None]) -> ExitResult:
        while pids := await self._pids(run):
            with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as stack:
                process = os.pidfd_open(pids[0])
                stack.callback(os.close, process)
                await trio.lowlevel.wait_readable(process)
        if self._keeper and (result := await self._keeper.wait(run)).exit_code is not None:
            return result
        return ExitResult(exit_code=None, message="its driver was not there to see it end")

    async def stop(self, run: TaskRun[None], signal: Signals) -> None:
        for pid in await self._pids(run):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal)

    async def destroy(self, run: TaskRun[None]) -> None:
        await self._cores.kill(run.cgroup)
        if self._keeper:
            await self._keeper.forget(run)

    async def _pids(self, run: TaskRun[None]) -> list[int]:
        return await self._cores.blocking(self._cores.partitions.pids, run.cgroup)
