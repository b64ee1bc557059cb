"""The host's own counters. Everything here blocks."""

import contextlib
import os
from pathlib import Path

import attrs

TICKS_PER_S = os.sysconf("SC_CLK_TCK")


@attrs.frozen(kw_only=True)
class CpuTimes:
    """How one cpu has spent its time, in ticks or in percent."""

    user: float = 0
    system: float = 0
    idle: float = 0
    total: float = 0

    def percent_since(self, earlier: "CpuTimes") -> "CpuTimes":
        if self.total <= earlier.total:
            return CpuTimes(idle=100, total=100)
        scale = 100 / (self.total - earlier.total)
        return CpuTimes(
            user=(self.user - earlier.user) * scale,
            system=(self.system - earlier.system) * scale,
            idle=min(max(self.idle - earlier.idle, 0) * scale, 100),
            total=100,
        )


@attrs.frozen(kw_only=True)
class Disk:
    device: str
    mount_point: str
    size_bytes: int
    used_bytes: int
    available_bytes: int
    used_percent: float
    inodes_percent: float


def read_cpu_times() -> dict[str, CpuTimes]:
    times = {}
    for name, *fields in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name.startswith("cpu") and name != "cpu":
            ticks = [int(field) for field in fields[:8]]  # Guests' time is in the first two.
            user, nice, system, idle, waiting = ticks[:5]
            times[name] = CpuTimes(
                user=user + nice, system=system, idle=idle + waiting, total=sum(ticks)
            )
    return times


def read_memory() -> dict[str, int]:
    """Give the entries of /proc/meminfo, in bytes."""
    lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
    return {name.removesuffix(":"): int(kilobytes) << 10 for name, kilobytes, *_ in lines}


def read_disk(mount_point: str, device: str = "") -> Disk:
    found = os.statvfs(mount_point)
    used = found.f_blocks - found.f_bfree
    return Disk(
        device=device,
        mount_point=mount_point,
        size_bytes=found.f_blocks * found.f_frsize,
        used_bytes=used * found.f_frsize,
        available_bytes=found.f_bavail * found.f_frsize,
        used_percent=100 * used / (used + found.f_bavail or 1),
        inodes_percent=100 * (found.f_files - found.f_ffree) / (found.f_files or 1),
    )


def read_disks() -> tuple[Disk, ...]:
    """Read each block device at its first mount. Network mounts are left out: they can hang."""
    disks: dict[str, Disk] = {}
    for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines():
        device, _, rest = line.partition(" ")
        if device.startswith("/dev/") and device not in disks:
            with contextlib.suppress(OSError):
                disks[device] = read_disk(rest.partition(" ")[0].replace("\\040", " "), device)
    return tuple(disks.values())
