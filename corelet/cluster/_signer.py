"""Has the servers sign identities, and fetches the keys by which they are checked."""

import math
from typing import Any

import attrs
import trio

from corelet.cluster.allocs._control_plane import ClusterControlPlane
from corelet.cluster.node._membership import Membership
from corelet.cluster.rpc import CALL_ERRORS, RpcError, bytes_from_wire, retry_call
from corelet.identity import (
    Claims,
    KeysUnavailableError,
    Workload,
    key_id_of,
    verify,
)
from corelet.model import Identity

_SIGN = "Alloc.SignIdentities"
_KEYS_FRESH_S = 1.0  # Anyone may ask for the keys, and must not be able to flood the servers so.
_KEYS_TIMEOUT_S = 5.0


@attrs.define(eq=False)
class ServerSigner:
    """The `Signer` of a joined node. A task's default identity comes with its allocation."""

    _membership: Membership
    _plane: ClusterControlPlane
    _keys: list[dict[str, str]] | None = attrs.field(default=None, init=False)
    _keys_asked_at: float = attrs.field(default=-math.inf, init=False)
    _asking: trio.Lock = attrs.field(factory=trio.Lock, init=False)

    signs_undeclared = False

    async def sign(self, workload: Workload, identity: Identity) -> str:
        alloc_id, task, service = workload.alloc.id, workload.task, workload.service
        ids: dict[str, object] = {"AllocID": alloc_id, "IdentityName": identity.name}
        if service:
            ids |= {"WorkloadType": 1, "WorkloadIdentifier": service.name}
            ids |= {"InterpolatedWorkloadIdentifier": workload.service_name}
        elif task:
            ids |= {"WorkloadIdentifier": task.name}
        request = {
            "Identities": [ids],
            "MinQueryIndex": max(self._plane.saved(alloc_id).create_index - 1, 0),
            "MaxQueryTime": 5 * 10**9,
            "AllowStale": True,
        }

        async def sign() -> str:
            reply = await self._membership.call(_SIGN, request)
            if signed := reply.get("SignedIdentities"):
                return str(signed[0]["JWT"])
            reasons = (rejection["Reason"] for rejection in reply.get("Rejections") or ())
            raise RpcError(_SIGN, ", ".join(reasons) or "it signed nothing")

        return await retry_call(sign)

    async def default_token(self, workload: Workload) -> str:
        return self._default(workload)

    async def wait_new_default(self, workload: Workload, old: str) -> str:
        await self._plane.wait_until(lambda: self._default(workload) not in (old, ""))
        return self._default(workload)

    def _default(self, workload: Workload) -> str:
        assert workload.task
        return self._plane.saved(workload.alloc.id).tokens.get(workload.task.name, "")

    async def public_keys(self) -> list[dict[str, str]]:
        """Give the keys of the JWKS. With no server in reach, the last answer stands."""
        async with self._asking:
            if trio.current_time() >= self._keys_asked_at + _KEYS_FRESH_S:
                await self._ask_for_keys()
                self._keys_asked_at = trio.current_time()
        if self._keys is None:
            raise KeysUnavailableError("cannot get the servers' keys: no server answers")
        return self._keys

    async def _ask_for_keys(self) -> None:
        with trio.move_on_after(_KEYS_TIMEOUT_S):
            try:
                reply = await self._membership.call("Keyring.ListPublic", {"AllowStale": True})
            except CALL_ERRORS:
                return
            found = reply.get("PublicKeys") or ()
            self._keys = await trio.to_thread.run_sync(lambda: [_as_jwk(key) for key in found])

    async def verify(self, token: str) -> Claims | None:
        """Give a JWT's claims, or None if no server signed it. Raises `IdentityError`."""
        if (key_id := key_id_of(token)) is None:
            return None
        if not any(key["kid"] == key_id for key in self._keys or ()):
            await self.public_keys()
        if (key := next((key for key in self._keys or () if key["kid"] == key_id), None)) is None:
            return None
        return verify(token, key)


def _as_jwk(key: dict[str, Any]) -> dict[str, str]:
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
    from jwt.algorithms import OKPAlgorithm, RSAAlgorithm

    data = bytes_from_wire(key["PublicKey"])
    if key["Algorithm"] == "EdDSA":  # A key from before Nomad 1.7.
        numbers = OKPAlgorithm.to_jwk(ed25519.Ed25519PublicKey.from_public_bytes(data), True)
    else:
        public = serialization.load_der_public_key(data)
        assert isinstance(public, rsa.RSAPublicKey)
        numbers = RSAAlgorithm.to_jwk(public, True)
    numbers.pop("key_ops", None)
    return {"use": key["Use"], "kid": key["KeyID"], "alg": key["Algorithm"], **numbers}
