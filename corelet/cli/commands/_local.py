"""The commands that work on job files with no agent. They import the rest only once they run."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from corelet.cli._flags import UsageError, argument, command, flag, option
from corelet.cli._format import byte_writer
from corelet.cli.commands._options import (
    agent_errors,
    config_paths,
    job_files,
    job_variables,
    read_config,
    reported,
)

if TYPE_CHECKING:
    from corelet.agent import ClientConfig


@command(loads_agent=True)
@job_files
@job_variables
@config_paths
@option("cpus", metavar="LIST", help="Use only these cpus, such as 4-7,12.")
def run(
    files: Sequence[Path],
    variables: Mapping[str, str],
    var_files: Sequence[Path],
    configs: Sequence[Path],
    cpus: str | None,
) -> int:
    """Run job files on this host until they end.

    Ctrl-C stops the tasks in order, and a second one kills them.
    """
    from corelet.agent.run import check_job_files, run_jobs

    with agent_errors():
        config = _client_config(configs, cpus)
        checked = check_job_files(files, config, variables=variables, var_files=var_files)
        return run_jobs(checked, config)


@command(loads_agent=True)
@job_files
@job_variables
@config_paths
@option("sysroot", metavar="DIR", read=Path, help="Plan for the machine whose sysfs is in DIR/sys.")
@flag("json", "as_json", help="Print the plan as JSON.")
def plan(
    files: Sequence[Path],
    variables: Mapping[str, str],
    var_files: Sequence[Path],
    configs: Sequence[Path],
    sysroot: Path | None,
    as_json: bool,
) -> None:
    """Show where jobs would go on an empty machine, and run nothing.

    They are placed in the order given. One that does not fit is part of the plan, not an error.
    """
    from corelet.agent.run import check_job_files, plan_jobs

    with agent_errors():
        config = read_config(configs)
        client = config.client.for_one_user()
        checked = check_job_files(files, client, variables=variables, var_files=var_files)
        result = plan_jobs(checked, client, preempting=config.scheduler.preempting, sysroot=sysroot)
        print(result.to_json() if as_json else result.to_text(), flush=True)


@command()
@argument("file", read=Path)
@job_variables
def parse(file: Path, variables: Mapping[str, str], var_files: Sequence[Path]) -> None:
    """Print a job file as Nomad's JSON."""
    from corelet.jobspec import JobFileError, load_job

    with reported(JobFileError):
        job = load_job(file, variables=variables, var_files=var_files, environ=os.environ)
        byte_writer(sys.stdout, is_raw=True)(f"{job.to_json()}\n".encode())


def _client_config(configs: Sequence[Path], cpus: str | None) -> "ClientConfig":
    import attrs

    from corelet.cgroupslib import CpuSet

    config = read_config(configs)
    try:
        reservable = config.client.reservable_cpus if cpus is None else CpuSet.parse(cpus)
    except ValueError as error:
        raise UsageError(f"cannot use -cpus: {error}") from None
    return attrs.evolve(config.client, reservable_cpus=reservable).for_one_user()
