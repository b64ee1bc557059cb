"""Loads the node's certificates, and says what is wrong with them."""

import ssl
from pathlib import Path
from typing import NoReturn

from corelet.cluster.rpc._errors import CertificateError
from corelet.cluster.rpc._settings import RpcTls


def load_certificates(tls: RpcTls) -> ssl.SSLContext:
    """Make the TLS context for calling servers, or raise `CertificateError`. It blocks."""
    for option in ("ca_file", "cert_file", "key_file"):
        _check_readable(option, getattr(tls, option))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if tls.only_tls13:
        context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = tls.verify_server_hostname
    try:
        context.load_verify_locations(tls.ca_file)
    except OSError:
        raise CertificateError(
            f"cannot use tls.ca_file {tls.ca_file}: it holds no certificate in PEM form. "
            "Give the file of the authority that signed the servers' certificates."
        ) from None

    def refuse_passphrase() -> NoReturn:  # Or OpenSSL would ask for one on the terminal.
        raise CertificateError(
            f"cannot use tls.key_file {tls.key_file}: it is encrypted. Remove its passphrase."
        )

    try:
        context.load_cert_chain(tls.cert_file, tls.key_file, refuse_passphrase)
    except OSError as error:
        why = "they are not a certificate and a private key in PEM form"
        if getattr(error, "reason", "") in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            why = "the key is not that certificate's"
        raise CertificateError(
            f"cannot use tls.cert_file {tls.cert_file} with tls.key_file {tls.key_file}: {why}. "
            "Give the two files that `nomad tls cert create -client` makes."
        ) from None
    return context


def _check_readable(option: str, path: Path) -> None:
    try:
        path.open("rb").close()
    except OSError as error:
        raise CertificateError(
            f"cannot read tls.{option} {path}: {error.strerror}. "
            "Correct the path, or let the agent's user read the file."
        ) from None
