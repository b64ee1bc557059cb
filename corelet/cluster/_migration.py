"""Moves a disk with `migrate = true` between nodes, as Nomad's clients do among themselves.

The new node waits until the previous allocation is over, and then asks its node for the disk over
HTTP. The servers give it a token for that, which is made from the old node's secret.
"""

import base64
import hashlib
import hmac
import io
import ipaddress
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import attrs
import httpx
import trio

from corelet.cluster.allocs._control_plane import ClusterControlPlane
from corelet.cluster.allocs._wire import FINISHED
from corelet.cluster.node._membership import Membership
from corelet.cluster.rpc import LONG_POLL_NS, LONG_POLL_TIMEOUT_S, RpcClient, retry_call
from corelet.concurrency import Backoff
from corelet.hooks import AllocHook, AllocSetup
from corelet.hooks.storage.disk_archive import unpack
from corelet.model import Allocation, EventType, Node, quote
from corelet.terminal import one_line

Wire = Mapping[str, Any]

PATIENCE_S = 120.0  # For a node that the servers hold to be up, and that does not answer.
_BACKOFF = Backoff(first_s=1.0, most_s=15.0, jitter=0.5)
_TIMEOUTS = httpx.Timeout(60, connect=5).as_dict()
_MAX_REFUSAL_BYTES = 300
_COPIES_AT_ONCE = 4


class _UnreachableError(Exception):
    """The other node may answer if it is asked again."""


@attrs.frozen
class DiskMigration(AllocHook):
    """Fetches the disks of new allocations, and tells other nodes where to fetch this node's."""

    _rpc: RpcClient
    _membership: Membership
    _plane: ClusterControlPlane
    _node: Callable[[], Node]
    _tls_context: Callable[[], ssl.SSLContext | None]  # With this node's certificate.
    _serves_tls: bool
    _copies: trio.CapacityLimiter = attrs.Factory(lambda: trio.CapacityLimiter(_COPIES_AT_ONCE))

    def advertised(self) -> dict[str, object]:
        """Give the node's fields that lead others to its disks, for as long as it has any.

        The `nomad` command too dials an address that it is given, where it would otherwise go
        through the servers.
        """
        if self._plane.has_migrating_disks() and (address := self._address()):
            return {"HTTPAddr": address, "TLSEnabled": self._serves_tls}
        return {}

    def is_token_for(self, alloc_id: str, token: str) -> bool:
        digest = hashlib.blake2b(alloc_id.encode(), key=self._membership.secret.encode()).digest()
        return hmac.compare_digest(base64.urlsafe_b64encode(digest), token.encode())

    async def prerun(self, setup: AllocSetup) -> AllocSetup:
        if setup.alloc.group.ephemeral_disk.migrate:
            self._membership.node_changed()
            if not self._address():
                message = (
                    "Its disk cannot migrate from this node, whose API has only a loopback "
                    "address. Set bind_addr or advertise.http to one that other nodes can reach"
                )
                setup.emit(EventType.SETUP, message)
        return setup

    async def fetch(self, setup: AllocSetup, target: Path) -> str | None:
        """Copy the previous allocation's disk into `target`, or say why that cannot be done."""
        alloc = setup.alloc
        what = f"the files of the previous allocation, {alloc.previous_id[:8]},"
        previous = await self._wait_over(setup)
        if previous is None or previous["NodeID"] == self._membership.node_id:
            return f"{what} have been collected"
        give_up_at = trio.current_time() + PATIENCE_S
        tries, is_announced = _BACKOFF.tries(), False
        while True:
            await anext(tries)
            node = (await self._read("Node.GetNode", NodeID=previous["NodeID"])).get("Node") or {}
            where = f"{what} are on the node {quote(node.get('Name') or previous['NodeID'])}"
            if not is_announced:
                setup.emit(EventType.SETUP, "Copying the previous allocation's disk from its node")
                is_announced = True
            try:
                await self._copy(node, alloc, target)
            except _UnreachableError as error:
                if node.get("Status") != "ready" or trio.current_time() > give_up_at:
                    return f"{where}, which {error}"
            except OSError as error:
                return f"{where}, and cannot be copied: {one_line(error.strerror or str(error))}"
            else:
                return None

    async def _wait_over(self, setup: AllocSetup) -> Wire | None:
        index = 0
        while True:
            reply = await self._read(
                "Alloc.GetAlloc",
                AllocID=setup.alloc.previous_id,
                MinQueryIndex=index,
                MaxQueryTime=LONG_POLL_NS,
            )
            previous: Wire | None = reply.get("Alloc")
            if previous is None or previous.get("ClientStatus") in (*FINISHED, "unknown"):
                return previous
            if not index:
                message = (
                    "Waiting for the previous allocation to stop on its node, to copy its disk"
                )
                setup.emit(EventType.SETUP, message)
            index = max(reply.get("Index") or 1, index)

    async def _read(self, method: str, **arguments: object) -> Wire:
        return await retry_call(
            lambda: self._membership.call(method, arguments, LONG_POLL_TIMEOUT_S)
        )

    async def _copy(self, node: Wire, alloc: Allocation, target: Path) -> None:
        if not (address := node.get("HTTPAddr")):
            raise _UnreachableError("advertises no HTTP address")
        own = {"NodeID": self._membership.node_id, "SecretID": self._membership.secret}
        tokens = (await self._read("Node.GetClientAllocs", **own)).get("MigrateTokens") or {}
        scheme = "https" if node.get("TLSEnabled") else "http"
        trusted = self._tls_context() or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Or nobody.
        try:
            request = httpx.Request(
                "GET",
                f"{scheme}://{address}/v1/client/allocation/{alloc.previous_id}/snapshot",
                headers={"X-Nomad-Token": tokens.get(alloc.id, "")},
                extensions={
                    "timeout": _TIMEOUTS,
                    "sni_hostname": f"client.{self._node().region}.nomad",
                },
            )
            async with self._copies, httpx.AsyncHTTPTransport(trusted) as transport:
                reply = await transport.handle_async_request(request)
                if reply.status_code != 200:
                    text = await anext(reply.aiter_raw(_MAX_REFUSAL_BYTES), b"")
                    why = f"it answered {reply.status_code}: {text.decode(errors='replace')}"
                    raise OSError(0, why)
                chunks = reply.aiter_raw()
                await trio.to_thread.run_sync(
                    unpack, io.BufferedReader(_Reader(chunks)), target, alloc
                )
                async for _ in chunks:  # An archive that was cut between files looks whole.
                    pass
        except (httpx.HTTPError, httpx.InvalidURL, ssl.SSLError) as error:
            cause = one_line(str(error)) or type(error).__name__
            raise _UnreachableError(f"cannot be reached at {quote(address)}: {cause}") from None

    def _address(self) -> str:
        """Give the API's address, unless it would lead each caller back to its own host."""
        address = self._node().attributes.get("unique.advertise.address", "")
        is_one_host = _is_loopback(self._rpc.statistics().server or "")
        return address if is_one_host or not _is_loopback(address) else ""


class _Reader(io.RawIOBase):
    """Lets a thread read what the event loop receives."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self._left = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        async def receive() -> bytes:
            return await anext(self._chunks, b"")

        self._left = self._left or memoryview(trio.from_thread.run(receive))
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count


def _is_loopback(address: str) -> bool:
    host = urlsplit(f"//{address}").hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
