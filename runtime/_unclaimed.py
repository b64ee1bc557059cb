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
    Started,
    TaskRun,
)
from corelet.runtime._cores import Cores


class UnclaimedDriver(Driver[None, None]):
    capabilities = Capabilities(stop_signal=Signals.SIGTERM)

    def __init__(self, cores: Cores) -> None:
        self._cores = cores

    async def fingerprint(self) -> Fingerprint:
        return Fingerprint(healthy=False, reason="it only watches tasks that are running")

    async def start(self, run: TaskRun[None]) -> Started:
        raise DriverError("cannot start the task: its driver is missing")

    async def recover(self, run: TaskRun[None]) -> Started | None:
        return Started(None) if await self._pids(run) else None

    async def wait(self, run: TaskRun[None]) -> ExitResult:
        while pids := await self._pids(run):
            with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as stack:
                process = os.pidfd_open(pids[0])
                stack.callback(os.close, process)
                await trio.lowlevel.wait_readable(process)
        return ExitResult(exit_code=None, message="its driver was not there to see it end")

    async def stop(self, run: TaskRun[None], signal: Signals) -> None:
        for pid in await self._pids(run):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal)

    async def destroy(self, run: TaskRun[None]) -> None:
        await self._cores.kill(run.cgroup)

    async def _pids(self, run: TaskRun[None]) -> list[int]:
        return await self._cores.blocking(self._cores.partitions.pids, run.cgroup)
