"""Who can reach an allocation's files, as the kernel decides it, and how they are removed."""

import os
import pwd
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
from structlog.testing import capture_logs

from corelet.drivers.keeper import admit
from corelet.hooks import AllocDirectories, AllocSetup
from integration.support.agent import has_ended, open_agent, wait_until
from integration.support.counter import Counter, stat_of
from integration.support.releases import FORMAT_1, open_release, runs_tasks_of_format_1
from integration.support.running import IDLE, job, pids_of, task
from tests.runtime import harness
from tests.support import require

READY = f"""
    for file in $NOMAD_SECRETS_DIR/f $NOMAD_TASK_DIR/f $NOMAD_ALLOC_DIR/$NOMAD_TASK_NAME; do
        echo text > $file || exit 1
    done
    echo ready; {IDLE}
"""


def can(user, script):
    """Whether a process of that user on the host succeeds."""
    entry = pwd.getpwnam(user)
    done = subprocess.run(
        ["sh", "-c", script],
        user=entry.pw_uid,
        group=entry.pw_gid,
        extra_groups=[],
        cwd="/",
        capture_output=True,
        check=False,
    )
    return done.returncode == 0


def start_group(agent, name):
    """`boxed` is an exec task as nobody, and `raw` a raw_exec task as daemon."""
    tasks = task("boxed", READY, driver="exec"), task("raw", READY, body='user = "daemon"')
    alloc = agent.run(job(name, *tasks, type="service"))
    folder = agent.data_dir / "alloc" / alloc["ID"]
    for one in ("boxed", "raw"):
        log = folder / f"alloc/logs/{one}.stdout.0"
        wait_until(lambda log=log: log.exists() and log.read_text() == "ready\n", f"{one} to write")
    return alloc, folder


def readers(folder):
    paths = ("boxed/secrets/f", "boxed/local/f", "raw/secrets/f", "alloc/boxed")
    return {
        path: [user for user in ("nobody", "bin", "daemon") if can(user, f"cat {folder}/{path}")]
        for path in (*paths, "alloc/logs/boxed.stdout.0")
    }


def assert_closed(folder):
    assert readers(folder) == {
        "boxed/secrets/f": [],
        "boxed/local/f": [],
        "raw/secrets/f": ["daemon"],
        "alloc/boxed": ["daemon"],
        "alloc/logs/boxed.stdout.0": ["daemon"],
    }
    assert not can("daemon", f"touch {folder}/alloc/logs/boxed.stdout.1")


def test_only_root_and_a_tasks_own_user_reach_its_files(agent):
    _, folder = start_group(agent, "closed")
    assert_closed(folder)
    procs = [path for cgroup in agent.cgroups() for path in cgroup.rglob("cgroup.procs")]
    pids = {pid for path in procs for pid in path.read_text().split()}
    boxed = [pid for pid in pids if Path(f"/proc/{pid}/root/secrets/f").exists()]
    assert len(boxed) >= 2  # The sandbox's first process too.
    assert [pid for pid in boxed if can("nobody", f"cat /proc/{pid}/root/secrets/f")] == []


def test_folders_deeper_than_any_path_are_collected(agent):
    script = "import os\nfor _ in range(1500): os.mkdir('folder'); os.chdir('folder')"
    alloc = agent.run(job("deep", task("t", f'{sys.executable} -c "{script}"')), "complete")
    agent.call("PUT", "/v1/system/gc")
    folder = agent.data_dir / "alloc" / alloc["ID"]
    wait_until(lambda: not folder.exists(), "the directory to be collected")


