"""Allocations, with their resources and their tasks' states."""

from collections.abc import Iterable

from corelet.api.server._wire import jobs
from corelet.api.server._wire.common import Wire, indexes_and_times, timestamp
from corelet.api.server._wire.devices import allocated_devices
from corelet.api.server._wire.evals import metrics
from corelet.model import (
    CLIENT_DESCRIPTIONS,
    AllocatedPort,
    Allocation,
    AllocStatus,
    Node,
    network_status_to_wire,
    task_states_to_wire,
)
from corelet.scheduler import AllocRecord, AllocView, JobView


def alloc_stub(
    view: AllocView, node: Node, *, with_resources: bool = False, with_states: bool = True
) -> Wire:
    record, job = view.record, view.version.job
    stub = _common(view, node, with_states) | {"JobType": job.type, "JobVersion": record.version}
    if with_resources:
        stub["AllocatedResources"] = _allocated(record, record.with_job(job), node)
    return stub


def own_stub(alloc: Allocation, status: AllocStatus) -> Wire:
    """Encode as much of an allocation's stub as a node knows without its servers."""
    return {
        "ID": alloc.id,
        "Name": alloc.name,
        "Namespace": alloc.job.namespace,
        "JobID": alloc.job.id,
        "TaskGroup": alloc.group_name,
        "DesiredStatus": alloc.desired_status,
        "ClientStatus": status.client_status,
        "TaskStates": task_states_to_wire(status.tasks, timestamp) or {},
        "AllocatedResources": {"TaskLifecycles": _lifecycles(alloc)},
    }


def alloc_in_full(view: AllocView, node: Node, job: Wire | None) -> Wire:
    record = view.record
    alloc = record.with_job(view.version.job)
    tasks = {
        name: _resources(given.cpu_mhz, given.memory_mb, 0, _networks(alloc, name))
        | {"Cores": given.cores, "MemoryMaxMB": given.memory_max_mb}
        for name, given in alloc.resources.items()
    }
    usage, networks = alloc.usage, _networks(alloc, "")
    return _common(view, node, True) | {
        "Job": job,
        "AllocModifyIndex": record.modify_index,
        "PreviousAllocation": record.previous_id,
        "DeploymentID": record.deployment_id,
        "Metrics": metrics(node),
        "NetworkStatus": network_status_to_wire(record.status),
        "AllocatedResources": _allocated(record, alloc, node),
        "Resources": _resources(usage.cpu_mhz, usage.memory_mb, usage.disk_mb, networks),
        "SharedResources": _resources(0, 0, usage.disk_mb, networks),
        "TaskResources": tasks,
    }


def allocs_in_full(views: Iterable[AllocView], node: Node) -> list[Wire]:
    """Encode allocations with their jobs, and each version of a job only once."""
    by_version: dict[str, Wire] = {}
    wires = []
    for view in views:
        if view.version.key not in by_version:
            by_version[view.version.key] = jobs.job_in_full(JobView(view.job, view.version))
        wires.append(alloc_in_full(view, node, by_version[view.version.key]))
    return wires


def _common(view: AllocView, node: Node, with_states: bool) -> Wire:
    record, job = view.record, view.version.job
    states = record.status.tasks if with_states else {}
    transition = ("ForceReschedule", "MigrateDisablePlacement", "Reschedule")
    return indexes_and_times(record) | {
        "ID": record.id,
        "EvalID": record.eval_id,
        "Name": record.with_job(job).name,
        "Namespace": job.namespace,
        "NodeID": node.id,
        "NodeName": node.name,
        "JobID": job.id,
        "TaskGroup": record.group,
        "DesiredStatus": record.desired_status,
        "DesiredDescription": record.desired_description,
        "DesiredTransition": dict.fromkeys(transition)
        | {
            "NoShutdownDelay": record.skip_shutdown_delay or None,
            "Migrate": record.is_drained or None,
        },
        "ClientStatus": record.status.client_status,
        "ClientDescription": CLIENT_DESCRIPTIONS[record.status.client_status],
        "TaskStates": task_states_to_wire(states, timestamp),
        "DeploymentStatus": _deployment_status(record),
        "FollowupEvalID": record.followup_eval_id,
        "NextAllocation": record.next_id,
        "PreemptedAllocations": list(record.victims) or None,
        "PreemptedByAllocation": record.preempted_by,
        "RescheduleTracker": _tracker(record, node),
    }


