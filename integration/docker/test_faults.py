"""The agent dies, the keeper's connection is lost, or the engine restarts, hangs or is absent."""

import subprocess
import sys
from signal import SIGTERM

import attrs
import pytest
import trio
import trio.testing

from corelet.drivers import DriverError, ExitResult, Started, StartInDoubtError
from corelet.drivers.docker import _engine, _log_position
from corelet.drivers.docker._log_position import SEARCH_S
from integration.docker.bench import cpus_of, eventually, log, read_all
from integration.support.engine import IMAGE, free_port
from tests.support import make_certificates

# Prints the next number on both streams for each file that appears, and exits at "end".
STEPS = """
i=0
until [ -e /local/end ]; do
    if [ -e /local/$i ]; then echo $i; echo e$i >&2; mv /local/$i /local/done$i; i=$((i+1)); fi
    usleep 10000
done
echo last; exit 5
"""


async def step(run, number):
    (run.dirs.local / str(number)).touch()
    await eventually((run.dirs.local / f"done{number}").exists)


async def logged_step(run, number):
    await step(run, number)
    await eventually(lambda: f"e{number}" in log(run, "stderr") and str(number) in log(run))


async def end(bench, run):
    (run.dirs.local / "end").touch()
    await eventually(lambda: not bench.partitions.pids(run.cgroup))


async def serve_later(nursery, proxy, socket):
    await trio.testing.wait_all_tasks_blocked(0.05)
    await nursery.start(proxy.serve_unix, socket)


async def test_a_new_driver_adopts_what_the_old_one_started(bench):
    running, ended, created, unknown = (bench.new_run(STEPS) for _ in range(4))
    started = await bench.start(running)
    handle = (await bench.start(ended)).handle
    await logged_step(running, 0)
    labels = {"corelet.agent_id": bench.host.agent_id, "corelet.run_id": created.id}
    bench.client.create_container(IMAGE, name=f"corelet-{created.id}", labels=labels)

    bench.new_driver()
    await step(running, 1)
    await step(ended, 0)
    await end(bench, ended)

    assert await bench.driver.recover(running) == started
    assert await bench.driver.recover(ended) == Started(None, handle=handle, advertises=False)
    assert await bench.driver.recover(attrs.evolve(running, handle=started.handle)) == started
    assert await bench.driver.recover(attrs.evolve(running, handle=handle)) is None  # A copy.
    assert await bench.driver.recover(created) is None
    assert await bench.driver.recover(unknown) is None
    await end(bench, running)
    assert await bench.finish(running) == await bench.finish(ended) == ExitResult(exit_code=5)
    await bench.driver.destroy(created)
    assert (log(running), log(running, "stderr")) == ("0\n1\nlast\n", "e0\ne1\n")
    assert (log(ended), log(ended, "stderr")) == ("0\nlast\n", "e0\n")
    assert bench.containers() == []


async def test_a_start_that_an_earlier_engine_may_have_begun_is_in_doubt(bench, docker_engine):
    run = bench.new_run()
    labels = {"corelet.agent_id": bench.host.agent_id, "corelet.run_id": run.id}
    bench.client.create_container(IMAGE, name=f"corelet-{run.id}", labels=labels)
    assert await bench.driver.recover(run) is None

    await trio.to_thread.run_sync(docker_engine.restart)
    bench.client.remove_container(bench.client.create_container(IMAGE))  # Another's events.
    bench.new_driver()
    with pytest.raises(StartInDoubtError, match="may have begun"):
        await bench.driver.recover(run)
    await bench.driver.destroy(run)
    assert bench.containers() == []


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_success_is_in_doubt_only_after_a_restart(bench, docker_engine, restarts):
    run = bench.new_run("true")
    await bench.start(run)
    await eventually(lambda: not bench.inspect(run)["State"]["Running"])
    await bench.host.keeper.wait_logged(run)
    await trio.sleep(2)  # A new subscription is told of the last second's events too.
    if restarts:
        await trio.to_thread.run_sync(docker_engine.restart)
    bench.new_driver()
    assert await bench.driver.recover(run)
    result = await bench.finish(run)
    assert result.exit_code == (None if restarts else 0)
    assert ("lost in a crash" in result.message) == restarts


