"""When a token is renewed, and when it must be replaced because renewing no longer helps."""

import math

import attrs

_ROUNDING_S = 2  # Vault gives whole seconds.


@attrs.frozen
class Lease:
    """The time that Vault last gave a token. Times are by trio's clock."""

    duration_s: int  # Zero for ever.
    expires_s: float
    is_last: bool = False  # The token has reached its maximum TTL.

    @classmethod
    def granted(cls, duration_s: int, now_s: float) -> "Lease":
        return cls(duration_s, now_s + duration_s if duration_s else math.inf)

    @classmethod
    def unknown(cls, duration_s: int) -> "Lease":
        """Give the lease of an earlier agent's token, which may have run out long ago."""
        return cls(duration_s, -math.inf)

    def renewed(self, duration_s: int, now_s: float) -> "Lease":
        """Give the lease after Vault was asked for the same duration again."""
        if not duration_s:  # Less than a second is left.
            return Lease(self.duration_s, now_s, is_last=True)
        has_moved = abs(now_s + duration_s - self.expires_s) > _ROUNDING_S
        is_last = not has_moved and (self.is_last or duration_s < self.duration_s)
        return Lease(duration_s, now_s + duration_s, is_last)

    def due_s(self, chance: float) -> float:
        """Give the time to renew or replace the token. `chance`, from 0 to 1, spreads tasks out."""
        share_left = (0.1 if self.is_last else 0.5) + 0.1 * chance
        return self.expires_s - self.duration_s * share_left
