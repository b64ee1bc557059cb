"""The `telemetry` block."""

from collections.abc import Mapping
from typing import Any

from corelet.agent.config._files import Readers
from corelet.jobspec import hcl
from corelet.runtime.operations import Telemetry


def _prefix_rules(value: hcl.Value) -> tuple[str, ...]:
    rules = tuple(filter(None, hcl.to_strings(value)))
    if not all(rule[0] in "+-" for rule in rules):
        raise hcl.mismatch('prefixes that begin with "+" or "-"', value)
    return rules


_SWITCHES = """
    publish_allocation_metrics publish_node_metrics disable_dispatched_job_summary_metrics
    disable_hostname use_node_name filter_default include_alloc_metadata_in_metrics
    prometheus_metrics
"""
TELEMETRY_SETTINGS: Readers = {
    **{f"telemetry.{name}": hcl.to_bool for name in _SWITCHES.split()},
    "telemetry.allowed_metadata_keys_in_metrics": hcl.to_strings,
    "telemetry.prefix_filter": _prefix_rules,
}
TOKEN_FOR_METRICS = (
    "telemetry.prometheus_metrics is set, but unlike Nomad corelet serves /v1/metrics only to a "
    "local caller or one with a token. Give the scraper a token, or set "
    "corelet { public_metrics = true }."
)


def telemetry_settings(values: Mapping[str, Any]) -> Telemetry:
    def get(name: str, default: Any = False) -> Any:
        return values.get(f"telemetry.{name}", default)

    has_meta = get("include_alloc_metadata_in_metrics")
    return Telemetry(
        publishes_allocations=get("publish_allocation_metrics", True),
        publishes_node=get("publish_node_metrics", True),
        has_dispatched_summaries=not get("disable_dispatched_job_summary_metrics"),
        has_host_label=not get("disable_hostname"),
        uses_node_name=get("use_node_name"),
        meta_labels=tuple(get("allowed_metadata_keys_in_metrics", ()) if has_meta else ()),
        prefix_filter=get("prefix_filter", ()),
        filter_default=get("filter_default", True),
    )
