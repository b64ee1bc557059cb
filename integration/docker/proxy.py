"""A socket in front of a real server, which counts requests and can stop answering them."""

import contextlib
import functools

import trio

_ENDED = (trio.BrokenResourceError, trio.ClosedResourceError)


class Proxy:
    def __init__(self, connect):
        self.requests = []
        self.open_requests = []  # Those whose client has not hung up.
        self._connect = connect
        self._pattern = None
        self._resumed = trio.Event()

    def hang(self, pattern=b""):
        """From now on a request that holds `pattern` is passed on, but its answer is held."""
        self._pattern = pattern
        self._resumed = trio.Event()

    def resume(self):
        self._pattern = None
        self._resumed.set()

    def count(self, pattern):
        return sum(pattern in request for request in self.requests)

    async def serve_unix(self, path, *, task_status):
        socket = trio.socket.socket(trio.socket.AF_UNIX)
        await socket.bind(str(path))
        socket.listen()
        await trio.serve_listeners(
            self._pass_on, [trio.SocketListener(socket)], task_status=task_status
        )

    async def start_tcp(self, nursery):
        serve = functools.partial(trio.serve_tcp, self._pass_on, 0, host="127.0.0.1")
        [listener] = await nursery.start(serve)
        return f"127.0.0.1:{listener.socket.getsockname()[1]}"

    async def _pass_on(self, client):
        held_until = None

        async def pass_requests():
            nonlocal held_until
            with contextlib.suppress(*_ENDED), contextlib.ExitStack() as stack:
                async for data in client:
                    line = data.partition(b"\r\n")[0]
                    self.requests.append(line)
                    self.open_requests.append(line)
                    stack.callback(self.open_requests.remove, line)
                    if self._pattern is not None and self._pattern in line:
                        held_until = self._resumed
                    await server.send_all(data)
                await server.send_eof()

        async with await self._connect() as server, trio.open_nursery() as nursery:
            nursery.start_soon(pass_requests)
            with contextlib.suppress(*_ENDED):
                async for data in server:
                    if held_until is not None:
                        await held_until.wait()
                    await client.send_all(data)
            nursery.cancel_scope.cancel()
