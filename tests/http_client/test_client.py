import contextlib
import functools

import pytest
import trio

from corelet.http_client import (
    BadReplyError,
    HttpClient,
    HttpError,
    TlsError,
    TlsSettings,
    UnreachableError,
    load_tls,
    parse_address,
)

OK = b"HTTP/1.1 200 OK\r\nX-Index: 7\r\nContent-Length: 8\r\n\r\n" + b'{"a": 1}'


@contextlib.asynccontextmanager
async def answering(answer, *, hangs_up=False):
    """Gives a client, and the requests that came on each connection."""
    connections = []

    async def serve(stream):
        connections.append(requests := [])
        with contextlib.suppress(trio.BrokenResourceError):
            async for request in stream:
                requests.append(request)
                await stream.send_all(answer)
                if hangs_up:
                    return

    async with trio.open_nursery() as nursery:
        listen = functools.partial(trio.serve_tcp, serve, 0, host="127.0.0.1")
        [listener] = await nursery.start(listen)
        address = parse_address(f"127.0.0.1:{listener.socket.getsockname()[1]}/behind")
        async with contextlib.aclosing(HttpClient(address, TlsSettings(), name="It")) as client:
            yield client, connections
        nursery.cancel_scope.cancel()


async def test_a_path_stays_a_path_and_the_connection_is_kept():
    async with answering(OK) as (client, connections):
        for _ in range(2):
            reply = await client.request("GET", "/a b?c#%", params={"d": "&"}, timeout_s=60)
    assert (reply.status, reply.headers["x-index"], reply.json()) == (200, "7", {"a": 1})
    [[first, _]] = connections
    assert first.startswith(b"GET /behind/a%20b%3Fc%23%25?d=%26 HTTP/1.1\r\n")


async def test_a_redirect_is_not_followed():
    moved = b"HTTP/1.1 307 Moved\r\nLocation: /x\r\nContent-Length: 0\r\n\r\n"
    async with answering(moved) as (client, connections):
        assert (await client.request("GET", "/", timeout_s=60)).status == 307
    assert len(connections[0]) == 1


@pytest.mark.parametrize(
    ("answer", "options", "error", "words"),
    [
        (OK, {"max_bytes": 7}, BadReplyError, "over 7 bytes"),
        (OK[:-1], {}, UnreachableError, "hung up"),
        (b"hunter2\r\n\r\n", {}, UnreachableError, "not HTTP"),
        (OK, {"headers": {"X-Token": "hunter2\r\nA: b"}}, HttpError, "such as a token"),
    ],
)
async def test_a_failure_quotes_nothing(answer, options, error, words):
    async with answering(answer, hangs_up=True) as (client, _):
        with pytest.raises(error, match=words) as raised:
            await client.request("GET", "/hunter2", timeout_s=60, **options)
    assert "hunter2" not in str(raised.value)


async def test_silence_ends_at_the_timeout(mock_clock):
    async def hurry():
        while not any(connections):
            await trio.lowlevel.checkpoint()
        mock_clock.jump(5)

    async with answering(b"") as (client, connections), trio.open_nursery() as nursery:
        nursery.start_soon(hurry)
        with pytest.raises(UnreachableError, match="no answer within 5s"):
            await client.request("GET", "/", timeout_s=5)


def test_a_file_that_is_no_certificate_is_named(tmp_path):
    (tmp_path / "ca").write_text("no")
    with pytest.raises(TlsError, match="/ca: it holds no certificate"):
        load_tls(TlsSettings(ca_path=str(tmp_path)))
    with pytest.raises(TlsError, match=r"cannot read .*/absent"):
        load_tls(TlsSettings(ca_file=str(tmp_path / "absent")))
