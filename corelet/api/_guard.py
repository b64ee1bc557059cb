"""Routes that carry their rule, and hold each request to it. The gate takes no other kind."""

import functools
from collections.abc import Awaitable, Callable, Collection
from typing import Any

import attrs
from starlette.requests import HTTPConnection
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from corelet.acl import Permissions
from corelet.api._http import denied
from corelet.api._rules import PUBLIC, Rule, Subject

# Gives the namespace of an allocation, an evaluation or a deployment, or None if there is none.
FindNamespace = Callable[[Subject, str], str | None]


@attrs.define(eq=False)
class Credentials:
    """What the gate has learnt of a caller. It is `scope["credentials"]`."""

    look_up: Callable[[], Awaitable[Permissions]]  # Afresh. It raises an `ApiError` to refuse.
    known: Permissions | None = None  # As the gate found them, if it had to ask.
    is_operator: bool = False  # The request has the operator's token.

    @classmethod
    def fixed(cls, permissions: Permissions, *, is_operator: bool = False) -> "Credentials":
        async def look_up() -> Permissions:
            return permissions

        return cls(look_up, permissions, is_operator)

    async def permissions(self) -> Permissions:
        return self.known or await self.look_up()


@attrs.define(eq=False)
class Guard:
    """One request's rule, and its caller's permissions."""

    rule: Rule
    permissions: Permissions
    _request: HTTPConnection
    _find_namespace: FindNamespace

    @classmethod
    def of(cls, request: HTTPConnection) -> "Guard":
        guard: Guard = request.scope["guard"]
        return guard

    def allows(self, rule: Rule, namespace: str, name: str = "") -> bool:
        return rule.allows(self.permissions, namespace, name)

    def demand(self, rule: Rule, namespace: str, name: str = "") -> None:
        if not self.allows(rule, namespace, name):
            raise denied(f"the token needs {rule.need}")

    def check(self) -> None:
        name, subject = self._request.path_params.get("id", ""), self.rule.subject
        if subject == "query":
            namespace = self._request.query_params.get("namespace") or "default"
        else:  # What does not exist is a 404 for those who could have seen it somewhere.
            namespace = (subject != "body" and self._find_namespace(subject, name)) or "*"
        self.demand(self.rule, namespace, name)

    async def check_again(self) -> None:
        """After a wait, in which the token may have lost its rights, or the object been made."""
        self.permissions = await self._request.scope["credentials"].look_up()
        self.check()


def _nowhere(subject: Subject, name: str) -> str | None:
    raise TypeError(f"a rule about an {subject} needs a route with find_namespace")


class ApiRoute(Route):
    """A route, and the rule that its callers must meet."""

    def __init__(
        self,
        path: str,
        endpoint: Callable[..., Any],
        *,
        needs: Rule,
        methods: Collection[str] | None = None,
        find_namespace: FindNamespace = _nowhere,
    ) -> None:
        super().__init__(path, endpoint, methods=methods)
        self.needs = needs
        if needs is not PUBLIC:
            self.app = functools.partial(_guarded, needs, find_namespace, self.app)


class ApiWebSocketRoute(WebSocketRoute):
    """The same for a websocket."""

    def __init__(
        self,
        path: str,
        endpoint: Callable[..., Any],
        *,
        needs: Rule,
        find_namespace: FindNamespace = _nowhere,
    ) -> None:
        super().__init__(path, endpoint)
        self.needs = needs
        self.app = functools.partial(_guarded, needs, find_namespace, self.app)


async def _guarded(
    rule: Rule, find: FindNamespace, app: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    permissions = await scope["credentials"].permissions()
    scope["guard"] = guard = Guard(rule, permissions, HTTPConnection(scope), find)
    guard.check()
    await app(scope, receive, send)
