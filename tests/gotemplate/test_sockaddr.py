import ipaddress

import pytest

from corelet.gotemplate.sockaddr import AddressTemplateError, render_addresses
from corelet.gotemplate.sockaddr._interfaces import InterfaceAddress

UP = ("up", "broadcast", "multicast", "running")
HOST = [
    InterfaceAddress(name, ipaddress.ip_interface(address), flags, is_default=name == "eth1")
    for name, address, flags in [
        ("lo", "127.0.0.1/8", ("up", "loopback", "running")),
        ("lo", "::1/128", ("up", "loopback", "running")),
        ("eth0", "10.1.2.3/16", UP),
        ("eth0", "fe80::1/64", UP),
        ("eth1", "192.168.5.9/24", UP),
        ("eth1", "93.184.216.34/29", UP),
        ("eth1", "fd00::9/64", UP),
        ("docker0", "172.17.0.1/16", ("broadcast", "multicast")),
    ]
]
LISTED = 'join "address" " "'


@pytest.mark.parametrize(
    ("pipeline", "text"),
    [
        ("GetPrivateIP", "192.168.5.9"),
        ("GetPublicIP", "93.184.216.34"),
        ("GetPrivateIPs", "10.1.2.3 172.17.0.1 192.168.5.9 fd00::9"),
        ("GetPublicIPs", "93.184.216.34"),
        ('GetInterfaceIP "eth0"', "10.1.2.3"),
        ('GetInterfaceIP "^dock"', "172.17.0.1"),
        ('GetInterfaceIP "nosuch"', ""),
        ('GetInterfaceIP "lo"', ""),
        ('GetInterfaceIPs "eth0"', "10.1.2.3 fe80::1"),
        (f"GetPrivateInterfaces | {LISTED}", "192.168.5.9 fd00::9 10.1.2.3"),
        ('GetDefaultInterfaces | unique "name" | join "name" ","', "eth1"),
        ('GetPrivateInterfaces | include "network" "10.0.0.0/8" | attr "address"', "10.1.2.3"),
        ('GetAllInterfaces | include "network" "10.1.2.0/24" | attr "name"', ""),
        (f'. | include "network" "172.16.0.0/12|10.0.0.0/8" | {LISTED}', "172.17.0.1 10.1.2.3"),
        (f'. | exclude "rfc" "1918|6890" | {LISTED}', "93.184.216.34"),
        (f'. | exclude "name" "lo|eth" | {LISTED}', "172.17.0.1"),
        (f'. | include "address" "^93\\\\." | {LISTED}', "93.184.216.34"),
        (f'. | include "flags" "down" | {LISTED}', "172.17.0.1"),
        (f'. | include "flags" "loopback|up" | {LISTED}', "127.0.0.1 ::1"),
        (f'. | include "flag" "link-local unicast" | {LISTED}', "fe80::1"),
        (f'. | include "size" "16" | sort "-address" | {LISTED}', "172.17.0.1 10.1.2.3"),
        (f'. | sort "default,-type,-size" | limit 2 | {LISTED}', "fd00::9 93.184.216.34"),
        (f'. | include "type" "IPv6" | offset -2 | {LISTED}', "fe80::1 fd00::9"),
        ('GetPublicInterfaces | math "network" "+1" | attr "string"', "93.184.216.33/29"),
        ('GetPublicInterfaces | math "network" "-2" | attr "address"', "93.184.216.38"),
        ('GetPublicInterfaces | math "address" "+256" | attr "address"', "93.184.217.34"),
        ('GetPublicInterfaces | math "mask" "16" | attr "string"', "93.184.0.0/16"),
        (
            'range GetPublicInterfaces }}{{ .Name }} {{ attr "netmask" . }}{{ end',
            "eth1 255.255.255.248",
        ),
    ],
)
def test_selections(pipeline, text):
    assert render_addresses(f"{{{{ {pipeline} }}}}", HOST) == text


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ GetPrivatIP }}", "did you mean 'GetPrivateIP'"),
        ("{{ GetPrivateIP ", "unclosed"),
        ('{{ . | include "colour" "red" }}', "cannot call include: it names an unknown selector"),
        ('{{ . | include "network" "10.0.0.0/33" }}', "write a network as"),
        ('{{ . | include "name" "(" }}', "regular expression is not valid"),
        ('{{ . | math "address" "1" }}', "needs a sign"),
        ("{{ . | offset 9 }}", "only 8 addresses"),
        ('{{ . | join "broadcast" "" }}', "lacks that attribute"),
        ("{{ GetInterfaceIP }}", "GetInterfaceIP cannot use"),
        ("{{ range 10001 }}{{ end }}", "iteration"),
        ("x" * 4097, "over 4096 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_explained(source, words):
    with pytest.raises(AddressTemplateError, match=words):
        render_addresses(source, HOST)


def test_the_hosts_own_addresses_are_read():
    source = 'at {{ GetAllInterfaces | include "flags" "loopback" | attr "string" }}'
    assert render_addresses(source.ljust(4096)).strip() == "at 127.0.0.1/8"