async def test_a_restart_that_nobody_watched_loses_no_output(bench, docker_engine):
    run = bench.new_run(STEPS)
    await bench.start(run)
    await logged_step(run, 0)
    await trio.to_thread.run_sync(lambda: docker_engine.restart(live_restore=True))
    await step(run, 1)
    await end(bench, run)
    await eventually(lambda: not bench.inspect(run)["State"]["Running"])
    assert (await bench.finish(run)).exit_code == 5
    assert log(run) == "0\n1\nlast\n"


async def test_output_written_with_nobody_attached_is_made_up(bench, nursery):
    running, ended = bench.new_run(STEPS), bench.new_run(STEPS)
    for run in (running, ended):
        await bench.start(run)
        await logged_step(run, 0)
        await bench.host.keeper.forget(run)
        await step(run, 1)
    await end(bench, ended)

    bench.new_driver()
    for run in (running, ended):
        assert await bench.driver.recover(run)
    nursery.start_soon(bench.driver.wait, running)
    await eventually(lambda: log(running) == "0\n1\n")
    await logged_step(running, 2)
    await end(bench, running)
    for run in (running, ended):
        assert (await bench.finish(run)).exit_code == 5
    assert (log(running), log(running, "stderr")) == ("0\n1\n2\nlast\n", "e0\ne1\ne2\n")
    assert (log(ended), log(ended, "stderr")) == ("0\n1\nlast\n", "e0\ne1\n")


async def test_a_terminals_output_is_logged_and_made_up(bench, nursery):
    run = bench.new_run(
        f"test -t 0 -a -t 1 && printf %040000d 7; {STEPS}", tty=True, interactive=True
    )
    long_line = f"{7:040000}"
    await bench.start(run)
    await bench.host.keeper.forget(run)
    await step(run, 0)
    await trio.Path(run.logs.directory / "web.stdout.0").write_text("")

    bench.new_driver()
    assert await bench.driver.recover(run)
    nursery.start_soon(bench.driver.wait, run)
    await eventually(lambda: log(run).endswith("e0\n"))
    await step(run, 1)
    await end(bench, run)
    assert (await bench.finish(run)).exit_code == 5
    logged = await trio.Path(run.logs.directory / "web.stdout.0").read_bytes()
    assert logged.decode().split("\r\n") == [f"{long_line}0", "e0", "1", "e1", "last", ""]
    assert log(run, "stderr") == ""


async def test_a_backfill_that_was_only_half_done_is_finished(bench):
    run = bench.new_run(STEPS)
    await bench.start(run)
    await logged_step(run, 0)
    await bench.host.keeper.forget(run)
    for number in (1, 2):
        await step(run, number)
    await trio.sleep(SEARCH_S + 0.5)
    await trio.Path(run.logs.directory / "web.stdout.0").write_text("0\n1\n")
    await end(bench, run)

    bench.new_driver()
    assert await bench.driver.recover(run)
    await bench.finish(run)
    assert log(run) == "0\n1\n2\nlast\n"


async def test_more_missed_lines_than_are_held_at_once_are_backfilled(bench, monkeypatch):
    monkeypatch.setattr(_log_position, "_MAX_HELD_BYTES", 20_000)
    run = bench.new_run("seq 450; until [ -e /local/end ]; do usleep 10000; done; seq 451 900")
    await bench.start(run)
    await eventually(lambda: log(run).endswith("450\n"))
    await bench.host.keeper.forget(run)
    await end(bench, run)

    bench.new_driver()
    assert await bench.driver.recover(run)
    await bench.finish(run)
    assert log(run).split() == [str(number) for number in range(1, 901)]


