"""The agent's `vault` block. As in Nomad, `VAULT_ADDR` is not read."""

import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from corelet.agent.config import _values as read
from corelet.agent.config._files import Fields, Readers
from corelet.jobspec import hcl, names_in
from corelet.jobspec.hcl import HclError, Value, quote

if TYPE_CHECKING:  # An agent that has no Vault never imports it.
    from corelet.model import Identity
    from corelet.vault import VaultSettings

_IDENTITY = "vault.default_identity"
EXTRA_CLAIMS = f"{_IDENTITY}.extra_claims"


def _file(value: Value) -> str:
    return str(read.path(value) or "")


def _name(value: Value) -> str:
    if (name := hcl.to_string(value)) not in ("", "default"):
        raise HclError("an agent has only one Vault cluster. Remove this block, or its name.")
    return name


def _path(value: Value) -> str:
    text = hcl.to_string(value).strip("/")
    if not re.fullmatch(r"[!-~]*", text) or {".", ".."} & set(text.split("/")):
        raise hcl.mismatch('a path in Vault, such as "team/a"', value)
    return text


def _audience(value: Value) -> tuple[str, ...]:
    return tuple(filter(None, hcl.to_strings(value)))


_PLAIN: Fields = {
    "namespace": ("vault.namespace", _path),
    "auth_path": ("vault.jwt_auth_backend_path", _path),
    "role": ("vault.create_from_role", hcl.to_string),
}
_TLS: Fields = {
    **{name: (f"vault.{name}", _file) for name in ("ca_file", "ca_path", "cert_file", "key_file")},
    "server_name": ("vault.tls_server_name", hcl.to_string),
}
VAULT_SETTINGS: Readers = {
    **dict([*_PLAIN.values(), *_TLS.values()]),
    "vault.enabled": hcl.to_bool,
    "vault.name": _name,
    "vault.address": hcl.to_string,
    "vault.tls_skip_verify": hcl.to_bool,
    f"{_IDENTITY}.aud": _audience,
    f"{_IDENTITY}.ttl": read.seconds,
    f"{_IDENTITY}.env": hcl.to_bool,
    f"{_IDENTITY}.file": hcl.to_bool,
}


def vault_settings(
    values: Mapping[str, Any],
    mistake: Callable[..., HclError],
    without_effect: set[str],
    *,
    is_joined: bool,
) -> "VaultSettings | None":
    """Give the settings, or None if Vault is not enabled. No file is read, and nothing dialled."""
    given = [name for name in (*VAULT_SETTINGS, EXTRA_CLAIMS) if values.get(name)]
    if not values.get("vault.enabled"):
        without_effect.update(f"{name} (vault.enabled is not set)" for name in given)
        return None

    from corelet.http_client import TlsSettings, parse_address
    from corelet.vault import VaultSettings

    def fields(table: Fields) -> dict[str, Any]:
        return {field: values[name] for field, (name, _) in table.items() if name in given}

    if ("vault.cert_file" in given) != ("vault.key_file" in given):
        message = "cannot use only one of cert_file and key_file. Give both, or neither."
        raise mistake(message, "vault.cert_file", "vault.key_file")
    tls = TlsSettings(verify="vault.tls_skip_verify" not in given, **fields(_TLS))
    plain: dict[str, Any] = {"namespace": os.environ.get("VAULT_NAMESPACE", "")} | fields(_PLAIN)
    settings = VaultSettings(tls=tls, **plain)
    if "vault.address" in given:
        try:
            address = parse_address(values["vault.address"], scheme="https")
        except ValueError as error:
            raise mistake(f"cannot use vault.address: {error}.", "vault.address") from None
        settings = attrs.evolve(settings, address=address)
    if is_joined:
        of_identity = (name for name in given if name.startswith(_IDENTITY))
        without_effect.update(f"{name} (the servers decide)" for name in of_identity)
        return settings
    identity, claims = _default_identity(values, mistake), _extra_claims(values, mistake)
    return attrs.evolve(settings, default_identity=identity, extra_claims=claims)


def _default_identity(values: Mapping[str, Any], mistake: Callable[..., HclError]) -> "Identity":
    from corelet.identity import VAULT_DEFAULT

    for name in (f"{_IDENTITY}.env", f"{_IDENTITY}.file"):
        if values.get(name):
            message = (
                f"cannot use {name}: a lone host shows a task only the identities that its job "
                'asks for. Set it in the task\'s identity block, with name = "vault_default".'
            )
            raise mistake(message, name)
    return attrs.evolve(
        VAULT_DEFAULT,
        audience=values.get(f"{_IDENTITY}.aud") or VAULT_DEFAULT.audience,
        ttl_ns=round(values.get(f"{_IDENTITY}.ttl", 0) * 1e9) or VAULT_DEFAULT.ttl_ns,
    )


def _extra_claims(values: Mapping[str, Any], mistake: Callable[..., HclError]) -> dict[str, str]:
    from corelet.vault import CLAIM_VARIABLES

    claims = dict(values.get(EXTRA_CLAIMS, {}))
    for claim, text in claims.items():
        for name in (name for name in names_in(text) if name not in CLAIM_VARIABLES):
            message = (
                f"cannot fill in ${{{name}}} in the extra claim {quote(claim)}. "
                f"Use one of {', '.join(CLAIM_VARIABLES)}."
            )
            raise mistake(message, "vault.enabled")
    return claims
