"""The hook and a lone host's signer, under the real runners."""

import contextlib
import functools
import time
from types import SimpleNamespace

import attrs
import jwt
import pytest
import trio

from corelet import hooks
from corelet.identity import CONSUL_DEFAULT, VAULT_DEFAULT, HostSigner, IdentityError, _host_signer
from corelet.model import Identity, Service, Vault
from tests.runtime.harness import FakeHost, MemoryStore, alloc, inline, task

MINUTE_NS = 60 * 10**9
_one_key = functools.cache(_host_signer._make_key)


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(trio.to_thread, "run_sync", inline)
    monkeypatch.setattr(_host_signer, "_make_key", _one_key)
    wall = SimpleNamespace(time=lambda: 1e9 + trio.current_time())
    monkeypatch.setattr("corelet.hooks.identity._hook.time", wall)


class InAnyOrder(hooks.TaskHook):
    """The pretend host has no place before `Environment`."""

    def __init__(self, hook):
        self.prestart, self.run_in_background = hook.prestart, hook.run_in_background


class Host(FakeHost):
    def __init__(self, allocs_dir):
        super().__init__()
        self.allocs_dir = allocs_dir

    @contextlib.asynccontextmanager
    async def agent(self):
        self.store.commit()
        self.signer = HostSigner(self.store)
        identities = hooks.Identities(self.signer, self.store)
        for part in self.signer, identities:
            await part.restore()
        directories = hooks.AllocDirectories(secrets_in_memory=False)
        self.early_alloc_hooks = [directories, identities.for_allocs()]
        self.task_hooks = [InAnyOrder(identities)]
        async with super().agent():
            yield self


def claims_of(token):
    return jwt.decode(token, options={"verify_signature": False})


def holding(**fields):
    identity = Identity(name="x", audience=("a",), ttl_ns=MINUTE_NS, file=True, **fields)
    return alloc(task("t", fields={"identities": (identity,)}))


async def test_a_plain_task_has_no_key_made(tmp_path, autojump_clock, monkeypatch):
    monkeypatch.setattr(_host_signer, "_make_key", None)
    async with Host(tmp_path).agent() as host:
        await host.run(alloc(task("t")))
        assert host.client.runners["a"].status.client_status == "running"
        assert await host.signer.verify("a.b.c") is None


@pytest.mark.parametrize(
    ("mode", "event"), [("restart", "Restart Signaled"), ("signal", "Signaling"), ("noop", None)]
)
async def test_it_is_renewed_at_half_its_ttl_whenever_the_agent_is_killed(
    tmp_path, autojump_clock, mode, event
):
    host, file, seen = Host(tmp_path), tmp_path / "a/t/local/deep/token", []

    def changes():
        seen.append(file.read_text())
        events = host.client.runners["a"].status.tasks["t"].events
        announced = sum("new token acquired" in one.message for one in events if one.type == event)
        assert announced == (len(set(seen)) - 1 if event else 0)
        return len(set(seen)) - 1

    wanted = holding(filepath="local/deep/token", change_mode=mode, change_signal="SIGUSR1")
    async with host.agent():
        await host.run(wanted)
        await host.pass_time(20)
        assert changes() == 0
    async with host.agent():
        await host.pass_time(5)
        assert changes() == 0
        await host.pass_time(10)
        assert changes() == 1
    await trio.sleep(600)
    async with host.agent():
        await host.pass_time(5)
        assert changes() == 2
    assert len({jwt.get_unverified_header(token)["kid"] for token in seen}) == 1


async def test_the_claims_for_vault_and_consul():
    service = Service(name="${JOB}-www", port_label="http")
    own = Identity(name="vault_other", audience=("a", "b"))
    fields = {"vault": Vault(role="r"), "identities": (own,)}
    (one,) = (held := alloc(task("t", fields=fields))).group.tasks
    source = hooks.Identities(HostSigner(MemoryStore()), MemoryStore())

    found = claims_of(await source.for_task(held, one, "vault_default", VAULT_DEFAULT))
    assert found.pop("exp") - found.pop("iat") in (3600, 3601)
    assert found.pop("jti") and found.pop("nbf")
    assert found == {
        "aud": "vault.io",
        "sub": "global:default:job-a:g:t:vault_default",
        "nomad_namespace": "default",
        "nomad_job_id": "job-a",
        "nomad_allocation_id": "a",
        "nomad_task": "t",
        "vault_role": "r",
    }
    found = claims_of(await source.for_task(held, one, "vault_other", VAULT_DEFAULT))
    assert (found["aud"], "exp" in found) == (["a", "b"], False)
    found = claims_of(await source.for_service(held, one, service, "job-a-www", CONSUL_DEFAULT))
    assert (found["nomad_service"], "nomad_task" in found) == ("job-a-www", False)
    assert found["sub"].endswith(":${JOB}-www:consul-service_t-${JOB}-www-http")
    assert await source.for_task(held, one, "consul_default") is None


@pytest.mark.parametrize(("id_", "claimed"), [("p/periodic-1", "p"), ("forged", "forged")])
async def test_only_a_real_child_has_its_parents_id(id_, claimed):
    held = alloc(task("t"))
    held = attrs.evolve(held, job=attrs.evolve(held.job, id=id_, parent_id="p"))
    source = hooks.Identities(HostSigner(MemoryStore()), MemoryStore())
    token = await source.for_task(held, held.group.tasks[0], "vault_default", VAULT_DEFAULT)
    assert claims_of(token)["nomad_job_id"] == claimed


async def test_the_api_believes_only_a_whole_and_current_identity_that_is_meant_for_it(monkeypatch):
    signer, held = HostSigner(MemoryStore()), alloc(task("t"))

    async def sign(audience):
        identity = Identity(audience=(audience,), ttl_ns=MINUTE_NS)
        source = hooks.Identities(signer, MemoryStore())
        return await source.for_task(held, held.group.tasks[0], "x", identity)

    good, foreign = await sign("nomadproject.io"), await sign("vault.io")
    assert (await signer.verify(good)).alloc_id == "a"
    header = {"kid": jwt.get_unverified_header(good)["kid"]}
    monkeypatch.setattr(_host_signer, "time", SimpleNamespace(time=lambda: time.time() - 100))
    for token, why in [
        (foreign, "another audience"),
        (await sign("nomadproject.io"), "has expired"),
        (f"{good.rpartition('.')[0]}.{foreign.rpartition('.')[2]}", "signature is wrong"),
        (jwt.encode(claims_of(good), None, "none", header), "signature is wrong"),
    ]:
        with pytest.raises(IdentityError, match=why):
            await signer.verify(token)
    for token in "", "a.b.c", "\xe9.b.c", jwt.encode({}, "k" * 32, "HS256", {"kid": "another"}):
        assert await signer.verify(token) is None
