"""The agent's `telemetry` block."""

import attrs


@attrs.frozen(kw_only=True)
class Telemetry:
    """Which of Nomad's metrics are served, and with which labels."""

    publishes_allocations: bool = True
    publishes_node: bool = True
    has_dispatched_summaries: bool = True
    has_host_label: bool = True
    uses_node_name: bool = False  # As the value of the `host` label.
    meta_labels: tuple[str, ...] = ()  # The keys of a task's `meta` that become labels.
    prefix_filter: tuple[str, ...] = ()  # Each begins with "+" or "-".
    filter_default: bool = True

    def allows(self, name: str) -> bool:
        """Whether to serve the metric of this dotted name. The longest prefix decides."""
        rules = (rule for rule in self.prefix_filter if name.startswith(rule[1:]))
        rule = max(rules, key=lambda rule: (len(rule), rule[0] == "-"), default=None)
        return rule[0] == "+" if rule else self.filter_default
