"""corelet's own metrics of the node's cpus."""

from collections.abc import Iterator
from typing import get_args

from corelet.api.metrics._samples import Sample
from corelet.cgroupslib import Level, Split
from corelet.runtime import CpuManagerCounts

# Each counter's field of `CpuManagerCounts`, and its help.
_COUNTERS = {
    "waits": ("waits", "Allocations that have had to wait for cpus."),
    "wait_seconds": ("waited_s", "The length of the waits that are over."),
    "drifts": ("drifts", "Differences from the ledger that audits have found."),
    "failed_repairs": ("failed_repairs", "Repairs that the kernel refused."),
    "machine_changes": ("machine_changes", "Changes to the usable cpus."),
    "moves": ("moves", "Changes to a task's reserved cpus."),
    "evictions": ("evictions", "Runs that were ended for want of a cpu."),
    "reclaims": ("reclaims", "Times that an owner took back the cpus that it lent."),
}


def core_samples(split: Split, level: Level, counts: CpuManagerCounts) -> Iterator[Sample]:
    for partition, cpus in (("share", split.share), ("reserve", split.reserve)):
        yield Sample("corelet.cpus", len(cpus), {"partition": partition}, help="Usable cpus.")
    yield Sample("corelet.cpus_lent", len(split.lent), {}, help="Reserved cpus that are lent.")
    for name in get_args(Level):
        yield Sample(
            "corelet.isolation", int(name == level), {"level": name}, help="1 if in force."
        )
    yield Sample("corelet.cpu.waiting", counts.waiting, {}, help="Allocations now waiting.")
    for name, (field, text) in _COUNTERS.items():
        yield Sample(f"corelet.cpu.{name}_total", getattr(counts, field), {}, True, text)
