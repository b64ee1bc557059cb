"""The commands that show scaling policies."""

import json

from corelet.cli._flags import argument, option
from corelet.cli._format import CliError, fields, say, say_json, say_sections, short, table
from corelet.cli.client._api import Api, Wire
from corelet.cli.client._command import client_command, json_flag, verbose_flag


@client_command(unsupported="t")
@option("job", metavar="ID", help="Only this job's.")
@option("type", "type_", metavar="TYPE", help="Only those whose type begins with this.")
@json_flag
@verbose_flag
def list_(api: Api, job: str | None, type_: str | None, as_json: bool, verbose: bool) -> None:
    """List the scaling policies of all jobs."""
    policies = api.get("scaling/policies", job=job, type=type_) or []
    if as_json:
        say_json(policies)
    else:
        say(_table(policies, verbose) if policies else "No policies found")


@client_command(unsupported="t")
@argument("prefix", metavar="POLICY")
@json_flag
@verbose_flag
def info(api: Api, prefix: str, as_json: bool, verbose: bool) -> None:
    """Show one scaling policy, by the start of its ID."""
    stubs = [stub for stub in api.get("scaling/policies") or () if stub["ID"].startswith(prefix)]
    if not stubs:
        raise CliError(
            f"cannot find any policy whose ID begins {prefix!r}. Try `corelet scaling policy list`."
        )
    if len(stubs) > 1:
        choices = _table(stubs, verbose=True)
        raise CliError(
            f"cannot tell which policy {prefix!r} means. Name one of these:\n\n{choices}"
        )
    policy = api.get(f"scaling/policy/{stubs[0]['ID']}")
    if as_json:
        say_json(policy)
    else:
        shown = _summary(policy, verbose) | {"Min": policy["Min"], "Max": policy["Max"]}
        say_sections(fields(shown), "Policy\n" + json.dumps(policy["Policy"] or {}, indent=2))


def _summary(policy: Wire, verbose: bool) -> dict[str, object]:
    target = policy["Target"]
    keys = (key for key in ("Namespace", "Job", "Group", "Task") if key in target)
    return {
        "ID": short(policy["ID"], verbose),
        "Enabled": policy["Enabled"],
        "Type": policy["Type"],
        "Target": ",".join(f"{key}:{target[key]}" for key in keys),
    }


def _table(policies: list[Wire], verbose: bool) -> str:
    rows = [_summary(policy, verbose) for policy in policies]
    return table(list(rows[0]), [list(row.values()) for row in rows])
