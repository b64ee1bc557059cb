"""One value of a metric, and the two forms in which such values are served."""

import datetime
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

Labels = Mapping[str, str]


class Sample(NamedTuple):
    name: str  # With dots, as in Nomad's JSON. Prometheus has underscores for them.
    value: float
    labels: Labels
    is_counter: bool = False
    help: str = ""


def as_prometheus(samples: Iterable[Sample]) -> bytes:
    families: dict[str, Metric] = {}
    for sample in samples:
        name = sample.name.replace(".", "_")
        if name not in families:
            kind = "counter" if sample.is_counter else "gauge"
            # The library would add "_total" to the name of a counter, and Nomad's have none.
            if sample.is_counter and not name.endswith("_total"):
                kind = "unknown"
            stem = name.removesuffix("_total") if kind == "counter" else name
            families[name] = Metric(stem, sample.help or name, kind)
        families[name].add_sample(name, dict(sample.labels), sample.value)
    return generate_latest(_Families(families.values()))


def as_json(samples: Iterable[Sample], now: datetime.datetime) -> dict[str, Any]:
    """Give Nomad's summary. A counter has its running total, and not that of the last seconds."""
    gauges, counters = [], []
    for name, value, labels, is_counter, _ in samples:
        if is_counter:
            totals = dict.fromkeys(("Sum", "Min", "Max", "Mean"), value)
            rest = {"Count": 1, "Rate": 0, "Stddev": 0}
            counters.append({"Name": name, "Labels": labels, **totals, **rest})
        else:
            gauges.append({"Name": name, "Labels": labels, "Value": value})
    return {
        "Timestamp": f"{now:%Y-%m-%d %H:%M:%S} +0000 UTC",
        "Gauges": gauges,
        "Counters": counters,
        **dict.fromkeys(("PrecisionGauges", "Points", "Samples"), ()),
    }


@attrs.frozen
class _Families(Collector):
    _families: Iterable[Metric]

    def collect(self) -> Iterator[Metric]:
        return iter(self._families)
