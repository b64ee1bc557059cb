"""Counts each source's interrupts on each cpu. The kernel does not time them by source."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

import attrs


@attrs.frozen
class Source:
    kind: Literal["device", "cpu", "soft"]  # A cpu's own are its timer, and those from other cpus.
    id: str  # Such as "36", "LOC" or "NET_RX".
    name: str = ""


Counts = Mapping[Source, Mapping[int, int]]


def read_interrupts() -> Counts:
    """Read both tables. It blocks. Some containers hide them."""
    counts: dict[Source, Mapping[int, int]] = {}
    for name in "interrupts", "softirqs":
        with contextlib.suppress(OSError):
            text = Path("/proc", name).read_text(errors="replace")
            counts.update(parse_table(text, is_soft=name == "softirqs"))
    return counts


def parse_table(text: str, *, is_soft: bool) -> Iterator[tuple[Source, dict[int, int]]]:
    heading, *rows = text.splitlines() or [""]
    cpus = [int(name.removeprefix("CPU")) for name in heading.split()]  # Offline ones are missing.
    for row in rows:
        id_, _, rest = row.strip().partition(":")
        *columns, description = [*rest.split(None, len(cpus)), ""][: len(cpus) + 1]
        # ERR and MIS have one count for the whole machine.
        if len(columns) < len(cpus) or not all(map(str.isdecimal, columns)):
            continue
        if is_soft:
            source = Source("soft", id_)
        elif id_.isdecimal():  # The controller and the trigger come before the devices' names.
            source = Source("device", id_, description.rpartition("  ")[2].strip())
        else:
            source = Source("cpu", id_, description.strip())
        yield source, dict(zip(cpus, map(int, columns), strict=True))


def counts_between(earlier: Counts, later: Counts, cpu: int) -> dict[Source, int]:
    counts = {
        source: (by_cpu[cpu] - earlier[source][cpu]) % 2**32  # The kernel's counters wrap.
        for source, by_cpu in later.items()
        if cpu in by_cpu and cpu in earlier.get(source, {})
    }
    return {source: count for source, count in counts.items() if count}
