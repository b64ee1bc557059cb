"""The policies, roles and tokens that a lone host saves."""

import attrs

from corelet.acl._permissions import TaskScope
from corelet.store import Kind


@attrs.frozen(kw_only=True)
class JobBinding:
    """The workloads whose identities get a policy. An empty name means all of them."""

    namespace: str
    job_id: str = ""
    group: str = ""
    task: str = ""

    def covers(self, scope: TaskScope) -> bool:
        return (
            self.namespace == scope.namespace
            and self.job_id in ("", scope.job_id)
            and self.group in ("", scope.group)
            and self.task in ("", scope.task)
        )


@attrs.frozen(kw_only=True)
class Policy:
    name: str
    description: str = ""
    rules: str  # As they were written.
    parsed: str  # As JSON, so that no later parser can change what a saved policy means.
    binding: JobBinding | None = None
    create_index: int = 0
    modify_index: int = 0


@attrs.frozen(kw_only=True)
class Role:
    id: str
    name: str
    description: str = ""
    policies: tuple[str, ...]
    create_index: int = 0
    modify_index: int = 0


@attrs.frozen(kw_only=True)
class Token:
    """An ACL token, without its secret."""

    accessor_id: str
    secret_sha256: str = attrs.field(repr=False)
    name: str = ""
    is_management: bool = False
    policies: tuple[str, ...] = ()
    role_ids: tuple[str, ...] = ()
    is_global: bool = False  # Only kept: a lone host is the only region.
    created_at_ns: int = 0
    expires_at_ns: int = 0  # Zero for never.
    create_index: int = 0
    modify_index: int = 0


@attrs.frozen(kw_only=True)
class AclState:
    index: int = 1  # Of the last change.
    is_bootstrapped: bool = False


POLICIES = Kind("acl-policy", Policy)
ROLES = Kind("acl-role", Role)
TOKENS = Kind("acl-token", Token)
STATE = Kind("acl", AclState)
