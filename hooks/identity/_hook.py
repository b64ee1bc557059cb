"""Gives a task the workload identities that its `identity` blocks ask for, and renews them.

The named ones are saved, so that a new agent renews each when it is due and no sooner, and so that
a task can start again with no server in reach.
"""

import math
import pwd
import time
from collections.abc import Mapping
from signal import Signals

import attrs
import trio

from corelet.drivers import DriverError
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
from corelet.hooks.storage._beneath import Beneath, why_refused
from corelet.hooks.storage._file_mounts import FileWriter
from corelet.identity import Signer, Workload
from corelet.model import Allocation, EventType, Identity, Service, Task, quote
from corelet.store import Kind, Store

RENEWAL_TIMEOUT_S = 5.0  # Then a task starts with its old identity, or is told why it waits.


@attrs.frozen
class _Signed:
    jwt: str = attrs.field(repr=False)
    renew_at_s: float | None  # In Unix time. None if it does not expire.


_KIND = Kind("cluster-identity", _Signed)  # A lone host saves them under this name too.


@attrs.define(eq=False)
class Identities(TaskHook):
    """Puts a task's identities in its environment and files. It is also the `IdentitySource`."""

    comes_before = (Environment,)  # So that the task's own variables can refer to the tokens.

    _signer: Signer
    _store: Store
    _signed: dict[str, _Signed] = attrs.field(factory=dict, init=False)
    _writer: FileWriter = attrs.field(factory=FileWriter, init=False)
    # Set once, so that a jump of the wall clock moves no renewal.
    _clock_offset_s: float = attrs.field(
        factory=lambda: time.time() - trio.current_time(), init=False
    )

    async def restore(self) -> None:
        self._signed = await self._store.load(_KIND)

    def for_allocs(self) -> AllocHook:
        return _ForgetIdentities(self)

    async def for_task(
        self,
        alloc: Allocation,
        task: Task,
        name: str,
        default: Identity | None = None,
        *,
        extra_claims: Mapping[str, str] | None = None,
    ) -> str | None:
        declared = next((identity for identity in task.identities if identity.name == name), None)
        workload = Workload(alloc, task, extra_claims=extra_claims or {})
        return await self._for_login(workload, declared, name, default)

    async def for_service(
        self,
        alloc: Allocation,
        task: Task | None,
        service: Service,
        name: str,
        default: Identity | None = None,
    ) -> str | None:
        # The name that servers give it, whatever its block says.
        parts = (*([task.name] if task else []), service.name, service.port_label)
        identity_name, declared = f"consul-service_{'-'.join(parts)}", service.identity
        if declared and self._signer.signs_undeclared:
            declared = attrs.evolve(declared, name=identity_name)
        workload = Workload(alloc, task, service, name)
        return await self._for_login(workload, declared, identity_name, default)

    async def _for_login(
        self, workload: Workload, declared: Identity | None, name: str, default: Identity | None
    ) -> str | None:
        if declared:
            return await self._signer.sign(workload, declared)
        if default and self._signer.signs_undeclared:
            return await self._signer.sign(workload, attrs.evolve(default, name=name))
        return None

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        parent, task, env = setup.parent, setup.task, {}
        for identity in exposed_identities(task):
            jwt = await self._obtain(setup, identity)
            if identity.env:
                suffix = "" if identity is task.identity else f"_{identity.name}"
                env[f"NOMAD_TOKEN{suffix}"] = jwt
            await self._write(parent, task, identity, jwt)
        return attrs.evolve(setup, env={**setup.env, **env}) if env else setup

    async def run_in_background(self, running: RunningTask) -> None:
        if not (identities := exposed_identities(running.task)):
            return
        async with trio.open_nursery() as nursery:
            for identity in identities:
                if identity is not running.task.identity:
                    nursery.start_soon(self._keep_renewed, running, identity)
                elif identity.file:
                    nursery.start_soon(self._follow_default, running)

    def forget(self, alloc: Allocation) -> None:
        for task in alloc.group.tasks:
            for key in (_key(alloc, task, identity) for identity in task.identities):
                if self._signed.pop(key, None):
                    self._store.stage(_KIND, key, None)

    async def _obtain(self, setup: TaskSetup, identity: Identity) -> str:
        workload = Workload(setup.parent.alloc, setup.task)
        if identity is setup.task.identity:
            return await self._signer.default_token(workload)
        key = _key(workload.alloc, setup.task, identity)
        if self._left_s(key) <= 0:
            with trio.move_on_after(RENEWAL_TIMEOUT_S):
                self._keep(key, identity, await self._signer.sign(workload, identity))
        if key not in self._signed:
            signer = "this host" if self._signer.signs_undeclared else "the servers"
            message = f"Waiting for {signer} to sign the identity {quote(identity.name)}"
            setup.emit(EventType.SETUP, message)
            self._keep(key, identity, await self._signer.sign(workload, identity))
        return self._signed[key].jwt

    def _now_s(self) -> float:
        return trio.current_time() + self._clock_offset_s

    def _left_s(self, key: str) -> float:
        if (signed := self._signed.get(key)) is None:
            return 0
        due_s = math.inf if signed.renew_at_s is None else signed.renew_at_s
        return max(due_s - self._now_s(), 0)

    def _keep(self, key: str, identity: Identity, jwt: str) -> None:
        # By our own clock and the TTL, so that it does not matter if the servers' is off.
        renew_at_s = self._now_s() + max(identity.ttl_ns / 2e9, 1)
        self._signed[key] = _Signed(jwt, renew_at_s if identity.ttl_ns else None)
        self._store.stage(_KIND, key, self._signed[key])

    async def _follow_default(self, running: RunningTask) -> None:
        """Rewrite the file after an update in place, since the old token's key may be dropped."""
        workload = Workload(running.parent.alloc, running.task)
        written = await self._signer.default_token(workload)
        while True:
            written = await self._signer.wait_new_default(workload, written)
            await self._rewrite(running, running.task.identity, written)

    async def _keep_renewed(self, running: RunningTask, identity: Identity) -> None:
        workload = Workload(running.parent.alloc, running.task)
        key = _key(workload.alloc, running.task, identity)
        while True:
            await trio.sleep(self._left_s(key))
            jwt = await self._signer.sign(workload, identity)
            await self._rewrite(running, identity, jwt)
            self._keep(key, identity, jwt)  # Only now, so that a crash repeats the renewal.
            await _apply_change_mode(running.control, identity)

    async def _write(self, parent: AllocSetup, task: Task, identity: Identity, jwt: str) -> None:
        if not identity.file:
            return
        name = "nomad_token" if identity is task.identity else f"nomad_{identity.name}.jwt"
        path = identity.filepath or f"secrets/{name}"
        mode, uid = await trio.to_thread.run_sync(_mode_and_owner, task.user)
        root = Beneath(parent.task_dirs(task.name).root)
        try:
            await self._writer.write(root, path, jwt.encode(), mode=mode, uid=uid)
        except OSError as error:
            raise HookError(
                f"cannot write an identity to {quote(path)}: {why_refused(error)}"
            ) from None

    async def _rewrite(self, running: RunningTask, identity: Identity, jwt: str) -> None:
        try:
            await self._write(running.parent, running.task, identity, jwt)
        except HookError as error:
            running.control.emit(EventType.HOOK_FAILED, str(error))


