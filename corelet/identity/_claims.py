"""What an identity says of its holder, under Nomad's names, and the check of one that is shown."""

import math
import uuid
from typing import Any

import attrs

from corelet.identity._workload import Workload, submitted_job_id
from corelet.model import Identity

MAX_JWT_LENGTH = 16 << 10
_AUDIENCE = "nomadproject.io"  # That of a default identity, and so the API's.


class IdentityError(Exception):
    """A JWT is not to be believed. The message can follow "Permission denied: "."""


class KeysUnavailableError(Exception):
    """No server has given a joined node its keys since the agent started."""


@attrs.frozen(kw_only=True)
class Claims:
    """Whose identity has been shown."""

    alloc_id: str
    task: str = ""  # Empty for a service.


def claims_for(workload: Workload, identity: Identity, now_s: float) -> dict[str, Any]:
    alloc, task, service = workload.alloc, workload.task, workload.service
    job, audience = alloc.job, identity.audience
    job_id, name = submitted_job_id(job), service.name if service else task.name if task else ""
    vault = task.vault if task and identity.name.startswith("vault_") else None
    consul = (task and task.consul) or alloc.group.consul
    is_for_consul = identity.name.startswith(("consul_", "consul-service_"))
    claims = {
        "aud": audience[0] if len(audience) == 1 else list(audience),
        "sub": ":".join((job.region, job.namespace, job_id, alloc.group_name, name, identity.name)),
        "jti": str(uuid.uuid4()),
        "iat": int(now_s),
        "nbf": int(now_s),
        "exp": identity.ttl_ns and math.ceil(now_s + identity.ttl_ns / 1e9),
        "nomad_namespace": job.namespace,
        "nomad_job_id": job_id,
        "nomad_allocation_id": alloc.id,
        # Never both, since Consul's binding rules tell a service from a task by this.
        "nomad_service": service and (workload.service_name or name),
        "nomad_task": not service and name,
        "vault_role": vault and vault.role,
        "vault_namespace": vault and vault.namespace,
        "consul_namespace": is_for_consul and consul and consul.namespace,
        "extra_claims": dict(workload.extra_claims),
    }
    return {name: value for name, value in claims.items() if value}


def key_id_of(token: str) -> str | None:
    """Give the id of the key that a JWT says it is signed with, or None if it is not a JWT."""
    if token.count(".") != 2 or len(token) > MAX_JWT_LENGTH or not token.isascii():
        return None
    import jwt

    try:
        return jwt.get_unverified_header(token).get("kid")
    except (jwt.PyJWTError, RecursionError):
        return None


def verify(token: str, public_key: dict[str, str]) -> Claims:
    """Check a JWT against a key of a JWKS, for use at the API."""
    import jwt

    key = jwt.PyJWK(public_key)
    # Only its end is checked: a clock that was put back must not lock every task out.
    checks = {"verify_aud": False, "verify_iat": False, "verify_nbf": False}
    try:
        found = jwt.decode(token, key, [key.algorithm_name], options=checks)  # type: ignore[arg-type]
    except jwt.ExpiredSignatureError:
        raise IdentityError("the workload identity has expired") from None
    except jwt.PyJWTError:
        raise IdentityError("the workload identity's signature is wrong") from None
    audience = found.get("aud") or ()
    audience = [audience] if isinstance(audience, str) else audience
    # Or whoever was shown an identity, such as a cloud's login, could read the job's variables.
    if _AUDIENCE not in audience and not found.get("sub", "").endswith(":default"):
        raise IdentityError(
            "the workload identity is for another audience. Use the task's default identity, "
            f'or add "{_AUDIENCE}" to its aud'
        )
    if not found.get("nomad_allocation_id"):
        raise IdentityError("the token is not a workload's identity")
    return Claims(alloc_id=found["nomad_allocation_id"], task=found.get("nomad_task", ""))
