"""Readers for the kinds of value in a configuration. Each raises `HclError` with no position."""

import contextlib
import grp
import ipaddress
import re
from pathlib import Path

from corelet.cgroupslib import CpuSet
from corelet.jobspec import hcl
from corelet.jobspec.hcl import HclError, Value

LOG_LEVELS = ("trace", "debug", "info", "warn", "error", "off")
_LAST_PORT = 65535
_MOST_PIDS = 2**22  # The kernel refuses a higher limit.
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?", re.ASCII)


def count(value: Value) -> int:
    return _between(0, 2**53, hcl.to_int(value))


def pids(value: Value) -> int:
    return _between(0, _MOST_PIDS, hcl.to_int(value))


def realtime_priority(value: Value) -> int:
    return _between(0, 99, count(value))


def port(value: Value) -> int:
    return _between(0, _LAST_PORT, hcl.to_int(value))


def percent(value: Value) -> float:
    if not 0 <= (number := hcl.to_number(value)) <= 100:
        raise HclError(f"expected a percentage from 0 to 100, but found {float(number):g}.")
    return float(number)


def seconds(value: Value) -> float:
    if not isinstance(value, str) or (nanoseconds := hcl.to_duration(value)) < 0:
        raise hcl.mismatch('a duration such as "30s" or "1h30m"', value)
    return nanoseconds / 1e9


def names(value: Value) -> frozenset[str]:
    return frozenset(filter(None, map(str.strip, hcl.to_string(value).split(","))))


def ports(value: Value) -> frozenset[int]:
    found: set[int] = set()
    for part in names(value):
        first, is_range, last = (text.strip() for text in part.partition("-"))
        low, high = port(first), port(last if is_range else first)
        if low > high:
            raise HclError(f"the range {hcl.quote(part)} runs backwards. Write the low end first.")
        found.update(range(low, high + 1))
    return frozenset(found)


def cpus(value: Value) -> CpuSet:
    try:
        return CpuSet.parse(hcl.to_string(value).replace(" ", ""))
    except ValueError as error:
        raise HclError(str(error)) from None


def log_level(value: Value) -> str:
    level = hcl.to_string(value).lower()
    if level and level not in LOG_LEVELS:
        raise hcl.mismatch(f"one of {', '.join(LOG_LEVELS)}", value)
    return level


def isolation(value: Value) -> str:
    level = hcl.to_string(value)
    if level not in ("cpuset", "host"):
        raise hcl.mismatch('"cpuset" or "host"', value)
    return level


def path(value: Value) -> Path | None:
    text = hcl.to_string(value)
    return Path(text).absolute() if text else None


def absolute_path(value: Value) -> Path | None:
    if hcl.to_string(value)[:1] not in ("", "/"):
        raise hcl.mismatch('an absolute path, which begins with "/"', value)
    return path(value)


def log_file(value: Value) -> Path | None:
    """Read a file's path. One that ends in a slash is a folder, for a file with Nomad's name."""
    text = hcl.to_string(value)
    return path(f"{text}nomad.log" if text.endswith("/") else text)


def ip_address(value: Value) -> str:
    text = with_addresses(value)
    try:
        return text and str(ipaddress.ip_address("127.0.0.1" if text == "localhost" else text))
    except ValueError:
        raise hcl.mismatch('one IP address, such as "127.0.0.1"', value) from None


def ip_addresses(value: Value) -> tuple[str, ...]:
    return tuple(map(ip_address, with_addresses(value).split()))


def host_and_port(value: Value) -> str:
    text = with_addresses(value)
    if text.count(":") > 1 and not text.startswith("["):
        return f"[{ip_address(text)}]"
    found = _HOST_AND_PORT.fullmatch(text)
    if text and not found:
        raise hcl.mismatch('a host or an address, with or without ":PORT"', value)
    if found and found[2]:
        port(found[2])
    return text


def hosts(value: Value) -> frozenset[str]:
    return frozenset(hcl.to_strings(value))


def servers(value: Value) -> tuple[str, ...]:
    addresses = tuple(map(with_addresses, hcl.to_strings(value)))
    try:
        for text in addresses:
            _server_address(text)
    except ValueError as error:
        raise HclError(str(error)) from None
    return addresses


def server_urls(value: Value) -> tuple[str, ...]:
    return tuple(map(_server_url, hcl.to_strings(value)))


def oldest_tls(value: Value) -> str:
    if (version := hcl.to_string(value)) not in ("", "tls12", "tls13"):
        raise HclError('corelet takes TLS 1.2 and later. Write "tls12" or "tls13".')
    return version


def group_id(value: Value) -> int:
    name = hcl.to_string(value)
    try:
        return count(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        raise HclError(f"this host has no group {hcl.quote(name)}. Make it first.") from None


def _server_url(text: str) -> str:
    with contextlib.suppress(ValueError):
        if found := re.fullmatch(r"(https?)://([^/]+:[0-9]+)/?", text):
            return f"{found[1]}://{_server_address(found[2])}"
    raise HclError(
        f"cannot read {hcl.quote(text)} as the address of a server's HTTP API: write a scheme, a "
        'host and a port, like "https://10.0.0.5:4646"'
    )


def _server_address(text: str) -> str:
    from corelet.cluster.rpc import parse_address  # A lone host never imports the cluster's part.

    return str(parse_address(text))


def with_addresses(value: Value) -> str:
    """Read text, and fill in any address template in it from this host's interfaces."""
    if "{{" not in (text := hcl.to_string(value)):
        return text
    from corelet.gotemplate.sockaddr import AddressTemplateError, render_addresses  # It is slow.

    try:
        filled = render_addresses(text).strip()
    except AddressTemplateError as error:
        raise HclError(f"{error}.") from None
    if not filled:  # Blank would mean the default, which is another address than was meant.
        raise HclError("its template matches no interface or address of this host.")
    return filled


def _between(low: int, high: int, number: int) -> int:
    if not low <= number <= high:
        raise HclError(f"expected a number from {low} to {high}, but found {number}.")
    return number
