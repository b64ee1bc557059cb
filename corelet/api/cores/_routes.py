"""The three routes: the map, the reasons, and the check of the kernel."""

from pathlib import Path

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from corelet.api._guard import ApiRoute
from corelet.api._http import ApiError, json_response
from corelet.api._rules import NODE_READ
from corelet.api.cores._facts import Exclusions, Facts, Wire
from corelet.api.cores._map import map_to_wire
from corelet.api.cores._reasons import explain
from corelet.cgroupslib import CgroupError, CpuSet, allowed_cpus
from corelet.model import quote
from corelet.placement import topology_of
from corelet.runtime import Reading
from corelet.runtime.operations import Operations

NAMED_THREADS = 20  # Of one task. The rest are only counted.

_PRESENT = Path("/sys/devices/system/cpu/present")


def core_routes(operations: Operations, exclusions: Exclusions) -> list[BaseRoute]:
    async def map_(request: Request) -> Response:
        percents = (await operations.host_usage()).cpu_percents
        loads = {int(name.removeprefix("cpu")): 100 - cpu.idle for name, cpu in percents.items()}
        facts = await _gather(operations, exclusions)
        return json_response(await trio.to_thread.run_sync(map_to_wire, facts, loads))

    async def why(request: Request) -> Response:
        if not (subject := request.query_params.get("subject")):
            raise ApiError(400, "cannot serve the request: give the parameter subject")
        facts = await _gather(operations, exclusions)
        if answers := await trio.to_thread.run_sync(explain, facts, subject):
            return json_response(answers)
        raise ApiError(
            404,
            f"cannot find {quote(subject)} among this node's cpus ({facts.topology.cpus}) or the "
            "tasks that have cpus now. Give a cpu, a task, a job, an allocation or JOB/TASK.",
        )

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
        ApiRoute("/v1/corelet/cores/verify", verify, needs=NODE_READ),
    ]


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
