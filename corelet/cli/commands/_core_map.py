"""Draws the agent's map of its cpus. Colour only repeats what the letters say."""

import itertools
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence

from corelet.cli._format import plural, short, table
from corelet.cli.client import Wire
from corelet.terminal import one_line

TIME_COLUMNS = ("Owner", "Borrowers", "Others", "Interrupts", "Steal")

_BARS = "▁▂▃▄▅▆▇"  # The full block would run into the line above.
_MARKS = {"shared": "·", "unusable": "x"}
_COLOURS = (36, 33, 32, 35, 94, 91)  # Cyan, yellow, green, magenta, bright blue and red.
_BOLD, _DIM = 1, 2
_STYLE = re.compile("\x1b\\[[0-9;]*m")
_NAMED_SHARERS = 12

_Paint = Callable[[str, str], str]  # Of a text, and the mark that it stands for.


def draw_map(snapshot: Wire, *, width: int, has_colour: bool) -> str:
    """Draw the map, as text that is safe to print."""
    styles = {
        owner["Key"]: f"{colour};{_BOLD}"
        for owner, colour in zip(snapshot["Owners"], itertools.cycle(_COLOURS))
    }
    styles[_MARKS["unusable"]] = str(_DIM)

    def paint(text: str, mark: str) -> str:
        return f"\x1b[{styles[mark]}m{text}\x1b[0m" if has_colour and mark in styles else text

    sections = (
        wrap(_headline(snapshot), width),
        "\n".join(_machine(snapshot["Groups"], width, paint)),
        "\n".join(_legend(snapshot, width, paint)),
        _time_table(snapshot["Owners"]),
        "\n".join(_notes(snapshot, width)),
    )
    return "\n\n".join(filter(None, sections))


def unstyled(text: str) -> str:
    return _STYLE.sub("", text)


def wrap(text: str, width: int, first: str = "") -> str:
    """Wrap a text after the prefix `first`, and indent its other lines to match."""
    return textwrap.fill(
        one_line(text),
        max(width, len(first) + 20),
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_on_hyphens=False,
    )


def task_name(task: Wire) -> str:
    return f"{task['Alloc']}/{task['Task']}"


def _headline(snapshot: Wire) -> str:
    counts = {name: snapshot[name]["Count"] for name in ("Reserved", "Shared")}
    counts |= {name: n for name in ("Unusable", "Offline") if (n := snapshot[name]["Count"])}
    parts = ", ".join(f"{count} {name.lower()}" for name, count in counts.items())
    total = plural(sum(counts.values()), "cpu")
    return f"{snapshot['Node']}: {total}, {parts}; isolation {snapshot['Level']}"