async def test_a_chatty_task_loses_and_repeats_nothing_across_reconnects(bench):
    run = bench.new_run("until [ -e /local/end ]; do echo $((i += 1)); usleep 500; done")
    await bench.start(run)
    for _ in range(4):
        await bench.host.keeper.forget(run)
        bench.new_driver()
        await bench.driver.recover(run)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(bench.driver.wait, run)
            size = len(log(run)) + 2000
            await eventually(lambda size=size: len(log(run)) > size)
            nursery.cancel_scope.cancel()
    await end(bench, run)
    await bench.finish(run)
    numbers = [int(line) for line in log(run).split()]
    assert numbers == list(range(1, len(numbers) + 1))


async def test_output_that_cannot_be_backfilled_is_reported(bench):
    run = bench.new_run(STEPS, logging={"type": "none"})
    await bench.start(run)
    await bench.host.keeper.forget(run)
    bench.new_driver()
    await bench.driver.recover(run)
    await bench.driver.destroy(run)
    assert "Some output may be missing" in bench.events[0]


async def test_only_our_own_orphans_are_reaped(bench):
    live, orphan = bench.new_run(), bench.new_run()
    await bench.start(live)
    await bench.start(orphan)
    ours = {"corelet.agent_id": bench.host.agent_id, "corelet.run_id": "x"}
    others = [
        bench.client.create_container(IMAGE),
        bench.client.create_container(IMAGE, labels=ours),
        bench.client.create_container(
            IMAGE, name="corelet-x", labels=ours | {"corelet.agent_id": "another"}
        ),
    ]
    for setting in ({"enabled": False}, {"dry_run": True}):
        bench.new_driver(gc={"dangling_containers": setting})
        await bench.driver.reap(frozenset)
        assert bench.partitions.pids(orphan.cgroup)

    bench.new_driver()
    await bench.driver.reap(lambda: frozenset([live.id]))
    assert bench.partitions.pids(orphan.cgroup) == []
    assert bench.inspect(live)["State"]["Running"]
    for container in others:
        bench.client.remove_container(container)  # Fails if it was reaped.


async def test_an_engine_restart_with_live_restore_is_not_an_exit(bench, docker_engine):
    running, ending = bench.new_run(STEPS), bench.new_run(STEPS)
    results = {}

    async def finish(run):
        results[run.id] = await bench.finish(run)

    async with trio.open_nursery() as nursery:
        pid = (await bench.start(running)).pid
        await bench.start(ending)
        for run in (running, ending):
            nursery.start_soon(finish, run)
            await logged_step(run, 0)
        await trio.to_thread.run_sync(lambda: docker_engine.stop(live_restore=True))
        try:
            await step(running, 1)
            await end(bench, ending)
            assert results == {}
        finally:
            await trio.to_thread.run_sync(lambda: docker_engine.start(live_restore=True))
        await eventually(lambda: log(running) == "0\n1\n" and ending.id in results)
        await logged_step(running, 2)
        assert running.id not in results
        assert cpus_of(pid) == bench.split.share
        await end(bench, running)

    assert [result.exit_code for result in results.values()] == [5, 5]
    assert (log(running), log(running, "stderr")) == ("0\n1\n2\nlast\n", "e0\ne1\ne2\n")
    # What a container writes while no engine runs is lost to Docker too, if it exits meanwhile.
    assert log(ending) in ("0\n", "0\nlast\n")


async def test_an_engine_restart_without_live_restore_is_an_exit(bench, docker_engine):
    run = bench.new_run()
    await bench.start(run)
    await eventually(lambda: log(run))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.to_thread.run_sync, docker_engine.restart)
        assert (await bench.finish(run)).exit_code == 7
    assert log(run) == "ready\n"
    assert (await bench.run_to_end(bench.new_run("exit 2"))).exit_code == 2


