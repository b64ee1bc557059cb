"""`corelet plan`: where jobs would go on an empty machine. Nothing is run, and nothing changed."""

import contextlib
import json
import random
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn, cast

import attrs
import structlog
import trio

from corelet.agent.config._client import ClientConfig
from corelet.agent.run._job_files import CheckedJob, drivers_of, require_runnable
from corelet.cgroupslib import CgroupError, CpuSet, Level, Topology, read_topology, usable_cpus
from corelet.drivers import DriverError, Host, Keeper
from corelet.model import Allocation, DriverInfo, Job, JobType, Node
from corelet.placement import Refusal, place
from corelet.runtime import Plugins, fingerprint_host, with_driver
from corelet.terminal import printable

_NO_LIMIT_MB = 1 << 50
_FROM_SYSFS = re.compile(r"cpu\.(?!arch)|numa\.|kernel\.name|(nomad|corelet)\.version")
_PRESENT = DriverInfo(detected=True, healthy=True, description="")


@attrs.frozen
class LocalPlan:
    """Where the allocations of some jobs would go, and which would not fit."""

    node: Node
    placed: Sequence[Allocation]  # Those that are left at the end.
    evicted: Sequence[tuple[Allocation, Allocation]]  # Each with the one that took its place.
    unplaced: Sequence[tuple[Job, str, Refusal]]  # Each with the allocation's name.

    def to_json(self) -> str:
        placed = [
            {
                "job": alloc.job.id,
                "group": alloc.group_name,
                "tasks": {task: {"cpus": cpus, "mems": mems} for task, cpus, mems in tasks},
            }
            for alloc, tasks in self._cpusets()
        ]
        evicted = [{"job": victim.job.id, "by": by.job.id} for victim, by in self.evicted]
        unplaced = [{"job": job.id, "reason": why.message} for job, _, why in self.unplaced]
        return json.dumps({"placed": placed, "evicted": evicted, "unplaced": unplaced}, indent=2)

    def to_text(self) -> str:
        rows = [("Allocation", "Task", "Partition", "Cpus", "Memory nodes", "Devices")]
        for alloc, tasks in self._cpusets():
            for task, cpus, mems in tasks:
                own = alloc.resources[task]
                partition = "reserve" if own.cores else "share"
                rows.append((alloc.name, task, partition, cpus, mems, ",".join(own.devices) or "-"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        evicted = [
            f"{victim.name} (priority {victim.job.priority}) is evicted by {by.name} "
            f"(priority {by.job.priority}), and would run again once there is room."
            for victim, by in self.evicted
        ]
        alike: dict[tuple[str, str, Refusal], list[str]] = {}
        for job, name, why in self.unplaced:
            alike.setdefault((job.namespace, name.rpartition("[")[0], why), []).append(name)
        unplaced = [
            f"{first}{f' and {len(more)} more are' if more else ' is'} not placed: {why.message}"
            for (_, _, why), (first, *more) in alike.items()
        ]
        parts = (table if self.placed else ["Nothing is placed."], evicted, unplaced)
        return printable("\n\n".join("\n".join(lines) for lines in parts if lines))

    def _cpusets(self) -> Iterator[tuple[Allocation, list[tuple[str, str, str]]]]:
        """Give each task's cpus and memory nodes, as the kernel would list them."""
        share = self.node.cpus - CpuSet.union(alloc.usage.cpus for alloc in self.placed)
        nodes = self.node.topology.nodes if self.node.topology else {}
        anywhere = CpuSet.of([id_ for id_, numa in nodes.items() if numa.memory_bytes != 0] or [0])
        for alloc in self.placed:
            rows = [
                (task, str(resources.cpus or share), str(resources.mems or anywhere))
                for task, resources in alloc.resources.items()
            ]
            yield alloc, rows


def plan_jobs(
    checked: Sequence[CheckedJob],
    config: ClientConfig,
    *,
    preempting: frozenset[JobType],
    sysroot: Path | None,
) -> LocalPlan:
    jobs = require_runnable(checked, "plan")
    structlog.configure(
        processors=[lambda _logger, _level, entry: printable(f"Warning: {entry['event']}")],
        wrapper_class=structlog.make_filtering_bound_logger("warning"),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    node = _fingerprint(config, sysroot)
    drivers = drivers_of(jobs)
    if sysroot is None:
        node = trio.run(_with_drivers, node, drivers, config)
    for name in drivers if sysroot else ():
        node = with_driver(node, name, _PRESENT)
    return _place_in_turn(jobs, node, preempting)


def _place_in_turn(jobs: Sequence[Job], node: Node, preempting: frozenset[JobType]) -> LocalPlan:
    placed: dict[str, Allocation] = {}
    evicted: list[tuple[Allocation, Allocation]] = []
    unplaced: list[tuple[Job, str, Refusal]] = []
    rng = random.Random(0)
    for job in jobs:
        victims: list[Allocation] = []
        for group in job.task_groups:
            result: Allocation | Refusal | None = None
            for index in range(group.count):
                name = f"{job.id}.{group.name}[{index}]"
                if not isinstance(result, Refusal):  # The next copy would fit no better.
                    result = place(
                        job,
                        group,
                        index,
                        node,
                        list(placed.values()),
                        alloc_id=repr((job.namespace, job.id, group.name, index)),
                        rng=rng,
                        preempt=job.type in preempting,
                        preempted=victims,
                    )
                if isinstance(result, Refusal):
                    unplaced.append((job, name, result))
                    continue
                for victim in map(placed.pop, result.preempts):
                    victims.append(victim)
                    evicted.append((victim, result))
                placed[result.id] = result
    return LocalPlan(node, list(placed.values()), evicted, unplaced)


@attrs.frozen
class _PlannedPartitions:
    """Stands for the partitions, which a plan may not make."""

    usable: CpuSet
    level: Level = "cpuset"
    backend: str = ""


def _fingerprint(config: ClientConfig, sysroot: Path | None) -> Node:
    topology, settings = read_topology(sysroot or Path("/")), config.node
    allowed = config.allowed_cpus(topology.cpus)
    usable = allowed & topology.cpus if sysroot else usable_cpus(topology, allowed)
    if not usable:
        raise CgroupError(
            f"cannot use any of the cpus {topology.cpus}. Check the client block's cores."
        )
    if sysroot is None:
        return fingerprint_host("", settings, topology, _PlannedPartitions(usable), Path.cwd())
    settings = attrs.evolve(
        settings,
        name=settings.name or sysroot.resolve().name,
        network_interface="lo",
        memory_total_mb=settings.memory_total_mb or _memory_mb(topology, sysroot),
        disk_total_mb=settings.disk_total_mb or _NO_LIMIT_MB,
    )
    node = fingerprint_host(
        "", settings, topology, _PlannedPartitions(usable), sysroot, root=sysroot
    )
    known = {key: value for key, value in node.attributes.items() if _FROM_SYSFS.match(key)}
    return attrs.evolve(node, attributes=known)


def _memory_mb(topology: Topology, sysroot: Path) -> int:
    sizes = [numa.memory_bytes for numa in topology.nodes.values()]
    if sizes and None not in sizes:
        return sum(filter(None, sizes)) >> 20
    with contextlib.suppress(OSError):
        if total := re.search(rb"MemTotal:\s*(\d+) kB", (sysroot / "proc/meminfo").read_bytes()):
            return int(total[1]) >> 10
    return _NO_LIMIT_MB


class _NoKeeper:
    def __getattr__(self, name: str) -> NoReturn:
        raise DriverError("cannot use the keeper in a plan, which runs nothing")


async def _with_drivers(node: Node, names: set[str], config: ClientConfig) -> Node:
    async with trio.open_nursery() as nursery:
        host = Host(agent_id="plan", keeper=cast(Keeper, _NoKeeper()), chroot_env=config.chroot_env)
        plugins = Plugins(
            host=host, settings=config.plugins, binaries=config.driver_binaries, nursery=nursery
        )
        for name in filter(config.allows_driver, sorted(names)):
            node = with_driver(node, name, await plugins.fingerprint(name))
        nursery.cancel_scope.cancel()
    return node
