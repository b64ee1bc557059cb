"""An artifact's source, in go-getter's syntax: `[git::]URL[//SUBDIR][?OPTION=...]`.

No message here quotes a source or an option's value, since either may hold a secret.
"""

import base64
import binascii
import posixpath
import re
from collections.abc import Mapping
from urllib.parse import SplitResult, unquote, unquote_plus, urlencode, urlsplit

import attrs

from corelet.model._problem import quote

_COMPRESSIONS = ("gz", "bz2", "xz", "zst")
# By the ending of a file's name, or the `archive` option: the container and the compression.
ARCHIVES = {
    "zip": ("zip", ""),
    "tar": ("tar", ""),
    **{f"tar.{compression}": ("tar", compression) for compression in _COMPRESSIONS},
    "tgz": ("tar", "gz"),
    "tbz2": ("tar", "bz2"),
    "txz": ("tar", "xz"),
    "tzst": ("tar", "zst"),
    **{compression: ("", compression) for compression in _COMPRESSIONS},
}

_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}  # By digits.
_HTTP_OPTIONS, _GIT_OPTIONS = ("archive", "checksum", "filename"), ("ref", "depth", "sshkey")
_FORCED = re.compile(r"([A-Za-z0-9]+)::(.*)", re.DOTALL)
_FORGE = re.compile(
    r"((?:github\.com|gitlab\.com|bitbucket\.org)/[^/]+/[^/]+?)(?:\.git)?(?:/(.*))?"
)
_SCP = re.compile(r"\w[\w.-]*@\w[\w.-]*:[\w/~.][^:]*", re.ASCII)
_HOST = re.compile(r"\w[\w.-]*|[0-9a-f:.]+")
_REF = re.compile(r"\w[\w./+@-]*")
_WHAT_WORKS = "give an http:// or https:// URL, or git:: and one of those or an ssh:// URL"


class SourceError(Exception):
    """A source cannot be used. The text says why, and what to do."""


@attrs.frozen
class Checksum:
    algorithm: str
    digits: str


@attrs.frozen(kw_only=True)
class HttpSource:
    """An artifact that is downloaded over HTTP, and perhaps unpacked."""

    url: str = attrs.field(repr=False)  # With its login and query.
    name: str  # Of the file.
    archive: str = ""  # A key of `ARCHIVES`.
    subdirectory: str = ""
    checksum: Checksum | None = None
    checksum_url: str = attrs.field(default="", repr=False)  # Of a list such as SHA256SUMS.


@attrs.frozen(kw_only=True)
class GitSource:
    url: str  # Without a password.
    login: str = attrs.field(default="", repr=False)  # USER:PASSWORD, for HTTP.
    ssh_key: bytes = attrs.field(default=b"", repr=False)
    ref: str = ""
    depth: int = 0
    subdirectory: str = ""


def parse_source(text: str, options: Mapping[str, str], mode: str) -> HttpSource | GitSource:
    getter, text = match.groups() if (match := _FORCED.fullmatch(text)) else ("", text)
    if getter not in ("", "git", "http", "https"):
        raise SourceError(f"corelet has no {quote(getter)} getter; {_WHAT_WORKS}")
    if re.search(r"[\0-\x1f\x7f]", text):
        raise SourceError("its source has a control character; remove it")
    address, _, query = text.partition("?")
    scheme, separator, rest = address.partition("://") if "://" in address else ("", "", address)
    rest, _, subdirectory = rest.partition("//")
    address = scheme + separator + rest
    if not scheme and (forge := _FORGE.fullmatch(address)):
        getter, address = "git", f"https://{forge[1]}.git"
        subdirectory = "/".join(filter(None, (forge[2], subdirectory)))
    if subdirectory.startswith("/") or ".." in subdirectory.split("/"):
        raise SourceError("the part after // leads out of the download; remove any ..")
    # Each stays as it was written: a signed URL does not survive being encoded again.
    pairs = [*filter(None, query.split("&")), *(urlencode([pair]) for pair in options.items())]
    if getter == "git" or (not getter and (scheme == "git" or _SCP.fullmatch(address))):
        return _git(address, subdirectory, pairs, mode)
    return _http(address, subdirectory, pairs, mode)


def redacted(source: str) -> str:
    """Gives a source that is safe to show: with no login or query, however they are written."""
    address, *query = re.split(r"[?#]", source, maxsplit=1)
    prefix = match[0] if (match := re.match(r"(\w+::)?\w+://", address)) else ""
    if "@" in "".join(query):  # The question mark may be part of a password.
        return f"{prefix}..."
    _, at, rest = address.removeprefix(prefix).rpartition("@")
    return f"{prefix}{'...@' * bool(at)}{rest}"[:200]


