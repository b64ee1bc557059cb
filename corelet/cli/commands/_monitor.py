"""The command that follows an agent's log."""

import sys
from typing import Any

from corelet.cli._flags import flag, one_of, option
from corelet.cli._format import CliError, byte_writer
from corelet.cli.client._api import Api
from corelet.cli.client._command import client_command
from corelet.cli.client._find import complete_node, find_node

_LEVELS = one_of("trace", "debug", "info", "warn", "error")
_ANY_CASE: dict[str, Any] = _LEVELS | {"read": lambda text: _LEVELS["read"](text.lower())}


@client_command(unsupported="log-include-location")
@option("log-level", **_ANY_CASE, default="info", help="The least level. The default is info.")
@option("node-id", metavar="NODE", complete=complete_node, help="Follow this node's agent.")
@option("server-id", metavar="SERVER", help="Follow this server, or the leader.")
@flag("json", "as_json", help="Print each entry as JSON.")
def monitor(
    api: Api, log_level: str, node_id: str | None, server_id: str | None, as_json: bool
) -> None:
    """Print an agent's log from now on, at any level, until Ctrl-C."""
    node_id = find_node(api, node_id)["ID"] if node_id else None
    write = byte_writer(sys.stdout)
    for data in api.stream_frames(
        "agent/monitor", log_level=log_level, log_json=as_json, node_id=node_id, server_id=server_id
    ):
        write(data)
    raise CliError("cannot read on: the agent has ended the stream. Try again.")
