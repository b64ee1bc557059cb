"""The commands that an operator gives for a deployment, a version or a parent job."""

import base64
from collections.abc import Mapping, Sequence
from typing import Protocol

import attrs

from corelet.errors import ConflictError
from corelet.model import AllocHealth, InvalidError, Job, quote, validate
from corelet.scheduler.state._records import Deployment, VersionTag
from corelet.scheduler.state._transaction import Transaction
from corelet.scheduler.writes import _children, _deployments
from corelet.scheduler.writes._evaluate import Outcome, evaluate
from corelet.scheduler.writes._requests import CommandResult, result_of

MAX_PAYLOAD_BYTES = 16 << 10  # As in Nomad.
MAX_TAGS = 100  # Of one job.
MAX_TAG_NAME_CHARACTERS, MAX_TAG_DESCRIPTION_CHARACTERS = 128, 1000


class OperatorCommand(Protocol):
    """A request that writes itself into a transaction."""

    def write(self, txn: Transaction) -> CommandResult: ...


@attrs.frozen
class _DeploymentCommand:
    deployment_id: str

    def write(self, txn: Transaction) -> CommandResult:
        deployment = txn.state.deployment(self.deployment_id)
        if not deployment.is_active:
            raise ConflictError(
                f"cannot change the deployment {deployment.id}: it is already {deployment.status}"
            )
        self._change(txn, deployment)
        outcome = evaluate(txn, deployment.uid, "deployment-watcher")
        return result_of(txn, deployment.uid, outcome, None)

    def _change(self, txn: Transaction, deployment: Deployment) -> None:
        raise NotImplementedError


@attrs.frozen
class Promote(_DeploymentCommand):
    groups: Sequence[str] = ()  # Empty for all.

    def _change(self, txn: Transaction, deployment: Deployment) -> None:
        action = f"cannot promote the deployment {deployment.id}"
        known = {group.name for group in txn.current_version(deployment.uid).job.task_groups}
        if unknown := sorted(set(self.groups) - known):
            raise ConflictError(
                f"{action}: its job has no group {quote(unknown[0])}, only {quote(sorted(known))}"
            )
        if not any(group.awaits_promotion for group in deployment.groups.values()):
            raise ConflictError(f"{action}: it has no canaries that wait for it")
        names = deployment.groups.keys() & (self.groups or deployment.groups)
        _deployments.promote(txn, deployment, names)


@attrs.frozen
class Fail(_DeploymentCommand):
    def _change(self, txn: Transaction, deployment: Deployment) -> None:
        _deployments.fail(txn, deployment, "Deployment marked as failed", deployment.groups)


@attrs.frozen
class Pause(_DeploymentCommand):
    is_paused: bool

    def _change(self, txn: Transaction, deployment: Deployment) -> None:
        txn.deployments.update(deployment.id, status="paused" if self.is_paused else "running")


@attrs.frozen
class SetHealth(_DeploymentCommand):
    """Declare allocations of a deployment healthy or unhealthy."""

    verdicts: Mapping[str, bool]  # By allocation.

    def _change(self, txn: Transaction, deployment: Deployment) -> None:
        failed = []
        for alloc_id, is_healthy in self.verdicts.items():
            alloc = txn.allocs.get(alloc_id)
            if alloc is None or alloc.deployment_id != deployment.id:
                raise ConflictError(
                    f"cannot set the health of {quote(alloc_id)}: it is not an allocation of the "
                    f"deployment {deployment.id}"
                )
            health = AllocHealth(deployment.id, is_healthy, txn.time_ns)
            txn.allocs.update(alloc_id, declared_health=health)
            failed += [] if is_healthy else [alloc.group]
        if failed:
            counted = _deployments.recount(txn, deployment)
            _deployments.fail(txn, counted, "Failed due to unhealthy allocations", failed)


@attrs.frozen
class SetStable:
    namespace: str
    job_id: str
    version: int
    is_stable: bool

    def write(self, txn: Transaction) -> CommandResult:
        job = txn.state.job(self.namespace, self.job_id)
        version = txn.state.version(job.record, self.version)
        txn.versions.update(version.key, is_stable=self.is_stable)
        return result_of(txn, version.uid, Outcome(), job)