def parse_checksum(text: str) -> Checksum:
    named, _, digits = text.strip().lower().rpartition(":")
    algorithm = named or _ALGORITHMS.get(len(digits), "")
    if algorithm not in _ALGORITHMS.values():
        raise SourceError("its checksum must begin with md5:, sha1:, sha256:, sha512: or file:")
    length = next(length for length, name in _ALGORITHMS.items() if name == algorithm)
    if not re.fullmatch(rf"[0-9a-f]{{{length}}}", digits):
        raise SourceError(f"a checksum of type {algorithm} must have {length} hex digits")
    return Checksum(algorithm, digits)


def _http(address: str, subdirectory: str, pairs: list[str], mode: str) -> HttpSource:
    url = _split(address, ("http", "https"))
    own, others = _take(pairs, _HTTP_OPTIONS)
    name = own.get("filename") or posixpath.basename(unquote(url.path))
    archive = own.get("archive")
    if archive is None:
        endings = (ending for ending in ARCHIVES if url.path.endswith(f".{ending}"))
        archive = max(endings, key=len, default="")
    elif archive.lower() in ("", "false", "f", "0"):
        archive = ""
    elif archive not in ARCHIVES:
        raise SourceError('its archive option must be "false", or a type such as "zip" or "tar.gz"')
    container, compression = ARCHIVES.get(archive, ("", ""))
    if compression == "zst":
        raise SourceError(
            'corelet cannot unpack zstd; use another format, or set archive = "false"'
        )
    if not container and (subdirectory or mode == "dir"):
        what = "// and a subdirectory" if subdirectory else 'mode = "dir"'
        raise SourceError(f"only an archive or a git repository can have {what}; remove that")
    # As in Nomad, a URL with no path at all is saved under the destination's own name.
    needs_name = not container and mode != "file" and (url.path or name or archive)
    if needs_name and (name in ("", ".", "..") or {"/", "\0"} & {*name}):
        raise SourceError('its URL names no file; set the filename option, or mode = "file"')
    source = HttpSource(
        url=url._replace(query="&".join(others), fragment="").geturl(),
        name=name,
        archive=archive,
        subdirectory=subdirectory,
    )
    if (checksum := own.get("checksum", "")).startswith("file:"):
        listed_at = _split(checksum.removeprefix("file:"), ("http", "https"))
        return attrs.evolve(source, checksum_url=listed_at.geturl())
    return attrs.evolve(source, checksum=parse_checksum(checksum) if checksum else None)


def _git(address: str, subdirectory: str, pairs: list[str], mode: str) -> GitSource:
    own, others = _take(pairs, _GIT_OPTIONS)
    if others:
        name = others[0].partition("=")[0] if "=" in others[0] else ""
        raise SourceError(f"git has no option {quote(name)}; use {', '.join(_GIT_OPTIONS)}")
    if mode == "file":
        raise SourceError('a git repository is a directory; remove mode = "file"')
    login, ref, depth = "", own.get("ref", ""), own.get("depth") or "0"
    if not _SCP.fullmatch(address):
        url = _split(address, ("http", "https", "ssh", "git"))
        user, password = unquote(url.username or ""), unquote(url.password or "")
        if url.scheme in ("http", "https"):
            login = f"{user}:{password}" if user or password else ""
            url = url._replace(netloc=url.netloc.rpartition("@")[2])
        elif password or (user and not _REF.fullmatch(user)):
            raise SourceError("its URL may name only a plain user; give a key in the sshkey option")
        address = url.geturl()
    if ref and not _REF.fullmatch(ref):
        raise SourceError("its ref must be the name of a branch or a tag, or a commit")
    if not re.fullmatch(r"[0-9]{1,9}", depth):
        raise SourceError("its depth must be a whole number")
    try:
        key = base64.b64decode("".join(own.get("sshkey", "").replace(" ", "+").split()), None, True)
    except (binascii.Error, ValueError):
        raise SourceError("its sshkey must be in base64; use base64encode(file(...))") from None
    return GitSource(
        url=address, login=login, ssh_key=key, ref=ref, depth=int(depth), subdirectory=subdirectory
    )


def _split(address: str, schemes: tuple[str, ...]) -> SplitResult:
    try:
        url = urlsplit(address)
        is_valid = url.port != 0 and _HOST.fullmatch(url.hostname or "")
    except ValueError:
        is_valid = None
    scheme = match[1].lower() if (match := re.match(r"(\w+)://", address)) else ""
    if scheme not in schemes:
        what = f"from {scheme[:20]}://" if scheme else "a source with no scheme"
        raise SourceError(f"corelet does not fetch {what}; {_WHAT_WORKS}")
    if not is_valid:
        raise SourceError("its URL has no valid host and port; percent-encode any login in it")
    return url


def _take(pairs: list[str], names: tuple[str, ...]) -> tuple[dict[str, str], list[str]]:
    own, others = {}, []
    for pair in pairs:
        name, _, value = pair.partition("=")
        if name in names:
            own[name] = unquote_plus(value)
        else:
            others.append(pair)
    return own, others
