"""An agent's whole configuration, from its files and flags."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import attrs

from corelet.agent._log_file import LogFileSettings
from corelet.agent.config import _schema as schema
from corelet.agent.config._client import ClientConfig
from corelet.agent.config._cluster import ClusterConfig, cluster_config
from corelet.agent.config._files import config_files
from corelet.agent.config._host import artifact_settings, bridge_settings, cni_settings
from corelet.agent.config._placement import alignment, preempting_types
from corelet.agent.config._settings import Settings, describe_mistake
from corelet.agent.config._telemetry import TOKEN_FOR_METRICS, telemetry_settings
from corelet.agent.config._templates import template_settings
from corelet.agent.config._vault import vault_settings
from corelet.hooks import DENIED_VARIABLES, DeniedUsers
from corelet.runtime import NodeSettings
from corelet.runtime.operations import Telemetry
from corelet.scheduler import SchedulerSettings

MAX_SHOWN_MISTAKES = 50
_LOOPBACK = "127.0.0.1"
# The setting that each flag of `corelet agent` overrides.
_FLAGS = {
    "bind": "bind_addr",
    "data_dir": "data_dir",
    "dc": "datacenter",
    "log_json": "log_json",
    "log_level": "log_level",
    "node": "name",
    "node_class": "client.node_class",
    "node_pool": "client.node_pool",
    "plugin_dir": "plugin_dir",
    "region": "region",
    "servers": "client.servers",
}


class ConfigError(Exception):
    """The configuration has a mistake, or asks for something unsafe."""


@attrs.frozen(kw_only=True)
class TlsFiles:
    cert: Path
    key: Path
    client_ca: Path | None  # If set, every caller must show a certificate that it signed.
    only_tls13: bool = False


@attrs.frozen(kw_only=True)
class HttpConfig:
    """Where the API listens, and who may call it."""

    address: str = _LOOPBACK
    other_addresses: tuple[str, ...] = ()
    port: int = 4646
    advertise: str = ""
    needs_token: bool = False
    has_public_metrics: bool = False
    tls: TlsFiles | None = None
    socket: Path | None = None  # None for the usual place.
    group_id: int | None = None
    allowed_hosts: frozenset[str] = frozenset()
    connections_per_address: int = 0  # 0 is no limit.
    handshake_s: float = 0  # 0 for the API's own.


@attrs.frozen(kw_only=True)
class AgentConfig:
    client: ClientConfig = ClientConfig()
    http: HttpConfig = HttpConfig()
    scheduler: SchedulerSettings = SchedulerSettings()
    telemetry: Telemetry = Telemetry()
    cluster: ClusterConfig | None = None  # None for a lone host.
    data_dir: Path | None = None
    alloc_dir: Path | None = None
    state_dir: Path | None = None
    log_file: LogFileSettings | None = None
    log_level: str = "info"
    log_json: bool = False
    warnings: tuple[str, ...] = ()


def load_config(paths: Sequence[Path], flags: Mapping[str, object] | None = None) -> AgentConfig:
    """Read files and folders of settings. Later ones override earlier, and flags all. Blocks."""
    settings, flags = Settings(), dict(flags or {})
    introduction_token = str(flags.pop("client_intro_token", None) or "")
    try:
        for path in config_files(paths):
            settings.add_file(path)
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
    for flag, value in flags.items():
        if value:
            settings.add_flag(flag.replace("_", "-"), _FLAGS[flag], value)
    settings.finish()
    readers: Mapping[str, Callable[[Settings], object]] = {
        "cluster": lambda settings: cluster_config(settings, introduction_token),
        "client": _client,
        "http": _http,
        "scheduler": _scheduler,
        "log_file": _log_file,
        "telemetry": lambda settings: telemetry_settings(settings.values),
    }
    parts = settings.fields(schema.AGENT)
    for name, reader in readers.items():
        with settings.noting_mistakes():
            parts[name] = reader(settings)
    if mistakes := list(dict.fromkeys(map(describe_mistake, settings.mistakes))):
        more = len(mistakes) - MAX_SHOWN_MISTAKES
        shown = [*mistakes[:MAX_SHOWN_MISTAKES], *[f"and {more} more"] * (more > 0)]
        raise ConfigError("\n".join(shown))
    warnings, values = settings.warnings(), settings.values
    if values.get("telemetry.prometheus_metrics") and not values.get("corelet.public_metrics"):
        warnings += (TOKEN_FOR_METRICS,)
    return AgentConfig(warnings=warnings, **parts)


def _log_file(settings: Settings) -> LogFileSettings | None:
    fields = settings.fields(schema.LOG_FILE)
    if "path" in fields:
        return LogFileSettings(**fields)
    settings.without_effect.update(
        f"{schema.LOG_FILE[key][0]} (without log_file)" for key in fields
    )
    return None


def _client(settings: Settings) -> ClientConfig:
    values = settings.values
    if not values.get("client.enabled", not values.get("server.enabled")):
        message = (
            "cannot be only a server: corelet runs its jobs on this host. "
            "To allow that, write client { enabled = true }."
        )
        raise settings.mistake(message, "client.enabled", "server.enabled")
    # An option that is given replaces its default, even with nothing.
    users, option = DeniedUsers(), "client.options."
    return ClientConfig(
        node=_node(settings),
        plugins=settings.plugins,
        driver_binaries=tuple(settings.binaries),
        bridge=bridge_settings(values),
        artifacts=artifact_settings(values),
        templates=template_settings(values, settings.mistake),
        consul=settings.consul(),
        vault=vault_settings(
            values, settings.mistake, settings.without_effect, is_joined=settings.is_joined
        ),
        host_level=values.get("corelet.isolation") == "host",
        has_cgroup_parent="client.cgroup_parent" in values,
        chroot_env=values.get("client.chroot_env") or None,
        denied_env=values.get(f"{option}env.denylist", DENIED_VARIABLES),
        denied_users=DeniedUsers(
            users=values.get(f"{option}user.denylist", users.users),
            drivers=values.get(f"{option}user.checked_drivers", users.drivers),
        ),
        **settings.fields(schema.CLIENT),
    )


def _node(settings: Settings) -> NodeSettings:
    values = settings.values
    node = NodeSettings(
        alignment=alignment(values, settings.mistake),
        meta=values.get("client.meta", {}),
        host_networks=values.get("client.host_network", {}),
        host_volumes=values.get("client.host_volume", {}),
        devices=tuple(settings.devices.values()),
        cni=cni_settings(values),
        **settings.fields(schema.NODE),
    )
    if node.min_dynamic_port > node.max_dynamic_port:
        message = (
            f"cannot give out ports from {node.min_dynamic_port} to {node.max_dynamic_port}. "
            "Make min_dynamic_port the lower."
        )
        raise settings.mistake(message, "client.min_dynamic_port", "client.max_dynamic_port")
    return node


def _scheduler(settings: Settings) -> SchedulerSettings:
    return SchedulerSettings(
        preempting=preempting_types(settings.values), **settings.fields(schema.SCHEDULER)
    )


def _http(settings: Settings) -> HttpConfig:
    values = settings.values
    first, *others = values.get("addresses.http") or [values.get("bind_addr") or _LOOPBACK]
    return HttpConfig(
        tls=_tls(settings),
        group_id=values.get("corelet.group"),
        address=first,
        other_addresses=tuple(others),
        **settings.fields(schema.HTTP),
    )


def _tls(settings: Settings) -> TlsFiles | None:
    values = settings.values
    verifies = values.get("tls.verify_https_client")
    if not values.get("tls.http"):
        if verifies:
            message = "cannot check callers' certificates without TLS. Add http = true."
            raise settings.mistake(message, "tls.verify_https_client")
        return None
    for name in ("cert_file", "key_file", *(["ca_file"] if verifies else [])):
        if not values.get(f"tls.{name}"):
            raise settings.mistake(f"cannot serve TLS without {name}. Add it.", "tls.http")
    return TlsFiles(
        cert=values["tls.cert_file"],
        key=values["tls.key_file"],
        client_ca=values["tls.ca_file"] if verifies else None,
        only_tls13=values.get("tls.tls_min_version") == "tls13",
    )
