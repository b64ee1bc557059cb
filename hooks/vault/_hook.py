"""Gives a task with a `vault` block its token, and tells it when there is a new one.

Which token a task was last told of is saved only after it has been told, so a token that changes
while no agent runs, or just before a crash, still brings about the task's `change_mode`.
"""

import contextlib
import functools
import os
from signal import Signals

import attrs
import trio

from corelet.concurrency import keep_running
from corelet.drivers import DriverError
from corelet.hooks._cpu_partitions import CpuPartitions
from corelet.hooks._interface import (
    AllocHook,
    AllocSetup,
    HookError,
    RunningTask,
    TaskControl,
    TaskHook,
    TaskSetup,
)
from corelet.hooks.environment._hook import Environment
from corelet.hooks.environment._secret_blocks import SecretBlocks
from corelet.hooks.storage._beneath import Beneath, why_refused
from corelet.hooks.storage._file_mounts import FileWriter
from corelet.hooks.vault._login import Login
from corelet.hooks.vault._revocations import Revocations
from corelet.hooks.vault._token import TOKENS, SavedToken, Shared, TaskToken
from corelet.identity import IdentitySource
from corelet.model import Allocation, EventType, Task
from corelet.model import Vault as VaultBlock
from corelet.store import Store
from corelet.vault import Session, Sessions, Vault, VaultError

MAX_CALLS = 16  # At once, for all tokens. A new agent renews every one.
REVOCATION_WAIT_S = 2.0  # Then the allocation ends, and the revocation goes on without it.

_NEW_TOKEN = "Vault: new Vault token acquired"
_PRIVATE_FILE = "private/vault_token"
_SECRETS_FILE = "secrets/vault_token"
_POLICIES = "vault's policies have no effect, as in Nomad: the role gives the token its policies"


