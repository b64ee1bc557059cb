"""The provider "vault" of `secret` blocks."""

import json
from collections.abc import Callable, Mapping

import attrs
import trio

from corelet.concurrency import Backoff
from corelet.hooks._interface import TaskSetup
from corelet.hooks.environment._secret_blocks import SecretError
from corelet.model import Secret
from corelet.vault import RefusedError, Sessions, UnavailableError

GIVE_UP_S = 300.0  # On a secret that is absent or forbidden, as Nomad does. An outage has no limit.

_BACKOFF = Backoff(first_s=0.25, most_s=10, jitter=0.3)


@attrs.frozen
class VaultSecrets:
    """Reads a block's path with the task's own token."""

    _sessions: Sessions

    async def __call__(
        self, setup: TaskSetup, block: Secret, report: Callable[[str], None]
    ) -> Mapping[str, str]:
        alloc_id, task, refused_since_s = setup.parent.alloc.id, setup.task.name, None
        tries = _BACKOFF.tries()
        while True:
            await anext(tries)
            if (session := self._sessions.of(alloc_id, task)) is None:
                report("the task has no valid Vault token")
                continue
            try:
                return _items_of((await session.read(block.path)).data, block)
            except UnavailableError as error:
                refused_since_s = None
                report(str(error))
            except RefusedError as error:
                if refused_since_s is None:
                    refused_since_s = trio.current_time()
                if trio.current_time() - refused_since_s >= GIVE_UP_S:
                    raise SecretError(str(error), recoverable=True) from None
                report(str(error))


def _items_of(data: Mapping[str, object], block: Secret) -> dict[str, str]:
    items = data.get("data") if block.config.get("engine") == "kv_v2" else data
    if not isinstance(items, Mapping):
        raise SecretError('it is not a secret of KV version 2. Write engine = "kv"')
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in items.items()
    }
