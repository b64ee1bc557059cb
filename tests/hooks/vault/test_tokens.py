"""A token's life, on the mock clock."""

import contextlib

import pytest
import trio

from corelet.hooks import HookError, NoVault
from corelet.hooks.vault import VaultFingerprint
from corelet.vault import DeniedError
from tests.hooks.vault.fakes import FakeIdentities, FakeVault, open_agent

DAY_S = 86_400
RENEW = "auth/token/renew-self"


async def test_one_token_lasts_with_a_renewal_at_about_half_of_each_lease(
    autojump_clock, vault, store, make_setup
):
    setup, events = make_setup()
    async with open_agent(vault, store) as agent:
        prepared, control = await agent.start(setup)
        await trio.sleep(DAY_S)
        assert prepared.env == {"VAULT_TOKEN": "token-1"} and vault.is_valid("token-1")
        assert 48 <= vault.calls.count(RENEW) <= 61
        assert (events, control.events, control.actions) == ([], [], [])


@pytest.mark.parametrize(
    ("block", "role", "namespace"),
    [({}, "usual", "ops"), ({"role": "mine", "namespace": "team"}, "mine", "team")],
)
async def test_the_jobs_role_and_namespace_win(
    autojump_clock, store, make_setup, block, role, namespace
):
    claims = {"who": "${task.name}@${node.id}"}
    vault = FakeVault(role="usual", namespace="ops", auth_path="a/b", extra_claims=claims)
    identities = FakeIdentities()
    async with open_agent(vault, store, identities) as agent:
        prepared, _ = await agent.start(make_setup(**block)[0])
    assert vault.logins == [("auth/a/b/login", namespace, {"jwt": "a.jwt", "role": role})]
    assert identities.asked == [("vault_default", ("vault.io",), {"who": "t@node-id"})]
    assert prepared.env["VAULT_NAMESPACE"] == namespace


@pytest.mark.parametrize("max_ttl_s", [3600, 5000, DAY_S])
async def test_a_task_is_told_of_the_next_token_before_the_last_one_expires(
    autojump_clock, vault, store, make_setup, max_ttl_s
):
    vault.max_ttl_s = max_ttl_s
    setup, _ = make_setup(change_mode="signal")
    async with open_agent(vault, store) as agent:
        _, control = await agent.start(setup)
        await trio.sleep(max_ttl_s - 1)
        [(action, at_s)] = control.actions
        assert action == "SIGHUP" and at_s > 0.75 * max_ttl_s
        assert (setup.dirs.secrets / "vault_token").read_text() == "token-2"
        assert vault.is_valid("token-1")  # The process may still hold it.
        await agent.hook.for_allocs().postrun(setup.parent)
        assert vault.expires == {}


async def test_an_outage_of_any_length_is_one_event_and_then_one_restart(
    autojump_clock, vault, store, make_setup
):
    setup, _ = make_setup()
    async with open_agent(vault, store) as agent:
        _, control = await agent.start(setup)
        vault.is_sealed = True
        await trio.sleep(2 * 3600)
        assert control.events == ["cannot renew the Vault token yet: Vault is sealed"]
        assert control.actions == [] and len(vault.calls) < 1000
        assert (setup.dirs.secrets / "vault_token").read_text() == "token-1"
        vault.is_sealed = False
        await trio.sleep(11)
        assert [action for action, _ in control.actions] == ["restart"]


async def test_a_start_waits_for_a_sealed_vault_but_a_restart_need_not(
    autojump_clock, vault, store, make_setup
):
    setup, events = make_setup()
    vault.is_sealed = True
    async with open_agent(vault, store) as agent:
        with trio.move_on_after(3600) as waiting:
            await agent.hook.prestart(setup)
        assert waiting.cancelled_caught and events == ["Missing: a Vault token: Vault is sealed"]
        vault.is_sealed = False
        await agent.hook.prestart(setup)
        vault.is_sealed = True
        with trio.fail_after(1):
            assert (await agent.hook.prestart(setup)).env["VAULT_TOKEN"] == "token-1"


async def test_a_restart_gets_a_new_token_if_the_old_was_revoked(
    autojump_clock, vault, store, make_setup
):
    setup, events = make_setup()
    async with open_agent(vault, store) as agent:
        await agent.hook.prestart(setup)
        vault.expires.clear()
        assert (await agent.hook.prestart(setup)).env["VAULT_TOKEN"] == "token-2"
        assert events == []


async def test_a_denied_read_has_the_token_checked_but_not_without_end(
    autojump_clock, vault, store, make_setup
):
    setup, _ = make_setup(change_mode="noop")
    async with open_agent(vault, store) as agent:
        await agent.start(setup)
        session = agent.sessions.of(setup.parent.alloc.id, "t")
        vault.expires.clear()
        with trio.move_on_after(60):
            while True:
                with contextlib.suppress(DeniedError):
                    await session.read("x")
        assert agent.sessions.of(setup.parent.alloc.id, "t").token == "token-2"
        assert len(vault.logins) == 2 and vault.calls.count(RENEW) <= 15


