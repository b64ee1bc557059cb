"""What the agent's `consul` block and Consul's environment variables say."""

import attrs

from corelet.http_client import Address, TlsSettings
from corelet.model import Identity


@attrs.frozen(kw_only=True)
class ConsulSettings:
    address: Address = Address(host="127.0.0.1", port=8500)
    tls: TlsSettings = TlsSettings()
    token: str = attrs.field(default="", repr=False)  # The agent's own.
    auth: str = attrs.field(default="", repr=False)  # `user:password`, for a proxy before Consul.
    timeout_s: float = 5.0
    auto_advertise: bool = True
    client_service_name: str = "nomad-client"
    client_http_check_name: str = "Nomad Client HTTP Check"
    client_failures_before_critical: int = 0
    client_failures_before_warning: int = 0
    tags: tuple[str, ...] = ()
    checks_use_advertise: bool = False
    client_auto_join: bool = True
    server_service_name: str = "nomad"
    service_auth_method: str = "nomad-workloads"
    task_auth_method: str = "nomad-workloads"
    # What a lone host signs for a service or a task that declares no identity of its own.
    service_identity: Identity | None = None
    task_identity: Identity | None = None
