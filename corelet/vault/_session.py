"""What a task may ask of Vault with its token, and which token each task has at present."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qsl

import attrs

from corelet.concurrency import Changes
from corelet.vault._client import Vault
from corelet.vault._errors import DeniedError, NoSecretError, RefusedError, UnavailableError
from corelet.vault._kv import Mount
from corelet.vault._secret import Secret, secret_from_wire


@attrs.frozen(eq=False)
class Session:
    """Calls to Vault with one token. Each raises a `VaultError` if it fails.

    A path may end in a query, as `secret/db?version=2` does.
    """

    _vault: Vault
    token: str = attrs.field(repr=False)
    namespace: str = ""
    _on_denied: Callable[[], None] = lambda: None  # A denial may mean that the token is dead.
    _kv_mounts: set[Mount] = attrs.field(factory=set, init=False)

    @property
    def id(self) -> str:
        """Tells this token from any other, also in a later agent, and reveals nothing of it."""
        return hashlib.sha256(self.token.encode()).hexdigest()[:32]

    async def read(self, path: str) -> Secret:
        path, params = _split(path)
        mount = await self._mount_of(path)
        return await self._call("GET", mount.api_path(path, "data"), params)

    async def write(self, path: str, data: Mapping[str, Any], *, may_be_kv: bool = True) -> Secret:
        path, params = _split(path)
        if may_be_kv and (mount := await self._mount_of(path)).is_kv_v2:
            path, data = mount.api_path(path, "data"), {"data": data}
        return await self._call("PUT", path, params, data)

    async def list(self, path: str) -> tuple[str, ...]:
        """Give the names under a path, sorted. That of a folder ends in "/"."""
        path, params = _split(path)
        path = (await self._mount_of(path)).api_path(path, "metadata")
        try:
            found = await self._call("GET", path, params | {"list": "true"})
        except NoSecretError:
            return ()
        keys = found.data.get("keys")
        return tuple(sorted(map(str, keys))) if isinstance(keys, list) else ()

    async def renew(self, secret: Secret) -> Secret:
        """Renew the lease of a secret, or the token that it holds. The answer has no `data`."""
        if secret.auth:
            holder = Session(self._vault, secret.auth.client_token, self.namespace)
            return await holder.renew_self(secret.auth.lease_duration)
        body = {"lease_id": secret.lease_id, "increment": secret.lease_duration}
        return await self._call("PUT", "sys/leases/renew", body=body)

    async def renew_self(self, increment_s: int) -> Secret:
        return await self._call("PUT", "auth/token/renew-self", body={"increment": increment_s})

    async def revoke_self(self) -> None:
        """Revoke the token, and with it every lease that it was given."""
        await self._call("PUT", "auth/token/revoke-self")

    async def _mount_of(self, path: str) -> Mount:
        # Vault allows no mount inside another.
        for mount in self._kv_mounts:
            if mount.holds(path):
                return mount
        try:
            data = (await self._call("GET", f"sys/internal/ui/mounts/{path}")).data
        except RefusedError:  # The call itself then says what is wrong with the path.
            return Mount("", is_kv_v2=False)
        options = data.get("options") or {}
        if not isinstance(options, dict):
            raise UnavailableError("the answer is not in Vault's form")
        is_kv_v2 = data.get("type") == "kv" and options.get("version") == "2"
        mount = Mount(_as_seen_from(path, str(data.get("path", ""))), is_kv_v2)
        if is_kv_v2:  # Any other may yet become one.
            self._kv_mounts.add(mount)
        return mount

    async def _call(
        self,
        method: str,
        path: str,
        params: Mapping[str, str] | None = None,
        body: Mapping[str, Any] | None = None,
    ) -> Secret:
        try:
            answer = await self._vault.call(
                method, path, token=self.token, namespace=self.namespace, params=params, body=body
            )
        except DeniedError:
            self._on_denied()
            raise
        return secret_from_wire(answer)


def _split(path: str) -> tuple[str, dict[str, str]]:
    path, _, query = path.strip().partition("?")
    return path.strip("/"), dict(parse_qsl(query))


def _as_seen_from(path: str, mount: str) -> str:
    """Put before a mount's path the namespaces with which `path` begins, if any."""
    before, found, _ = f"/{path}/".partition(f"/{mount}")
    return f"{before}/{mount}".lstrip("/") if found else mount


@attrs.define(eq=False)
class Sessions:
    """The present session of each task that has a `vault` block."""

    _present: dict[tuple[str, str], Session] = attrs.field(factory=dict, init=False)
    _changes: Changes = attrs.field(factory=Changes, init=False)

    def of(self, alloc_id: str, task: str) -> Session | None:
        """Give None before the task's first login, and while its token is known to be dead."""
        return self._present.get((alloc_id, task))

    async def wait_changed(self, alloc_id: str, task: str, seen: Session | None) -> None:
        await self._changes.wait_until(lambda: self.of(alloc_id, task) is not seen)

    def set(self, alloc_id: str, task: str, session: Session | None) -> None:
        self._present.pop((alloc_id, task), None)
        if session:
            self._present[alloc_id, task] = session
        self._changes.announce()
