"""A fault in the keeper costs one run at most, and an agent can find the runs that it holds."""

import socket
import sys
from pathlib import Path
from signal import SIGTERM

import pytest
import trio

from corelet.drivers import Started
from corelet.drivers.keeper import open_keeper
from tests.drivers.keeper.support import Gate, frame, has_ended, logged, make_run, shell, until

# A launcher. It starts the keeper with one method that raises whenever its condition holds.
PLANT = """
import importlib, os, sys
_, target, condition, *command = sys.argv
main, directory, *pidfd = command[command.index("utf8") + 1 :]
sys.path.append(os.path.dirname(main))
module, class_, name = target.split(".")
class_ = getattr(importlib.import_module(f"_process.{module}"), class_)
real, calls = getattr(class_, name), []

def faulty(self, *arguments, **options):
    calls.append(1)
    if eval(condition):
        raise ZeroDivisionError("planted")
    return real(self, *arguments, **options)

setattr(class_, name, faulty)
importlib.import_module("_process.start").main(directory, *map(int, pidfd))
"""
IS_BAD_RUN = "self.id.startswith('bad')"
IS_BAD_LOG = "self._stem.startswith('bad')"


def planted(target, condition):
    return (sys.executable, "-I", "-S", "-c", PLANT, target, condition)


@pytest.mark.parametrize(
    ("target", "condition", "script"),
    [
        ("logs.RotatedLog.splice", IS_BAD_LOG, "read _ < gate; echo text; exec sleep 600"),
        ("run.KeptRun.ended", IS_BAD_RUN, "read _ < gate"),
    ],
)
async def test_a_fault_ends_its_own_run_and_no_other(tmp_path, target, condition, script):
    good, bad = make_run(tmp_path, "good"), make_run(tmp_path, "bad")
    good_gate, bad_gate = Gate(good), Gate(bad)
    launcher = planted(target, condition)
    async with open_keeper(tmp_path / "keeper", outlive=False, launcher=launcher) as keeper:
        pid = keeper.pid
        await keeper.launch(good, shell(good, "read _ < gate; echo fine; exit 3"))
        started = await keeper.launch(bad, shell(bad, script))
        await bad_gate.open()
        result = await keeper.wait(bad)
        assert result.exit_code is None and "ZeroDivisionError('planted')" in result.message
        assert has_ended(started.pid)
        await keeper.forget(bad)
        await good_gate.open()
        assert ((await keeper.wait(good)).exit_code, logged(good)) == (3, "fine\n")
        assert keeper.pid == pid
    assert "ZeroDivisionError: planted" in (tmp_path / "keeper/keeper.log").read_text()


async def test_a_fault_in_a_containers_stream_is_told_to_its_task(tmp_path):
    events = []
    run = make_run(tmp_path, "bad", emit=events.append)
    launcher = planted("logs.RotatedLog.write", IS_BAD_LOG)
    async with open_keeper(tmp_path / "keeper", outlive=False, launcher=launcher) as keeper:
        pid, (ours, engine) = keeper.pid, socket.socketpair()
        with ours, engine:
            await keeper.capture(run, ours.fileno())
            engine.sendall(frame(1, b"text\n"))
            await keeper.wait_logged(run)
        assert keeper.pid == pid
    assert ["planted" in event for event in events] == [True]


async def test_a_record_that_cannot_be_restored_does_not_keep_the_keeper_from_starting(tmp_path):
    good, bad = make_run(tmp_path, "good"), make_run(tmp_path, "bad")
    launcher = planted("run.KeptRun.restore", IS_BAD_RUN)
    async with open_keeper(tmp_path / "keeper", outlive=False, launcher=launcher) as keeper:
        started = await keeper.launch(good, shell(good, "exec sleep 600"))
        await keeper.launch(bad, shell(bad, "true"))
        await keeper.wait(bad)
        await trio.run_process(["kill", "-KILL", str(keeper.pid)])
        assert await keeper.find(good) == started
        assert "planted" in (await keeper.wait(bad)).message


async def test_a_fault_that_is_no_runs_is_survived(tmp_path):
    launcher = planted("connection.AgentConnection._step", "len(calls) == 2")
    async with open_keeper(tmp_path / "keeper", outlive=False, launcher=launcher) as keeper:
        pid = keeper.pid
        assert await keeper.held_run_ids() == set() and keeper.pid == pid
    assert "planted" in (tmp_path / "keeper/keeper.log").read_text()


async def test_a_fault_in_telling_one_task_does_not_end_the_agents_connection(tmp_path):
    run = make_run(tmp_path, "bad", emit=lambda _message: 1 / 0)
    gate = Gate(run)
    launcher = planted("run.KeptRun.ended", IS_BAD_RUN)
    async with open_keeper(tmp_path / "keeper", outlive=False, launcher=launcher) as keeper:
        await keeper.launch(run, shell(run, "read _ < gate"))
        await gate.open()  # Only now, or the planted fault could fail the launch.
        await keeper.wait(run)
        assert await keeper.find(run) == Started(None)


async def test_runs_are_listed_signalled_and_forgotten_by_id_alone(tmp_path):
    runs = [make_run(tmp_path / "an-alloc", f"task{number:02}") for number in range(3)]
    async with open_keeper(tmp_path / "keeper", outlive=False) as keeper:
        pids = [(await keeper.launch(run, shell(run, "exec sleep 600"))).pid for run in runs]
        async with keeper.exec(runs[0], shell(runs[0], "exec sleep 600"), tty=False):
            assert await keeper.held_run_ids() == {run.id for run in runs}
        await keeper.signal_run(runs[0].id, SIGTERM)
        assert (await keeper.wait_run(runs[0].id)).signal == SIGTERM
        await keeper.forget_run(runs[1].id)
        assert has_ended(pids[1])
        assert await keeper.held_run_ids() == {runs[0].id, runs[2].id}
        assert await keeper.running_run_ids() == {runs[2].id}


async def test_more_runs_than_one_message_can_name_are_all_listed(tmp_path):
    runs = [make_run(tmp_path, id=f"{number:0250}") for number in range(140)]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with open_keeper(tmp_path / "keeper", outlive=False) as keeper:
            for run in runs:
                await keeper.capture(run, theirs.fileno())
            assert await keeper.held_run_ids() == {run.id for run in runs}


async def test_the_keeper_does_not_inherit_the_agents_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "secret")
    async with open_keeper(tmp_path, outlive=False) as keeper:
        environ = await until(Path(f"/proc/{keeper.pid}/environ").read_bytes)
    assert b"PATH=" in environ and b"DEPLOY_TOKEN" not in environ
