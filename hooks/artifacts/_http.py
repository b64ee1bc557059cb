"""Downloads over HTTP. This module is imported at the first one, and httpx with it."""

import contextlib
import functools
import gzip
import hashlib
import io
import logging
import posixpath
import re
import ssl
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import attrs
import httpx
import trio

from corelet.hooks.artifacts._netrc import read_logins
from corelet.hooks.artifacts._settings import FetchError, over_limit
from corelet.model import ARCHIVES, Checksum, HttpSource, SourceError, parse_checksum

_MAX_REDIRECTS = 10
_MAX_CHECKSUM_LIST_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 20
_TIMEOUT = httpx.Timeout(300, connect=30)  # For each read, not for the whole download.
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_MAX_PORT = 65535
_GZIP_MAGIC = b"\x1f\x8b"
_BSD_LINE = re.compile(r"\w+ \((?P<name>.*)\) ?= ?(?P<digits>\w+)")
_GNU_LINE = re.compile(r"(?P<digits>\w+)(?:\s+\*?(?P<name>.*))?")

for _name in ("httpx", "httpcore"):
    logging.getLogger(_name).setLevel(logging.WARNING)  # Below that they log whole URLs.


async def download_over_http(
    source: HttpSource,
    target: Path,
    *,
    headers: Mapping[str, str],
    insecure: bool,
    host_env: Mapping[str, str],
    max_bytes: int,
    on_progress: Callable[[int, int], None],
) -> None:
    """Fetch and verify a file. `on_progress` gets the bytes so far, and the total or else zero."""
    try:
        if not _has_header(headers, "authorization"):
            source = _with_logins(source, await trio.to_thread.run_sync(read_logins, host_env))
        async with await trio.to_thread.run_sync(_make_client, insecure) as client:
            checksum = source.checksum
            if source.checksum_url:
                checksum = await _listed_checksum(client, source, headers)
            async with _get(client, source.url, headers, home=source.url) as response:
                await _save(response, target, max_bytes, on_progress)
            if _is_encoded(response, headers):
                await trio.to_thread.run_sync(_decode, target, source, max_bytes)
    except httpx.ConnectError as error:
        raise _not_connected(error) from None
    # The texts of the rest may quote a URL or a header.
    except httpx.TimeoutException:
        raise FetchError("the server stopped answering", is_transient=True) from None
    except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.LocalProtocolError, UnicodeError):
        raise FetchError("its URL, a header or a redirect is not valid HTTP") from None
    except httpx.HTTPError as error:
        why = f"the connection broke ({type(error).__name__})"
        raise FetchError(why, is_transient=True) from None
    if checksum:
        await trio.to_thread.run_sync(_verify, target, checksum)


def _has_header(headers: Mapping[str, str], name: str) -> bool:
    return name in map(str.lower, headers)


def _with_logins(source: HttpSource, logins: Mapping[str, tuple[str, str]]) -> HttpSource:
    """Add logins to the URLs that the job names, so that a redirect cannot ask for another."""

    def with_login(text: str) -> str:
        url = httpx.URL(text)
        login = logins.get(url.netloc.decode()) or logins.get(url.host)
        if login is None or url.username:
            return text
        user, password = (quote(part, safe="") for part in login)
        return str(url.copy_with(username=user, password=password))

    url, checksum_url = with_login(source.url), source.checksum_url
    if checksum_url and httpx.URL(checksum_url).netloc != httpx.URL(url).netloc:
        checksum_url = with_login(checksum_url)
    return attrs.evolve(source, url=url, checksum_url=checksum_url)


def _make_client(insecure: bool) -> httpx.AsyncClient:
    # Most artifacts are compressed already. Some servers encode a reply whatever this says.
    headers = {"Accept-Encoding": "identity", "User-Agent": "corelet"}
    verify = not insecure and _tls_context()
    return httpx.AsyncClient(verify=verify, timeout=_TIMEOUT, headers=headers)


@functools.cache
def _tls_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # The default one is stricter than Nomad.
    context.load_default_certs()  # The host's authorities, not those that httpx ships.
    return context


def _not_connected(error: BaseException) -> FetchError:
    while earlier := error.__cause__ or error.__context__:
        error = earlier.exceptions[0] if isinstance(earlier, BaseExceptionGroup) else earlier
    if isinstance(error, ssl.SSLCertVerificationError):
        return FetchError(
            f"the server's certificate is not trusted ({error.verify_message}). "
            "Add its authority to this host's, or set insecure = true"
        )
    why = getattr(error, "strerror", None) or type(error).__name__
    return FetchError(f"there is no connection to the server ({why})", is_transient=True)


