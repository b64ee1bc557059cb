"""A container's life, on the cpus that the kernel reports for it."""

import os
from pathlib import Path
from signal import SIGKILL, SIGTERM, SIGUSR1

import attrs
import pytest
import trio

from corelet.cgroupslib import CpuSet, Limits
from corelet.drivers import DriverError, ExitResult
from corelet.drivers.docker._engine import Engine, NoAnswerError
from integration.docker.bench import IDLE, cpus_of, eventually, log, read_all
from tests.support import require

PRINT_CPUS = {"command": "grep", "args": ["Cpus_allowed_list", "/proc/self/status"]}


def two_cpus(bench):
    cpus = list(bench.partitions.usable)
    require(len(cpus) > 1, "needs two cpus")
    return CpuSet.of(cpus[:1]), CpuSet.of(cpus[-1:])


async def test_fingerprint(bench):
    found = await bench.driver.fingerprint()
    assert found.healthy
    assert found.attributes["version"] == bench.client.version()["Version"]
    assert "runc" in found.attributes["runtimes"].split(",")
    assert "privileged.enabled" not in found.attributes


async def test_a_container_is_born_on_its_cpus_and_its_neighbours_are_off_them(bench):
    _, reserved = two_cpus(bench)
    neighbour = bench.new_run()
    pid = (await bench.start(neighbour)).pid
    assert cpus_of(pid) == bench.partitions.usable

    bench.reserve(reserved)
    owner = bench.new_run(reserved=reserved, **PRINT_CPUS)
    intruder = bench.new_run(cpuset_cpus=str(reserved), **PRINT_CPUS)
    await bench.run_to_end(owner)
    await bench.run_to_end(intruder)

    share = str(bench.split.share)
    assert log(owner).split()[1] == str(reserved)
    assert log(intruder).split()[1] == share
    assert str(cpus_of(pid)) == share
    assert (await bench.shell(neighbour, "grep Cpus_allowed_list /proc/self/status")).endswith(
        share
    )


async def test_cpuset_cpus_narrows_a_shared_task(bench):
    first, _ = two_cpus(bench)
    assert cpus_of((await bench.start(bench.new_run(cpuset_cpus=str(first)))).pid) == first


async def test_without_a_cgroup_the_engine_pins(bench):
    first, last = two_cpus(bench)
    script = f"grep Cpus_allowed_list /proc/self/status; {IDLE}"
    run = bench.new_run(script, in_cgroup=False, fields={"cpus": last}, cpuset_cpus=str(first))
    pid = (await bench.start(run)).pid
    await eventually(lambda: "ready" in log(run))
    assert log(run).split()[1] == str(last)
    await bench.driver.pin(run, first)
    assert cpus_of(pid) == first
    await bench.driver.destroy(run)
    await bench.driver.pin(run, last)


async def test_a_pin_that_comes_during_the_start_is_kept(bench):
    first, last = two_cpus(bench)
    run = bench.new_run(in_cgroup=False, fields={"cpus": last})
    async with trio.open_nursery() as nursery:
        nursery.start_soon(bench.driver.start, run)
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()
        await bench.driver.pin(run, first)
    assert cpus_of(bench.inspect(run)["State"]["Pid"]) == first


@pytest.mark.parametrize("loses_answers", [False, True])
async def test_a_pin_that_just_misses_the_container_is_kept(bench, monkeypatch, loses_answers):
    first, last = two_cpus(bench)
    script = f"grep Cpus_allowed_list /proc/self/status; {IDLE}"
    run = bench.new_run(script, in_cgroup=False, fields={"cpus": last})
    creating, missed, created, pinned = (trio.Event() for _ in range(4))
    to_lose = ["create the container", "inspect the container"] if loses_answers else []
    call = Engine.call

    async def call_in_the_worst_order(engine, action, *args, **options):
        if action == "create the container":
            creating.set()
            await missed.wait()
        try:
            answer = await call(engine, action, *args, **options)
        finally:
            if action.startswith("move the container"):
                missed.set()
                await created.wait()
        if action == "create the container":
            created.set()
            await pinned.wait()
        if pinned.is_set() and action in to_lose:
            to_lose.remove(action)
            raise NoAnswerError("the answer was lost")
        return answer

    monkeypatch.setattr(Engine, "call", call_in_the_worst_order)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(bench.driver.start, run)
        await creating.wait()
        await bench.driver.pin(run, first)
        pinned.set()
    await eventually(lambda: "ready" in log(run))
    assert (log(run).split()[1], to_lose) == (str(first), [])


