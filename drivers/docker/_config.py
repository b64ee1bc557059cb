"""A task's `config` block and the agent's `plugin "docker"` block, under Nomad's names."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Literal

import attrs

from corelet.drivers import DEFAULT_CAPABILITIES, TaskRun
from corelet.durations import parse_duration

_WITHOUT_EFFECT = (
    "infra_image",
    "infra_image_pull_timeout",
    "nvidia_runtime",
    "container_exists_attempts",
    "windows_allow_insecure_container_admin",
    "gc.dangling_containers.period",
    "gc.dangling_containers.creation_grace",
)
_OOM_SCORE = attrs.validators.and_(attrs.validators.ge(0), attrs.validators.le(1000))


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
    """A task's login for its image's registry."""

    username: str = ""
    password: str = attrs.field(default="", repr=False)
    email: str = ""
    server_address: str = ""


@attrs.frozen(kw_only=True)
class _DeviceConfig:
    host_path: str
    container_path: str = ""
    cgroup_permissions: str = "rwm"


@attrs.frozen(kw_only=True)
class _Healthchecks:
    disable: bool = False


@attrs.frozen(kw_only=True)
class Logging:
    """The engine's own log of a container."""

    type: str = ""
    driver: str = ""  # Another name for `type`.
    config: Mapping[str, str] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class _BindOptions:
    propagation: str = ""


@attrs.frozen(kw_only=True)
class _VolumeDriver:
    name: str = ""
    options: Mapping[str, str] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class _VolumeOptions:
    no_copy: bool = False
    labels: Mapping[str, str] = attrs.field(factory=dict)
    driver_config: _VolumeDriver | None = None


@attrs.frozen(kw_only=True)
class _TmpfsOptions:
    size: int = 0
    mode: int = 0


@attrs.frozen(kw_only=True)
class MountConfig:
    type: Literal["volume", "bind", "tmpfs"] = "volume"
    target: str
    source: str = ""
    readonly: bool = False
    bind_options: _BindOptions | None = None
    volume_options: _VolumeOptions | None = None
    tmpfs_options: _TmpfsOptions | None = None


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
    tty: bool = False
    labels: Mapping[str, str] = attrs.field(factory=dict)
    logging: Logging | None = None
    healthchecks: _Healthchecks | None = None
    runtime: str = ""

    network_mode: str = ""
    network_aliases: tuple[str, ...] = ()
    ipv4_address: str = ""
    ipv6_address: str = ""
    advertise_ipv6_address: bool = False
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
    mount: tuple[MountConfig, ...] = ()
    mounts: tuple[MountConfig, ...] = ()
    devices: tuple[_DeviceConfig, ...] = ()
    readonly_rootfs: bool = False
    shm_size: int = attrs.field(default=0, validator=attrs.validators.ge(0))
    storage_opt: Mapping[str, str] = attrs.field(factory=dict)

    cpuset_cpus: str = ""
    cpu_hard_limit: bool = False
    cpu_cfs_period: int = 100_000
    memory_hard_limit: int = attrs.field(default=0, validator=attrs.validators.ge(0))  # In MB.
    pids_limit: int = 0
    oom_score_adj: int = attrs.field(default=0, validator=_OOM_SCORE)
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

    # Nomad has these. They are here so that `check` can reject them by name.
    container_exists_attempts: int = 0
    isolation: str = ""


DockerRun = TaskRun[TaskConfig]


@attrs.frozen(kw_only=True)
class EngineTls:
    cert: str
    key: str
    ca: str


@attrs.frozen(kw_only=True)
class PluginAuth:
    """Where the agent finds logins for registries."""

    config: str = ""
    helper: str = ""


@attrs.frozen(kw_only=True)
class _VolumesConfig:
    enabled: bool = False
    selinuxlabel: str = ""


@attrs.frozen(kw_only=True)
class _DanglingContainers:
    enabled: bool = True
    dry_run: bool = False
    period: str | None = attrs.field(default=None, validator=_duration)
    creation_grace: str | None = attrs.field(default=None, validator=_duration)


@attrs.frozen(kw_only=True)
class Gc:
    """What the driver removes from the engine."""

    image: bool = True
    image_delay: str = attrs.field(default="3m", validator=_duration)
    container: bool = True
    dangling_containers: _DanglingContainers = attrs.field(factory=_DanglingContainers)


@attrs.frozen(kw_only=True)
class _AllowedModes:
    """The namespaces that a task may share without `allow_privileged`. `*` matches any text."""

    ipc_mode: tuple[str, ...] = ()
    pid_mode: tuple[str, ...] = ()
    userns_mode: tuple[str, ...] = ()
    uts_mode: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class PluginConfig:
    """The `config` of the agent's `plugin "docker"` block."""

    endpoint: str = attrs.field(default="", validator=_endpoint)
    tls: EngineTls | None = None
    auth: PluginAuth = attrs.field(factory=PluginAuth)
    allow_privileged: bool = False
    allowed_modes: _AllowedModes = _AllowedModes()
    allow_caps: tuple[str, ...] = DEFAULT_CAPABILITIES
    allow_runtimes: tuple[str, ...] = ("runc", "nvidia")
    volumes: _VolumesConfig = attrs.field(factory=_VolumesConfig)
    pids_limit: int = 0
    oom_score_adj: int = attrs.field(default=0, validator=_OOM_SCORE)  # For a task that sets none.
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
        """List the settings of Nomad's that are given, and mean nothing here."""
        given = [name for name in _WITHOUT_EFFECT if attrgetter(name)(self) is not None]
        labels = [label for label in self.extra_labels if label.startswith("node")]
        return given + [f"extra_labels: {label}" for label in labels]
