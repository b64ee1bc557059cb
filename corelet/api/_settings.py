"""Where the API listens, who may call it, and its limits."""

import grp
import ipaddress
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from corelet.api._http import MAX_BODY_BYTES
from corelet.api._tokens import NoTokens, Tokens
from corelet.model import quote

if TYPE_CHECKING:
    import ssl


class ApiStartError(Exception):
    """The API cannot be served with these settings."""


@attrs.frozen(kw_only=True)
class TlsSettings:
    """The API's certificate, and whether callers must have one too."""

    cert_file: Path
    key_file: Path
    ca_file: Path | None = None
    verify_https_client: bool = False
    only_tls13: bool = False


@attrs.frozen(kw_only=True)
class ApiLimits:
    """The sizes, counts and deadlines that callers are held to."""

    body_bytes: int = MAX_BODY_BYTES
    anonymous_body_bytes: int = 64 << 10  # Enough to log in with.
    snapshot_bytes: int = 256 << 20  # For a caller who may restore one.
    header_bytes: int = 64 << 10
    message_bytes: int = 1 << 20  # Of one websocket message.
    connections: int = 512  # For each listener, so TCP callers cannot fill the Unix socket's.
    task_connections: int = 128  # For each task's own socket.
    connections_per_address: int = 0  # Over TCP. 0 is no limit.
    admission_s: float = 10  # From connecting until the first request has been let in.
    handshake_s: float = 0  # If set, it is `admission_s` for a connection with TLS.
    body_s: float = 60
    idle_s: float = 120  # Between requests, and until the next one's headers are complete.
    stalled_s: float = 600  # For a caller that has stopped reading.


@attrs.frozen(kw_only=True)
class ApiSettings:
    """Everything that `serve_api` takes from the agent's configuration."""

    address: str = "127.0.0.1"
    other_addresses: tuple[str, ...] = ()  # Each with the same port.
    port: int = 4646  # Zero for any free one.
    socket_path: Path | None = None
    group: str | None = None  # A name or a number.
    token: str | None = attrs.field(default=None, repr=False)  # Set when ACLs are on.
    # With ACLs off, it lets in a caller whose socket does not.
    operator_token: str = attrs.field(default="", repr=False)
    tokens: Tokens = NoTokens()
    # While it says yes, a local caller may bootstrap the ACLs over TCP with no token.
    is_new_host: Callable[[], bool] = lambda: False
    tls: TlsSettings | None = None
    allowed_hosts: frozenset[str] = frozenset()
    own_names: frozenset[str] = frozenset()  # Allowed as Host to callers with a valid token.
    limits: ApiLimits = ApiLimits()

    @property
    def is_mutual_tls(self) -> bool:
        return self.tls is not None and self.tls.verify_https_client

    @property
    def addresses(self) -> list[str]:
        """Those to listen on: none twice, and none that a wildcard covers."""
        given = dict.fromkeys((self.address, *self.other_addresses))
        wildcards = {one: "::" if ":" in one else "0.0.0.0" for one in given}
        return [one for one, wide in wildcards.items() if one == wide or wide not in given]

    def check(self) -> None:
        for address in (self.address, *self.other_addresses):
            try:
                ipaddress.ip_address(address)
            except ValueError:
                raise ApiStartError(
                    f"cannot listen on {quote(address)}: write an IP address, such as 127.0.0.1"
                ) from None
        if self.token is not None and not self.token.strip():
            raise ApiStartError(
                "cannot use an empty operator token: delete its file to have a new one made"
            )


def find_group(group: str | None) -> int | None:
    if not group:
        return None
    try:
        return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        raise ApiStartError(
            f"cannot open the API to the group {quote(group)}: there is none. Create it first."
        ) from None


def load_certificates(tls: TlsSettings) -> "ssl.SSLContext":
    import ssl  # Late, since it loads OpenSSL.

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # No authority is trusted but the one named.
    context.minimum_version = ssl.TLSVersion.TLSv1_3 if tls.only_tls13 else ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["http/1.1"])
    what = f"the certificate {tls.cert_file} with the key {tls.key_file}"
    try:
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")  # Never prompt.
        if tls.verify_https_client:
            if tls.ca_file is None:
                raise ApiStartError("cannot verify clients' certificates: set ca_file as well")
            what = f"the authority {tls.ca_file}"
            context.load_verify_locations(tls.ca_file)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise ApiStartError(
            f"cannot load {what}: {error.strerror}. Give readable, unencrypted PEM files."
        ) from None
    return context
