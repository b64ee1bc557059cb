"""The commands for node pools."""

from pathlib import Path

from corelet.cli._flags import argument, flag, option
from corelet.cli._format import CliError, fields, say, say_json, say_sections, table
from corelet.cli.client._api import Api, Wire
from corelet.cli.client._command import client_command, json_flag, verbose_flag
from corelet.cli.commands._job_status import job_table
from corelet.cli.commands._node_status import node_table

_PAGING = "t per-page page-token"
_pool_argument = argument("name", metavar="POOL")
_filter_option = option("filter", "expression", metavar="EXPRESSION", help="Only those that match.")


@client_command(unsupported=_PAGING)
@_filter_option
@json_flag
def list_(api: Api, expression: str | None, as_json: bool) -> None:
    """List the node pools."""
    pools = api.get("node/pools", filter=expression) or []
    if as_json:
        say_json(pools)
    else:
        say(table(("Name", "Description"), ((pool["Name"], pool["Description"]) for pool in pools)))


@client_command(unsupported="t")
@_pool_argument
@json_flag
def info(api: Api, name: str, as_json: bool) -> None:
    """Show a node pool."""
    pool = api.get(f"node/pool/{name}")
    if as_json:
        say_json(pool)
    else:
        meta = dict(sorted((pool.get("Meta") or {}).items()))
        shown = fields({"Name": pool["Name"], "Description": pool["Description"]})
        say_sections(shown, f"Meta\n{fields(meta)}" if meta else "")


@client_command(unsupported=_PAGING)
@_pool_argument
@_filter_option
@json_flag
@verbose_flag
def nodes(api: Api, name: str, expression: str | None, as_json: bool, verbose: bool) -> None:
    """List a pool's nodes."""
    found = api.get(f"node/pool/{name}/nodes", filter=expression) or []
    if as_json:
        say_json(found)
    else:
        say(node_table(api, found, False, verbose) if found else "No nodes")


@client_command(unsupported=_PAGING)
@_pool_argument
@_filter_option
@json_flag
def jobs(api: Api, name: str, expression: str | None, as_json: bool) -> None:
    """List a pool's jobs."""
    found = api.get(f"node/pool/{name}/jobs", filter=expression) or []
    if as_json:
        say_json(found)
    else:
        say(job_table(found, api.namespace == "*") if found else "No jobs")


@client_command()
@argument("file", read=Path)
@flag("json", "is_json", help="FILE is the API's JSON.")
def apply(api: Api, file: Path, is_json: bool) -> None:
    """Make or change the pool that FILE describes: node_pool "NAME" { description = "..." }."""
    pool = _read_pool(file, is_json)
    api.put("node/pools", pool)
    say(f"Saved node pool {pool.get('Name')!r}.")


@client_command()
@_pool_argument
def delete(api: Api, name: str) -> None:
    """Delete a pool that has no nodes and no unfinished jobs."""
    api.delete(f"node/pool/{name}")
    say(f"Deleted node pool {name!r}.")


def _read_pool(file: Path, is_json: bool) -> Wire:
    from corelet.jobspec import hcl

    try:
        source = hcl.Source.read(file)
        if is_json:
            return dict(hcl.read_json(source).plain())
        body = hcl.parse(source)
        hcl.check_names(body, "the file", blocks=["node_pool"])
        if len(body.blocks) != 1:
            raise hcl.HclError("write exactly one node_pool block.", source.at(0))
        block, scope = body.blocks[0], hcl.Scope(functions={})
        hcl.check_labels(block, 1)
        hcl.check_names(block.body, "node_pool", attributes=["description"], blocks=["meta"])

        def texts(body: hcl.Body) -> dict[str, str]:
            return {
                name: scope.evaluate(attribute.expression, hcl.to_string)
                for name, attribute in body.attributes.items()
            }

        meta: dict[str, str] = {}
        for inner in block.body.blocks:
            hcl.check_names(inner.body, "meta", attributes=inner.body.attributes)
            meta |= texts(inner.body)
        description = texts(block.body).get("description", "")
        return {"Name": block.labels[0], "Description": description, "Meta": meta}
    except hcl.HclError as error:
        raise CliError(str(error)) from None
