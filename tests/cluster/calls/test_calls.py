"""Calls from a pretend server, through `RpcClient`, to the operations of a pretend host."""

import base64
import json
from types import SimpleNamespace

import attrs
import pytest
import trio
import trio.testing

from corelet.cluster.acl import EVERYTHING, AclUnavailableError, Permissions, TokenError
from corelet.cluster.calls import CallHandler
from corelet.cluster.calls._streaming import STREAMING_METHODS
from corelet.cluster.calls._unary import UnaryCalls
from corelet.cluster.rpc import time_from_wire
from corelet.registry import DynamicMeta
from corelet.runtime.operations import OperationError, Operations
from corelet.store import StoreError
from tests.cluster.rpc.pretend import WINDOW, Network
from tests.runtime.operations.node import open_node

EXEC = "Allocations.Exec"


class PretendAcl:
    """A token is the list of what it may do: capabilities, or `node-read` or `node-write`."""

    async def resolve(self, token):
        if token in ("unknown", "unheard"):
            raise (TokenError if token == "unknown" else AclUnavailableError)("no such token")
        namespace, _, words = token.rpartition(":")
        node = next((word[5:] for word in words.split() if word.startswith("node-")), "")
        rules = {
            "Namespaces": [{"Name": namespace or "default", "Capabilities": words.split()}],
            "Node": {"Policy": node},
        }
        return EVERYTHING if token == "all" else Permissions.from_rules([rules])


class PretendControls:
    def __init__(self):
        self.meta = DynamicMeta(SimpleNamespace(stage=lambda *_: None, flush=self._flush), {}, list)

    async def _flush(self):
        if "full" in self.meta.dynamic:
            raise StoreError("the disk is full")

    async def collect(self, alloc_id):
        return False

    async def collect_all(self):
        pass


class Caller:
    def __init__(self, node, connection):
        self.node, self.connection = node, connection

    async def call(self, method, token="all", **arguments):
        """The error's text, and the reply."""
        stream = self.connection.open(b"\x01")
        header = {"ServiceMethod": method, "Seq": 7}
        await stream.send(header, {"AuthToken": token, "AllocID": "a", **arguments})
        answer, reply = await stream.receive(), await stream.receive()
        assert answer.items() >= header.items()
        return answer["Error"], reply

    async def stream(self, method, token="all", **arguments):
        stream = self.connection.open(b"\x05")
        await stream.send({"Method": method})
        assert await stream.receive() == {"Error": ""}
        await stream.send({"AuthToken": token, "AllocID": "a", **arguments})
        return stream

    async def status(self, method, token, **arguments):
        """As a user's HTTP client would get it, with the message."""
        if method in STREAMING_METHODS:
            stream = await self.stream(method, token, **arguments)
            error = (await stream.receive() or {}).get("Error")
            return (error["Code"], error["Message"]) if error else (200, "")
        text, _ = await self.call(method, token, **arguments)
        code, _, message = text.removeprefix("RPC Error:: ").partition(",")
        return int(code or 200), message

    async def exec(self, **arguments):
        stream = await self.stream(EXEC, Task="web", Cmd=["sh"], **arguments)
        await trio.testing.wait_all_tasks_blocked()
        return stream, self.node.driver.session


async def payloads(stream):
    """All but the keep-alives."""
    found = []
    while message := await stream.receive():
        found.append(message["Payload"])
    return [payload for payload in found if payload != b"{}"]


@pytest.fixture
async def caller(tmp_path, monkeypatch):
    async with open_node(tmp_path) as node, trio.open_nursery() as nursery:
        network = Network(monkeypatch, nursery)
        server = network.add("127.0.0.1")
        calls = CallHandler(node.operations, PretendAcl(), PretendControls())
        await network.link(server.host, handler=calls.handle).wait_connection()
        yield Caller(node, server.connections[0])
        nursery.cancel_scope.cancel()


NEEDS = {
    "Allocations.Checks": ["read-job"],
    "Allocations.Exec": ["alloc-exec alloc-node-exec"],
    "Allocations.GarbageCollect": ["submit-job", "gc-allocation"],
    "Allocations.GarbageCollectAll": ["node-write"],
    "Allocations.Restart": ["alloc-lifecycle"],
    "Allocations.Signal": ["alloc-lifecycle"],
    "Allocations.Stats": ["read-job"],
    "ClientStats.Stats": ["node-read", "node-write"],
    "FileSystem.List": ["read-fs"],
    "FileSystem.Logs": ["read-logs", "read-fs"],
    "FileSystem.Stat": ["read-fs"],
    "FileSystem.Stream": ["read-fs"],
    "NodeMeta.Apply": ["node-write"],
    "NodeMeta.Read": ["node-read", "node-write"],
}


