"""Everything that a command prints goes through here, so that a job's text stays text."""

import codecs
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TextIO

from corelet.terminal import one_line, printable

_AGES = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
_PROGRESS = {
    "Auto Revert": "AutoRevert",
    "Promoted": "Promoted",
    "Desired": "DesiredTotal",
    "Canaries": "DesiredCanaries",
    "Placed": "PlacedAllocs",
    "Healthy": "HealthyAllocs",
    "Unhealthy": "UnhealthyAllocs",
}


class CliError(Exception):
    """Ends a command. The text says what happened and what to do."""


def say(text: str) -> None:
    print(printable(text), flush=True)


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=4), flush=True)


def say_sections(*sections: str) -> None:
    say("\n\n".join(filter(None, sections)))


def byte_writer(stream: TextIO, *, is_raw: bool = False) -> Callable[[bytes], None]:
    """Writes a task's output: unchanged, or to a terminal with its control codes spelled out."""
    decode = codecs.getincrementaldecoder("utf-8")("backslashreplace").decode
    is_raw = is_raw or not stream.isatty()

    def write(data: bytes) -> None:
        if not is_raw:
            data = printable(decode(data).replace("\r\n", "\n")).encode()
        view = memoryview(data)
        while view:  # Under PYTHONUNBUFFERED a write may be short.
            view = view[stream.buffer.write(view) :]
        stream.buffer.flush()

    return write


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def confirm(question: str) -> bool:
    print(f"{one_line(question)} [y/N]: ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def discard_output() -> None:
    """For a stdout that has failed: Python flushes once more as it exits, and would complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return _columns([headings, *rows], "  ")


def fields(values: Mapping[str, object]) -> str:
    """Leaves out those that are None."""
    return _columns([pair for pair in values.items() if pair[1] is not None], " = ")


def _columns(rows: Sequence[Sequence[object]], gap: str) -> str:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    padded = (
        (cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        for row in cells
    )
    return "\n".join(gap.join(row).rstrip() for row in padded)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "<none>" if value in (None, "") else one_line(str(value)).replace("\t", " ")


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(one) else 1 + (east_asian_width(one) in "WF") for one in text)


def short(identifier: str, verbose: bool = False) -> str:
    return identifier if verbose else identifier[:8]


def timestamp(time_ns: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time_ns // 10**9))


def wire_time(text: str | None) -> str:
    """One of the API's own times, to the second. Go writes "never" as the year 1."""
    if not text or text.startswith("0001-"):
        return "N/A"
    return text[:19] + text[19:].lstrip(".0123456789")


def ago(time_ns: int) -> str:
    """In the two largest units, such as `3h5m ago`."""
    left_s = max(0, time.time_ns() - time_ns) // 10**9
    parts: list[str] = []
    for unit, size_s in _AGES:
        count, left_s = divmod(left_s, size_s)
        if count or parts or unit == "s":
            parts.append(f"{count}{unit}")
    return "".join(parts[:2]) + " ago"


def size(count_bytes: float) -> str:
    units = iter(("B", "KiB", "MiB", "GiB", "TiB", "PiB"))
    while (unit := next(units)) != "PiB" and count_bytes >= 1024:
        count_bytes /= 1024
    return f"{count_bytes:.1f}".removesuffix(".0") + f" {unit}"


def cpu_list(cpus: Iterable[int]) -> str:
    """In the kernel's form, such as `2-4,7`."""
    runs = itertools.groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])
    spans = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def event_text(event: Mapping[str, Any]) -> str:
    return " ".join(event["DisplayMessage"].split())


def alloc_table(allocs: Iterable[Mapping[str, Any]], verbose: bool) -> str:
    when = timestamp if verbose else ago
    rows = [
        (
            short(alloc["ID"], verbose),
            alloc["JobID"],
            alloc["TaskGroup"],
            alloc["Job"]["Version"] if alloc.get("Job") else alloc.get("JobVersion"),
            alloc["DesiredStatus"],
            alloc["ClientStatus"],
            when(alloc["CreateTime"]),
            when(alloc["ModifyTime"]),
        )
        for alloc in sorted(allocs, key=lambda alloc: -alloc["CreateIndex"])
    ]
    headings = ("ID", "Job ID", "Task Group", "Version", "Desired", "Status", "Created", "Modified")
    return table(headings, rows) if rows else "No allocations placed"


def _deployment_fields(deployment: Mapping[str, Any], verbose: bool) -> dict[str, object]:
    return {
        "ID": short(deployment["ID"], verbose),
        "Job ID": deployment["JobID"],
        "Job Version": deployment["JobVersion"],
        "Status": deployment["Status"],
        "Description": deployment["StatusDescription"],
    }


def deployment_table(deployments: Iterable[Mapping[str, Any]], verbose: bool) -> str:
    rows = [_deployment_fields(one, verbose) for one in deployments]
    return table(list(rows[0]), (list(row.values()) for row in rows))


def deployment_details(deployment: Mapping[str, Any], verbose: bool) -> str:
    rows = (
        (name, *(group[key] for key in _PROGRESS.values()), wire_time(group["RequireProgressBy"]))
        for name, group in sorted(deployment["TaskGroups"].items())
    )
    groups = table(("Task Group", *_PROGRESS, "Progress Deadline"), rows)
    return f"{fields(_deployment_fields(deployment, verbose))}\n\n{groups}"


def placement_failures(evaluation: Mapping[str, Any]) -> str:
    """Why groups were not placed, from an evaluation or a plan. Empty if all were."""
    lines = []
    for group, metrics in sorted((evaluation.get("FailedTGAllocs") or {}).items()):
        count = 1 + metrics.get("CoalescedFailures", 0)
        lines.append(f'Cannot place {plural(count, "allocation")} of group "{one_line(group)}":')
        lines += (f"  * {one_line(reason)}" for reason in _reasons(metrics))
    return "\n".join(lines)


def _reasons(metrics: Mapping[str, Any]) -> Iterable[str]:
    if not metrics.get("NodesEvaluated"):
        yield "No node is eligible. Check the job's datacenters and node_pool."
    for key, sentence in {
        "ClassFiltered": 'Class "{}" ruled out {}',
        "ConstraintFiltered": 'Constraint "{}" ruled out {}',
        "DimensionExhausted": 'Dimension "{}" exhausted on {}',
    }.items():
        for label, count in (metrics.get(key) or {}).items():
            # Beside Nomad's label, corelet's agent puts its full reason, in sentences.
            yield label if label.endswith(".") else sentence.format(label, plural(count, "node"))
    yield from (f'Quota "{label}" exhausted' for label in metrics.get("QuotaExhausted") or ())


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
