"""The backend for cgroup v2 under systemd."""

import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

import attrs

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._cpuset import CpuSet
from corelet.cgroupslib._findings import Drift
from corelet.cgroupslib._partitions import CgroupError, Limits, TaskCgroup
from corelet.cgroupslib.backends._v2 import V2Partitions, limit_files

_PROPERTIES = {
    "cpu.weight": "CPUWeight",
    "memory.low": "MemoryLow",
    "memory.max": "MemoryMax",
    "memory.swap.max": "MemorySwapMax",
    "pids.max": "TasksMax",
}
_IDLE = {"CPUWeight": "idle"}
_TIMEOUT_S = 120
_RUNTIME_DROP_INS = Path("/run/systemd/system.control")
_BUS_NAME = "org.freedesktop.systemd1"
_MANAGER = (_BUS_NAME, "/org/freedesktop/systemd1", f"{_BUS_NAME}.Manager")


def systemd_is_init() -> bool:
    return Path("/run/systemd/system").is_dir()  # The test that sd_booted(3) makes.


class SystemdPartitions(V2Partitions):
    """A tree of transient slices, which take their settings with them when they stop.

    systemd rewrites a slice's files from its own settings at a reload, so values go through it.
    """

    backend = "systemd"

    def __init__(self, top: Path, parent: str, usable: CpuSet, *, inside: str = "") -> None:
        outermost = top / f"{_stem(inside or parent)}.slice"
        directory = self._child(outermost, _stem(parent)) if inside else outermost
        super().__init__(top, directory, usable, is_inside=bool(inside))

    def _child(self, directory: Path, name: str) -> Path:
        return directory / f"{directory.stem}-{name}.slice"

    def _name_of(self, directory: Path) -> str:
        return directory.stem.removeprefix(f"{directory.parent.stem}-")

    def _describe(self, task: TaskCgroup, directory: Path) -> TaskCgroup:
        slice_name = directory.name if directory.suffix == ".slice" else ""
        return attrs.evolve(super()._describe(task, directory), slice_name=slice_name)

    def _make_tree(self) -> None:
        self._find_controllers(self._top)
        if self._outer and not self._outer.exists():
            _start_slice(self._outer, {})
        self._widen_outer()
        cpus = self._written(self._parent) | self.usable
        if not self._parent.exists():
            _start_slice(self._parent, {"AllowedCPUs": cpus})
        self._update(self._parent, cpus)
        self._start_sides()

    def _start_sides(self) -> None:
        for side in self._share, self._reserve:
            if not side.exists():
                _start_slice(side, {})

    def _make_borrow(self) -> Path:
        idle = self._borrow / "cpu.idle"
        if files.read_if_present(idle) != "1":
            _start_slice(self._borrow, {})
            _configure(self._borrow, _IDLE)
            _run("systemctl", "start", "--", self._borrow.name)  # Waits for systemd's pending work.
            files.write(idle, 1)
        return idle

    def _make_task(self, task: TaskCgroup, limits: Limits, cpus: CpuSet) -> None:
        properties: dict[str, int | CpuSet] = {"AllowedCPUs": self._standing_cpus(task)}
        if task.mems:
            properties["AllowedMemoryNodes"] = task.mems
        for name, value in limit_files(limits).items():
            if value is not None:
                properties[_PROPERTIES[name]] = value
        _start_slice(self._directory(task), properties)

    def _write_setting(self, path: str, value: int | None) -> None:
        cgroup, name = Path(path).parent, Path(path).name
        if name == "cpu.idle":
            _configure(cgroup, _IDLE)
        else:
            _configure(cgroup, {_PROPERTIES[name]: "infinity" if value is None else value})
        super()._write_setting(path, value)  # systemd answers before it writes.

    def _find_lost_controllers(self) -> list[Drift]:
        return []  # It is systemd that passes them on, and only while a slice needs them.

    def _set_cpus(self, cgroup: Path, cpus: CpuSet) -> None:
        if cgroup.suffix in (".slice", ".scope"):
            _configure(cgroup, {"AllowedCPUs": cpus})
        if self._written(cgroup) == cpus:
            return
        if not (cgroup / "cpuset.cpus").exists():
            _run("systemctl", "start", "--", cgroup.name)  # Waits for systemd's pending work.
        # systemd answers before it writes, and hides the kernel's refusal.
        super()._set_cpus(cgroup, cpus)

    def _set_mems(self, cgroup: Path, mems: CpuSet) -> None:
        if cgroup.suffix in (".slice", ".scope"):
            _configure(cgroup, {"AllowedMemoryNodes": mems})
        super()._set_mems(cgroup, mems)

    def _remove(self, directory: Path) -> None:
        slices = [cgroup.name for cgroup in files.subtree(directory) if cgroup.suffix == ".slice"]
        if slices:
            _run("systemctl", "stop", "--", *slices)
        for name in slices:
            # `systemctl revert` would also delete an operator's own settings, and reload.
            shutil.rmtree(_RUNTIME_DROP_INS / f"{name}.d", ignore_errors=True)
        super()._remove(directory)


def _stem(name: str) -> str:
    return name.removesuffix(".slice").replace("-", "_")  # Each dash would add a level.


def _start_slice(cgroup: Path, settings: Mapping[str, int | CpuSet]) -> None:
    properties = ["Description", "s", "corelet tasks"]
    for name, value in settings.items():
        properties += [name, *_bus_value(value)]
    request = [cgroup.name, "replace", str(len(settings) + 1), *properties, "0"]
    try:
        _run("busctl", "call", "--", *_MANAGER, "StartTransientUnit", "ssa(sv)a(sa(sv))", *request)
    except CgroupError:
        # The unit exists already, or the host has no message bus, which systemctl can do without.
        if settings:
            _configure(cgroup, settings)
    _run("systemctl", "start", "--", cgroup.name)  # Returns once the cgroup is ready.


def _configure(cgroup: Path, settings: Mapping[str, int | str | CpuSet]) -> None:
    assignments = [f"{name}={value}" for name, value in settings.items()]
    _run("systemctl", "set-property", "--runtime", "--", cgroup.name, *assignments)


def _bus_value(value: int | CpuSet) -> list[str]:
    if isinstance(value, int):
        return ["t", str(value)]
    mask = int(value).to_bytes(max(value) // 8 + 1, "little")
    return ["ay", str(len(mask)), *map(str, mask)]


def _run(*command: str) -> None:
    action = f"run `{' '.join(command)}`"
    try:
        with files.explained(action):
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_TIMEOUT_S,
                start_new_session=True,  # Ctrl-C is for the agent, which still has to clean up.
            )
    except subprocess.TimeoutExpired:
        raise CgroupError(f"cannot {action}: systemd gave no answer in {_TIMEOUT_S} s") from None
    if done.returncode:
        raise CgroupError(f"cannot {action}: {done.stderr.strip()}")
