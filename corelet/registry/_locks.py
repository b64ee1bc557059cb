"""A lock on a variable, which its holder must keep renewing.

A lock that is not renewed within its TTL is lost. The variable then stays locked for the delay, so
that the holder has time to notice before another takes over.
"""

import attrs

from corelet.durations import format_duration

_SECOND = 10**9
DEFAULT_NS = 15 * _SECOND
MIN_TTL_NS, MAX_TTL_NS = 10 * _SECOND, 24 * 3600 * _SECOND  # As in Nomad.


class LockedError(Exception):
    """The caller does not hold the variable's lock."""


@attrs.frozen(kw_only=True)
class Lock:
    id: str = attrs.field(repr=False)  # Whoever knows it holds the lock.
    ttl_ns: int = DEFAULT_NS
    delay_ns: int = DEFAULT_NS

    def is_held_by(self, lock_id: str) -> bool:
        import hmac  # Late, since it loads OpenSSL.

        return hmac.compare_digest(self.id.encode(), lock_id.encode(errors="replace"))

    def problem(self) -> str | None:
        most = format_duration(MAX_TTL_NS)
        if not MIN_TTL_NS <= self.ttl_ns <= MAX_TTL_NS:
            return f"give its lock a TTL from {format_duration(MIN_TTL_NS)} to {most}"
        if not 0 <= self.delay_ns <= MAX_TTL_NS:
            return f"give its lock a delay from 0s to {most}"
        return None
