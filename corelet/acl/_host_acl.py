"""A lone host's policies, roles and tokens, and what a token or a workload may do by them.

A change takes effect at once, and its caller is answered once it is durable. So a token that is
deleted stops working even while the disk is full.
"""

import json
import re
import time
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import attrs
import trio

from corelet.acl._permissions import EVERYTHING, Permissions, TaskScope, TokenError
from corelet.acl._policy import parse_rules
from corelet.acl._records import (
    POLICIES,
    ROLES,
    STATE,
    TOKENS,
    AclState,
    JobBinding,
    Policy,
    Role,
    Token,
)
from corelet.concurrency import Changes
from corelet.errors import ConflictError, NotFoundError
from corelet.hashing import sha256
from corelet.model import quote
from corelet.store import Kind, Store

ANONYMOUS = "anonymous"  # The policy for callers with no token.
MAX_POLICIES = MAX_ROLES = 1000
MAX_TOKENS = 10_000
MAX_LINKS = 100  # The policies or the roles of one token, and the policies of one role.
MAX_TEXT_CHARACTERS = 256  # Of a description, or a token's name.
_EXPIRED_KEPT_NS = 3600 * 10**9  # Meanwhile its holder is told that it has expired.
_NAME = re.compile(r"[a-zA-Z0-9-]{1,128}")
_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")

R = TypeVar("R", Policy, Role, Token)
_Records = Mapping[Kind[Any], Mapping[str, Any]]


@attrs.frozen(kw_only=True)
class NewToken:
    """What a caller chooses about a token."""

    name: str = ""
    is_management: bool = False
    policies: tuple[str, ...] = ()
    role_ids: tuple[str, ...] = ()
    is_global: bool = False
    expires_at_ns: int = 0


