"""Reads the host's Consul agent for the whole node: its checks often, and its services less so.

Consul's agent has no blocking read for either list.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator

import attrs
import structlog
import trio

from corelet.concurrency import Backoff, Changes, Wakeup
from corelet.consul import ConsulClient, ConsulError, list_local
from corelet.hooks.consul._catalogue import ConsulCatalogue

COMPARE_EVERY_S = 30.0
CHECKS_EVERY_S = 1.0
_EAGER_S = 0.25  # For a check's first moments, when a deployment is likely to wait for it.
_EAGER_FOR_S = 5.0
_LEAST_BETWEEN_COMPARISONS_S = 5.0
_BACKOFF = Backoff(most_s=5)

log = structlog.get_logger()


@attrs.frozen
class Observed:
    """What Consul says of a check. `status` is blank if it says nothing, and `why` is the cause."""

    status: str = ""
    has_run: bool = False
    why: str = "waiting for Consul"


@attrs.define(eq=False)
class Watch:
    check_id: Callable[[], str]  # Blank while its service is not published.
    observed: Observed | None = None  # None until Consul is next asked.
    changes: Changes = attrs.Factory(Changes)


class Monitor:
    """`on_change` is called when Consul is back, or is found to have lost something."""

    def __init__(
        self, client: ConsulClient, catalogue: ConsulCatalogue, on_change: Callable[[], None]
    ) -> None:
        self._client, self._catalogue, self._on_change = client, catalogue, on_change
        self._watches: set[Watch] = set()
        self._wakeup = Wakeup()
        self._eager_until = self._compared_at = -math.inf
        self._has_lost_a_check = False
        self.trouble = ""

    @contextlib.contextmanager
    def watch(self, check_id: Callable[[], str]) -> Iterator[Watch]:
        if not self._watches:
            self._wakeup.set()
        self._watches.add(watch := Watch(check_id))
        self._eager_until = trio.current_time() + _EAGER_FOR_S
        try:
            yield watch
        finally:
            self._watches.remove(watch)

    async def serve(self) -> None:
        failures = 0
        while True:
            try:
                await self._read()
            except ConsulError as error:
                if not self.trouble:
                    log.warning("cannot read from Consul; tasks keep running", reason=str(error))
                self.trouble = str(error)
                for watch in self._watches:
                    _observe(watch, Observed(why=self.trouble))
                await _BACKOFF.sleep(failures := failures + 1)
                continue
            if self.trouble:
                log.info("Consul answers again")
                self._catalogue.retry_now()
                self._on_change()
            self.trouble, failures = "", 0
            if self._watches:
                is_eager = trio.current_time() < self._eager_until
                await trio.sleep(_EAGER_S if is_eager else CHECKS_EVERY_S)
            else:
                with trio.move_on_at(self._compared_at + COMPARE_EVERY_S):
                    await self._wakeup.wait()

    async def _read(self) -> None:
        began, watches = trio.current_time(), list(self._watches)
        checks = await list_local(self._client, "checks")
        for watch in watches:
            id_ = watch.check_id()
            if check := checks.get(id_):
                # Its output stays in Consul, since it quotes the path and the answer's body.
                _observe(watch, Observed(str(check.get("Status")), bool(check.get("Output")), ""))
            else:
                self._has_lost_a_check |= bool(id_ and watch.observed and watch.observed.status)
                _observe(watch, Observed(why="Consul does not list it, for the agent's token"))
        every_s = _LEAST_BETWEEN_COMPARISONS_S if self._has_lost_a_check else COMPARE_EVERY_S
        if self.trouble or began >= self._compared_at + every_s:
            check_ids = collections.defaultdict[str, list[str]](list)
            for id_, check in checks.items():
                check_ids[str(check.get("ServiceID"))].append(id_)
            services = await list_local(self._client, "services")
            self._compared_at, self._has_lost_a_check = began, False
            if self._catalogue.compare(services, check_ids, began):
                self._on_change()


def _observe(watch: Watch, observed: Observed) -> None:
    if watch.observed != observed:
        watch.observed = observed
        watch.changes.announce()
