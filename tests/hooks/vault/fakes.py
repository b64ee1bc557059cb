"""A pretend Vault on trio's clock, and an agent that has only Vault's hooks."""

import contextlib
import math

import attrs
import trio

from corelet.hooks import RunningTask
from corelet.hooks.vault import VaultTokens
from corelet.vault import (
    DeniedError,
    NoSecretError,
    RefusedError,
    Sessions,
    UnavailableError,
    Vault,
    VaultSettings,
)


class FakeVault(Vault):
    def __init__(self, **settings):
        super().__init__(VaultSettings(**settings))
        self.ttl_s, self.max_ttl_s, self.renewable = 3600, math.inf, True
        self.is_sealed = self.refuses_logins = False
        self.born, self.expires, self.secrets = {}, {}, {}
        self.calls, self.logins = [], []

    def is_valid(self, token):
        return trio.current_time() < self.expires.get(token, -math.inf)

    async def call(self, method, path, *, token="", namespace="", params=None, body=None, **_):
        await trio.sleep(0.01)
        self.calls.append(path)
        if path == "sys/seal-status":
            return {"version": "2.0.1", "sealed": self.is_sealed} | (
                {} if self.is_sealed else {"cluster_id": "c-1"}
            )
        if self.is_sealed:
            raise UnavailableError("Vault is sealed")
        if path.endswith("/login"):
            if self.refuses_logins:
                raise RefusedError("Vault answered with status 400", detail="no such role")
            self.logins.append((path, namespace, body))
            self.born[token := f"token-{len(self.logins)}"] = trio.current_time()
            return self._grant(token, self.ttl_s)
        if not self.is_valid(token):
            raise DeniedError("permission denied")
        if path == "auth/token/renew-self":
            return self._grant(token, body["increment"])
        if path == "auth/token/revoke-self":
            del self.expires[token]
            return {}
        if path not in self.secrets:
            raise NoSecretError("nothing is at that path")
        return {"data": self.secrets[path]}

    def _grant(self, token, wanted_s):
        now_s = trio.current_time()
        self.expires[token] = min(now_s + wanted_s, self.born[token] + self.max_ttl_s)
        lease_s = int(self.expires[token] - now_s + 1e-6)
        return {
            "auth": {"client_token": token, "lease_duration": lease_s, "renewable": self.renewable}
        }


@attrs.define
class FakeIdentities:
    jwt: str | None = "a.jwt"
    asked: list = attrs.Factory(list)

    async def for_task(self, alloc, task, name, default=None, *, extra_claims=None):
        self.asked.append((name, default.audience, extra_claims))
        return self.jwt


@attrs.define
class FakeControl:
    events: list = attrs.Factory(list)
    actions: list = attrs.Factory(list)  # Each with its time.

    def is_stopping(self):
        return False

    def emit(self, type_, message):
        self.events.append(message)

    def restart(self, reason, *, is_failure=False):
        self.actions.append(("restart", trio.current_time()))

    async def signal(self, signal):
        self.actions.append((signal.name, trio.current_time()))


@attrs.frozen
class Agent:
    hook: VaultTokens
    sessions: Sessions
    nursery: trio.Nursery

    async def start(self, setup):
        """Prepare a run and watch it. Gives its setup and its control."""
        prepared = await self.hook.prestart(setup)
        return prepared, self.adopt(setup)

    def adopt(self, setup):
        control = FakeControl()
        running = RunningTask(
            parent=setup.parent, node=setup.node, task=setup.task, env={}, control=control
        )
        self.nursery.start_soon(self.hook.run_in_background, running)
        return control


@contextlib.asynccontextmanager
async def open_agent(vault, store, identities=None):
    """Leaving the block ends the agent, with all that it staged saved."""
    sessions = Sessions()
    hook = VaultTokens(vault, identities or FakeIdentities(), store, sessions)
    async with trio.open_nursery() as nursery:
        await hook.start(nursery)
        yield Agent(hook, sessions, nursery)
        nursery.cancel_scope.cancel()
    store.commit()
