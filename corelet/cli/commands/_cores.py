"""The command that shows who has which cpu, and why."""

import json
import os
import shutil
import sys
import time
from collections.abc import Sequence
from typing import Any

from corelet.cli._flags import UsageError, argument, flag, option
from corelet.cli._format import CliError, plural, say, say_json, say_sections, short, table
from corelet.cli.client import Api, ResponseError, Wire, client_command, json_flag
from corelet.cli.commands._core_map import draw_map, task_name, wrap
from corelet.cli.commands._core_noise import describe_noise

DIFFERS, UNSEEN = 2, 3  # Exit statuses.
WATCH_EVERY_S = 1.0  # A load is a rate, so it has no event to wait for.

_ENTER_SCREEN, _LEAVE_SCREEN = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


@client_command()
@argument("words", metavar="[why TASK_OR_CPU | noise [TASK_OR_CPU]]", multiple=True, required=False)
@flag("watch", help="Draw the map again every second, until Ctrl-C.")
@flag("verify", help="Compare the ledger with the kernel's mask of every thread of every task.")
@option("duration", metavar="TIME", help="How long `noise` watches, from 1s to 30s. Default: 3s.")
@flag("no-color", help="Use no colour, as with $NO_COLOR.")
@json_flag
def cores(
    api: Api,
    words: Sequence[str],
    watch: bool,
    verify: bool,
    duration: str | None,
    no_color: bool,
    as_json: bool,
) -> int | None:
    """Draw the machine, with each cpu's owner and load.

    `why` tells how the choice was made, for a cpu's number, a task, a job, an allocation,
    JOB/TASK or a key on the map. `noise` watches the reserved cpus, names the other processes and
    the interrupts that ran there, and says how to keep each away.
    """
    if words and (words[0], len(words)) not in (("why", 2), ("noise", 1), ("noise", 2)):
        raise UsageError(
            f"cannot read {' '.join(words)!r}. Write: why TASK_OR_CPU, or noise [TASK_OR_CPU]"
        )
    is_noise = "noise" in words[:1]
    if duration is not None and not is_noise:
        raise UsageError("-duration goes only with noise.")
    if bool(words) + watch + verify > 1:
        raise UsageError("-watch, -verify, why and noise cannot go together. Keep one.")
    has_colour = sys.stdout.isatty() and not no_color and not os.environ.get("NO_COLOR")
    if verify:
        return _verify(_get(api, "/verify"), as_json)
    if watch:
        _watch(api, as_json, has_colour)
    elif is_noise:
        survey = _get(api, "/noise", subject="".join(words[1:]), duration=duration or "")
        if as_json:
            say_json(survey)
        else:
            say_sections(*describe_noise(survey, shutil.get_terminal_size().columns))
    elif as_json:
        say_json(_get(api, "/why", subject=words[1]) if words else _get(api))
    elif words:
        say_sections(*map(_describe, _get(api, "/why", subject=words[1])))
    else:
        print(_draw(api, has_colour), flush=True)
    return None


def _get(api: Api, path: str = "", **query: str) -> Any:
    try:
        return api.get(f"corelet/cores{path}", **query)
    except ResponseError as error:
        if error.status != 404:
            raise
        if query.get("subject"):
            _get(api)  # If the agent has the map, it is the subject that was not found.
            raise CliError(error.reason) from None
        raise CliError(
            f"cannot show cores: the agent at {api.address} has no such route, as Nomad has none. "
            "Give the address of a corelet agent."
        ) from None


def _draw(api: Api, has_colour: bool) -> str:
    return draw_map(_get(api), width=shutil.get_terminal_size().columns, has_colour=has_colour)


def _watch(api: Api, as_json: bool, has_colour: bool) -> None:
    if as_json or not sys.stdout.isatty():
        while True:
            print(json.dumps(_get(api)) if as_json else _draw(api, has_colour) + "\n", flush=True)
            time.sleep(WATCH_EVERY_S)
    try:
        print(_ENTER_SCREEN, end="", flush=True)
        while True:
            lines, rows = _draw(api, has_colour).split("\n"), shutil.get_terminal_size().lines
            if len(lines) > rows:
                lines[rows - 1 :] = [f"… {len(lines) - rows + 1} more lines need a taller window"]
            frame = "\n".join(_CLEAR_LINE + line for line in lines)
            print(_HOME + frame + _CLEAR_BELOW, end="", flush=True)
            time.sleep(WATCH_EVERY_S)
    finally:
        print(_LEAVE_SCREEN, end="", flush=True)


def _describe(answer: Wire) -> str:
    width, reasons = shutil.get_terminal_size().columns, answer["Reasons"]
    label_width = max(len(reason["Label"]) for reason in reasons)
    lines = (wrap(why["Text"], width, f"  {why['Label']:{label_width}}  ") for why in reasons)
    return "\n".join([wrap(answer["Summary"], width), *lines])


def _verify(tasks: Sequence[Wire], as_json: bool) -> int:
    verdicts = {task["Verdict"] for task in tasks}
    if as_json:
        say_json(tasks)
    elif tasks:
        keys = ("Verdict", "Ledger", "Kernel", "Threads")
        rows = ([*map(task.get, keys), short(task["AllocID"]), task_name(task)] for task in tasks)
        findings = [line for task in tasks for line in _findings(task)]
        threads = plural(sum(task["Threads"] for task in tasks), "thread")
        all_well = (
            f"The kernel agrees with the ledger on {threads} of {plural(len(tasks), 'task')}."
        )
        say_sections(table((*keys, "Alloc ID", "Task"), rows), "\n".join(findings) or all_well)
    else:
        say("No task is running, so there is nothing to verify.")
    return DIFFERS if "differs" in verdicts else UNSEEN if "unseen" in verdicts else 0


def _findings(task: Wire) -> list[str]:
    found = [
        f"thread {mask['Thread']} of process {mask['Pid']} may run on cpus {mask['Cpus']}, "
        f"but the ledger allows {task['Ledger'] or 'none'}."
        for mask in task["Astray"]
    ]
    if more := task["ThreadsAstray"] - len(found):
        found.append(f"{more} more of its threads may run on other cpus.")
    if task["Verdict"] == "unseen":
        found.append(
            "cannot verify it: the agent sees none of its processes. It may have just ended, "
            "have left its cgroup, or run in a container engine's own virtual machine."
        )
    width = shutil.get_terminal_size().columns
    return [wrap(f"{task_name(task)}: {finding}", width) for finding in found]
