import os
import socket
import ssl
import stat

import attrs
import h11
import pytest
import structlog
import trio
from starlette.responses import StreamingResponse
from starlette.websockets import WebSocketDisconnect

from corelet.acl import EVERYTHING
from corelet.api import ApiLimits, ApiSettings, ApiStartError, TlsSettings, page_routes, serve_api
from corelet.api._access import Access
from corelet.api._callers import Caller, UnknownCallerError, tcp_owner
from corelet.api._gate import Gate
from corelet.api._guard import Credentials
from corelet.api._http import ApiError, flag, json_response, read_json, until_disconnect
from corelet.api._processes import names_a_task
from corelet.api._rules import PUBLIC
from corelet.runtime.runners._run_records import new_run_id
from tests.api.calling import Route, WebSocketRoute, open_api, read_reply


class App:
    def __init__(self):
        self.bodies, self.chunks = [], 0
        self.began, self.ended = trio.Event(), trio.Event()
        self.routes = [
            Route("/echo", self.echo, methods=["GET", "PUT"]),
            Route("/wait", self.wait),
            Route("/fault", self.fault),
            Route("/endless", self.endless),
            WebSocketRoute("/socket", self.fault),
        ]

    async def echo(self, request):
        self.bodies.append(await read_json(request))
        return json_response([self.bodies[-1], flag(request, "on")], index=7)

    async def wait(self, request):
        try:
            async with until_disconnect(request):
                if flag(request, "refuse"):
                    raise ApiError(409, "refused inside")
                self.began.set()
                await trio.sleep_forever()
        finally:
            self.ended.set()

    async def fault(self, request):
        raise KeyError("private detail")

    async def endless(self, request):
        async def respond(scope, receive, send):
            try:
                await StreamingResponse(self)(scope, receive, send)
            finally:
                self.ended.set()

        return respond

    def __aiter__(self):
        return self

    async def __anext__(self):
        self.chunks += 1
        self.began.set()
        return bytes(1 << 16)


@pytest.fixture
def app():
    return App()


@pytest.fixture
async def api(app, tmp_path):
    async with open_api(app.routes, socket_path=tmp_path / "s", allowed_hosts={"Node.Test"}) as api:
        yield api


@pytest.mark.parametrize("unix", [False, True])
async def test_the_agents_user_gets_in(api, unix):
    reply = await api.call("PUT", "/echo?on=T", b'\xef\xbb\xbf{"a": 1}\r\n', unix=unix)
    assert reply.json() == [{"a": 1}, True]
    assert reply.headers["x-nomad-index"] == "7"
    assert stat.S_IMODE(api.socket_path.stat().st_mode) == 0o600


async def test_the_agents_user_gets_in_over_ipv6(app):
    async with open_api(app.routes, address="::1") as api:
        assert (await api.get("/echo")).status == 200


@pytest.mark.parametrize(
    ("caller", "why"),
    [
        (Caller(uid=0, gids=frozenset()), None),
        (Caller(uid=54321, gids=frozenset({5, 77})), None),
        (Caller(uid=54321, gids=frozenset({5})), "user 54321 may not"),
        (Caller(uid=0, gids=frozenset({77}), is_task=True), "a task may not"),
    ],
)
def test_who_gets_in_without_a_token(caller, why):
    access = Access(ApiSettings(group="77"), 77)
    if why is None:
        assert access.check_caller(caller) is None
    else:
        with pytest.raises(ApiError, match=why):
            access.check_caller(caller)


@pytest.mark.parametrize(
    "line", ["3:cpuset:/c/share/{}/container", "0::/c.slice/c-reserve.slice/c-reserve-{}.slice"]
)
def test_a_task_is_known_by_its_cgroup(line):
    run_id = new_run_id("1ca0812f-c53d-5758-24b5-acd53861d3f5", "web", 2, chance=0.5)
    cgroups = line.format(run_id).encode()
    assert names_a_task(cgroups, b"0::/")
    assert not names_a_task(cgroups, cgroups)
    assert not names_a_task(b"0::/system.slice/docker-" + b"a" * 64 + b".scope", b"0::/")


