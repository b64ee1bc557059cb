"""Which servers to call, and with which certificates."""

import ipaddress
import re
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from corelet.addresses import host_and_port

if TYPE_CHECKING:  # A node that has no Consul never imports it.
    from corelet.consul import ConsulSettings

RPC_PORT = 4647
_LABEL = r"[\w-]{1,63}"
_ADDRESS = re.compile(
    rf"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>{_LABEL}(?:\.{_LABEL})*\.?))(?::(?P<port>\d{{1,5}}))?",
    re.ASCII,
)


@attrs.frozen
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return host_and_port(self.host, self.port)


def parse_address(text: str) -> Address:
    """Read `host`, `host:port`, `[ipv6]:port` or a bare IPv6 address."""
    if "provider=" in text or text.startswith("exec="):
        # Not quoted, since such a text often holds a cloud's credentials.
        raise ValueError(
            "cannot find servers by cloud auto-join (provider=... or exec=...): corelet does "
            "not support it. List the servers' addresses, or a DNS name that resolves to them."
        )
    if _is_ipv6(text):
        return Address(text, RPC_PORT)
    found = _ADDRESS.fullmatch(text)
    if found and (found["host"] or _is_ipv6(found["ipv6"])):
        port = int(found["port"] or RPC_PORT)
        if 0 < port < 65536:
            return Address(found["host"] or found["ipv6"], port)
    raise ValueError(
        f"cannot read {text[:100]!r} as a server's address: write a host and its RPC port, "
        f'like "10.0.0.5:{RPC_PORT}" or "nomad.example.com", with no http://'
    )


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


@attrs.frozen(kw_only=True)
class RpcTls:
    ca_file: Path
    cert_file: Path
    key_file: Path
    verify_server_hostname: bool = False  # The authority is checked either way.
    only_tls13: bool = False


@attrs.frozen(kw_only=True)
class RpcSettings:
    """How the node finds its servers."""

    servers: tuple[str, ...] = attrs.field()
    region: str = "global"
    tls: RpcTls | None = None
    consul: "ConsulSettings | None" = None  # It is asked whenever no known server answers.
    # The longest pause between two rounds of dialling.
    retry_interval_s: float = attrs.field(default=30.0, validator=attrs.validators.gt(0))
    # How many such intervals may pass before the first connection. 0 is no limit.
    retry_max: int = attrs.field(default=0, validator=attrs.validators.ge(0))

    @servers.validator
    def _check_servers(self, _field: object, servers: tuple[str, ...]) -> None:
        if not servers and not self.consul:
            raise ValueError("cannot join a cluster with no servers: list at least one")
        for text in servers:
            parse_address(text)
