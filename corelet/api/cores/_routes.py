"""The routes: the map, the reasons, the noise, and the check of the kernel."""

import functools
from pathlib import Path

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from corelet.api._guard import ApiRoute, Guard
from corelet.api._http import ApiError, json_response, until_disconnect
from corelet.api._rules import NODE_READ, READ_JOB
from corelet.api.cores._blocked import blocked_groups
from corelet.api.cores._facts import Exclusions, Facts, Wire
from corelet.api.cores._map import Measured, map_to_wire
from corelet.api.cores._noise import cpus_to_survey, survey_length_s, survey_to_wire
from corelet.api.cores._reasons import explain, unknown_subject
from corelet.cgroupslib import CgroupError, CpuSet, allowed_cpus
from corelet.placement import topology_of
from corelet.runtime import Reading
from corelet.runtime.operations import Operations
from corelet.scheduler import Scheduler

NAMED_THREADS = 20  # Of one task. The rest are only counted.

_PRESENT = Path("/sys/devices/system/cpu/present")


def core_routes(
    operations: Operations, exclusions: Exclusions, scheduler: Scheduler | None = None
) -> list[BaseRoute]:
    """`scheduler` is a lone host's, which knows the jobs that wait."""

    async def map_(request: Request) -> Response:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(operations.host_usage)  # So that the two wait for samples together.
            measured = await _measure(operations)
        host = await operations.host_usage()
        percents = host.cpu_percents
        loads = {int(name.removeprefix("cpu")): 100 - cpu.idle for name, cpu in percents.items()}
        facts = await _gather(operations, exclusions)
        wire = await trio.to_thread.run_sync(map_to_wire, facts, loads, measured)
        total, available = host.memory["MemTotal"], host.memory["MemAvailable"]
        wire["Memory"] = {"Total": total, "Available": available, "Used": total - available}
        may_read = functools.partial(Guard.of(request).allows, READ_JOB)
        wire["Blocked"] = list(blocked_groups(scheduler.state, may_read)) if scheduler else []
        return json_response(wire)

    async def noise(request: Request) -> Response:
        length_s = survey_length_s(request.query_params.get("duration"))
        facts = await _gather(operations, exclusions)
        cpus = cpus_to_survey(facts, request.query_params.get("subject"))
        async with until_disconnect(request):
            found = await operations.noise.survey(cpus, length_s)
        return json_response(survey_to_wire(await _gather(operations, exclusions), found))

    async def why(request: Request) -> Response:
        if not (subject := request.query_params.get("subject")):
            raise ApiError(400, "cannot serve the request: give the parameter subject")
        facts = await _gather(operations, exclusions)
        if answers := await trio.to_thread.run_sync(explain, facts, subject):
            return json_response(answers)
        raise unknown_subject(facts, subject)

    async def verify(request: Request) -> Response:
        before = _running(operations)
        try:
            readings = await operations.cores.read_kernel()
        except CgroupError as error:
            raise ApiError(503, str(error)) from None
        throughout = before & _running(operations)
        names = {alloc.id: alloc.name for alloc, _ in operations.allocations()}
        running = {(alloc_id, task) for alloc_id, task, _ in throughout}
        return json_response(
            [
                _reading_to_wire(reading, names.get(reading.run.alloc_id, reading.run.alloc_id))
                for reading in readings
                if reading.threads or (reading.run.alloc_id, reading.run.task) in running
            ]
        )

    return [
        ApiRoute("/v1/corelet/cores", map_, needs=NODE_READ),
        ApiRoute("/v1/corelet/cores/why", why, needs=NODE_READ),
        ApiRoute("/v1/corelet/cores/noise", noise, needs=NODE_READ),
        ApiRoute("/v1/corelet/cores/verify", verify, needs=NODE_READ),
    ]


async def _measure(operations: Operations) -> Measured:
    owners = {run.id: run for run in operations.cores.run_cgroups() if not run.is_shared}
    percents, waits = await operations.noise.measure(owners)
    return Measured(
        percents=percents,
        wait_percents={
            (owners[id_].alloc_id, owners[id_].task): round(found.wait_percent, 2)
            for id_, found in waits.items()
            if found.times
        },
    )


async def _gather(operations: Operations, exclusions: Exclusions) -> Facts:
    present = CpuSet.parse(await trio.to_thread.run_sync(_PRESENT.read_text))
    cores, topology = operations.cores, topology_of(operations.node)
    ledger = cores.statistics()
    split = ledger.split
    return Facts(
        node_name=operations.node.name,
        topology=topology,
        offline=present - topology.cpus,
        exclusions=exclusions,
        level=cores.partitions.level,
        shortfalls=cores.partitions.shortfalls,
        ledger=ledger,
        waiting=cores.counts().waiting,
        allocations={alloc.id: (alloc, status) for alloc, status in operations.allocations()},
        shared_runs={
            (run.alloc_id, run.task): allowed_cpus(run.cgroup, split)
            for run in cores.run_cgroups()
            if run.is_shared
        },
        borrowers={(run.alloc_id, run.task) for run in cores.run_cgroups() if run.borrows},
        noisy=operations.noise.intrusions.noisy,
    )


def _running(operations: Operations) -> set[tuple[str, str, int]]:
    """Each task that is running, with the start of that run."""
    return {
        (alloc.id, task, state.started_at_ns)
        for alloc, status in operations.allocations()
        for task, state in status.tasks.items()
        if state.state == "running"
    }


def _reading_to_wire(reading: Reading, alloc_name: str) -> Wire:
    misplaced = reading.misplaced
    return {
        "AllocID": reading.run.alloc_id,
        "Alloc": alloc_name,
        "Task": reading.run.task,
        "Verdict": "differs" if misplaced else "ok" if reading.threads else "unseen",
        "Ledger": str(reading.allowed),
        "Kernel": str(CpuSet.union(mask.cpus for mask in reading.threads)),
        "Threads": len(reading.threads),
        "ThreadsAstray": len(misplaced),
        "Astray": [
            {"Pid": mask.pid, "Thread": mask.thread, "Cpus": str(mask.cpus)}
            for mask in misplaced[:NAMED_THREADS]
        ],
    }
