"""Templates that read a real Vault: two whole jobs, and the leases of a real database."""

import contextlib
import hashlib
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from cryptography import x509

from integration.support.agent import wait_until
from integration.support.engine import free_port
from integration.support.running import PATIENCE_S
from integration.vault.site import job
from tests.support import require

JOBS = Path(__file__).with_name("jobs")
LOGIN = """
    vault {}
    template {
      destination   = "secrets/login"
      change_mode   = "signal"
      change_signal = "SIGUSR1"
      splay         = "0s"
      wait { min = "1ms" }
      data = "{{with secret `database/creds/app`}}{{.Data.username}} {{.Data.password}}{{end}}"
    }
"""


@pytest.mark.full
def test_the_job_vault_env(site, vault):
    vault.put("default/vault-env/db", user="app", password="s3cret pass#1")
    alloc = site.run((JOBS / "vault-env.nomad.hcl").read_text())
    first = ["app s3cret pass#1", "token file matches"]
    assert alloc.wait_lines(2, "app") == first
    token = alloc.path("private/vault_token", "app").read_text()
    site.assert_hidden("s3cret", token)
    vault.put("default/vault-env/db", user="app", password="other #2")
    with site.agent_down():  # The next agent reads at once. This one would in four minutes.
        pass
    assert alloc.wait_lines(4, "app") == [*first, "app other #2", "token file matches"]
    site.api.call("DELETE", "/v1/job/vault-env")
    wait_until(lambda: not vault.is_valid(token), "the revocation")


@pytest.mark.full
def test_the_job_vault_pki(site, vault):
    vault.enable_pki()
    alloc = site.run((JOBS / "vault-pki.nomad.hcl").read_text())
    path = alloc.path("secrets/web.pem", "web")
    [line], first = alloc.wait_lines(1, "web"), path.read_bytes()
    assert line.split()[0] == hashlib.md5(first).hexdigest()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and b"PRIVATE KEY" in first
    own, authority = x509.load_pem_x509_certificates(first)
    assert own.subject.rfc4514_string() == "CN=web.example.test"
    own.verify_directly_issued_by(authority)

    issued = set(vault.read("pki/certs?list=true")["keys"])
    with site.agent_down():
        pass
    wait_until(lambda: len(alloc.lines("web")) >= 3, "the next certificate", 60 + PATIENCE_S)
    second = path.read_bytes()
    assert alloc.lines("web")[1:] == [
        "reload",
        f"{hashlib.md5(second).hexdigest()}  secrets/web.pem",
    ]
    new = x509.load_pem_x509_certificates(second)[0]
    assert (new.not_valid_before_utc - own.not_valid_before_utc).total_seconds() > 45
    assert len(set(vault.read("pki/certs?list=true")["keys"]) - issued) == 1
    site.assert_hidden(second.decode().splitlines()[-2])


class Redis:
    """A database in which Vault makes a user for each lease."""

    def __init__(self, vault):
        self.vault, self.port = vault, free_port()

    def ask(self, *words):
        command = ["redis-cli", "-h", "127.0.0.1", "-p", str(self.port), *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S).stdout

    def accepts(self, login):
        return self.ask("auth", *login.split()) == "OK\n"

    def set_ttls(self, ttl, max_ttl):
        options = {"db_name": "redis", "creation_statements": '["+@read", "~*"]'}
        self.vault.write("database/roles/app", default_ttl=ttl, max_ttl=max_ttl, **options)

    def lease(self):
        [name] = self.vault.read("sys/leases/lookup/database/creds/app?list=true")["keys"]
        return self.vault.write("sys/leases/lookup", lease_id=f"database/creds/app/{name}")["data"]


@pytest.fixture
def redis(site, vault, tmp_path):
    require(shutil.which("redis-check-rdb"), "no Redis: run `make test`")
    (program := tmp_path / "redis-server").symlink_to(shutil.which("redis-check-rdb"))
    made = Redis(vault)
    options = ["--bind", "127.0.0.1", "--port", str(made.port), "--save", ""]
    options += ["--user", "vault", "on", ">admin", "+@all", "~*"]
    with contextlib.ExitStack() as stack:
        server = subprocess.Popen([program, *options], cwd=tmp_path, stdout=subprocess.DEVNULL)
        stack.enter_context(server)
        stack.callback(server.kill)
        wait_until(lambda: made.ask("ping") == "PONG\n", "Redis")
        vault.write("sys/mounts/database", type="database")
        stack.callback(vault.call, "DELETE", "/v1/sys/mounts/database")
        where = {"host": "127.0.0.1", "port": made.port, "username": "vault", "password": "admin"}
        vault.write(
            "database/config/redis", plugin_name="redis-database-plugin", allowed_roles="*", **where
        )
        policy = 'path "database/creds/app" { capabilities = ["read"] }'
        vault.trust(f"{site.api.address}/.well-known/jwks.json", also_allow=policy)
        yield made


@pytest.mark.full
def test_a_lease_is_renewed_by_the_next_agent_and_ends_with_the_allocation(site, redis):
    redis.set_ttls("20s", "1h")
    alloc = site.run(job("leased", LOGIN))
    login, lease = alloc.path("secrets/login").read_text(), redis.lease()
    with site.agent_down():
        pass
    wait_until(lambda: redis.lease()["expire_time"][:19] > lease["expire_time"][:19], "a renewal")
    assert redis.lease()["id"] == lease["id"] and redis.accepts(login)
    assert (alloc.path("secrets/login").read_text(), len(alloc.lines())) == (login, 1)
    site.assert_hidden(login.split()[1])
    site.api.call("DELETE", "/v1/job/leased")
    wait_until(lambda: not redis.accepts(login), "the login to be revoked")


@pytest.mark.full
@pytest.mark.parametrize("what", ["the lease", "the token"])
def test_a_login_that_ends_under_the_seal_and_with_no_agent_is_replaced(site, vault, redis, what):
    redis.set_ttls("6s" if what == "the lease" else "1h", "1h")
    alloc = site.run(job("lapsed", LOGIN))
    path, token = alloc.path("secrets/login"), alloc.token
    with vault.sealed():
        if what == "the lease":
            alloc.wait_event("cannot keep a secret up to date")
        site.agent.kill()
    old = path.read_text()
    if what == "the token":
        vault.revoke(token)
    wait_until(lambda: not redis.accepts(old), "the login to end")
    redis.set_ttls("1h", "1h")
    with vault.sealed():
        site.agent.start()
        alloc.wait_event("cannot renew the Vault token yet")
        assert (path.read_text(), alloc.state()["State"]) == (old, "running")
    word = "signalled" if what == "the lease" else "started"
    assert alloc.wait_lines(2)[1] == f"{word} {alloc.token}"
    assert redis.accepts(path.read_text()) and len(alloc.lines()) == 2
