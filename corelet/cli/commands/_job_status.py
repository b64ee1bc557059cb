"""The commands that show jobs."""

from corelet.cli._flags import argument, flag, option, whole_number
from corelet.cli._format import fields, say, say_json, say_sections, table, timestamp
from corelet.cli._format import short as short_id
from corelet.cli.client._api import Api, Wire
from corelet.cli.client._command import client_command, json_flag, verbose_flag
from corelet.cli.client._find import complete_job, find_job, find_version, job_argument
from corelet.cli.client._tables import (
    alloc_table,
    deployment_details,
    diff_lines,
    placement_failures,
)

_COUNTS = ("Queued", "Starting", "Running", "Failed", "Complete", "Lost")


@client_command(unsupported="t ui")
@argument("prefix", metavar="[JOB]", required=False, complete=complete_job)
@flag("all-allocs", help="Include allocations of an earlier job with the same ID.")
@flag("evals", help="List the job's evaluations.")
@flag("short", help="Show only the job's own fields.")
@json_flag
@verbose_flag
def status(
    api: Api,
    prefix: str | None,
    all_allocs: bool,
    evals: bool,
    short: bool,
    as_json: bool,
    verbose: bool,
) -> None:
    """List the jobs, or show one with its allocations."""
    jobs = api.get("jobs") if prefix is None else [find_job(api, prefix)]
    if as_json:
        say_json([_details(api, job, all_allocs) for job in jobs])
    elif prefix is None:
        say(job_table(jobs, api.namespace == "*") if jobs else "No running jobs")
    elif short:
        say(_job_fields(jobs[0]))
    elif jobs[0].get("Periodic") or (jobs[0].get("ParameterizedJob") and not jobs[0]["Dispatched"]):
        say_sections(_job_fields(jobs[0]), _children(api, jobs[0]))
    else:
        details = _details(api, jobs[0], all_allocs)
        groups = sorted((details["Summary"].get("Summary") or {}).items())
        counts = ([name, *(group.get(key, 0) for key in _COUNTS)] for name, group in groups)
        say_sections(
            _job_fields(jobs[0]),
            "Summary\n" + table(("Task Group", *_COUNTS), counts),
            _eval_table(details["Evaluations"], verbose) if evals or verbose else "",
            _placement_failure(details["Evaluations"]),
            _deployment(details["LatestDeployment"], verbose),
            "Allocations\n" + alloc_table(details["Allocations"], verbose),
        )


@client_command(unsupported="t hcl with-vars")
@job_argument
@option("version", read=whole_number(0), metavar="N", help="Show this version of the job.")
@flag("json", "is_bare", help='Leave out the {"Job": ...} around it.')
def inspect(api: Api, prefix: str, version: int | None, is_bare: bool) -> None:
    """Print a job as the agent has it, in JSON."""
    job = find_job(api, prefix)
    if version is not None:
        versions = api.in_namespace(job).get(f"job/{job['ID']}/versions")["Versions"]
        job = find_version(job, versions, version)
    say_json(job if is_bare else {"Job": job})


@client_command(unsupported="t full diff-tag diff-version")
@job_argument
@flag("p", "with_diffs", help="Show how each version differs from the one before.")
@option("version", read=whole_number(0), metavar="N", help="Show only this version.")
@json_flag
def history(api: Api, prefix: str, with_diffs: bool, version: int | None, as_json: bool) -> None:
    """List a job's versions, newest first."""
    job = find_job(api, prefix)
    reply = api.in_namespace(job).get(f"job/{job['ID']}/versions", diffs=with_diffs)
    versions = reply["Versions"]
    diffs = dict(zip((past["Version"] for past in versions), reply["Diffs"] or (), strict=False))
    if version is not None:
        versions = [find_version(job, versions, version)]
    if as_json:
        say_json(versions)
    else:
        say_sections(*(_describe_version(past, diffs.get(past["Version"])) for past in versions))


def _describe_version(job: Wire, diff: Wire | None) -> str:
    when = timestamp(job["SubmitTime"])
    tag = job.get("VersionTag") or {}
    shown = {"Version": job["Version"], "Stable": job["Stable"], "Submit Date": when}
    head = fields(
        shown | {"Tag Name": tag.get("Name"), "Tag Description": tag.get("Description") or None}
    )
    return "\n".join([head, *(diff_lines("Job", diff, False) if diff else ())])


def _details(api: Api, job: Wire, all_allocs: bool) -> Wire:
    api, path = api.in_namespace(job), f"job/{job['ID']}"
    return {
        "Allocations": api.get(f"{path}/allocations", all=all_allocs),
        "Evaluations": api.get(f"{path}/evaluations"),
        "LatestDeployment": api.get(f"{path}/deployment"),
        "Summary": api.get(f"{path}/summary"),
    }


def _children(api: Api, parent: Wire) -> str:
    found = api.in_namespace(parent).get("jobs", prefix=f"{parent['ID']}/")
    children = [job for job in found if job["ParentID"] == parent["ID"]]
    return "Launched Jobs\n" + (job_table(children, False) if children else "None yet")


def _status_of(job: Wire) -> str:
    return f"{job['Status']}{' (stopped)' if job.get('Stop') else ''}"


def job_table(jobs: list[Wire], with_namespace: bool) -> str:
    keys = ["ID", *(["Namespace"] if with_namespace else []), "Type", "Priority"]
    rows = (
        [*(job[key] for key in keys), _status_of(job), timestamp(job["SubmitTime"])] for job in jobs
    )
    return table([*keys, "Status", "Submit Date"], rows)


def _job_fields(job: Wire) -> str:
    return fields(
        {
            "ID": job["ID"],
            "Name": job["Name"],
            "Submit Date": timestamp(job["SubmitTime"]),
            "Type": job["Type"],
            "Priority": job["Priority"],
            "Datacenters": ",".join(job.get("Datacenters") or ()),
            "Namespace": job["Namespace"],
            "Version": job["Version"],
            "Status": _status_of(job),
        }
    )


def _eval_table(evaluations: list[Wire], verbose: bool) -> str:
    rows = (
        (
            short_id(evaluation["ID"], verbose),
            evaluation["TriggeredBy"],
            evaluation["Status"],
            bool(evaluation.get("FailedTGAllocs")),
        )
        for evaluation in sorted(evaluations, key=lambda evaluation: -evaluation["CreateIndex"])
    )
    return "Evaluations\n" + table(("ID", "Triggered By", "Status", "Placement Failures"), rows)


def _placement_failure(evaluations: list[Wire]) -> str:
    failed = [evaluation for evaluation in evaluations if evaluation.get("FailedTGAllocs")]
    if not failed or not any(evaluation["Status"] == "blocked" for evaluation in evaluations):
        return ""
    latest = max(failed, key=lambda evaluation: evaluation["CreateIndex"])
    return "Placement Failure\n" + placement_failures(latest)


def _deployment(deployment: Wire | None, verbose: bool) -> str:
    return "Latest Deployment\n" + deployment_details(deployment, verbose) if deployment else ""
