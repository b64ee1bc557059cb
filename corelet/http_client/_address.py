"""Where a server listens."""

import re
from urllib.parse import urlsplit

import attrs

from corelet.addresses import host_and_port

_DEFAULT_PORTS = {"http": 80, "https": 443}


@attrs.frozen(kw_only=True)
class Address:
    scheme: str = "http"
    host: str = "localhost"
    port: int = 80
    prefix: str = ""  # Put before every path, for a server behind a proxy.
    socket_path: str = ""  # A Unix socket, which is dialled in place of the host.

    def __str__(self) -> str:
        if self.socket_path:
            return f"unix://{self.socket_path}"
        return f"{self.scheme}://{host_and_port(self.host, self.port)}{self.prefix}"


def parse_address(text: str, *, scheme: str = "http") -> Address:
    """Read `HOST:PORT`, which takes `scheme`, or an http, https or unix URL.

    The `ValueError` completes "cannot use the address: ", and does not quote it.
    """
    if text.startswith("unix:///") and "\0" not in text:
        return Address(socket_path=text.removeprefix("unix://"))
    try:
        url = urlsplit(text if "://" in text else f"{scheme}://{text}")
        port = url.port
    except ValueError:
        url, port = urlsplit(""), None
    if url.username is not None:
        raise ValueError("it holds a user's name. Give only the scheme, the host and the port")
    is_plain = re.fullmatch(r"[!-~]+", text) and not url.query and not url.fragment
    if url.scheme not in _DEFAULT_PORTS or not url.hostname or port == 0 or not is_plain:
        raise ValueError(
            "write it as HOST:PORT, http://HOST:PORT, https://HOST:PORT or unix:///PATH"
        )
    return Address(
        scheme=url.scheme,
        host=url.hostname,
        port=port or _DEFAULT_PORTS[url.scheme],
        prefix=url.path.rstrip("/"),
    )
