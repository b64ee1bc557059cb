import functools

import pytest
import trio

from corelet.hooks._probes import Probe, run_probe
from tests.hooks.site import check


async def ask(nursery, answer, **fields):
    """The result, and the request that a server of our own saw."""
    seen = bytearray()

    async def serve(stream):
        seen.extend(await stream.receive_some())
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
