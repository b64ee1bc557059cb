"""The agent's `client { template { ... } }` block."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from corelet.agent.config import _values as read
from corelet.agent.config._files import Readers
from corelet.hooks.templates import Retry, TemplateSettings, Wait
from corelet.jobspec import hcl
from corelet.jobspec.hcl import HclError, Value

_BLOCK = "client.template"
_RETRIES = ("consul_retry", "vault_retry", "nomad_retry")
_LONGEST_BLOCKING_S = 600  # Consul waits no longer.


def _names(value: Value) -> tuple[str, ...]:
    return tuple(hcl.to_strings(value))


def _pause(value: Value) -> float:
    if (seconds := read.seconds(value)) < 0.01:
        raise hcl.mismatch('a duration of at least "10ms"', value)
    return seconds


TEMPLATE_SETTINGS: Readers = {
    f"{_BLOCK}.{name}": reader
    for name, reader in {
        "function_denylist": _names,
        "function_blacklist": _names,
        "disable_file_sandbox": hcl.to_bool,
        "use_client_consul_token": hcl.to_bool,
        "max_stale": read.seconds,
        "block_query_wait": _pause,
        **{
            f"{wait}.{end}": read.seconds
            for wait in ("wait", "wait_bounds")
            for end in ("min", "max")
        },
        **{f"{retry}.attempts": read.count for retry in _RETRIES},
        **{f"{retry}.backoff": _pause for retry in _RETRIES},
        **{f"{retry}.max_backoff": read.seconds for retry in _RETRIES},
    }.items()
}


def template_settings(
    values: Mapping[str, Any], mistake: Callable[..., HclError]
) -> TemplateSettings:
    """Unlike elsewhere, a zero here is not the default."""
    names = (name for name in TEMPLATE_SETTINGS if name in values)
    given = {name.removeprefix(f"{_BLOCK}."): values[name] for name in names}
    default = TemplateSettings()

    def wait(name: str, least_s: float, most_s: float) -> Wait:
        found = Wait(given.get(f"{name}.min", least_s), given.get(f"{name}.max") or most_s)
        if found.min_s > found.max_s:
            message = f"cannot use {_BLOCK}.{name}: its min is over its max. Raise the max."
            raise mistake(message, f"{_BLOCK}.{name}.min", f"{_BLOCK}.{name}.max")
        return found

    # If only the `max` is given, the default `min` gives way to it.
    least_s = min(default.wait.min_s, given.get("wait.max") or math.inf)
    has_nomad_retry = any(name.startswith("nomad_retry.") for name in given)
    return TemplateSettings(
        denied_functions=given.get("function_denylist", ()) + given.get("function_blacklist", ()),
        reads_host_files=given.get("disable_file_sandbox", False),
        lends_consul_token=given.get("use_client_consul_token", False),
        max_stale_s=given.get("max_stale", default.max_stale_s),
        block_query_wait_s=min(
            given.get("block_query_wait", default.block_query_wait_s), _LONGEST_BLOCKING_S
        ),
        wait=wait("wait", least_s, max(default.wait.max_s, given.get("wait.min", 0))),
        wait_bounds=wait("wait_bounds", 0, math.inf),
        consul_retry=_retry(given, "consul_retry"),
        vault_retry=_retry(given, "vault_retry"),
        nomad_retry=_retry(given, "nomad_retry") if has_nomad_retry else None,
    )


def _retry(given: Mapping[str, Any], name: str) -> Retry:
    default = Retry()
    first_s = given.get(f"{name}.backoff", default.backoff.first_s)
    most_s = given.get(f"{name}.max_backoff", default.backoff.most_s) or math.inf
    backoff = attrs.evolve(default.backoff, first_s=first_s, most_s=max(most_s, first_s))
    return Retry(attempts=given.get(f"{name}.attempts", default.attempts), backoff=backoff)
