"""When a secret is renewed, and when it is fetched anew. Times are seconds since 1970."""

import math
from typing import Any

import attrs

from corelet.vault import Secret

REREAD_S = 300  # For a secret that says nothing of its life.
_RENEWED_AFTER = 2 / 3  # Of a lease.
_LEAST_S = 1.0  # Between two fetches of one secret.


@attrs.frozen(kw_only=True)
class Schedule:
    """What is next done about a secret that is held."""

    renew_at: float = math.inf
    fetch_at: float = math.inf
    expires_at: float = math.inf  # Of a lease. From then on, the secret is of no use.


def is_leased(secret: Secret) -> bool:
    """Whether Vault revokes the secret when the token that fetched it ends."""
    return bool(secret.lease_id or secret.auth)


def after_fetch(secret: Secret, now: float, share: float) -> Schedule:
    """`share` is the part of a life that cannot be renewed after which a new one is fetched."""
    lease_s, is_renewable = _lease_of(secret)
    expires_at = now + lease_s if is_leased(secret) and lease_s else math.inf
    if is_leased(secret) and not lease_s:
        return Schedule()
    if is_leased(secret) and is_renewable:
        return Schedule(renew_at=now + lease_s * _RENEWED_AFTER, expires_at=expires_at)
    life_s = _life_s(secret, now)
    wait_s = life_s + 1 if _is_rotated(secret) else life_s * share
    return Schedule(fetch_at=now + max(wait_s, _LEAST_S), expires_at=expires_at)


def after_renewal(secret: Secret, renewal: Secret, now: float, share: float) -> Schedule:
    asked_s, (granted_s, is_renewable) = _lease_of(secret)[0], _lease_of(renewal)
    if is_renewable and granted_s >= asked_s:
        return Schedule(renew_at=now + granted_s * _RENEWED_AFTER, expires_at=now + granted_s)
    # It has met its maximum. The margin is of the whole lease, so the task has time to change.
    return Schedule(fetch_at=now + granted_s - asked_s * (1 - share), expires_at=now + granted_s)


def _lease_of(secret: Secret) -> tuple[int, bool]:
    holder = secret.auth or secret
    return max(holder.lease_duration, 0), holder.renewable


def _life_s(secret: Secret, now: float) -> float:
    data, lease_s = secret.data, _lease_of(secret)[0]
    if is_leased(secret):
        return lease_s
    if "certificate" in data and _seconds(data.get("expiration")) > now:
        return _seconds(data["expiration"]) - now
    if _is_rotated(secret):
        return _seconds(data["ttl"])
    if "secret_id" in data and _seconds(data.get("secret_id_ttl")):
        return _seconds(data["secret_id_ttl"])
    # KV v1 gives 32 days to a secret that has no `ttl` key, and a change must not wait that long.
    return lease_s if lease_s and "ttl" in data else min(lease_s or REREAD_S, REREAD_S)


def _is_rotated(secret: Secret) -> bool:
    """Whether Vault itself replaces it, as it does the password of a database's static role."""
    keys = secret.data.keys()
    is_scheduled = bool(keys & {"rotation_period", "rotation_schedule"})
    return is_scheduled and type(secret.data.get("ttl")) is int and not is_leased(secret)


def _seconds(value: Any) -> float:
    return float(value) if type(value) is int and 0 < value < 2**40 else 0.0
