import contextlib
import functools

import pytest
import trio

from corelet.hooks.services import _probes
from corelet.hooks.services._check_requests import first_request, follow_redirect
from corelet.hooks.services._check_results import CheckResult
from corelet.hooks.services._probes import Probe, run_probe
from tests.hooks.serving import serving, serving_as_trusted
from tests.hooks.site import check


async def ask(nursery, answer, *, is_endless=False, **fields):
    """The result, and the request that a server of our own saw."""
    seen = bytearray()

    async def serve(stream):
        seen.extend(await stream.receive_some())
        with contextlib.suppress(trio.BrokenResourceError):
            await stream.send_all(answer)
            while is_endless:
                await stream.send_all(answer)

    [listener] = await nursery.start(functools.partial(trio.serve_tcp, serve, 0, host="127.0.0.1"))
    one = check(**{"type": "http", "path": "/a b?key=hunter2", "timeout_ns": 10**11} | fields)
    port = listener.socket.getsockname()[1]
    return await run_probe(Probe(check=one, host="127.0.0.1", port=port)), bytes(seen)


async def test_it_sends_what_the_check_says(nursery):
    header = {"host": ("example",), "X-A": ("1", "2")}
    answer = b"HTTP/1.1 302 Found\r\n\r\n"
    result, seen = await ask(nursery, answer, method="post", header=header, body="hi")
    assert (result.status, result.status_code) == ("success", 302)
    assert seen.startswith(b"POST /a%20b?key=hunter2 HTTP/1.1\r\nHost: example\r\n")
    assert seen.endswith(b"X-A: 1\r\nX-A: 2\r\n\r\nhi")


@pytest.mark.parametrize(
    ("answer", "fields", "words"),
    [
        (b"HTTP/1.1 503 hunter2\r\n\r\nhunter2", {}, "HTTP status 503"),
        (b"hunter2\r\n\r\n", {}, "not HTTP"),
        (b"", {}, "not HTTP"),
        (b"", {"header": {"A": ("hunter2\r\nB: c",)}}, "header cannot be sent"),
        (b"HTTP/1.1 200 OK\r\n\r\n", {"protocol": "https"}, "TLS failed"),
    ],
)
async def test_a_failure_names_its_cause_and_no_secret(nursery, answer, fields, words):
    result, _ = await ask(nursery, answer, **fields)
    assert result.status == "failure"
    assert words in result.output and "hunter2" not in result.output


async def test_a_closed_port_and_a_silent_one(autojump_clock):
    autojump_clock.autojump_threshold = 0.2
    with trio.socket.socket() as held:
        await held.bind(("127.0.0.1", 0))
        probe = Probe(
            check=check(type="http", path="/"), host="127.0.0.1", port=held.getsockname()[1]
        )
        assert (await run_probe(probe)).output.endswith(": connection refused")
        held.listen()
        assert (await run_probe(probe)).output.endswith(": no answer within 1s")


async def test_a_websocket_endpoint_passes(nursery):
    answer = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n\x81\x00"
    header = {"Connection": ("Upgrade",), "Upgrade": ("websocket",)}
    result, _ = await ask(nursery, answer, header=header)
    assert (result.status, result.status_code) == ("success", 101)


