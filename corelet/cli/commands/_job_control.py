"""The commands that act on a job that an agent has: stop, restart, revert and scale."""

import math
import re
import time
from collections.abc import Sequence

from corelet.cli._flags import UsageError, argument, flag, one_of, option, whole_number
from corelet.cli._format import CliError, can_ask, confirm, plural, say, short, warn
from corelet.cli.client._api import Api, Wire
from corelet.cli.client._command import (
    client_command,
    detach_flag,
    no_shutdown_delay_flag,
    verbose_flag,
)
from corelet.cli.client._find import complete_job, complete_task, find_job, job_argument
from corelet.cli.client._follow import (
    EventPrinter,
    failure_of,
    follow_job,
    has_started,
    is_over,
    report_unplaced,
    wait_evaluated,
    wait_stopped,
)
from corelet.cli.commands._durations import seconds
from corelet.cli.commands._job_tags import tagged_version
from corelet.terminal import one_line


@client_command(unsupported="eval-priority global")
@argument("prefixes", metavar="JOB...", multiple=True, complete=complete_job)
@detach_flag
@flag("purge", help="Forget the job and its allocations at once.")
@no_shutdown_delay_flag
@flag("yes", help="Do not ask when JOB is only the start of an ID.")
@verbose_flag
def stop(
    api: Api,
    prefixes: Sequence[str],
    detach: bool,
    purge: bool,
    no_shutdown_delay: bool,
    yes: bool,
    verbose: bool,
) -> None:
    """Stop jobs, and wait until their tasks have ended."""
    # Find them all first, so that a mistake in one name stops none.
    jobs = [_confirmed(find_job(api, prefix), prefix, "stop", yes) for prefix in prefixes]
    stopping = []
    for job in jobs:
        path = f"job/{job['ID']}"
        allocs = api.in_namespace(job).get(f"{path}/allocations")
        reply = api.in_namespace(job).delete(path, purge=purge, no_shutdown_delay=no_shutdown_delay)
        if detach:
            say(reply.get("EvalID") or "")
        else:
            stopping.append((job, allocs))
    for job, allocs in stopping:
        alloc_ids = {alloc["ID"] for alloc in allocs}
        wait_stopped(api.in_namespace(job), job["ID"], alloc_ids, EventPrinter(allocs, verbose))
        say(one_line(f'Job "{job["ID"]}" is {"purged" if purge else "stopped"}.'))


def _confirmed(job: Wire, typed: str, verb: str, yes: bool) -> Wire:
    if job["ID"] != typed and not yes:
        if not can_ask():
            raise CliError(
                f"cannot {verb} job {job['ID']!r} by a part of its ID. Give all of it, or -yes."
            )
        if not confirm(f"{verb.title()} job {job['ID']!r}?"):
            raise CliError(f"Job {job['ID']!r} is left as it is.")
    return job


def _batch_size(text: str) -> str:
    if not re.fullmatch("[1-9][0-9]{0,8}%?", text):
        raise UsageError(f"{text!r} is no size. Write a number such as 2, or 25%.")
    return text