class VaultTokens(TaskHook):
    """Keeps the tasks' tokens, which `sessions` shows. `for_allocs()` gives its allocation hook."""

    comes_before = (SecretBlocks, Environment)

    def __init__(
        self, vault: Vault, identities: IdentitySource, store: Store, sessions: Sessions
    ) -> None:
        self._vault, self._identities, self._store = vault, identities, store
        self._sessions, self._writer = sessions, FileWriter()
        self._tokens: dict[str, dict[str, TaskToken]] = {}  # By allocation, and then by task.
        self.ending: set[str] = set()  # Allocations, by id.

    async def start(self, nursery: trio.Nursery) -> None:
        """Take over the saved tokens. From now on they are renewed and revoked in `nursery`."""
        calls = trio.CapacityLimiter(MAX_CALLS)
        revocations = Revocations(self._vault, self._store, nursery, calls)
        self._nursery = nursery
        self._shared = Shared(self._vault, self._store, self._sessions, revocations, calls)
        await revocations.restore()
        for key, saved in (await self._store.load(TOKENS)).items():
            alloc_id, _, task = key.partition("/")
            self._token_of(alloc_id, task, saved)

    def for_allocs(self) -> AllocHook:
        return _RevokeTokens(self)

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        parent, task, block = setup.parent, setup.task, setup.task.vault
        if block is None:
            return setup
        if block.policies and setup.is_first_run:
            setup.emit(EventType.SETUP, _POLICIES)
        token = self._token_of(parent.alloc.id, task.name)
        login = Login(self._vault.settings, self._identities, parent.alloc, task, setup.node)
        session = await token.obtain(login, functools.partial(setup.emit, EventType.SETUP))
        if token.saved.lease_s and not (token.saved.is_renewed or block.allow_token_expiration):
            message = f"The Vault token cannot be renewed, and expires in {token.saved.lease_s}s"
            setup.emit(EventType.SETUP, message)
        await self._write_files(parent, task.name, block, session)
        token.note_announced(session)
        given = {"VAULT_TOKEN": session.token, "VAULT_NAMESPACE": session.namespace}
        env = {name: value for name, value in given.items() if value and block.env}
        hidden = {**setup.hidden, "VAULT_TOKEN": session.token}
        return attrs.evolve(setup, env={**setup.env, **env}, hidden=hidden)

    async def run_in_background(self, running: RunningTask) -> None:
        parent, task, control = running.parent, running.task, running.control
        if task.vault is None:
            return
        token = self._token_of(parent.alloc.id, task.name)
        token.set_login(
            Login(self._vault.settings, self._identities, parent.alloc, task, running.node)
        )
        announced, reported = token.saved.announced, ""
        while True:
            session, error = token.session, token.error
            if session and session.id != announced:
                announced = session.id
                await self._announce(running, task.vault, token, session)
                continue
            if error and str(error) != reported:
                what = "renew the Vault token" if session else "get a new Vault token"
                why = error.in_full if isinstance(error, VaultError) else error
                control.emit(EventType.HOOK_MESSAGE, f"cannot {what} yet: {why}")
            reported = str(error or "")
            await token.changes.wait()

    async def exited(self, alloc: Allocation, task: Task) -> None:
        if token := self._tokens.get(alloc.id, {}).get(task.name):
            token.set_login(None)

    def retire(self, alloc_id: str) -> set[str]:
        """Begin to revoke the tokens of an allocation, and give them."""
        self.ending.discard(alloc_id)
        return set().union(*(token.retire() for token in self._tokens.pop(alloc_id, {}).values()))

    def retire_all_but(self, alloc_ids: frozenset[str]) -> None:
        for alloc_id in self._tokens.keys() - alloc_ids:
            self.retire(alloc_id)

    async def wait_revoked(self, tokens: set[str]) -> None:
        await self._shared.revocations.wait_revoked(tokens)

    def _token_of(self, alloc_id: str, task: str, saved: SavedToken | None = None) -> TaskToken:
        of_alloc = self._tokens.setdefault(alloc_id, {})
        if task not in of_alloc:
            of_alloc[task] = TaskToken(self._shared, alloc_id, task, saved or SavedToken())
            self._nursery.start_soon(_serve, of_alloc[task])
        return of_alloc[task]

    async def _announce(
        self, running: RunningTask, block: VaultBlock, token: TaskToken, session: Session
    ) -> None:
        control = running.control
        try:
            await self._write_files(running.parent, running.task.name, block, session)
        except HookError as error:
            control.emit(EventType.HOOK_FAILED, str(error))
        if control.is_stopping() or running.parent.alloc.id in self.ending:
            return
        if block.change_mode == "restart":
            control.restart(_NEW_TOKEN)
            return  # A crash could lose the restart, so it is the next `prestart` that saves.
        if block.change_mode == "signal":
            await _signal(control, block.change_signal.upper())
        else:
            control.emit(EventType.HOOK_MESSAGE, _NEW_TOKEN)
        token.note_announced(session)

    async def _write_files(
        self, parent: AllocSetup, task: str, block: VaultBlock, session: Session
    ) -> None:
        root = Beneath(parent.task_dirs(task).root)
        files = {_PRIVATE_FILE: 0o600} | ({} if block.disable_file else {_SECRETS_FILE: 0o644})
        for path, mode in files.items():
            try:
                await self._writer.write(root, path, session.token.encode(), mode=mode)
            except OSError as error:
                message = f"cannot write the Vault token to {path}: {why_refused(error)}"
                raise HookError(message) from None


@attrs.frozen
class _RevokeTokens(AllocHook):
    """Revokes the tokens of an allocation that is over, which ends their leases too."""

    # So that `postrun` waits for Vault only once the cpus are free.
    comes_before = (CpuPartitions,)

    _tokens: VaultTokens

    async def prekill(self, setup: AllocSetup) -> None:
        self._tokens.ending.add(setup.alloc.id)

    async def postrun(self, setup: AllocSetup) -> None:
        if tokens := self._tokens.retire(setup.alloc.id):
            await trio.to_thread.run_sync(_remove_private_files, setup)
            with trio.move_on_after(REVOCATION_WAIT_S):
                await self._tokens.wait_revoked(tokens)

    async def reap(self, live_alloc_ids: frozenset[str]) -> None:
        self._tokens.retire_all_but(live_alloc_ids)


async def _serve(token: TaskToken) -> None:
    with token.scope:
        await keep_running("the renewal of a Vault token", token.serve)


async def _signal(control: TaskControl, name: str) -> None:
    control.emit(EventType.SIGNALING, f"Task being sent signal {name}: {_NEW_TOKEN}")
    try:
        await control.signal(Signals[name])
    except DriverError as error:  # If it has just exited, the restart policy deals with it.
        control.emit(EventType.HOOK_FAILED, f"cannot send {name}: {error}")


def _remove_private_files(setup: AllocSetup) -> None:
    """Remove the files that are on disk where the agent cannot mount a tmpfs. It blocks."""
    for task in (task for task in setup.alloc.group.tasks if task.vault):
        root = Beneath(setup.task_dirs(task.name).root)
        with contextlib.suppress(OSError), root.parent_of(_PRIVATE_FILE) as (folder, name):
            os.unlink(name, dir_fd=folder)
