"""The calls that have one reply."""

import mimetypes
import stat
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from corelet.cluster.calls._arguments import CallArguments
from corelet.cluster.rpc import time_to_wire
from corelet.errors import ConflictError
from corelet.registry import DynamicMeta
from corelet.runtime.operations import (
    FileInfo,
    OperationError,
    Operations,
    Position,
    alloc_usage_to_wire,
    file_to_wire,
    host_usage_to_wire,
)
from corelet.store import StoreError

Reply = dict[str, Any]

_SAMPLE_BYTES = 512


class NodeControls(Protocol):
    """What the calls need of `Cluster`, beside the node's operations."""

    meta: DynamicMeta

    async def collect(self, alloc_id: str, /) -> bool: ...

    async def collect_all(self) -> object: ...


class UnaryCalls:
    """The handlers of those calls, in `methods` by Nomad's name for each."""

    def __init__(self, operations: Operations, node: NodeControls) -> None:
        self._operations, self._node = operations, node
        self.methods: Mapping[str, Callable[[CallArguments], Awaitable[Reply]]] = {
            "Allocations.Checks": self._checks,
            "Allocations.GarbageCollect": self._collect,
            "Allocations.GarbageCollectAll": self._collect_all,
            "Allocations.Restart": self._restart,
            "Allocations.Signal": self._signal,
            "Allocations.Stats": self._alloc_stats,
            "ClientStats.Stats": self._host_stats,
            "FileSystem.List": self._list,
            "FileSystem.Stat": self._stat,
            "NodeMeta.Apply": self._apply_meta,
            "NodeMeta.Read": self._read_meta,
        }

    async def _checks(self, request: CallArguments) -> Reply:
        return {"Results": self._operations.checks(request.alloc_id)}

    async def _collect(self, request: CallArguments) -> Reply:
        if not await self._node.collect(request.alloc_id):
            raise OperationError(
                "conflict",
                f"cannot collect allocation {request.alloc_id}: it has not ended, or it holds a "
                "sticky disk. Stop it first, or purge its job.",
            )
        return {}

    async def _collect_all(self, request: CallArguments) -> Reply:
        await self._node.collect_all()
        return {}

    async def _restart(self, request: CallArguments) -> Reply:
        await self._operations.restart(
            request.alloc_id, request.task_name, all_tasks=request.all_tasks
        )
        return {}

    async def _signal(self, request: CallArguments) -> Reply:
        await self._operations.signal(request.alloc_id, request.task, request.signal)
        return {}

    async def _alloc_stats(self, request: CallArguments) -> Reply:
        tasks = (await self._operations.usage([request.alloc_id]))[request.alloc_id]
        chosen = {name: usage for name, usage in tasks.items() if request.task in ("", name)}
        return {"Stats": alloc_usage_to_wire(chosen)}

    async def _host_stats(self, request: CallArguments) -> Reply:
        return {"HostStats": host_usage_to_wire(await self._operations.host_usage())}

    async def _list(self, request: CallArguments) -> Reply:
        entries = await self._operations.list_files(request.alloc_id, request.path or "/")
        return {"Files": [_file(entry) for entry in entries]}

    async def _stat(self, request: CallArguments) -> Reply:
        info = await self._operations.stat_file(request.alloc_id, request.path or "/")
        kind = await self._content_type(request) if stat.S_ISREG(info.mode) else ""
        return {"Info": _file(info) | {"ContentType": kind}}

    async def _content_type(self, request: CallArguments) -> str:
        """Guess a file's type, since Nomad's web UI shows only text and images."""
        async with self._operations.read_file(
            request.alloc_id, request.path, Position(), limit_bytes=_SAMPLE_BYTES
        ) as frames:
            if not any([b"\0" in frame.data async for frame in frames]):
                return "text/plain; charset=utf-8"
        kind = mimetypes.types_map.get("." + request.path.rpartition(".")[2].lower(), "")
        return kind if kind.startswith("image/") else "application/octet-stream"

    async def _apply_meta(self, request: CallArguments) -> Reply:
        try:
            await self._node.meta.apply(request.meta or {})
        except ConflictError as error:
            raise OperationError("invalid", str(error)) from None
        except StoreError as error:
            raise OperationError("unavailable", f"cannot change the node's meta: {error}") from None
        return await self._read_meta(request)

    async def _read_meta(self, request: CallArguments) -> Reply:
        return self._node.meta.to_wire()


def _file(info: FileInfo) -> Reply:
    wire = file_to_wire(info)
    return wire | {"ModTime": time_to_wire(round(wire["ModTime"].timestamp() * 1e6) * 1000)}
