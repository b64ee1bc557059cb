"""The agent's `client { template { ... } }` block."""

import math

import attrs

from corelet.concurrency import Backoff
from corelet.gotemplate import FunctionPolicy
from corelet.model import TemplateWait


@attrs.frozen
class Wait:
    """A change is rendered once nothing has changed for `min_s`, or `max_s` has passed."""

    min_s: float
    max_s: float


@attrs.frozen(kw_only=True)
class Retry:
    """How a lookup that fails is tried again. Only refusals use up attempts, and no outage does."""

    attempts: int = 12  # After the first try. 0 is no limit.
    backoff: Backoff = Backoff(first_s=0.25, most_s=60, jitter=0.1)

    def is_used_up(self, refusals: int) -> bool:
        return 0 < self.attempts < refusals

    def gave_up(self) -> str:
        return f"It was refused {self.attempts + 1} times."


@attrs.frozen(kw_only=True)
class TemplateSettings:
    """The defaults are Nomad's."""

    denied_functions: tuple[str, ...] = ()
    reads_host_files: bool = False  # An absolute `source` is a file of the host.
    lends_consul_token: bool = False  # A task with no token of its own reads with the agent's.
    max_stale_s: float = math.inf  # How far behind the leader a Consul server may be.
    block_query_wait_s: float = 300
    wait: Wait = Wait(5, 240)  # For a template with none of its own.
    wait_bounds: Wait = Wait(0, math.inf)  # For a template's own.
    consul_retry: Retry = Retry()
    vault_retry: Retry = Retry()
    nomad_retry: Retry | None = None  # None to try for ever, as other calls to the servers do.

    def policy(self, *, has_consul: bool, has_vault: bool) -> FunctionPolicy:
        return FunctionPolicy(has_consul, has_vault, self.denied_functions)

    def wait_of(self, own: TemplateWait | None) -> Wait:
        if own is None or own == TemplateWait():
            return self.wait
        least_s, bounds = (own.min_ns or 0) / 1e9, self.wait_bounds
        both_s = least_s, (own.max_ns or 0) / 1e9 or 4 * least_s
        return Wait(*(min(max(one_s, bounds.min_s), bounds.max_s) for one_s in both_s))