async def test_containers_that_exit_at_once_lose_nothing(bench):
    async def run_one(number):
        run = bench.new_run(f"echo out {number}; printf 'err' >&2; exit {number}")
        assert await bench.run_to_end(run) == ExitResult(exit_code=number)
        assert (log(run), log(run, "stderr")) == (f"out {number}\n", "err")

    async with trio.open_nursery() as nursery:
        for number in range(12):
            nursery.start_soon(run_one, number)
    assert bench.containers() == []
    assert bench.events == []


async def test_output_beyond_the_engines_own_log_is_whole(bench):
    run = bench.new_run("seq 200000")
    await bench.run_to_end(run)
    assert log(run).split() == [str(number) for number in range(1, 200001)]


async def test_disabled_logs_do_not_block_the_task(bench):
    run = bench.new_run("seq 100000")
    run = attrs.evolve(run, logs=attrs.evolve(run.logs, disabled=True))
    assert (await bench.run_to_end(run)).exit_code == 0
    assert log(run) == ""


@pytest.mark.parametrize("in_cgroup", [True, False])
async def test_an_oom_kill_is_reported(bench, in_cgroup):
    fields = {"limits": Limits(cpu_mhz=100, memory_mb=32)}
    script = "sleep 0.2; exec dd if=/dev/zero of=/dev/null bs=200M count=1"
    result = await bench.run_to_end(bench.new_run(script, in_cgroup=in_cgroup, fields=fields))
    assert (result.exit_code, result.oom_killed) == (137, True)


async def test_signal_and_stop(bench):
    run = bench.new_run(f"trap 'echo poked' USR1; {IDLE}")
    await bench.start(run)
    await eventually(lambda: "ready" in log(run))
    await bench.driver.signal(run, SIGUSR1)
    await eventually(lambda: "poked" in log(run))
    await bench.driver.stop(run, SIGTERM)
    assert await bench.driver.wait(run) == await bench.driver.wait(run) == ExitResult(exit_code=7)
    await bench.driver.stop(run, SIGKILL)
    with pytest.raises(DriverError, match="not running"):
        await bench.driver.signal(run, SIGUSR1)


async def test_destroy_leaves_nothing_and_can_be_repeated(bench):
    running, failed, unstarted = bench.new_run(), bench.new_run(command="absent"), bench.new_run()
    await bench.start(running)
    with pytest.raises(DriverError, match=r"cannot start the container.*absent"):
        await bench.start(failed)
    for run in [running, failed, unstarted] * 2:
        await bench.driver.destroy(run)
        assert bench.partitions.pids(run.cgroup) == []
        assert await bench.host.keeper.find(run) is None
    assert bench.containers() == []


async def test_gc_container_false_keeps_the_stopped_container(bench):
    bench.new_driver(gc={"container": False})
    run = bench.new_run()
    await bench.start(run)
    await bench.driver.destroy(run)
    await bench.driver.reap(frozenset)
    assert bench.inspect(run)["State"]["Status"] == "exited"


async def test_removal_by_somebody_else_is_an_exit(bench):
    run = bench.new_run()
    await bench.start(run)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(bench.driver.wait, run)
        await trio.to_thread.run_sync(
            lambda: bench.client.remove_container(f"corelet-{run.id}", force=True)
        )
    assert (await bench.finish(run)).exit_code in (137, None)


async def test_exec(bench):
    run = bench.new_run()
    await bench.start(run)
    script = "echo early; cat; echo err >&2; exit 3"
    async with bench.driver.exec(run, ["sh", "-c", script], tty=False) as session:
        await session.stdin.send_all(b"input")
        await session.stdin.aclose()
        assert await read_all(session.stdout) == "early\ninput"
        assert await read_all(session.stderr) == "err\n"
        assert await session.wait() == 3

    script = "cat >/dev/null; stty size >&2"
    async with bench.driver.exec(run, ["sh", "-c", script], tty=True) as session:
        await session.resize(rows=31, columns=97)
        assert await read_all(session.stderr) == ""
        await session.stdin.aclose()
        assert await read_all(session.stdout) == "31 97\r\n"
        assert await session.wait() == 0

    async with bench.driver.exec(run, ["absent"], tty=False) as session:
        assert await session.wait() in (126, 127)

    await bench.driver.destroy(run)
    with pytest.raises(DriverError, match="cannot run a command"):
        await bench.shell(run, "true")


@pytest.mark.parametrize("tty", [False, True])
async def test_leaving_a_session_ends_its_command(bench, tty):
    def is_sleeping():
        for pid in bench.partitions.pids(run.cgroup):
            try:
                if b"4242" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    return True
            except OSError:
                continue
        return False

    run = bench.new_run()
    pid = (await bench.start(run)).pid
    async with bench.driver.exec(run, ["sh", "-c", "sleep 4242 | cat"], tty=tty):
        await eventually(is_sleeping)
    await eventually(lambda: not is_sleeping())
    assert os.path.exists(f"/proc/{pid}")
