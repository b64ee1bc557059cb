"""Cpu sets, topology, cgroups and the ledger of reserved cores. Usable without the rest."""

from corelet.cgroupslib._claim import claim_cpus
from corelet.cgroupslib._cpuset import NO_CPUS, CpuSet
from corelet.cgroupslib._layout import Layout, read_layout
from corelet.cgroupslib._open import open_partitions, usable_cpus
from corelet.cgroupslib._partitions import (
    CgroupError,
    Level,
    Limits,
    Partitions,
    Split,
    TaskCgroup,
    Usage,
)
from corelet.cgroupslib._processes import confine_process
from corelet.cgroupslib._topology import NumaNode, Topology, read_topology

__all__ = [
    "NO_CPUS",
    "CgroupError",
    "CpuSet",
    "Layout",
    "Level",
    "Limits",
    "NumaNode",
    "Partitions",
    "Split",
    "TaskCgroup",
    "Topology",
    "Usage",
    "claim_cpus",
    "confine_process",
    "open_partitions",
    "read_layout",
    "read_topology",
    "usable_cpus",
]
