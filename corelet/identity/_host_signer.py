"""Signs identities on a lone host, with a key that is made when the first one is needed."""

import time
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs
import trio

from corelet.concurrency import Changes
from corelet.identity._claims import Claims, claims_for, key_id_of, verify
from corelet.identity._workload import Workload
from corelet.model import Identity
from corelet.store import Kind, Store, wait_durable

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey

_ALGORITHM = "RS256"  # The only one that every Consul takes.
_KEY_BITS = 2048


@attrs.frozen
class _SavedKey:
    id: str
    pem: str = attrs.field(repr=False)  # The store encrypts it.


_KIND = Kind("signing-key", _SavedKey)
_CURRENT = "current"
_Records = Mapping[Kind[Any], Mapping[str, _SavedKey]]


@attrs.frozen
class _Key:
    id: str
    private: "RSAPrivateKey" = attrs.field(repr=False)
    public: dict[str, str]  # As in a JWKS.


@attrs.define(eq=False)
class HostSigner:
    """The `Signer` of a lone host. No library is loaded, and no key made, until one is needed."""

    _store: Store
    _saved: _SavedKey | None = attrs.field(default=None, init=False)
    _key: _Key | None = attrs.field(default=None, init=False)
    _loading: trio.Lock = attrs.field(factory=trio.Lock, init=False)
    _replaced: Changes = attrs.field(factory=Changes, init=False)

    signs_undeclared = True

    async def restore(self) -> None:
        self._saved = (await self._store.load(_KIND)).get(_CURRENT)

    def records(self) -> _Records:
        return {_KIND: {_CURRENT: self._saved} if self._saved else {}}

    def prepare(self, given: _Records) -> _Records:
        """Take a snapshot's key, which Vault and Consul trust. If it has none, ours stays."""
        return {_KIND: given[_KIND]} if given[_KIND] else self.records()

    def adopt(self, records: _Records) -> None:
        if (saved := records[_KIND].get(_CURRENT, self._saved)) != self._saved:
            self._saved, self._key = saved, None
            self._replaced.announce()

    async def sign(self, workload: Workload, identity: Identity) -> str:
        key = await self._obtain_key()
        import jwt

        claims = claims_for(workload, identity, time.time())
        return jwt.encode(claims, key.private, _ALGORITHM, headers={"kid": key.id})

    async def default_token(self, workload: Workload) -> str:
        assert workload.task
        return await self.sign(workload, workload.task.identity)

    async def wait_new_default(self, workload: Workload, old: str) -> str:
        # It has no end, so only a restored snapshot's key calls for another.
        await self._replaced.wait_until(lambda: self._saved and self._saved.id != key_id_of(old))
        return await self.default_token(workload)

    async def public_keys(self) -> list[dict[str, str]]:
        """Give the keys of the JWKS. Vault wants one as soon as it is configured."""
        return [(await self._obtain_key()).public]

    async def verify(self, token: str) -> Claims | None:
        """Give a JWT's claims, or None if it is not one of this host's. Raises `IdentityError`."""
        if self._saved is None or token.count(".") != 2:
            return None
        key = await self._obtain_key()
        return verify(token, key.public) if key_id_of(token) == key.id else None

    async def _obtain_key(self) -> _Key:
        if self._key is not None:
            return self._key
        async with self._loading:
            if self._saved is None:
                self._saved = await trio.to_thread.run_sync(_make_key)
                self._store.stage(_KIND, _CURRENT, self._saved)
            while (
                self._key is None or self._key.id != self._saved.id
            ):  # A restore may come between.
                await wait_durable(self._store)  # Nobody may trust a key that a crash could lose.
                self._key = await trio.to_thread.run_sync(_load_key, self._saved)
            return self._key


def _make_key() -> _SavedKey:
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    pem = rsa.generate_private_key(public_exponent=65537, key_size=_KEY_BITS).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return _SavedKey(str(uuid.uuid4()), pem.decode())


def _load_key(saved: _SavedKey) -> _Key:
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
    from jwt.algorithms import RSAAlgorithm

    private = RSAAlgorithm(RSAAlgorithm.SHA256).prepare_key(saved.pem)
    assert isinstance(private, RSAPrivateKey)
    numbers = RSAAlgorithm.to_jwk(private.public_key(), as_dict=True)
    public = {"use": "sig", "kty": "RSA", "kid": saved.id, "alg": _ALGORITHM}
    return _Key(saved.id, private, public | {"n": numbers["n"], "e": numbers["e"]})
