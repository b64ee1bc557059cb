"""Asks the servers about a token, with that token, and remembers the answer."""

import math
import time
from collections import OrderedDict
from typing import Any

import attrs
import structlog
import trio

from corelet.acl import EVERYTHING, AclUnavailableError, Permissions, TokenError
from corelet.cluster.rpc import RpcClient, RpcError, RpcErrorKind, TransportError, time_from_wire

TTL_S = 30.0
MAX_CACHED_TOKENS = 512
MAX_TOKEN_LENGTH = 16 << 10
_TIMEOUT_S = 8.0
_TIMEOUT_DISCONNECTED_S = 1.0
_ASK_AGAIN_AFTER_S = 5.0  # While no server answers.
_LOOKUPS_AT_ONCE = 8
_ACLS_ARE_OFF = "acls-disabled"  # The accessor of every token, on servers without ACLs.

log = structlog.get_logger()


@attrs.frozen
class _Answer:
    permissions: Permissions
    expires_at_s: float = math.inf  # The token's own end, in Unix time.
    fresh_until: float = -math.inf


class Acl:
    """Resolves tokens to permissions, and caches them. With no server, the last answer stands.

    The servers decide whether tokens count, so no setting of a node can open a hole. `enabled` is
    the node's own `acl { enabled }`, and can only refuse more: if its servers have no ACLs, such a
    node refuses everyone.
    """

    def __init__(self, rpc: RpcClient, *, enabled: bool, ttl_s: float = TTL_S) -> None:
        self._rpc, self._is_required, self._ttl_s = rpc, enabled, ttl_s
        self._answers: OrderedDict[str, _Answer] = OrderedDict()
        self._are_off = False
        self._lookups = trio.Semaphore(_LOOKUPS_AT_ONCE)

    @property
    def are_off(self) -> bool:
        """Whether the servers last said that they have no ACLs."""
        return self._are_off

    async def resolve(self, token: str) -> Permissions:  # An empty token is the anonymous one.
        """Give a token's permissions, or raise `TokenError` or `AclUnavailableError`."""
        await trio.lowlevel.checkpoint()
        if len(token) > MAX_TOKEN_LENGTH:
            raise TokenError(f"the token is over {MAX_TOKEN_LENGTH} characters long")
        answer = self._cached(token)
        if answer is None or trio.current_time() >= answer.fresh_until:
            answer = await self._refresh(token)
        if self._are_off and self._is_required:
            raise TokenError(
                "this node has acl { enabled = true }, but its servers have ACLs off and so "
                "cannot check a token. Give both the same setting"
            )
        if time.time() >= answer.expires_at_s:
            raise TokenError("ACL token expired")
        return answer.permissions

    def _key(self, token: str) -> str:
        return "" if self._are_off else token

    def _cached(self, token: str) -> _Answer | None:
        return self._answers.get(self._key(token))

    async def _refresh(self, token: str) -> _Answer:
        try:
            answer, lasts_s = await self._ask_in_time(token), self._ttl_s
        except RpcError as error:
            self._set_mode(are_off=False)
            self._answers.pop(token, None)
            why = "ACL token not found" if error.kind is RpcErrorKind.DENIED else error.text
            raise TokenError(f"the servers refuse the token ({why[:200]})") from None
        except TransportError as error:
            if (last := self._cached(token)) is None:
                raise AclUnavailableError(f"cannot check the token: {error}") from None
            answer, lasts_s = last, _ASK_AGAIN_AFTER_S
        answer = attrs.evolve(answer, fresh_until=trio.current_time() + lasts_s)
        self._answers[self._key(token)] = answer
        self._answers.move_to_end(self._key(token))
        if len(self._answers) > MAX_CACHED_TOKENS:
            self._answers.popitem(last=False)
        return answer

    def _set_mode(self, *, are_off: bool) -> None:
        if are_off != self._are_off:
            self._are_off = are_off
            self._answers.clear()

    async def _ask_in_time(self, token: str) -> _Answer:
        is_connected = self._rpc.statistics().server is not None
        with trio.move_on_after(_TIMEOUT_S if is_connected else _TIMEOUT_DISCONNECTED_S):
            async with self._lookups:
                return await self._ask(token)
        raise TransportError(
            "the servers did not answer" if is_connected else "no server is in reach"
        )

    async def _ask(self, token: str) -> _Answer:
        identity = (await self._rpc.call("ACL.WhoAmI", {}, token=token)).get("Identity") or {}
        found = identity.get("ACLToken") or {}
        self._set_mode(are_off=found.get("AccessorID") == _ACLS_ARE_OFF)
        if self._are_off:
            return _Answer(EVERYTHING)
        if found:
            expires_at_s = time_from_wire(found.get("ExpirationTime")) / 1e9 or math.inf
            if found.get("Type") == "management":
                return _Answer(EVERYTHING, expires_at_s)
            return _Answer(await self._of_token(token, found), expires_at_s)
        if (claims := identity.get("Claims") or {}).get("AllocationID"):
            return _Answer(await self._of_workload(token), claims.get("Expiry") or math.inf)
        return _Answer(Permissions())  # A node's own, which gives no right over another node.

    async def _of_token(self, token: str, found: dict[str, Any]) -> Permissions:
        names = set(found.get("Policies") or ())
        if role_ids := [role["ID"] for role in found.get("Roles") or ()]:
            reply = await self._rpc.call("ACL.GetRolesByID", {"ACLRoleIDs": role_ids}, token=token)
            for role in (reply.get("ACLRoles") or {}).values():
                names.update(policy["Name"] for policy in role.get("Policies") or ())
        return _sum_of([await self._policy(token, name) for name in sorted(names)])

    async def _of_workload(self, token: str) -> Permissions:
        reply = await self._rpc.call("ACL.GetClaimPolicies", {}, token=token)
        policies = []
        for name, policy in (reply.get("Policies") or {}).items():
            try:
                has_rules = policy.get("RulesJSON")
                policies.append(policy if has_rules else await self._policy(token, name))
            except RpcError as error:  # 1.9 and older show a workload only the policy's HCL.
                log.warning(
                    f"cannot read the ACL policy {name!r} for a workload, so its token opens "
                    f"nothing on this node. Use an ACL token, or newer servers: {error.text}"
                )
                return Permissions()
        return _sum_of(policies)

    async def _policy(self, token: str, name: str) -> dict[str, Any] | None:
        """Fetch a policy, or None if it is deleted. No other call always has its parsed rules."""
        return (await self._rpc.call("ACL.GetPolicy", {"Name": name}, token=token)).get("Policy")


def _sum_of(policies: list[dict[str, Any] | None]) -> Permissions:
    rules: list[Any] = [policy.get("RulesJSON") for policy in policies if policy]
    # One that cannot be read may be the one that denies.
    return Permissions.from_rules(rules) if all(rules) else Permissions()
