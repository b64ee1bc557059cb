"""Networks whose data directory was copied, or whose records were lost, on the real kernel."""

import contextlib
import os
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import attrs
import pytest
import structlog.testing
import trio

from corelet.cgroupslib import pidfd_open, pidfd_send_signal
from corelet.hooks import AllocSetup, BridgeSettings, Networks
from integration.jobs.test_bridge import (
    CONFIG,
    HOST,
    bridged,
    greeter,
    greeting,
    ports_of,
    sh,
    wait_started,
    world,
)
from integration.support.agent import open_agent, wait_until
from integration.support.running import pids_of
from tests.model.jobs import with_group
from tests.placement.placing import NODE, place_all
from tests.runtime.harness import inline

__all__ = ["world"]


def copy(source, target):
    """cp cannot read a mounted namespace. It says so, and leaves an empty file."""
    subprocess.run(["cp", "-a", source, target], stderr=subprocess.DEVNULL)


def leftovers(folder):
    lines = sh("ip link; nft list ruleset; iptables --list-rules").splitlines()
    mounts = Path("/proc/mounts").read_text().splitlines()
    return [one for one in lines if "corelet" in one] + [
        one for one in mounts if one.startswith(f"nsfs {folder}")
    ]


def test_a_bridge_task_is_adopted_from_a_copy_of_the_data_directory(world):
    with open_agent(config=CONFIG) as agent:
        text = bridged("copy", greeter("a"), network='port "a" { to = 80 }', type="service")
        alloc = wait_started(agent, text)
        port, pid = ports_of(alloc)["a"], pids_of(alloc["JobID"], "a")[0]
        agent.stop()
        original, agent.data_dir = agent.data_dir, agent.home / "copy"
        copy(original, agent.data_dir)
        helpers = [pidfd_open(one) for name in ("reaper", "keeper") for one in agent.helpers(name)]
        try:
            agent.start()
            agent.call("PUT", f"/v1/client/allocation/{alloc['ID']}/signal", {"Signal": "SIGCONT"})
            assert pids_of(alloc["JobID"], "a")[0] == pid
            agent.call("PUT", f"/v1/client/allocation/{alloc['ID']}/restart", {"TaskName": "a"})
            wait_until(lambda: pids_of(alloc["JobID"], "a")[:1] not in ([], [pid]), "the restart")
            wait_until(lambda: greeting(HOST, port) == "a", "the next run, on the same port")
            agent.purge()
            assert leftovers(agent.home) == []
        finally:
            for helper in helpers:  # The original's keeper waits for an agent of its own.
                with open(helper), contextlib.suppress(ProcessLookupError):
                    pidfd_send_signal(helper, signal.SIGKILL)
            for secrets in filter(os.path.ismount, original.glob("alloc/*/*/secrets")):
                sh(f"umount {secrets}")


def test_the_network_goes_when_the_state_is_lost(world):
    with open_agent(config=CONFIG) as agent:
        text = bridged("lost", greeter("a"), network='port "a" { to = 80 }', type="service")
        alloc = wait_started(agent, text)
        agent.stop()
        for file in agent.data_dir.glob("corelet/state.db*"):
            file.unlink()
        agent.start()
        agent.wait_log(f"has no record alloc_id={alloc['ID']}")
        wait_until(lambda: not leftovers(agent.home), "the network to be removed")
        assert "removed the network" in agent.log
        shutil.rmtree(agent.data_dir / "alloc" / alloc["ID"], ignore_errors=True)  # It is kept.


@pytest.fixture
def data(world, tmp_path, monkeypatch):
    monkeypatch.setenv("CORELET_RUNTIME_DIR", str(tmp_path / "run"))
    monkeypatch.setattr(trio.to_thread, "run_sync", inline)  # Its threads may be of another world.
    (tmp_path / "data").mkdir()
    yield tmp_path / "data"
    assert leftovers(tmp_path) == []


def hook(data, node_id="ours"):
    node = attrs.evolve(NODE, id=node_id)
    return Networks(BridgeSettings(), data / "networks", lambda: node)


async def start(networks, port, mode="bridge"):
    ports = [{"Label": "p", "Value": port}]
    [alloc] = place_all(with_group(Networks=[{"Mode": mode, "ReservedPorts": ports}]))
    alloc = attrs.evolve(alloc, id=str(uuid.uuid4()))
    return await networks.prerun(AllocSetup(alloc=alloc, directory=Path(), emit=print))


@contextlib.contextmanager
def process_in(setup):
    command = ["nsenter", f"--net={setup.network.path}", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process


async def reap(networks, *live):
    with structlog.testing.capture_logs() as logs:
        await networks.reap(frozenset(setup.alloc.id for setup in live))
    return {entry["alloc_id"] for entry in logs if entry["event"].startswith("removed the network")}


def mapped_ports():
    rules = sh("nft list ruleset")
    return {port for port in (8001, 8002, 8003) if f". {port} :" in rules}


@pytest.mark.parametrize("mode", ["bridge", "none"])
async def test_a_namespace_that_only_its_tasks_hold_is_found(data, mode):
    before = await start(hook(data), 8001, mode)
    with process_in(before) as process:
        copy(data, data.with_name("copy"))
        sh(f"umount {before.network.path}; rm -r {data}")
        networks = hook(data.with_name("copy"))
        after = await networks.prerun(attrs.evolve(before, network=None))
        assert after.network.path.samefile(f"/proc/{process.pid}/ns/net")
        assert after.network.address == before.network.address
        await networks.postrun(after)


async def test_a_network_is_removed_from_a_copy_that_never_set_it_up(data):
    setup = await start(hook(data), 8001)
    copy(data, data.with_name("copy"))
    await hook(data.with_name("copy")).destroy(setup)
    assert leftovers(data) == []


async def test_networks_with_no_record_are_removed_and_others_stay(data):
    networks, theirs = hook(data), hook(data.with_name("theirs"), "theirs")
    live, lost = await start(networks, 8001), await start(networks, 8002)
    closed, other = await start(networks, 8004, "none"), await start(theirs, 8003)
    assert await reap(networks, live) == {lost.alloc.id, closed.alloc.id}
    assert mapped_ports() == {8001, 8003}
    assert [path.name for path in (data / "networks").iterdir()] == [live.alloc.id]
    assert await reap(networks) == {live.alloc.id}
    await theirs.postrun(other)


async def test_an_older_copy_removes_what_was_made_since_unless_it_is_in_use(data):
    older = hook(data.with_name("older"))
    setup = await start(hook(data), 8001)
    with process_in(setup):
        assert await reap(older) == set()
        assert mapped_ports() == {8001}
    assert await reap(older) == {setup.alloc.id}


async def test_a_link_with_no_folder_left_is_removed_with_the_bridge(data):
    setup = await start(hook(data), 8001)
    with setup.network.path.open():  # As the kernel is slow to end a namespace.
        sh(f"umount --lazy {setup.network.path}; rm -r {data}")
        assert await reap(hook(data)) == {setup.alloc.id}
        assert leftovers(data) == []