def _deployment_status(record: AllocRecord) -> Wire | None:
    if not (record.health or record.is_canary):
        return None
    return {
        "Healthy": record.is_healthy,
        "Canary": record.is_canary,
        "Timestamp": timestamp(record.health.time_ns if record.health else 0),
        "ModifyIndex": record.modify_index,
    }


def _tracker(record: AllocRecord, node: Node) -> Wire | None:
    events = [
        {
            "PrevAllocID": attempt.previous_id,
            "PrevNodeID": node.id,
            "RescheduleTime": attempt.at_ns,
            "Delay": attempt.delay_ns,
        }
        for attempt in record.reschedules
    ]
    return {"Events": events, "LastReschedule": "ok"} if events else None


def _allocated(record: AllocRecord, alloc: Allocation, node: Node) -> Wire:
    status = record.status
    tasks = {
        name: {
            "Cpu": {
                "CpuShares": given.cpu_mhz,
                "ReservedCores": list(status.cpus.get(name, ())) or None,
            },
            "Memory": {"MemoryMB": given.memory_mb, "MemoryMaxMB": given.memory_max_mb}
            | ({"NUMANodes": list(mems)} if (mems := status.mems.get(name)) else {}),
            "Networks": _networks(alloc, name),
            "Devices": allocated_devices(node, status.devices.get(name, given.devices)),
        }
        for name, given in alloc.resources.items()
    }
    ports = [_port(port) | {"HostIP": port.host_ip} for port in alloc.ports if not port.task]
    disk_mb, networks = alloc.usage.disk_mb, _networks(alloc, "")
    shared = {"DiskMB": disk_mb, "Networks": networks, "Ports": ports or None}
    return {"Tasks": tasks, "TaskLifecycles": _lifecycles(alloc), "Shared": shared}


def _lifecycles(alloc: Allocation) -> Wire:
    return {
        task.name: task.lifecycle
        and {"Hook": task.lifecycle.hook, "Sidecar": task.lifecycle.sidecar}
        for task in alloc.group.tasks
    }


def _networks(alloc: Allocation, task_name: str) -> list[Wire] | None:
    """Encode a task's own network, or with no name the group's."""
    ports = [port for port in alloc.ports if port.task == task_name]
    if not ports:
        return None
    own = (task.resources.networks for task in alloc.group.tasks if task.name == task_name)
    blocks = next(own, alloc.group.networks)
    asked = {port.label: port for net in blocks for port in net.reserved_ports + net.dynamic_ports}
    network: Wire = {"IP": ports[0].host_ip} | ({"Mode": blocks[0].mode} if blocks[0].mode else {})
    for port in ports:
        key = "ReservedPorts" if asked[port.label].value else "DynamicPorts"
        host_network = asked[port.label].host_network or "default"
        network.setdefault(key, []).append(_port(port) | {"HostNetwork": host_network})
    return [network]


def _port(port: AllocatedPort) -> Wire:
    return {"Label": port.label, "Value": port.value} | ({"To": port.to} if port.to else {})


def _resources(cpu_mhz: int, memory_mb: int, disk_mb: int, networks: list[Wire] | None) -> Wire:
    return {
        "CPU": cpu_mhz,
        "Cores": 0,
        "MemoryMB": memory_mb,
        "MemoryMaxMB": 0,
        "DiskMB": disk_mb,
        "Networks": networks,
        "Devices": None,
        "IOPS": 0,
        "NUMA": None,
        "SecretsMB": 0,
    }
