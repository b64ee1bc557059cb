"""Configuration, and the one place that wires the parts together."""

from collections.abc import Callable

from corelet.agent._data_dir import DataDirError
from corelet.agent.config._agent import AgentConfig, ConfigError, load_config
from corelet.agent.config._client import ClientConfig
from corelet.agent.doctor._checks import Finding, diagnose
from corelet.agent.doctor._plugin_report import PluginRow, report_plugins
from corelet.agent.run._job_files import check_job_files, explain
from corelet.agent.run._obstacles import forbidden_tasks, obstacles_to_servers_job
from corelet.agent.run._plan import plan_jobs
from corelet.agent.run._session import run_jobs
from corelet.cgroupslib import CgroupError
from corelet.drivers import DriverError
from corelet.jobspec import JobFileError
from corelet.runtime import FingerprintError
from corelet.scheduler import PlacementError
from corelet.store import StoreError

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


def run_agent(load: Callable[[], AgentConfig], *, dev: bool) -> None:
    """Serve until a signal. `load` reads the configuration, at the start and at each SIGHUP."""
    from corelet.agent._service import serve  # No other command needs the HTTP server.

    serve(load, dev=dev)
