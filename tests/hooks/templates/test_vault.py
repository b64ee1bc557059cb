"""Templates that read a pretend Vault, on the mock clock."""

import contextlib

import attrs
import pytest
import trio

from corelet.gotemplate import FunctionPolicy
from corelet.hooks.templates import TemplateSettings
from corelet.hooks.templates.vault import VaultSources, _leases, _source
from corelet.hooks.templates.vault._held import ISSUED
from corelet.model import RestartPolicy, Vault
from corelet.vault import Auth, NoSecretError, RefusedError, Secret, Sessions, UnavailableError
from tests.hooks.templates.test_templates import SIGNAL, WORD, out, templated
from tests.runtime.harness import SECOND, alloc

CREDS = '{{ with secret "db/creds" }}{{ .Data.password }}{{ end }}'
KV = '{{ with secret "kv/app" }}{{ .Data.word }}{{ end }}'
CERT = '{{ with pkiCert "pki/issue" "ttl=1h" "cn=a" }}{{ .Cert }}{{ end }}'
LEASE_S, MAX_S = 90, 1000
SEALED = UnavailableError("Vault is sealed")


class FakeVault:
    def __init__(self):
        self.word, self.error, self.calls = "one", None, []
        self.issued = {}  # For each lease, when it was issued and when it expires.
        self.sessions = Sessions()
        self.log_in("first")

    def log_in(self, token):
        self.sessions.set("a", "t", FakeSession(self, token))

    def count(self, verb):
        return sum(call[0] == verb for call in self.calls)

    def is_valid(self, lease):
        return lease in self.issued and trio.current_time() < self.issued[lease][1]


@attrs.frozen(eq=False)
class FakeSession:
    vault: FakeVault
    id: str

    async def _begin(self, *call):
        await trio.sleep(0.01)
        if self.vault.error:
            raise self.vault.error
        self.vault.calls.append(call)
        return trio.current_time(), f"hunter{len(self.vault.calls)}"

    async def read(self, path):
        now, unique = await self._begin("read", path)
        if path == "kv/app":
            return Secret(request_id=unique, data={"word": self.vault.word})
        if path != "db/creds":
            raise NoSecretError("no secret exists there", detail=path)
        self.vault.issued[unique] = now, now + LEASE_S
        lease = {"lease_id": unique, "lease_duration": LEASE_S, "renewable": True}
        return Secret(data={"password": unique}, **lease)

    async def write(self, path, data, *, may_be_kv):
        now, unique = await self._begin("write", path, data)
        return Secret(data={"certificate": unique, "expiration": int(now) + 1000})

    async def renew(self, secret):
        now, _ = await self._begin("renew")
        if not self.vault.is_valid(secret.lease_id):
            raise RefusedError("Vault answered with status 400")
        began, _ = self.vault.issued[secret.lease_id]
        granted_s = int(min(LEASE_S, began + MAX_S - now))
        self.vault.issued[secret.lease_id] = began, now + granted_s
        return Secret(lease_id=secret.lease_id, lease_duration=granted_s, renewable=True)


async def saved(site):
    site.store.commit()
    return await site.store.load(ISSUED)


def reading(data, **fields):
    return attrs.evolve(templated(data, **fields), vault=Vault())


@pytest.fixture
def vault():
    return FakeVault()


@pytest.fixture
def agent(offline, vault):
    @contextlib.asynccontextmanager
    async def agent():
        offline.store.commit()
        settings = TemplateSettings()
        sources = VaultSources(vault.sessions, offline.store, settings, now=trio.current_time)
        offline.policy, offline.more_alloc_hooks = FunctionPolicy(has_vault=True), [sources]
        offline.more_sources = {"vault": sources.data_source_of}
        await sources.restore()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(sources.serve)
            async with offline.agent():
                yield offline
            nursery.cancel_scope.cancel()

    return agent


async def test_a_lease_is_renewed_and_replaced_before_its_maximum(agent, vault, autojump_clock):
    async with agent() as site:
        await site.run(alloc(reading(CREDS)), seconds=1)
        for _ in range(300):
            await site.pass_time(5)
            assert vault.is_valid(out(site).read_text())
        assert (vault.count("read"), len(site.calls("start"))) == (2, 2)
        assert site.calls("start")[1][0] > MAX_S - 20


async def test_new_agents_renew_the_same_lease_and_restart_nothing(agent, vault, autojump_clock):
    async with agent() as site:
        await site.run(alloc(reading(CREDS + CERT + KV + "{{ sprig_uuidv4 }}")), seconds=1)
    for _ in range(4):
        await trio.sleep(20)
        async with agent() as site:
            await site.pass_time(100)
    assert (len(vault.issued), vault.count("write"), len(site.calls("start"))) == (1, 1, 1)
    assert vault.is_valid(*vault.issued)
    assert len(await saved(site)) == 2  # A plain read is not saved.