class HostAcl:
    """Every method that changes something may raise `ConflictError` or `StoreError`."""

    def __init__(self, store: Store) -> None:
        self._store, self._state = store, AclState()
        self._policies: dict[str, Policy] = {}
        self._roles: dict[str, Role] = {}
        self._tokens: dict[str, Token] = {}
        self._accessors: dict[str, str] = {}  # By the hash of the secret.
        self._sums: dict[frozenset[str], Permissions] = {}  # By policies, until any change.
        self._changes = Changes()
        self.wait_until = self._changes.wait_until

    async def restore(self) -> None:
        self._state = (await self._store.load(STATE)).get("state", AclState())
        self._policies = await self._store.load(POLICIES)
        self._roles = await self._store.load(ROLES)
        self._tokens = await self._store.load(TOKENS)
        self._accessors = {token.secret_sha256: id_ for id_, token in self._tokens.items()}

    def records(self) -> _Records:
        """Give all that a snapshot holds of the ACLs."""
        tables: _Records = {POLICIES: self._policies, ROLES: self._roles, TOKENS: self._tokens}
        return {kind: dict(rows) for kind, rows in tables.items()} | {STATE: {"state": self._state}}

    def prepare(self, given: _Records) -> _Records:
        saved = given[STATE].get("state", AclState())
        state = attrs.evolve(saved, index=max(saved.index, self.index) + 1)
        return {kind: given[kind] for kind in (POLICIES, ROLES, TOKENS)} | {STATE: {"state": state}}

    def adopt(self, records: _Records) -> None:
        self._state, self._policies = records[STATE]["state"], dict(records[POLICIES])
        self._roles, self._tokens = dict(records[ROLES]), dict(records[TOKENS])
        self._accessors = {token.secret_sha256: id_ for id_, token in self._tokens.items()}
        self._sums.clear()
        self._changes.announce()

    @property
    def index(self) -> int:
        return self._state.index

    @property
    def is_bootstrapped(self) -> bool:
        return self._state.is_bootstrapped

    @property
    def policies(self) -> Mapping[str, Policy]:
        return self._policies

    @property
    def roles(self) -> Mapping[str, Role]:
        return self._roles

    @property
    def tokens(self) -> Mapping[str, Token]:
        return self._tokens

    def find_token(self, secret: str) -> Token | None:
        return self._tokens.get(self._accessors.get(_hash(secret), ""))

    def policies_of(self, token: Token) -> frozenset[str]:
        roles = (self._roles[id_] for id_ in token.role_ids if id_ in self._roles)
        return frozenset(token.policies).union(*(role.policies for role in roles))

    def policies_bound_to(self, scope: TaskScope) -> frozenset[str]:
        policies = self._policies.values()
        return frozenset(one.name for one in policies if one.binding and one.binding.covers(scope))

    def resolve(self, secret: str) -> Permissions | None:
        """Give what a token allows, or None if there is no such token. Raises `TokenError`."""
        if not secret:
            return self._sum(frozenset([ANONYMOUS])) if ANONYMOUS in self._policies else None
        if (token := self.find_token(secret)) is None:
            return None
        if 0 < token.expires_at_ns <= time.time_ns():
            raise TokenError("ACL token expired")
        return EVERYTHING if token.is_management else self._sum(self.policies_of(token))

    def of_workload(self, scope: TaskScope) -> Permissions:
        return attrs.evolve(self._sum(self.policies_bound_to(scope)), workload=scope)

    def _sum(self, names: frozenset[str]) -> Permissions:
        if names not in self._sums:
            found = (self._policies[name] for name in names if name in self._policies)
            self._sums[names] = Permissions.from_rules(json.loads(one.parsed) for one in found)
        return self._sums[names]

    async def put_policy(
        self, name: str, description: str, rules: str, binding: JobBinding | None
    ) -> None:
        _check_name("policy", name)
        _check_text("description", description)
        if binding:
            _check_binding(binding)
        parsed = json.dumps(await trio.to_thread.run_sync(parse_rules, rules))
        _check_room("policies", self._policies, name, MAX_POLICIES)
        policy = Policy(
            name=name, description=description, rules=rules, parsed=parsed, binding=binding
        )
        await self._put(POLICIES, self._policies, name, policy)

    async def delete_policy(self, name: str) -> None:
        await self._delete(POLICIES, self._policies, name)

    async def put_role(
        self, role_id: str | None, name: str, description: str, policies: tuple[str, ...]
    ) -> Role:
        """Change the role that has this id, or with None make one."""
        if role_id is not None and role_id not in self._roles:
            raise NotFoundError(f"ACL role not found: there is none with the ID {quote(role_id)}")
        role_id = role_id or str(uuid.uuid4())
        _check_name("role", name)
        _check_text("description", description)
        if any(role.name == name and role.id != role_id for role in self._roles.values()):
            raise ConflictError(f"cannot name the role {quote(name)}: another has that name")
        if not policies:
            raise ConflictError("cannot keep a role with no policy: name at least one")
        _check_links("policies", policies)
        if missing := [policy for policy in policies if policy not in self._policies]:
            raise ConflictError(f"cannot find the policy {quote(missing[0])}: apply it first")
        _check_room("roles", self._roles, role_id, MAX_ROLES)
        role = Role(id=role_id, name=name, description=description, policies=policies)
        return await self._put(ROLES, self._roles, role_id, role)

    async def delete_role(self, role_id: str) -> None:
        if role_id not in self._roles:
            raise NotFoundError(f"ACL role not found: there is none with the ID {quote(role_id)}")
        await self._delete(ROLES, self._roles, role_id)

    async def bootstrap(self, secret: str = "") -> tuple[Token, str]:
        """Make the first management token, with this secret if one is given."""
        if self.is_bootstrapped:
            raise ConflictError(
                "ACL bootstrap already done. For another management token, run "
                "`acl token create -type=management` with the operator's token"
            )
        if secret and (not _UUID.fullmatch(secret) or self.find_token(secret)):
            raise ConflictError("cannot use that secret: give a UUID that no token has")
        self._make_room_for_a_token()
        self._state = attrs.evolve(self._state, is_bootstrapped=True)
        first = NewToken(name="Bootstrap Token", is_management=True, is_global=True)
        return await self._add_token(first, secret or str(uuid.uuid4()))

    async def create_token(self, wanted: NewToken) -> tuple[Token, str]:
        """Give the token and its secret, which nobody can learn later."""
        self._check_token(wanted)
        if wanted.expires_at_ns and wanted.expires_at_ns <= time.time_ns():
            raise ConflictError("cannot make a token that has expired: give a later time")
        self._make_room_for_a_token()
        return await self._add_token(wanted, str(uuid.uuid4()))

    async def update_token(self, accessor_id: str, wanted: NewToken) -> Token:
        old = self.token(accessor_id)
        self._check_token(wanted)
        if wanted.is_global != old.is_global or wanted.expires_at_ns not in (0, old.expires_at_ns):
            raise ConflictError(
                "cannot change when a token expires, or whether it is global: make a new one"
            )
        changes = attrs.asdict(attrs.evolve(wanted, expires_at_ns=old.expires_at_ns), recurse=False)
        return await self._put(TOKENS, self._tokens, accessor_id, attrs.evolve(old, **changes))

    def token(self, accessor_id: str) -> Token:
        if accessor_id not in self._tokens:  # Its text is left out: it may be a secret, by mistake.
            raise NotFoundError("ACL token not found: there is none with that accessor ID")
        return self._tokens[accessor_id]

    async def delete_token(self, accessor_id: str) -> None:
        del self._accessors[self.token(accessor_id).secret_sha256]
        await self._delete(TOKENS, self._tokens, accessor_id)

    def _check_token(self, wanted: NewToken) -> None:
        _check_text("name", wanted.name)
        _check_links("policies", wanted.policies)
        _check_links("roles", wanted.role_ids)
        for name in wanted.policies:  # As in Nomad, it need not exist yet.
            _check_name("policy", name)
        if missing := [id_ for id_ in wanted.role_ids if id_ not in self._roles]:
            raise ConflictError(f"cannot find the role {quote(missing[0])}: create it first")
        if wanted.is_management == bool(wanted.policies or wanted.role_ids):
            raise ConflictError(
                "cannot give a management token policies or roles: it may do everything"
                if wanted.is_management
                else "cannot make a client token with no policy or role: name at least one"
            )

    def _make_room_for_a_token(self) -> None:
        before_ns = time.time_ns() - _EXPIRED_KEPT_NS
        for token in [one for one in self._tokens.values() if 0 < one.expires_at_ns < before_ns]:
            del self._tokens[token.accessor_id], self._accessors[token.secret_sha256]
            self._store.stage(TOKENS, token.accessor_id, None)
        _check_room("tokens", self._tokens, "", MAX_TOKENS)

    async def _add_token(self, wanted: NewToken, secret: str) -> tuple[Token, str]:
        token = Token(
            accessor_id=str(uuid.uuid4()),
            secret_sha256=_hash(secret),
            created_at_ns=time.time_ns(),
            **attrs.asdict(wanted, recurse=False),
        )
        self._accessors[token.secret_sha256] = token.accessor_id
        return await self._put(TOKENS, self._tokens, token.accessor_id, token), secret

    async def _put(self, kind: Kind[R], table: dict[str, R], key: str, record: R) -> R:
        index = self.index + 1
        created = table[key].create_index if key in table else index
        record = attrs.evolve(record, create_index=created, modify_index=index)
        self._store.stage(kind, key, record)
        table[key] = record
        await self._commit()
        return record

    async def _delete(self, kind: Kind[R], table: dict[str, R], key: str) -> None:
        if table.pop(key, None):
            self._store.stage(kind, key, None)
            await self._commit()

    async def _commit(self) -> None:
        self._state = attrs.evolve(self._state, index=self.index + 1)
        self._store.stage(STATE, "state", self._state)
        self._sums.clear()
        self._changes.announce()
        await self._store.flush()


def _hash(secret: str) -> str:
    # A secret is 122 random bits, so neither a salt nor a slow hash would add anything.
    return sha256(secret.encode()).hex()


def _check_name(what: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ConflictError(
            f"cannot name a {what} {quote(name)}: write up to 128 letters, digits and dashes"
        )


def _check_text(what: str, text: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ConflictError(f"cannot keep a {what} of over {MAX_TEXT_CHARACTERS} characters")


def _check_links(what: str, names: Iterable[str]) -> None:
    if len(set(names)) > MAX_LINKS:
        raise ConflictError(f"cannot name over {MAX_LINKS} {what} at once")


def _check_room(what: str, table: Mapping[str, object], key: str, most: int) -> None:
    if key not in table and len(table) >= most:
        raise ConflictError(f"cannot keep over {most} {what}: delete some")


def _check_binding(binding: JobBinding) -> None:
    names = attrs.astuple(binding)
    for name in names:
        _check_text("name", name)
    if not all(names[: sum(map(bool, names))]):
        raise ConflictError(
            "cannot bind the policy: a task needs its group, a group its job, and a job its "
            "namespace"
        )
