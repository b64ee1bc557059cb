"""The work that is done around an allocation or a task, one hook for each subject.

To add a hook, subclass `AllocHook` or `TaskHook` from `_interface.py`, export the class here, and
list it in `corelet/agent/_hooks.py`. `_shutdown_delay.py` is a small example.
"""

from corelet.gotemplate import NoAnswerYetError
from corelet.hooks._cpu_partitions import CpuPartitions
from corelet.hooks._devices import Devices
from corelet.hooks._hook_order import check_hook_order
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
from corelet.hooks._job_checks import HookChecks, unmet_by_driver
from corelet.hooks._prestop import Prestop
from corelet.hooks._shutdown_delay import GroupShutdownDelay
from corelet.hooks._size_file import SizeFiles
from corelet.hooks._tuning import Tuning
from corelet.hooks._vault_checks import NoVault
from corelet.hooks.artifacts._hook import Artifacts, ArtifactStore
from corelet.hooks.artifacts._settings import ArtifactSettings
from corelet.hooks.environment._denied_users import DeniedUsers
from corelet.hooks.environment._hook import DENIED_VARIABLES, Environment, FillConfig
from corelet.hooks.environment._redaction import redact
from corelet.hooks.environment._secret_blocks import Provider, SecretBlocks, VariableSecrets
from corelet.hooks.environment._unresolved import UnresolvedInUpdates
from corelet.hooks.environment._variables import filler_for
from corelet.hooks.identity._hook import Identities
from corelet.hooks.identity._task_api import TaskApi
from corelet.hooks.network._cni_config import fingerprint_cni
from corelet.hooks.network._hook import Networks, why_no_namespaces
from corelet.hooks.network._settings import BridgeSettings, CniSettings
from corelet.hooks.services._check_results import CheckResult, CheckResults, DeclaredCheck
from corelet.hooks.services._checks import Checks
from corelet.hooks.services._health import DeploymentHealth
from corelet.hooks.services._ready import Ready
from corelet.hooks.services._registration import ServiceRegistrar
from corelet.hooks.services._registration_checks import check_registrations
from corelet.hooks.storage._beneath import Beneath, why_refused
from corelet.hooks.storage._directories import (
    AllocDirectories,
    AnnounceTaskDirectory,
    can_mount_tmpfs,
)
from corelet.hooks.storage._disk_guard import DiskGuard
from corelet.hooks.storage._dispatch_payload import DispatchPayloadWriter
from corelet.hooks.storage._file_mounts import FileWriter
from corelet.hooks.storage._logs import Logs
from corelet.hooks.storage._sticky_disk import StickyDisk
from corelet.hooks.storage._trees import remove_tree
from corelet.hooks.storage._volumes import VolumeMounter
from corelet.hooks.templates._hook import Templates
from corelet.hooks.templates._host_source import host_data_sources
from corelet.hooks.templates._renderer import Renderer
