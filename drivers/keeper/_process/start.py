"""Turns a new interpreter into a detached keeper.

The first process ends as soon as the socket listens, or once it finds that another keeper has the
directory. Either way the agent's next step is to connect.
"""

import contextlib
import gc
import os
import resource
import signal
import socket
import sys

from . import copies, faults, journal, linux, protocol, reaper
from .server import KeeperServer


def main(directory: str, agent_pidfd: int | None = None) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        os.chdir(directory)
        lock = journal.lock()
        listener = _listen()
        _redirect_errors()
    except BlockingIOError:
        return
    except OSError as error:
        sys.exit(str(error))

    gc.freeze()  # A collection would write to every object, and so copy pages that forks share.
    if os.fork():
        os._exit(0)
    file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (file_limit[1], file_limit[1]))
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    if keeper_pid := os.fork():
        listener.close()
        os.close(lock)
        linux.set_process_name(reaper.NAME)
        reaper.reap_after(keeper_pid)
        return

    os.setsid()
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    linux.set_process_name(copies.KEEPER_NAME)
    server = KeeperServer(listener, file_limit)
    if agent_pidfd is not None:
        os.set_inheritable(agent_pidfd, False)
        server.end_with(agent_pidfd)
    server.serve()


def _listen() -> socket.socket:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(protocol.SOCKET_NAME)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(protocol.SOCKET_NAME)
    listener.listen()
    listener.setblocking(False)
    return listener


def _redirect_errors() -> None:
    log = os.open(faults.LOG_NAME, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    if os.fstat(log).st_size > faults.MAX_LOG_BYTES:
        os.ftruncate(log, 0)
    os.dup2(log, 2)
    os.close(log)
