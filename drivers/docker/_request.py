"""Builds the engine's request to create a run's container."""

import json
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from corelet.drivers import DEFAULT_CAPABILITIES, DriverError
from corelet.drivers.docker._check import LABEL_PREFIX
from corelet.drivers.docker._config import DockerRun, Logging, PluginConfig, TaskConfig
from corelet.drivers.docker._mounts import mount_fields
from corelet.drivers.docker._paths import HostPaths
from corelet.drivers.docker._syntax import Image, capability_names, parse_ulimit, seccomp_file

Json = dict[str, Any]

AGENT_LABEL = f"{LABEL_PREFIX}agent_id"
RUN_LABEL = f"{LABEL_PREFIX}run_id"
ALLOC_LABEL = f"{LABEL_PREFIX}alloc_id"
TASK_LABEL = f"{LABEL_PREFIX}task_name"
NETNS_HELPER_SUFFIX = "-usher"  # After a run's id, which has no dash. Running containers have it.

_MIB = 1 << 20
_MAX_SECCOMP_BYTES = _MIB
_OWN_NETWORK = ("network_mode", "network_aliases", "ipv4_address", "ipv6_address", "mac_address")
_DEFAULT_LOGGING = Logging(type="json-file", config={"max-file": "2", "max-size": "2m"})


def container_name(run_id: str) -> str:
    return f"corelet-{run_id}"


def build_request(run: DockerRun, plugin: PluginConfig, *, agent_id: str, paths: HostPaths) -> Json:
    """Build all but the container's cgroup and cpus. Only `paths` touches the host."""
    config = run.config
    bindings = _port_bindings(run)
    health_is_off = config.healthchecks and config.healthchecks.disable
    host_config = {
        **_resources(run, plugin),
        **_capabilities(config, plugin),
        "Privileged": config.privileged,
        "SecurityOpt": [_security_opt(text, paths) for text in config.security_opt],
        "GroupAdd": config.group_add,
        "Init": config.init,
        "Runtime": config.runtime,
        "LogConfig": _log_config(config, plugin),
        "CgroupnsMode": config.cgroupns,
        "IpcMode": config.ipc_mode,
        "PidMode": config.pid_mode,
        "UTSMode": config.uts_mode,
        "UsernsMode": config.userns_mode,
        "Sysctls": dict(config.sysctl),
        **_network(run),
        "PortBindings": bindings,
        **mount_fields(run, plugin, paths),
        "VolumeDriver": config.volume_driver,
        "Devices": [
            {
                "PathOnHost": device.host_path,
                "PathInContainer": device.container_path or device.host_path,
                "CgroupPermissions": device.cgroup_permissions or "rwm",
            }
            for device in config.devices
        ]
        + [
            {"PathOnHost": path, "PathInContainer": path, "CgroupPermissions": "rw"}
            for path in run.device_files
        ],
        "ReadonlyRootfs": config.readonly_rootfs,
        "ShmSize": config.shm_size,
        "StorageOpt": dict(config.storage_opt),
    }
    return _without_empty(
        {
            "Image": str(Image.parse(config.image)),
            "Entrypoint": config.entrypoint,
            "Cmd": (config.command, *config.args) if config.command else config.args,
            "Env": _environment(run),
            "User": run.user,
            # For the stops that are the engine's own, as when it shuts down.
            "StopSignal": run.kill_signal and str(run.kill_signal.value),
            "WorkingDir": config.work_dir,
            "OpenStdin": config.interactive,
            "Tty": config.tty,
            "Labels": _labels(run, plugin, agent_id),
            "Healthcheck": {"Test": ["NONE"]} if health_is_off else None,
            "Hostname": None if run.network else config.hostname,
            "MacAddress": config.mac_address,
            "ExposedPorts": {port: {} for port in bindings},
            "NetworkingConfig": _networking(config),
            "HostConfig": _without_empty(host_config),
        }
    )


