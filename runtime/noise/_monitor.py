"""The meters, the watch and the survey, as the API uses them."""

import time
from collections.abc import Callable, Collection, Mapping

import trio

from corelet.cgroupslib import CpuSet
from corelet.runtime.cores._manager import CpuManager
from corelet.runtime.cores._reports import CpuEvent
from corelet.runtime.cores._state import RunBlocking
from corelet.runtime.noise._intrusions import IntrusionWatch
from corelet.runtime.noise._meter import CpuMeter, TaskWaits, WaitMeter
from corelet.runtime.noise._shares import CpuTime
from corelet.runtime.noise._survey import Survey, survey


class NoiseMonitor:
    """Only `intrusions.serve` reads anything unasked."""

    def __init__(
        self, cores: CpuManager, blocking: RunBlocking, tell: Callable[[CpuEvent], None]
    ) -> None:
        self._cores, self._blocking = cores, blocking
        self.cpus, self._waits = CpuMeter(cores, blocking), WaitMeter(cores, blocking)
        self.intrusions = IntrusionWatch(self.cpus, tell)
        self._surveying = trio.Lock()  # Each survey reads every thread of the host.

    async def measure(
        self, run_ids: Collection[str]
    ) -> tuple[Mapping[int, CpuTime], Mapping[str, TaskWaits]]:
        """Give the percents of each reserved cpu, and the waits of these runs."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.cpus.percents)  # So that the two wait for samples together.
            waits = await self._waits.read(run_ids)
        return await self.cpus.percents(), waits

    async def survey(self, cpus: CpuSet, length_s: float) -> Survey:
        if not cpus:
            return Survey(began_ns=time.time_ns(), length_s=0, cpus={})
        async with self._surveying:
            return await survey(self._cores, self.cpus, self._blocking, cpus, length_s)
