from pathlib import Path

import pytest

from corelet.model import HostNetwork, HostVolume
from tests.model.jobs import with_group
from tests.placement.placing import labels, place_all

NO_VOLUME = "missing compatible host volumes"
VOLUMES = {
    "data": HostVolume(path=Path("/d")),
    "data[0]": HostVolume(path=Path("/d0")),
    "certs": HostVolume(path=Path("/c"), read_only=True),
}
NETWORKS = {
    "private": HostNetwork(addresses=("10.0.0.1",), reserved_ports=frozenset({22})),
    "six": HostNetwork(addresses=("fd00::1",)),
}


@pytest.mark.parametrize(
    ("volume", "expected"),
    [
        ({"Source": "data"}, [None, None]),
        ({"Source": "other"}, [NO_VOLUME, NO_VOLUME]),
        ({"Source": "certs"}, [NO_VOLUME, NO_VOLUME]),
        ({"Source": "certs", "ReadOnly": True}, [None, None]),
        ({"Source": "data", "PerAlloc": True}, [None, NO_VOLUME]),
    ],
)
def test_volumes(volume, expected):
    job = with_group(Count=2, Volumes={"v": {"Type": "host", **volume}})
    assert labels(job, host_volumes=VOLUMES) == expected


def on(name, port=80, mode=""):
    ports = [{"Label": "p", "Value": port, "HostNetwork": name}]
    return with_group(Networks=[{"Mode": mode, "ReservedPorts": ports}])


def test_a_port_is_taken_on_its_own_network():
    jobs = (on("default"), on("${meta.net}"), on("private"))
    first, second, third = place_all(*jobs, host_networks=NETWORKS, meta={"net": "private"})
    assert [one.ports[0].host_ip for one in (first, second)] == ["127.0.0.1", "10.0.0.1"]
    assert "on 10.0.0.1" in third.message


@pytest.mark.parametrize(
    ("job", "why"),
    [
        (on("public"), "this node has 'private', 'six'. Add host_network \"public\""),
        (on("private", 22), "keeps it for the host"),
        (on("six", mode="bridge"), "no IPv4 address"),
        (on("default", mode="none"), "it needs root"),
    ],
)
def test_refusals(job, why):
    modes = {"none": "it needs root"}
    [refusal] = place_all(job, host_networks=NETWORKS, missing_network_modes=modes)
    assert why in refusal.message