@client_command()
@job_argument
@option("group", "groups", multiple=True, metavar="NAME", help="Only this group. May be repeated.")
@option(
    "task",
    "tasks",
    multiple=True,
    metavar="NAME",
    complete=complete_task,
    help="Only this task. May be repeated.",
)
@flag("all-tasks", help="Run finished tasks again too, in lifecycle order.")
@flag("reschedule", help="Replace the allocations with new ones.")
@no_shutdown_delay_flag
@option("batch-size", default="1", metavar="N|N%", read=_batch_size, help="How many at once.")
@option(
    "batch-wait", "wait_s", metavar="DURATION", read=seconds, default=0, help="Pause between them."
)
@option("on-error", **one_of("ask", "fail"), default="ask", help="After a failure.")
@flag("yes", help="Ask nothing: take a part of an ID, and go on after a failure.")
@verbose_flag
def restart(
    api: Api,
    prefix: str,
    groups: Sequence[str],
    tasks: Sequence[str],
    all_tasks: bool,
    reschedule: bool,
    no_shutdown_delay: bool,
    batch_size: str,
    wait_s: float,
    on_error: str,
    yes: bool,
    verbose: bool,
) -> None:
    """Restart a job's allocations, a batch at a time.

    Each batch runs again before the next one begins.
    """
    from concurrent.futures import Future
    from threading import Thread

    if tasks and (all_tasks or reschedule):
        raise UsageError("-task cannot go with -all-tasks or -reschedule. Drop one.")
    if no_shutdown_delay and not reschedule:
        raise UsageError("-no-shutdown-delay works only with -reschedule.")
    job = _confirmed(find_job(api, prefix), prefix, "restart", yes)
    api = api.in_namespace(job)
    allocs = chosen_allocs(job, api.get(f"job/{job['ID']}/allocations"), groups, tasks)
    if not allocs:
        say("No allocations to restart")
        return

    def restart_one(alloc: Wire, outcome: Future[None]) -> None:
        try:
            if reschedule:
                _replace(api, job, alloc, no_shutdown_delay, verbose)
            else:
                _restart_in_place(api, alloc, tasks, all_tasks, verbose)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    failures = 0
    for number, batch in enumerate(batches(allocs, batch_size)):
        if number:
            time.sleep(wait_s)
        say(f"Restarting {', '.join(short(alloc['ID'], verbose) for alloc in batch)}")
        outcomes: list[Future[None]] = [Future() for _ in batch]
        for pair in zip(batch, outcomes, strict=True):
            # Not a pool: that would hold up Ctrl-C until its threads had ended.
            Thread(target=restart_one, args=pair, daemon=True).start()
        earlier_failures = failures
        for outcome in outcomes:
            try:
                outcome.result()
            except CliError as error:
                failures += 1
                warn(str(error))
        if failures == earlier_failures or batch[-1] is allocs[-1]:
            continue
        if on_error == "fail" or not (yes or (can_ask() and confirm("Go on?"))):
            break
    if failures:
        raise CliError(f"cannot restart all of job {job['ID']!r}. See `corelet job status`.")
    say(one_line(f'Job "{job["ID"]}" is restarted, with {plural(len(allocs), "allocation")}.'))


def chosen_allocs(
    job: Wire, allocs: list[Wire], groups: Sequence[str], tasks: Sequence[str]
) -> list[Wire]:
    names = {
        group["Name"]: {task["Name"] for task in group["Tasks"]} for group in job["TaskGroups"]
    }
    _check_known("group", groups, set(names))
    names = {group: names[group] for group in groups or names}
    _check_known("task", tasks, set().union(*names.values()))
    chosen = [
        alloc
        for alloc in allocs
        if (alloc["ClientStatus"], alloc["DesiredStatus"]) == ("running", "run")
        and alloc["TaskGroup"] in names
        and (not tasks or names[alloc["TaskGroup"]].intersection(tasks))
    ]
    return sorted(chosen, key=lambda alloc: (alloc["CreateIndex"], alloc["Name"]))


def _check_known(kind: str, given: Sequence[str], known: set[str]) -> None:
    for name in given:
        if name not in known:
            choices = ", ".join(map(repr, sorted(known)))
            raise CliError(f"cannot find {kind} {name!r}. Give -{kind} one of: {choices}.")


def batches(allocs: list[Wire], size_text: str) -> list[list[Wire]]:
    size = int(size_text.removesuffix("%"))
    if size_text.endswith("%"):
        size = max(1, math.ceil(len(allocs) * size / 100))
    return [allocs[start : start + size] for start in range(0, len(allocs), size)]


