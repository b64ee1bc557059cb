"""What the agent does differently as a systemd service."""

import os
import socket
from pathlib import Path

import structlog

log = structlog.get_logger()


def notify(message: str) -> None:
    """As sd_notify(3). Does nothing unless a service manager is listening."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
                sender.sendto(
                    message.encode(), "\0" + address[1:] if address[0] == "@" else address
                )
        except OSError as error:
            log.warning(f"cannot tell systemd {message}: {error}", socket=address)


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
