"""The node."""

from corelet.api.server._wire.common import Wire, timestamp
from corelet.api.server._wire.devices import node_devices
from corelet.model import Node
from corelet.scheduler import NodeView, SchedulerSettings


def node_stub(
    view: NodeView, settings: SchedulerSettings, *, with_resources: bool, with_os: bool
) -> Wire:
    attributes = view.node.attributes
    stub = _common(view) | {
        "Address": settings.http_address.rpartition(":")[0].strip("[]"),
        "Version": attributes.get("nomad.version", ""),
    }
    if with_os:
        stub["Attributes"] = {"os.name": attributes.get("os.name", "")}
    return stub | _resources(view.node) if with_resources else stub


def node(view: NodeView, settings: SchedulerSettings) -> Wire:
    one = view.node
    attributes = {
        key: value for driver in one.drivers.values() for key, value in driver.attributes.items()
    }
    return (_common(view) | _resources(one)) | {
        "HTTPAddr": settings.http_address,
        "TLSEnabled": settings.tls_enabled,
        "Attributes": {**attributes, **one.attributes},
        "Meta": one.meta,
        "Links": {},
        "Events": [],
        "StatusUpdatedAt": view.modify_time_ns // 10**9,
        "DrainStrategy": None,
        "HostNetworks": _host_networks(one) or None,
        "CSIControllerPlugins": {},
        "CSINodePlugins": {},
        "NodeMaxAllocs": 0,
        "SecretID": "",
    }


def _common(view: NodeView) -> Wire:
    one = view.node
    drivers = {
        name: {
            "Attributes": driver.attributes,
            "Detected": driver.detected,
            "Healthy": driver.healthy,
            "HealthDescription": driver.description,
            "UpdateTime": timestamp(view.modify_time_ns),
        }
        for name, driver in one.drivers.items()
    }
    return {
        "ID": one.id,
        "Name": one.name,
        "Datacenter": one.datacenter,
        "NodeClass": one.node_class,
        "NodePool": one.node_pool,
        "Drivers": drivers,
        "HostVolumes": {
            name: {"Name": name, "Path": str(volume.path), "ReadOnly": volume.read_only, "ID": ""}
            for name, volume in one.host_volumes.items()
        },
        "Drain": False,
        "LastDrain": None,
        "SchedulingEligibility": "eligible",
        "Status": "ready",
        "StatusDescription": "",
        "CreateIndex": 1,
        "ModifyIndex": view.modify_index,
    }


def _host_networks(one: Node) -> Wire:
    return {
        name: {
            "Name": name,
            "CIDR": network.cidr,
            "Interface": network.interface,
            "ReservedPorts": ",".join(map(str, sorted(network.reserved_ports))),
        }
        for name, network in one.host_networks.items()
    }


def _resources(one: Node) -> Wire:
    addresses = [
        {
            "Address": address,
            "Alias": "default",
            "Family": "ipv6" if ":" in address else "ipv4",
            "Gateway": "",
            "ReservedPorts": "",
        }
        for address in one.addresses
    ]
    host = {"Mode": "host", "Device": "", "MacAddress": "", "Speed": 0, "Addresses": addresses}
    total = {
        "Cpu": {
            "CpuShares": one.cpu_mhz,
            "ReservableCpuCores": list(one.cpus),
            "TotalCpuCores": int(one.attributes.get("cpu.numcores", len(one.cpus))),
        },
        "Memory": {"MemoryMB": one.memory_mb},
        "Disk": {"DiskMB": one.disk_mb},
        "Networks": [{"Mode": "host", "IP": address} for address in one.addresses],
        "NodeNetworks": [host],
        "Devices": node_devices(one),
        "MinDynamicPort": one.min_dynamic_port,
        "MaxDynamicPort": one.max_dynamic_port,
    }
    reserved = {
        "Cpu": {"CpuShares": one.reserved_cpu_mhz, "ReservedCpuCores": None},
        "Memory": {"MemoryMB": one.reserved_memory_mb},
        "Disk": {"DiskMB": one.reserved_disk_mb},
        "Networks": {"ReservedHostPorts": ",".join(map(str, sorted(one.reserved_ports)))},
    }
    return {"NodeResources": total, "ReservedResources": reserved}