@contextlib.asynccontextmanager
async def _get(
    client: httpx.AsyncClient, text: str, headers: Mapping[str, str], *, home: str
) -> AsyncIterator[httpx.Response]:
    """Send a GET and follow redirects. The job's headers and login go only to `home`'s server."""
    url, own = httpx.URL(text), httpx.URL(home)
    for _ in range(_MAX_REDIRECTS + 1):
        is_same_server = (url.host, url.port) == (own.host, own.port)
        is_home = is_same_server and url.scheme in (own.scheme, "https")
        if url.port is not None and not 0 < url.port <= _MAX_PORT:
            raise FetchError(f"it redirects to a port that is not from 1 to {_MAX_PORT}")
        if is_home and not url.userinfo:
            url = url.copy_with(userinfo=own.userinfo)
        async with client.stream("GET", url, headers=headers if is_home else None) as response:
            if response.has_redirect_location:
                url = url.join(response.headers["location"])
                continue
            if (status := response.status_code) != 200:
                answer = f"{status} {httpx.codes.get_reason_phrase(status)}".strip()
                raise FetchError(
                    f"the server answered {answer}", is_transient=status in _TRANSIENT_STATUSES
                )
            yield response
            return
    raise FetchError(f"it redirects more than {_MAX_REDIRECTS} times")


async def _save(
    response: httpx.Response, target: Path, max_bytes: int, on_progress: Callable[[int, int], None]
) -> None:
    total, pending = int(response.headers.get("content-length", 0)), bytearray()
    async with await trio.open_file(target, "wb") as file:
        async for chunk in response.aiter_raw():
            if 0 < max_bytes < max(total, response.num_bytes_downloaded):
                raise over_limit(f"it is over {max_bytes} bytes", "http_max_size")
            on_progress(response.num_bytes_downloaded, total)
            pending += chunk
            if len(pending) >= _CHUNK_BYTES:
                await file.write(pending)
                pending.clear()
        await file.write(pending)


def _is_encoded(response: httpx.Response, headers: Mapping[str, str]) -> bool:
    """Whether to decode the reply. As in Go, not if the job asked for an encoding itself."""
    is_gzip = response.headers.get("content-encoding", "").lower() == "gzip"
    return is_gzip and not _has_header(headers, "accept-encoding")


def _decode(path: Path, source: HttpSource, max_bytes: int) -> None:
    """Undo `Content-Encoding: gzip`. Blocks."""
    names_gzip = source.name.endswith((".gz", ".tgz"))
    is_gzip_file = ARCHIVES[source.archive][1] == "gz" if source.archive else names_gzip
    decoded = path.with_name("decoded")
    with _reading_gzip(), gzip.open(path) as content, decoded.open("wb") as file:
        # Some servers label a gzip file so, though they have not compressed it again.
        if is_gzip_file and content.read(len(_GZIP_MAGIC)) != _GZIP_MAGIC:
            return
        content.rewind()
        while chunk := content.read(_CHUNK_BYTES):
            trio.from_thread.check_cancelled()
            if 0 < max_bytes < file.tell() + len(chunk):
                raise over_limit(f"it is over {max_bytes} bytes once decoded", "http_max_size")
            file.write(chunk)
    decoded.rename(path)


@contextlib.contextmanager
def _reading_gzip() -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise FetchError("the server's reply is not the sound gzip that it claims to be") from None


def _verify(path: Path, checksum: Checksum) -> None:
    digest = hashlib.new(checksum.algorithm, usedforsecurity=False)
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            trio.from_thread.check_cancelled()
            digest.update(chunk)
    if (found := digest.hexdigest()) != checksum.digits:
        raise FetchError(f"its {checksum.algorithm} checksum is {found}, not {checksum.digits}")


async def _listed_checksum(
    client: httpx.AsyncClient, source: HttpSource, headers: Mapping[str, str]
) -> Checksum:
    data, too_long = b"", FetchError(f"it is over {_MAX_CHECKSUM_LIST_BYTES} bytes")
    try:
        async with _get(client, source.checksum_url, headers, home=source.url) as response:
            async for chunk in response.aiter_raw():
                if len(data := data + chunk) > _MAX_CHECKSUM_LIST_BYTES:
                    raise too_long
        if _is_encoded(response, headers):
            with _reading_gzip(), gzip.open(io.BytesIO(data)) as content:
                data = content.read(_MAX_CHECKSUM_LIST_BYTES + 1)
            if len(data) > _MAX_CHECKSUM_LIST_BYTES:
                raise too_long
    except FetchError as error:
        why = f"for its checksum file, {error}"
        raise FetchError(why, is_transient=error.is_transient) from None
    name = posixpath.basename(unquote(urlsplit(source.url).path))
    for line in data.decode("utf-8-sig", errors="replace").splitlines():
        match = _BSD_LINE.fullmatch(line.strip()) or _GNU_LINE.fullmatch(line.strip())
        if match and posixpath.basename(match["name"] or name) == name:
            with contextlib.suppress(SourceError):
                return parse_checksum(match["digits"])
    raise FetchError("its checksum file has no line for it")
