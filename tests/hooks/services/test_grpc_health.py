import functools

import h2.config
import h2.connection
import h2.events
import pytest
import trio

from corelet.hooks.services._probes import Probe, run_probe
from tests.hooks.site import check

LONG_NAME = "n" * 200  # Its length takes two bytes.


@pytest.mark.parametrize(
    ("status", "message", "output"),
    [
        ("0", b"\x08\x01", "grpc ok"),
        ("0", b"\x08\x02", "not serving"),
        ("5", None, "gRPC status 5"),
    ],
)
async def test_only_a_server_that_is_serving_passes(nursery, status, message, output):
    asked = {}

    async def serve(stream):
        http = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        http.initiate_connection()
        async for data in stream:
            for event in http.receive_data(data):
                if isinstance(event, h2.events.RequestReceived):
                    asked["path"] = dict(event.headers)[b":path"]
                elif isinstance(event, h2.events.DataReceived):
                    asked["body"], head = event.data, [(":status", "200")]
                    if message:
                        http.send_headers(1, head)
                        http.send_data(1, b"\0\0\0\0\2" + message)
                        head = []
                    http.send_headers(1, [*head, ("grpc-status", status)], end_stream=True)
                    await stream.send_all(http.data_to_send())

    [listener] = await nursery.start(functools.partial(trio.serve_tcp, serve, 0, host="127.0.0.1"))
    one = check(type="grpc", grpc_service=LONG_NAME, timeout_ns=60 * 10**9)
    port = listener.socket.getsockname()[1]
    result = await run_probe(Probe(check=one, host="127.0.0.1", port=port))
    assert output in result.output and (result.status == "success") == ("ok" in output)
    body = b"\0\0\0\0\xcb\x0a\xc8\x01" + LONG_NAME.encode()
    assert asked == {"path": b"/grpc.health.v1.Health/Check", "body": body}
