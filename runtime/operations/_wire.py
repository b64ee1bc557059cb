"""The operations' results under Nomad's names, which its HTTP API and its RPC share."""

import datetime
import stat
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

from corelet.hooks import CheckResult, DeclaredCheck
from corelet.model import Allocation, Node
from corelet.runtime.noise._meter import TaskWaits
from corelet.runtime.noise._shares import CpuTime
from corelet.runtime.operations._exec import ExecOutput
from corelet.runtime.operations._files import FileInfo
from corelet.runtime.operations._host import Disk
from corelet.runtime.operations._sampler import HostUsage, TaskUsage
from corelet.runtime.operations._streams import Frame

_LAST_SECOND = 253402300799  # Of the year 9999. A task can give a file any time.
_MEASURED_CPU = ("System Mode", "User Mode", "Throttled Periods", "Throttled Time", "Percent")
# Go's letters for the kinds of file.
_KINDS = {"l": "L", "s": "S", "b": "D", "c": "Dc"}


def file_to_wire(info: FileInfo) -> dict[str, Any]:
    seconds = min(max(info.modified_ns / 1e9, 0), _LAST_SECOND)
    kind = stat.filemode(info.mode)[0]
    flags = {stat.S_ISUID: "u", stat.S_ISGID: "g", stat.S_ISVTX: "t"}
    letters = _KINDS.get(kind, kind).strip("-")
    letters += "".join(letter for bit, letter in flags.items() if info.mode & bit)
    return {
        "Name": info.name,
        "IsDir": stat.S_ISDIR(info.mode),
        "Size": info.size,
        "FileMode": (letters or "-") + stat.filemode(info.mode & 0o777)[1:],
        "ModTime": datetime.datetime.fromtimestamp(seconds, datetime.UTC),
    }


class _WireFrame(msgspec.Struct, rename="pascal", omit_defaults=True):
    data: bytes = b""
    file: str = ""
    offset: int = 0
    file_event: str = ""


def frame_to_json(frame: Frame) -> bytes:
    return msgspec.json.encode(_WireFrame(frame.data, frame.file, frame.offset, frame.event))


def exec_output_to_json(output: ExecOutput) -> bytes:
    content = {"data": output.data} if output.data else {"close": True}
    return msgspec.json.encode({output.stream: content})


def exit_to_json(exit_code: int) -> bytes:
    return msgspec.json.encode({"exited": True, "result": {"exit_code": exit_code}})


def alloc_usage_to_wire(tasks: Mapping[str, TaskUsage]) -> dict[str, Any]:
    return {
        "ResourceUsage": _total(tasks.values()),
        "Tasks": {
            name: {
                "ResourceUsage": _total([usage]),
                "Timestamp": usage.time_ns,
                "Pids": None,
                "Interference": _interference(usage),  # corelet's own.
            }
            for name, usage in tasks.items()
        },
        "Timestamp": max((usage.time_ns for usage in tasks.values()), default=0),
    }


def cpu_time_to_wire(percents: CpuTime | None) -> dict[str, float] | None:
    if percents is None:
        return None
    return {name.title(): round(float(value), 1) for name, value in percents._asdict().items()}


def _interference(usage: TaskUsage) -> dict[str, Any]:
    waits = usage.waits or TaskWaits(times=None)
    return {
        "RunQueueWaitPercent": waits.times and round(waits.wait_percent, 2),
        "RunQueueWaitSeconds": waits.times and waits.times.wait_ns / 1e9,
        "InvoluntarySwitches": waits.times and waits.times.involuntary_switches,
        "PressureSeconds": dict(waits.pressure_s),
        "Time": cpu_time_to_wire(usage.reserved_percents),
    }


def _total(usages: Collection[TaskUsage]) -> dict[str, Any]:
    counters = [usage.counters for usage in usages]
    user = sum(usage.user_percent for usage in usages)
    system = sum(usage.system_percent for usage in usages)
    return {
        "MemoryStats": {
            "RSS": sum(task.rss_bytes for task in counters),
            "Cache": sum(task.cache_bytes for task in counters),
            "Swap": sum(task.swap_bytes for task in counters),
            "Usage": sum(task.memory_bytes for task in counters),
            "MaxUsage": sum(task.peak_bytes for task in counters),
            "MappedFile": 0,
            "KernelUsage": 0,
            "KernelMaxUsage": 0,
            "Measured": ["RSS", "Cache", "Swap", "Usage", "Max Usage"],
        },
        "CpuStats": {
            "UserMode": float(user),
            "SystemMode": float(system),
            "Percent": float(user + system),
            "TotalTicks": float(sum(usage.mhz for usage in usages)),
            "ThrottledPeriods": sum(task.throttled_periods for task in counters),
            "ThrottledTime": sum(task.throttled_ns for task in counters),
            "Measured": [*_MEASURED_CPU],
        },
        "DeviceStats": [],
    }


def host_usage_to_wire(usage: HostUsage) -> dict[str, Any]:
    cpus: list[dict[str, Any]] = [
        {
            "CPU": name,
            "User": percent.user,
            "System": percent.system,
            "Idle": percent.idle,
            "TotalPercent": 100 - percent.idle,
            "TotalTicks": (100 - percent.idle) / 100 * usage.mhz_per_cpu,
        }
        for name, percent in usage.cpu_percents.items()
    ]
    memory = usage.memory
    return {
        "CPU": cpus,
        "CPUTicksConsumed": sum(cpu["TotalTicks"] for cpu in cpus),
        "Memory": {
            "Total": memory["MemTotal"],
            "Available": memory["MemAvailable"],
            "Used": memory["MemTotal"] - memory["MemAvailable"],
            "Free": memory["MemFree"],
        },
        "DiskStats": [_disk(disk) for disk in usage.disks],
        "AllocDirStats": _disk(usage.allocs_disk) | {"Mountpoint": ""},
        "DeviceStats": None,
        "Uptime": usage.uptime_s,
        "Timestamp": usage.time_ns,
    }


def _disk(disk: Disk) -> dict[str, Any]:
    return {
        "Device": disk.device,
        "Mountpoint": disk.mount_point,
        "Size": disk.size_bytes,
        "Used": disk.used_bytes,
        "Available": disk.available_bytes,
        "UsedPercent": disk.used_percent,
        "InodesUsedPercent": disk.inodes_percent,
    }


def checks_to_wire(
    alloc: Allocation, node: Node, results: Iterable[tuple[DeclaredCheck, CheckResult]]
) -> dict[str, object]:
    return {
        declared.id: {
            "ID": declared.id,
            "Check": declared.check.name,
            "Service": declared.service_name(alloc, node),
            "Group": alloc.name,
            "Task": declared.task_name,
            "Mode": "readiness" if declared.check.on_update == "ignore" else "healthiness",
            "Status": result.status,
            "StatusCode": result.status_code,
            "Output": result.output,
            "Timestamp": result.time_s,
        }
        for declared, result in results
    }
