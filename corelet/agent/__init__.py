"""Configuration, and the one place that wires the parts together.

`run` and `doctor` have exports of their own, so that an agent does not load them.
"""

from collections.abc import Callable

from corelet.agent._data_dir import DataDirError
from corelet.agent.config._agent import AgentConfig, ConfigError, load_config
from corelet.agent.config._client import ClientConfig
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