@pytest.mark.timeout(600)
@runs_tasks_of_format_1
def test_an_upgrade_closes_old_directories_and_replaces_the_keeper_with_no_loss():
    with open_release(FORMAT_1) as release, open_agent(start=False) as agent:
        agent.start(through=release)
        (old_keeper,) = agent.helpers("keeper")
        alloc, folder = start_group(agent, "old")
        finished = agent.run(job("finished", task("t", "echo secret")), "complete")
        finished_log = agent.data_dir / f"alloc/{finished['ID']}/alloc/logs/t.stdout.0"
        before, after = Counter.start(agent, "exec"), Counter.start(agent, "exec")
        assert "bin" in readers(folder)["boxed/secrets/f"] and can("bin", f"cat {finished_log}")
        pids = pids_of("old")
        agent.stop()
        before.end()

        agent.start()
        after.check_undisturbed()
        (keeper,) = agent.helpers("keeper")
        assert has_ended(old_keeper) and set(pids) & set(pids_of("old"))
        wait_until(
            lambda: not can("bin", f"cat {folder}/alloc/boxed"), "the running one to be closed"
        )
        wait_until(lambda: not can("bin", f"cat {finished_log}"), "the finished one to be closed")
        assert_closed(folder)
        after.end()
        for counter in before, after:
            counter.check_end()

        agent.run(job("new", task("t", "touch ./file", driver="exec")), "complete")
        agent.call("PUT", f"/v1/client/allocation/{alloc['ID']}/restart", {})
        for name in ("boxed", "raw"):
            wait_until(lambda n=name: agent.logs(alloc["ID"], n) == "ready\nready\n", "a restart")
        assert_closed(folder)
        assert int(stat_of(Counter.start(agent).pid)[1]) == keeper


@pytest.fixture
def setup(tmp_path):
    require(os.geteuid() == 0, "only root can mount")
    alloc = harness.alloc(harness.task("t"), id=f"alloc-{os.urandom(8).hex()}")
    (tmp_path / "data").mkdir()
    yield AllocSetup(alloc=alloc, directory=tmp_path / "data" / alloc.id, emit=print)
    for point in mounts_in(tmp_path):
        subprocess.run(["umount", point], check=True)


def mounts_in(folder):
    points = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
    return [point for point in points if point.startswith(f"{folder}/")]


async def test_a_directory_with_no_record_is_unmounted_named_and_kept(setup, tmp_path):
    hook = AllocDirectories(secrets_in_memory=True, allocs_dir=setup.directory.parent)
    await hook.prerun(setup)
    (setup.directory / "t/local/kept").touch()
    with capture_logs() as logs:
        await hook.reap(frozenset({setup.alloc.id}))
        assert len(mounts_in(tmp_path)) == 1
        await hook.reap(frozenset())
    assert mounts_in(tmp_path) == [] and (setup.directory / "t/local/kept").exists()
    assert [entry["path"] for entry in logs] == [str(setup.directory)]


async def test_a_copy_of_the_data_directory_unmounts_the_originals_secrets(setup, tmp_path):
    hook = AllocDirectories(secrets_in_memory=True)
    await hook.prerun(setup)
    subprocess.run(["cp", "-a", tmp_path / "data", tmp_path / "copy"], check=True)
    copy = attrs.evolve(setup, directory=tmp_path / "copy" / setup.alloc.id)
    await hook.prerun(copy)
    await hook.postrun(copy)
    assert mounts_in(tmp_path) == []


async def test_what_a_task_mounted_is_left_whole_and_the_removal_can_be_repeated(setup):
    hook, mounted = AllocDirectories(secrets_in_memory=True), setup.directory / "t/local/mounted"
    await hook.prerun(setup)
    mounted.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", mounted], check=True)
    (mounted / "precious").touch()
    with pytest.raises(OSError, match="busy: 'mounted' in"):
        await hook.destroy(setup)
    assert (mounted / "precious").exists() and not (setup.directory / "alloc").exists()
    subprocess.run(["umount", mounted], check=True)
    await hook.destroy(setup)
    assert not setup.directory.exists()


@pytest.mark.usefixtures("setup")
def test_without_access_control_lists_one_user_is_let_in(tmp_path):
    subprocess.run(["mount", "-t", "ramfs", "ramfs", tmp_path / "data"], check=True)
    (folder := tmp_path / "data/an-alloc").mkdir(mode=0o700)
    (folder / "t").mkdir()
    admit(str(folder / "t"), 1)
    assert (folder.stat().st_uid, folder.stat().st_mode & 0o777) == (1, 0o100)
    with pytest.raises(OSError, match="no access control lists"):
        admit(str(folder / "t"), 2)
