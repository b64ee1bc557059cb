"""The driver's confinement and privileges again, on cgroup v2 under each of Docker's drivers."""

import sys

import pytest

from integration.vm import TIMEOUT_S, run_in_vm

pytestmark = [pytest.mark.vm, pytest.mark.full, pytest.mark.timeout(TIMEOUT_S + 300)]

CASES = "born_on_its_cpus or without_a_cgroup or oom or process_options or privileged"


@pytest.mark.parametrize("systemd", [False, True], ids=["cgroupfs", "systemd"])
def test_the_driver_in_the_guest(systemd):
    files = ["integration/docker/test_running.py", "integration/docker/test_options.py"]
    done = run_in_vm(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", CASES, *files],
        cgroup="v2",
        systemd=systemd,
        docker=True,
        env={"CI": "1", "CORELET_TEST_DOCKER_HOST": "unix:///run/docker.sock"},
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
