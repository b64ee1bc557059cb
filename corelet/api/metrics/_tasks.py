"""The metrics of each task."""

import re
from collections.abc import Iterator, Mapping, Sequence

from corelet.api.metrics._client import Allocations
from corelet.api.metrics._samples import Labels, Sample
from corelet.model import Allocation, Job, TaskResources, TaskState
from corelet.runtime.operations import TaskUsage, TaskWaits

_MB = 2**20
_NOMAD = "nomad.client.allocs"


class OomKills:
    """Counts each task's kills for memory. A task keeps only ten events, so this remembers."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], tuple[int, int]] = {}  # The count, and the last time.

    def count(self, allocations: Allocations) -> Mapping[tuple[str, str], int]:
        seen = {}
        for alloc, status in allocations:
            for task, state in status.tasks.items():
                count, last_ns = self._seen.get((alloc.id, task), (0, 0))
                for event in state.events:
                    if event.time_ns > last_ns and event.details.get("oom_killed") == "true":
                        count, last_ns = count + 1, event.time_ns
                seen[alloc.id, task] = count, last_ns
        self._seen = seen
        return {key: count for key, (count, _) in seen.items()}


def child_labels(job: Job) -> Labels:
    """Give the labels by which the launches of one parent are summed."""
    if not job.parent_id:
        return {}
    kind, _, launch = job.id.removeprefix(f"{job.parent_id}/").partition("-")
    own = {f"{kind}_id": launch} if kind in ("dispatch", "periodic") else {}
    return {"parent_id": job.parent_id, **own}


def task_labels(alloc: Allocation, task: str) -> Labels:
    """Give the labels of corelet's own metrics of a task."""
    return {
        "namespace": alloc.job.namespace,
        "job": alloc.job.id,
        "task_group": alloc.group_name,
        "task": task,
        "alloc_id": alloc.id,
    }


def own_task_samples(labels: Labels, state: TaskState, usage: TaskUsage | None) -> Iterator[Sample]:
    yield Sample("corelet.task.restarts_total", state.restarts, labels, True, "Restarts.")
    if usage:
        for mode, ns in (("user", usage.counters.user_ns), ("system", usage.counters.system_ns)):
            own, text = {**labels, "mode": mode}, "Cpu time of this run."
            yield Sample("corelet.task.cpu_seconds_total", ns / 1e9, own, True, text)
        throttled_s, text = usage.counters.throttled_ns / 1e9, "Time held back by a cpu quota."
        yield Sample("corelet.task.throttled_seconds_total", throttled_s, labels, True, text)
        yield from _wait_samples(labels, usage.waits) if usage.waits else ()


def _wait_samples(labels: Labels, waits: TaskWaits) -> Iterator[Sample]:
    if times := waits.times:
        for name, value, text in (
            ("runqueue_wait_seconds", times.wait_ns / 1e9, "Time ready to run, with no cpu."),
            ("timeslices", times.timeslices, "Times that a thread was given a cpu."),
            ("involuntary_switches", times.involuntary_switches, "Times that one was taken."),
        ):
            yield Sample(f"corelet.task.{name}_total", value, labels, True, text)
    for resource, seconds in waits.pressure_s.items():
        own, text = {**labels, "resource": resource}, "Time in which some thread was stalled."
        yield Sample("corelet.task.pressure_seconds_total", seconds, own, True, text)


def nomad_task_labels(alloc: Allocation, task: str, meta_keys: Sequence[str]) -> Labels:
    own = next(entry for entry in alloc.group.tasks if entry.name == task)
    meta = {**alloc.job.meta, **alloc.group.meta, **own.meta}
    return {
        **{re.sub(r"^\d|\W", "_", key, flags=re.A): meta[key] for key in meta_keys if key in meta},
        **task_labels(alloc, task),
        **child_labels(alloc.job),
        "job": alloc.job.name,
    }


def state_samples(labels: Labels, state: TaskState, oom_kills: int) -> Iterator[Sample]:
    """Give the counters of what has happened to a task. Zero is served, so that alerts see a 1."""
    is_dead = state.state == "dead"
    is_between_runs = state.last_restart_ns > state.started_at_ns
    for name, count in {
        "running": state.restarts + (bool(state.started_at_ns) and not is_between_runs),
        "restart": state.restarts,
        "complete": int(is_dead and not state.failed),
        "failed": int(is_dead and state.failed),
        "oom_killed": oom_kills,
    }.items():
        yield Sample(f"{_NOMAD}.{name}", count, labels, is_counter=True)


def usage_samples(
    labels: Labels, usage: TaskUsage, given: TaskResources, mhz_per_cpu: float
) -> Iterator[Sample]:
    counters = usage.counters
    for name, value in {
        "cpu.allocated": given.cpu_mhz,
        "cpu.user": usage.user_percent,
        "cpu.system": usage.system_percent,
        "cpu.total_percent": usage.user_percent + usage.system_percent,
        "cpu.total_ticks": usage.mhz,
        "cpu.throttled_periods": counters.throttled_periods,
        "cpu.throttled_time": counters.throttled_ns,
        "memory.allocated": given.memory_mb * _MB,
        "memory.usage": counters.memory_bytes,
        "memory.max_usage": counters.peak_bytes,
        "memory.rss": counters.rss_bytes,
        "memory.cache": counters.cache_bytes,
        "memory.swap": counters.swap_bytes,
        **({"memory.max_allocated": given.memory_max_mb * _MB} if given.memory_max_mb > 0 else {}),
    }.items():
        yield Sample(f"{_NOMAD}.{name}", value, labels)
    ticks = (counters.user_ns + counters.system_ns) / 1e9 * mhz_per_cpu
    yield Sample(f"{_NOMAD}.cpu.total_ticks_count", ticks, labels, is_counter=True)