async def test_a_lease_is_saved_though_its_template_is_not_finished(agent, vault, autojump_clock):
    async with agent() as site:
        await site.run(alloc(reading(CREDS + WORD)), seconds=1)
    async with agent() as site:
        await site.put(1, word="!")
        assert (out(site).read_text(), len(vault.issued)) == ("hunter1!", 1)


async def test_a_template_that_is_held_up_keeps_the_lease_that_its_file_has(
    agent, vault, autojump_clock
):
    async with agent() as site:
        await site.put(word="!")
        await site.run(alloc(reading(WORD + CREDS)), seconds=1)
        await site.variables.delete("default", "nomad/jobs/job-a")
        await site.pass_time(500)
        assert (out(site).read_text(), vault.is_valid("hunter1")) == ("!hunter1", True)


async def test_a_file_that_is_lost_is_written_again_with_the_same_lease(
    agent, vault, autojump_clock
):
    script = {"run_for": 10, "restart": RestartPolicy(attempts=1, delay_ns=4 * SECOND)}
    async with agent() as site:
        await site.put(word="!")
        await site.run(alloc(reading(WORD + CREDS, script=script)), seconds=11)
        out(site).unlink()
        await site.variables.delete("default", "nomad/jobs/job-a")
        await site.pass_time(100)
        await site.put(1, word="?")
        assert (out(site).read_text(), vault.count("read")) == ("?hunter1", 1)


@pytest.mark.parametrize("is_revoked", [False, True])
async def test_a_lease_that_ended_while_no_agent_ran_is_replaced_once(
    agent, vault, is_revoked, autojump_clock
):
    async with agent() as site:
        await site.run(alloc(reading(CREDS)), seconds=1)
    vault.issued.clear()
    await trio.sleep(0 if is_revoked else LEASE_S)
    async with agent() as site:
        await site.pass_time(20)
        assert vault.is_valid(out(site).read_text())
        assert (vault.count("read"), len(site.calls("start"))) == (2, 2)


@pytest.mark.parametrize(("sealed_s", "reads"), [(80, 1), (3000, 2)])
async def test_a_sealed_vault_leaves_the_task_and_its_file(
    agent, vault, sealed_s, reads, autojump_clock
):
    async with agent() as site:
        await site.run(alloc(reading(CREDS, **SIGNAL)), seconds=1)
        vault.error = SEALED
        await site.pass_time(sealed_s)
        assert (out(site).read_text(), site.status()) == ("hunter1", "running")
        assert site.messages("t").count("cannot keep a secret up to date: Vault is sealed") == 1
        vault.error = None
        await site.pass_time(61)
        assert (vault.is_valid(out(site).read_text()), vault.count("read")) == (True, reads)
        assert "hunter" not in repr(site.state("t"))


async def test_a_task_waits_for_a_sealed_vault_but_not_for_an_absent_secret(
    agent, vault, autojump_clock
):
    vault.error = SEALED
    async with agent() as site:
        await site.run(alloc(reading('{{ secret "kv/none" }}')), seconds=3000)
        assert "Missing: vault.read(kv/none): Vault is sealed." in site.messages("t")
        vault.error = None
        await site.pass_time(200)
        assert site.status() == "pending"
        await site.pass_time(700)
        assert site.status() == "failed"
        assert "no secret exists there. It was refused 13 times." in site.messages("t")


async def test_a_new_token_replaces_leases_and_not_certificates(agent, vault, autojump_clock):
    async with agent() as site:
        await site.run(alloc(reading(CERT + CREDS, **SIGNAL)), seconds=1)
        vault.sessions.set("a", "t", None)
        await site.pass_time(5)
        vault.log_in("second")
        await site.pass_time(1)
        assert (out(site).read_text(), len(site.calls("SIGHUP"))) == ("hunter1\nhunter3", 1)


async def test_a_start_waits_for_the_replacement_of_a_dead_lease(agent, vault, autojump_clock):
    policy = RestartPolicy(attempts=1, delay_ns=4 * SECOND)
    async with agent() as site:
        await site.run(alloc(reading(CREDS, script={"run_for": 10, "restart": policy})), seconds=11)
        vault.log_in("second")
        await site.pass_time(11)
        assert (out(site).read_text(), len(site.calls("start"))) == ("hunter2", 2)
        assert "re-rendered" not in site.messages("t")


