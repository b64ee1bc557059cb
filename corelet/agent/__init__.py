"""Configuration, and the one place that wires the parts together."""

from corelet.agent._client_config import ClientConfig
from corelet.agent._config import AgentConfig, ConfigError, load_config
from corelet.agent._data_dir import DataDirError
from corelet.agent._job_files import check_job_files, explain
from corelet.agent._run import run_jobs
from corelet.cgroupslib import CgroupError
from corelet.drivers import DriverError
from corelet.jobspec import JobFileError
from corelet.runtime import FingerprintError, StoreError
from corelet.scheduler import PlacementError

# Their text is all that a user needs.
EXPLAINED_ERRORS = (
    CgroupError,
    ConfigError,
    DataDirError,
    DriverError,
    FingerprintError,
    JobFileError,
    OSError,
    PlacementError,
    StoreError,
)

__all__ = [
    "EXPLAINED_ERRORS",
    "AgentConfig",
    "ClientConfig",
    "ConfigError",
    "check_job_files",
    "explain",
    "load_config",
    "run_jobs",
]
