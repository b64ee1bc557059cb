"""Cpu sets, topology, cgroups and the ledger of reserved cores. Usable without the rest."""

from corelet.cgroupslib._cpuset import NO_CPUS, CpuSet
from corelet.cgroupslib._partitions import (
    CgroupError,
    Level,
    Limits,
    Partitions,
    Split,
    TaskCgroup,
    Usage,
)

__all__ = [
    "NO_CPUS",
    "CgroupError",
    "CpuSet",
    "Level",
    "Limits",
    "Partitions",
    "Split",
    "TaskCgroup",
    "Usage",
]
