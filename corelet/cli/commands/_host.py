"""The commands that run the agent or inspect this host. They import the rest only once they run."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from corelet.cli._flags import command, flag, option
from corelet.cli._format import say, say_json, table
from corelet.cli.commands._options import agent_errors, config_paths, read_config
from corelet.terminal import one_line

if TYPE_CHECKING:
    from corelet.agent.doctor import Finding, PluginRow


@command(loads_agent=True)
@config_paths
@option("data-dir", metavar="DIR", read=Path, help="Keep state and the tasks' files here.")
@option("plugin-dir", metavar="DIR", read=os.path.abspath, help="Look for Nomad's plugins here.")
@flag("dev", help="Try things out: raw_exec is on, and nothing outlives the agent.")
@option("bind", metavar="ADDRESS", help="Serve the API on this address.  [default: 127.0.0.1]")
@option("node", metavar="NAME", help="The node's name.  [default: the host's]")
@option("dc", metavar="NAME", help="The node's datacenter.  [default: dc1]")
@option("region", metavar="NAME", help="The node's region.  [default: global]")
@option("node-class", metavar="NAME", help="The node's class, for constraints.")
@option("node-pool", metavar="NAME", help="The node's pool.  [default: default]")
@option(
    "servers",
    metavar="HOST:PORT,...",
    read=lambda text: [server.strip() for server in text.split(",")],
    help="Join these Nomad servers, and run what they place here.",
)
@option("client-intro-token", metavar="JWT", help="Show this token when first joining the servers.")
@option("log-level", metavar="LEVEL", help="debug, info, warn, error or off.  [default: info]")
@flag("log-json", help="Write the log as JSON.")
def agent(configs: Sequence[Path], data_dir: Path | None, dev: bool, **flags: object) -> None:
    """Run jobs on this host, and serve Nomad's API.

    Tasks keep running when the agent ends, and the next agent adopts them.
    """
    from corelet.cli._lean_imports import import_lean

    import_lean("starlette.routing")
    from corelet.agent import load_config, run_agent

    flags["data_dir"] = data_dir and str(data_dir.absolute())
    with agent_errors():
        run_agent(lambda: load_config(configs, flags), dev=dev)


@command(loads_agent=True)
@config_paths
@flag("json", "as_json", help="Print JSON.")
def doctor(configs: Sequence[Path], as_json: bool) -> int:
    """Try what corelet needs on this host, and say how to mend what is missing.

    Each thing is tried as this user, with this configuration, and then undone. The exit status is
    0 if all is well, 3 if jobs would run with less than they could have, and 1 if they would fail.
    """
    from corelet.agent.doctor import diagnose

    # What a plugin prints must not spoil the report.
    with agent_errors(), contextlib.redirect_stdout(sys.stderr):
        diagnosis = diagnose(read_config(configs).client)
    if as_json:
        say_json({"Level": diagnosis.level, "Findings": _titled(diagnosis.findings)})
    else:
        say("\n".join(line for finding in diagnosis.findings for line in _finding_lines(finding)))
    return diagnosis.exit_status


def _finding_lines(finding: "Finding") -> Iterator[str]:
    yield f"{finding.status:<8} {finding.check}: {one_line(finding.summary)}"
    if finding.cost:
        yield f"{'':8} Cost: {one_line(finding.cost)}"
    if finding.fix:
        yield f"{'':8} Fix:"
        yield from (f"{'':10} {one_line(command)}" for command in finding.fix)


@command(loads_agent=True)
@config_paths
@flag("json", "as_json", help="Print JSON.")
def plugins(configs: Sequence[Path], as_json: bool) -> None:
    """List the installed drivers, and their health.

    Each is tried as this user, with this configuration. For a running agent's own view, use
    `corelet node status`.
    """
    from corelet.agent.doctor import report_plugins

    stdout, render = sys.stdout, _plugins_json if as_json else _plugins_table
    # What a plugin prints must not spoil the listing.
    with agent_errors(), contextlib.redirect_stdout(sys.stderr):
        client = read_config(configs).client
        report_plugins(client, lambda rows: print(render(rows), file=stdout, flush=True))


def _plugins_json(rows: Sequence["PluginRow"]) -> str:
    return json.dumps(_titled(rows), indent=4)


def _plugins_table(rows: Sequence["PluginRow"]) -> str:
    cells = (
        (
            *(row.name, row.package, row.version, row.filesystem, ",".join(row.capabilities)),
            "healthy" if row.healthy else f"unhealthy: {row.reason}",
        )
        for row in rows
    )
    return table(("Name", "Package", "Version", "Filesystem", "Capabilities", "Health"), cells)


def _titled(records: Sequence["Finding | PluginRow"]) -> list[dict[str, object]]:
    """Gives each record's fields under capitalized names, as Nomad's JSON has them."""
    import attrs

    return [{key.title(): value for key, value in attrs.asdict(row).items()} for row in records]
