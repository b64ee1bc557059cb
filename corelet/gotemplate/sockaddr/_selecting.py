"""Filters, sorts and reads lists of addresses. A list that is piped in is the last argument."""

import ipaddress
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from gotpl.funcs.sprig import text_func_map
from gotpl.runtime.results import unwrap_function_result

from corelet.gotemplate.sockaddr._interfaces import InterfaceAddress
from corelet.gotemplate.sockaddr._ranges import BY_RFC, NOT_FORWARDABLE

T = TypeVar("T")
Addresses = Sequence[InterfaceAddress]
_Test = Callable[[InterfaceAddress], bool]

_regex_match: Callable[..., Any] = text_func_map()["mustRegexMatch"]


class ArgumentError(Exception):
    """An argument cannot be used. The text does not quote it, as it could come from a secret."""


def _pick(table: Mapping[str, T], name: str, what: str) -> T:
    if (found := table.get(name.strip().lower())) is None:
        raise ArgumentError(f"it names an unknown {what}; write one of: {', '.join(table)}")
    return found


def _is_within(one: InterfaceAddress, networks: Iterable[Any]) -> bool:
    own = one.address.network
    return any(own.version == network.version and own.subnet_of(network) for network in networks)


def text_of(one: InterfaceAddress) -> str:
    return str(one.address.ip if one.address.network.num_addresses == 1 else one.address)


def _usable(one: InterfaceAddress, end: int) -> object:
    network = one.address.network
    has_broadcast = network.version == 4 and network.prefixlen < 31
    return network[(1 if end == 0 else -2) if has_broadcast else end]


_ATTRIBUTES: Mapping[str, Callable[[InterfaceAddress], object]] = {
    "address": lambda one: one.address.ip,
    "name": lambda one: one.name,
    "flags": lambda one: "|".join(one.flags) or "0",
    "string": text_of,
    "type": lambda one: f"IPv{one.address.version}",
    "host": lambda one: one.address.ip,
    "port": lambda _: 0,
    "network": lambda one: one.address.network[0],
    "netmask": lambda one: one.address.netmask,
    "mask_bits": lambda one: one.address.network.prefixlen,
    "size": lambda one: one.address.network.num_addresses,
    "first_usable": lambda one: _usable(one, 0),
    "last_usable": lambda one: _usable(one, -1),
    "broadcast": lambda one: one.address.network[-1] if one.address.version == 4 else None,
    "binary": lambda one: f"{int(one.address):0{one.address.max_prefixlen}b}",
    "hex": lambda one: one.address.packed.hex(),
    "octets": lambda one: " ".join(map(str, one.address.packed)),
    "uint32": lambda one: int(one.address) if one.address.version == 4 else None,
    "uint128": lambda one: int(one.address) if one.address.version == 6 else None,
}


def attribute(name: str, given: InterfaceAddress | Addresses) -> str:
    """Read an attribute of an address, or of the first in a list."""
    read = _pick(_ATTRIBUTES, name, "attribute")
    if not given:
        return ""
    if (value := read(given if isinstance(given, InterfaceAddress) else given[0])) is None:
        raise ArgumentError('this type of address lacks that attribute; add include "type" first')
    return str(value)


def join(name: str, separator: str, addresses: Addresses) -> str:
    return separator.join(attribute(name, one) for one in addresses)


def _is_global_unicast(one: InterfaceAddress) -> bool:
    ip = one.address.ip
    is_special = ip.is_unspecified or ip.is_loopback or ip.is_multicast or ip.is_link_local
    return not is_special and str(ip) != "255.255.255.255"


def _in_ranges(*ranges: str) -> _Test:
    networks = list(map(ipaddress.ip_network, ranges))
    return lambda one: any(one.address.ip in network for network in networks)


_INTERFACE_FLAGS: Mapping[str, _Test] = {
    "up": lambda one: "up" in one.flags,
    "down": lambda one: "up" not in one.flags,
    "broadcast": lambda one: "broadcast" in one.flags,
    "loopback": lambda one: "loopback" in one.flags,
    "multicast": lambda one: "multicast" in one.flags,
    "point-to-point": lambda one: "pointtopoint" in one.flags,
}
_ADDRESS_FLAGS: Mapping[str, _Test] = {
    "forwardable": lambda one: not _is_within(one, NOT_FORWARDABLE),
    "global unicast": _is_global_unicast,
    "link-local unicast": lambda one: one.address.ip.is_link_local,
    "link-local multicast": _in_ranges("224.0.0.0/24", "ff02::/16", "ff12::/16"),
    "interface-local multicast": _in_ranges("ff01::/16", "ff11::/16"),
    "loopback": lambda one: one.address.ip.is_loopback,
    "multicast": lambda one: one.address.ip.is_multicast,
    "unspecified": lambda one: one.address.ip.is_unspecified,
}


