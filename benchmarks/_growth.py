"""corelet beside itself: with ten times the tasks, and with a long past."""

import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

from benchmarks._agents import open_corelet, subject_of
from benchmarks._figures import Figure
from benchmarks._jobs import Job, fetch, quiet_task, running, shell_task, submit, until
from benchmarks._processes import agent_processes, cpu_seconds, process_table, pss_mib, task_shells
from benchmarks._sizes import Sizes
from benchmarks._starts import first_instruction_ms
from benchmarks._weight import Footprint, all_started_s
from integration.support.agent import Agent

# The tasks ask for more than a small host has, and use next to nothing.
_ROOMY = "client {\n cpu_total_compute = 1000000\n memory_total_mb = 1000000\n}"
_MOST_MIB = 100
_RESTART_S = 2
_KILLED_MEANWHILE = 10
_AS_NEW = 1.1
_BATCH = 100
_REQUESTS = 200


def growth(sizes: Sizes) -> Iterator[Figure]:
    task, many = [quiet_task("exec")], f"{sizes.many_tasks:,} tasks"
    with open_corelet() as agent, running(agent.address, task, count=sizes.tasks) as job:
        few_ms = 1000 * all_started_s(job) / job.count
    with (
        open_corelet(config=_ROOMY) as agent,
        running(agent.address, task, count=sizes.many_tasks) as job,
    ):
        many_ms = 1000 * all_started_s(job) / job.count
        yield Figure(f"{many}, time per start, ms", many_ms, few_ms, f"at {sizes.tasks}").within(2)
        time.sleep(sizes.window_s)
        footprint = Footprint.of(subject_of(agent), sizes.window_s)
        yield Figure(f"{many}, memory (PSS), MiB", footprint.pss_mib).under(_MOST_MIB)
        yield Figure(f"{many}, cpu, % of one", footprint.cpu_percent)
        restart_s = _restart_s(agent, job)
        yield Figure(f"{many}, restart to the true state, s", restart_s).under(_RESTART_S)
        time.sleep(sizes.window_s)
        pids = agent_processes(subject_of(agent).pids)
        assert agent.process
        (used_s,) = cpu_seconds([agent.process.pid]).values()
        yield Figure("  the new agent's cpu until all are adopted, s", used_s)
        yield Figure("  memory (PSS) after it, MiB", pss_mib(pids))


def _restart_s(agent: Agent, job: Job) -> float:
    """Some tasks die while there is no agent, so the saved state is not the true one."""
    agent.kill()
    newest_first = sorted(task_shells(process_table()), reverse=True)
    killed = newest_first[:: max(job.count // _KILLED_MEANWHILE, 1)]
    for pid in killed:
        os.kill(pid, signal.SIGKILL)

    def is_true() -> bool:
        summary = job.summary()
        return (summary["Running"], summary["Failed"]) == (job.count - len(killed), len(killed))

    began = time.monotonic()
    agent.start()
    until(is_true)
    return time.monotonic() - began


def history(sizes: Sizes) -> Iterator[Figure]:
    """A second agent, which has run one batch, stands for the first when it was new."""
    with open_corelet() as old, open_corelet() as new:
        batches = max(sizes.finished // _BATCH, 1)
        past = f"After {batches * _BATCH:,} allocations"
        _finish_batches(new, 1)
        _finish_batches(old, batches // 2)
        halfway_mib = _memory_mib(old)
        _finish_batches(old, batches - batches // 2)
        old_mib = _memory_mib(old)
        yield Figure(f"{past}, memory (PSS), MiB", old_mib, _memory_mib(new), "new").within(_AS_NEW)
        yield Figure("  the same", old_mib, halfway_mib, "halfway")

        with (
            running(old.address, [quiet_task("exec")]) as old_job,
            running(new.address, [quiet_task("exec")]) as new_job,
        ):
            jobs = {old.address: old_job, new.address: new_job}
            for job in jobs.values():
                job.wait("Running")
            reads = _in_turns(lambda address: _status_ms(jobs[address]), list(jobs), _REQUESTS)
        yield Figure(f"{past}, a job's status, ms", *reads, "new").within(_AS_NEW)
        starts = _in_turns(lambda one: first_instruction_ms(one, "exec"), list(jobs), sizes.runs)
        yield Figure(f"{past}, submit to start, ms", *starts, "new").within(_AS_NEW)


def _finish_batches(agent: Agent, batches: int) -> None:
    for _ in range(batches):
        task = shell_task("raw_exec", "main", "true")
        submit(agent.address, [task], kind="batch", count=_BATCH).wait("Complete")


def _memory_mib(agent: Agent) -> float:
    return pss_mib(agent_processes(subject_of(agent).pids))


def _status_ms(job: Job) -> float:
    """What `nomad job status` asks for."""
    began = time.monotonic()
    for part in ("", "/allocations", "/evaluations", "/deployment", "/summary"):
        fetch(f"{job.address}/v1/job/{job.id}{part}")
    return 1000 * (time.monotonic() - began)


def _in_turns(
    sample: Callable[[str], float], addresses: Sequence[str], runs: int
) -> tuple[float, float]:
    rows = [[sample(address) for address in addresses] for _ in range(runs)]
    first, second = map(statistics.median, zip(*rows, strict=True))
    return first, second
