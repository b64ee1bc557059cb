"""One module for each thing that is done around an allocation or a task."""

from corelet.hooks._beneath import Beneath, why_refused
from corelet.hooks._check_results import CheckResult, CheckResults, DeclaredCheck
from corelet.hooks._cpu_partitions import CpuPartitions
from corelet.hooks._denied_users import DeniedUsers
from corelet.hooks._devices import Devices
from corelet.hooks._directories import (
    AllocDirectories,
    AnnounceTaskDirectory,
    can_mount_tmpfs,
    remove_tree,
)
from corelet.hooks._environment import DENIED_VARIABLES, Environment
from corelet.hooks._interface import (
    AllocControl,
    AllocHook,
    AllocSetup,
    HookError,
    RunningTask,
    TaskControl,
    TaskHook,
    TaskSetup,
)
from corelet.hooks._logs import Logs
from corelet.hooks._shutdown_delay import GroupShutdownDelay

__all__ = [
    "DENIED_VARIABLES",
    "AllocControl",
    "AllocDirectories",
    "AllocHook",
    "AllocSetup",
    "AnnounceTaskDirectory",
    "Beneath",
    "CheckResult",
    "CheckResults",
    "CpuPartitions",
    "DeclaredCheck",
    "DeniedUsers",
    "Devices",
    "Environment",
    "GroupShutdownDelay",
    "HookError",
    "Logs",
    "RunningTask",
    "TaskControl",
    "TaskHook",
    "TaskSetup",
    "can_mount_tmpfs",
    "remove_tree",
    "why_refused",
]
