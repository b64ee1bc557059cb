"""Finds what this agent cannot do of a task's `vault` and `secret` blocks. It calls no Vault."""

from collections.abc import Iterator

import attrs

from corelet.drivers import Capabilities
from corelet.hooks._interface import HookError, TaskHook, TaskSetup
from corelet.jobspec import references_in
from corelet.model import Problem, Secret, Task, block_to_wire, quote, under

_NO_VAULT = (
    "cannot give the task a Vault token: the agent has no Vault. Add "
    'vault { enabled = true, address = "https://HOST:8200" } to its configuration'
)
_OPTIONS = {"nomad": "namespace", "vault": "engine"}  # All that each provider's `config` takes.


class NoVault(TaskHook):
    """Stops a task from starting without its token, after the agent's `vault` block is removed."""

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        if setup.task.vault:
            raise HookError(_NO_VAULT)
        return setup


def check_vault(task: Task, able: Capabilities, *, has_vault: bool) -> Iterator[Problem]:
    if task.vault is None:
        return
    if not has_vault:
        yield Problem(("Vault",), _NO_VAULT)
    if task.vault.cluster != "default":
        what = f"the Vault cluster {quote(task.vault.cluster)}"
        yield Problem(("Vault", "Cluster"), f"cannot use {what}: an agent has only one; remove it")
    if task.vault.change_mode == "signal" and not able.signal:
        why = f'the driver {quote(task.driver)} cannot do that; write "restart"'
        yield Problem(("Vault", "ChangeMode"), f"cannot use change_mode = 'signal': {why}")


def check_secrets(task: Task) -> Iterator[Problem]:
    if not task.secrets:
        return
    for index, block in enumerate(task.secrets):
        yield from under(_check_secret(block), "Secrets", index)
    wire = block_to_wire(attrs.evolve(task, config={}, env={}, meta={}))
    for path, name, _ in references_in(wire, "task"):
        if path[0] == "Services" and name.startswith("secret."):
            why = "whoever can list services would read it; remove it"
            yield Problem(path, f"cannot put {quote(name)} in a service: {why}")


def _check_secret(block: Secret) -> Iterator[Problem]:
    if (option := _OPTIONS.get(block.provider)) is None:
        why = 'corelet runs no secret plugins; write "vault" or "nomad"'
        yield Problem(("Provider",), f"cannot use the provider {quote(block.provider)}: {why}")
        return
    for key, value in block.config.items():
        if key != option:
            why = f"the provider {quote(block.provider)} takes only {option}"
            yield Problem(("Config", key), f"cannot use {quote(key)} in a secret's config: {why}")
        elif not isinstance(value, str) or (key == "engine" and value not in ("kv", "kv_v2")):
            fix = 'write "kv" or "kv_v2"' if key == "engine" else "write a name in quotes"
            yield Problem(("Config", key), f"cannot use {key} = {quote(value)}: {fix}")