@pytest.mark.parametrize(("mode", "again"), [("restart", ["restart"]), ("signal", [])])
async def test_a_crash_cannot_lose_a_change_mode(
    autojump_clock, vault, store, make_setup, mode, again
):
    setup, _ = make_setup(change_mode=mode)
    async with open_agent(vault, store) as agent:
        await agent.start(setup)
    await trio.sleep(DAY_S)
    async with open_agent(vault, store) as agent:
        control = agent.adopt(setup)
        await trio.sleep(1)
        assert len(control.actions) == 1
    async with open_agent(vault, store) as agent:  # The restart was asked for, and never began.
        control = agent.adopt(setup)
        await trio.sleep(1)
        assert [action for action, _ in control.actions] == again and len(vault.logins) == 2


async def test_a_task_that_is_over_keeps_its_token_but_gets_no_other(
    autojump_clock, vault, store, make_setup
):
    setup, _ = make_setup()
    async with open_agent(vault, store) as agent:
        await agent.hook.prestart(setup)
        await agent.hook.exited(setup.parent.alloc, setup.task)
        await trio.sleep(DAY_S)
        assert vault.is_valid("token-1")
        vault.expires.clear()
        await trio.sleep(DAY_S)
        assert len(vault.logins) == 1


@pytest.mark.parametrize("may_expire", [True, False])
async def test_a_token_that_is_not_renewed_expires_quietly(
    autojump_clock, vault, store, make_setup, may_expire
):
    vault.renewable = may_expire
    setup, events = make_setup(allow_token_expiration=may_expire)
    async with open_agent(vault, store) as agent:
        await agent.hook.prestart(setup)
        _, control = await agent.start(setup)
        await trio.sleep(1)
        assert list(vault.expires) == ["token-2"]  # The first run's is revoked.
        await trio.sleep(DAY_S)
        assert RENEW not in vault.calls and (control.actions, control.events) == ([], [])
        assert bool(events) != may_expire


async def test_a_refusal_fails_a_start_and_never_a_running_task(
    autojump_clock, vault, store, make_setup
):
    setup, _ = make_setup(role="r")
    async with open_agent(vault, store) as agent:
        _, control = await agent.start(setup)
        vault.expires.clear()
        vault.refuses_logins = True
        await trio.sleep(3600)
        why = "Vault answered with status 400: no such role"
        assert (control.events, control.actions) == (
            [f"cannot get a new Vault token yet: {why}"],
            [],
        )
        with pytest.raises(HookError, match=f"{why}.*'jwt-nomad' and the role 'r'") as raised:
            await agent.hook.prestart(setup)
        assert raised.value.recoverable


async def test_a_task_with_no_identity_or_no_vault_is_told_what_to_add(
    autojump_clock, vault, store, make_setup
):
    setup, _ = make_setup()
    async with open_agent(vault, store, FakeIdentities(jwt=None)) as agent:
        with pytest.raises(HookError, match='name = "vault_default"'):
            await agent.hook.prestart(setup)
    with pytest.raises(HookError, match="the agent has no Vault"):
        await NoVault().prestart(setup)


@pytest.mark.parametrize("is_lost", [False, True])
async def test_a_revocation_outlasts_an_outage_and_the_agent(
    autojump_clock, vault, store, make_setup, is_lost
):
    setup, _ = make_setup()
    async with open_agent(vault, store) as agent:
        await agent.hook.prestart(setup)
        await agent.hook.for_allocs().reap(frozenset({setup.parent.alloc.id}))
        await trio.sleep(1)
        assert vault.is_valid("token-1")
        vault.is_sealed, ending = True, agent.hook.for_allocs()
        with trio.fail_after(3):
            await (ending.reap(frozenset()) if is_lost else ending.postrun(setup.parent))
    async with open_agent(vault, store):
        await trio.sleep(600)
        vault.is_sealed = False
        await trio.sleep(31)
    assert vault.expires == {} and store.durable == {}


async def test_the_fingerprint_outlasts_the_agent_unless_the_address_changes(
    autojump_clock, vault, store
):
    first, seen = VaultFingerprint(vault, store), []

    def unseal_after_the_first():
        seen.append(dict(first.attributes))
        vault.is_sealed = False

    vault.is_sealed = True
    await first.follow(unseal_after_the_first)
    sealed = {"vault.accessible": "true", "vault.version": "2.0.1"}
    assert seen == [sealed, sealed | {"vault.cluster_id": "c-1"}]
    store.commit()
    for its_vault, expected in ((vault, seen[-1]), (FakeVault(address="elsewhere"), {})):
        later = VaultFingerprint(its_vault, store)
        await later.restore()
        assert later.attributes == expected
