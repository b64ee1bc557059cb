"""How an engine is made to put a container on its own cpus."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corelet.drivers import CpuSet, DriverError, TaskCgroup


def confinement(
    info: Mapping[str, Any], cgroup: TaskCgroup, cpus: CpuSet, *, kernel: str
) -> dict[str, str]:
    """The `HostConfig` fields for an engine that describes itself as `info`."""
    if not cgroup.path:
        if not info.get("CPUSet"):
            raise _refusal("it cannot use cpusets. Delegate the cpuset controller to its user.")
        return {"CpusetCpus": str(cpus)} | ({"CpusetMems": str(cgroup.mems)} if cgroup.mems else {})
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


def is_in_container(pid: int, container_id: str) -> bool:
    """Whether a pid from the engine is, now and in our namespace, one of that container's."""
    try:
        return container_id in Path(f"/proc/{pid}/cgroup").read_text()
    except OSError:
        return False


def _refusal(reason: str) -> DriverError:
    return DriverError(
        f"cannot keep the container on its own cpus with this Docker Engine: {reason}"
    )
