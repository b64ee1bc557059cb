"""The command that shows an allocation."""

from corelet.cli._flags import flag
from corelet.cli._format import (
    ago,
    cpu_list,
    fields,
    say_json,
    say_sections,
    size,
    table,
    timestamp,
    warn,
    wire_time,
)
from corelet.cli._format import short as short_id
from corelet.cli.client._api import Api, ResponseError, Wire
from corelet.cli.client._command import client_command, json_flag, verbose_flag
from corelet.cli.client._find import alloc_argument, find_alloc, tasks_of
from corelet.cli.client._tables import event_text
from corelet.terminal import one_line


@client_command(unsupported="t ui")
@alloc_argument
@flag("short", help="Show one line for each task.")
@flag("stats", help="Show what each task uses, in detail.")
@json_flag
@verbose_flag
def status(
    api: Api, allocation: str, short: bool, stats: bool, as_json: bool, verbose: bool
) -> None:
    """Show an allocation: its tasks, their cpus and their events."""
    alloc = find_alloc(api, allocation)
    if as_json:
        say_json(alloc)
    elif short:
        say_sections(_alloc_fields(alloc, verbose), _task_table(alloc))
    else:
        usage = _usage(api, alloc) if stats else {}
        tasks = (_task(alloc, task, usage.get(task["Name"])) for task in tasks_of(alloc))
        say_sections(_alloc_fields(alloc, verbose), _ports(alloc), *tasks)


def _usage(api: Api, alloc: Wire) -> Wire:
    try:
        return (
            api.in_namespace(alloc).get(f"client/allocation/{alloc['ID']}/stats").get("Tasks") or {}
        )
    except ResponseError as error:
        warn(f"Warning: cannot show statistics: {error}")
        return {}


def _alloc_fields(alloc: Wire, verbose: bool) -> str:
    when = timestamp if verbose else ago
    return fields(
        {
            "ID": alloc["ID"],
            "Name": alloc["Name"],
            "Namespace": alloc["Namespace"],
            "Node ID": short_id(alloc["NodeID"], verbose),
            "Node Name": alloc.get("NodeName"),
            "Job ID": alloc["JobID"],
            "Job Version": alloc["Job"]["Version"],
            "Client Status": alloc["ClientStatus"],
            "Client Description": alloc.get("ClientDescription") or None,
            "Desired Status": alloc["DesiredStatus"],
            "Desired Description": alloc.get("DesiredDescription") or None,
            "Created": when(alloc["CreateTime"]),
            "Modified": when(alloc["ModifyTime"]),
            "Replaces": short_id(alloc.get("PreviousAllocation") or "", verbose) or None,
            "Replaced By": short_id(alloc.get("NextAllocation") or "", verbose) or None,
        }
    )


def _ports(alloc: Wire) -> str:
    rows = []
    for port in alloc["AllocatedResources"]["Shared"].get("Ports") or ():
        host = f"[{port['HostIP']}]" if ":" in port["HostIP"] else port["HostIP"]
        inner = f" -> {port['To']}" if port.get("To", 0) > 0 else ""
        rows.append((port["Label"], f"{host}:{port['Value']}{inner}"))
    return "Allocation Addresses\n" + table(("Label", "Address"), rows) if rows else ""


def _state_of(alloc: Wire, name: str) -> Wire:
    return (alloc.get("TaskStates") or {}).get(name) or {"State": "pending"}


def _reserved_cpus(alloc: Wire, name: str) -> str:
    cpu = alloc["AllocatedResources"]["Tasks"][name]["Cpu"]
    return cpu_list(cpu.get("ReservedCores") or ())


def _lifecycle(task: Wire) -> str:
    lifecycle = task.get("Lifecycle") or {"Hook": "main"}
    return f"{lifecycle['Hook']}{' sidecar' if lifecycle.get('Sidecar') else ''}"


def _task_table(alloc: Wire) -> str:
    rows = []
    for task in tasks_of(alloc):
        name = task["Name"]
        state = _state_of(alloc, name)
        last_event = state["Events"][-1]["Type"] if state.get("Events") else None
        rows.append(
            (name, _lifecycle(task), state["State"], _reserved_cpus(alloc, name), last_event)
        )
    return "Tasks\n" + table(("Name", "Lifecycle", "State", "Reserved CPUs", "Last Event"), rows)


def _task(alloc: Wire, task: Wire, usage: Wire | None) -> str:
    name = task["Name"]
    state = _state_of(alloc, name)
    granted = alloc["AllocatedResources"]["Tasks"][name]
    shown = {
        "Driver": task["Driver"],
        "Lifecycle": _lifecycle(task),
        "Reserved CPUs": _reserved_cpus(alloc, name),
        "CPU": f"{granted['Cpu']['CpuShares']} MHz",
        "Memory": size(granted["Memory"]["MemoryMB"] << 20),
        **(_usage_fields(usage["ResourceUsage"]) if usage else {}),
        **_interference_fields((usage or {}).get("Interference") or {}),
        "Started At": wire_time(state.get("StartedAt")),
        "Finished At": wire_time(state.get("FinishedAt")),
        "Total Restarts": state.get("Restarts", 0),
        "Last Restart": wire_time(state.get("LastRestart")),
    }
    events = (
        (timestamp(event["Time"]), event["Type"], event_text(event))
        for event in reversed(state.get("Events") or ())
    )
    failed = " (failed)" if state.get("Failed") else ""
    heading = one_line(f'Task "{name}" is "{state["State"]}"{failed}')
    recent = table(("Time", "Type", "Description"), events)
    return f"{heading}\n{fields(shown)}\n\nRecent Events\n{recent}"


def _usage_fields(usage: Wire) -> dict[str, object]:
    cpu, memory = usage["CpuStats"], usage["MemoryStats"]
    return {
        "CPU Used": f"{cpu['Percent']:.1f}%",
        "CPU Throttled": f"{cpu.get('ThrottledTime', 0) / 1e9:.1f}s",
        "Memory Used": size(memory.get("Usage") or memory.get("RSS") or 0),
    }


def _interference_fields(found: Wire) -> dict[str, object]:
    """Nomad has none of these, and a server does not pass them on."""
    shown: dict[str, object] = {}
    if time := found.get("Time"):
        shown["Reserved CPU Time"] = ", ".join(f"{k.lower()} {v:.1f}%" for k, v in time.items())
    if (total_s := found.get("RunQueueWaitSeconds")) is not None:
        shown["Run-Queue Wait"] = f"{found['RunQueueWaitPercent']:.1f}% now, {total_s:.2f}s in all"
        shown["Involuntary Switches"] = found["InvoluntarySwitches"]
    if pressure := found.get("PressureSeconds"):
        shown["Pressure Stalls"] = ", ".join(f"{k} {v:.2f}s" for k, v in pressure.items())
    return shown
