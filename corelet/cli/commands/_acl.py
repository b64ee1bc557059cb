"""The commands for ACL policies, roles and tokens."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from corelet.cli._flags import UsageError, argument, combined, flag, one_of, option
from corelet.cli._format import CliError, fields, say, say_json, say_sections, table, wire_time
from corelet.cli.client._api import Api, Wire
from corelet.cli.client._command import client_command, json_flag

MAX_FILE_BYTES = 1 << 20

_description_option = option("description", help="What it is for.")
_policy_option = option(
    "policy", "policies", multiple=True, metavar="NAME", help="A policy. Repeat it for more."
)
_token_options = combined(
    option("name", help="What it is for."),
    option("type", "type_", **one_of("client", "management"), help="The default is client."),
    _policy_option,
    option("role-name", "role_names", multiple=True, metavar="NAME", help="A role, by its name."),
    option("role-id", "role_ids", multiple=True, metavar="ID", help="A role, by its ID."),
)


@client_command(unsupported="t")
@argument("file", metavar="[FILE]", required=False)
@json_flag
def bootstrap(api: Api, file: str | None, as_json: bool) -> None:
    """Make the first management token. FILE, or - for stdin, holds a UUID to be its secret."""
    body = {"BootstrapSecret": _read(file).strip()} if file else {}
    _show(api.put("acl/bootstrap", body), _token_fields, as_json)


@client_command()
@argument("name")
@argument("file")
@_description_option
@option("job", metavar="ID", help="Give it to the identities of this job, in -namespace.")
@option("group", metavar="NAME", help="Only to this group of the job.")
@option("task", metavar="NAME", help="Only to this task of the group.")
def apply_policy(
    api: Api,
    name: str,
    file: str,
    description: str | None,
    job: str | None,
    group: str | None,
    task: str | None,
) -> None:
    """Save a policy with the rules in FILE, or - for stdin.

    With -namespace and no -job, every workload in that namespace gets it. For that, leave
    $NOMAD_NAMESPACE unset.
    """
    # $NOMAD_NAMESPACE alone binds nothing, or a policy for people would go to workloads too.
    is_named = api.namespace not in (None, os.environ.get("NOMAD_NAMESPACE"))
    if job and not api.namespace:
        raise UsageError("-job needs -namespace. Add it.")
    if (group and not job) or (task and not group):
        raise UsageError("-task needs -group, and -group needs -job. Add them.")
    body: Wire = {"Name": name, "Description": description or "", "Rules": _read(file)}
    if job or is_named:
        names = {"Namespace": api.namespace, "JobID": job, "Group": group, "Task": task}
        body["JobACL"] = {key: value or "" for key, value in names.items()}
    api.put(f"acl/policy/{name}", body)
    holders = "the tokens and roles that name it" + ", and for workloads" * ("JobACL" in body)
    say(f"Saved the policy {name!r}, for {holders}.")


@client_command(unsupported="t")
@argument("name")
@json_flag
def policy_info(api: Api, name: str, as_json: bool) -> None:
    """Show a policy, with its rules."""
    policy = api.get(f"acl/policy/{name}")
    if as_json:
        say_json(policy)
    else:
        say_sections(fields(_policy_fields(policy)), f"Rules\n{policy['Rules'].strip()}")


@client_command(unsupported="t")
@json_flag
def list_policies(api: Api, as_json: bool) -> None:
    """List the policies."""
    _list(api.get("acl/policies"), _policy_fields, "policies", as_json)


@client_command(unsupported="t")
@json_flag
def own_policies(api: Api, as_json: bool) -> None:
    """List the policies that your own token or workload identity has."""
    _list(api.get("acl/policy/self"), _policy_fields, "policies", as_json)


@client_command()
@argument("name")
def delete_policy(api: Api, name: str) -> None:
    """Delete a policy. Its tokens lose its rights at once."""
    api.get(f"acl/policy/{name}")  # The API takes a misspelt name for one that is deleted.
    api.delete(f"acl/policy/{name}")
    say(f"Deleted the policy {name!r}.")


@client_command(unsupported="t")
@option("name", help="Its name.")
@_description_option
@_policy_option
@json_flag
def create_role(
    api: Api, name: str | None, description: str | None, policies: tuple[str, ...], as_json: bool
) -> None:
    """Make a role: a list of policies that tokens can share."""
    body = {"Name": name or "", "Description": description or "", "Policies": _links(policies)}
    _show(api.put("acl/role", body), _role_fields, as_json)


@client_command(unsupported="t")
@argument("role_id")
@option("name", help="Its new name.")
@_description_option
@_policy_option
@flag("no-merge", help="Empty what no flag gives, rather than keep it.")
@json_flag
def update_role(
    api: Api,
    role_id: str,
    name: str | None,
    description: str | None,
    policies: tuple[str, ...],
    no_merge: bool,
    as_json: bool,
) -> None:
    """Change a role. Policies are added to those that it has, unless -no-merge is given."""
    old = {} if no_merge else api.get(f"acl/role/{role_id}")
    body = {
        "ID": role_id,
        "Name": name or old.get("Name", ""),
        "Description": description or old.get("Description", ""),
        "Policies": _links(tuple(dict.fromkeys([*_names(old.get("Policies")), *policies]))),
    }
    _show(api.put(f"acl/role/{role_id}", body), _role_fields, as_json)


@client_command(unsupported="t")
@argument("role_id")
@flag("by-name", help="ROLE_ID is its name.")
@json_flag
def role_info(api: Api, role_id: str, by_name: bool, as_json: bool) -> None:
    """Show a role."""
    _show(api.get(f"acl/role/{'name/' * by_name}{role_id}"), _role_fields, as_json)


@client_command(unsupported="t")
@json_flag
def list_roles(api: Api, as_json: bool) -> None:
    """List the roles."""
    _list(api.get("acl/roles"), _role_fields, "roles", as_json)


@client_command()
@argument("role_id")
def delete_role(api: Api, role_id: str) -> None:
    """Delete a role."""
    api.delete(f"acl/role/{role_id}")
    say(f"Deleted the role {role_id}.")


@client_command(unsupported="t")
@_token_options
@option("ttl", metavar="DURATION", help="How long it lasts, such as 8h. The default is for ever.")
@flag("global", "is_global", help="Make it count in every region of a cluster.")
@json_flag
def create_token(
    api: Api,
    name: str | None,
    type_: str | None,
    policies: tuple[str, ...],
    role_names: tuple[str, ...],
    role_ids: tuple[str, ...],
    ttl: str | None,
    is_global: bool,
    as_json: bool,
) -> None:
    """Make a token. A lone host shows its secret only this once."""
    body = {
        "Name": name or "",
        "Type": type_ or "client",
        "Policies": policies,
        "Roles": _roles(role_names, role_ids),
        "Global": is_global,
    }
    token = api.put("acl/token", body | ({"ExpirationTTL": ttl} if ttl else {}))
    _show(token, _token_fields, as_json)


@client_command()
@argument("accessor_id")
@_token_options
def update_token(
    api: Api,
    accessor_id: str,
    name: str | None,
    type_: str | None,
    policies: tuple[str, ...],
    role_names: tuple[str, ...],
    role_ids: tuple[str, ...],
) -> None:
    """Change a token. Policies or roles that are given replace those that it has."""
    token = api.get(f"acl/token/{accessor_id}")
    if type_ == "management":
        token |= {"Policies": None, "Roles": None}
    roles = _roles(role_names, role_ids)
    given = {"Name": name, "Type": type_, "Policies": policies, "Roles": roles}
    token |= {key: value for key, value in given.items() if value}
    _show(api.put(f"acl/token/{accessor_id}", token), _token_fields, as_json=False)


@client_command(unsupported="t")
@argument("accessor_id")
@json_flag
def token_info(api: Api, accessor_id: str, as_json: bool) -> None:
    """Show a token."""
    _show(api.get(f"acl/token/{accessor_id}"), _token_fields, as_json)


@client_command(unsupported="t")
@json_flag
def own_token(api: Api, as_json: bool) -> None:
    """Show your own token."""
    _show(api.get("acl/token/self"), _token_fields, as_json)


@client_command(unsupported="t")
@json_flag
def list_tokens(api: Api, as_json: bool) -> None:
    """List the tokens, without their secrets."""
    _list(api.get("acl/tokens"), _token_row, "tokens", as_json)


@client_command()
@argument("accessor_id")
def delete_token(api: Api, accessor_id: str) -> None:
    """Delete a token."""
    api.delete(f"acl/token/{accessor_id}")
    say(f"Deleted the token {accessor_id}.")


def _read(file: str) -> str:
    try:
        with sys.stdin.buffer if file == "-" else Path(file).open("rb") as source:
            data = source.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise CliError(f"cannot read {file}: it is over {MAX_FILE_BYTES} bytes.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise CliError(f"cannot read {file}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise CliError(f"cannot read {file}: it is not UTF-8. Save it as UTF-8.") from None


def _links(names: tuple[str, ...]) -> list[Wire]:
    return [{"Name": name} for name in names]


def _roles(names: tuple[str, ...], ids: tuple[str, ...]) -> list[Wire]:
    return [*_links(names), *({"ID": id_} for id_ in ids)]


def _names(links: list[Wire] | None) -> list[str]:
    return [link["Name"] for link in links or ()]


def _show(record: Wire, describe: Callable[[Wire], Wire], as_json: bool) -> None:
    if as_json:
        say_json(record)
    else:
        say(fields(describe(record)))


def _list(
    records: list[Wire] | None, describe: Callable[[Wire], Wire], what: str, as_json: bool
) -> None:
    if as_json:
        say_json(records or [])
        return
    rows = [describe(record) for record in records or ()]
    say(table(list(rows[0]), [list(row.values()) for row in rows]) if rows else f"No {what} found")


def _policy_fields(policy: Wire) -> Wire:
    binding = policy.get("JobACL") or {}
    names = (binding.get(key) for key in ("Namespace", "JobID", "Group", "Task"))
    workloads = "/".join(filter(None, names))
    return {"Name": policy["Name"], "Description": policy["Description"], "Workloads": workloads}


def _role_fields(role: Wire) -> Wire:
    names = {key: role[key] for key in ("ID", "Name", "Description")}
    return names | {"Policies": ", ".join(_names(role["Policies"]))}


def _token_row(token: Wire) -> Wire:
    return {
        "Accessor ID": token["AccessorID"],
        "Name": token["Name"],
        "Type": token["Type"],
        "Policies": ", ".join(token["Policies"] or ()),
        "Roles": ", ".join(_names(token.get("Roles"))),
        "Expiry Time": wire_time(token.get("ExpirationTime"), "never"),
    }


def _token_fields(token: Wire) -> Wire:
    ids = {"Accessor ID": token["AccessorID"], "Secret ID": token["SecretID"] or None}
    return ids | _token_row(token) | {"Create Time": wire_time(token["CreateTime"])}