async def test_an_engine_is_asked_for_its_settings_once_and_again_after_a_restart(
    proxy, bench, docker_engine
):
    bench.new_driver(endpoint=proxy.endpoint)

    async def asked_by_a_start():
        before = proxy.count(b"/info")
        assert (await bench.run_to_end(bench.new_run("exit 2"))).exit_code == 2
        await trio.testing.wait_all_tasks_blocked(0.2)
        return proxy.count(b"/info") - before

    await asked_by_a_start()  # It is the first container that opens the stream of events.
    assert [await asked_by_a_start(), await asked_by_a_start()] == [1, 0]
    await trio.to_thread.run_sync(docker_engine.restart)
    assert await asked_by_a_start() == 1


@pytest.mark.parametrize("call", ["prepare", "start"])
async def test_a_start_waits_for_an_engine_that_is_away(proxy, bench, nursery, tmp_path, call):
    socket = tmp_path / "later"
    bench.new_driver(endpoint=f"unix://{socket}")
    run = bench.new_run("echo once")
    nursery.start_soon(serve_later, nursery, proxy, socket)
    await getattr(bench.driver, call)(run)
    if call == "prepare":
        await bench.driver.start(run)
    assert (await bench.finish(run)).exit_code == 0
    assert (proxy.count(b"/start"), log(run)) == (1, "once\n")


async def test_a_start_that_never_reached_the_engine_is_asked_for_again(
    bench, docker_engine, nursery, monkeypatch
):
    run, capture = bench.new_run("echo once"), bench.host.keeper.capture

    async def come_back():
        await trio.testing.wait_all_tasks_blocked(0.05)
        await trio.to_thread.run_sync(docker_engine.start)

    async def capture_and_lose_the_engine(*arguments, **options):
        await capture(*arguments, **options)
        bench.host.keeper.capture = capture
        await trio.to_thread.run_sync(docker_engine.kill)
        with pytest.raises(DriverError):  # So the next call begins by asking for its version.
            await bench.driver.signal(run, SIGTERM)
        nursery.start_soon(come_back)

    monkeypatch.setattr(bench.host.keeper, "capture", capture_and_lose_the_engine)
    assert (await bench.run_to_end(run)).exit_code == 0
    assert log(run) == "once\n"


async def test_a_new_driver_waits_for_the_engine_to_clean_up(proxy, bench, nursery, tmp_path):
    run = bench.new_run(STEPS)
    await bench.start(run)
    await bench.host.keeper.forget(run)
    await end(bench, run)
    socket = tmp_path / "later"
    bench.new_driver(endpoint=f"unix://{socket}")
    nursery.start_soon(serve_later, nursery, proxy, socket)
    await bench.driver.destroy(run)
    assert (log(run), bench.containers()) == ("last\n", [])


async def test_a_hung_engine_is_unhealthy_and_no_exit(proxy, bench, monkeypatch):
    run, other = bench.new_run(), bench.new_run()
    await bench.start(run)
    await eventually(lambda: log(run))
    monkeypatch.setattr(_engine, "DEADLINES", _engine.Deadlines(1, 1, 1))
    bench.new_driver(endpoint=proxy.endpoint)
    assert (await bench.driver.fingerprint()).healthy
    assert await bench.driver.recover(run)

    async def expect_no_answer(call, *arguments):
        with pytest.raises(DriverError, match="did not answer in 1 s") as caught:
            await call(*arguments)
        assert caught.value.recoverable

    proxy.hang()
    async with trio.open_nursery() as waiting:
        waiting.start_soon(bench.driver.wait, run)
        async with trio.open_nursery() as nursery:
            for call in [bench.driver.prepare, bench.driver.start, bench.driver.recover] * 5:
                nursery.start_soon(expect_no_answer, call, other)
            nursery.start_soon(expect_no_answer, bench.driver.reap, frozenset)
            found = await bench.driver.fingerprint()
        assert (found.healthy, found.detected) == (False, True)
        assert "did not answer" in found.reason
        assert waiting.child_tasks

        proxy.resume()
        assert (await bench.driver.fingerprint()).healthy
        await bench.driver.stop(run, SIGTERM)
    assert (await bench.finish(run)).exit_code == 7


