"""The keeper in real cgroups, and what survives `kill -9` of it and of the agent."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from signal import SIGCONT, SIGSTOP

import attrs
import pytest
import trio
import trio.testing

from corelet.cgroupslib import Limits, Split
from corelet.drivers import DriverError, ExitResult, Sandbox, Started
from corelet.drivers.exec import DEFAULT_CHROOT
from corelet.drivers.keeper import open_keeper
from corelet.drivers.keeper._process import init_program, journal
from integration.support.keeper_bench import open_bench
from integration.vm import run_in_vm
from tests.drivers.keeper.support import (
    Gate,
    frame,
    has_ended,
    kill,
    logged,
    numbers,
    other_agent,
    read_all,
    shell,
    status,
    until,
)

KERNEL_KEEPS_STATUSES = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 15)
GUEST_TIMEOUT_S = 1800  # Each test starts an interpreter or more, which is slow when emulated.
MASK = "grep Cpus_allowed_list /proc/self/status"
GATED = "echo before; read _ < gate; echo after; exit 7"


@pytest.fixture
def bench(tmp_path):
    with open_bench(tmp_path) as bench:
        yield bench


@pytest.fixture
def directory(tmp_path):
    yield tmp_path / "keeper"
    assert (tmp_path / "keeper/keeper.log").read_text() == ""


@pytest.fixture(params=["plain", "sandboxed"])
def script(request):
    return shell if request.param == "plain" else sandboxed


def sandboxed(run, text):
    sandbox = Sandbox(binds={path: path for path in DEFAULT_CHROOT})
    return shell(run, text, sandbox=sandbox, cwd="/local", user="nobody")


async def kill_keeper(keeper):
    kill(pid := keeper.pid)
    await until(lambda: keeper.pid != pid)


async def test_a_task_and_its_sessions_are_born_on_its_cpus(bench, directory, script):
    async with open_keeper(directory, outlive=False) as keeper:
        os.sched_setaffinity(keeper.pid, {min(bench.split.share)})
        for name, cpus in (("owner", bench.split.reserve), ("neighbour", bench.split.share)):
            run = bench.run(name, reserved=name == "owner")
            started = await keeper.launch(run, script(run, f"{MASK}; exec sleep 600"))
            assert (await until(lambda run=run: logged(run))).split()[1] == str(cpus)
            assert started.pid in bench.pids(run)
            text = f"{MASK}; cat /proc/self/cgroup"
            async with keeper.exec(run, script(run, text), tty=False) as session:
                mask, cgroups = (await read_all(session.stdout)).split("\n", 1)
            assert mask.split()[1] == str(cpus)
            assert cgroups == Path(f"/proc/{started.pid}/cgroup").read_text()


async def test_a_task_follows_its_cpuset_though_the_keeper_is_pinned(bench, directory):
    run = bench.run()
    async with open_keeper(directory, outlive=False) as keeper:
        os.sched_setaffinity(keeper.pid, {min(bench.split.share)})
        started = await keeper.launch(run, shell(run, "exec sleep 600"))
        usable = bench.partitions.usable
        bench.partitions.apply(Split(usable, usable - usable), [run.cgroup])
        assert status(started.pid)["Cpus_allowed_list"] == str(usable)


async def test_the_memory_limit_ends_a_task(bench, directory, script):
    run = bench.run(limits=Limits(cpu_mhz=100, memory_mb=16))
    async with open_keeper(directory, outlive=False) as keeper:
        await keeper.launch(run, script(run, "exec tail /dev/zero"))
        assert (await keeper.wait(run)).exit_code == 137
    assert bench.partitions.oom_kills(run.cgroup)


@pytest.mark.parametrize("ends", ["meanwhile", "later"])
@pytest.mark.parametrize("victims", ["agent", "agent and keeper"])
async def test_a_new_agent_adopts_a_task(bench, directory, script, victims, ends):
    run = bench.run()
    gate = Gate(run)
    with other_agent(directory, (run, script(run, GATED))) as (keeper_pid, reaper_pid, pid):
        pass
    if "keeper" in victims:
        kill(keeper_pid)
        await until(lambda: len(os.listdir(f"/proc/{reaper_pid}/fd")) >= 5)  # It has the FIFOs.
    if ends == "meanwhile":
        await gate.open()
        await until(lambda: not os.path.exists(f"/proc/{pid}"))
    async with open_keeper(directory, outlive=True) as keeper:
        expected = Started(None if ends == "meanwhile" else pid)
        assert await keeper.find(run) == await keeper.launch(run, script(run, GATED)) == expected
        if ends == "later":
            await gate.open()
        assert (await keeper.wait(run)).exit_code == 7
        await keeper.forget(run)
    assert logged(run) == "before\nafter\n"
    await until(lambda: not bench.pids(run))
    assert has_ended(keeper.pid) and has_ended(reaper_pid)


@pytest.mark.parametrize("ends", ["meanwhile", "later"])
async def test_a_wait_carries_on_when_the_keeper_is_killed(bench, directory, script, ends):
    run = bench.run()
    gate = Gate(run)
    async with open_keeper(directory, outlive=False) as keeper, trio.open_nursery() as nursery:
        started = await keeper.launch(run, script(run, GATED))

        @nursery.start_soon
        async def wait():
            assert (await keeper.wait(run)).exit_code == 7
            assert logged(run) == "before\nafter\n"

        await trio.testing.wait_all_tasks_blocked()
        if ends == "meanwhile":
            os.kill(keeper.pid, SIGSTOP)
            await gate.open()
            assert has_ended(started.pid)
        await kill_keeper(keeper)
        if ends == "later":
            async with keeper.exec(run, script(run, "ls gate"), tty=False) as session:
                assert await session.wait() == 0
            await gate.open()


async def test_with_the_reaper_killed_too_the_kernel_is_asked(bench, directory):
    run = bench.run()
    gate = Gate(run)
    async with open_keeper(directory, outlive=False) as keeper:
        started = await keeper.launch(run, shell(run, GATED))
        kill(keeper.reaper_pid, keeper.pid)
        gate.path.write_text("\n")  # Without a checkpoint, so that no new keeper starts yet.
        assert has_ended(started.pid)
        assert (await keeper.wait(run)).exit_code == (7 if KERNEL_KEEPS_STATUSES else None)
    assert logged(run) == "before\nafter\n"


async def test_an_end_that_nobody_saw_is_unknown(bench, directory):
    run = bench.run()
    gate = Gate(run)
    with other_agent(directory, (run, shell(run, "read _ < gate"))) as (*own, pid):
        pass
    kill(*reversed(own))
    await gate.open()
    await until(lambda: not os.path.exists(f"/proc/{pid}"))
    async with open_keeper(directory, outlive=False) as keeper:
        assert await keeper.find(run) == Started(None)
        assert (await keeper.wait(run)).exit_code is None


async def test_no_line_is_lost_or_repeated_as_keepers_are_killed(bench, directory):
    task, container = (bench.run(name, max_files=10_000, max_file_bytes=100_000) for name in "ab")
    counter = "i=0; until [ -e stop ]; do seq $((i + 1)) $((i += 2000)); done; echo $i >&2"
    ours, engine = trio.socket.socketpair()
    sent = 0

    async def send_frames():
        nonlocal sent
        async with trio.SocketStream(engine) as stream:
            while not (task.dirs.local / "stop").exists():
                lines = range(sent + 1, (sent := sent + 500) + 1)
                await stream.send_all(b"".join(frame(1, b"%d\n" % line) for line in lines))

    async with open_keeper(directory, outlive=False) as keeper, trio.open_nursery() as nursery:
        await keeper.launch(task, shell(task, counter))
        with ours:
            await keeper.capture(container, ours.fileno())
        nursery.start_soon(send_frames)
        for _ in range(12):
            await until(lambda goal=sent + 10_000: sent > goal)
            await kill_keeper(keeper)
        (task.dirs.local / "stop").touch()
        assert (await keeper.wait(task)).exit_code == 0
        await keeper.wait_logged(container)
    for run, last in ((task, int(logged(task, "stderr"))), (container, sent)):
        assert logged(run).splitlines() == numbers(last).splitlines()


async def test_a_new_agent_holds_a_stream_for_the_next_keeper(bench, directory):
    run = bench.run()
    ours, engine = socket.socketpair()
    data = frame(1, b"one\ntwo\n")
    with engine:
        async with open_keeper(directory, outlive=True) as keeper:
            with ours:
                await keeper.capture(run, ours.fileno())
        engine.sendall(data[:12])
        async with open_keeper(directory, outlive=False) as keeper:
            await until(lambda: logged(run))
            await kill_keeper(keeper)
            engine.sendall(data[12:])
            engine.close()
            await keeper.wait_logged(run)
    assert logged(run) == "one\ntwo\n"


async def test_a_launch_that_the_keeper_dies_in_makes_one_copy(bench, directory, script):
    async with open_keeper(directory, outlive=False) as keeper:
        for attempt in range(8):
            run = bench.run(f"task{attempt}")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(keeper.launch, run, script(run, "echo once; exit 7"))
                await trio.sleep(attempt * 0.001)  # Any moment must do; these are spread over it.
                await kill_keeper(keeper)
            assert ((await keeper.wait(run)).exit_code, logged(run)) == (7, "once\n")


async def test_a_sandbox_that_is_half_built_outlasts_its_keeper(bench, directory):
    async with open_keeper(directory, outlive=False) as keeper:
        for attempt in range(6):
            run = bench.run(f"task{attempt}")
            program = sandboxed(run, "exit 7")
            gate = Gate(run).path
            async with trio.open_nursery() as nursery:
                nursery.start_soon(keeper.launch, held_at(gate, run), program)
                await until(lambda run=run: len(bench.pids(run)) == 2)
                holder = journal.load(run.id, str(directory)).holder.pid
                reader = os.open(gate, os.O_RDWR)
                stop_once_it_leaves(holder, directory)
                await kill_keeper(keeper)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(holder, SIGCONT)
            assert await keeper.wait(run) == ExitResult(exit_code=7)
            os.close(reader)


def held_at(gate, run):
    """The run, whose children wait in their cgroup until the FIFO has a reader."""
    files = (*run.cgroup.join_files, str(gate))
    return attrs.evolve(run, cgroup=attrs.evolve(run.cgroup, join_files=files))


def stop_once_it_leaves(holder, directory):
    """A holder leaves the keeper's directory with the init program in hand, but not mounted."""
    with contextlib.suppress(OSError):
        while os.readlink(f"/proc/{holder}/cwd") == str(directory):
            pass
        os.kill(holder, SIGSTOP)


