"""Requests to the server's routes, with no socket between."""

import json
import urllib.parse

import attrs
import trio
from starlette.applications import Starlette

from corelet.acl import EVERYTHING
from corelet.api._guard import Credentials
from corelet.api.server import server_routes


@attrs.define
class Reply:
    status: int = 0
    headers: dict = attrs.Factory(dict)
    text: str = ""

    def json(self):
        return json.loads(self.text)


class Api:
    def __init__(self, scheduler, permissions=EVERYTHING):
        self._credentials = Credentials.fixed(permissions)
        self._app = Starlette(routes=server_routes(scheduler))

    async def send(self, method, url, body=None, *, reply=None, leaves=None, reads=None):
        """`leaves` is an event for hanging up, and `reads` one before which the caller stalls."""
        reply, (path, _, query) = reply or Reply(), url.partition("?")
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        messages = [{"type": "http.request", "body": raw}]

        async def receive():
            if messages:
                return messages.pop()
            await (trio.Event() if leaves is None else leaves).wait()
            return {"type": "http.disconnect"}

        async def send(message):
            if message["type"] == "http.response.start":
                reply.status = message["status"]
                reply.headers = {key.decode(): value.decode() for key, value in message["headers"]}
            elif reads is not None:
                await reads.wait()
            reply.text += message.get("body", b"").decode()

        scope = {"type": "http", "method": method, "headers": [], "query_string": query.encode()}
        scope["credentials"], scope["turnstile"] = self._credentials, trio.Lock()
        scope["raw_path"] = f"/v1/{path}".encode()
        await self._app(scope | {"path": urllib.parse.unquote(f"/v1/{path}")}, receive, send)
        return reply

    async def get(self, url):
        return await self._ok("GET", url)

    async def put(self, url, body=None):
        return await self._ok("PUT", url, body)

    async def _ok(self, method, url, body=None):
        reply = await self.send(method, url, body)
        assert reply.status == 200, reply.text
        return reply.json()
