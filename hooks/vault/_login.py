"""A task's login: its workload identity is exchanged for a token."""

import attrs

from corelet.hooks._interface import HookError
from corelet.hooks.environment._interpolation import Interpolator
from corelet.identity import VAULT_DEFAULT, IdentitySource
from corelet.model import Allocation, Node, Task, Vault
from corelet.vault import VaultSettings, claim_variables

IDENTITY_NAME = "vault_default"


@attrs.frozen
class Login:
    """What one task logs in with."""

    _settings: VaultSettings
    _identities: IdentitySource
    _alloc: Allocation
    _task: Task
    _node: Node

    @property
    def block(self) -> Vault:
        assert self._task.vault is not None
        return self._task.vault

    @property
    def role(self) -> str:
        return self.block.role or self._settings.role

    @property
    def namespace(self) -> str:
        return self.block.namespace or self._settings.namespace

    async def jwt(self) -> str:
        """Give a fresh JWT. On a joined node this waits while no server is in reach."""
        values = claim_variables(self._alloc, self._task, self._node)
        fill, given = Interpolator(), self._settings.extra_claims
        claims = {name: fill.leniently(text, values) for name, text in given.items()}
        default = self._settings.default_identity or VAULT_DEFAULT
        jwt = await self._identities.for_task(
            self._alloc, self._task, IDENTITY_NAME, default, extra_claims=claims
        )
        if jwt is None:
            raise HookError(
                "cannot log in to Vault: the task has no identity for it. Add "
                f'identity {{ name = "{IDENTITY_NAME}", aud = ["vault.io"], ttl = "1h" }} to the '
                "task, or default_identity to the servers' vault block, and run the job again."
            )
        return jwt