async def test_an_interim_answer_is_not_the_result(nursery):
    result, _ = await ask(nursery, b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 503 No\r\n\r\n")
    assert (result.status, result.status_code) == ("failure", 503)


@pytest.mark.parametrize("answer", [b"HTTP/1.1 100 Continue\r\n\r\n" * 100, b"HTTP/1.1 200 " * 100])
async def test_an_answer_that_never_ends_is_cut_off(nursery, answer):
    result, _ = await ask(nursery, answer, is_endless=True)
    assert result.output.endswith("the answer's headers are over 65536 bytes")


async def test_headers_of_the_greatest_size_pass(nursery):
    answer = b"HTTP/1.1 200 OK\r\nA: ".ljust(65536 - 4, b"a") + b"\r\n\r\n"
    assert (await ask(nursery, answer))[0].status == "success"


@pytest.fixture
def server():
    with serving() as server:
        yield server


def redirect(location, status=302):
    return lambda handler: handler.answer(status, Location=location)


async def get(server, path, **fields):
    one = check(type="http", path=path, timeout_ns=10**11, **fields)
    return await run_probe(Probe(check=one, host="127.0.0.1", port=server.server_port))


@pytest.mark.parametrize(
    ("status", "last"), [(301, 503), (302, 503), (303, 503), (307, 503), (308, 503), (300, 300)]
)
async def test_a_check_is_judged_by_where_its_redirect_leads(server, status, last):
    server.routes["/a/b"] = redirect("down?x=é#part", status)
    server.routes["/a/down"] = lambda handler: handler.answer(503)
    result = await get(server, "/a/b")
    assert (result.status_code, result.status == "failure") == (last, last == 503)


async def test_ten_redirects_are_followed_and_no_more(server):
    server.routes = {"/0": b""} | {f"/{n}": redirect(f"/{n - 1}") for n in range(1, 12)}
    assert (await get(server, "/10")).status_code == 200
    result = await get(server, "/11")
    assert (result.status, result.output.split(": ")[1]) == ("failure", "more than 10 redirects")


@pytest.mark.parametrize(
    "location", ["ftp://127.0.0.1:1/hunter2", "http://127.0.0.1:99999/", "http://[", "https://"]
)
async def test_a_redirect_to_nowhere_fails(server, location):
    server.routes["/"] = redirect(location)
    result = await get(server, "/")
    assert result.status == "failure"
    assert result.output.endswith(": HTTP status 302 leads to no valid http or https address")


async def test_an_authority_that_the_host_trusts_is_enough(tmp_path, monkeypatch):
    monkeypatch.setattr(_probes, "_tls_context", _probes._tls_context.__wrapped__)
    with serving_as_trusted(tmp_path, monkeypatch) as server:
        server.routes["/"] = b""
        assert (await get(server, "/", protocol="https")).status == "success"


async def test_a_redirect_to_https_speaks_tls(server):
    server.routes["/"] = redirect(f"https://127.0.0.1:{server.server_port}/")
    assert "TLS failed" in (await get(server, "/", tls_skip_verify=True)).output


async def test_a_login_stays_on_its_host_and_a_request_that_leaves_is_marked(server):
    with serving() as other:
        server.routes = {"/": redirect("/same"), "/same": redirect(f"{other.url}/port")}
        other.routes = {"/port": redirect(f"//localhost:{other.server_port}/host"), "/host": b""}
        header = {"host": ("example",), "authorization": ("secret",)}
        assert (await get(server, "/", header=header)).status_code == 200
    seen = [
        (headers["Host"], headers["Authorization"], headers["Sec-Fetch-Site"])
        for _, headers in server.requests[1:] + other.requests
    ]
    assert seen == [
        ("example", "secret", None),
        (f"127.0.0.1:{other.server_port}", "secret", "cross-site"),
        (f"localhost:{other.server_port}", None, "cross-site"),
    ]


@pytest.mark.parametrize(("status", "method", "body"), [(301, "GET", b""), (307, "POST", b"hi")])
def test_only_some_redirects_repeat_the_body(status, method, body):
    first = first_request(check(path="/", method="post", body="hi"), "::1", 80)
    request = follow_redirect(first, status, b"/next")
    assert (request.host, request.method, request.body) == ("::1", method, body)
    assert ("Content-Length" in request.headers) == bool(body)


def test_an_output_is_one_short_line_that_can_be_encoded():
    assert CheckResult(output="a\udcff\x1b[2J\nb").output == "a\\udcff\\x1b[2J\\nb"
    assert CheckResult(output="a" * 512).output == "a" * 512
    assert CheckResult(output="a" * 513).output == "a" * 509 + "..."
