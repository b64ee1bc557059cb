"""How an engine is made to put a container on its own cpus, and the proof that it did."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corelet.cgroupslib import CpuSet, TaskCgroup
from corelet.drivers import DriverError


def confinement(
    info: Mapping[str, Any], cgroup: TaskCgroup, cpus: CpuSet, *, kernel: str
) -> dict[str, str]:
    """The `HostConfig` fields for an engine that describes itself as `info`."""
    if not cgroup.path:
        if not info.get("CPUSet"):
            raise _refusal("it cannot use cpusets. Delegate the cpuset controller to its user.")
        return {"CpusetCpus": str(cpus)}
    driver = info.get("CgroupDriver")
    if info.get("KernelVersion") != kernel:
        raise _refusal("it runs on another kernel. Use an engine on this host.")
    if "name=rootless" in (info.get("SecurityOptions") or ()):
        raise _refusal("a rootless engine cannot enter the task's cgroup. Use the system's engine.")
    if driver == "cgroupfs":
        return {"CgroupParent": cgroup.path}
    if driver == "systemd" and cgroup.slice_name:
        return {"CgroupParent": cgroup.slice_name}
    raise _refusal(
        f"its cgroup driver, {driver}, cannot use the cgroup {cgroup.path}. "
        "Start dockerd with --exec-opt native.cgroupdriver=cgroupfs."
    )


def cgroups_of(pid: int, container_id: str) -> list[str]:
    """The cgroups of a container's process. Empty unless that is what `pid` is to us, now."""
    try:
        text = Path(f"/proc/{pid}/cgroup").read_text()
    except OSError:
        return []
    return [line.split(":", 2)[2] for line in text.splitlines()] if container_id in text else []


def require_inside(cgroup: TaskCgroup, cgroups: list[str]) -> None:
    parent = f"/{cgroup.path.strip('/')}/"
    if cgroup.path and cgroups and not any(path.startswith(parent) for path in cgroups):
        raise _refusal(
            f"it put the container in {cgroups[-1]}, not in {cgroup.path}. "
            "Run the agent in the engine's cgroup namespace."
        )


def _refusal(reason: str) -> DriverError:
    return DriverError(
        f"cannot keep the container on its own cpus with this Docker Engine: {reason}"
    )
