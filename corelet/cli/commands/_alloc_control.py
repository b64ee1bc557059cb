"""The commands that act on one allocation: signal, restart, stop, exec and action."""

import contextlib
import json
import os
from collections.abc import Sequence

from corelet.cli._flags import UsageError, argument, combined, flag, option
from corelet.cli._format import CliError, say, short
from corelet.cli.client._api import Api, Wire
from corelet.cli.client._command import (
    client_command,
    detach_flag,
    no_shutdown_delay_flag,
    verbose_flag,
)
from corelet.cli.client._find import (
    alloc_argument,
    complete_job,
    find_alloc,
    find_alloc_of_job,
    find_job,
    find_target,
    find_task,
    target_arguments,
    task_argument,
    task_option,
)
from corelet.cli.client._follow import (
    NOT_PLACED,
    EventPrinter,
    report_unplaced,
    wait_evaluated,
    wait_stopped,
)
from corelet.cli.client._http import Reply

_session_flags = combined(
    flag("i", "sends_stdin", default=True, help="Send it stdin. On by default; -i=false for none."),
    flag(
        "t",
        "tty",
        default=None,
        help="Give it a terminal. On by default if stdin and stdout are one; -t=false for none.",
    ),
    option("e", "escape", default="~", metavar="CHAR", help="On a new line, CHAR and . hang up."),
)


@client_command(unsupported="verbose")
@alloc_argument
@task_argument
@option("s", "name", default="SIGKILL", metavar="SIGNAL", help="The default is SIGKILL.")
def signal(api: Api, allocation: str, task_word: str | None, task: str | None, name: str) -> None:
    """Send a signal to a task, or to all of an allocation's tasks."""
    alloc = find_alloc(api, allocation)
    task = task or task_word
    body = {"Task": find_task(alloc, task) if task else "", "Signal": name}
    api.in_namespace(alloc).put(f"client/allocation/{alloc['ID']}/signal", body)


@client_command(unsupported="verbose")
@alloc_argument
@task_argument
@flag("all-tasks", help="Run finished tasks again too, in lifecycle order.")
def restart(
    api: Api, allocation: str, task_word: str | None, task: str | None, all_tasks: bool
) -> None:
    """Restart a task, or all of an allocation's running tasks."""
    task = task or task_word
    if task and all_tasks:
        raise UsageError("-all-tasks cannot go with a task's name. Drop one.")
    alloc = find_alloc(api, allocation)
    body = {"TaskName": find_task(alloc, task) if task else "", "AllTasks": all_tasks}
    api.in_namespace(alloc).without_timeout().put(f"client/allocation/{alloc['ID']}/restart", body)


@client_command()
@alloc_argument
@detach_flag
@no_shutdown_delay_flag
@verbose_flag
def stop(api: Api, allocation: str, detach: bool, no_shutdown_delay: bool, verbose: bool) -> int:
    """Stop an allocation, so that a new one takes its place."""
    alloc = find_alloc(api, allocation)
    api = api.in_namespace(alloc)
    reply = api.put(f"allocation/{alloc['ID']}/stop", {}, no_shutdown_delay=no_shutdown_delay)
    if detach:
        say(reply["EvalID"])
        return 0
    evaluation = wait_evaluated(api, reply["EvalID"])
    wait_stopped(api, alloc["JobID"], {alloc["ID"]}, EventPrinter([alloc], verbose))
    say(f"Allocation {short(alloc['ID'], verbose)} is stopped.")
    return NOT_PLACED if report_unplaced(evaluation) else 0


@client_command(flags_come_first=True)
@target_arguments
@argument("command", metavar="COMMAND...", multiple=True)
@task_option
@_session_flags
def execute(
    api: Api,
    allocation: str,
    by_job: bool,
    group: str | None,
    command: Sequence[str],
    task: str | None,
    sends_stdin: bool,
    tty: bool | None,
    escape: str,
) -> int:
    """Run a command inside a task, and exit with its status.

    Flags go before ALLOCATION. All that follows it is the command.
    """
    tty = _wants_terminal(sends_stdin, tty, escape)
    if command[0] == "--" and command[1:]:
        command = command[1:]
    alloc = find_target(api, allocation, by_job, group)
    reply = api.in_namespace(alloc).open_websocket(
        f"client/allocation/{alloc['ID']}/exec",
        task=find_task(alloc, task),
        tty=tty,
        command=json.dumps(command),
    )
    return _converse(reply, sends_stdin, tty, escape)


@client_command()
@argument("name", metavar="ACTION")
@option("job", metavar="JOB", complete=complete_job, help="The job that has the action.")
@option("alloc", metavar="ALLOCATION", help="Run it in this one, and not in the newest.")
@option("group", metavar="NAME", help="The group, if several have the action.")
@task_option
@_session_flags
def action(
    api: Api,
    name: str,
    job: str | None,
    alloc: str | None,
    group: str | None,
    task: str | None,
    sends_stdin: bool,
    tty: bool | None,
    escape: str,
) -> int:
    """Run one of a job's actions inside its task, and exit with its status."""
    tty = _wants_terminal(sends_stdin, tty, escape)
    target = find_alloc(api, alloc) if alloc else None
    if not (job or target):
        raise UsageError("Name the job with -job, or an allocation with -alloc.")
    spec = target["Job"] if target else find_job(api, job or "")
    if target and not spec["ID"].startswith(job or ""):
        raise CliError(f"cannot use allocation {alloc!r}: it is one of job {spec['ID']!r}.")
    group, task = _owner_of(spec, name, target["TaskGroup"] if target else group, task)
    api = api.in_namespace(spec)
    target = target or find_alloc_of_job(api, spec["ID"], group)
    reply = api.open_websocket(
        f"job/{spec['ID']}/action",
        action=name,
        allocID=target["ID"],
        group=group,
        task=task,
        tty=tty,
        command="[]",
    )
    return _converse(reply, sends_stdin, tty, escape)


def _owner_of(job: Wire, name: str, group: str | None, task: str | None) -> tuple[str, str]:
    """Finds the one group and task that have an action."""
    actions = [
        (outer["Name"], inner["Name"], declared["Name"])
        for outer in job["TaskGroups"]
        for inner in outer["Tasks"]
        for declared in inner.get("Actions") or ()
        if group in (None, outer["Name"]) and task in (None, inner["Name"])
    ]
    owners = [(outer, inner) for outer, inner, declared in actions if declared == name]
    if not owners:
        known = ", ".join(sorted({repr(declared) for *_, declared in actions})) or "none"
        raise CliError(f"cannot find the action {name!r} in job {job['ID']!r}. There are: {known}.")
    if len(owners) > 1:
        raise CliError(f"cannot tell which task's {name!r} you mean. Give -group and -task.")
    return owners[0]


def _wants_terminal(sends_stdin: bool, tty: bool | None, escape: str) -> bool:
    if escape != "none" and not (len(escape) == 1 and escape.isascii()):
        raise UsageError("-e takes one ASCII character, or none.")
    if tty is None:
        tty = sends_stdin and os.isatty(0) and os.isatty(1)
    if tty and not (sends_stdin and os.isatty(0)):
        raise UsageError("-t needs -i, and a terminal as stdin. Drop -t.")
    return tty


def _converse(reply: Reply, sends_stdin: bool, tty: bool, escape: str) -> int:
    from corelet.cli.client._exec_session import run_session

    with contextlib.closing(reply):
        escape_byte = ord(escape) if tty and escape != "none" else None
        return run_session(reply, sends_stdin=sends_stdin, tty=tty, escape=escape_byte)
