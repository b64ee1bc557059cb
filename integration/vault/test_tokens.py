"""A task's token, from a real Vault, through outages of Vault and of the agent."""

import contextlib
import os
import stat

import pytest

from integration.cluster.harness import Certificates
from integration.support.agent import ApiError, open_agent, wait_until
from integration.support.vault import Vault
from integration.vault.site import Site, job

SIGNAL = 'change_mode = "signal"\nchange_signal = "SIGUSR1"'


def block(*lines):
    return "vault {\n" + "\n".join(lines) + "\n}"


def renewed_at(vault, token):
    return vault.write("auth/token/lookup", token=token)["data"].get("last_renewal_time")


def wait_renewal(vault, token):
    before = renewed_at(vault, token)
    wait_until(lambda: renewed_at(vault, token) != before, "a renewal")


def test_a_token_is_given_kept_through_an_update_and_a_kill_and_revoked(site, vault):
    vault.add_role("brief", token_period="4s")
    text = job("life", block('role = "brief"'))
    alloc = site.run(text)
    token = alloc.token
    assert alloc.wait_lines(1) == [f"started {token}"]
    assert alloc.path("secrets/vault_token").read_text() == token
    modes = [
        alloc.path(f"{folder}/vault_token").stat().st_mode for folder in ("private", "secrets")
    ]
    assert list(map(stat.S_IMODE, modes)) == [0o600, 0o644]
    assert os.path.ismount(alloc.path("private"))
    meta = vault.write("auth/token/lookup", token=token)["data"]["meta"]
    assert (meta["nomad_job_id"], meta["nomad_task"], meta["role"]) == ("life", "t", "brief")
    with pytest.raises(ApiError):
        site.agent.get(f"/v1/client/fs/cat/{alloc.id}?path=t/private/vault_token")
    attributes = site.api.node()["Attributes"]
    status = vault.get("/v1/sys/seal-status")
    for name in ("version", "cluster_id", "cluster_name"):
        assert attributes[f"vault.{name}"] == status[name]

    site.api.submit(text.replace('"0s"', '"1ms"'))
    wait_until(lambda: site.api.allocs("life")[0]["JobVersion"] == 1, "an update in place")
    wait_renewal(vault, token)
    vault.add_role("brief", token_period="10m")  # However slowly the agent starts.
    wait_until(lambda: vault.write("auth/token/lookup", token=token)["data"]["ttl"] > 60)
    with site.agent_down():
        vault.add_role("brief", token_period="20m")
    wait_until(lambda: vault.write("auth/token/lookup", token=token)["data"]["ttl"] > 600)
    assert alloc.lines() == [f"started {token}"]
    site.assert_hidden(token)

    site.api.call("DELETE", "/v1/job/life")
    wait_until(lambda: not vault.is_valid(token), "the revocation")
    wait_until(lambda: not os.path.ismount(alloc.path("private")), "the folder to be dropped")
    assert not alloc.path("private/vault_token").exists()


def test_a_token_that_died_while_the_agent_was_down_applies_its_change_mode(site, vault):
    blocks = {"restart": block(), "signal": block(SIGNAL), "noop": block('change_mode = "noop"')}
    allocs = {mode: site.run(job(mode, text)) for mode, text in blocks.items()}
    old = {mode: alloc.wait_lines(1)[0].split()[1] for mode, alloc in allocs.items()}
    with site.agent_down():
        for token in old.values():
            vault.revoke(token)
    for mode, word in (("restart", "started"), ("signal", "signalled")):
        alloc = allocs[mode]
        assert alloc.wait_lines(2) == [f"started {old[mode]}", f"{word} {alloc.token}"]
    for mode, alloc in allocs.items():
        alloc.wait_event("Vault: new Vault token acquired")
        assert alloc.token != old[mode] and vault.is_valid(alloc.token)
        assert alloc.path("secrets/vault_token").read_text() == alloc.token
    assert len(allocs["noop"].lines()) == 1


@pytest.mark.full
def test_a_sealed_vault_holds_up_a_start_and_a_revocation_and_stops_nothing(site, vault):
    running, stopped = site.run(job("running", block())), site.run(job("stopped", block()))
    kept, unwanted = running.token, stopped.token
    with vault.sealed():
        waiting = site.run(job("waiting", block()), "pending")
        waiting.wait_event("Missing: a Vault token: Vault is sealed")
        site.api.call("DELETE", "/v1/job/stopped")
        site.api.wait_alloc("stopped", "complete")
        with site.agent_down():
            pass
        running.wait_event("cannot renew the Vault token yet: Vault is sealed")
        assert "vault.cluster_id" in site.api.node()["Attributes"]
        assert waiting.state()["State"] == "pending"
    assert waiting.wait_lines(1) == [f"started {waiting.token}"]
    wait_until(lambda: not vault.is_valid(unwanted), "the revocation")
    assert running.lines() == [f"started {kept}"] and vault.is_valid(kept)
    assert not waiting.state()["Failed"] and not waiting.state()["Restarts"]


