"""Calls Vault's HTTP API. The client has no token of its own: each call brings one."""

import contextlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from corelet.http_client import Address, HttpClient, HttpError, Reply, parse_address
from corelet.terminal import one_line
from corelet.vault._errors import (
    DeniedError,
    NoSecretError,
    RefusedError,
    UnavailableError,
    VaultError,
)
from corelet.vault._secret import Auth, secret_from_wire
from corelet.vault._settings import VaultSettings

TIMEOUT_S = 60.0  # Vault's own clients wait as long, since making a key or a login can be slow.
MAX_DETAIL_CHARS = 500

_TRY_AGAIN = (408, 412, 429)  # With 412 a standby says that it has not caught up.


class Vault:
    """One Vault cluster."""

    def __init__(self, settings: VaultSettings) -> None:
        self.settings = settings
        self._http = HttpClient(settings.address, settings.tls, name="Vault")

    async def call(
        self,
        method: str,
        path: str,
        *,
        token: str = "",
        namespace: str = "",
        params: Mapping[str, str] | None = None,
        body: Mapping[str, Any] | None = None,
        timeout_s: float = TIMEOUT_S,
    ) -> Mapping[str, Any]:
        """Give the JSON answer for a path under `/v1/`, or raise a `VaultError`."""
        given = {"X-Vault-Token": token, "X-Vault-Namespace": namespace}
        headers = {name: text for name, text in given.items() if text} | {"X-Vault-Request": "true"}
        if not all(text.isascii() and text.isprintable() for text in headers.values()):
            raise RefusedError("the namespace or the token is not printable ASCII")
        if {".", ".."} & set(path.split("/")):
            raise RefusedError('a path in Vault cannot have "." or ".." as a part')

        async def send(http: HttpClient) -> Reply:
            query = params or {}
            return await http.request(
                method, f"/v1/{path}", params=query, headers=headers, body=body, timeout_s=timeout_s
            )

        try:
            reply = await send(self._http)
            if reply.status == 307:  # From a standby that does not forward requests.
                active = HttpClient(self._active_node(reply), self.settings.tls, name="Vault")
                async with contextlib.aclosing(active):
                    reply = await send(active)
            if reply.status not in (200, 204):
                raise _error_of(reply, hidden=(token, str((body or {}).get("jwt", ""))))
            answer = reply.json() if reply.body else {}
        except HttpError as error:
            raise UnavailableError(str(error)) from None
        if not isinstance(answer, dict):
            raise UnavailableError("the answer is not in Vault's form")
        return answer

    async def log_in(self, jwt: str, *, role: str, namespace: str) -> Auth:
        """Exchange a workload identity for a token. A blank role is the auth method's default."""
        path, body = f"auth/{self.settings.auth_path}/login", {"jwt": jwt, "role": role}
        auth = secret_from_wire(await self.call("PUT", path, namespace=namespace, body=body)).auth
        if auth is None or not auth.client_token:
            raise RefusedError("Vault gave no token, as when it asks for a second factor")
        return auth

    async def aclose(self) -> None:
        await self._http.aclose()

    def _active_node(self, redirect: Reply) -> Address:
        """Give the address that a redirect names, unless the token would lose its TLS there."""
        schemes = ("https",) if self.settings.address.scheme == "https" else ("http", "https")
        with contextlib.suppress(ValueError):
            url = urlsplit(redirect.headers.get("location", ""))
            if url.scheme in schemes:
                return parse_address(f"{url.scheme}://{url.netloc}")
        raise UnavailableError(
            f"Vault's api_addr, to which it redirects, is not an {' or '.join(schemes)} address"
        )


def _error_of(reply: Reply, hidden: tuple[str, ...]) -> VaultError:
    status, detail = reply.status, _detail_of(reply)
    for secret in filter(None, hidden):
        detail = detail.replace(secret, "...")
    detail = one_line(" ".join(detail.split()))[:MAX_DETAIL_CHARS]
    if status == 503 and "is sealed" in detail:
        return UnavailableError("Vault is sealed", status=status)
    if status == 403:
        detail = "" if detail.endswith("permission denied") else detail
        return DeniedError("permission denied", status=status, detail=detail)
    if status == 404:
        return NoSecretError("nothing is at that path", status=status, detail=detail)
    kind = RefusedError if 400 <= status < 500 and status not in _TRY_AGAIN else UnavailableError
    return kind(f"Vault answered with status {status}", status=status, detail=detail)


def _detail_of(reply: Reply) -> str:
    """Give the errors that Vault lists. A proxy's page of HTML has none."""
    try:
        return "; ".join(reply.json()["errors"])
    except (HttpError, KeyError, TypeError):
        return ""
