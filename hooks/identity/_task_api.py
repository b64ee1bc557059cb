"""The task API: a socket in a task's secrets folder that leads to the agent's API."""

import contextlib
import errno
import os
import socket
import stat
from collections.abc import Awaitable, Callable
from pathlib import Path

import attrs
import trio

from corelet.hooks._interface import RunningTask, TaskHook, TaskSetup
from corelet.hooks.environment._hook import Environment
from corelet.hooks.identity._hook import exposed_identities
from corelet.hooks.storage._beneath import Beneath, why_refused
from corelet.model import Allocation, EventType, Task

SOCKET = "secrets/api.sock"
_BACKLOG = 128

ServeSocket = Callable[[socket.socket], Awaitable[None]]


@attrs.define(eq=False)
class TaskApi(TaskHook):
    """Listens for each task that may hold a token. Any other would only pay for a socket."""

    comes_before = (Environment,)  # So that the task's own variables can refer to the address.

    _serve: ServeSocket | None = attrs.field(default=None, init=False)
    _is_attached: trio.Event = attrs.field(factory=trio.Event, init=False)
    # From before a task starts until it runs, so that its first call waits and is not refused.
    _early: dict[tuple[str, str], socket.socket] = attrs.field(factory=dict, init=False)

    def attach(self, serve: ServeSocket) -> None:
        """Name what serves a listening socket. The API starts after the first tasks may have."""
        self._serve = serve
        self._is_attached.set()

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        if not _may_hold_a_token(setup.task):
            return setup
        await self.exited(setup.parent.alloc, setup.task)
        with contextlib.suppress(OSError):  # It is tried again once the task runs, with an event.
            listener = await trio.to_thread.run_sync(_listen, setup.dirs.root)
            self._early[setup.parent.alloc.id, setup.task.name] = listener
        if not setup.task.identity.env:
            return setup
        root = setup.dirs.root if setup.capabilities.filesystem == "none" else Path("/")
        return attrs.evolve(setup, env={**setup.env, "NOMAD_UNIX_ADDR": f"unix://{root / SOCKET}"})

    async def run_in_background(self, running: RunningTask) -> None:
        if not _may_hold_a_token(running.task):
            return
        parent, name = running.parent, running.task.name
        try:
            listener = self._early.pop((parent.alloc.id, name), None)
            listener = listener or await trio.to_thread.run_sync(
                _listen, parent.task_dirs(name).root
            )
        except OSError as error:
            message = f"cannot serve the task API at {SOCKET}: {why_refused(error)}"
            running.control.emit(EventType.HOOK_FAILED, message)
            return
        with listener:
            await self._is_attached.wait()
            assert self._serve
            await self._serve(listener)

    async def exited(self, alloc: Allocation, task: Task) -> None:
        if listener := self._early.pop((alloc.id, task.name), None):
            listener.close()


def _may_hold_a_token(task: Task) -> bool:
    return bool(task.templates or "NOMAD_TOKEN" in task.env or exposed_identities(task))


def _listen(task_dir: Path) -> socket.socket:
    """Put a new socket in the place of any other. The task may be changing the folder. Blocks."""
    draft = f".corelet-{os.urandom(8).hex()}"
    with Beneath(task_dir).parent_of(SOCKET) as (folder, name), contextlib.ExitStack() as undo:
        listener = undo.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(f"/proc/self/fd/{folder}/{draft}")  # The real path may be too long to bind.
        undo.callback(os.unlink, draft, dir_fd=folder)
        _open_to_all(draft, folder)
        listener.listen(_BACKLOG)
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        undo.pop_all()
    return listener


def _open_to_all(name: str, folder: int) -> None:
    """Let in the task's user, whom only an image may know. Every call needs a token anyway."""
    found = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    try:
        status = os.fstat(found)
        if not stat.S_ISSOCK(status.st_mode) or status.st_nlink != 1:
            raise OSError(errno.EEXIST, "another file has taken its place")
        os.chmod(f"/proc/self/fd/{found}", 0o666)
    finally:
        os.close(found)
