"""Huge pages and real-time priority on each backend. It runs guest_scripts/pinned_services.py."""

import os
import sys

import pytest

from integration.guest_scripts.pinned_services import DRIVERS, POOL
from integration.support.guest import ENV, Seen
from integration.vm import TIMEOUT_S, run_in_vm

pytestmark = [pytest.mark.vm, pytest.mark.full, pytest.mark.timeout(TIMEOUT_S + 60)]


@pytest.fixture(scope="module", params=["v1", "v2", "systemd"])
def seen(request):
    backend = request.param
    done = run_in_vm(
        [sys.executable, "-m", "integration.guest_scripts.pinned_services"],
        cgroup="v1" if backend == "v1" else "v2",
        systemd=backend == "systemd",
        docker=True,
        kernel="6.1" if backend == "v1" else "6.12",
        sockets=1,
        cores=4,
        threads=1,
        memory="2G",
        env=ENV | {"CORELET_TEST_PATIENCE_S": "120"},
    )
    seen = Seen(done)
    assert seen["attributes"]["corelet.backend"] == backend
    return seen


def test_a_task_gets_its_huge_pages_and_no_more(seen):
    assert seen["attributes"]["corelet.huge_pages.2MB"] == str(POOL)
    assert seen["taken"] == {driver: ["got", "refused"] for driver in DRIVERS}
    assert seen["free while held"] == POOL - 8
    assert (seen["asked"], seen["did not ask"]) == (["got"], ["refused"])
    assert f"8 of {POOL} are free" in seen["too many pages"]


def test_every_process_has_its_priority_on_its_own_cpu(seen):
    for driver, expected in (("exec", [os.SCHED_FIFO, 50]), ("docker", [os.SCHED_RR, 20])):
        parent, child = seen["spinners"][driver]
        assert parent == child == [*expected, parent[2]]
        assert parent[2] not in seen["own cpus"]


def test_a_spinners_time_counts_as_its_owners(seen):
    assert [cpu["Time"]["Owner"] > 70 > 20 > cpu["Time"]["Others"] for cpu in seen["watched"]] == [
        True for _ in DRIVERS
    ], seen["watched"]


def test_the_agent_works_on_beside_tasks_that_spin(seen):
    assert seen["beside them"] == ["ran"]
    assert seen["spinners after a crash"] == seen["spinners"]
    assert "so that the agent keeps a cpu" in seen["the last cpus"]


def test_nothing_is_left(seen):
    assert seen["left"] == [POOL, {driver: [] for driver in DRIVERS}]
    assert seen["repairs"] == []
    assert seen["closed"]
