"""Gives a task that has a Consul identity a token of its own, in a file and in its environment."""

import pwd

import attrs
import trio

from corelet.concurrency import Backoff
from corelet.consul import ConsulError, ConsulSettings
from corelet.hooks._interface import (
    AllocSetup,
    Emit,
    HookError,
    RunningTask,
    TaskHook,
    TaskSetup,
)
from corelet.hooks.consul._tokens import Tokens
from corelet.hooks.environment._hook import Environment
from corelet.hooks.storage._beneath import Beneath, why_refused
from corelet.hooks.storage._file_mounts import FileWriter
from corelet.identity import IdentitySource
from corelet.model import EventType, Task

_IDENTITY = "consul_default"
_FILE = "secrets/consul_token"
_VARIABLES = ("CONSUL_TOKEN", "CONSUL_HTTP_TOKEN")
_BACKOFF = Backoff(most_s=15)


def holder_of(task_name: str) -> str:
    return f"task/{task_name}"


@attrs.frozen
class ConsulTaskToken(TaskHook):
    """Logs in before a task's first run, and again whenever Consul no longer knows the token."""

    comes_before = (Environment,)

    _settings: ConsulSettings
    _tokens: Tokens
    _identities: IdentitySource
    _writer: FileWriter = attrs.Factory(FileWriter)

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        parent, task = setup.parent, setup.task
        token = self._tokens.get(parent.alloc.id, holder_of(task.name))
        if not (token := token or await self._log_in(parent, task, setup.emit)):
            return setup
        await self._write(parent, task, token)
        given = dict.fromkeys(_VARIABLES, token)
        return attrs.evolve(setup, env={**setup.env, **given}, hidden={**setup.hidden, **given})

    async def run_in_background(self, running: RunningTask) -> None:
        parent, task, emit = running.parent, running.task, running.control.emit
        alloc_id, holder = parent.alloc.id, holder_of(task.name)
        if not self._tokens.has_had(alloc_id, holder):
            return None
        # An earlier agent may have been killed between a login and the write.
        token = self._tokens.get(alloc_id, holder)
        is_written = token == running.env.get(_VARIABLES[0])
        while True:
            if token and not is_written:
                try:
                    await self._write(parent, task, token)
                except HookError as error:
                    emit(EventType.HOOK_MESSAGE, str(error))
            await self._tokens.wait_lost(alloc_id, holder)
            token, is_written = await self._log_in(parent, task, emit), False
            if not token:
                return self._tokens.forget(alloc_id, holder)
            emit(
                EventType.HOOK_MESSAGE,
                f"Consul: new token acquired for templates and {_FILE}. "
                f"{_VARIABLES[1]} keeps the old one until the task restarts",
            )

    async def _log_in(self, parent: AllocSetup, task: Task, emit: Emit) -> str:
        """Give a token, or "" if the task is to have none. It waits for Consul."""
        alloc, method, reported = parent.alloc, self._settings.task_auth_method, ""
        default = self._settings.task_identity if task.consul or alloc.group.consul else None
        async for _ in _BACKOFF.tries():
            if not (jwt := await self._identities.for_task(alloc, task, _IDENTITY, default)):
                break
            try:
                return await self._tokens.log_in(
                    alloc.id, holder_of(task.name), jwt, method=method, by=f"nomad_task_{task.name}"
                )
            except ConsulError as error:
                if reported != (reported := str(error)):
                    message = f"Waiting to log in to Consul by the method {method!r}: {error}"
                    emit(EventType.HOOK_MESSAGE, message)
        return ""

    async def _write(self, parent: AllocSetup, task: Task, token: str) -> None:
        mode, uid = await trio.to_thread.run_sync(_mode_and_owner, task.user)
        root = Beneath(parent.task_dirs(task.name).root)
        try:
            await self._writer.write(root, _FILE, token.encode(), mode=mode, uid=uid)
        except OSError as error:
            raise HookError(f"cannot write {_FILE}: {why_refused(error)}") from None


def _mode_and_owner(user: str) -> tuple[int, int]:
    """Make the file the user's alone if this host knows them. Blocks."""
    try:
        return 0o600, pwd.getpwnam(user).pw_uid
    except KeyError:
        return 0o644, -1
