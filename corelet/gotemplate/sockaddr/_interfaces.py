"""The addresses of the host's network interfaces."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import ifaddr

_SIOCGIFFLAGS = 0x8913
# The kernel's bits, in the order in which Go prints them.
_FLAGS = {
    "up": 0x1,
    "broadcast": 0x2,
    "loopback": 0x8,
    "pointtopoint": 0x10,
    "multicast": 0x1000,
    "running": 0x40,
}


class InterfaceAddress(NamedTuple):
    """One address of one interface."""

    name: str
    address: ipaddress.IPv4Interface | ipaddress.IPv6Interface
    flags: tuple[str, ...] = ()
    is_default: bool = False  # The interface has the default route.


def list_addresses() -> list[InterfaceAddress]:
    """List the addresses in the kernel's order of interfaces. Blocks, and raises `OSError`."""
    default, found = _default_interface(), []
    indexes = {name: index for index, name in socket.if_nameindex()}
    for adapter in ifaddr.get_adapters():
        name = adapter.name.partition(":")[0]  # An address may have a label, such as eth0:1.
        with contextlib.suppress(OSError):  # The interface has just gone.
            flags = _flags_of(name)
            for ip in adapter.ips:
                text = ip.ip if isinstance(ip.ip, str) else ip.ip[0]
                address = ipaddress.ip_interface(f"{text}/{ip.network_prefix}")
                found.append(InterfaceAddress(name, address, flags, name == default))
    return sorted(found, key=lambda one: (indexes.get(one.name, 0), one.address.version))


def _flags_of(name: str) -> tuple[str, ...]:
    with socket.socket(socket.AF_UNIX) as any_socket:
        request = struct.pack("16s24x", name.encode(errors="surrogateescape"))
        [bits] = struct.unpack_from("H", fcntl.ioctl(any_socket, _SIOCGIFFLAGS, request), 16)
    return tuple(flag for flag, bit in _FLAGS.items() if bits & bit)


def _default_interface() -> str:
    """Give the interface of the best default route, for IPv6 only if IPv4 has none."""
    routes = [(4, int(row[6]), row[0]) for row in _rows("route") if row[7] == "00000000"]
    routes += [(6, int(row[5], 16), row[9]) for row in _rows("ipv6_route") if row[1] == "00"]
    # A route that rejects its packets is listed with one of these two names.
    return min((route for route in routes if route[2] not in ("*", "lo")), default=(0, 0, ""))[2]


def _rows(table: str) -> Iterator[list[str]]:
    with contextlib.suppress(FileNotFoundError):
        text = Path("/proc/thread-self/net", table).read_text(errors="surrogateescape")
        yield from map(str.split, text.splitlines())
