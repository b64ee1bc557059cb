"""Answers a request for metrics. Nothing is measured until one comes."""

import datetime
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping

import attrs
import msgspec
import trio
from starlette.responses import Response

from corelet.api.metrics import _client as client
from corelet.api.metrics import _tasks as tasks
from corelet.api.metrics._cores import core_samples, owner_samples, reserved_samples
from corelet.api.metrics._jobs import job_samples
from corelet.api.metrics._samples import Sample, as_json, as_prometheus
from corelet.cgroupslib import Ledger
from corelet.model import Node
from corelet.runtime.operations import Operations, TaskUsage, Telemetry
from corelet.scheduler import Scheduler


@attrs.frozen
class Scraper:
    _operations: Operations
    _telemetry: Telemetry
    _scheduler: Scheduler | None  # On a lone host.
    _oom_kills: tasks.OomKills = attrs.Factory(tasks.OomKills)

    async def respond(self, *, as_text: bool) -> Response:
        samples = self._published(await self._collect(), self._operations.node)
        if as_text:
            text = await trio.to_thread.run_sync(as_prometheus, samples)
            return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")
        summary = await trio.to_thread.run_sync(
            as_json, samples, datetime.datetime.now(datetime.UTC)
        )
        return Response(msgspec.json.encode(summary), media_type="application/json")

    async def _collect(self) -> Iterable[Sample]:
        """Take frozen values now. The samples are made from them later, in a thread."""
        operations, telemetry = self._operations, self._telemetry
        state = self._scheduler.state if self._scheduler else None
        allocations, cores, node = operations.allocations(), operations.cores, operations.node
        usages = await operations.usage([alloc.id for alloc, _ in allocations])
        host = await operations.host_usage() if telemetry.publishes_node else None
        is_eligible = state is None or state.node.maintenance.is_eligible
        labels, counts = client.node_labels(node, is_eligible=is_eligible), cores.counts()
        with_dispatched = telemetry.has_dispatched_summaries
        return itertools.chain(
            client.allocation_samples(allocations, labels, waiting_for_cpus=counts.waiting),
            client.capacity_samples(node, allocations, labels),
            client.host_samples(host, labels) if host else (),
            core_samples(cores.statistics().split, cores.partitions.level, counts),
            reserved_samples(
                await operations.noise.cpus.totals(), operations.noise.intrusions.noisy
            ),
            _of_owners(allocations, cores.statistics()),
            self._of_tasks(node, allocations, usages, self._oom_kills.count(allocations)),
            list(job_samples(state, with_dispatched=with_dispatched)) if state else (),
        )

    def _of_tasks(
        self,
        node: Node,
        allocations: client.Allocations,
        usages: Mapping[str, Mapping[str, TaskUsage]],
        oom_kills: Mapping[tuple[str, str], int],
    ) -> Iterator[Sample]:
        mhz_per_cpu = node.cpu_mhz / max(len(node.cpus), 1)
        for alloc, status in allocations:
            for task, state in status.tasks.items():
                usage = usages[alloc.id].get(task)
                yield from tasks.own_task_samples(tasks.task_labels(alloc, task), state, usage)
                labels = tasks.nomad_task_labels(alloc, task, self._telemetry.meta_labels)
                yield from tasks.state_samples(labels, state, oom_kills[alloc.id, task])
                if usage and self._telemetry.publishes_allocations:
                    yield from tasks.usage_samples(
                        labels, usage, alloc.resources[task], mhz_per_cpu
                    )

    def _published(self, samples: Iterable[Sample], node: Node) -> Iterator[Sample]:
        telemetry, allows = self._telemetry, functools.cache(self._telemetry.allows)
        host = node.name if telemetry.uses_node_name else node.attributes.get("unique.hostname")
        for sample in samples:
            if not sample.name.startswith("nomad."):
                yield sample
            elif allows(sample.name):
                own = {"host": host or node.name} if telemetry.has_host_label else {}
                yield sample._replace(labels={**sample.labels, **own})


def _of_owners(allocations: client.Allocations, ledger: Ledger) -> Iterator[Sample]:
    for alloc, _ in allocations:
        if assignment := ledger.assignments.get(alloc.id):
            for task, cpus in assignment.cpus.items():
                yield from owner_samples(tasks.task_labels(alloc, task), cpus)
