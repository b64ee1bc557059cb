"""From a request's token to what it allows: the protocol, and a lone host's side of it."""

from collections.abc import Awaitable, Callable
from typing import Protocol

import attrs

from corelet.acl import EVERYTHING, HostAcl, Permissions, TaskScope, TokenError
from corelet.identity import Claims, IdentityError
from corelet.model import Allocation


class Tokens(Protocol):
    """What judges any token but the operator's. It raises `TokenError` or `AclUnavailableError`."""

    @property
    def takes_logins(self) -> bool:
        """Whether a caller with no rights at all gets one small request, to log in with."""

    async def resolve(self, token: str) -> Permissions | None:
        """Give a token's rights, or None if nobody knows it. "" is the anonymous one."""

    async def of_trusted(self, token: str) -> Permissions:
        """Give the rights of a caller that only its socket or its certificate has let in."""


@attrs.frozen
class Workloads:
    """Believes a workload's identity for as long as its allocation lives on this node."""

    _verify: Callable[[str], Awaitable[Claims | None]]
    _find_live: Callable[[str], Allocation | None]

    async def holder_of(self, token: str) -> TaskScope | None:
        try:
            claims = await self._verify(token)
        except IdentityError as error:
            raise TokenError(str(error)) from None
        if claims is None:
            return None
        if (alloc := self._find_live(claims.alloc_id)) is None:
            raise TokenError("the workload identity's allocation is over, or is on another node")
        return TaskScope.of(alloc, claims.task)


@attrs.frozen
class HostTokens:
    """The `Tokens` of a lone host."""

    _acl: HostAcl
    _workloads: Workloads

    takes_logins = False

    async def resolve(self, token: str) -> Permissions | None:
        if scope := await self._workloads.holder_of(token):
            return self._acl.of_workload(scope)
        return self._acl.resolve(token)

    async def of_trusted(self, token: str) -> Permissions:
        return EVERYTHING


class NoTokens:
    """The `Tokens` of an API that knows only the operator's."""

    takes_logins = False

    async def resolve(self, token: str) -> Permissions | None:
        return None

    async def of_trusted(self, token: str) -> Permissions:
        return EVERYTHING
