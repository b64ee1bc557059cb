"""The requests of an HTTP check: the first, and the one that each redirect asks for. No I/O."""

from collections.abc import Callable
from urllib.parse import quote as escape
from urllib.parse import urljoin, urlsplit

import attrs

from corelet.addresses import host_and_port
from corelet.model import Check

MAX_REDIRECTS = 10

_URL_PUNCTUATION = "/?&=%:@!$'()*+,;[]"
_DEFAULT_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_REDIRECTS_WITH_BODY = (307, 308)
_BODY_HEADERS = ("Content-Encoding", "Content-Length", "Content-Type", "Transfer-Encoding")
_LOGIN_HEADERS = ("Authorization", "Cookie", "Proxy-Authorization", "X-Nomad-Token")


class ProbeError(Exception):
    """A check's answer cannot be used. The message quotes nothing of that answer."""


@attrs.frozen(kw_only=True)
class CheckRequest:
    scheme: str
    host: str
    port: int
    tls_server_name: str
    method: str
    target: str
    headers: dict[str, tuple[str, ...]]  # By names in title case.
    body: bytes

    def header_lines(self) -> list[tuple[bytes, bytes]]:
        return [
            (name.encode(), value.encode())
            for name, values in self.headers.items()
            for value in values
        ]


def filled_check(check: Check, fill: Callable[[str], str]) -> Check:
    """Fill in `${...}` in what a check sends."""
    return attrs.evolve(
        check,
        path=fill(check.path),
        body=fill(check.body),
        tls_server_name=fill(check.tls_server_name),
        grpc_service=fill(check.grpc_service),
        header={fill(name): tuple(map(fill, values)) for name, values in check.header.items()},
    )


def request_target(check: Check) -> str:
    return escape(f"/{check.path.removeprefix('/')}", _URL_PUNCTUATION)


def first_request(check: Check, host: str, port: int) -> CheckRequest:
    body = check.body.encode()
    headers: dict[str, tuple[str, ...]] = {
        "Host": (host_and_port(host, port),),
        "User-Agent": ("corelet",),
        "Connection": ("close",),
    }
    headers |= {"Content-Length": (str(len(body)),)} if body else {}
    headers |= {name.title(): values for name, values in check.header.items()}
    return CheckRequest(
        scheme=check.protocol or "http",
        host=host,
        port=port,
        tls_server_name=check.tls_server_name or host,
        method=check.method.upper() or "GET",
        target=request_target(check),
        headers=headers,
        body=body,
    )


def follow_redirect(request: CheckRequest, status: int, location: bytes) -> CheckRequest | None:
    """Give the request to make next, or None if this answer is the last."""
    if status not in _REDIRECTS or not location:
        return None
    base = f"{request.scheme}://{host_and_port(request.host, request.port)}{request.target}"
    try:
        url = urlsplit(urljoin(base, escape(location, _URL_PUNCTUATION + "#")))
        host, port = url.hostname, _DEFAULT_PORTS[url.scheme] if url.port is None else url.port
    except (ValueError, KeyError):
        host = None
    if not host or url.scheme not in _DEFAULT_PORTS:
        raise ProbeError(f"HTTP status {status} leads to no valid http or https address")

    target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    following = attrs.evolve(request, scheme=url.scheme, host=host, port=port, target=target)
    if status not in _REDIRECTS_WITH_BODY:
        method = "HEAD" if request.method == "HEAD" else "GET"
        following = attrs.evolve(_without(following, _BODY_HEADERS), method=method, body=b"")
    if host != request.host.lower():
        following = attrs.evolve(_without(following, _LOGIN_HEADERS), tls_server_name=host)
    if (host, port) != (request.host.lower(), request.port):
        # The task chose this address, and the caller is the agent. Marked as a browser would mark
        # it, the request is refused by an agent's API, which otherwise trusts the agent's user.
        moved = {"Host": (url.netloc.rpartition("@")[2],), "Sec-Fetch-Site": ("cross-site",)}
        following = attrs.evolve(following, headers=following.headers | moved)
    return following


def _without(request: CheckRequest, names: tuple[str, ...]) -> CheckRequest:
    kept = {name: values for name, values in request.headers.items() if name not in names}
    return attrs.evolve(request, headers=kept)