async def test_a_start_that_fails_after_its_keeper_died_says_why(bench, directory, script):
    run = bench.run()
    gate = Gate(run).path
    program = attrs.evolve(script(run, "true"), argv=("no-such-program",))
    async with open_keeper(directory, outlive=False) as keeper:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keeper.launch, held_at(gate, run), program)
            await until(lambda: bench.pids(run))
            await kill_keeper(keeper)
        with open(os.open(gate, os.O_RDWR), "rb"):
            result = await keeper.wait(run)
    assert result.exit_code == 127
    assert result.message.startswith("cannot run 'no-such-program': no such program")


async def test_a_damaged_init_program_is_replaced(bench, directory):
    directory.mkdir(mode=0o700)
    (directory / init_program.FILE).touch()
    run = bench.run()
    async with open_keeper(directory, outlive=False) as keeper:
        await keeper.launch(run, sandboxed(run, f"test -s {init_program.PATH}"))
        assert (await keeper.wait(run)).exit_code == 0


async def test_a_keeper_that_is_not_to_outlive_takes_everything_with_it(bench, directory, script):
    run = bench.run()
    program = script(run, "setsid sleep 600 & echo ready; wait")
    with other_agent(directory, (run, program), outlive=False) as (keeper_pid, reaper_pid, _):
        await until(lambda: logged(run))
    assert has_ended(keeper_pid) and has_ended(reaper_pid)
    assert bench.pids(run) == []