def test_every_method_is_in_the_table():
    assert NEEDS.keys() == {*UnaryCalls(None, None).methods, *STREAMING_METHODS}


@pytest.mark.parametrize("method", NEEDS)
async def test_only_the_right_capability_lets_a_call_in(caller, method):
    tokens = {token for needs in NEEDS.values() for token in needs}
    tokens |= {"", "alloc-exec", "alloc-node-exec", "unknown"}
    tokens |= {f"other:{token}" for token in NEEDS[method] if not token.startswith("node-")}
    let_in = set()
    for token in sorted(tokens):
        # A restart that is let in fails harmlessly, and the rest never read that name.
        code, message = await caller.status(method, token, Task="web", TaskName="none")
        assert (code == 403) == message.startswith("Permission denied: ")
        let_in |= {token} if code != 403 else set()
    assert let_in == set(NEEDS[method])
    assert (await caller.status(method, "unheard"))[0] == 503


async def test_an_isolated_task_needs_no_alloc_node_exec(caller, monkeypatch, autojump_clock):
    driver = caller.node.driver
    code, message = await caller.status(EXEC, "alloc-exec", Task="web", Cmd=["sh"])
    assert code == 403 and "needs alloc-node-exec" in message
    assert not hasattr(driver, "session")
    isolating = attrs.evolve(driver.capabilities, filesystem="chroot")
    monkeypatch.setattr(type(driver), "capabilities", isolating)
    await caller.node.operations.restart("a", "web", all_tasks=False)  # A run keeps what it had.
    await trio.sleep(1)
    _, session = await caller.exec(token="alloc-exec")
    assert session.argv == ("sh",)


@pytest.mark.parametrize(
    ("method", "arguments", "code", "why"),
    [
        ("Allocations.Stats", {"AllocID": "b"}, 404, "Unknown allocation"),
        ("Allocations.Signal", {"Signal": 9}, 400, "cannot read the request"),
        ("Allocations.Signal", {"Signal": b"\xff"}, 400, "cannot send the signal"),
        ("Allocations.GarbageCollect", {}, 409, "has not ended"),
        ("FileSystem.List", {"Path": "web/secrets"}, 403, "never served"),
        ("FileSystem.Stat", {"Path": "../.."}, 403, "cannot read"),
        ("FileSystem.Stat", {"Path": b"\xff"}, 404, "cannot read"),
        ("FileSystem.Stream", {"Path": "web/secrets/token"}, 403, "never served"),
        ("FileSystem.Stream", {"Path": "x", "Offset": -1}, 400, "Offset"),
        ("FileSystem.Stream", {"Path": "x", "Origin": "middle"}, 400, "Origin"),
        ("FileSystem.Logs", {"Task": "web"}, 400, "stdout or stderr"),
        ("NodeMeta.Apply", {"Meta": None}, 400, "at least one key"),
        ("NodeMeta.Apply", {"Meta": {"a..b": "1"}}, 400, "names joined by dots"),
        ("NodeMeta.Apply", {"Meta": {"full": "1"}}, 503, "the disk is full"),
        (EXEC, {"Task": "web", "Cmd": None}, 400, "it is empty"),
        (EXEC, {"Task": "web", "Cmd": ["missing"]}, 400, "cannot find the program"),
        (EXEC, {"Task": "web", "Cmd": ["sh"], "Action": "no"}, 404, "cannot find action"),
        ("CSI.NodeDetachVolume", {}, 501, "CSI.NodeDetachVolume' on this node: corelet has no CSI"),
        ("New.Thing", {}, 501, "does not have that call"),
    ],
)
async def test_a_refusal_has_its_status_and_reason(caller, method, arguments, code, why):
    found_code, message = await caller.status(method, "all", **arguments)
    assert found_code == code and why in message, message


async def test_exec_can_be_switched_off_for_everyone(caller):
    node = caller.node
    operations = Operations(node.client, node.context, None, None, disable_remote_exec=True)
    with pytest.raises(OperationError, match=r"has set client\.disable_remote_exec") as caught:
        async with operations.exec("a", "web", ["sh"], tty=False):
            pass
    assert caught.value.http_status == 403