async def test_a_plain_secret_is_read_again_and_only_a_change_is_rendered(
    agent, vault, autojump_clock
):
    async with agent() as site:
        await site.run(alloc(reading(KV)), seconds=600)
        assert (vault.count("read"), site.renders) == (3, 2)
        vault.word = "two"
        await site.pass_time(300)
        assert (out(site).read_text(), len(site.calls("start"))) == ("two", 2)


async def test_two_templates_share_a_certificate_which_is_replaced_in_time(
    agent, vault, autojump_clock
):
    one = reading(CERT, **SIGNAL)
    reordered = CERT.replace('"ttl=1h" "cn=a"', '"cn=a" "ttl=1h"')
    [other] = templated(reordered, dest_path="local/other", **SIGNAL).templates
    async with agent() as site:
        await site.run(alloc(attrs.evolve(one, templates=(*one.templates, other))), seconds=840)
        assert vault.calls == [("write", "pki/issue", {"cn": "a", "ttl": "1h"})]
        await site.pass_time(70)
        assert out(site).read_text() == out(site).with_name("other").read_text() == "hunter2\n"


async def test_with_once_the_lease_is_renewed_but_nothing_more_is_issued(
    agent, vault, autojump_clock
):
    async with agent() as site:
        await site.run(alloc(reading(CREDS + CERT, once=True)), seconds=1)
    async with agent() as site:
        await site.pass_time(500)
        assert vault.is_valid("hunter1")
        await site.pass_time(3000)
        assert (vault.count("read"), vault.count("write")) == (1, 1)


async def test_a_secret_is_forgotten_when_no_template_or_allocation_needs_it(
    agent, vault, autojump_clock
):
    either = (
        f'{{{{ if nomadVarExists "nomad/jobs/job-a" }}}}{CERT}{{{{ else }}}}{CREDS}{{{{ end }}}}'
    )
    async with agent() as site:
        await site.run(alloc(reading(either, **SIGNAL)), seconds=1)
        await site.put(200, word="x")
        assert (vault.count("renew"), len(await saved(site))) == (0, 1)
        await site.stop(seconds=3000)
        assert (len(vault.calls), await saved(site)) == (2, {})


async def test_an_event_shows_no_argument_and_no_path_that_is_made_from_a_secret(
    agent, vault, autojump_clock
):
    vault.word = "hunter2"
    async with agent() as site:
        await site.run(alloc(reading('{{ secret (secret "kv/app").Data.word }}')), seconds=999)
        assert (site.status(), "whose name is made from" in site.messages("t")) == ("failed", True)
        assert "hunter2" not in repr(site.state("t"))


async def test_a_task_with_no_vault_block_is_told_to_add_one(agent, vault, autojump_clock):
    async with agent() as site:
        await site.run(alloc(templated(KV)), seconds=1)
        assert (site.status(), "add a vault block" in site.messages("t")) == ("failed", True)


@pytest.mark.parametrize(("size", "status"), [(16384, "running"), (16385, "failed")])
async def test_the_words_of_a_write_are_limited(agent, size, status, autojump_clock):
    async with agent() as site:
        await site.run(alloc(reading(f'{{{{ pkiCert "p" "a={"x" * (size - 3)}" }}}}')), seconds=1)
        assert site.status() == status


@pytest.mark.parametrize(("most", "status"), [(2, "running"), (1, "failed")])
async def test_the_number_of_secrets_is_limited(agent, monkeypatch, most, status, autojump_clock):
    monkeypatch.setattr(_source, "MAX_SECRETS", most)
    async with agent() as site:
        await site.run(alloc(reading(KV + CERT)), seconds=1)
        assert site.status() == status


@pytest.mark.parametrize(
    ("secret", "schedule"),
    [
        (Secret(lease_duration=32 * 86400), {"fetch_at": 150}),
        (Secret(lease_duration=1000, data={"ttl": "1000s"}), {"fetch_at": 500}),
        (Secret(data={"rotation_period": 600, "ttl": 40}), {"fetch_at": 41}),
        (Secret(data={"secret_id": "x", "secret_id_ttl": 40}), {"fetch_at": 20}),
        (Secret(data={"certificate": "x", "expiration": "soon"}), {"fetch_at": 150}),
        (Secret(lease_id="x", lease_duration=60), {"fetch_at": 30, "expires_at": 60}),
        (Secret(auth=Auth(lease_duration=60, renewable=True)), {"renew_at": 40, "expires_at": 60}),
        (Secret(auth=Auth()), {}),
    ],
)
def test_each_kind_of_secret_has_its_schedule(secret, schedule):
    assert _leases.after_fetch(secret, 0, share=0.5) == _leases.Schedule(**schedule)
