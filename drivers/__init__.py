"""The driver interface, and the built-in drivers behind it."""

from corelet.drivers._config import decode_config, preview_config
from corelet.drivers._interface import (
    INTERFACE_VERSION,
    Capabilities,
    Driver,
    DriverError,
    ExecSession,
    ExitResult,
    Fingerprint,
    Host,
    Keeper,
    LogSpec,
    NoConfig,
    Program,
    Sandbox,
    Started,
    TaskDirs,
    TaskRun,
)
from corelet.drivers._keeper_driver import KeeperDriver
from corelet.drivers.keeper._process.linux import CAPABILITIES as LINUX_CAPABILITIES

__all__ = [
    "INTERFACE_VERSION",
    "LINUX_CAPABILITIES",
    "Capabilities",
    "Driver",
    "DriverError",
    "ExecSession",
    "ExitResult",
    "Fingerprint",
    "Host",
    "Keeper",
    "KeeperDriver",
    "LogSpec",
    "NoConfig",
    "Program",
    "Sandbox",
    "Started",
    "TaskDirs",
    "TaskRun",
    "decode_config",
    "preview_config",
]
