"""What the agent does differently as a systemd service."""

import os
import re
import socket
from pathlib import Path

import attrs
import structlog

log = structlog.get_logger()


@attrs.frozen
class Supervisor:
    """The service manager, if one is listening as in sd_notify(3)."""

    _address: str

    @classmethod
    def from_environment(cls) -> "Supervisor":
        """Takes the variable away, so that neither the keeper nor a task speaks for the agent."""
        return cls(re.sub("^@", "\0", os.environ.pop("NOTIFY_SOCKET", "")))

    def notify(self, message: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
                sender.sendto(message.encode(), self._address)
        except OSError as error:
            log.warning(f"cannot tell systemd {message}: {error}", socket=self._address)


def keeper_launcher() -> tuple[str, ...]:
    """A command that starts the keeper outside this service, whose every process a stop kills."""
    is_service = "INVOCATION_ID" in os.environ and Path("/run/systemd/system").is_dir()
    if not is_service or os.geteuid() != 0:
        return ()
    return (
        *("systemd-run", "--scope", "--quiet", "--collect", "--description=corelet keeper"),
        "--property=TasksMax=infinity",  # On cgroup v1 the tasks count against it.
        "--",
    )