def _restart_in_place(
    api: Api, stub: Wire, tasks: Sequence[str], all_tasks: bool, verbose: bool
) -> None:
    path = f"allocation/{stub['ID']}"
    before = api.get(path)  # Earlier batches took time.
    events = EventPrinter([before], verbose)
    named = [name for name in before["TaskStates"] if name in tasks]
    for name in named or [""]:
        api.without_timeout().put(
            f"client/{path}/restart", {"TaskName": name, "AllTasks": all_tasks}
        )
    restarts = {
        name: state["Restarts"]
        for name, state in before["TaskStates"].items()
        if state["State"] == "running" and (not named or name in named)
    }
    for alloc in api.watch(path):
        events.show([alloc])
        if alloc["ClientStatus"] in ("failed", "lost"):
            raise failure_of(alloc)
        states = alloc["TaskStates"]
        if is_over(alloc) or all(
            _has_restarted(states[name], count) for name, count in restarts.items()
        ):
            return


def _has_restarted(state: Wire, restarts_before: int) -> bool:
    if state["State"] == "dead":
        return not state["Failed"]
    return bool(state["State"] == "running" and state["Restarts"] > restarts_before)


def _replace(api: Api, job: Wire, old: Wire, no_shutdown_delay: bool, verbose: bool) -> None:
    path = f"job/{job['ID']}/allocations"
    earlier = api.get(path)
    known_ids, events = {alloc["ID"] for alloc in earlier}, EventPrinter(earlier, verbose)
    reply = api.put(f"allocation/{old['ID']}/stop", {}, no_shutdown_delay=no_shutdown_delay)
    if report_unplaced(wait_evaluated(api, reply["EvalID"])):
        raise CliError(f"cannot place a replacement for allocation {short(old['ID'])}.")
    for allocs in api.watch(path):
        named = [alloc for alloc in allocs if alloc["Name"] == old["Name"]]
        events.show(named)
        for new in (alloc for alloc in named if alloc["ID"] not in known_ids):
            if has_started(job, new):
                return
            if is_over(new):
                raise failure_of(new)


@client_command()
@job_argument
@argument("version", metavar="VERSION|TAG")
@detach_flag
@verbose_flag
def revert(api: Api, prefix: str, version: str, detach: bool, verbose: bool) -> int:
    """Run an earlier version of a job again, as a new version."""
    job = find_job(api, prefix)
    is_number = version.isascii() and version.isdecimal()
    number = whole_number(0)(version) if is_number else tagged_version(api, job, version)
    body = {"JobID": job["ID"], "JobVersion": number}
    return _change(api, job, "revert", body, detach, verbose)


@client_command()
@job_argument
@argument("words", metavar="[GROUP] COUNT", multiple=True)
@option("check-index", read=whole_number(1), metavar="N", help="Only if the job's index is N.")
@detach_flag
@verbose_flag
def scale(
    api: Api, prefix: str, words: list[str], check_index: int | None, detach: bool, verbose: bool
) -> int:
    """Change the count of a job's group. A job with one group needs no GROUP."""
    *named, count = words
    if len(named) > 1 or not (count.isascii() and count.isdigit() and len(count) < 10):
        raise UsageError("Give the job, at most one group, and then a count such as 3.")
    job = find_job(api, prefix)
    groups = named or [group["Name"] for group in job["TaskGroups"]]
    if len(groups) > 1:
        choices = ", ".join(map(repr, groups))
        raise CliError(f"cannot choose a group of job {job['ID']!r}. Name one of: {choices}.")
    body = {
        "Target": {"Job": job["ID"], "Group": groups[0]},
        "Count": int(count),
        "Message": "submitted using the corelet CLI",
        "JobModifyIndex": check_index or 0,
    }
    return _change(api, job, "scale", body, detach, verbose)


def _change(api: Api, job: Wire, route: str, body: Wire, detach: bool, verbose: bool) -> int:
    api, path = api.in_namespace(job), f"job/{job['ID']}"
    events = EventPrinter(api.get(f"{path}/allocations"), verbose)
    eval_id = api.put(f"{path}/{route}", body).get("EvalID")
    if detach or not eval_id:
        say(f"Evaluation ID: {eval_id}" if eval_id else "The job is changed.")
        return 0
    return follow_job(api, job["ID"], eval_id, events)
