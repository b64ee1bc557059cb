"""The certificates with which a server is called."""

import contextlib
import functools
import os
import ssl
from typing import NoReturn

import attrs


class TlsError(Exception):
    """A certificate or a key cannot be loaded."""


@attrs.frozen(kw_only=True)
class TlsSettings:
    ca_file: str = ""  # With neither this nor `ca_path`, the host's authorities are trusted.
    ca_path: str = ""  # A folder of PEM files.
    cert_file: str = ""
    key_file: str = ""
    verify: bool = True
    server_name: str = ""  # What the certificate must hold, if not the address's host.


def load_tls(tls: TlsSettings) -> ssl.SSLContext:
    """Give the context, loaded anew if a file has changed, or raise `TlsError`. It blocks."""
    authorities = [tls.ca_file] if tls.ca_file else _files_in(tls.ca_path) if tls.ca_path else []
    files = [*authorities, *filter(None, (tls.cert_file, tls.key_file))]
    return _load(tls, tuple(authorities), tuple(map(_version_of, files)))


def _files_in(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            files = sorted(entry.path for entry in entries if entry.is_file())
    except OSError as error:
        raise TlsError(f"cannot read ca_path {folder}: {error.strerror}") from None
    if not files:
        raise TlsError(f"cannot use ca_path {folder}: it holds no file")
    return files


def _version_of(path: str) -> tuple[int, int]:
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
    except OSError as error:
        raise TlsError(f"cannot read {path}: {error.strerror}") from None
    return status.st_ino, status.st_ctime_ns


@functools.lru_cache(maxsize=8)
def _load(tls: TlsSettings, authorities: tuple[str, ...], _versions: object) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not tls.verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif not authorities:
        context.load_default_certs()
    for path in authorities:
        with contextlib.suppress(OSError):
            context.load_verify_locations(path)
            continue
        raise TlsError(f"cannot use {path}: it holds no certificate in PEM form")
    if bool(tls.cert_file) != bool(tls.key_file):
        raise TlsError("cannot use only one of cert_file and key_file: give both, or neither")

    def refuse_passphrase() -> NoReturn:  # Or OpenSSL would ask for one on the terminal.
        raise TlsError(f"cannot use {tls.key_file}: it is encrypted. Remove its passphrase")

    if tls.cert_file:
        try:
            context.load_cert_chain(tls.cert_file, tls.key_file, refuse_passphrase)
        except OSError:
            raise TlsError(
                f"cannot use {tls.cert_file} with {tls.key_file}: "
                "they are not a certificate and its private key in PEM form"
            ) from None
    return context
