"""From a request's token to what its sender may do on a joined node."""

import contextlib

import attrs

from corelet.acl import AclUnavailableError, Permissions
from corelet.api._tokens import Workloads
from corelet.cluster.acl import Acl
from corelet.identity import KeysUnavailableError


@attrs.frozen
class ClusterTokens:
    """The `Tokens` of a joined node, which asks its servers."""

    _acl: Acl
    _workloads: Workloads

    takes_logins = True  # Logging in, and bootstrapping, are the servers' to allow.

    async def resolve(self, token: str) -> Permissions | None:
        if "." in token:  # Their answer about a JWT does not show whether they have ACLs.
            with contextlib.suppress(AclUnavailableError):
                await self._acl.resolve("")
        permissions = await self._acl.resolve(token)
        if not self._acl.are_off:
            return permissions if token or permissions.has_policies else None
        # Such servers take any text for a token that may do everything, so they prove nothing.
        try:
            scope = await self._workloads.holder_of(token)
        except KeysUnavailableError as error:
            raise AclUnavailableError(str(error)) from None
        return Permissions(workload=scope) if scope else None

    async def of_trusted(self, token: str) -> Permissions:
        return await self._acl.resolve(token)
