"""Services and checks as Consul's agent API takes them. No I/O.

Consul refuses a field that it does not know, so an empty one is never sent.
"""

from collections.abc import Collection, Mapping
from typing import Any

import attrs

from corelet.durations import format_duration

CHECK_ID_PREFIX = "_nomad-check-"

# Consul adds these by itself.
_OWN_TAGGED_ADDRESSES = frozenset({"lan_ipv4", "wan_ipv4", "lan_ipv6", "wan_ipv6"})


@attrs.frozen(kw_only=True, repr=False)  # A header or a tag may hold a secret.
class ConsulCheck:
    id: str
    name: str
    timeout_ns: int
    interval_ns: int = 0
    ttl_ns: int = 0  # For a check whose results are sent to Consul.
    status: str = ""
    notes: str = ""
    http: str = ""
    method: str = ""
    body: str = ""
    header: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict)
    tcp: str = ""
    grpc: str = ""
    grpc_use_tls: bool = False
    tls_server_name: str = ""
    tls_skip_verify: bool = False
    success_before_passing: int = 0
    failures_before_critical: int = 0
    failures_before_warning: int = 0

    def to_wire(self) -> dict[str, object]:
        return _without_empty(
            CheckID=self.id,
            Name=self.name,
            Timeout=format_duration(self.timeout_ns),
            Interval=self.interval_ns and format_duration(self.interval_ns),
            TTL=self.ttl_ns and format_duration(self.ttl_ns),
            Status=self.status,
            Notes=self.notes,
            HTTP=self.http,
            Method=self.method,
            Body=self.body,
            Header=dict(self.header),
            TCP=self.tcp,
            GRPC=self.grpc,
            GRPCUseTLS=self.grpc_use_tls,
            TLSServerName=self.tls_server_name,
            TLSSkipVerify=self.tls_skip_verify,
            SuccessBeforePassing=self.success_before_passing,
            FailuresBeforeCritical=self.failures_before_critical,
            FailuresBeforeWarning=self.failures_before_warning,
        )


@attrs.frozen(kw_only=True, repr=False)
class ConsulService:
    id: str
    name: str
    kind: str = ""
    address: str = ""
    port: int = 0
    tags: tuple[str, ...] = ()
    meta: Mapping[str, str] = attrs.field(factory=dict)
    tagged_addresses: Mapping[str, tuple[str, int]] = attrs.field(factory=dict)
    weights: tuple[int, int] = (1, 1)  # While passing, and with a warning.
    enable_tag_override: bool = False
    checks: tuple[ConsulCheck, ...] = ()

    def to_wire(self) -> dict[str, Any]:
        tagged = self.tagged_addresses.items()
        return _without_empty(
            ID=self.id,
            Name=self.name,
            Kind=self.kind,
            Address=self.address,
            Port=self.port,
            Tags=list(self.tags),
            Meta=dict(self.meta),
            TaggedAddresses={tag: {"Address": host, "Port": port} for tag, (host, port) in tagged},
            Weights={"Passing": self.weights[0], "Warning": self.weights[1]},
            EnableTagOverride=self.enable_tag_override,
            Checks=[check.to_wire() for check in self.checks],
        )

    def matches(self, listed: Mapping[str, Any] | None, check_ids: Collection[str]) -> bool:
        """Whether Consul has the service as it is here, given the ids of its checks there."""
        if listed is None:
            return False
        wire = self.to_wire()
        ours = {id_ for id_ in check_ids if id_.startswith(CHECK_ID_PREFIX)}
        tagged = {
            tag: place
            for tag, place in (listed.get("TaggedAddresses") or {}).items()
            if tag in self.tagged_addresses or tag not in _OWN_TAGGED_ADDRESSES
        }
        fields = ("Kind", "Address", "Port", "Meta", "Weights", "EnableTagOverride")
        return (
            listed.get("Service") == self.name
            and all((listed.get(field) or None) == wire.get(field) for field in fields)
            and (self.enable_tag_override or set(listed.get("Tags") or ()) == set(self.tags))
            and tagged == wire.get("TaggedAddresses", {})
            and ours == {check.id for check in self.checks}
        )


def _without_empty(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
