"""Moves a forked child into its allocation's network, while it still sees the host's files."""

import os
import socket

from . import linux, sandbox
from .protocol import Message
from .sandbox import attempting

_CLONE_NEWUTS, _CLONE_NEWNET = 0x04000000, 0x40000000


def join(program: Message) -> None:
    if path := program["netns"]:
        with attempting("enter the group's network namespace"):
            namespace = os.open(path, os.O_RDONLY)
            linux.call("setns", namespace, _CLONE_NEWNET)
            os.close(namespace)
    if program["hostname"]:
        with attempting("set the task's hostname"):
            linux.call("unshare", _CLONE_NEWUTS)
            socket.sethostname(program["hostname"])
    if program["etc_files"] and not program["sandbox"]:
        sandbox.cover_host_files(program["etc_files"])
