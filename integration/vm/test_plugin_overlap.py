"""The overlap case with podman's plugin beside docker and exec, on 20 cpus and each layout."""

import os
import sys

import pytest

from integration.guest_scripts.plugin_overlap import DRIVERS, JOBS
from integration.support.guest import ENV, Seen
from integration.vm import TIMEOUT_S, run_in_vm

pytestmark = [pytest.mark.vm, pytest.mark.full, pytest.mark.timeout(TIMEOUT_S + 60)]

EVERY_CPU = set(range(20))
OWNERS = {
    f"{name}.{role}": driver for name, roles in JOBS.items() for role, driver in roles.items()
}


@pytest.fixture(scope="module", params=["v1", "v2", "systemd"])
def guest(request):
    command = [sys.executable, "-m", "integration.guest_scripts.plugin_overlap"]
    layout = {
        "cgroup": request.param.replace("systemd", "v2"),
        "systemd": request.param == "systemd",
    }
    seen = Seen(run_in_vm(command, docker=True, env=ENV | {"PATH": os.environ["PATH"]}, **layout))
    print(dict(seen), seen.errors[-6000:])
    assert seen["backend"] == request.param
    return seen


def assert_exact(masks, owners):
    assert masks.keys() == {*DRIVERS, *owners}
    reserved = set().union(*(masks[label] for label in owners))
    assert [len(masks[label]) for label in owners] == [4] * len(owners)
    assert len(reserved) == 4 * len(owners), "two tasks have a cpu in common"
    for driver in DRIVERS:
        assert set(masks[driver]) == EVERY_CPU - reserved, driver


def test_four_disjoint_sets_beside_a_neighbour_of_each_driver(guest):
    assert "libpod-" in guest["cgroup"]
    assert_exact(guest["before"], [])
    assert_exact(guest["both"], list(OWNERS))
    assert guest["verify"] == 0


def test_an_owner_is_born_on_its_cpus_which_its_neighbours_have_lost(guest):
    for label, driver in OWNERS.items():
        first = guest["first"][label]
        assert first["mine"] == guest["both"][label]
        for neighbour in DRIVERS if driver == "podman" else ():
            assert not set(first[neighbour]) & set(first["mine"])


def test_the_masks_hold_with_no_agent_and_through_a_reload_of_systemd(guest):
    assert guest["with no agent"] == guest["both"]


def test_a_new_agent_gives_released_cpus_back(guest):
    assert_exact(guest["after one"], ["two.main", "two.side"])
    assert_exact(guest["after two"], [])
    assert guest["left"] == []
