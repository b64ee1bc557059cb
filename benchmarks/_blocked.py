"""What jobs that cannot be placed cost the jobs that can."""

import statistics
import time
from collections.abc import Iterator

from benchmarks._agents import open_corelet, subject_of
from benchmarks._figures import Figure
from benchmarks._jobs import shell_task, submit
from benchmarks._processes import cpu_seconds
from benchmarks._sizes import Sizes
from integration.support.agent import Agent

_BLOCKED = 2000
_SMALL = 10
_MEMORY_MB = 1000
_AS_ALONE = 1.2
_SETTINGS = f"client {{\n memory_total_mb = {_MEMORY_MB}\n}}"


def blocked(sizes: Sizes) -> Iterator[Figure]:
    """A second agent, with no such jobs, takes turns with the first."""
    with open_corelet(config=_SETTINGS) as crowded, open_corelet(config=_SETTINGS) as alone:
        waiting = []
        for number in range(_BLOCKED):  # No two ask for the same.
            resources = {"CPU": 10, "MemoryMB": _MEMORY_MB + 1 + number}
            task = {**shell_task("raw_exec", "main", "true"), "Resources": resources}
            waiting.append(submit(crowded.address, [task]))
        rows = [(_small_cpu_ms(crowded), _small_cpu_ms(alone)) for _ in range(sizes.rounds)]
        if any(job.summary()["Queued"] != 1 for job in waiting[:: _BLOCKED // 20]):
            raise RuntimeError("a job that cannot be placed is not waiting")
    beside_ms, alone_ms = map(statistics.median, zip(*rows, strict=True))
    name = f"{_SMALL} allocations beside {_BLOCKED:,} blocked jobs, cpu, ms"
    yield Figure(name, beside_ms, alone_ms, "alone").within(_AS_ALONE)


def _small_cpu_ms(agent: Agent) -> float:
    """Each ends before the next begins, and so frees room that the waiting jobs might use."""
    pids, task = subject_of(agent).pids, shell_task("raw_exec", "main", "true")
    before_s = sum(cpu_seconds(pids).values())
    for _ in range(_SMALL):
        job = submit(agent.address, [task], kind="batch")
        time.sleep(0.15)  # So that few requests for its status are counted.
        job.wait("Complete")
    time.sleep(0.15)
    return 1000 * (sum(cpu_seconds(pids).values()) - before_s)
