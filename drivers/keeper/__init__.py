"""The keeper: the process that forks tasks, logs their output and records how they end."""

from corelet.drivers.keeper._client import KeeperClient, open_keeper

__all__ = ["KeeperClient", "open_keeper"]
