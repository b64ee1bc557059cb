"""The command that shows nodes."""

from corelet.cli._flags import UsageError, argument, flag
from corelet.cli._format import (
    CliError,
    cpu_list,
    fields,
    say,
    say_json,
    say_sections,
    size,
    table,
    wire_time,
)
from corelet.cli._format import short as short_id
from corelet.cli.client._api import Api, Wire
from corelet.cli.client._command import client_command, json_flag, verbose_flag
from corelet.cli.client._find import complete_node, find_node
from corelet.cli.client._follow import is_over
from corelet.cli.client._tables import alloc_table


@client_command(unsupported="t ui filter os per-page page-token")
@argument("prefix", metavar="[NODE]", required=False, complete=complete_node)
@flag("self", "is_self", help="Show the agent's own node.")
@flag("allocs", "counts_allocs", help="In the list, count each node's running allocations.")
@flag("quiet", help="List only the IDs.")
@flag("short", help="Show only the node's own fields.")
@flag("stats", help="Show the load of each cpu, and the memory in use.")
@json_flag
@verbose_flag
def status(
    api: Api,
    prefix: str | None,
    is_self: bool,
    counts_allocs: bool,
    quiet: bool,
    short: bool,
    stats: bool,
    as_json: bool,
    verbose: bool,
) -> None:
    """List the nodes, or show one with its drivers, its cpus and its allocations."""
    if is_self and prefix:
        raise UsageError("-self cannot go with a node's ID. Drop one.")
    if is_self:
        prefix = own_node_id(api)
    if prefix is None:
        if stats:
            raise UsageError("-stats is for one node. Add its ID, or -self.")
        nodes = api.get("nodes")
        if as_json:
            say_json(nodes)
        elif quiet:
            say("\n".join(node["ID"] for node in nodes))
        else:
            say(node_table(api, nodes, counts_allocs, verbose) if nodes else "No nodes registered")
        return
    node = find_node(api, prefix)
    if as_json:
        say_json(node)
    elif quiet:
        say(node["ID"])
    elif short:
        say(_node_fields(node))
    else:
        allocs = _allocs_on(api, node)
        say_sections(
            _node_fields(node),
            _drivers(node),
            _events(node),
            _allocated(node, [alloc for alloc in allocs if not is_over(alloc)]),
            _load(api.get("client/stats", node_id=node["ID"])) if stats else "",
            "Allocations\n" + alloc_table(allocs, verbose),
            *(_sorted_fields(node, key) for key in ("Attributes", "Meta") if verbose),
        )


def own_node_id(api: Api) -> str:
    client = api.get("agent/self")["stats"].get("client")
    if not client:
        raise CliError("cannot use -self: this agent is only a server. Give a node's ID.")
    return str(client["node_id"])


def _allocs_on(api: Api, node: Wire) -> list[Wire]:
    return api.get(f"node/{node['ID']}/allocations") or []


def node_table(api: Api, nodes: list[Wire], counts_allocs: bool, verbose: bool) -> str:
    keys = ("NodePool", "Datacenter", "Name", "NodeClass", "SchedulingEligibility", "Status")
    headings = ["ID", "Node Pool", "DC", "Name", "Class", "Eligibility", "Status"]
    rows = [[short_id(node["ID"], verbose), *map(node.get, keys)] for node in nodes]
    if counts_allocs:
        headings.append("Running Allocs")
        for row, node in zip(rows, nodes, strict=True):
            row.append(sum(alloc["ClientStatus"] == "running" for alloc in _allocs_on(api, node)))
    return table(headings, rows)


def _node_fields(node: Wire) -> str:
    return fields(
        {
            "ID": node["ID"],
            "Name": node["Name"],
            "Node Pool": node.get("NodePool"),
            "Class": node.get("NodeClass"),
            "DC": node["Datacenter"],
            "Drain": _drain(node),
            "Eligibility": node.get("SchedulingEligibility"),
            "Status": node["Status"],
        }
    )


def _drain(node: Wire) -> str:
    if not (strategy := node.get("DrainStrategy")):
        return "false"
    deadline = wire_time(strategy.get("ForceDeadline"), never="none")
    return f"true; deadline {deadline}{'; ignoring system jobs' * strategy['IgnoreSystemJobs']}"


def _events(node: Wire) -> str:
    rows = [
        (wire_time(event["Timestamp"]), event["Subsystem"], event["Message"])
        for event in reversed(node.get("Events") or ())
    ]
    return "Node Events\n" + table(("Time", "Subsystem", "Message"), rows) if rows else ""


def _drivers(node: Wire) -> str:
    rows = (
        (name, driver["Detected"], driver["Healthy"], driver.get("HealthDescription"))
        for name, driver in sorted((node.get("Drivers") or {}).items())
    )
    return "Drivers\n" + table(("Driver", "Detected", "Healthy", "Message"), rows)


def _allocated(node: Wire, allocs: list[Wire]) -> str:
    owners = sorted(
        (cpus, short_id(alloc["ID"]), alloc["JobID"], name)
        for alloc in allocs
        for name, task in alloc["AllocatedResources"]["Tasks"].items()
        if (cpus := task["Cpu"].get("ReservedCores"))
    )
    tasks = [task for alloc in allocs for task in alloc["AllocatedResources"]["Tasks"].values()]
    total, reserved = node["NodeResources"], node["ReservedResources"]
    cpu_mhz = total["Cpu"]["CpuShares"] - reserved["Cpu"]["CpuShares"]
    memory_mb = total["Memory"]["MemoryMB"] - reserved["Memory"]["MemoryMB"]
    used_mb = sum(task["Memory"]["MemoryMB"] for task in tasks)
    shown = {
        "CPU": f"{sum(task['Cpu']['CpuShares'] for task in tasks)}/{cpu_mhz} MHz",
        "Memory": f"{size(used_mb << 20)}/{size(memory_mb << 20)}",
    }
    text = "Allocated Resources\n" + fields(shown)
    if owners:
        rows = ((cpu_list(cpus), *owner) for cpus, *owner in owners)
        text += "\n\nReserved CPUs\n" + table(("CPUs", "Alloc ID", "Job ID", "Task"), rows)
    return text


def _load(stats: Wire) -> str:
    memory = stats["Memory"]
    shown = {"Memory": f"{size(memory['Used'])}/{size(memory['Total'])}"}
    shown |= {cpu["CPU"]: f"{cpu['TotalPercent']:.0f}%" for cpu in stats.get("CPU") or ()}
    return "Host Load\n" + fields(shown)


def _sorted_fields(node: Wire, key: str) -> str:
    return f"{key}\n{fields(dict(sorted(node[key].items())))}" if node.get(key) else ""
