"""What Consul says of this host and its cluster, and what the agent says of itself."""

import base64
import hashlib
import random
from collections.abc import Mapping
from typing import Any, Literal

from corelet.addresses import host_and_port
from corelet.consul._client import ConsulClient, ConsulError
from corelet.consul._services import CHECK_ID_PREFIX, ConsulCheck, ConsulService
from corelet.consul._settings import ConsulSettings

ATTRIBUTE_PREFIXES = ("consul.", "unique.consul.")

_CLIENT_ID_PREFIX = "_nomad-client-"
_OWN_META = {"external-source": "nomad", "agent": "corelet"}
_MAX_OTHER_DATACENTERS = 8
_SECOND_NS = 10**9


async def read_attributes(client: ConsulClient) -> dict[str, str]:
    """Give the node's attributes. Without `consul.grpc`, servers place no Connect job here."""
    agent = _mapping(await client.call("GET", "/v1/agent/self", token=client.settings.token))
    config, debug = _mapping(agent.get("Config")), _mapping(agent.get("DebugConfig") or {})
    version, _, edition = str(config.get("Version", "")).partition("+")
    attributes = {
        "consul.version": version,
        "consul.revision": config.get("Revision"),
        "consul.datacenter": config.get("Datacenter"),
        "consul.server": str(bool(config.get("Server"))).lower(),
        "consul.sku": "ent" if edition.startswith("ent") else "oss",
        "consul.ft.namespaces": "false",
        "consul.partition": config.get("Partition"),
        "consul.dns.port": debug.get("DNSPort"),
        "unique.consul.name": config.get("NodeName"),
    }
    return {name: str(value) for name, value in attributes.items() if value}


async def list_local(client: ConsulClient, what: Literal["services", "checks"]) -> dict[str, Any]:
    """Give what the host's Consul agent has and the agent's token may read, by id."""
    listed = await client.call("GET", f"/v1/agent/{what}", token=client.settings.token)
    return {id_: _mapping(entry) for id_, entry in _mapping(listed).items()}


async def find_nomad_clients(client: ConsulClient) -> list[str]:
    """Give the ids under which Nomad's own clients have registered with this Consul agent."""
    return sorted(
        id_
        for id_, service in (await list_local(client, "services")).items()
        if id_.startswith(_CLIENT_ID_PREFIX) and service.get("Meta") != _OWN_META
    )


async def find_servers(client: ConsulClient) -> list[str]:
    """Give the RPC addresses of Nomad's servers, from the first datacenter that has any."""
    settings = client.settings
    datacenters = await client.call("GET", "/v1/catalog/datacenters", token=settings.token)
    names = [str(name) for name in _list(datacenters)]  # The nearest, which is ours, is first.
    others = random.sample(names[1:], min(len(names[1:]), _MAX_OTHER_DATACENTERS))
    failure = None
    for name in (*names[:1], *others):
        path = f"/v1/catalog/service/{settings.server_service_name}"
        params = {"dc": name, "tag": "rpc", "near": "_agent", "stale": ""}
        try:
            found = _list(await client.call("GET", path, token=settings.token, params=params))
        except ConsulError as error:
            failure = failure or error
            continue
        if found:
            return [
                host_and_port(
                    str(one.get("ServiceAddress") or one.get("Address")),
                    str(one.get("ServicePort")),
                )
                for one in map(_mapping, found)
            ]
    if failure:
        raise failure
    return []


def agent_service(
    settings: ConsulSettings,
    node_id: str,
    *,
    advertised: tuple[str, int],
    bound: tuple[str, int],
    check: Literal["http", "https", "tcp"],
) -> ConsulService:
    """Describe the agent's API as a service. `check` says how Consul can test it."""
    target = host_and_port(*(advertised if settings.checks_use_advertise else bound))
    digest = hashlib.sha1(node_id.encode(), usedforsecurity=False)
    id_ = _CLIENT_ID_PREFIX + base64.b32encode(digest.digest()).decode().lower()
    digest.update(repr((target, check, settings.client_http_check_name)).encode())
    health = ConsulCheck(
        id=CHECK_ID_PREFIX + digest.hexdigest(),
        name=settings.client_http_check_name,
        interval_ns=10 * _SECOND_NS,
        timeout_ns=5 * _SECOND_NS,
        tcp=target if check == "tcp" else "",
        http="" if check == "tcp" else f"{check}://{target}/v1/agent/health?type=client",
        tls_skip_verify=check == "https",  # The certificate is for a role, not for an address.
        failures_before_critical=settings.client_failures_before_critical,
        failures_before_warning=settings.client_failures_before_warning,
    )
    return ConsulService(
        id=id_,
        name=settings.client_service_name,
        address=advertised[0],
        port=advertised[1],
        tags=("http", *settings.tags),
        meta=_OWN_META,
        checks=(health,),
    )


def _mapping(value: object) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise ConsulError("cannot read Consul's answer: it is not the object that its API gives")
    return value


def _list(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise ConsulError("cannot read Consul's answer: it is not the list that its API gives")
    return value
