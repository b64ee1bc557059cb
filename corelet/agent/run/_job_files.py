"""Reads job files and checks them, so that every mistake is shown at its line."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import attrs

from corelet.agent.config._client import ClientConfig
from corelet.jobspec import JobFile, JobFileError, load_jobs
from corelet.model import Feature, InvalidError, Job, Problem, job_from_wire, quote, unsupported

MAX_SHOWN_PROBLEMS = 20


@attrs.frozen
class CheckedJob:
    file: JobFile
    job: Job
    refusals: tuple[Problem, ...]  # The job is valid, but these keep it from running here.


def check_job_files(
    paths: Sequence[Path],
    config: ClientConfig,
    *,
    variables: Mapping[str, str],
    var_files: Sequence[Path],
    is_joined: bool = False,
) -> list[CheckedJob]:
    files = load_jobs(paths, variables=variables, var_files=var_files, environ=os.environ)
    return [_check(file, config, is_joined) for file in files]


def _check(file: JobFile, config: ClientConfig, is_joined: bool) -> CheckedJob:
    try:
        job = job_from_wire(file.runnable)
    except InvalidError as error:
        raise JobFileError(explain(file, error.problems)) from None
    file.check(os.environ)
    findings = config.check_job(job)
    if findings.mistakes:
        raise JobFileError(explain(file, findings.mistakes))
    refused = unsupported(job, Feature.SERVERS) if is_joined else unsupported(job)
    return CheckedJob(file, job, (*refused, *findings.refusals))


def require_runnable(
    checked: Sequence[CheckedJob],
    verb: str,
    more_problems: Callable[[CheckedJob], Iterable[Problem]] = lambda _checked: (),
) -> list[Job]:
    """Give the jobs, or raise for the first that is refused here or has another's name."""
    jobs: dict[tuple[str, str], Job] = {}
    for entry in checked:
        job, problems = entry.job, list(entry.refusals)
        if (job.namespace, job.id) in jobs:
            message = f"cannot {verb} two jobs named {quote(job.id)}: rename one, or raise count"
            problems.append(Problem(("ID",), message))
        if problems := [*problems, *more_problems(entry)]:
            raise JobFileError(explain(entry.file, problems))
        jobs[job.namespace, job.id] = job
    return list(jobs.values())


def drivers_of(jobs: Iterable[Job]) -> set[str]:
    return {task.driver for job in jobs for group in job.task_groups for task in group.tasks}


def explain(file: JobFile, problems: Sequence[Problem]) -> str:
    shown = dict.fromkeys(file.explain(problem) for problem in problems[:MAX_SHOWN_PROBLEMS])
    more = len(problems) - MAX_SHOWN_PROBLEMS
    return "\n".join([*shown, *([f"and {more} more"] if more > 0 else [])])
