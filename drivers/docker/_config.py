"""A task's `config` block and the agent's `plugin "docker"` block, under Nomad's names."""

from collections.abc import Mapping
from typing import Literal

import attrs

from corelet.durations import parse_duration

# Docker's defaults, less net_raw.
DEFAULT_CAPABILITIES = (
    "audit_write",
    "chown",
    "dac_override",
    "fowner",
    "fsetid",
    "kill",
    "mknod",
    "net_bind_service",
    "setfcap",
    "setgid",
    "setpcap",
    "setuid",
    "sys_chroot",
)


def seconds(duration: str) -> float:
    return parse_duration(duration) / 1e9


def _duration(_instance: object, _field: object, value: str | None) -> None:
    if value is not None:
        seconds(value)


def _endpoint(_instance: object, _field: object, value: str) -> None:
    if value and not value.startswith(("unix://", "tcp://", "http://", "https://")):
        raise ValueError(f"cannot use the endpoint {value!r}: write unix://PATH or tcp://HOST:PORT")


@attrs.frozen(kw_only=True)
class Auth:
    username: str = ""
    password: str = attrs.field(default="", repr=False)
    email: str = ""
    server_address: str = ""


@attrs.frozen(kw_only=True)
class Device:
    host_path: str
    container_path: str = ""
    cgroup_permissions: str = "rwm"


@attrs.frozen(kw_only=True)
class Healthchecks:
    disable: bool = False


@attrs.frozen(kw_only=True)
class Logging:
    type: str = ""
    driver: str = ""  # Another name for `type`.
    config: Mapping[str, str] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class BindOptions:
    propagation: str = ""


@attrs.frozen(kw_only=True)
class VolumeDriver:
    name: str = ""
    options: Mapping[str, str] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class VolumeOptions:
    no_copy: bool = False
    labels: Mapping[str, str] = attrs.field(factory=dict)
    driver_config: VolumeDriver | None = None


@attrs.frozen(kw_only=True)
class TmpfsOptions:
    size: int = 0
    mode: int = 0


@attrs.frozen(kw_only=True)
class Mount:
    type: Literal["volume", "bind", "tmpfs"] = "volume"
    target: str
    source: str = ""
    readonly: bool = False
    bind_options: BindOptions | None = None
    volume_options: VolumeOptions | None = None
    tmpfs_options: TmpfsOptions | None = None


@attrs.frozen(kw_only=True)
class TaskConfig:
    image: str
    image_pull_timeout: str = ""  # Empty for the plugin's.
    force_pull: bool = False
    load: str = ""
    auth: Auth | None = None
    auth_soft_fail: bool = False

    command: str = ""
    args: tuple[str, ...] = ()
    entrypoint: tuple[str, ...] = ()
    work_dir: str = ""
    group_add: tuple[str, ...] = ()
    init: bool = False
    interactive: bool = False
    labels: Mapping[str, str] = attrs.field(factory=dict)
    logging: Logging | None = None
    healthchecks: Healthchecks | None = None
    runtime: str = ""

    network_mode: str = ""
    network_aliases: tuple[str, ...] = ()
    ipv4_address: str = ""
    ipv6_address: str = ""
    mac_address: str = ""
    hostname: str = ""
    extra_hosts: tuple[str, ...] = ()
    dns_servers: tuple[str, ...] = ()
    dns_search_domains: tuple[str, ...] = ()
    dns_options: tuple[str, ...] = ()
    ports: tuple[str, ...] = ()
    port_map: Mapping[str, int] = attrs.field(factory=dict)

    volumes: tuple[str, ...] = ()
    volume_driver: str = ""
    mount: tuple[Mount, ...] = ()
    mounts: tuple[Mount, ...] = ()
    devices: tuple[Device, ...] = ()
    readonly_rootfs: bool = False
    shm_size: int = attrs.field(default=0, validator=attrs.validators.ge(0))
    storage_opt: Mapping[str, str] = attrs.field(factory=dict)

    cpuset_cpus: str = ""
    cpu_hard_limit: bool = False
    cpu_cfs_period: int = 100_000
    pids_limit: int = 0
    oom_score_adj: int = attrs.field(
        default=0, validator=[attrs.validators.ge(0), attrs.validators.le(1000)]
    )
    ulimit: Mapping[str, str] = attrs.field(factory=dict)
    sysctl: Mapping[str, str] = attrs.field(factory=dict)

    privileged: bool = False
    cap_add: tuple[str, ...] = ()
    cap_drop: tuple[str, ...] = ()
    security_opt: tuple[str, ...] = ()
    cgroupns: Literal["", "host", "private"] = ""
    ipc_mode: str = ""
    pid_mode: str = ""
    uts_mode: str = ""
    userns_mode: str = ""

    # Nomad has these. They are here so that `check` can refuse them as what they are.
    advertise_ipv6_address: bool = False
    container_exists_attempts: int = 0
    isolation: str = ""
    memory_hard_limit: int = 0
    tty: bool = False


@attrs.frozen(kw_only=True)
class Tls:
    cert: str
    key: str
    ca: str


@attrs.frozen(kw_only=True)
class PluginAuth:
    config: str = ""
    helper: str = ""


@attrs.frozen(kw_only=True)
class Volumes:
    enabled: bool = False
    selinuxlabel: str = ""


@attrs.frozen(kw_only=True)
class DanglingContainers:
    enabled: bool = True
    dry_run: bool = False
    period: str | None = attrs.field(default=None, validator=_duration)
    creation_grace: str | None = attrs.field(default=None, validator=_duration)


@attrs.frozen(kw_only=True)
class Gc:
    image: bool = True
    image_delay: str = attrs.field(default="3m", validator=_duration)
    container: bool = True
    dangling_containers: DanglingContainers = attrs.field(factory=DanglingContainers)


@attrs.frozen(kw_only=True)
class PluginConfig:
    endpoint: str = attrs.field(default="", validator=_endpoint)
    tls: Tls | None = None
    auth: PluginAuth = attrs.field(factory=PluginAuth)
    allow_privileged: bool = False
    allow_caps: tuple[str, ...] = DEFAULT_CAPABILITIES
    allow_runtimes: tuple[str, ...] = ("runc", "nvidia")
    volumes: Volumes = attrs.field(factory=Volumes)
    pids_limit: int = 0
    extra_labels: tuple[str, ...] = ()
    logging: Logging | None = None
    disable_log_collection: bool = False
    gc: Gc = attrs.field(factory=Gc)
    image_pull_timeout: str = attrs.field(default="5m", validator=_duration)
    pull_activity_timeout: str = attrs.field(default="2m", validator=_duration)

    infra_image: str | None = None
    infra_image_pull_timeout: str | None = attrs.field(default=None, validator=_duration)
    nvidia_runtime: str | None = None
    container_exists_attempts: int | None = None
    windows_allow_insecure_container_admin: bool | None = None

    def settings_without_effect(self) -> list[str]:
        """Those of Nomad's settings that are given, and mean nothing here."""
        dangling = self.gc.dangling_containers
        values = {
            "infra_image": self.infra_image,
            "infra_image_pull_timeout": self.infra_image_pull_timeout,
            "nvidia_runtime": self.nvidia_runtime,
            "container_exists_attempts": self.container_exists_attempts,
            "windows_allow_insecure_container_admin": self.windows_allow_insecure_container_admin,
            "gc.dangling_containers.period": dangling.period,
            "gc.dangling_containers.creation_grace": dangling.creation_grace,
        }
        return [name for name, value in values.items() if value is not None] + [
            f"extra_labels: {label}" for label in self.extra_labels if label.startswith("node")
        ]