def _by_flags(text: str) -> _Test:
    """As in go-sockaddr: all the flags of the interface, or else any flag of the address."""
    names = [name.strip() for name in text.lower().split("|")]
    for name in names:
        _pick({**_INTERFACE_FLAGS, **_ADDRESS_FLAGS}, name, "flag")
    of_interface = [_INTERFACE_FLAGS[name] for name in names if name in _INTERFACE_FLAGS]
    of_address = [_ADDRESS_FLAGS[name] for name in names if name in _ADDRESS_FLAGS]
    return lambda one: (
        (bool(of_interface) and all(test(one) for test in of_interface))
        or any(test(one) for test in of_address)
    )


def _by_pattern(name: str) -> Callable[[str], _Test]:
    def matches(pattern: str, one: InterfaceAddress) -> bool:
        try:
            return unwrap_function_result(_regex_match(pattern, attribute(name, one))) is True
        except Exception:
            raise ArgumentError("its regular expression is not valid") from None

    return lambda pattern: lambda one: matches(pattern, one)


def _by_network(text: str) -> _Test:
    try:
        network = ipaddress.ip_network(text.strip(), strict=False)
    except ValueError:
        raise ArgumentError('write a network as "10.0.0.0/8"') from None
    return lambda one: _is_within(one, [network])


def _by_rfc(number: str) -> _Test:
    networks = _pick(BY_RFC, number, "RFC")
    return lambda one: _is_within(one, networks)


def _by_size(text: str) -> _Test:
    bits = _whole(text)
    return lambda one: one.address.network.prefixlen == bits


def _by_type(text: str) -> _Test:
    table = {"ip": (4, 6), "ipv4": (4,), "ipv6": (6,), "unix": ()}
    versions = {version for name in text.split("|") for version in _pick(table, name, "type")}
    return lambda one: one.address.version in versions


_SELECTORS: Mapping[str, Callable[[str], _Test]] = {
    "address": _by_pattern("string"),
    "name": _by_pattern("name"),
    "port": _by_pattern("port"),
    "flag": _by_flags,
    "flags": _by_flags,
    "network": _by_network,
    "rfc": _by_rfc,
    "rfcs": _by_rfc,
    "size": _by_size,
    "type": _by_type,
}


def include(selector: str, text: str, addresses: Addresses) -> Addresses:
    """Of several networks or RFCs, the addresses of the first come first."""
    make = _pick(_SELECTORS, selector, "selector")
    tests = list(map(make, text.split("|") if make in (_by_network, _by_rfc) else [text]))
    return list(dict.fromkeys(one for test in tests for one in addresses if test(one)))


def exclude(selector: str, text: str, addresses: Addresses) -> Addresses:
    matching = set(include(selector, text, addresses))
    return [one for one in addresses if one not in matching]


_ORDERS: Mapping[str, Callable[[InterfaceAddress], Any]] = {
    "address": lambda one: (one.address.version, int(one.address)),
    "default": lambda one: not one.is_default,
    "name": lambda one: one.name,
    "port": lambda _: 0,
    "private": lambda one: not _is_within(one, BY_RFC["6890"]),
    "size": lambda one: (one.address.version, one.address.network.prefixlen),
    "type": lambda one: one.address.version,
}


def sort(orders: str, addresses: Addresses) -> Addresses:
    for order in map(str.strip, reversed(orders.split(","))):
        key = _pick(_ORDERS, order.lstrip("+-"), "order")
        addresses = sorted(addresses, key=key, reverse=order.startswith("-"))
    return addresses


def unique(name: str, addresses: Addresses) -> Addresses:
    """Drop each address that repeats the one before it."""
    key = _pick({"address": text_of, "name": _ATTRIBUTES["name"]}, name, "attribute")
    return [next(equal) for _, equal in itertools.groupby(addresses, key)]


def limit(count: int | str, addresses: Addresses) -> Addresses:
    if _whole(count) < 0:
        raise ArgumentError("its count is below zero")
    return addresses[: _whole(count)]


def offset(count: int | str, addresses: Addresses) -> Addresses:
    if abs(_whole(count)) > len(addresses):
        raise ArgumentError(f"there are only {len(addresses)} addresses")
    return addresses[_whole(count) :]


def _add(address: Any, number: int) -> tuple[int, int]:
    return (int(address) + number) % 2**address.max_prefixlen, address.network.prefixlen


def _add_to_network(address: Any, number: int) -> tuple[int, int]:
    network = address.network
    return int(network[number % network.num_addresses]), network.prefixlen


def _mask(address: Any, bits: int) -> tuple[int, int]:
    if not 0 <= bits <= address.max_prefixlen:
        raise ArgumentError(f"a mask has from 0 to {address.max_prefixlen} bits")
    dropped = address.max_prefixlen - bits
    return int(address) >> dropped << dropped, min(bits, address.network.prefixlen)


def math(operation: str, value: str, addresses: Addresses) -> Addresses:
    table = {"address": _add, "network": _add_to_network, "mask": _mask}
    apply, number = _pick(table, operation, "operation"), _whole(value)
    if apply is not _mask and not str(value).startswith(("+", "-")):
        raise ArgumentError('its number needs a sign, as in "+1"')
    return [
        one._replace(address=type(one.address)(apply(one.address, number))) for one in addresses
    ]


def _whole(value: int | str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,40}", str(value)):
        raise ArgumentError("it needs a whole number")
    return int(value)
