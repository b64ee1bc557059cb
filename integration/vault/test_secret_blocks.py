"""`secret` blocks, from a real Vault and from variables."""

import pytest

from integration.vault.site import job

PASSWORD = "a #b \"c\" 'd' $e ${f} \\n\tλ"


def from_vault(path):
    return f"""
        vault {{}}
        secret "db" {{
          provider = "vault"
          path     = "{path}"
          config {{ engine = "kv_v2" }}
        }}
    """


def test_values_wait_for_their_secrets_and_arrive_unchanged(site, vault):
    blocks = """
        secret "own" {
          provider = "nomad"
          path     = "nomad/jobs/values"
        }
        env {
          A = "${secret.db.password}"
          B = "${secret.own.word} ${secret.db.port} ${secret.db.absent}"
        }
    """
    script = 'printf \'%s\\\\n\' \\"$A\\" \\"$B\\"; /bin/busybox sleep 600'
    text = job("values", from_vault("secret/default/${NOMAD_JOB_ID}/db") + blocks, script=script)
    site.vault.call("DELETE", "/v1/secret/metadata/default/values/db")
    alloc = site.run(text, "pending")
    alloc.wait_event("Missing: the secret 'db' at 'secret/default/values/db': nothing is at")
    vault.put("default/values/db", password=PASSWORD, port=5432)
    alloc.wait_event("Missing: the secret 'own' at 'nomad/jobs/values': there is no such variable")
    site.api.call("PUT", "/v1/var/nomad/jobs/values", {"Items": {"word": "x #hush-hush"}})
    assert alloc.wait_lines(2) == [PASSWORD, "x #hush-hush 5432 ${secret.db.absent}"]
    alloc.wait_event("Could not fill in ${secret.db.absent} in env")
    site.assert_hidden("a #b", "hush-hush")


def test_an_error_that_would_quote_a_value_names_it_instead(site, vault):
    vault.put("default/leak/db", password="correct-horse-battery")
    policy = 'restart {\nattempts = 0\nmode = "fail"\n}'
    text = job("leak", from_vault("secret/default/leak/db"), group=policy)
    alloc = site.run(text.replace('"/bin/busybox"', '"/no/${secret.db.password}"'), "failed")
    alloc.wait_event("/no/${secret.db.password}")
    site.assert_hidden("correct-horse")


@pytest.mark.full
def test_a_running_task_outlasts_a_seal_and_a_kill_and_its_next_run_reads_again(site, vault):
    vault.put("default/again/db", password="first-word")
    blocks = from_vault("secret/data/default/again/db") + 'env { A = "${secret.db.password}" }'
    alloc = site.run(job("again", blocks, script="echo $A; /bin/busybox sleep 600"))
    assert alloc.wait_lines(1) == ["first-word"]
    vault.put("default/again/db", password="second-word")
    with vault.sealed():
        with site.agent_down():
            pass
        alloc.wait_event("cannot renew the Vault token yet")
        assert (alloc.state()["State"], alloc.lines()) == ("running", ["first-word"])
        site.agent.call("PUT", f"/v1/client/allocation/{alloc.id}/restart", {})
        alloc.wait_event("Missing: a Vault token: Vault is sealed")
    assert alloc.wait_lines(2) == ["first-word", "second-word"]
    site.assert_hidden("first-word", "second-word")
