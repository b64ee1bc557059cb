"""`corelet doctor`: what an agent started now would have, what the rest costs, and the fixes."""

import functools
import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from typing import Literal

import attrs
import structlog

from corelet.agent._wiring import SECRETS_ON_DISK
from corelet.agent.config._client import ClientConfig
from corelet.agent.doctor import _fixes as fixes
from corelet.agent.doctor._fixes import AS_ROOT, BOOT_TOOLS, Commands, HostInfo
from corelet.agent.doctor._smoke_test import SmokeTest, StartError, run_smoke_test
from corelet.cgroupslib import (
    CgroupError,
    CpuSet,
    OtherAgent,
    Topology,
    choose_parent,
    find_other_agents,
    has_host_level_tree,
    read_layout,
    read_topology,
    systemd_is_init,
    usable_cpus,
)
from corelet.model import NO_CGROUP_ATTRIBUTE, DriverInfo

Status = Literal["ok", "note", "warning", "failure"]

_ENABLE_RAW_EXEC = (
    """echo 'plugin "raw_exec" { config { enabled = true } }' > raw_exec.hcl""",
    "corelet doctor -config raw_exec.hcl",
)
_CANNOT_START = "No job can run."


@attrs.frozen
class Finding:
    """The result of one check, with what it costs and how to fix it if it is not `ok`."""

    check: str
    status: Status
    summary: str
    cost: str = ""
    fix: Commands = ()


@attrs.frozen
class Diagnosis:
    findings: tuple[Finding, ...]
    level: str | None = None  # None if the smoke test did not run.

    @property
    def exit_status(self) -> int:
        statuses = {finding.status for finding in self.findings}
        return 1 if "failure" in statuses else 3 if "warning" in statuses else 0


def diagnose(config: ClientConfig) -> Diagnosis:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    host = _read_host()
    findings = [_layout(host)]
    try:
        topology = read_topology()
        cpus = usable_cpus(topology, config.allowed_cpus(topology.cpus))
    except CgroupError as error:
        fix = ("lscpu --extended  # Compare with reservable_cores and reserved.cores.",)
        return Diagnosis((*findings, Finding("cpus", "failure", str(error), _CANNOT_START, fix)))
    found = find_other_agents(host.layout, config.cgroup_parent)
    others = [other for other in found if other.cpus & cpus or not other.cpus]
    findings += [_cpus(topology, cpus), *_other_agents(others, cpus), *_consul(config, found)]
    if has_host_level_tree():
        summary = "nothing was tried: a trial's cgroups would open a `host` level agent's cpus"
        fix = ("corelet node status -self  # That agent's own view.",)
        cost = "Cgroups and drivers are not checked."
        return Diagnosis((*findings, Finding("isolation", "note", summary, cost, fix)))
    # Even the smoke test's task keeps off the cpus that somebody else may have reserved.
    free = cpus - CpuSet.union(other.cpus or cpus for other in others)
    try:
        test = run_smoke_test(config, topology, free or cpus, runs_tasks=bool(free))
    except StartError as error:
        return Diagnosis((*findings, Finding("isolation", "failure", str(error), _CANNOT_START)))
    findings += _isolation(test, host, cpus, config.host_cpus)
    findings += _parent(config.cgroup_parent, test, host)
    if not free:
        summary = "no trial task was run, since another agent may have reserved any of the cpus"
        findings.append(Finding("drivers", "note", summary, "Only their health is checked."))
    for name, info in sorted(test.drivers.items()):
        is_off = name == "raw_exec" and not config.plugins.get(name, {}).get("enabled")
        findings.append(_driver(name, info, test, host, is_off=is_off))
    return Diagnosis(tuple(findings), test.level)


def _read_host() -> HostInfo:
    # A plain user's PATH leaves these out, and sudo's has them.
    tools = (tool for tool in BOOT_TOOLS if shutil.which(tool, path="/usr/sbin:/sbin"))
    return HostInfo(
        layout=read_layout(),
        uid=os.geteuid(),
        has_systemd=systemd_is_init(),
        boot_tool=next(tools, None),
    )


def _layout(host: HostInfo) -> Finding:
    hierarchy = host.layout.with_cpusets
    if hierarchy is None:
        return Finding("cgroups", "note", "no hierarchy with cpusets is mounted")
    own = f", and this process is in {hierarchy.own}" if hierarchy.own else ""
    return Finding("cgroups", "ok", f"the layout is {host.layout.kind}{own}")


def _cpus(topology: Topology, usable: CpuSet) -> Finding:
    summary = (
        f"usable cpus: {usable}; online cpus: {topology.cpus} (sockets: {len(topology.sockets)}, "
        f"NUMA nodes: {len(topology.nodes) or 1}, physical cores: {len(topology.cores)})"
    )
    if len(usable) > 1:
        return Finding("cpus", "ok", summary)
    cost = "With one cpu, a task that reserves it can have no other task beside it."
    fix = ("# Give the machine or container more cpus, or widen client.reservable_cores.",)
    return Finding("cpus", "note", summary, cost, fix)


