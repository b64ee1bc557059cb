"""Tasks that flood their logs, crash for ever, or fork without end."""

from pathlib import Path

import pytest

from integration.stress.cap import MOST_PIDS, open_cap
from integration.stress.fixture import open_scene
from integration.support.agent import has_ended, open_agent, wait_until
from integration.support.counter import Counter
from integration.support.running import LOOP, cgroup_of, pids_of

full = pytest.mark.full
DRIVERS = ["raw_exec", pytest.param("exec", marks=full), pytest.param("docker", marks=full)]

# It would stop by itself, at twice the cap. A shell gives up at its first failed fork, so each
# try has a shell of its own, and the first process never forks again once one has failed.
FORK_LOOP = f"""
    trap '' INT TERM
    sh -c 'while [ $((i += 1)) -lt {2 * MOST_PIDS} ]; do sleep 170 & done' 2> /dev/null
    echo "ended with $?" > $NOMAD_ALLOC_DIR/end
    exec sleep 170
"""


def scene_for(request, driver, **options):
    if driver == "docker":
        options["docker_host"] = request.getfixturevalue("docker_engine").host
    return open_scene(**options)


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_log_flood_with_no_end_of_line(request, driver):
    script = f"""
        until [ -e $NOMAD_ALLOC_DIR/end ] || [ $((i += 1)) -gt 400 ]; do
            head -c 5000000 /dev/zero | tr '\\0' x; yes | head -c 100000 >&2
            echo $i > $NOMAD_ALLOC_DIR/round.$i
        done
        {LOOP}
    """
    body = 'logs {\nmax_files = 2\nmax_file_size = 1\n}\nkill_timeout = "1s"'
    with scene_for(request, driver) as scene, scene.bounded():
        scene.agent.wait_driver(driver)
        folder = scene.folder(scene.submit(script, driver=driver, body=body))
        wait_until((folder / "round.1").exists, "the flood")
        scene.check_bystanders()
        wait_until((folder / "round.20").exists, "100 MB", timeout_s=120)
        (folder / "end").touch()
        names = [log.name for log in folder.glob("logs/main.stdout.*")]
        assert len(names) <= 3  # A listing may catch the old name and the new.
        assert max(int(name.rpartition(".")[2]) for name in names) > 80


@pytest.fixture
def long_scene():
    with open_scene(longest_s=600) as scene:  # Restarts are a second apart.
        yield scene


@full
@pytest.mark.parametrize("driver", ["raw_exec", "exec"])
@pytest.mark.timeout(700)
def test_a_crash_loop(long_scene, driver):
    scene = long_scene
    policy = 'restart {\nattempts = 1000000\ninterval = "1000h"\ndelay = "1ms"\nmode = "delay"\n}'
    with scene.bounded(), scene.leaking_no_descriptor():
        name = scene.submit("echo dying; kill -SEGV $$", driver=driver, body=policy)
        wait_until(lambda: scene.state(name)["Restarts"] > 1, "the loop")
        scene.check_bystanders()
        wait_until(lambda: scene.state(name)["Restarts"] > 300, "restarts", timeout_s=500)
        assert len(scene.state(name)["Events"]) == 10
        scene.remove(name)
    assert len([*scene.cap.of_tasks["pids"].glob("*/*/")]) == len(scene.bystanders)


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_fork_loop_is_held_by_the_pids_limit(request, driver):
    with scene_for(request, driver, config="corelet { pids_limit = 50 }") as scene, scene.bounded():
        scene.agent.wait_driver(driver)
        name = scene.submit(FORK_LOOP, driver=driver, body='kill_timeout = "1s"')
        assert wait_for_end(scene, name) != "ended with 0\n"
        pids = wait_until(lambda: len(found := pids_of(name)) >= 45 and found, "its processes")
        assert len(pids) <= 50
        scene.cap.verify(pids)
        scene.check_bystanders()  # They fork too.
        scene.remove(name)
        assert all(map(has_ended, pids))


def wait_for_end(scene, name):
    end = scene.folder(name) / "end"
    return wait_until(lambda: end.exists() and end.read_text(), "the loop to end")


def test_by_default_a_task_has_a_small_part_of_the_hosts_pids(agent):
    limit = int((cgroup_of(Counter.start(agent).pid, "pids") / "pids.max").read_text())
    for name in "pid_max", "threads-max":
        assert 0 < limit < int(Path("/proc/sys/kernel", name).read_text()) / 5


@full
def test_the_cap_holds_a_fork_loop_that_corelet_does_not():
    with open_scene(config="corelet { pids_limit = 10000 }") as scene:
        scene.check_bystanders()  # So that the observer has seen them side by side.
        for counter in scene.bystanders:  # They would be refused their forks too.
            counter.end()
            counter.check_end()
        scene.bystanders.clear()
        name = scene.submit(FORK_LOOP, body='kill_timeout = "1s"')
        assert wait_for_end(scene, name) != "ended with 0\n"
        assert MOST_PIDS - 10 < len(pids_of(name)) <= MOST_PIDS


@full
def test_the_cap_ends_everything_when_its_time_is_up():
    with open_agent() as agent:
        counter = Counter.start(agent)
        with open_cap(agent, longest_s=1) as cap:
            cap.watchdog.wait(60)
            assert agent.process.wait(60) < 0 and has_ended(counter.pid)
            with pytest.raises(AssertionError, match="the time is up"):
                cap.verify([])
