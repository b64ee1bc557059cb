from pathlib import Path

import attrs
import pytest

from corelet.drivers import NetworkNamespace
from corelet.hooks import AllocSetup, HookError, RunningTask
from corelet.hooks.services._addresses import Addresses
from corelet.model import AllocatedPort, Check, Network, Service
from tests.runtime.harness import alloc, task

HOST, BRIDGE, CONTAINER, V6 = "192.0.2.1", "172.26.64.2", "172.17.0.2", "2001:db8::2"


def addresses(*, bridge=False, ipv6="", driver="", advertises=False):
    one = alloc(task("t"), networks=(Network(mode="bridge" if bridge else "host"),))
    one = attrs.evolve(one, ports=(AllocatedPort(label="www", value=2000, to=80, host_ip=HOST),))
    network = NetworkNamespace(path=Path(), address=BRIDGE, ipv6_address=ipv6) if bridge else None
    setup = AllocSetup(alloc=one, directory=Path(), emit=None, network=network)
    running = RunningTask(
        parent=setup,
        node=None,
        task=one.group.tasks[0],
        env={},
        control=None,
        driver_address=driver,
        driver_advertises=advertises,
    )
    return Addresses(setup, running.task, running, str)


@pytest.mark.parametrize(
    ("where", "mode", "port", "expected"),
    [
        ({}, "auto", "www", (HOST, 2000)),
        ({}, "auto", "", (HOST, 0)),
        ({}, "host", "81", ("", 81)),
        ({"bridge": True}, "auto", "www", (HOST, 2000)),
        ({"bridge": True}, "alloc", "www", (BRIDGE, 80)),
        ({"bridge": True}, "alloc", "81", (BRIDGE, 81)),
        ({"bridge": True}, "alloc", "", (BRIDGE, 0)),
        ({"bridge": True, "ipv6": V6}, "alloc_ipv6", "www", (V6, 80)),
        ({"bridge": True}, "driver", "www", (BRIDGE, 80)),
        ({"driver": CONTAINER}, "auto", "www", (HOST, 2000)),
        ({"driver": CONTAINER}, "driver", "www", (CONTAINER, 80)),
        ({"driver": CONTAINER, "advertises": True}, "auto", "81", (CONTAINER, 81)),
        ({"driver": CONTAINER, "advertises": True}, "host", "www", (HOST, 2000)),
    ],
)
def test_a_services_address(where, mode, port, expected):
    assert addresses(**where).of_service(Service(address_mode=mode, port_label=port)) == expected


@pytest.mark.parametrize(
    ("service", "check", "expected"),
    [
        ({"address_mode": "alloc"}, {}, (HOST, 2000)),
        ({}, {"address_mode": "alloc"}, (BRIDGE, 80)),
        ({"address": "a.example"}, {"port_label": "81"}, ("a.example", 81)),
        ({}, {"port_label": "81"}, ("127.0.0.1", 81)),
    ],
)
def test_a_check_has_a_mode_of_its_own(service, check, expected):
    found = addresses(bridge=True).of_check(Service(port_label="www", **service), Check(**check))
    assert found == expected


@pytest.mark.parametrize(
    ("bridge", "mode", "port", "words"),
    [
        (False, "alloc", "www", "no address of its own"),
        (True, "alloc_ipv6", "www", "no IPv6 address"),
        (False, "driver", "www", "the driver gave the task no address"),
        (False, "host", "65536", "cannot find a service's port"),
    ],
)
def test_a_mode_with_no_address_is_an_error(bridge, mode, port, words):
    with pytest.raises(HookError, match=words):
        addresses(bridge=bridge).of_service(Service(address_mode=mode, port_label=port))
