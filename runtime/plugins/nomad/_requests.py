"""Turns the agent's values into the fields of a plugin's `SetConfig` and `StartTask`."""

from pathlib import Path
from typing import Any

import msgpack

from corelet.cgroupslib import CpuSet, Topology
from corelet.drivers import Mount, TaskRun
from corelet.runtime.plugins.nomad import _protocol as protocol
from corelet.runtime.plugins.nomad._quirks import Quirks
from corelet.runtime.plugins.nomad._schema import SchemaConfig

Fields = dict[str, Any]

_PLUGIN_PORTS = 14000, 14512  # Nomad's defaults, for a plugin's own helpers where sockets fail.


def task_id(run: TaskRun[Any]) -> str:
    return f"{run.alloc_id}/{run.task_name}/{run.id.partition('.')[2]}"


def settings_fields(config: SchemaConfig, topology: Topology, mhz_per_cpu: int) -> Fields:
    nodes = {id_: node.cpus for id_, node in topology.nodes.items()} or {0: topology.cpus}

    def group_of(cpu: int, groups: dict[int, CpuSet]) -> int:
        return next((id_ for id_, cpus in groups.items() if cpu in cpus), 0)

    def distance(first: int, second: int) -> int:
        node = topology.nodes.get(first)
        return node.distances.get(second, 10) if node else 10

    speeds = dict.fromkeys(("base_mhz", "top_mhz", "guessed_mhz"), mhz_per_cpu)
    sockets = dict(topology.sockets)
    machine = {
        "nodes": list(nodes),
        "distances": {"size": len(nodes), "values": [distance(a, b) for a in nodes for b in nodes]},
        "cores": [
            {"id": cpu, "node": group_of(cpu, nodes), "socket": group_of(cpu, sockets), **speeds}
            for cpu in topology.cpus
        ],
        "total_mhz": mhz_per_cpu * len(topology.cpus),
    }
    lowest, highest = _PLUGIN_PORTS
    return {
        "config": msgpack.packb(config.values),
        "agent": {"driver": {"lowest_port": lowest, "highest_port": highest, "topology": machine}},
        "api_version": protocol.API_VERSION,
    }


def task_fields(
    run: TaskRun[SchemaConfig],
    *,
    quirks: Quirks,
    node_id: str,
    fifos: tuple[Path, Path],
    resolv_conf: str,
    mounts_hosts_file: bool,
    plugin_cpu_count: int,
) -> Fields:
    config, mounts, network = run.config.values, list(run.mounts), run.network
    if quirks.devices_option and run.device_files:
        devices = [*(config.get(quirks.devices_option) or ()), *run.device_files]
        config = {**config, quirks.devices_option: devices}
    if network and network.hosts and mounts_hosts_file:
        mounts.append(Mount(source=network.hosts, target="/etc/hosts"))
    return {
        "id": task_id(run),
        "name": run.task_name,
        "group_name": run.group_name,
        "job_name": run.job_name,
        "job_id": run.job_id,
        "parent_job_id": run.env.get("NOMAD_JOB_PARENT_ID", ""),
        "namespace": run.namespace,
        "alloc_id": run.alloc_id,
        "node_id": node_id,
        "config": msgpack.packb(config),
        "env": {**run.env, **run.cgroup.without_cgroup().marker},
        "user": run.user,
        "alloc_dir": str(run.dirs.root.parent.absolute()),
        "stdout_path": str(fifos[0]),
        "stderr_path": str(fifos[1]),
        "resources": _resources(run, plugin_cpu_count),
        "mounts": [
            {
                "target": mount.target,
                "source": str(mount.source.absolute()),
                "read_only": mount.read_only,
                "propagation": mount.propagation,
            }
            for mount in mounts
        ],
        "devices": [
            {"target": path, "source": path, "permissions": "rwm"} for path in run.device_files
        ],
        "network": network
        and {
            "mode": protocol.GROUP_NETWORK,
            "path": str(network.path.absolute()),
            "hosts": {"hostname": network.hostname, "address": network.address},
        },
        "dns": _dns(resolv_conf) if resolv_conf else None,
    }


def _resources(run: TaskRun[Any], plugin_cpu_count: int) -> Fields:
    limits = run.limits
    own_ports = [port for port in run.ports if port.task]
    cpus_worth = limits.cpu_mhz * run.node_cpu_count / max(run.node_cpu_mhz, 1)
    return {
        "allocated": {
            "cpu": {"mhz": limits.cpu_mhz},
            "memory": {"mb": limits.memory_mb, "max_mb": limits.memory_max_mb},
            "networks": [
                {
                    "address": port.host_ip,
                    "ports": [{"label": port.label, "value": port.value} for port in own_ports],
                }
                for port in own_ports[:1]
            ],
        },
        "linux": {
            "shares": limits.cpu_mhz,
            "memory_bytes": limits.memory_mb << 20,
            # Never empty, as Nomad has it for a shared task: that would mean every cpu.
            "cpuset_cpus": str(run.cpus),
            "cpuset_cgroup": next(iter(run.cgroup.directories), ""),
            # A plugin multiplies this by the cpus that it sees, which leave out the reserved ones.
            "fraction": cpus_worth / plugin_cpu_count,
        },
        "ports": [
            {"label": port.label, "value": port.value, "to": port.inside, "host_ip": port.host_ip}
            for port in run.ports
        ],
    }


def _dns(resolv_conf: str) -> Fields:
    lines = [line.split() for line in resolv_conf.splitlines()]
    keys = {"servers": "nameserver", "searches": "search", "options": "options"}
    return {
        field: [word for line in lines if line[:1] == [key] for word in line[1:]]
        for field, key in keys.items()
    }
