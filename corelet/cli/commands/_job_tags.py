"""The commands that name a version of a job."""

from corelet.cli._flags import UsageError, option, whole_number
from corelet.cli._format import CliError, say
from corelet.cli.client._api import Api, Wire
from corelet.cli.client._command import client_command
from corelet.cli.client._find import find_job, job_argument

_name_option = option("name", metavar="NAME", help="The tag.")


@client_command()
@job_argument
@_name_option
@option("description", default="", help="What the version is.")
@option("version", read=whole_number(0), metavar="N", help="The default is the current one.")
def apply(api: Api, prefix: str, name: str | None, description: str, version: int | None) -> None:
    """Name a version of a job. It is then kept, and `job revert` takes the name."""
    route, job = _route(name), find_job(api, prefix)
    version = job["Version"] if version is None else version
    body = {"Version": version, "Description": description}
    api.in_namespace(job).put(f"job/{job['ID']}/{route}", body)
    say(f"Version {version} of job {job['ID']!r} is tagged {name!r}.")


@client_command()
@job_argument
@_name_option
def unset(api: Api, prefix: str, name: str | None) -> None:
    """Take a name off its version."""
    route, job = _route(name), find_job(api, prefix)
    api.in_namespace(job).delete(f"job/{job['ID']}/{route}")
    say(f"Job {job['ID']!r} no longer has the tag {name!r}.")


def tagged_version(api: Api, job: Wire, name: str) -> int:
    versions = api.in_namespace(job).get(f"job/{job['ID']}/versions")["Versions"]
    tags = {old["VersionTag"]["Name"]: old["Version"] for old in versions if old.get("VersionTag")}
    if name not in tags:
        raise CliError(
            f"cannot find the tag {name!r} on job {job['ID']!r}. See `corelet job history`."
        )
    return int(tags[name])


def _route(name: str | None) -> str:
    if not name or "/" in name:
        raise UsageError("Give the tag with -name, and write no slash in it.")
    return f"versions/{name}/tag"
