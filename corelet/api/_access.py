"""Finds out who is calling: by a token, a certificate or the kernel's record of the socket."""

import contextlib
import functools
import ipaddress
import os
import re
from collections.abc import Iterator

import attrs
import trio
from starlette.datastructures import Headers

from corelet.acl import EVERYTHING, AclUnavailableError, Permissions, TokenError
from corelet.api._callers import Caller, TcpCallers, UnknownCallerError, tcp_owner, unix_caller
from corelet.api._connection import Connection
from corelet.api._guard import Credentials
from corelet.api._http import ApiError, denied
from corelet.api._settings import ApiSettings
from corelet.model import quote

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")
_USE_A_TOKEN = (
    "Set NOMAD_TOKEN to an ACL token, or to operator.token from the agent's data directory"
)


@attrs.frozen
class Access:
    """The rules for callers. Each method raises an `ApiError` to refuse one."""

    settings: ApiSettings
    gid: int | None
    # Each has its own threads, so many TCP callers hold up neither the Unix socket nor the tasks.
    _tcp_callers: TcpCallers = attrs.Factory(TcpCallers)
    _unix_threads: trio.CapacityLimiter = attrs.Factory(lambda: trio.CapacityLimiter(2))

    def check_site(self, headers: Headers, *, is_tls: bool, is_link: bool = False) -> None:
        """Refuse requests that other sites' pages make from a permitted user's browser."""
        host = headers.get("host", "").lower()
        for origin in headers.getlist("origin"):
            if origin.lower() != f"{'https' if is_tls else 'http'}://{host}":
                raise denied(f"pages from the Origin {quote(origin)} may not call this agent")
        if not is_link and headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise denied("pages from other sites may not call this agent")

    def check_host(self, headers: Headers, *, local_address: str, takes_own_names: bool) -> None:
        """Refuse a name that another site may have pointed at this agent."""
        host = headers.get("host", "").lower()
        match = _HOST.fullmatch(host)
        name = (match[1] or match[2]).removesuffix(".") if match else ""
        if name and self._is_ours(name, local_address):
            return
        own = (one.lower() for one in self.settings.own_names)
        is_own = any(name == one or name.startswith(f"{one}.") for one in own)
        if not (is_own and takes_own_names):
            raise denied(
                f"the Host header {quote(host)} is not a name of this agent"
                f"{' for a caller with no valid token' if is_own else ''}. "
                "Call it by its address, or add the name to its allowed hosts"
            )

    async def by_token(self, token: str, *, demands_token: bool) -> Credentials | None:
        """Give the credentials that a token proves, or with "" those of the anonymous policy."""
        if is_same_token(token, self.settings.operator_token) or is_same_token(
            token, self.settings.token or ""
        ):
            return Credentials.fixed(EVERYTHING, is_operator=True)
        if not (token or demands_token):
            return None
        with _refusals():
            try:
                known = await self.settings.tokens.resolve(token)
            except AclUnavailableError:
                if demands_token:
                    raise
                return None  # A local caller's request may need no server's word.
        if known is None and token and demands_token:
            raise denied(f"ACL token not found. {_USE_A_TOKEN}")
        return Credentials(functools.partial(self._resolve_again, token), known) if known else None

    async def by_connection(self, token: str, connection: Connection) -> Credentials:
        """Let in a caller that has a certificate, or is local."""
        has_certificate = self.settings.is_mutual_tls and not connection.is_unix
        if not (connection.is_trusted or (has_certificate and self.settings.token is None)):
            try:
                self.check_caller(await self._identify(connection))
            except UnknownCallerError as error:
                raise denied(f"cannot tell who is calling: {error}. {_USE_A_TOKEN}") from None
            connection.is_trusted = True
        return Credentials(functools.partial(self._of_trusted, token))

    async def _resolve_again(self, token: str) -> Permissions:
        with _refusals():
            if permissions := await self.settings.tokens.resolve(token):
                return permissions
        raise denied("ACL token not found")

    async def _of_trusted(self, token: str) -> Permissions:
        with _refusals():
            return await self.settings.tokens.of_trusted(token)

    def check_caller(self, caller: Caller) -> None:
        if caller.is_task:
            raise denied("a task may not call the API without a token, such as its identity")
        if not _is_trusted(caller.uid) and self.gid not in caller.gids:
            group = (
                f" or a member of the group {self.settings.group}" if self.gid is not None else ""
            )
            raise denied(
                f"user {caller.uid} may not use this agent. Call as root or the agent's user{group}"
            )
        if caller.is_contained:
            raise denied(
                "the caller is in another pid or mount namespace, as in a container. "
                + _USE_A_TOKEN
            )

    async def _identify(self, connection: Connection) -> Caller:
        if connection.is_unix:
            with connection.plain_socket() as plain:
                return await trio.to_thread.run_sync(unix_caller, plain, limiter=self._unix_threads)
        uid, inode = tcp_owner(connection.socket)
        if self.gid is None and not _is_trusted(uid):
            return Caller(uid=uid, gids=frozenset())  # Not worth a search of every process.
        return await self._tcp_callers.find(uid, inode)

    def _is_ours(self, name: str, local_address: str) -> bool:
        allowed = {host.lower().removesuffix(".") for host in self.settings.allowed_hosts}
        own = ("localhost", *self.settings.addresses, local_address.removeprefix("::ffff:"))
        if name in allowed or name in own:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False


def given_token(headers: Headers) -> str:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    return (headers.get("x-nomad-token") or (bearer if scheme.lower() == "bearer" else "")).strip()


def is_same_token(given: str, token: str) -> bool:
    if not given:
        return False
    import hmac  # Late, since it loads OpenSSL.

    return hmac.compare_digest(given.encode("latin-1"), token.strip().encode())


def _is_trusted(uid: int) -> bool:
    return uid in (0, os.geteuid())


def needs_a_token() -> ApiError:
    return denied(f"this agent demands a token. {_USE_A_TOKEN}")


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except TokenError as error:
        raise denied(str(error)) from None
    except AclUnavailableError as error:
        fix = "Try again, or for this node's own routes use its operator.token."
        raise ApiError(503, f"{error}. {fix}") from None
