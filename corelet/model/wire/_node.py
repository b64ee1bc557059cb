"""A node in Nomad's shape, for the API and for a cluster's servers, which each add their own."""

import ipaddress
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from corelet.model._node import DeviceInstance, HostNetwork, Node

Wire = dict[str, Any]


def node_to_wire(
    node: Node, *, processors: Wire, device_attribute: Callable[[str], Wire] | None = None
) -> Wire:
    """Encode what a node knows of itself.

    `processors` joins `NodeResources`: users are shown the real cpus, and servers only a count.
    A device's attributes are strings, unless `device_attribute` gives them types.
    """
    encode = device_attribute or (lambda text: {"String": text})
    return {
        "ID": node.id,
        "Name": node.name,
        "Datacenter": node.datacenter,
        "NodeClass": node.node_class,
        "NodePool": node.node_pool,
        "Attributes": dict(node.attributes),
        "Meta": dict(node.meta),
        "Drivers": {
            name: {
                "Attributes": dict(driver.attributes),
                "Detected": driver.detected,
                "Healthy": driver.healthy,
                "HealthDescription": driver.description,
            }
            for name, driver in node.drivers.items()
        },
        "HostVolumes": {
            name: {"Name": name, "Path": str(volume.path), "ReadOnly": volume.read_only, "ID": ""}
            for name, volume in node.host_volumes.items()
        },
        "HostNetworks": _host_networks(node) or None,
        "NodeResources": {
            **processors,
            **_networks(node),
            "Memory": {"MemoryMB": node.memory_mb},
            "Disk": {"DiskMB": node.disk_mb},
            "Devices": list(_devices(node, encode)) or None,
        },
        "ReservedResources": {
            "Cpu": {"CpuShares": node.reserved_cpu_mhz, "ReservedCpuCores": None},
            "Memory": {"MemoryMB": node.reserved_memory_mb},
            "Disk": {"DiskMB": node.reserved_disk_mb},
            "Networks": {"ReservedHostPorts": _ports(node.reserved_ports)},
        },
    }


def devices_by_model(devices: Iterable[DeviceInstance]) -> list[tuple[Wire, list[DeviceInstance]]]:
    """Group devices as Nomad lists them: each model's vendor, type and name, with its instances."""
    models: dict[str, list[DeviceInstance]] = {}
    for device in devices:
        models.setdefault(device.group, []).append(device)
    return [
        (dict(zip(("Vendor", "Type", "Name"), name.split("/", 2), strict=True)), instances)
        for name, instances in models.items()
    ]


def _devices(node: Node, encode: Callable[[str], Wire]) -> Iterator[Wire]:
    for model, devices in devices_by_model(node.devices):
        # Nomad's attributes belong to the model, so only those that all instances share are sent.
        shared = set.intersection(*(set(device.attributes.items()) for device in devices))
        yield model | {
            "Attributes": {key: encode(text) for key, text in sorted(shared)},
            "Instances": [
                {
                    "ID": device.id,
                    "Healthy": device.healthy,
                    "HealthDescription": "" if device.healthy else "a device file is missing",
                    "Locality": None,
                }
                for device in devices
            ],
        }


def _host_networks(node: Node) -> Wire:
    return {
        name: {
            "Name": name,
            "CIDR": network.cidr,
            "Interface": network.interface,
            "ReservedPorts": _ports(network.reserved_ports),
        }
        for name, network in node.host_networks.items()
    }


def _networks(node: Node) -> Wire:
    device, mbits = (node.nics[0].name, node.nics[0].mbits) if node.nics else ("", 0)
    host = {"Mode": "host", "Device": device}
    networks = [
        host | {"IP": address, "CIDR": str(ipaddress.ip_network(address)), "MBits": mbits}
        for address in node.addresses
    ]
    modes = [mode for mode in ("bridge", "none") if mode not in node.missing_network_modes]
    modes += node.cni_modes
    by_alias = {"default": HostNetwork(addresses=node.addresses), **node.host_networks}
    addresses = [
        {
            "Alias": alias,
            "Address": address,
            "Family": "ipv6" if ":" in address else "ipv4",
            "Gateway": "",
            "ReservedPorts": _ports(network.reserved_ports),
        }
        for alias, network in by_alias.items()
        # IPv4 first: a server takes the first that has the port free, and the bridge has no IPv6.
        for address in sorted(network.addresses, key=lambda address: ":" in address)
    ]
    return {
        "Networks": [*({"Mode": mode} for mode in modes), *networks],  # In Nomad's order.
        "NodeNetworks": [host | {"MacAddress": "", "Speed": 0, "Addresses": addresses}],
        "MinDynamicPort": node.min_dynamic_port,
        "MaxDynamicPort": node.max_dynamic_port,
    }


def _ports(numbers: Iterable[int]) -> str:
    return ",".join(map(str, sorted(numbers)))
