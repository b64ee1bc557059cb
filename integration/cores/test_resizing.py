"""Live resizes under a real agent. `integration/vm/test_resizing.py` has them on more cpus."""

import os

import pytest

from integration.guest_scripts.resizing import (
    SAYS_ITS_SIZE,
    Resizable,
    resize_beside_neighbours,
)
from integration.support.agent import open_agent, wait_until
from integration.support.counter import shells_of
from integration.support.running import mask_of
from tests.support import require


@pytest.fixture(autouse=True)
def two_cpus():
    require(len(os.sched_getaffinity(0)) > 1, "needs two cpus")


def test_a_task_grows_and_shrinks_through_a_crash_with_the_same_pid(agent):
    db = Resizable(agent, "exec", 1, 64)
    first = mask_of(db.pid)
    db.ask(2, 128)
    agent.kill()
    agent.start()
    assert set(db.wait_told(128)) == mask_of(db.pid) > first and db.memory_limits_mb() == [128]
    db.ask(1, 48)
    assert set(db.wait_told(48)) == mask_of(db.pid) == first and db.memory_limits_mb() == [48]
    assert shells_of(db.name)[0] == db.pid and len(agent.allocs(db.name)) == 1
    assert "made from outside" not in agent.log


@pytest.mark.full
def test_a_container_gets_its_new_limits(docker_engine):
    with open_agent(docker_host=docker_engine.host) as agent:
        seen = resize_beside_neighbours(agent, "docker", (1, 1, 1))
    assert [moment["memory"] for moment in seen["moments"]] == [[64], [128], [48], [48]]
    assert len({moment["pid"] for moment in seen["moments"]}) == 1


@pytest.mark.full
def test_a_shrink_waits_for_memory_in_use_but_not_for_the_page_cache(agent):
    script = (
        "dd if=/dev/zero of=local/cached bs=1M count=60 conv=fsync; "
        "dd if=/dev/zero of=/dev/shm/held bs=1M count=50; "
        f"trap 'rm /dev/shm/held' USR1; {SAYS_ITS_SIZE}"
    )
    db = Resizable(agent, "exec", 1, 200, script)
    db.ask(1, 40)
    wait_until(lambda: "to 40 MB of memory while it uses 5" in db.messages(), "the wait")
    assert db.memory_limits_mb() == [200]
    agent.call("PUT", f"/v1/client/allocation/{db.alloc_id}/signal", {"Signal": "SIGUSR1"})
    db.wait_told(40)
    assert db.memory_limits_mb() == [40] and shells_of(db.name)[0] == db.pid
