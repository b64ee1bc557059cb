"""A real Vault on loopback, which keeps its data in memory."""

import contextlib
import json
import os
import shutil
import signal
import ssl
import subprocess

from corelet.http_client import parse_address
from corelet.vault import VaultSettings
from integration.support.agent import Api, ApiError, wait_until
from tests.support import require

MOUNT = "jwt-nomad"
ROLE = "nomad-workloads"


class Vault(Api):
    """Its calls are made with the root token. `secret/` is KV v2, and `kv/` is KV v1."""

    def __init__(self, home, tls=None):
        super().__init__()
        self.home, self._tls = home, tls
        self.process = self.root_token = self._unseal_key = None
        if tls:
            self.address = self.address.replace("http:", "https:")
            self.ssl_context = ssl.create_default_context(cafile=tls["ca_file"])
            self.ssl_context.load_cert_chain(tls["cert_file"], tls["key_file"])

    @property
    def agent_config(self):
        """The block that tells an agent of this Vault."""
        return self._block("")

    @property
    def server_config(self):
        """The same for a Nomad server, which reads `default_identity` only from that one block."""
        return self._block('default_identity {\naud = ["vault.io"]\nttl = "1h"\n}\n')

    def _block(self, more):
        return f'vault {{\nenabled = true\naddress = "{self.address}"\n{more}}}\n'

    @property
    def settings(self):
        return VaultSettings(address=parse_address(self.address))

    def start(self):
        binary = shutil.which("vault")
        require(binary, "no vault binary: run `make test`, or put one on PATH")
        listener = {"address": f"127.0.0.1:{self.port}", "tls_disable": not self._tls}
        if self._tls:
            listener |= {
                "tls_cert_file": str(self._tls["cert_file"]),
                "tls_key_file": str(self._tls["key_file"]),
                "tls_client_ca_file": str(self._tls["ca_file"]),
                "tls_require_and_verify_client_cert": True,
            }
        settings = {
            "storage": {"inmem": {}},
            "listener": [{"tcp": listener}],
            "api_addr": self.address,
            "disable_mlock": True,
            "disable_clustering": True,
        }
        config, log = self.home / "vault.json", self.home / "vault.log"
        config.write_text(json.dumps(settings))
        env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "CHECKPOINT_DISABLE": "1"}
        with log.open("ab") as out:
            command = [binary, "server", f"-config={config}"]
            self.process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=out
            )

        def answers():
            assert self.process.poll() is None, log.read_text()[-2000:]
            return self._answers("/v1/sys/seal-status")

        wait_until(answers, "Vault")
        keys = self.write("sys/init", secret_shares=1, secret_threshold=1)
        self.root_token, (self._unseal_key,) = keys["root_token"], keys["keys"]
        self.headers = {"X-Vault-Token": self.root_token}
        self.unseal()
        self.write("sys/mounts/secret", type="kv", options={"version": "2"})
        self.write("sys/mounts/kv", type="kv")
        wait_until(lambda: self._answers("/v1/secret/config"), "the KV engine")

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _answers(self, path):
        with contextlib.suppress(OSError, ApiError):
            return self.get(path)

    def read(self, path):
        return self.get(f"/v1/{path}")["data"]

    def write(self, path, /, **body):
        return self.call("PUT", f"/v1/{path}", body)

    def put(self, path, /, **items):
        """Save a version of a secret under `secret/`."""
        self.write(f"secret/data/{path}", data=items)

    def seal(self):
        self.write("sys/seal")

    def unseal(self):
        self.write("sys/unseal", key=self._unseal_key)
        wait_until(lambda: self._answers("/v1/auth/token/lookup-self"), "Vault to be unsealed")

    @contextlib.contextmanager
    def sealed(self):
        self.seal()
        try:
            yield
        finally:
            self.unseal()

    @contextlib.contextmanager
    def frozen(self):
        """Vault accepts connections, and answers none."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def new_token(self, **options):
        return self.write("auth/token/create-orphan", **options)["auth"]["client_token"]

    def is_valid(self, token):
        try:
            return bool(self.call("GET", "/v1/auth/token/lookup-self", None, _as(token)))
        except ApiError as error:
            assert error.status == 403, error
            return False

    def revoke(self, token):
        self.write("auth/token/revoke", token=token)

    def trust(self, jwks_url, *, also_allow=""):
        """Let workloads log in with identities of that signer, which must be serving its keys.

        A job may read and list `secret/NAMESPACE/JOB/...`, and do what the policy text in
        `also_allow` says. It may be called again, for another signer.
        """
        if f"{MOUNT}/" not in self.read("sys/auth"):
            self.write(f"sys/auth/{MOUNT}", type="jwt")
        self.write(
            f"auth/{MOUNT}/config", jwks_url=jwks_url, jwt_supported_algs="RS256", default_role=ROLE
        )
        self.add_role(ROLE, token_period="30m")
        claims = f"identity.entity.aliases.{self.read(f'sys/auth/{MOUNT}')['accessor']}.metadata"
        own = f"{{{{{claims}.nomad_namespace}}}}/{{{{{claims}.nomad_job_id}}}}"
        policy = f"""
            path "secret/data/{own}/*" {{ capabilities = ["read"] }}
            path "secret/metadata/{own}/*" {{ capabilities = ["list"] }}
            path "pki/issue/web" {{ capabilities = ["update"] }}
            {also_allow}
        """
        self.write(f"sys/policies/acl/{ROLE}", policy=policy)

    def add_role(self, name, **options):
        """`options` are Vault's, such as `token_period`, `token_ttl` and `token_max_ttl`."""
        claims = ("nomad_namespace", "nomad_job_id", "nomad_task")
        role = {
            "role_type": "jwt",
            "bound_audiences": ["vault.io"],
            "user_claim": "/nomad_job_id",
            "user_claim_json_pointer": True,
            "claim_mappings": {claim: claim for claim in claims},
            "token_type": "service",
            "token_policies": [ROLE],
        }
        self.write(f"auth/{MOUNT}/role/{name}", **role | options)

    def enable_pki(self):
        """Let `pki/issue/web` give certificates for names under example.test."""
        if "pki/" not in self.read("sys/mounts"):
            self.write("sys/mounts/pki", type="pki", config={"max_lease_ttl": "24h"})
            self.write("pki/root/generate/internal", common_name="root", key_type="ec", ttl="24h")
        self.write(
            "pki/roles/web",
            allowed_domains="example.test",
            allow_subdomains=True,
            key_type="ec",
            max_ttl="1h",
            not_before_duration="1s",
        )


def _as(token):
    return {"X-Vault-Token": token}


@contextlib.contextmanager
def vault_server(home, *, tls=None):
    """`tls` has `ca_file`, `cert_file` and `key_file`. Clients then need a certificate too."""
    with contextlib.closing(Vault(home, tls)) as vault:
        vault.start()
        yield vault
