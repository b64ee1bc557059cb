import pytest

from corelet.drivers.docker._containers import Container
from corelet.drivers.docker._driver import _started
from tests.drivers.docker.support import make_run

STATE = {"StartedAt": "2026", "Running": True, "Pid": 0, "ExitCode": 0, "OOMKilled": 0, "Error": ""}


@pytest.mark.parametrize(
    ("network", "asks", "expected"),
    [
        ("own", False, "10.0.0.2"),
        ("own", True, "fd00::2"),
        ("bridge", False, ""),
        ("bridge", True, "fd00::2"),
    ],
)
def test_the_ipv6_address_is_advertised_if_the_task_asks(tmp_path, network, asks, expected):
    addresses = {"IPAddress": "10.0.0.2", "GlobalIPv6Address": "fd00::2"}
    inspection = {
        "Id": "id",
        "Image": "image",
        "State": STATE,
        "Config": {"Labels": None},
        "HostConfig": {"CpusetCpus": "", "NetworkMode": network},
        "NetworkSettings": {"Networks": {network: addresses}},
    }
    run = make_run(tmp_path, {"advertise_ipv6_address": asks})
    started = _started(run, Container.from_inspection(inspection))
    assert (started.address, started.advertises) == (expected or "10.0.0.2", bool(expected))
