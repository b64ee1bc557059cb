"""The search for the process behind a TCP connection."""

import contextlib
import os
import socket
import subprocess

import pytest
import trio

from corelet.api import _callers
from corelet.api._callers import TcpCallers, UnknownCallerError, tcp_owner


@pytest.fixture
def connect():
    """Gives a caller's socket, and the kernel's record of it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:

        def connect():
            caller = stack.enter_context(socket.create_connection(listener.getsockname()))
            return caller, tcp_owner(stack.enter_context(listener.accept()[0]))

        yield connect


async def find_all(owners):
    callers, found = TcpCallers(), {}

    async def find(owner):
        with contextlib.suppress(UnknownCallerError):
            found[owner] = await callers.find(*owner)

    async with trio.open_nursery() as nursery:
        for owner in owners:
            nursery.start_soon(find, owner)
    return [found.get(owner) for owner in owners]


async def test_a_process_that_calls_again_is_found_without_a_search(connect, monkeypatch):
    [first], listed, listdir = await find_all([connect()[1]]), [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    assert await find_all([connect()[1]]) == [first]
    assert (first.uid, listed) == (os.geteuid(), [f"/proc/{os.getpid()}/fd"])


async def test_callers_that_come_together_share_a_search(connect, monkeypatch):
    judged, is_task = [], _callers.is_task
    monkeypatch.setattr(_callers, "is_task", lambda pid: judged.append(pid) or is_task(pid))
    assert all(await find_all([connect()[1] for _ in range(50)]))
    assert len(judged) == 2  # For the first alone, and for the rest.


async def test_each_caller_in_a_shared_search_is_judged_by_its_own_process(connect):
    ours = [connect()[1] for _ in range(3)]
    (closed, nobodys), (given, tasks) = connect(), connect()
    closed.close()
    with subprocess.Popen(
        ["/bin/sh", "-c", "echo; read line"],
        stdin=given,
        stdout=subprocess.PIPE,
        env={"CORELET_RUN_ID": "run"},
    ) as task:
        given.close()
        try:
            task.stdout.read(1)  # Its environment is in place once it has run.
            found = await find_all([ours[0], tasks, ours[1], nobodys, ours[2]])
        finally:
            task.kill()
    assert [one and one.is_task for one in found] == [False, True, False, None, False]


async def test_a_search_goes_on_if_the_caller_that_began_it_leaves(connect, nursery):
    callers, owners = TcpCallers(), [connect()[1] for _ in range(3)]

    async def find_and_leave(owner):
        with trio.CancelScope() as scope:
            scope.cancel()
            await callers.find(*owner)

    for owner in owners[:2]:
        nursery.start_soon(find_and_leave, owner)
    await trio.lowlevel.checkpoint()
    assert (await callers.find(*owners[2])).uid == os.geteuid()