def test_a_closed_socket_is_not_taken_for_roots():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as caller:
            accepted, _ = listener.accept()
            assert tcp_owner(accepted) == (os.geteuid(), os.fstat(caller.fileno()).st_ino)
        with accepted, pytest.raises(UnknownCallerError):
            tcp_owner(accepted)


@pytest.mark.parametrize(
    ("headers", "unix", "status"),
    [
        ({}, False, 403),
        ({}, True, 200),
        ({"X-Nomad-Token": "right"}, False, 200),
        ({"Authorization": "bearer right"}, False, 200),
        ({"Authorization": "Basic right"}, False, 403),
        ({"X-Nomad-Token": "righ\xe9"}, False, 403),
        ({"X-Nomad-Token": "wrong"}, True, 403),
    ],
)
async def test_the_token_is_demanded_of_every_tcp_caller(app, tmp_path, headers, unix, status):
    async with open_api(app.routes, token="right", socket_path=tmp_path / "s") as api:
        assert (await api.get("/echo", headers, unix=unix)).status == status


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST.", "[::1]:4646", "node.test"])
async def test_our_own_names_are_served(api, host):
    assert (await api.get("/echo", {"Host": host, "Origin": f"http://{host}"})).status == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.test"},
        {"Host": "127.0.0.1.other.test"},
        {"Host": "other.test@localhost"},
        {"Host": "192.0.2.1"},
        {"Host": ""},
        {"Origin": "http://other.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
async def test_foreign_sites_are_refused(api, app, headers):
    assert (await api.call("PUT", "/echo", {}, headers)).status == 403
    assert (await api.refused_upgrade("/socket", headers)).status == 403
    assert app.bodies == []


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "text"),
    [
        ("GET", "/v1/none", b"", 404, "/v1/none"),
        ("GET", "/echo/", b"", 404, "/echo/"),
        ("DELETE", "/echo", b"", 405, "cannot DELETE /echo"),
        ("GET", "/echo?on=maybe", b"", 400, "on='maybe'"),
        ("GET", "/wait?refuse=1", b"", 409, "refused inside"),
        ("PUT", "/echo", b"{", 400, "cannot read"),
        ("PUT", "/echo", b'"\xff"', 400, "cannot read"),
        pytest.param("PUT", "/echo", b"[" * 101 + b"]" * 101, 400, "nested", id="deep"),
        pytest.param("PUT", "/echo", b"[" * 10**6, 400, "nested", id="deeper"),
        pytest.param("PUT", "/echo", b" " * (9 << 20), 413, "over 8388608 bytes", id="large"),
    ],
)
async def test_a_bad_request_is_told_its_cause(api, method, path, body, status, text):
    reply = await api.call(method, path, body)
    assert (reply.status, text in reply.text) == (status, True)


async def test_a_fault_is_a_logged_500(api):
    with structlog.testing.capture_logs() as logs:
        replies = [await api.get("/fault"), await api.refused_upgrade("/socket")]
    assert [(reply.status, "private" in reply.text) for reply in replies] == [(500, False)] * 2
    assert [entry["path"] for entry in logs] == ["/fault", "/socket"]
    assert (await api.refused_upgrade("/none")).status == 404


async def test_size_limits(app):
    async with open_api(app.routes, limits=ApiLimits(body_bytes=10, header_bytes=500)) as api:
        assert (await api.get("/echo", {"Padding": "x" * 500})).status == 431
        async with await api.connect() as stream:
            head = api.head("PUT", "/echo", {"Transfer-Encoding": "chunked"})
            await stream.send_all(head + b"1\r\nx\r\n" * 1000)
            assert (await read_reply(stream)).status == 413
    assert app.bodies == []


async def test_a_crowd_on_tcp_leaves_the_unix_socket_open(app, tmp_path):
    limits = ApiLimits(connections=1)
    async with open_api(app.routes, limits=limits, socket_path=tmp_path / "s") as api:
        async with await api.connect() as stream:
            await stream.send_all(api.head("GET", "/wait"))
            await app.began.wait()
            assert (await api.get("/echo")).status == 429
            assert (await api.get("/echo", unix=True)).status == 200
        await app.ended.wait()  # The caller has left.
        await trio.testing.wait_all_tasks_blocked()
        assert (await api.get("/echo")).status == 200


