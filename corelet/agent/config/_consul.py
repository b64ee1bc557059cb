"""The agent's `consul` block, over Consul's own environment variables. Nothing is dialled."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from corelet.agent.config import _values as read
from corelet.agent.config._files import Readers
from corelet.jobspec import hcl
from corelet.jobspec.hcl import HclError, Value

if TYPE_CHECKING:  # An agent that has no Consul never imports it.
    from corelet.consul import ConsulSettings
    from corelet.model import Identity

_Mistake = Callable[..., HclError]
_IDENTITIES = ("service_identity", "task_identity")


def _file(value: Value) -> str:
    return str(read.path(value) or "")


def _strings(value: Value) -> tuple[str, ...]:
    return tuple(filter(None, hcl.to_strings(value)))


def _secret(value: Value) -> str:
    """It raises nothing, since an error would show the line. `consul_settings` checks it."""
    return value.strip() if isinstance(value, str) else "\n"


def _only_default(value: Value) -> str:
    if (name := hcl.to_string(value)) not in ("", "default"):
        raise HclError("corelet has none of Consul Enterprise's features. Remove it.")
    return name


def _switch(value: Value) -> bool:
    """Read an environment variable as Go does."""
    if (text := str(value).lower()) not in ("1", "t", "true", "0", "f", "false"):
        raise hcl.mismatch("true or false", value)
    return text in ("1", "t", "true")


def _token_in_file(value: Value) -> str:
    try:
        return _secret(Path(str(value)).read_text(encoding="utf-8-sig", errors="replace"))
    except OSError as error:
        raise HclError(f"cannot read {value}: {error.strerror}.") from None


# Those that become a field of the same name.
_PLAIN: Readers = {
    **dict.fromkeys(("token", "auth"), _secret),
    **dict.fromkeys(("auto_advertise", "checks_use_advertise", "client_auto_join"), hcl.to_bool),
    **dict.fromkeys(("client_service_name", "client_http_check_name"), hcl.to_string),
    **dict.fromkeys(("server_service_name", "service_auth_method"), hcl.to_string),
    "task_auth_method": hcl.to_string,
    "client_failures_before_critical": read.count,
    "client_failures_before_warning": read.count,
    "tags": _strings,
}
_OF_IDENTITY: Readers = {
    "aud": _strings,
    "ttl": read.seconds,
    "env": hcl.to_bool,
    "file": hcl.to_bool,
}
_READERS: Readers = {
    **_PLAIN,
    **dict.fromkeys(("ssl", "verify_ssl"), hcl.to_bool),
    **dict.fromkeys(("ca_file", "cert_file", "key_file"), _file),
    **dict.fromkeys(("name", "namespace"), _only_default),
    "address": read.with_addresses,
    "timeout": read.seconds,
    **{f"{block}.{key}": reader for block in _IDENTITIES for key, reader in _OF_IDENTITY.items()},
}
CONSUL_SETTINGS: Readers = {f"consul.{key}": reader for key, reader in _READERS.items()}
# Unlike most of Nomad's switches, these can be turned off by a later file.
CONSUL_SWITCHES = frozenset(
    name for name, reader in CONSUL_SETTINGS.items() if reader is hcl.to_bool
)
# Of two variables for one setting, the first is used.
_VARIABLES: Mapping[str, tuple[str, Callable[[Value], object]]] = {
    "CONSUL_HTTP_ADDR": ("address", read.with_addresses),
    "CONSUL_HTTP_TOKEN_FILE": ("token", _token_in_file),
    "CONSUL_HTTP_TOKEN": ("token", _secret),
    "CONSUL_HTTP_AUTH": ("auth", _secret),
    "CONSUL_HTTP_SSL": ("ssl", _switch),
    "CONSUL_HTTP_SSL_VERIFY": ("verify_ssl", _switch),
    "CONSUL_CACERT": ("ca_file", _file),
    "CONSUL_CAPATH": ("ca_path", _file),
    "CONSUL_CLIENT_CERT": ("cert_file", _file),
    "CONSUL_CLIENT_KEY": ("key_file", _file),
    "CONSUL_TLS_SERVER_NAME": ("server_name", hcl.to_string),
    "CONSUL_NAMESPACE": ("namespace", _only_default),
}


def names_consul(values: Mapping[str, Any], blocks: Collection[str]) -> bool:
    """Whether Consul is to be used. A block that only turns things off is written to avoid it."""
    written = [values[name] for name in CONSUL_SETTINGS if name in values]
    is_in_block = "consul" in blocks and (not written or any(written))
    return is_in_block or bool(os.environ.get("CONSUL_HTTP_ADDR"))


def finds_servers(values: Mapping[str, Any], blocks: Collection[str]) -> bool:
    """Whether this is, as Nomad reads it, a client that asks Consul for its servers."""
    is_only_client = values.get("client.enabled") and not values.get("server.enabled")
    asks = values.get("consul.client_auto_join", True)
    return bool(is_only_client and asks and names_consul(values, blocks))


def consul_settings(
    values: Mapping[str, Any],
    blocks: Collection[str],
    mistake: _Mistake,
    without_effect: set[str],
    *,
    is_joined: bool,
) -> "ConsulSettings | None":
    if not names_consul(values, blocks):
        return None

    from corelet.consul import ConsulSettings
    from corelet.http_client import TlsSettings, parse_address

    written = {key: values.get(f"consul.{key}") for key in _READERS}
    given: dict[str, Any] = {
        key: value for key, value in written.items() if value or value is False
    }
    for variable, (key, reader) in _VARIABLES.items():
        if key not in given and (text := os.environ.get(variable)):
            try:
                given[key] = reader(text)
            except HclError as error:
                raise HclError(f"cannot use the variable {variable}: {error}") from None
    for key in (key for key in ("token", "auth") if not given.get(key, "").isprintable()):
        raise HclError(f"cannot use Consul's {key}: it must be one line of text.")
    if ("cert_file" in given) != ("key_file" in given):
        message = "cannot use only one of Consul's cert_file and key_file. Give both, or neither."
        raise mistake(message, "consul.cert_file", "consul.key_file")
    try:
        scheme = "https" if given.get("ssl") else "http"
        address = parse_address(given.get("address", "127.0.0.1:8500"), scheme=scheme)
    except ValueError as error:
        name = "consul.address" if written["address"] else "the variable CONSUL_HTTP_ADDR"
        shown = () if "@" in given["address"] else ("consul.address",)  # It may hold a password.
        raise mistake(f"cannot use {name}: {error}.", *shown) from None
    if given.get("ssl") and not address.socket_path:  # A token is never sent in clear by mistake.
        address = attrs.evolve(address, scheme="https")
    if values.get("corelet.register_consul_services"):
        without_effect.add("corelet.register_consul_services (Consul is configured)")
    identities = [block for block in _IDENTITIES if f"consul.{block}" in blocks]
    if is_joined:
        without_effect.update(f"consul.{block} (the servers decide)" for block in identities)
    of_tls = ("ca_file", "ca_path", "cert_file", "key_file", "server_name")
    tls = {key: given[key] for key in of_tls if key in given}
    fields = {key: given[key] for key in _PLAIN if key in given}
    fields |= {block: _identity(block, given, mistake) for block in identities if not is_joined}
    fields |= {"timeout_s": given["timeout"]} if "timeout" in given else {}
    verify = given.get("verify_ssl", True)
    return ConsulSettings(address=address, tls=TlsSettings(verify=verify, **tls), **fields)


def _identity(block: str, given: Mapping[str, Any], mistake: _Mistake) -> "Identity":
    from corelet.identity import CONSUL_DEFAULT

    for key in (f"{block}.env", f"{block}.file"):
        if given.get(key):
            message = (
                f"cannot use consul.{key}: a lone host shows a task only the identities that its "
                'job asks for. Set it in the task\'s identity block, with name = "consul_default".'
            )
            raise mistake(message, f"consul.{key}")
    return attrs.evolve(
        CONSUL_DEFAULT,
        audience=given.get(f"{block}.aud", CONSUL_DEFAULT.audience),
        ttl_ns=round(given.get(f"{block}.ttl", 0) * 1e9) or CONSUL_DEFAULT.ttl_ns,
    )
