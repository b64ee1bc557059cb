"""The actors that run allocations on this host, and the state that they save."""

from corelet.runtime._client import Client
from corelet.runtime._context import Clock, Context, ControlPlane
from corelet.runtime._cores import Cores
from corelet.runtime._fingerprint import (
    FingerprintError,
    NodeSettings,
    fingerprint_host,
    with_driver,
)
from corelet.runtime._log_files import LogChunk, LogCursor
from corelet.runtime._mailbox import CallQueue
from corelet.runtime._plugins import AnyDriver, Plugins, installed_drivers
from corelet.runtime._store import Store, StoreError, open_store
from corelet.runtime._validation import DriverFindings, check_driver_configs
from corelet.runtime._watcher import Watcher, open_watcher

__all__ = [
    "AnyDriver",
    "CallQueue",
    "Client",
    "Clock",
    "Context",
    "ControlPlane",
    "Cores",
    "DriverFindings",
    "FingerprintError",
    "LogChunk",
    "LogCursor",
    "NodeSettings",
    "Plugins",
    "Store",
    "StoreError",
    "Watcher",
    "check_driver_configs",
    "fingerprint_host",
    "installed_drivers",
    "open_store",
    "open_watcher",
    "with_driver",
]
