"""What an agent costs when idle, and with many quiet `exec` tasks."""

import time
from collections.abc import Iterator
from fractions import Fraction

import attrs

from benchmarks._agents import Subject, under_both
from benchmarks._figures import Figure
from benchmarks._jobs import Job, quiet_task, running
from benchmarks._processes import agent_processes, cpu_percent, pss_mib
from benchmarks._sizes import Sizes


@attrs.frozen
class Footprint:
    cpu_percent: float
    pss_mib: float

    @classmethod
    def of(cls, agent: Subject, window_s: float) -> "Footprint":
        pids = agent_processes(agent.pids)
        return cls(cpu_percent(pids, window_s), pss_mib(pids))


@attrs.frozen
class _Weight:
    idle: Footprint
    loaded: Footprint
    started_s: float
    stopped_s: float


def weight(sizes: Sizes) -> Iterator[Figure]:
    def measure(agent: Subject) -> _Weight:
        idle = Footprint.of(agent, sizes.window_s)
        with running(agent.address, [quiet_task("exec")], count=sizes.tasks) as job:
            started_s = all_started_s(job)
            time.sleep(sizes.window_s)  # For the deployment to finish.
            return _Weight(idle, Footprint.of(agent, sizes.window_s), started_s, job.stop())

    theirs, ours = under_both(measure)
    tasks = f"{sizes.tasks} tasks"
    started = Figure(f"{tasks}, all started, s", ours.started_s, theirs.started_s)
    yield started.within(Fraction(1, 20))
    yield Figure(f"{tasks}, all stopped, s", ours.stopped_s, theirs.stopped_s)
    idle = Figure("Memory (PSS), idle, MiB", ours.idle.pss_mib, theirs.idle.pss_mib)
    yield idle.within(Fraction(1, 2))
    loaded = Figure(f"Memory (PSS), {tasks}, MiB", ours.loaded.pss_mib, theirs.loaded.pss_mib)
    yield loaded.within(Fraction(1, 85))
    yield Figure("Cpu, idle, % of one", ours.idle.cpu_percent, theirs.idle.cpu_percent)
    cpu = Figure(f"Cpu, {tasks}, % of one", ours.loaded.cpu_percent, theirs.loaded.cpu_percent)
    yield cpu.within(Fraction(1, 100))


def all_started_s(job: Job) -> float:
    job.wait("Running")
    return job.stamped_at("main") - job.submitted_at