def _machine(groups: Sequence[Wire], width: int, paint: _Paint) -> Iterator[str]:
    cpus = [cpu for group in groups for core in group["Cores"] for cpu in core]
    id_width = max(len(str(cpu["ID"])) for cpu in cpus)
    mark_width = max(len(_mark(cpu)) for cpu in cpus)
    label_width = max(len(_label(group)) for group in groups)

    def draw_cpu(cpu: Wire) -> str:
        bar = _BARS[min(cpu["Load"] * len(_BARS) // 100, len(_BARS) - 1)]
        gap, mark = "!" if cpu.get("Noisy") else " ", _mark(cpu)
        key = mark.lower() if cpu.get("Lent") else mark
        return paint(f"{cpu['ID']:>{id_width}}{gap}{key:>{mark_width}}{bar}", mark)

    for heading, alike in itertools.groupby(groups, _heading):
        yield heading
        for group in alike:
            cores = [f"[{' '.join(map(draw_cpu, core))}]" for core in group["Cores"]]
            core_width = max(len(unstyled(core)) for core in cores) + 1
            most = max((width - label_width - 2) // core_width, 1)
            per_line = math.ceil(len(cores) / math.ceil(len(cores) / most))  # Lines of one length.
            for start in range(0, len(cores), per_line):
                label = "" if start else _label(group)
                yield f"  {label:{label_width}} {' '.join(cores[start : start + per_line])}"


def _mark(cpu: Wire) -> str:
    return cpu["Owner"] or _MARKS[cpu["State"]]


def _heading(group: Wire) -> str:
    names = {"socket": group["Socket"], "NUMA node": group["NumaNode"]}
    return ", ".join(f"{name} {id_}" for name, id_ in names.items() if id_ is not None) or "cpus"


def _label(group: Wire) -> str:
    cache = "" if group["L3"] is None else f"L3 {group['L3']}"
    return f"{cache} E".strip() if group["Efficiency"] else cache


def _legend(snapshot: Wire, width: int, paint: _Paint) -> Iterator[str]:
    rows = [
        (
            owner["Key"],
            _abridged(owner["Cpus"], width),
            f"{owner['Load']:>3}%",
            owner["State"],
            short(owner["AllocID"]),
            task_name(owner),
        )
        for owner in snapshot["Owners"]
    ]
    users = {"shared": plural(len(snapshot["Sharers"]), "task"), "unusable": "-"}
    for state, mark in _MARKS.items():
        if (part := snapshot[state.title()])["Count"]:
            cpus = _abridged(part["Cpus"], width)
            rows.append((mark, cpus, f"{part['Load']:>3}%", state, "-", users[state]))
    heading, *lines = table(("Key", "Cpus", "Load", "State", "Alloc ID", "Task"), rows).split("\n")
    yield heading
    for (mark, *_), line in zip(rows, lines, strict=True):
        yield paint(mark, mark) + line.removeprefix(mark)


def _time_table(owners: Sequence[Wire]) -> str:
    """Divide each owner's load by who caused it."""
    rows = [
        (
            owner["Key"],
            *(f"{owner['Time'][name]:>{len(name) - 1}.0f}%" for name in TIME_COLUMNS),
            "-" if owner["RunQueueWait"] is None else f"{owner['RunQueueWait']:>13.1f}%",
        )
        for owner in owners
        if owner.get("Time")
    ]
    return table(("Key", *TIME_COLUMNS, "Run-Queue Wait"), rows) if rows else ""


def _abridged(cpus: str, width: int) -> str:
    """Shorten a scattered list, which would push the names off the line."""
    room = max(width // 4, 16)
    return cpus if len(cpus) <= room else cpus[: room - 1].rpartition(",")[0] + ",…"


def _notes(snapshot: Wire, width: int) -> Iterator[str]:
    for label, borrows in ("Sharing: ", False), ("Borrowing: ", True):
        tasks = (task for task in snapshot["Sharers"] if task.get("Borrows", False) == borrows)
        if names := list(map(task_name, tasks)):
            more = f" and {left} more" if (left := len(names) - _NAMED_SHARERS) > 0 else ""
            yield wrap(", ".join(names[:_NAMED_SHARERS]) + more, width, label)
    if lent := snapshot.get("Lent", {}).get("Cpus"):
        yield wrap(f"{lent}, drawn with a small letter", width, "Lent: ")
    for owner in snapshot["Owners"]:
        if cpus := owner.get("Noisy"):
            hint = f"`corelet cores noise {owner['Key']}` names the cause."
            yield wrap(f"{cpus} of {task_name(owner)}, drawn with a !. {hint}", width, "Noisy: ")
    if snapshot["Offline"]["Count"]:
        yield wrap(snapshot["Offline"]["Cpus"], width, "Offline: ")
    if snapshot["Waiting"]:
        yield f"Waiting for cpus: {plural(snapshot['Waiting'], 'allocation')}"
    for group in snapshot.get("Blocked", ()):
        which = f'{plural(group["Count"], "allocation")} of job "{group["JobID"]}"'
        where = "" if group["Namespace"] == "default" else f' in "{group["Namespace"]}"'
        text = f'{which}{where}, group "{group["Group"]}". {group["Reason"]}'
        yield wrap(text, width, "Not placed: ")
    yield from (wrap(shortfall, width, "Note: ") for shortfall in snapshot["Shortfalls"])
    slow = " E: efficiency." if any(group["Efficiency"] for group in snapshot["Groups"]) else ""
    yield wrap(f"[ ] is a core. A cpu has its number, key and load (▁ to ▇).{slow}", width)
