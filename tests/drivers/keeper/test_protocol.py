import contextlib
import json
import os
import socket

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from corelet.drivers import DriverError
from corelet.drivers.keeper import open_keeper
from corelet.drivers.keeper._process import protocol
from tests.drivers.keeper.support import make_run, other_agent, shell

LOGS = {"directory": "", "prefix": "t", "max_files": 1, "max_file_bytes": 1, "disabled": True}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=4,
)
REQUESTS = st.fixed_dictionaries(
    {"id": st.integers(), "op": st.sampled_from(list(protocol.REQUESTS)) | VALUES},
    optional={
        "run": st.sampled_from(["a", "..", "a/b"]) | VALUES,
        "parent": VALUES,
        "after": VALUES,
        "signal": VALUES,
        "logs": st.just(LOGS) | VALUES,
        "version": VALUES,
        "outlive": st.just(True),
    },
)


@contextlib.contextmanager
def connect(directory):
    with contextlib.chdir(directory), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.settimeout(30)
        sock.connect(protocol.SOCKET_NAME)
        yield sock


def ask(sock, request, fds=()):
    socket.send_fds(
        sock, [request if isinstance(request, bytes) else protocol.encode(request)], fds
    )
    return json.loads(sock.recv(protocol.MAX_MESSAGE_BYTES))


def hello(version=protocol.VERSION):
    return {"id": 0, "op": "hello", "version": version, "outlive": True}


@pytest.mark.parametrize(
    ("fields", "fd_count", "complaint"),
    [
        ({"op": "dance"}, 0, "no such request"),
        ({"op": "wait"}, 0, "'run' must be of type str"),
        ({"op": "wait", "run": "../x"}, 0, "letters, digits"),
        ({"op": "signal", "run": "a", "signal": True}, 0, "'signal' must be of type int"),
        ({"op": "launch", "run": "a", "logs": LOGS}, 0, "got 0 of 1 descriptors"),
        ({"op": "launch", "run": "a", "logs": LOGS | {"prefix": "../x"}}, 1, "no file name"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(fields, fd_count, complaint):
    with pytest.raises(protocol.KeeperError, match=complaint):
        protocol.check_request({"id": 1, **fields}, fd_count)


def test_the_keeper_answers_any_packet_and_leaks_nothing(tmp_path):
    with (
        other_agent(tmp_path, outlive=False) as (pid, _),
        connect(tmp_path) as sock,
        open(os.devnull) as null,
    ):
        ask(sock, hello())
        ask(sock, hello())
        descriptors = os.listdir(f"/proc/{pid}/fd")

        @given(REQUESTS | VALUES | st.binary(min_size=1), st.integers(0, 5))
        def fuzz(request, fd_count):
            assert "id" in ask(sock, request, [null.fileno()] * fd_count)

        fuzz()
        assert "not a JSON object" in ask(sock, b"[" * 100_000)["error"]
        assert ask(sock, hello())["pid"] == pid
        assert os.listdir(f"/proc/{pid}/fd") == descriptors


def test_an_agent_of_another_version_learns_ours_and_can_do_nothing(tmp_path):
    with other_agent(tmp_path, outlive=False), connect(tmp_path) as sock:
        assert ask(sock, hello(version=999))["version"] == protocol.VERSION
        assert "no `hello`" in ask(sock, {"id": 1, "op": "forget", "run": "a"})["error"]


async def test_a_keeper_of_a_later_version_is_named(tmp_path, monkeypatch):
    with other_agent(tmp_path, outlive=False):
        monkeypatch.setattr(protocol, "VERSION", 1)
        with pytest.raises(DriverError, match="speaks version 4 and this agent version 1"):
            async with open_keeper(tmp_path, outlive=False):
                pass


async def test_an_agent_that_reads_nothing_does_not_stop_the_keeper(tmp_path):
    run = make_run(tmp_path)
    async with open_keeper(tmp_path / "keeper", outlive=False) as keeper:
        with connect(tmp_path / "keeper") as deaf:
            for _ in range(3000):
                protocol.send(deaf, hello())
            with trio.fail_after(30):
                await keeper.launch(run, shell(run, "exit 4"))
                assert (await keeper.wait(run)).exit_code == 4