def _without_empty(fields: Mapping[str, Any]) -> Json:
    """Leave out empty fields, which then take the image's or the engine's default."""
    return {name: value for name, value in fields.items() if value}


def _environment(run: DockerRun) -> list[str]:
    mapped = {f"NOMAD_PORT_{label}": str(port) for label, port in run.config.port_map.items()}
    entries = []
    for name, value in {**run.env, **mapped}.items():
        if not name or "\0" in name + value:  # The engine's own refusal would quote the value.
            raise DriverError(f"cannot set the variable {name!r}: it has no name, or holds a NUL")
        entries.append(f"{name}={value}")
    return entries


def _labels(run: DockerRun, plugin: PluginConfig, agent_id: str) -> dict[str, str]:
    available = {
        "job_name": run.job_name,
        "job_id": run.job_id,
        "task_group_name": run.group_name,
        "task_name": run.task_name,
        "namespace": run.namespace,
    }
    extra = {
        name: value
        for name, value in available.items()
        if any(fnmatchcase(name, pattern) for pattern in plugin.extra_labels)
    }
    # Not always: a Nomad on the same engine removes unknown containers that have this label.
    if plugin.extra_labels:
        extra["alloc_id"] = run.alloc_id
    return {
        **run.config.labels,
        **{f"com.hashicorp.nomad.{name}": value for name, value in extra.items()},
        ALLOC_LABEL: run.alloc_id,
        TASK_LABEL: run.task_name,
        AGENT_LABEL: agent_id,
        RUN_LABEL: run.id,
    }


def _resources(run: DockerRun, plugin: PluginConfig) -> Json:
    config, limits = run.config, run.limits
    hard_mb = max(limits.memory_max_mb, 0) if limits.memory_max_mb else limits.memory_mb
    ulimits = {name: parse_ulimit(text) for name, text in config.ulimit.items()}
    if priority := limits.realtime_priority:  # So that a thread may go lower, and come back.
        ulimits.setdefault("rtprio", (priority, priority))
    resources = {
        "Memory": hard_mb * _MIB,
        "MemorySwap": hard_mb * _MIB,  # Counts memory too, so this allows no swap.
        "MemoryReservation": limits.memory_mb * _MIB if limits.memory_max_mb else 0,
        "CpuShares": min(max(limits.cpu_mhz, 2), 262_144),  # The kernel's range.
        "PidsLimit": _pids_limit(run, plugin),
        "OomScoreAdj": config.oom_score_adj or plugin.oom_score_adj,
        "Ulimits": [
            {"Name": name, "Soft": soft, "Hard": hard} for name, (soft, hard) in ulimits.items()
        ],
    }
    if config.cpu_hard_limit:
        period_us = config.cpu_cfs_period or 100_000
        quota_us = period_us * limits.cpu_mhz * run.node_cpu_count // run.node_cpu_mhz
        resources |= {"CpuPeriod": period_us, "CpuQuota": max(quota_us, 1000)}  # The minimum.
    return resources


def resized_fields(run: DockerRun, plugin: PluginConfig) -> Json:
    """Give the options of the SDK's `update_container`. To an update, 0 means "as it is"."""
    fields = _resources(run, plugin)
    hard = fields["Memory"] or 1 << 62
    return {
        "mem_limit": hard,
        "memswap_limit": hard,
        "mem_reservation": run.limits.memory_mb * _MIB,  # An earlier one may be above `hard`.
        "cpu_shares": fields["CpuShares"],
        "cpu_quota": fields.get("CpuQuota"),
    }


def _pids_limit(run: DockerRun, plugin: PluginConfig) -> int:
    asked, most = run.config.pids_limit, run.limits.pids
    if 0 < most < asked:  # The task's cgroup would silently hold it to less.
        raise DriverError(
            f"cannot raise pids_limit above {most}, which is every task's limit on this host. "
            f"Add corelet {{ pids_limit = {asked} }} to the agent's configuration."
        )
    return min((limit for limit in (asked, plugin.pids_limit, most) if limit > 0), default=0)