async def test_a_streaming_method_that_we_lack_is_refused_by_name(caller):
    stream = await caller.stream("Agent.Monitor")
    assert "cannot serve 'Agent.Monitor'" in (await stream.receive())["Error"]["Message"]


@pytest.mark.parametrize("first", [b"\x09", b"\x01\xc1", b"\x05\x07"])
async def test_a_garbled_call_ends_only_its_own_stream(caller, first):
    assert await caller.connection.open(first).receive() is None
    assert await caller.status("NodeMeta.Read", "all") == (200, "")


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("empty", b"", "text/plain; charset=utf-8"),
        ("page.html", b"<script>", "text/plain; charset=utf-8"),
        ("a.PNG", b"\x89PNG\0", "image/png"),
        ("page.html", b"<script>\0", "application/octet-stream"),
        ("core", b"\0", "application/octet-stream"),
    ],
)
async def test_stat_gives_a_go_time_and_what_the_web_ui_needs(caller, name, content, kind):
    path = caller.node.root / name
    path.write_bytes(content)
    info = (await caller.call("FileSystem.Stat", Path=name))[1]["Info"]
    assert (info["Name"], info["Size"], info["ContentType"]) == (name, len(content), kind)
    assert abs(time_from_wire(info["ModTime"]) - path.stat().st_mtime_ns) < 2000


async def test_a_file_comes_plain_or_framed_from_its_offset_to_its_limit(caller):
    (caller.node.root / "f").write_bytes(b"0123\xff56789")
    part = {"Path": "f", "Origin": "end", "Offset": 7, "Limit": 3}
    plain = await caller.stream("FileSystem.Stream", PlainText=True, **part)
    assert await payloads(plain) == [b"3\xff5"]
    (framed,) = await payloads(await caller.stream("FileSystem.Stream", **part))
    data = base64.b64encode(b"3\xff5").decode()
    assert json.loads(framed) == {"Data": data, "File": "f", "Offset": 6}


async def test_following_logs_answers_at_once_and_ends_when_the_user_leaves(caller):
    stream = await caller.stream("FileSystem.Logs", Task="web", LogType="stderr", Follow=True)
    assert await stream.receive() == {"Payload": b"{}"}
    (caller.node.logs / "web.stderr.0").write_bytes(b"new")
    assert json.loads((await stream.receive())["Payload"])["Data"] == "bmV3"
    stream.close()
    assert await stream.receive() is None


async def test_exec_carries_input_size_output_and_the_exit_code(caller):
    stream, session = await caller.exec(Tty=True)
    await stream.send(
        {"Stdin": None, "TtySize": {"Height": 24, "Width": 80, "XXX_sizecache": 0}},
        {"Stdin": None, "TtySize": None},
        {"Stdin": {"Data": b"\xff\0", "Close": False}},
        {"Stdin": {"Data": None, "Close": True}},
    )
    assert b"".join([data async for data in session.typed]) == b"\xff\0"
    assert (session.tty, session.sizes) == (True, [(24, 80)])
    await session.err.send_all(b"oh")
    session.exit(3)
    *outputs, last = map(json.loads, await payloads(stream))
    assert {"stderr": {"data": "b2g="}} in outputs and {"stdout": {"close": True}} in outputs
    assert last == {"exited": True, "result": {"exit_code": 3}}


async def test_bad_input_ends_an_exec_with_the_reason(caller):
    stream, session = await caller.exec()
    await stream.send({"TtySize": {"Height": -1}})
    assert "tty_size.height" in (await stream.receive())["Error"]["Message"]
    assert session.left.is_set()


async def test_a_user_who_leaves_ends_a_command_that_reads_nothing(caller, mock_clock):
    stream, session = await caller.exec()
    session.stdin.send_all_hook = trio.sleep_forever
    await stream.send(*[{"Stdin": {"Data": bytes(WINDOW // 4)}}] * 3)
    await trio.testing.wait_all_tasks_blocked()
    mock_clock.jump(2)
    assert await stream.receive() == {"Payload": b"{}"}
    stream.close()
    await session.left.wait()


async def test_a_lost_connection_ends_its_commands(caller):
    _, session = await caller.exec()
    caller.connection.drop()
    await session.left.wait()
