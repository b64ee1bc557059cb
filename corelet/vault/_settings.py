"""What the agent's `vault` block says."""

from collections.abc import Mapping

import attrs

from corelet.http_client import Address, TlsSettings
from corelet.model import Identity


@attrs.frozen(kw_only=True)
class VaultSettings:
    address: Address = Address(scheme="https", host="vault.service.consul", port=8200)
    tls: TlsSettings = TlsSettings()
    namespace: str = ""  # For a job that names none.
    auth_path: str = "jwt-nomad"
    role: str = ""  # For a job that names none. Blank leaves it to the auth method.
    # What a lone host signs for a task that has no identity for Vault. None for the usual one.
    default_identity: Identity | None = None
    extra_claims: Mapping[str, str] = attrs.field(factory=dict)  # With `${...}` in the values.
