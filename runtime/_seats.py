"""The cgroups of runs, and those that the kernel has and no record explains."""

from collections.abc import Collection

import attrs

from corelet.cgroupslib import Holding, Ledger, TaskCgroup


@attrs.frozen
class Seat:
    """One run's cgroup, and whose it is."""

    alloc_id: str
    task: str
    cgroup: TaskCgroup

    @classmethod
    def stray(cls, cgroup: TaskCgroup) -> "Seat":
        return cls(f"stray:{cgroup.name}", cgroup.name, cgroup)

    @property
    def is_stray(self) -> bool:
        return self.alloc_id.startswith("stray:")


def account_for(ledger: Ledger, seats: Collection[Seat]) -> Ledger:
    """Give the cgroups whose grant was lost a holding, so that they keep their cpus."""
    recorded = set(ledger.holdings)
    for seat in seats:
        if seat.alloc_id not in recorded:
            label = f"cgroup {seat.cgroup.name}, which has no record,"
            blank = Holding(alloc_id=seat.alloc_id, label=label, cpus={}, has_shared=False)
            held = ledger.holdings.get(seat.alloc_id, blank)
            if not seat.cgroup.reserved:
                held = attrs.evolve(held, has_shared=True)
            elif cpus := seat.cgroup.reserved - ledger.split.reserve:
                held = attrs.evolve(held, cpus={**held.cpus, seat.task: cpus})
            ledger = ledger.with_holding(held)
    return ledger