def _capabilities(config: TaskConfig, plugin: PluginConfig) -> Json:
    allowed = set(capability_names(plugin.allow_caps))
    added = set(capability_names(config.cap_add))
    dropped = set(capability_names(config.cap_drop))
    if "all" in added:
        kept, removed = added, dropped - {"all"}
    else:
        # Named in full, so that the engine's own defaults add nothing.
        base = {name for name in DEFAULT_CAPABILITIES if allowed & {name, "all"}}
        kept, removed = (added if "all" in dropped else base | added) - dropped, {"all"}
    return {"CapAdd": sorted(map(str.upper, kept)), "CapDrop": sorted(map(str.upper, removed))}


def _security_opt(text: str, paths: HostPaths) -> str:
    """Put a seccomp profile's content in place of its name, as the engine wants it."""
    if not (source := seccomp_file(text)):
        return text
    with paths.open(paths.dirs.root, source) as file:
        content = file.read(_MAX_SECCOMP_BYTES)
    try:
        return f"seccomp={json.dumps(json.loads(content))}"
    except (ValueError, RecursionError) as error:
        raise DriverError(
            f"cannot read the seccomp profile {source!r}: it must be JSON, of 1 MiB at most"
        ) from error


def _log_config(config: TaskConfig, plugin: PluginConfig) -> Json:
    kind, options = _DEFAULT_LOGGING.type, _DEFAULT_LOGGING.config
    for logging in filter(None, (plugin.logging, config.logging)):
        if logging.type or logging.driver or logging.config:
            kind, options = logging.type or logging.driver or kind, logging.config
    return {"Type": kind, "Config": dict(options)}


def _port_bindings(run: DockerRun) -> Json:
    config = run.config
    own = {port.label: port for port in run.ports if port.task == run.task_name}
    known = {port.label: port for port in run.ports if not port.task} | own
    for label in config.ports:
        if label not in known:
            raise DriverError(
                f"cannot publish the port {label!r}: add it to the group's network block"
            )
    for label in config.port_map:
        if label not in own:
            raise DriverError(
                f"cannot map the port {label!r}: port_map is for ports in the task's resources "
                "block. Give a group's port a `to`, and name it in `ports`."
            )
    if config.network_mode == "host" or run.network:
        return {}
    bindings: Json = {}
    for label in dict.fromkeys([*config.ports, *own]):
        port = known[label]
        inner = config.port_map.get(label, port.inside)
        for protocol in ("tcp", "udp"):
            outer = {"HostIp": port.host_ip, "HostPort": str(port.value)}
            bindings.setdefault(f"{inner}/{protocol}", []).append(outer)
    return bindings


def name_resolution(config: TaskConfig) -> Json:
    return {
        "ExtraHosts": config.extra_hosts,
        "Dns": config.dns_servers,
        "DnsSearch": config.dns_search_domains,
        "DnsOptions": config.dns_options,
    }


def _network(run: DockerRun) -> Json:
    if run.network is None:
        return {"NetworkMode": run.config.network_mode, **name_resolution(run.config)}
    for option in (*_OWN_NETWORK, "port_map"):
        if getattr(run.config, option):
            raise DriverError(
                f"cannot use {option}: the task shares its group's network. "
                "Remove it, or the `mode` of the group's network block."
            )
    return {"NetworkMode": f"container:{container_name(run.id + NETNS_HELPER_SUFFIX)}"}


def _networking(config: TaskConfig) -> Json:
    addresses = _without_empty(
        {"IPv4Address": config.ipv4_address, "IPv6Address": config.ipv6_address}
    )
    endpoint = _without_empty(
        {
            "Aliases": config.network_aliases,
            "IPAMConfig": addresses,
            "MacAddress": config.mac_address,  # Here since API 1.44, at the top before.
        }
    )
    return {"EndpointsConfig": {config.network_mode or "bridge": endpoint}} if endpoint else {}