async def test_a_full_disk_stops_no_task_and_refuses_new_ones_until_there_is_room(bench, tmp_path):
    events = []
    run, late = bench.run(emit=events.append), bench.run("late")
    gate = Gate(run)
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", disk], check=True)
    try:
        (disk / "logs").mkdir()
        (disk / "ballast").write_bytes(bytes(100_000))
        run = attrs.evolve(run, logs=attrs.evolve(run.logs, directory=disk / "logs"))
        async with open_keeper(disk / "keeper", outlive=False) as keeper:
            await keeper.launch(run, shell(run, "seq 300000; read _ < gate; exit 7"))
            await gate.open()
            await keeper.wait(run)
            lost_bytes = len(numbers(300000)) - len(logged(run))
            lost_lines = 300000 - logged(run).count("\n")
            assert f"{lost_bytes} bytes of output ({lost_lines} lines)" in events[-1]
            assert len(events) <= 2  # At once, and at the end.
            with pytest.raises(DriverError, match="No space left") as raised:
                await keeper.launch(late, shell(late, "echo hello"))
            assert raised.value.recoverable
            await kill_keeper(keeper)
            assert (await keeper.wait(run)).exit_code == 7
            (disk / "ballast").unlink()
            await keeper.launch(late, shell(late, "echo hello"))
            await keeper.wait(late)
        assert logged(late) == "hello\n"
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.vm
@pytest.mark.full
@pytest.mark.timeout(GUEST_TIMEOUT_S + 300)
def test_on_cgroup_v2_and_an_older_kernel():
    files = ["integration/drivers/test_keeper.py", "integration/drivers/test_exec_driver.py"]
    files.append("tests/drivers/keeper")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "not vm", *files]
    done = run_in_vm(
        command, cgroup="v2", sockets=1, cores=2, env={"CI": "1"}, timeout_s=GUEST_TIMEOUT_S
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
