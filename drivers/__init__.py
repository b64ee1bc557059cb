"""The driver interface, and the built-in drivers behind it."""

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

__all__ = [
    "INTERFACE_VERSION",
    "Capabilities",
    "Driver",
    "DriverError",
    "ExecSession",
    "ExitResult",
    "Fingerprint",
    "Host",
    "Keeper",
    "LogSpec",
    "NoConfig",
    "Program",
    "Sandbox",
    "Started",
    "TaskDirs",
    "TaskRun",
]
