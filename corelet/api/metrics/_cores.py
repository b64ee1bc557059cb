"""corelet's own metrics of the node's cpus."""

from collections.abc import Collection, Iterator, Mapping
from typing import get_args

from corelet.api.metrics._samples import Labels, Sample
from corelet.cgroupslib import CpuSet, Level, Split
from corelet.runtime import CpuManagerCounts
from corelet.runtime.operations import CpuTime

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
# The same for `CpuTime`.
_TIMES = {
    "owner": ("owner", "A reserved cpu's time in its owner."),
    "borrowed": ("borrowers", "A reserved cpu's time in borrowers."),
    "foreign": ("others", "A reserved cpu's time in other processes."),
    "interrupt": ("interrupts", "A reserved cpu's time in interrupts."),
    "steal": ("steal", "A reserved cpu's time that the hypervisor took."),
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


def reserved_samples(seconds: Mapping[int, CpuTime], noisy: Collection[int]) -> Iterator[Sample]:
    for cpu, time in seconds.items():
        labels = {"cpu": str(cpu)}
        for name, (field, text) in _TIMES.items():
            yield Sample(
                f"corelet.cpu.{name}_seconds_total", getattr(time, field), labels, True, text
            )
        yield Sample(
            "corelet.cpu.noisy", int(cpu in noisy), labels, help="1 if an intrusion lasts."
        )


def owner_samples(labels: Labels, cpus: CpuSet) -> Iterator[Sample]:
    for cpu in cpus:
        own = {**labels, "cpu": str(cpu)}
        yield Sample("corelet.cpu.owner_info", 1, own, help="The task that has reserved the cpu.")
