"""The settings that make an agent a client of Nomad's servers."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from corelet.agent.config import _schema as schema
from corelet.agent.config._schema import DRAIN
from corelet.agent.config._settings import Settings

if TYPE_CHECKING:  # A lone host never imports the cluster's part.
    from corelet.cluster import Drain
    from corelet.cluster.rpc import RpcSettings, RpcTls

INTRODUCTION_VARIABLE = "NOMAD_CLIENT_INTRO_TOKEN"


@attrs.frozen(kw_only=True)
class ClusterConfig:
    rpc: "RpcSettings"
    introduction_token: str = attrs.field(default="", repr=False)  # Blank to look for its file.
    http_urls: tuple[str, ...] = ()  # Of the servers. With none, they are at Nomad's usual port.
    http_tls: "RpcTls | None" = None
    acl_ttl_s: float
    max_allocs: int = 0
    drain: "Drain | None" = None
    leave_on_interrupt: bool = False
    leave_on_terminate: bool = False


def cluster_config(settings: Settings, introduction_token: str) -> ClusterConfig | None:
    """Give the settings for joining servers, or None for a lone host."""
    values = settings.values
    servers = [host for name in schema.SERVER_LISTS for host in values.get(name, ())]
    if not settings.is_joined:
        unused = (name for name in schema.CLUSTER_SETTINGS if values.get(name))
        settings.without_effect.update(f"{name} (there are no servers)" for name in unused)
        return None
    if values.get("server.enabled"):
        message = (
            "cannot both be a server and join others: corelet is never one of Nomad's servers. "
            "Remove the server block, and if this host is to be one, run `nomad agent` with it."
        )
        raise settings.mistake(message, "server.enabled")
    unused = (name for name in values if name.startswith("server.") and values[name])
    settings.without_effect.update(f"{name} (the servers decide)" for name in unused)

    from corelet.cluster import Drain
    from corelet.cluster.acl import TTL_S
    from corelet.cluster.rpc import RpcSettings

    rpc = settings.fields({"region": schema.NODE["region"], **schema.RETRIES})
    leaving = settings.fields(schema.LEAVING)
    if DRAIN in settings.blocks and not leaving:
        settings.without_effect.add(f"{DRAIN} (without leave_on_interrupt or leave_on_terminate)")
    tls = _tls(settings, "tls.rpc")
    consul = settings.consul() if values.get("consul.client_auto_join", True) else None
    return ClusterConfig(
        rpc=RpcSettings(servers=tuple(dict.fromkeys(servers)), tls=tls, consul=consul, **rpc),
        http_urls=values.get("corelet.server_http_addresses", ()),
        http_tls=tls or (_tls(settings, "tls.http") if values.get("tls.ca_file") else None),
        # A token is remembered together with its roles and policies.
        acl_ttl_s=min(values.get(name, TTL_S) for name in schema.ACL_TTLS),
        introduction_token=os.environ.get(INTRODUCTION_VARIABLE) or introduction_token,
        max_allocs=values.get("client.node_max_allocs", 0),
        drain=Drain(**settings.fields(schema.DRAIN_OPTIONS)) if DRAIN in settings.blocks else None,
        **leaving,
    )


def _tls(settings: Settings, switch: str) -> "RpcTls | None":
    from corelet.cluster.rpc import RpcTls

    if not settings.values.get(switch):
        return None
    files: dict[str, Path] = {}
    for name in ("ca_file", "cert_file", "key_file"):
        if not (path := settings.values.get(f"tls.{name}")):
            message = f"cannot speak TLS to the servers without {name}. Add it."
            raise settings.mistake(message, switch)
        files[name] = path
    verifies = settings.values.get("tls.verify_server_hostname", False)
    only_tls13 = settings.values.get("tls.tls_min_version") == "tls13"
    return RpcTls(verify_server_hostname=verifies, only_tls13=only_tls13, **files)
