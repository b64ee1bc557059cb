"""Workload identities: the signed tokens that say which task or service holds them."""

from corelet.identity._claims import Claims, IdentityError, KeysUnavailableError, key_id_of, verify
from corelet.identity._host_signer import HostSigner
from corelet.identity._workload import (
    CONSUL_DEFAULT,
    VAULT_DEFAULT,
    IdentitySource,
    Signer,
    Workload,
    submitted_job_id,
)
