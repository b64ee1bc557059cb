"""Nomad's variables. A change shows only once it is durable."""

import math
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import trio

from corelet.concurrency import Wakeup
from corelet.errors import ConflictError
from corelet.model import Variable, quote
from corelet.registry._indexed import Indexed
from corelet.registry._locks import DEFAULT_NS, Lock, LockedError
from corelet.store import Kind, Store, StoreError

_VARIABLES, _LOCKS = Kind("variable", Variable), Kind("variable-lock", Lock)
_RETRY_S = 1.0
_Records = Mapping[Kind[Any], Mapping[str, Variable]]

MAX_VARIABLE_BYTES = 64 << 10
MAX_VARIABLES = 10_000

_PATH = re.compile(r"[A-Za-z0-9_~/-]{1,128}")
_OWN_PATH = re.compile(r"nomad/(jobs(/.*)?|job-templates/.+)")


class StaleIndexError(Exception):
    """The variable is not as the caller last saw it."""

    def __init__(self, current: Variable) -> None:
        self.current = current  # With no indexes if there is none.


class Variables(Indexed):
    """A lone host's variables, by namespace and path."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, _VARIABLES.name)
        self._saved: dict[str, Variable] = {}
        self.write_lock = trio.Lock()
        self._locks: dict[str, Lock] = {}
        self._lost_at: dict[str, float] = {}  # When each lock's TTL runs out, by trio's clock.
        self._locks_changed = Wakeup()

    async def restore(self) -> None:
        await self._restore_index()
        self._saved = await self._store.load(_VARIABLES)
        # No holder could renew while the agent was down, so each gets a whole TTL.
        for key, lock in (await self._store.load(_LOCKS)).items():
            if key in self._saved:
                self._set_lock(key, lock)

    def __iter__(self) -> Iterator[Variable]:
        return iter(self._saved.values())

    def get(self, namespace: str, path: str) -> Variable | None:
        return self._saved.get(_key(namespace, path))

    def records(self) -> _Records:
        return {_VARIABLES: dict(self._saved)}

    def prepare(self, given: _Records) -> _Records:
        """Give a snapshot's variables the indexes of a change, so that their readers wake."""
        rows, index = {}, self.index + 1
        for variable in given[_VARIABLES].values():
            _check(variable.path, _problem_with(variable.path, variable.items))
            old = self._saved.get(key := _key(variable.namespace, variable.path))
            created = old.create_index if old else index
            new = attrs.evolve(variable, create_index=created, modify_index=index)
            rows[key] = old if old and old.items == new.items else new
        return {_VARIABLES: rows}

    def adopt(self, records: _Records) -> None:
        self._saved = dict(records[_VARIABLES])
        for key in self._locks.keys() - self._saved.keys():
            self._store.stage(_LOCKS, key, None)
            self._set_lock(key, None)
        self._announce(self._stage_next_index())

    def lock_of(self, variable: Variable) -> Lock | None:
        return self._locks.get(_key(variable.namespace, variable.path))

    async def put(
        self,
        namespace: str,
        path: str,
        items: Mapping[str, str],
        *,
        if_index: int | None = None,
        lock_id: str = "",
    ) -> Variable:
        """Save a variable. One that is locked, or was thought to be, needs the lock's id."""
        key = _key(namespace, path)
        _check(path, _problem_with(path, items) or (None if items else "give it at least one item"))
        async with self.write_lock:
            lock = self._held(namespace, path, lock_id) if lock_id or key in self._locks else None
            old = self._expect(namespace, path, if_index)
            if old and old.items == items:
                return old
            return await self._write(namespace, path, items, lock)

    async def delete(self, namespace: str, path: str, *, if_index: int | None = None) -> None:
        async with self.write_lock:
            self._check_unlocked(namespace, path)
            if self._expect(namespace, path, if_index):
                await self._commit(_key(namespace, path), None, None)

    async def acquire(
        self, namespace: str, path: str, items: Mapping[str, str], *, ttl_ns: int, delay_ns: int
    ) -> tuple[Variable, Lock]:
        """Lock a variable, which is made if need be. With no `items`, it keeps those it has."""
        lock = Lock(
            id=str(uuid.uuid4()), ttl_ns=ttl_ns or DEFAULT_NS, delay_ns=delay_ns or DEFAULT_NS
        )
        _check(path, _problem_with(path, items) or lock.problem())
        async with self.write_lock:
            self._check_unlocked(namespace, path)
            old = self.get(namespace, path)
            return await self._write(
                namespace, path, items or (old.items if old else {}), lock
            ), lock

    def renew(self, namespace: str, path: str, lock_id: str) -> tuple[Variable, Lock]:
        key, lock = _key(namespace, path), self._held(namespace, path, lock_id)
        self._lost_at[key] = trio.current_time() + lock.ttl_ns / 1e9
        return self._saved[key], lock

    async def release(self, namespace: str, path: str, lock_id: str) -> Variable:
        key = _key(namespace, path)
        async with self.write_lock:
            self._held(namespace, path, lock_id, even_if_lost=True)
            return await self._write(namespace, path, self._saved[key].items, None)

    async def expire_locks(self) -> None:
        """Remove each lock whose TTL and delay have passed."""
        while True:
            with trio.move_on_at(min(map(self._free_at, self._locks), default=math.inf)):
                await self._locks_changed.wait()
            try:
                async with self.write_lock:
                    now = trio.current_time()
                    for key in [key for key in self._locks if self._free_at(key) <= now]:
                        old = self._saved[key]
                        await self._write(old.namespace, old.path, old.items, None)
            except StoreError:  # The store has said why.
                await trio.sleep(_RETRY_S)

    def _free_at(self, key: str) -> float:
        return self._lost_at[key] + self._locks[key].delay_ns / 1e9

    def _held(self, namespace: str, path: str, lock_id: str, *, even_if_lost: bool = False) -> Lock:
        key = _key(namespace, path)
        if (lock := self._locks.get(key)) is None:
            why = "it has no lock. Acquire one"
        elif not lock.is_held_by(lock_id):
            why = "another holds its lock. Wait until that is released"
        elif self._lost_at[key] <= trio.current_time() and not even_if_lost:
            why = "the lock was not renewed in time. Acquire it again"
        else:
            return lock
        raise LockedError(f"cannot change the variable {quote(path)}: {why}.")

    def _check_unlocked(self, namespace: str, path: str) -> None:
        if _key(namespace, path) in self._locks:
            raise LockedError(f"cannot change the variable {quote(path)} while it is locked.")

    def _expect(self, namespace: str, path: str, index: int | None) -> Variable | None:
        found = self.get(namespace, path)
        current = found or Variable(namespace=namespace, path=path)
        if index not in (None, current.modify_index):
            raise StaleIndexError(current)
        return found

    async def _write(
        self, namespace: str, path: str, items: Mapping[str, str], lock: Lock | None
    ) -> Variable:
        old = self.get(namespace, path)
        if not old and len(self._saved) >= MAX_VARIABLES:
            raise ConflictError(f"cannot keep over {MAX_VARIABLES} variables: purge some")
        index, now_ns = self.index + 1, time.time_ns()
        new = Variable(
            namespace=namespace,
            path=path,
            items=items,
            create_index=old.create_index if old else index,
            modify_index=index,
            create_time_ns=old.create_time_ns if old else now_ns,
            modify_time_ns=now_ns,
        )
        await self._commit(_key(namespace, path), new, lock)
        return new

    async def _commit(self, key: str, new: Variable | None, lock: Lock | None) -> None:
        index, old_lock = self._stage_next_index(), self._locks.get(key)
        self._store.stage(_VARIABLES, key, new)
        if lock is not old_lock:
            self._store.stage(_LOCKS, key, lock)
        try:
            with trio.CancelScope(shield=True):  # Or the disk could hold what we do not show.
                await self._store.flush()
        except StoreError:
            self._store.stage(_VARIABLES, key, self._saved.get(key))
            self._store.stage(_LOCKS, key, old_lock)
            raise
        if new is None:
            del self._saved[key]
        else:
            self._saved[key] = new
        if lock is not old_lock:
            self._set_lock(key, lock)
        self._announce(index)

    def _set_lock(self, key: str, lock: Lock | None) -> None:
        if lock is None:
            del self._locks[key], self._lost_at[key]
        else:
            self._locks[key], self._lost_at[key] = lock, trio.current_time() + lock.ttl_ns / 1e9
            self._locks_changed.set()


def _check(path: str, problem: str | None) -> None:
    if problem:
        raise ConflictError(f"cannot save the variable {quote(path)}: {problem}")


def _key(namespace: str, path: str) -> str:
    return f"{namespace} {path}"


def _problem_with(path: str, items: Mapping[str, str]) -> str | None:
    if not _PATH.fullmatch(path):
        return "make its path up to 128 letters, digits and characters of -_~/"
    if path.partition("/")[0] == "nomad" and not _OWN_PATH.fullmatch(path):
        return "under nomad/, use only nomad/jobs and nomad/job-templates/NAME"
    try:
        size = sum(len(f"{key}{value}".encode()) for key, value in items.items())
    except UnicodeEncodeError:
        return "write its items in UTF-8, and binary data in base64"
    if size > MAX_VARIABLE_BYTES:
        return f"its items come to {size} bytes; keep them to {MAX_VARIABLE_BYTES}"
    return None
