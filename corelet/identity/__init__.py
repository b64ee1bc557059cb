"""Workload identities: the signed tokens that say which task or service holds them."""

from corelet.identity._workload import (
    CONSUL_DEFAULT,
    VAULT_DEFAULT,
    IdentitySource,
    Signer,
    Workload,
)
