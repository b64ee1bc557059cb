"""The overview's JSON. It holds no task's config, environment or templates. Times are in ms."""

from collections.abc import Iterator, Mapping
from typing import Any

from corelet.api.server._wire.deployments import deployment_to_wire
from corelet.api.ui.overview._facts import Checks, Facts, JobFacts
from corelet.hooks import filler_for
from corelet.model import Allocation, AllocStatus, Node, Task, TaskState
from corelet.runtime.operations import TaskUsage
from corelet.scheduler import AllocRecord, AllocView

Wire = dict[str, Any]

_NOT_STARTED = TaskState()
_DETAILS = ("exit_code", "oom_killed", "start_delay")  # The rest repeat the message.


def overview_to_wire(facts: Facts) -> Wire:
    return {
        "Node": facts.node.name,
        "IsJoined": facts.is_joined,
        "Jobs": list(map(_job, facts.jobs)),
        "Allocs": [_listed(one, facts) for one in facts.allocs],
    }


def drivers_to_wire(node: Node) -> list[Wire]:
    return [
        {"Name": name, "Detected": one.detected, "Healthy": one.healthy, "Why": one.description}
        for name, one in sorted(node.drivers.items())
    ]


def usage_to_wire(usages: Mapping[str, Mapping[str, TaskUsage]]) -> list[Wire]:
    return [
        {
            "Alloc": alloc_id,
            "Task": task,
            "Time": _ms(usage.time_ns),
            "Cpu": round(usage.user_percent + usage.system_percent, 1),
            "Memory": usage.counters.memory_bytes,
            "Wait": usage.waits and usage.waits.times and round(usage.waits.wait_percent, 2),
        }
        for alloc_id, tasks in usages.items()
        for task, usage in tasks.items()
    ]


def _job(facts: JobFacts) -> Wire:
    job = facts.job
    return {
        "Namespace": job.namespace,
        "ID": job.id,
        "Type": job.type,
        "IsParent": job.is_parent,
        "Stop": job.stop,
        "Version": facts.version,
        "Status": facts.status,
        "Unplaced": [
            {"Group": group, "Count": one.count, "Reason": one.refusal.message}
            for group, one in sorted(facts.unplaced.items())
        ],
        "Deployments": [
            deployment_to_wire(one) | {"RevertedTo": one.reverted_to} for one in facts.deployments
        ],
    }


def _listed(one: AllocView | tuple[Allocation, AllocStatus], facts: Facts) -> Wire:
    if not isinstance(one, AllocView):
        return _alloc(*one, facts)
    record = one.record
    return _alloc(record.with_job(one.version.job), record.status, facts) | _history(record)


def _history(record: AllocRecord) -> Wire:
    return {
        "Version": record.version,
        "IsReplaced": bool(record.next_id),
        "Reschedules": len(record.reschedules),
        "WhyStopped": record.desired_description,
    }


def _alloc(alloc: Allocation, status: AllocStatus, facts: Facts) -> Wire:
    return {
        "ID": alloc.id,
        "Namespace": alloc.job.namespace,
        "JobID": alloc.job.id,
        "Group": alloc.group_name,
        "Index": alloc.index,
        "Name": alloc.name,
        "DesiredStatus": alloc.desired_status,
        "ClientStatus": status.client_status,
        "IsCanary": alloc.is_canary,
        "Tasks": [_task(task, alloc, status) for task in alloc.group.tasks],
        "Services": [] if status.is_terminal else list(_services(alloc, facts)),
    }


def _task(task: Task, alloc: Allocation, status: AllocStatus) -> Wire:
    state, given = status.tasks.get(task.name, _NOT_STARTED), alloc.resources[task.name]
    return {
        "Name": task.name,
        "Driver": task.driver,
        "Hook": task.lifecycle.hook if task.lifecycle else "main",
        "IsSidecar": bool(task.lifecycle and task.lifecycle.sidecar),
        "Cpus": str(status.cpus.get(task.name, "")),
        "Cores": given.cores,
        "MemoryMB": max(given.memory_mb, given.memory_max_mb),
        "State": state.state,
        "Failed": state.failed,
        "Restarts": state.restarts,
        "StartedAt": _ms(state.started_at_ns),
        "Events": [
            {
                "Type": event.type.value,
                "Time": _ms(event.time_ns),
                "Message": event.message,
                "FailsTask": event.fails_task,
                "Details": {key: event.details[key] for key in _DETAILS if key in event.details},
            }
            for event in state.events
        ],
    }


def _services(alloc: Allocation, facts: Facts) -> Iterator[Wire]:
    checks: Checks = facts.checks.get(alloc.id, ())
    ports = {port.label: port for port in alloc.ports}
    owners: list[Task | None] = [None, *alloc.group.tasks]
    for owner in owners:
        for service in (owner or alloc.group).services:
            name, port = service.name, ports.get(service.port_label)
            yield {
                "Name": filler_for(alloc, facts.node, owner)(name) if "${" in name else name,
                "Provider": service.provider,
                "Port": port and {"Label": port.label, "IP": port.host_ip, "Value": port.value},
                "Checks": [
                    {"Name": one.check.name, "Status": result.status, "Output": result.output}
                    for one, result in checks
                    if (one.owner and one.owner.name, one.service)
                    == (owner and owner.name, service)
                ],
            }


def _ms(time_ns: int) -> float:
    return time_ns // 1000 / 1000
