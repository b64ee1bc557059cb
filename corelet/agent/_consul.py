"""The agent's own service in Consul. Imported only by an agent that is told of one."""

import ipaddress
from typing import Literal
from urllib.parse import urlsplit

from corelet.agent.config._agent import HttpConfig
from corelet.consul import ConsulService, ConsulSettings, agent_service
from corelet.model import Node


def own_service(settings: ConsulSettings, http: HttpConfig, node: Node) -> ConsulService | None:
    """Describe the agent's API for Consul, unless `auto_advertise` is off."""
    if not settings.auto_advertise:
        return None
    advertised = urlsplit(f"//{node.attributes['unique.advertise.address']}")
    bound = ipaddress.ip_address(http.address)
    loopback = "::1" if bound.version == 6 else "127.0.0.1"
    check: Literal["http", "https", "tcp"] = "http"
    if http.tls:
        check = "tcp" if http.tls.client_ca else "https"  # Consul has no certificate to show us.
    return agent_service(
        settings,
        node.id,
        advertised=(advertised.hostname or "", advertised.port or http.port),
        bound=(loopback if bound.is_unspecified else http.address, http.port),
        check=check,
    )
