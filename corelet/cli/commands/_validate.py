"""The commands that check jobs and configurations before an agent is given them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from corelet.cli._flags import UsageError, argument, command, flag
from corelet.cli._format import say, table, warn
from corelet.cli.client import Api, client_command
from corelet.cli.commands._options import agent_errors, config_paths, job_variables, read_config

if TYPE_CHECKING:
    from corelet.agent import AgentConfig


@client_command(loads_agent=True)
@argument("files", metavar="FILE...", multiple=True, read=Path, required=False)
@job_variables
@config_paths
@flag("from-cluster", help="Check every job on Nomad's servers, as a node with -config would.")
def validate(
    api: Api,
    files: Sequence[Path],
    variables: Mapping[str, str],
    var_files: Sequence[Path],
    configs: Sequence[Path],
    from_cluster: bool,
) -> int:
    """Check job files, driver config included.

    With -config, a job that this agent would not run makes the exit status 1. Without it, what
    is valid but would be refused is shown as a warning. Only -from-cluster dials anything.
    """
    if from_cluster and (files or variables or var_files):
        raise UsageError("-from-cluster takes its jobs from the servers. Give it no files.")
    if not (from_cluster or files):
        raise UsageError("give a job file, or -from-cluster.")
    with agent_errors():
        config = read_config(configs)
        if from_cluster:
            return _validate_cluster(api, config)
        return _validate_files(files, variables, var_files, config, is_exact=bool(configs))


def _validate_files(
    files: Sequence[Path],
    variables: Mapping[str, str],
    var_files: Sequence[Path],
    config: "AgentConfig",
    *,
    is_exact: bool,
) -> int:
    from corelet.agent.run import check_job_files, explain, forbidden_tasks

    client, status = config.client if is_exact else config.client.for_one_user(), 0
    checked = check_job_files(
        files, client, variables=variables, var_files=var_files, is_joined=bool(config.cluster)
    )
    for path, job in zip(files, checked, strict=True):
        problems = (*job.refusals, *(forbidden_tasks(job.job, client) if is_exact else ()))
        if problems and is_exact:
            warn(f"This agent would not run {path}:\n{explain(job.file, problems)}")
            status = 1
            continue
        if problems:
            warning = f"Warning: corelet would refuse to run {path}:\n"
            warn(warning + explain(job.file, problems))
        say(f"{path} is a valid job")
    return status


def _validate_cluster(api: Api, config: "AgentConfig") -> int:
    listed = api.get("jobs", namespace=api.namespace or "*")
    # A launch of a periodic or parameterized job is a copy of its parent.
    jobs = [job for job in listed if not job.get("ParentID")]
    rows = [row for job in jobs for row in _obstacles(api.in_namespace(job), job["ID"], config)]
    if rows:
        say(table(("Namespace", "Job", "Group", "Why it would not run"), rows) + "\n")
    refused = len({row[:2] for row in rows})
    say(f"{len(jobs) - refused} of {len(jobs)} jobs would run on this node.")
    return 1 if rows else 0


def _obstacles(api: Api, job_id: str, config: "AgentConfig") -> Iterator[tuple[str, ...]]:
    from corelet.agent.run import obstacles_to_servers_job

    if wire := api.get_if_any(f"job/{job_id}"):  # It may have been purged since it was listed.
        for obstacle in dict.fromkeys(obstacles_to_servers_job(wire, config)):
            yield wire["Namespace"], job_id, obstacle.group, obstacle.reason


@command(loads_agent=True)
@argument("paths", metavar="PATH...", multiple=True, read=Path)
def validate_config(paths: Sequence[Path]) -> None:
    """Check an agent's configuration files or folders, and start nothing.

    Every mistake is shown at once, with its line.
    """
    with agent_errors():
        read_config(paths)
    say("The configuration is valid.")