@pytest.mark.parametrize("call", [b"/containers/create", b"/start"])
async def test_a_call_that_timed_out_may_have_worked(proxy, bench, monkeypatch, call):
    monkeypatch.setattr(_engine, "DEADLINES", _engine.Deadlines(slow_s=3))
    bench.new_driver(endpoint=proxy.endpoint)
    proxy.hang(call)
    run = bench.new_run("echo once")
    assert (await bench.run_to_end(run)).exit_code == 0
    assert (proxy.count(call), log(run), bench.containers()) == (1, "once\n", [])


async def test_a_hung_call_does_not_hold_up_our_exit(proxy):
    script = """
import sys, trio
from corelet.drivers import Host
from corelet.drivers.docker import DockerDriver, PluginConfig

async def main():
    driver = DockerDriver(PluginConfig(endpoint=sys.argv[1]), Host(agent_id="a", keeper=None))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(driver.serve)
        nursery.start_soon(driver.reap, frozenset)
        await trio.to_thread.run_sync(sys.stdin.read)
        nursery.cancel_scope.cancel()

trio.run(main)
"""
    proxy.hang(b"/containers/json")
    command = [sys.executable, "-c", script, proxy.endpoint]
    process = await trio.lowlevel.open_process(command, stdin=subprocess.PIPE)
    await eventually(lambda: proxy.count(b"/containers/json"))
    await process.stdin.aclose()
    with trio.fail_after(_engine.DEADLINES.quick_s / 2):
        assert await process.wait() == 0


async def test_no_engine_is_not_detected_and_an_idle_driver_dials_nothing(
    proxy, bench, tmp_path, monkeypatch
):
    bench.new_driver(endpoint=proxy.endpoint)
    await trio.testing.wait_all_tasks_blocked(0.1)
    assert proxy.requests == []

    monkeypatch.setattr(_engine, "DEADLINES", _engine.Deadlines(quick_s=1))
    bench.new_driver(endpoint=f"unix://{tmp_path}/absent")
    found = await bench.driver.fingerprint()
    assert (found.healthy, found.detected) == (False, False)
    assert "Install and start Docker" in found.reason
    run = bench.new_run()
    with pytest.raises(DriverError, match="Install and start Docker"):
        await bench.driver.prepare(run)
    await bench.driver.destroy(run)
    await bench.driver.reap(frozenset)


@pytest.fixture
def tls_settings(docker_engine, tmp_path):
    """For the engine, which listens on a port too and demands a client's certificate."""
    files = make_certificates(tmp_path)
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    tls = {"tlscacert": files["ca"], "tlscert": files["cert"], "tlskey": files["key"]}
    docker_engine.restart(
        settings={"hosts": [docker_engine.host, endpoint], "tlsverify": True, **tls}
    )
    yield {"endpoint": endpoint, "tls": files}
    docker_engine.restart()


async def test_an_engine_behind_tls(tls_settings, bench):
    bench.new_driver(**tls_settings | {"tls": tls_settings["tls"] | {"ca": "/dev/null"}})
    assert "is unusable" in (await bench.driver.fingerprint()).reason

    bench.new_driver(**tls_settings)
    run = bench.new_run()
    await bench.start(run)
    await eventually(lambda: log(run))
    async with bench.driver.exec(run, ["cat"], tty=False) as session:
        await session.stdin.send_all(b"hello")
        await session.stdin.aclose()
        assert await read_all(session.stdout) == "hello"
    await bench.driver.stop(run, SIGTERM)
    assert (await bench.finish(run)).exit_code == 7
    assert log(run) == "ready\n"