async def test_one_address_is_held_to_its_own_connections(app, tmp_path):
    limits = ApiLimits(connections_per_address=1)
    async with open_api(app.routes, limits=limits, socket_path=tmp_path / "s", token="t") as api:
        token = {"X-Nomad-Token": "t"}
        async with await api.connect() as stream, await api.connect(unix=True):
            await stream.send_all(api.head("GET", "/wait", token))
            await app.began.wait()
            refused = await api.get("/echo", token)
            assert (refused.status, "127.0.0.1 has 1 open" in refused.text) == (429, True)
            assert (await api.get("/echo", token, unix=True)).status == 200
            place = (api.handle.host, api.handle.port)
            async with await trio.open_tcp_stream(*place, local_address="127.0.0.2") as other:
                await other.send_all(api.head("GET", "/echo", token))
                assert (await read_reply(other)).status == 200
        await app.ended.wait()
        await trio.testing.wait_all_tasks_blocked()
        assert (await api.get("/echo", token)).status == 200


async def test_a_handshake_that_never_comes_loses_the_connection_in_its_own_time(app, mock_clock):
    async with open_api(app.routes, limits=ApiLimits(handshake_s=2)) as api:
        api.handle.tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        async with await api.connect() as stream:
            await trio.testing.wait_all_tasks_blocked(0.05)
            mock_clock.jump(1.9)
            await trio.testing.wait_all_tasks_blocked(0.05)
            assert not stream.socket.is_readable()
            mock_clock.jump(0.2)
            assert await stream.receive_some() == b""


async def test_a_caller_that_leaves_between_requests_frees_its_connection(app, tmp_path):
    limits = ApiLimits(connections=1)
    async with open_api(app.routes, limits=limits, socket_path=tmp_path / "s") as api:
        for _ in range(2):
            async with await api.connect(unix=True) as stream:
                await stream.send_all(api.head("GET", "/echo"))
                assert (await read_reply(stream)).status == 200
                await trio.testing.wait_all_tasks_blocked()
            await trio.testing.wait_all_tasks_blocked()


@pytest.mark.parametrize(("is_first", "seconds"), [(True, 11), (False, 121)])
async def test_slow_headers_lose_the_connection(api, mock_clock, is_first, seconds):
    async with await api.connect() as stream:
        if not is_first:
            await stream.send_all(api.head("GET", "/echo"))
            assert (await read_reply(stream)).status == 200
        await stream.send_all(b"GET /echo HTTP/1.1\r\nHo")
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(seconds)
        assert await stream.receive_some() == b""


async def test_a_slow_body_is_refused(app, mock_clock):
    async with open_api(app.routes, token="t") as api, await api.connect() as stream:
        headers = {"Content-Length": 2, "X-Nomad-Token": "t"}
        await stream.send_all(api.head("PUT", "/echo", headers) + b"1")
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(61)
        assert (await read_reply(stream)).status == 408
    assert app.bodies == []


async def test_a_caller_that_never_reads_holds_up_its_reply_and_is_dropped(api, app, mock_clock):
    async with await api.connect(unix=True) as stream:
        await stream.send_all(api.head("GET", "/endless"))
        await app.began.wait()
        await trio.testing.wait_all_tasks_blocked()
        assert app.chunks < 100
        mock_clock.jump(601)
        await app.ended.wait()
        with pytest.raises(h11.RemoteProtocolError):
            await read_reply(stream)


async def test_a_caller_that_never_reads_does_not_delay_shutdown(app, tmp_path, mock_clock):
    async with open_api(app.routes, socket_path=tmp_path / "s") as api:
        stream = await api.connect(unix=True)
        await stream.send_all(api.head("GET", "/endless"))
        await app.began.wait()
        await trio.testing.wait_all_tasks_blocked()
    await stream.aclose()
    assert app.ended.is_set()
    assert not api.socket_path.exists()


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"other_addresses": ("node.test",)}, "write an IP address"),
        ({"address": "node.test"}, "write an IP address"),
        ({"token": ""}, "empty operator token"),
        ({"group": "no-such-group"}, "there is none"),
        ({"tls": TlsSettings(cert_file="/none/c", key_file="/none/k")}, "certificate /none/c"),
    ],
)
async def test_unsafe_or_wrong_settings_stop_the_start(settings, why):
    with pytest.raises(ApiStartError, match=why):
        await serve_api([], ApiSettings(port=0, **settings))


