"""The actors that run allocations on this host, and the state that they save."""

from corelet.runtime.cores._manager import CpuManager
from corelet.runtime.cores._readings import Reading
from corelet.runtime.cores._reports import CpuChange, CpuManagerCounts, log_cpu_change
from corelet.runtime.cores._run_cgroups import RUN_CGROUPS, RunCgroup
from corelet.runtime.cores._state import GRANTS
from corelet.runtime.node._collection import CollectionSettings, DiskUsage, watch_disk
from corelet.runtime.node._declared_devices import DeclaredDevice
from corelet.runtime.node._fingerprint import (
    FingerprintError,
    NodeSettings,
    fingerprint_host,
    with_driver,
)
from corelet.runtime.node._host_networks import DeclaredNetwork
from corelet.runtime.node._local_node import Fingerprint, LocalNode
from corelet.runtime.node._machine import MachineMonitor, watch_machine
from corelet.runtime.operations._log_files import LogCursor
from corelet.runtime.operations._watcher import Watcher, open_watcher
from corelet.runtime.plugins._binaries import DriverBinary
from corelet.runtime.plugins._calls import run_event_loop
from corelet.runtime.plugins._discovery import (
    DriverEntryPoint,
    DriverSource,
    driver_entry_points,
    driver_sources,
    installed_drivers,
)
from corelet.runtime.plugins._loaded import LoadedDriver
from corelet.runtime.plugins._manager import Plugins
from corelet.runtime.plugins._validation import (
    DriverFindings,
    capabilities_of,
    check_driver_configs,
)
from corelet.runtime.runners._client import Client
from corelet.runtime.runners._context import Clock, Context, ControlPlane, restore_clock
from corelet.runtime.runners._crashes import watch_for_crashes
from corelet.runtime.runners._orphans import Orphans
from corelet.runtime.runners._saved_allocs import ALLOCS
from corelet.runtime.runners._task_state import KEPT_EVENTS