@attrs.frozen
class _ForgetIdentities(AllocHook):
    _identities: Identities

    async def postrun(self, setup: AllocSetup) -> None:
        self._identities.forget(setup.alloc)


def exposed_identities(task: Task) -> list[Identity]:
    """List the identities that the task itself gets to see."""
    identities = (task.identity, *task.identities)
    return [identity for identity in identities if identity.env or identity.file]


def _key(alloc: Allocation, task: Task, identity: Identity) -> str:
    return f"{alloc.id}/{task.name}/{identity.name}"


def _mode_and_owner(user: str) -> tuple[int, int]:
    """Make a file the user's alone if this host knows them, as Nomad does. It blocks."""
    try:
        return 0o600, pwd.getpwnam(user).pw_uid
    except KeyError:
        return 0o644, -1


async def _apply_change_mode(control: TaskControl, identity: Identity) -> None:
    why, name = f"Identity[{identity.name}]: new token acquired", identity.change_signal.upper()
    if identity.change_mode == "restart":
        control.restart(why)
    elif identity.change_mode == "signal":
        control.emit(EventType.SIGNALING, f"Task being sent signal {name}: {why}")
        try:
            await control.signal(Signals[name])
        except (DriverError, KeyError) as error:
            control.emit(EventType.HOOK_FAILED, f"cannot send {quote(name)}: {error}")