@attrs.frozen
class Tag:
    """Name a version of a job. The name takes the place of any that the version has."""

    namespace: str
    job_id: str
    name: str
    description: str = ""
    version: int | None = None  # None for the current one.

    def write(self, txn: Transaction) -> CommandResult:
        job = txn.state.job(self.namespace, self.job_id)
        version = (
            job.version if self.version is None else txn.state.version(job.record, self.version)
        )
        others = (old for old in txn.versions.of(version.uid) if old.key != version.key)
        taken = {old.tag.name: old.number for old in others if old.tag}
        for applies, why in (
            (self.name in taken, f"version {taken.get(self.name)} has it. Unset that first"),
            (len(taken) >= MAX_TAGS, f"the job has {MAX_TAGS} tags already. Unset some"),
            (
                not (self.name.isprintable() and 0 < len(self.name) <= MAX_TAG_NAME_CHARACTERS),
                f"write up to {MAX_TAG_NAME_CHARACTERS} printable characters",
            ),
            (
                len(self.description) > MAX_TAG_DESCRIPTION_CHARACTERS,
                f"keep its description to {MAX_TAG_DESCRIPTION_CHARACTERS} characters",
            ),
        ):
            if applies:
                raise ConflictError(f"cannot use the tag {quote(self.name)}: {why}.")
        tag = VersionTag(name=self.name, description=self.description, tag_time_ns=txn.time_ns)
        txn.versions.update(version.key, tag=tag)
        return result_of(txn, version.uid, Outcome(), job)


@attrs.frozen
class Untag:
    namespace: str
    job_id: str
    name: str

    def write(self, txn: Transaction) -> CommandResult:
        job = txn.state.job(self.namespace, self.job_id)
        txn.versions.update(txn.state.tagged(job.record, self.name).key, tag=None)
        return result_of(txn, job.record.uid, Outcome(), job)


@attrs.frozen
class Force:
    """Launch a periodic job now, whatever its schedule and `prohibit_overlap` say."""

    namespace: str
    job_id: str

    def write(self, txn: Transaction) -> CommandResult:
        job = txn.state.job(self.namespace, self.job_id).version.job
        for applies, why in (
            (job.periodic is None, "it is not a periodic job"),
            (job.stop, "it is stopped. Run it"),
            (job.awaits_dispatch, "it is parameterized. Dispatch it, and force the job that makes"),
            (job.periodic and not job.periodic.enabled, "its periodic block is not enabled"),
        ):
            if applies:
                raise ConflictError(f"cannot launch the job {quote(job.id)}: {why}.")
        uid = _children.launch(txn, job, txn.time_ns)
        return result_of(txn, uid, evaluate(txn, uid, "periodic-job"), None)


@attrs.frozen
class Dispatch:
    """Start a child of a parameterized job."""

    namespace: str
    job_id: str
    payload: bytes = b""
    meta: Mapping[str, str] = attrs.field(factory=dict)
    id_prefix: str = ""
    priority: int = 0  # Zero for the parent's.
    idempotency_token: str = ""  # While a child has it, no other is made.

    def write(self, txn: Transaction) -> CommandResult:
        parent = txn.state.job(self.namespace, self.job_id).version.job
        if problem := self._problem_with(parent):
            raise ConflictError(f"cannot dispatch the job {quote(parent.id)}: {problem}")
        token = self.idempotency_token
        for child in txn.state.children_of(self.namespace, self.job_id) if token else ():
            if child.idempotency_token == token and not child.is_purged:
                return result_of(txn, child.uid, Outcome(), None)
        time_s, suffix = txn.time_ns // 10**9, f"{txn.rng.getrandbits(32):08x}"
        name = "-".join(filter(None, ("dispatch", self.id_prefix, str(time_s), suffix)))
        job = attrs.evolve(
            parent,
            id=f"{parent.id}/{name}",
            dispatched=True,
            payload=base64.b64encode(self.payload).decode(),
            meta={**parent.meta, **self.meta},
            priority=self.priority or parent.priority,
        )
        if problems := validate(job):
            raise InvalidError(problems)
        uid = _children.add_child(txn, parent, job)
        txn.jobs.update(uid, idempotency_token=token)
        return result_of(txn, uid, evaluate(txn, uid, "job-register"), None)

    def _problem_with(self, parent: Job) -> str | None:
        block, payload, meta = parent.parameterized_job, self.payload, self.meta
        if block is None or parent.dispatched or parent.stop:
            return "it is stopped. Run it." if parent.stop else "it is not a parameterized job."
        if block.payload == ("forbidden" if payload else "required"):
            return f"a payload is {block.payload}; {'leave it out' if payload else 'give one'}"
        if len(payload) > MAX_PAYLOAD_BYTES:
            return f"the payload has {len(payload)} bytes; keep it to {MAX_PAYLOAD_BYTES}"
        allowed = [*block.meta_required, *block.meta_optional]
        if unknown := sorted(meta.keys() - allowed):
            return f"it does not take the meta keys {quote(unknown)}, only {quote(allowed)}"
        if missing := [key for key in block.meta_required if key not in meta]:
            return f"it requires the meta keys {quote(missing)}; give each with -meta KEY=VALUE"
        return None