def _other_agents(others: Sequence[OtherAgent], ours: CpuSet) -> Iterator[Finding]:
    if not others:
        yield Finding("agents", "ok", "this user sees no other agent on these cpus")
    agents = [other for other in others if other.pid]
    for other in others:
        common, rest = other.cpus & ours or ours, ours - other.cpus if other.cpus else None
        elsewhere = (f'# Or set client.reservable_cores = "{rest}".',) if rest else ()
        cost = "Neither knows of the other's reservations, so a reserved cpu may be shared."
        fix = (f"sudo kill {other.pid}  # After stopping its jobs.", *elsewhere)
        if other.kind == "tasks":
            if any(other.cpus <= agent.cpus for agent in agents):
                continue  # They are that agent's.
            tree = shlex.quote(str(other.cgroup))
            summary = f"tasks run in {other.cgroup}, on cpus {common}"
            fix = (f"find {tree}* -name cgroup.procs -exec cat {{}} +  # Stop these.",)
        elif other.kind == "nomad":
            summary = f"a Nomad client (pid {other.pid}) hands out cpus {common}"
        else:
            summary = f"another corelet (pid {other.pid}) has claimed cpus {common}"
            cost = "As the same user, an agent cannot start. As another, reserved cpus may clash."
        if other.has_our_parent:
            yield Finding("agents", "note", f"{summary}, under this configuration's cgroup_parent")
        else:
            yield Finding("agents", "warning", summary, cost, fix)


def _consul(config: ClientConfig, others: Sequence[OtherAgent]) -> Iterator[Finding]:
    if config.consul is None:
        return
    from corelet.agent.doctor._consul import examine_consul

    pids = [other.pid for other in others if other.kind == "nomad" and other.pid]
    for one in examine_consul(config.consul, pids):
        yield Finding("consul", "warning" if one.cost else "ok", one.summary, one.cost, one.fix)


def _isolation(
    test: SmokeTest, host: HostInfo, usable: CpuSet, host_cpus: CpuSet
) -> Iterator[Finding]:
    if test.level == "affinity":
        by_kind = {shortfall.kind: shortfall for shortfall in test.shortfalls}
        summary = f"level affinity. {by_kind['no-cgroup']}"
        cost = f"A task can widen its mask onto a reserved cpu. {by_kind['no-limits']}"
        yield Finding("isolation", "warning", summary, cost, fixes.for_no_cgroup(host))
    else:
        summary = f"level {test.level}: the {test.backend} backend made its cgroups"
        yield Finding("isolation", "ok", summary)
    for shortfall in test.shortfalls:
        if shortfall.kind not in ("no-cgroup", "no-limits"):
            check = "controllers" if shortfall.kind == "no-controller" else "isolation"
            fix = fixes.for_shortfall(host, shortfall, usable, host_cpus)
            yield Finding(check, "warning", shortfall.cause, f"{shortfall.cost}.", fix)
    if not test.has_tmpfs:
        yield Finding("secrets", "note", "no tmpfs could be mounted", SECRETS_ON_DISK, AS_ROOT)


def _parent(name: str, test: SmokeTest, host: HostInfo) -> Iterator[Finding]:
    """Check the agent's own cgroup parent, since the smoke test used another name."""
    parent = choose_parent(host.layout, name.strip("/"))
    if parent is None or test.backend == "systemd":
        return
    if parent.name != name.strip("/"):
        summary = f"another user has left cgroups named {name}, so an agent will use {parent}"
        yield Finding("parent", "note", summary)
    elif os.access(parent, os.W_OK) and test.level == "affinity":
        summary = f"{parent} is writable, so it will be tried wherever cgroup_parent names it"
        yield Finding("parent", "note", summary)
    elif parent.exists() and not os.access(parent, os.W_OK) and test.level != "affinity":
        fix = (f"""echo 'client {{ cgroup_parent = "corelet_{host.uid}" }}' > parent.hcl""",)
        summary = f"{parent} is another user's, and has processes"
        yield Finding("parent", "warning", summary, "An agent would fall to affinity.", fix)


def _driver(
    name: str, info: DriverInfo, test: SmokeTest, host: HostInfo, *, is_off: bool
) -> Finding:
    finding = functools.partial(Finding, f"driver {name}")
    refused = "Jobs that use it are refused."
    if not info.healthy:
        status: Status = "warning" if info.detected else "note"
        return finding(status, info.description, refused, fixes.for_driver(host, name, info))
    if failure := test.failures.get(name):
        return finding("failure", f"a trial task failed: {failure}", "Its tasks will fail too.")
    summary = "ran a task, and read its cpus back" if name in test.failures else "healthy"
    cgroup_driver = info.attributes.get("cgroup_driver", "")
    if name == "docker":
        summary = f"Docker {info.attributes['version']}, with the {cgroup_driver} cgroup driver"
    why = info.attributes.get(NO_CGROUP_ATTRIBUTE, "")
    if info.attributes.get("cpusets") == "false" and (why or test.level == "affinity"):
        fix = fixes.for_engine_without_cpusets(host)
        return finding("warning", f"{summary}, cannot use cpusets", "Its tasks will fail.", fix)
    if why and info.attributes.get("isolation") == "cpuset":
        if test.level == "host":
            cost = "Its tasks are at level cpuset, and cannot reserve cores."
            fix = ('To let them, remove isolation = "host" from the agent\'s configuration.',)
            return finding("warning", f"{summary}; {why}", cost, fix)
        return finding("ok", f"{summary}, at level cpuset")
    if why and name != "docker":
        return finding("warning", f"{summary}; {why}", "Its tasks are at level affinity.")
    if why:
        cost = "Its tasks are at level affinity: the driver pins them, and corelet cannot check."
        fix = fixes.for_engine_outside(info.attributes)
        return finding("warning", f"{summary}; {why}", cost, fix)
    if is_off:
        cost = "An agent refuses its jobs, though `corelet run` takes them."
        return finding("note", f"{summary}, but is not enabled", cost, _ENABLE_RAW_EXEC)
    return finding("ok", summary)
