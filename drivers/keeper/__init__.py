"""The keeper: the process that forks tasks, logs their output and records how they end."""

from corelet.drivers.keeper._client import KeeperClient, open_keeper
from corelet.drivers.keeper._process.access import admit

__all__ = ["KeeperClient", "admit", "open_keeper"]
