"""Describes the agent's survey of the noise on its reserved cpus."""

from collections import defaultdict
from collections.abc import Iterator

from corelet.cli._format import table
from corelet.cli.client import Wire
from corelet.cli.commands._core_map import TIME_COLUMNS, task_name, wrap

_WORTH_A_FIX_PERCENT = 0.5
_WORTH_A_FIX_PER_S = 100
_WORTH_A_ROW_PER_S = 10
_CAUSES = {"Others": "other processes", "Interrupts": "interrupts", "Steal": "the hypervisor"}


def describe_noise(survey: Wire, width: int) -> Iterator[str]:
    if not survey["Cpus"]:
        yield "No cpu kept an owner for the whole time, so there is nothing to measure."
        return
    yield f"Watched for {survey['Seconds']:.1f}s, at isolation level {survey['Level']}."
    for cpu in survey["Cpus"]:
        causes = " and ".join(_CAUSES[cause] for cause in cpu["Causes"])
        verdict = f"noisy, from {causes}" if causes else "quiet"
        times = ", ".join(f"{name.lower()} {cpu['Time'][name]:.1f}%" for name in TIME_COLUMNS)
        heading = wrap(f"Cpu {cpu['ID']}, of {task_name(cpu)}, is {verdict}.", width)
        yield f"{heading}\n{wrap(times, width, 'Time: ')}"
        yield _processes(cpu)
        yield _interrupts(cpu)
        yield "\n".join(_fixes(cpu, width))


def _processes(cpu: Wire) -> str:
    rows = [(f"{p['Percent']:5.1f}%", p["Pid"], p["Name"], p["Of"]) for p in cpu["Processes"]]
    if cpu["Unnamed"] >= 1:
        rows.append((f"{cpu['Unnamed']:5.1f}%", "-", "(short-lived or hidden)", "-"))
    return table(("Of Cpu", "Pid", "Process", "Part Of"), rows) if rows else ""


def _interrupts(cpu: Wire) -> str:
    rows = [
        (f"{one['PerSecond']:10,.0f}", f"{one['Share']:4.0f}%", one["ID"], one["Name"] or "softirq")
        for one in cpu["Interrupts"]
        if one["PerSecond"] >= _WORTH_A_ROW_PER_S
    ]
    return table(("Per Second", "Share", "Interrupt", "Source"), rows) if rows else ""


def _fixes(cpu: Wire, width: int) -> Iterator[str]:
    names: dict[str, dict[str, None]] = defaultdict(dict)  # By fix, so that each is given once.
    for process in cpu["Processes"]:
        if process["Percent"] >= _WORTH_A_FIX_PERCENT:
            names[process["Fix"]][process["Name"]] = None
    for source in cpu["Interrupts"]:
        if source["PerSecond"] >= _WORTH_A_FIX_PER_S:
            names[source["Fix"]][source["ID"]] = None
    if cpu["StealFix"]:
        names[cpu["StealFix"]]["steal"] = None
    return (wrap(f"{', '.join(found)}: {fix}", width, "* ") for fix, found in names.items())
