import time
from types import SimpleNamespace

import pytest

from corelet.acl import HostAcl, JobBinding, NewToken, TaskScope, TokenError, _host_acl
from corelet.errors import ConflictError
from corelet.store import StoreError
from tests.runtime.harness import MemoryStore

READS_NODES = 'node { policy = "read" }'
HOUR_NS = 3600 * 10**9


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
async def acl(store):
    acl = HostAcl(store)
    await acl.put_policy("nodes", "", READS_NODES, None)
    return acl


async def test_a_token_follows_its_roles_and_policies_and_only_its_hash_is_saved(acl, store):
    role = await acl.put_role(None, "watchers", "", ("nodes",))
    token, secret = await acl.create_token(NewToken(role_ids=(role.id,)))
    assert secret not in repr(vars(store)) and token.accessor_id in repr(vars(store))
    await (acl := HostAcl(store)).restore()
    assert acl.resolve(secret).allows_node("read")
    assert acl.resolve(token.accessor_id) is acl.resolve(token.secret_sha256) is None
    await acl.put_policy("nodes", "", 'agent { policy = "read" }', None)
    assert not acl.resolve(secret).allows_node("read")
    await acl.delete_role(role.id)
    assert not acl.resolve(secret).allows_agent("read")


async def test_a_token_expires_and_is_later_forgotten(acl, monkeypatch):
    end_ns = time.time_ns() + HOUR_NS
    token, secret = await acl.create_token(NewToken(is_management=True, expires_at_ns=end_ns))
    await acl.update_token(token.accessor_id, NewToken(is_management=True, name="renamed"))
    assert acl.resolve(secret).is_unlimited
    monkeypatch.setattr(_host_acl, "time", SimpleNamespace(time_ns=lambda: end_ns))
    with pytest.raises(TokenError, match="expired"):
        acl.resolve(secret)
    end_ns += 2 * HOUR_NS
    await acl.create_token(NewToken(is_management=True))
    assert acl.resolve(secret) is None


async def test_a_deleted_token_stops_working_even_if_the_disk_is_full(acl, store):
    token, secret = await acl.create_token(NewToken(is_management=True))

    async def fail():
        raise StoreError("full")

    store.flush = fail
    with pytest.raises(StoreError):
        await acl.delete_token(token.accessor_id)
    assert acl.resolve(secret) is None


async def test_bootstrap_happens_once(acl, store):
    with pytest.raises(ConflictError, match="UUID"):
        await acl.bootstrap("guessable")
    _, secret = await acl.bootstrap()
    await (acl := HostAcl(store)).restore()
    assert acl.resolve(secret).is_unlimited
    with pytest.raises(ConflictError, match="already done"):
        await acl.bootstrap()


@pytest.mark.parametrize(
    ("names", "applies"),
    [
        (("ns",), True),
        (("ns", "j"), True),
        (("ns", "j", "g", "t"), True),
        (("other", "j"), False),
        (("ns", "k"), False),
        (("ns", "j", "h"), False),
        (("ns", "j", "g", "u"), False),
    ],
)
async def test_a_policy_is_bound_to_workloads(acl, names, applies):
    binding = JobBinding(**dict(zip(("namespace", "job_id", "group", "task"), names, strict=False)))
    await acl.put_policy("nodes", "", READS_NODES, binding)
    assert acl.of_workload(TaskScope("ns", "j", "g", "t")).allows_node("read") == applies


async def test_what_makes_no_sense_is_refused(acl):
    for wanted, why in [
        (NewToken(), "no policy or role"),
        (NewToken(is_management=True, policies=("nodes",)), "may do everything"),
        (NewToken(role_ids=("none",)), "cannot find the role"),
        (NewToken(policies=("a b",)), "cannot name a policy"),
        (NewToken(policies=("nodes",), expires_at_ns=1), "has expired"),
    ]:
        with pytest.raises(ConflictError, match=why):
            await acl.create_token(wanted)
    with pytest.raises(ConflictError, match="a task needs its group"):
        await acl.put_policy("p", "", READS_NODES, JobBinding(namespace="a", job_id="j", task="t"))
    with pytest.raises(ConflictError, match="cannot find the policy"):
        await acl.put_role(None, "r", "", ("none",))


async def test_the_limits(acl, monkeypatch):
    for name in "MAX_POLICIES", "MAX_ROLES", "MAX_TOKENS", "MAX_LINKS":
        monkeypatch.setattr(_host_acl, name, 1)
    await acl.put_policy("nodes", "changed", READS_NODES, None)
    await acl.put_role(None, "r", "", ("nodes",))
    await acl.create_token(NewToken(policies=("nodes",)))
    for one_more, what in [
        (acl.put_policy("p", "", READS_NODES, None), "keep over 1 policies"),
        (acl.put_role(None, "s", "", ("nodes",)), "keep over 1 roles"),
        (acl.create_token(NewToken(policies=("nodes",))), "keep over 1 tokens"),
        (acl.create_token(NewToken(policies=("a", "b"))), "name over 1 policies"),
    ]:
        with pytest.raises(ConflictError, match=what):
            await one_more
