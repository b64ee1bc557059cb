"""The settings for what the host gives to tasks: volumes, networks, the bridge and downloads."""

import ipaddress
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from corelet.agent.config import _values as read
from corelet.agent.config._files import Fields, Readers, convert, members
from corelet.hooks import ArtifactSettings, BridgeSettings, CniSettings
from corelet.jobspec import hcl
from corelet.jobspec.hcl import HclError, Located, Value, quote
from corelet.model import HostVolume
from corelet.runtime import DeclaredNetwork

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([kmgtp])(i?))?b?")


def _bridge_name(value: Value) -> str:
    if not re.fullmatch(r"\w[\w-]{0,14}|", name := hcl.to_string(value), re.ASCII):
        raise hcl.mismatch("a name of up to 15 letters, digits and dashes", value)
    return name


def _cidr(value: Value) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    text = hcl.to_string(value)
    try:
        return ipaddress.ip_network(text, strict=False) if text else None
    except ValueError:
        raise hcl.mismatch('a network such as "10.0.0.0/24"', value) from None


def _cni_path(value: Value) -> tuple[Path, ...]:
    return tuple(Path(folder).absolute() for folder in hcl.to_string(value).split(":") if folder)


def _bridge_subnet(value: Value) -> object:
    subnet = _cidr(value)
    if subnet and not (subnet.version == 4 and 8 <= subnet.prefixlen <= 30):
        raise hcl.mismatch("an IPv4 network from /8 to /30", value)
    return subnet


def _size(value: Value) -> int:
    if not (match := _SIZE.fullmatch(hcl.to_string(value).lower())):
        raise hcl.mismatch('a size such as "500MB" or "2GiB"', value)
    power = "kmgtp".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _existing_path(value: Value) -> object:
    path = read.absolute_path(value)
    if path is None or not path.exists():
        raise HclError(f"{quote(hcl.to_string(value))} does not exist. Make it first.")
    return path


_ARTIFACT: Fields = {
    "http_timeout_s": ("client.artifact.http_read_timeout", read.seconds),
    "http_max_bytes": ("client.artifact.http_max_size", _size),
    "git_timeout_s": ("client.artifact.git_timeout", read.seconds),
    "max_bytes": ("client.artifact.decompression_size_limit", _size),
    "max_files": ("client.artifact.decompression_file_count_limit", read.count),
    "variables": ("client.artifact.set_environment_variables", read.names),
}
HOST_SETTINGS: Readers = {
    "client.cni_path": _cni_path,
    "client.cni_config_dir": read.path,
    "client.bridge_network_name": _bridge_name,
    "client.bridge_network_subnet": _bridge_subnet,
    "client.bridge_network_hairpin_mode": hcl.to_bool,
    "client.bind_wildcard_default_host_network": hcl.to_bool,
    **dict(_ARTIFACT.values()),
}
NAMED_BLOCKS: Mapping[str, tuple[Callable[..., object], Readers, tuple[str, ...]]] = {
    # For each block: the class that it makes, its settings, and those of which one is required.
    "client.host_volume": (
        HostVolume,
        {"path": _existing_path, "read_only": hcl.to_bool},
        ("path",),
    ),
    "client.host_network": (
        DeclaredNetwork,
        {"cidr": _cidr, "interface": read.with_addresses, "reserved_ports": read.ports},
        ("cidr", "interface"),
    ),
}


def artifact_settings(values: Mapping[str, Any]) -> ArtifactSettings:
    """Read `client.artifact`. Unlike elsewhere, zero is not the default: it lifts the limit."""
    given = {field: values[name] for field, (name, _) in _ARTIFACT.items() if name in values}
    return ArtifactSettings(**given)


def bridge_settings(values: Mapping[str, Any]) -> BridgeSettings:
    default = BridgeSettings()
    return BridgeSettings(
        name=values.get("client.bridge_network_name") or default.name,
        subnet=values.get("client.bridge_network_subnet") or default.subnet,
        hairpin=values.get("client.bridge_network_hairpin_mode", False),
        maps_every_address=values.get("client.bind_wildcard_default_host_network", True),
        api_port=values.get("ports.http") or default.api_port,
    )


def cni_settings(values: Mapping[str, Any]) -> CniSettings:
    default = CniSettings()
    return CniSettings(
        path=values.get("client.cni_path") or default.path,
        config_dir=values.get("client.cni_config_dir") or default.config_dir,
    )


def read_named_blocks(name: str, blocks: Located) -> dict[str, object]:
    make, readers, needed = NAMED_BLOCKS[name]
    kind, found = name.removeprefix("client."), {}
    for label, block in members(kind, blocks):
        if label in readers and not isinstance(block.value, dict | list):
            raise HclError(f'{kind} needs a name. Write {kind} "NAME" {{ }}.', block.at)
        fields = {}
        for key, member in members(kind, block):
            if key not in readers:
                message = f"there is no setting {quote(key)} in {kind}."
                raise HclError(message, member.at, misspelt=key, known=readers)
            fields[key] = convert(key, readers[key], member)
        if not any(map(fields.get, needed)):
            message = f"cannot use {kind} {quote(label)} without {' or '.join(needed)}. Add it."
            raise HclError(message, block.at)
        found[label] = make(**fields)
    return found
