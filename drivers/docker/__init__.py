"""The docker driver. Importing it does not import the Docker SDK."""

from corelet.drivers.docker._config import PluginConfig, TaskConfig
from corelet.drivers.docker._driver import DockerDriver

__all__ = ["DockerDriver", "PluginConfig", "TaskConfig"]
