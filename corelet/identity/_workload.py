"""Who an identity is for, and the two protocols by which one is asked for and signed."""

from collections.abc import Mapping
from typing import Protocol

import attrs

from corelet.model import Allocation, Identity, Job, Service, Task

_HOUR_NS = 3600 * 10**9
# What Nomad's manual has operators put in the servers' configuration.
VAULT_DEFAULT = Identity(audience=("vault.io",), ttl_ns=_HOUR_NS)
CONSUL_DEFAULT = Identity(audience=("consul.io",), ttl_ns=_HOUR_NS)


@attrs.frozen
class Workload:
    """A task of an allocation, or one of its services."""

    alloc: Allocation
    task: Task | None = None  # For a service, the task whose block holds it, if any.
    service: Service | None = None  # As the job has it, with any `${...}` in its name.
    service_name: str = ""  # The name under which it is registered.
    extra_claims: Mapping[str, str] = attrs.field(factory=dict)  # Servers add their own instead.


class Signer(Protocol):
    """What signs identities: a lone host's own key, or a joined node's servers."""

    @property
    def signs_undeclared(self) -> bool:
        """Whether it signs an identity that is not in the job. Servers add theirs to the job."""

    async def sign(self, workload: Workload, identity: Identity) -> str:
        """Give a new JWT. It waits for as long as it cannot sign."""

    async def default_token(self, workload: Workload) -> str:
        """Give the JWT of a task's default identity."""

    async def wait_new_default(self, workload: Workload, old: str) -> str:
        """Wait until a task's default JWT is no longer `old`, and give the new one."""


class IdentitySource(Protocol):
    """Where a hook gets a JWT to log in with, on either kind of node. Ask at each login.

    The job's own identity is used if it has one. Otherwise a lone host signs one with the audience
    and TTL of `default`. The answer is None if there is no `default`, and on a joined node, whose
    servers would have put theirs in the job. Both methods wait while no server is in reach.
    """

    async def for_task(
        self,
        alloc: Allocation,
        task: Task,
        name: str,
        default: Identity | None = None,
        *,
        extra_claims: Mapping[str, str] | None = None,
    ) -> str | None:
        """Give the JWT of the task's identity `name`, such as "vault_default"."""

    async def for_service(
        self,
        alloc: Allocation,
        task: Task | None,
        service: Service,
        name: str,
        default: Identity | None = None,
    ) -> str | None:
        """Give a service's JWT. `service` is as the job has it, and `name` is as registered."""


def submitted_job_id(job: Job) -> str:
    """Give the ID of the submitted job that this one is, or was launched or dispatched from."""
    if job.id.startswith(f"{job.parent_id}/periodic-") and job.parent_id:
        # If it was dispatched too, then its parent is what the dispatch made.
        return job.parent_id.rpartition("/dispatch-")[0] if job.dispatched else job.parent_id
    return job.parent_id if job.dispatched else job.id
