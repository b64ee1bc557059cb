"""Prometheus metrics, under Nomad's name wherever Nomad has the same one. Imported on first use."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import get_args

import attrs
import trio
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from corelet.cgroupslib import Split
from corelet.model import Allocation, AllocStatus, ClientStatus
from corelet.runtime.operations import Operations, TaskUsage

_TASK_LABELS = ("namespace", "job", "task_group", "task", "alloc_id")
_TASK_GAUGES: dict[str, tuple[str, Callable[[TaskUsage], float]]] = {
    "cpu_total_percent": ("Use of one cpu.", lambda one: one.user_percent + one.system_percent),
    "cpu_total_ticks": ("Use of cpu, in MHz.", lambda one: one.mhz),
    "memory_usage": ("Memory in use, in bytes.", lambda one: one.counters.memory_bytes),
    "memory_rss": ("Anonymous memory, in bytes.", lambda one: one.counters.rss_bytes),
    "memory_cache": ("Page cache, in bytes.", lambda one: one.counters.cache_bytes),
}


async def render_metrics(operations: Operations) -> Response:
    allocations, split = operations.allocations(), operations.split
    usages = await operations.usage([alloc.id for alloc, _ in allocations])
    text = await trio.to_thread.run_sync(generate_latest, _Snapshot(allocations, split, usages))
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


@attrs.frozen
class _Snapshot(Collector):
    allocations: Sequence[tuple[Allocation, AllocStatus]]
    split: Split
    usages: Mapping[str, Mapping[str, TaskUsage]]

    def collect(self) -> Iterator[Metric]:
        counts = Counter(status.client_status for _, status in self.allocations)
        allocations = GaugeMetricFamily("corelet_allocations", "On this node.", labels=["status"])
        for status in get_args(ClientStatus):
            allocations.add_metric([status], counts[status])
        cpus = GaugeMetricFamily("corelet_cpus", "Usable cpus.", labels=["partition"])
        cpus.add_metric(["share"], len(self.split.share))
        cpus.add_metric(["reserve"], len(self.split.reserve))
        yield from (allocations, cpus, *self._of_tasks())

    def _of_tasks(self) -> list[Metric]:
        restarts = CounterMetricFamily("corelet_task_restarts", "Restarts.", labels=_TASK_LABELS)
        seconds = CounterMetricFamily(
            "corelet_task_cpu_seconds", "Cpu time of this run.", labels=(*_TASK_LABELS, "mode")
        )
        gauges = {
            name: GaugeMetricFamily(f"nomad_client_allocs_{name}", text, labels=_TASK_LABELS)
            for name, (text, _) in _TASK_GAUGES.items()
        }
        for alloc, status in self.allocations:
            for task, state in status.tasks.items():
                labels = (alloc.job.namespace, alloc.job.id, alloc.group_name, task, alloc.id)
                restarts.add_metric(labels, state.restarts)
                if usage := self.usages[alloc.id].get(task):
                    seconds.add_metric((*labels, "user"), usage.counters.user_ns / 1e9)
                    seconds.add_metric((*labels, "system"), usage.counters.system_ns / 1e9)
                    for name, (_, read) in _TASK_GAUGES.items():
                        gauges[name].add_metric(labels, read(usage))
        return [restarts, seconds, *gauges.values()]