async def test_a_port_or_a_socket_in_use_is_left_to_its_owner(api):
    with pytest.raises(ApiStartError, match=f"port {api.handle.port}: Address already in use"):
        await serve_api([], ApiSettings(port=api.handle.port))
    with pytest.raises(ApiStartError, match="already in use"):
        await serve_api([], ApiSettings(port=0, socket_path=api.socket_path))
    assert (await api.get("/echo", unix=True)).status == 200


async def test_a_crashed_agents_socket_is_replaced(app, tmp_path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(tmp_path / "s"))
    async with open_api(app.routes, socket_path=tmp_path / "s") as api:
        assert (await api.get("/echo", unix=True)).status == 200


async def test_a_caller_whose_leaving_both_cancels_a_route_and_fails_its_read_is_no_fault():
    async def converse(websocket):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            connection.cancel()
            try:
                await trio.sleep_forever()
            finally:
                raise WebSocketDisconnect

    gate = Gate([WebSocketRoute("/", converse)], Access(ApiSettings(), None))
    scope = {"type": "websocket", "path": "/", "headers": [], "query_string": b""}
    scope["credentials"] = Credentials.fixed(EVERYTHING)
    with structlog.testing.capture_logs() as logs, trio.CancelScope() as connection:
        await gate._route(scope, None, None)
    assert connection.cancelled_caught and logs == []


async def test_the_nodes_own_name_is_for_callers_with_a_valid_token(app):
    async with open_api(app.routes, operator_token="right", own_names={"Box"}) as api:
        for host, token, status in [
            ("box:4646", "right", 200),
            ("box.example.test", "right", 200),
            ("box", "", 403),
            ("box", "wrong", 403),
            ("boxer", "right", 403),
        ]:
            assert (await api.get("/echo", {"Host": host, "X-Nomad-Token": token})).status == status


async def test_a_link_from_another_site_opens_the_page_and_no_data(app):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
    async with open_api([*page_routes(), *app.routes]) as api:
        assert (await api.get("/ui", link)).status == 200
        assert (await api.get("/ui/main.js", link | {"Sec-Fetch-Mode": "no-cors"})).status == 403
        assert (await api.get("/echo", link)).status == 403


async def test_a_public_route_takes_any_name_but_only_reads(app):
    routes = [Route("/open", app.echo, needs=PUBLIC, methods=["GET", "PUT"])]
    async with open_api(routes, token="right") as api:
        assert (await api.get("/open", {"Host": "balancer.test"})).status == 200
        assert (await api.call("PUT", "/open")).status == 403


async def test_every_address_is_served(app):
    async with open_api(app.routes, other_addresses=("127.0.0.2", "127.0.0.1")) as api:
        for api.handle.host in "127.0.0.1", "127.0.0.2":
            assert (await api.get("/echo")).status == 200
    wide = ApiSettings(address="127.0.0.1", other_addresses=("0.0.0.0", "::1"))
    assert wide.addresses == ["0.0.0.0", "::1"]


async def test_a_tasks_socket_takes_only_tokens_and_only_so_many_callers(app, tmp_path, nursery):
    limits = ApiLimits(task_connections=2)
    async with open_api(app.routes, operator_token="right", limits=limits) as api:
        listener = socket.create_server(str(tmp_path / "t"), family=socket.AF_UNIX)
        nursery.start_soon(api.handle.serve_task_api, listener)
        own = attrs.evolve(api, socket_path=tmp_path / "t")
        for token, status in ("", 403), ("wrong", 403), ("right", 200):
            headers = {"X-Nomad-Token": token, "Host": "any.test"}
            assert (await own.get("/echo", headers, unix=True)).status == status
            await trio.testing.wait_all_tasks_blocked()
        async with await own.connect(unix=True), await own.connect(unix=True):
            await trio.testing.wait_all_tasks_blocked()
            assert (await own.get("/echo", headers, unix=True)).status == 429
            assert (await api.get("/echo")).status == 200
