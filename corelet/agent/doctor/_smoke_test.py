"""Starts a runtime under a name of its own, runs a task on it, and removes it all."""

import contextlib
from collections.abc import Mapping

import attrs
import trio

from corelet.agent._data_dir import DataDirError
from corelet.agent._drivers import fingerprint_drivers
from corelet.agent._wiring import Runtime, open_runtime
from corelet.agent.config._client import ClientConfig
from corelet.agent.run._session import new_run_dir
from corelet.cgroupslib import CgroupError, CpuSet, Level, Shortfall, Topology, base_restored
from corelet.drivers import DriverError
from corelet.errors import first_error
from corelet.hooks import remove_tree
from corelet.model import AllocStatus, DriverInfo, Job, job_from_wire
from corelet.runtime import Client, FingerprintError, installed_drivers, run_event_loop
from corelet.scheduler import FixedControlPlane, PlacementError, place_all
from corelet.store import StoreError

_START_ERRORS = (CgroupError, DataDirError, DriverError, FingerprintError, OSError, StoreError)
_DEADLINE_S = 120
_NEED_NO_IMAGE = ("raw_exec", "exec")
# Succeeds if the kernel has the task on exactly the cpu that it was told of.
_SCRIPT = (
    '[ -n "$NOMAD_CPU_CORES" ] || exit 0; while read -r key cpus; do '
    '[ "$key $cpus" = "Cpus_allowed_list: $NOMAD_CPU_CORES" ] && exit 0; '
    "done < /proc/self/status; exit 1"
)


class StartError(Exception):
    """The runtime did not start, so an agent would not start here either."""


@attrs.frozen(kw_only=True)
class SmokeTest:
    """What a runtime that was really started on this host could do."""

    level: Level
    backend: str
    shortfalls: tuple[Shortfall, ...]
    has_tmpfs: bool
    drivers: Mapping[str, DriverInfo]
    failures: Mapping[str, str | None]  # By each driver that was tried. None if its task passed.


def run_smoke_test(
    config: ClientConfig, topology: Topology, cpus: CpuSet, *, runs_tasks: bool
) -> SmokeTest:
    data = new_run_dir()
    config = attrs.evolve(
        config,
        plugins=config.for_one_user().plugins,  # `raw_exec` is the one driver that anyone can try.
        cgroup_parent=data.root.name,
        reservable_cpus=cpus,
        chroot_env=None,  # The task needs a shell, which the operator's list may leave out.
    )
    results: list[SmokeTest] = []

    async def test() -> None:
        with data.locked(), contextlib.ExitStack() as stack:
            stack.callback(remove_tree, data.root)
            stack.enter_context(base_restored(config.cgroup_parent))
            await trio.Path(data.root).chmod(0o711)
            opening = open_runtime(config, data, topology, outlive=False, has_variables=False)
            async with opening as runtime:
                results.append(await _examine(runtime, runs_tasks=runs_tasks))

    try:
        run_event_loop(test)
    except* _START_ERRORS as group:
        raise StartError(str(first_error(group))) from None
    return results[0]


async def _examine(runtime: Runtime, *, runs_tasks: bool) -> SmokeTest:
    await fingerprint_drivers(runtime, installed_drivers(runtime.config.driver_binaries))
    drivers, partitions = runtime.node.drivers, runtime.context.cores.partitions
    healthy = {name for name, info in drivers.items() if info.healthy}
    tried = [name for name in _NEED_NO_IMAGE if runs_tasks and name in healthy]
    return SmokeTest(
        level=partitions.level,
        backend=partitions.backend,
        shortfalls=partitions.shortfalls,
        has_tmpfs=runtime.resources.has_tmpfs,
        drivers=drivers,
        failures={name: await _why_task_fails(runtime, name) for name in tried},
    )


async def _why_task_fails(runtime: Runtime, driver: str) -> str | None:
    node = runtime.node
    job = _job(driver, cores=0 if node.must_leave_a_cpu and len(node.cpus) == 1 else 1)
    try:
        allocs = place_all([job], node)
    except PlacementError as error:
        return str(error)
    statuses: list[AllocStatus] = []
    plan = FixedControlPlane(allocs, statuses.append)
    client = Client(runtime.context, plan)
    async with trio.open_nursery() as nursery:
        await nursery.start(client.serve)
        with trio.move_on_after(_DEADLINE_S) as deadline:
            await plan.wait_all_over()
        plan.forget_all()
        with trio.move_on_after(_DEADLINE_S):
            await client.wait_empty()
        nursery.cancel_scope.cancel()
    if deadline.cancelled_caught:
        return f"it had not ended after {_DEADLINE_S} s"
    if not plan.failed:
        return None
    events = [event for task in statuses[-1].tasks.values() for event in task.events]
    return "; ".join(f"{event.type}: {event.message}" for event in events[-3:])


def _job(driver: str, *, cores: int) -> Job:
    task = {
        "Name": "trial",
        "Driver": driver,
        "Config": {"command": "/bin/sh", "args": ["-c", _SCRIPT]},
        "Resources": {"Cores": cores, "MemoryMB": 32},
        "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1},
    }
    group = {
        "Name": driver,
        "Tasks": [task],
        "RestartPolicy": {"Attempts": 0},
        "EphemeralDisk": {"SizeMB": 10},
    }
    return job_from_wire(
        {"ID": "doctor", "Type": "batch", "NodePool": "all", "TaskGroups": [group]}
    )