@pytest.mark.full
def test_a_vault_that_does_not_answer_makes_a_task_wait(site, vault):
    with vault.frozen():
        alloc = site.run(job("frozen", block()), "pending")
        alloc.wait_event("Missing: a Vault token: waiting for Vault to answer")
    assert alloc.wait_lines(1) == [f"started {alloc.token}"]


@pytest.mark.full
def test_a_token_that_expires_under_the_seal_and_with_no_agent_is_replaced(site, vault):
    vault.add_role("brief", token_period="3s")
    alloc = site.run(job("expiring", block('role = "brief"', SIGNAL)))
    old = alloc.wait_lines(1)[0].split()[1]
    with vault.sealed():
        alloc.wait_event("cannot renew the Vault token yet")
        site.agent.kill()
    wait_until(lambda: not vault.is_valid(old), "the token to expire")
    vault.add_role("brief", token_period="10m")
    with vault.sealed():
        site.agent.start()
    assert alloc.wait_lines(2) == [f"started {old}", f"signalled {alloc.token}"]
    assert vault.is_valid(alloc.token) and not alloc.state()["Restarts"]


@pytest.mark.full
def test_a_token_is_replaced_at_its_maximum_ttl(site, vault):
    vault.add_role("capped", token_ttl="4s", token_max_ttl="8s")
    alloc = site.run(job("capped", block('role = "capped"')))
    first, second, *_ = (line.split()[1] for line in alloc.wait_lines(2))
    assert first != second and not alloc.state()["Failed"]


@pytest.mark.full
def test_a_token_that_may_expire_does_and_the_next_run_gets_another(site, vault):
    vault.add_role("brief", token_period="3s")
    options = (
        'role = "brief"',
        "allow_token_expiration = true",
        "env = false",
        "disable_file = true",
    )
    alloc = site.run(job("lapsing", block(*options)))
    old = alloc.token
    assert alloc.wait_lines(1) == ["started"] and not alloc.path("secrets/vault_token").exists()
    wait_until(lambda: not vault.is_valid(old), "the token to expire")
    assert (alloc.token, len(alloc.lines())) == (old, 1)
    site.api.call("PUT", f"/v1/client/allocation/{alloc.id}/restart", {})
    alloc.wait_lines(2)
    assert alloc.token != old


@pytest.mark.full
def test_a_token_that_may_not_renew_itself_is_not_taken_for_dead(site, vault):
    vault.add_role("bare", token_period="10m", token_no_default_policy=True)
    alloc = site.run(job("bare", block('role = "bare"')))
    alloc.wait_event("The Vault token cannot be renewed, and expires in 600s")
    assert alloc.wait_lines(1) == [f"started {alloc.token}"]


@pytest.mark.full
def test_a_refused_login_fails_by_the_restart_policy_and_says_what_to_check(site):
    policy = 'restart {\nattempts = 0\nmode = "fail"\n}'
    alloc = site.run(job("refused", block('role = "nobody"'), group=policy), "failed")
    message = alloc.wait_event("cannot log in to Vault")
    assert 'role "nobody" could not be found' in message and "'jwt-nomad'" in message
    site.assert_hidden("eyJhbGci")  # How every JWT begins.


@pytest.mark.full
def test_a_task_in_a_root_of_its_own_and_as_another_user_reads_its_token(site, vault):
    script = (
        "/bin/busybox cat /secrets/vault_token /private/vault_token; echo; /bin/busybox sleep 600"
    )
    alloc = site.run(job("isolated", block(), script=script, driver="exec"))
    assert alloc.wait_lines(1) == [alloc.token]


@pytest.mark.full
def test_an_absent_vault_is_waited_for_and_is_spoken_to_over_mutual_tls(tmp_path):
    made = Certificates(tmp_path / "tls")
    tls = {"ca_file": made.ca, "cert_file": made.cert("server"), "key_file": made.key("server")}
    vault = Vault(tmp_path, tls)
    config = f"""vault {{
      enabled          = true
      address          = "{vault.address}"
      ca_file          = "{made.ca}"
      cert_file        = "{made.cert("cli")}"
      key_file         = "{made.key("cli")}"
      tls_server_name  = "server.global.nomad"
      create_from_role = "usual"
      default_identity {{
        aud = ["other"]
        extra_claims {{ who = "${{job.id}}:${{task.name}}" }}
      }}
    }}"""
    with open_agent(config=config) as agent, contextlib.closing(vault):
        alloc = Site(vault, agent, agent).run(job("absent", block()), "pending")
        alloc.wait_event(f"Missing: a Vault token: cannot reach Vault at {vault.address}")
        assert "vault.version" not in agent.node()["Attributes"]
        vault.start()
        vault.trust(f"{agent.address}/.well-known/jwks.json")
        vault.add_role("usual", bound_audiences=["other"], user_claim="/extra_claims/who")
        assert alloc.wait_lines(1) == [f"started {alloc.token}"]
        found = vault.write("auth/token/lookup", token=alloc.token)["data"]
        assert found["display_name"].endswith("absent:t")
        wait_until(lambda: "vault.version" in agent.node()["Attributes"], "the fingerprint")
