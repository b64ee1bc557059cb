"""Stands in for a driver that cannot take its task back, so that the task keeps its cores."""

import contextlib
import os
from signal import Signals

import trio

from corelet.cgroupslib import TaskCgroup, pidfd_open
from corelet.drivers import (
    Capabilities,
    Driver,
    DriverError,
    ExitResult,
    Fingerprint,
    Keeper,
    NoConfig,
    Started,
    TaskRun,
)
from corelet.runtime.cores._manager import CpuManager

_UNSEEN_PAUSE_S = 0.1  # After a process that was gone at once, so that short ones cause no spin.


class FallbackDriver(Driver[NoConfig, NoConfig]):
    """Watches and stops a task through its cgroup and the keeper. It starts none."""

    task_config = NoConfig
    capabilities = Capabilities(stop_signal=Signals.SIGTERM)

    def __init__(self, cores: CpuManager, keeper: Keeper | None) -> None:
        self._cores, self._keeper = cores, keeper

    async def fingerprint(self) -> Fingerprint:
        return Fingerprint(healthy=False, reason="it only watches tasks that are running")

    async def start(self, run: TaskRun[NoConfig]) -> Started:
        raise DriverError("cannot start the task: its driver is missing")

    async def recover(self, run: TaskRun[NoConfig]) -> Started | None:
        is_known = await _pids(self._cores, run.cgroup) or (
            self._keeper and await self._keeper.find(run)
        )
        return Started(None) if is_known else None

    async def wait(self, run: TaskRun[NoConfig]) -> ExitResult:
        await wait_empty(self._cores, run.cgroup)
        if self._keeper and (result := await self._keeper.wait(run)).exit_code is not None:
            return result
        return ExitResult(exit_code=None, message="its driver was not there to see it end")

    async def stop(self, run: TaskRun[NoConfig], signal: Signals) -> None:
        await signal_all(self._cores, run.cgroup, signal)

    async def destroy(self, run: TaskRun[NoConfig]) -> None:
        await self._cores.kill(run.cgroup)
        if self._keeper:
            await self._keeper.forget(run)


async def signal_all(cores: CpuManager, cgroup: TaskCgroup, signal: Signals) -> None:
    for pid in await _pids(cores, cgroup):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal)


async def wait_empty(cores: CpuManager, cgroup: TaskCgroup) -> None:
    while pids := await _pids(cores, cgroup):
        try:
            process = pidfd_open(pids[0])
        except ProcessLookupError:
            await trio.sleep(_UNSEEN_PAUSE_S)
            continue
        try:
            await trio.lowlevel.wait_readable(process)
        finally:
            os.close(process)


async def _pids(cores: CpuManager, cgroup: TaskCgroup) -> list[int]:
    return await cores.blocking(cores.partitions.pids, cgroup)
