"""The commands that act on a node: drain, eligibility and meta."""

from collections.abc import Mapping, Sequence

from corelet.cli._flags import PAIRS, UsageError, argument, combined, flag, option
from corelet.cli._format import (
    CliError,
    can_ask,
    confirm,
    fields,
    say,
    say_json,
    say_sections,
    short,
)
from corelet.cli.client._api import Api, Wire
from corelet.cli.client._command import client_command, json_flag
from corelet.cli.client._find import complete_node, find_node
from corelet.cli.client._follow import is_over
from corelet.cli.commands._durations import seconds
from corelet.cli.commands._node_status import own_node_id
from corelet.terminal import one_line

_DEFAULT_DEADLINE_S = 3600
_POLL_S = 1  # A drain changes the node and its allocations, and one read waits on only one.

_node_argument = combined(
    argument("prefix", metavar="[NODE]", required=False, complete=complete_node),
    flag("self", "is_self", help="The agent's own node."),
)
_node_option = option(
    "node-id", metavar="NODE", complete=complete_node, help="The default is the agent's own."
)


def _node(api: Api, prefix: str | None, is_self: bool) -> Wire:
    if bool(prefix) == is_self:
        raise UsageError("Give either a node's ID or -self.")
    return find_node(api, prefix or own_node_id(api))


@client_command()
@_node_argument
@flag("enable", help="Begin the drain.")
@flag("disable", help="End it, and let the node take allocations again.")
@flag("monitor", help="Only follow a drain that is under way.")
@option("deadline", "deadline_s", metavar="DURATION", read=seconds, help="The default is 1h.")
@flag("force", help="Stop everything at once.")
@flag("no-deadline", help="Let batch work take as long as it needs.")
@flag("ignore-system", help="Leave system jobs running.")
@flag("keep-ineligible", help="With -disable, keep the node closed to new allocations.")
@flag("detach", help="Do not wait for the drain.")
@option("m", "message", help="Why, for the node's record.")
@option("meta", **PAIRS, help="More for that record. May be repeated.")
@flag("yes", help="Do not ask when NODE is only the start of an ID.")
def drain(
    api: Api,
    prefix: str | None,
    is_self: bool,
    enable: bool,
    disable: bool,
    monitor: bool,
    deadline_s: float | None,
    force: bool,
    no_deadline: bool,
    ignore_system: bool,
    keep_ineligible: bool,
    detach: bool,
    message: str | None,
    meta: Mapping[str, str],
    yes: bool,
) -> None:
    """Stop a node's allocations and place none on it, and wait until they are over."""
    deadlines = (deadline_s is not None) + force + no_deadline
    for applies, why in (
        (enable + disable + monitor != 1, "Give one of -enable, -disable and -monitor."),
        (deadlines > 1, "Give only one of -deadline, -force and -no-deadline."),
        (deadline_s == 0, "-deadline must be above zero. To stop at once, use -force."),
        (not enable and (deadlines or ignore_system), "A drain's terms go only with -enable."),
        (keep_ineligible and not disable, "-keep-ineligible goes only with -disable."),
    ):
        if applies:
            raise UsageError(why)
    node = _node(api, prefix, is_self)
    name, path = repr(node["Name"]), f"node/{node['ID']}/drain"
    if enable and prefix not in (None, node["ID"]) and not yes:
        if not can_ask():
            raise CliError(
                f"cannot drain node {name} by a part of its ID. Give all of it, or -yes."
            )
        if not confirm(f"Drain node {name}?"):
            raise CliError(f"Node {name} is left as it is.")
    record = {**meta, **({"message": message} if message else {})}
    if disable:
        api.put(path, {"MarkEligible": not keep_ineligible, "Meta": record})
        say(f"Node {name} is not draining, and is {'in' * keep_ineligible}eligible.")
        return
    if enable:
        deadline = -1 if force else 0 if no_deadline else deadline_s or _DEFAULT_DEADLINE_S
        spec = {"Deadline": round(deadline * 1e9), "IgnoreSystemJobs": ignore_system}
        api.put(path, {"DrainSpec": spec, "Meta": record})
        say(f"Node {name} is draining.")
    elif not node.get("DrainStrategy"):
        say(f"Node {name} is not draining.")
        return
    if not detach:
        _follow_drain(api, node["ID"])
        say(f"Node {name} is drained. It takes nothing until `corelet node drain -disable`.")


def _follow_drain(api: Api, node_id: str) -> None:
    """Waits until the drain has ended, and the allocations that it stopped are over."""
    index, stopping = 0, set[str]()
    while True:
        node = api.get(f"node/{node_id}")
        allocs, index = api.get_after(f"node/{node_id}/allocations", index, _POLL_S)
        for alloc in allocs or ():
            is_stopping = alloc["DesiredStatus"] != "run" and not is_over(alloc)
            if is_stopping != (alloc["ID"] in stopping):
                stopping ^= {alloc["ID"]}
                state = "stopping" if is_stopping else "stopped"
                say(one_line(f"Allocation {short(alloc['ID'])} of {alloc['Name']} is {state}."))
        if not node.get("DrainStrategy"):
            if (node.get("LastDrain") or {}).get("Status") == "canceled":
                raise CliError(f"cannot drain node {node['Name']!r}: the drain was called off.")
            if not stopping.intersection(alloc["ID"] for alloc in allocs or ()):
                return


@client_command()
@_node_argument
@flag("enable", help="Let it take new allocations.")
@flag("disable", help="Place none on it. Those that it has keep running.")
def eligibility(api: Api, prefix: str | None, is_self: bool, enable: bool, disable: bool) -> None:
    """Open or close a node to new allocations."""
    if enable == disable:
        raise UsageError("Give either -enable or -disable.")
    node, word = _node(api, prefix, is_self), "eligible" if enable else "ineligible"
    api.put(f"node/{node['ID']}/eligibility", {"NodeID": node["ID"], "Eligibility": word})
    say(f"Node {node['Name']!r} is {word}.")


@client_command()
@argument("pairs", metavar="[KEY=VALUE...]", multiple=True, required=False)
@_node_option
@option("unset", default="", metavar="KEY,...", help="Remove these keys.")
def apply_meta(api: Api, pairs: Sequence[str], node_id: str | None, unset: str) -> None:
    """Set keys of a node's meta, over those of its configuration. They outlast a restart."""
    meta: dict[str, str | None] = dict(map(PAIRS["read"], pairs))
    meta |= dict.fromkeys(filter(None, unset.split(",")))
    if not meta:
        raise UsageError("Give KEY=VALUE, or -unset.")
    api.put("client/metadata", {"NodeID": _whole_id(api, node_id) or "", "Meta": meta})


@client_command(unsupported="t")
@_node_option
@json_flag
def read_meta(api: Api, node_id: str | None, as_json: bool) -> None:
    """Show a node's meta: all of it, what was applied, and what is configured."""
    found = api.get("client/metadata", node_id=_whole_id(api, node_id))
    if as_json:
        say_json(found)
        return
    sections = []
    for key, title in (("Meta", "All"), ("Dynamic", "Dynamic"), ("Static", "Static")):
        pairs = sorted((found.get(key) or {}).items())
        shown = {name: "<unset>" if value is None else value for name, value in pairs}
        sections.append(f"{title} Meta\n{fields(shown) if shown else 'None'}")
    say_sections(*sections)


def _whole_id(api: Api, prefix: str | None) -> str | None:
    return find_node(api, prefix)["ID"] if prefix else None
