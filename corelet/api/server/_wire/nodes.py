"""The node, with the fields that a Nomad server would add to it."""

from corelet.api.server._wire.common import Wire, indexes, timestamp
from corelet.model import node_to_wire
from corelet.scheduler import Drain, NodePool, NodeView, SchedulerSettings

_NOT_IN_A_STUB = ("Attributes", "Meta", "HostNetworks")
_NEVER = "0001-01-01T00:00:00Z"
_RESOURCES = ("NodeResources", "ReservedResources")


def node_stub(
    view: NodeView, settings: SchedulerSettings, *, with_resources: bool, with_os: bool
) -> Wire:
    attributes = view.node.attributes
    left_out = _NOT_IN_A_STUB + (() if with_resources else _RESOURCES)
    stub = {key: value for key, value in _common(view).items() if key not in left_out}
    if with_os:
        stub["Attributes"] = {"os.name": attributes.get("os.name", "")}
    return stub | {
        "Address": settings.http_address.rpartition(":")[0].strip("[]"),
        "Version": attributes.get("nomad.version", ""),
    }


def node(view: NodeView, settings: SchedulerSettings) -> Wire:
    return _common(view) | {
        "HTTPAddr": settings.http_address,
        "TLSEnabled": settings.tls_enabled,
        "Links": {},
        "Events": [
            {
                "Subsystem": event.subsystem,
                "Message": event.message,
                "Details": event.details or None,
                "Timestamp": timestamp(event.time_ns),
                "CreateIndex": event.index,
            }
            for event in view.maintenance.events
        ],
        "StatusUpdatedAt": view.modify_time_ns // 10**9,
        "DrainStrategy": _strategy(drain) if (drain := view.maintenance.drain) else None,
        "CSIControllerPlugins": {},
        "CSINodePlugins": {},
        "NodeMaxAllocs": 0,
        "SecretID": "",
    }


def _common(view: NodeView) -> Wire:
    cpu = {
        "CpuShares": view.node.cpu_mhz,
        "ReservableCpuCores": list(view.node.cpus),
        "TotalCpuCores": int(view.node.attributes.get("cpu.numcores", len(view.node.cpus))),
    }
    wire = node_to_wire(view.node, processors={"Cpu": cpu})
    for driver in wire["Drivers"].values():
        driver["UpdateTime"] = timestamp(view.modify_time_ns)
    maintenance = view.maintenance
    return wire | {
        "Drain": maintenance.drain is not None,
        "LastDrain": _last_drain(maintenance.last_drain) if maintenance.last_drain else None,
        "SchedulingEligibility": "eligible" if maintenance.is_eligible else "ineligible",
        "Status": "ready",
        "StatusDescription": "",
        "CreateIndex": 1,
        "ModifyIndex": view.modify_index,
    }


def _strategy(drain: Drain) -> Wire:
    return {
        "Deadline": drain.deadline_ns,
        "IgnoreSystemJobs": drain.ignores_system_jobs,
        "ForceDeadline": timestamp(drain.due_time_ns) or _NEVER,
        "StartedAt": timestamp(drain.start_time_ns),
    }


def _last_drain(drain: Drain) -> Wire:
    return {
        "Status": drain.status,
        "StartedAt": timestamp(drain.start_time_ns),
        "UpdatedAt": timestamp(drain.update_time_ns),
        "AccessorID": "",
        "Meta": drain.meta or None,
    }


def node_pool(pool: NodePool) -> Wire:
    return indexes(pool) | {
        "Name": pool.name,
        "Description": pool.description,
        "Meta": pool.meta or None,
        "SchedulerConfiguration": None,
    }
