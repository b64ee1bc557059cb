"""A real Consul, as one server on loopback. `open_consul` gives a running one."""

import contextlib
import json
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

from integration.support.agent import Api, ApiError, wait_until
from tests.support import require

AUTH_METHOD = "nomad-workloads"
# What the manual says that the agent's own token needs.
AGENT_RULES = """
agent_prefix "" { policy = "read" }
node_prefix "" { policy = "read" }
service_prefix "" { policy = "write" }
"""
TASK_RULES = """
key_prefix "" { policy = "read" }
node_prefix "" { policy = "read" }
service_prefix "" { policy = "read" }
"""


class Consul(Api):
    """`call` and `get` use the management token. `settings` is merged into Consul's own."""

    def __init__(self, home, *, acls=False, settings=None):
        super().__init__()
        self.home, self.acls, self.settings = home, acls, settings or {}
        self.root_token = str(uuid.uuid4()) if acls else ""
        self.agent_token = str(uuid.uuid4()) if acls else ""  # It has only `AGENT_RULES`.
        self.headers = {"X-Consul-Token": self.root_token} if acls else {}
        self.process = None
        self._node_id = str(uuid.uuid4())
        self._jwt_config = None

    @property
    def log(self):
        return (self.home / "consul.log").read_text()

    def block(self, more=""):
        """The `consul` block for an agent's configuration."""
        token = f'token = "{self.agent_token}"' if self.acls else ""
        return f'consul {{\n address = "127.0.0.1:{self.port}"\n {token}\n {more}\n}}\n'

    def start(self):
        """Returns once it has a leader. With no state, the agent's token is made again."""
        is_new = not (self.home / "data").exists()
        (self.home / "consul.json").write_text(json.dumps(self._config(is_new)))
        with (self.home / "consul.log").open("ab") as log:
            self.process = subprocess.Popen(
                [shutil.which("consul"), "agent", f"-config-file={self.home / 'consul.json'}"],
                env={"CHECKPOINT_DISABLE": "1", "GOMAXPROCS": "2"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_until(self._is_ready, "Consul")
        if is_new and self.acls:
            self.make_token(AGENT_RULES, secret=self.agent_token)
            if self._jwt_config:
                self._make_auth_method()

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def forget(self, *, only_services=False):
        """Delete a stopped Consul's state: keys, tokens and services, or only the services."""
        for name in ("data/services", "data/checks") if only_services else ("data",):
            shutil.rmtree(self.home / name, ignore_errors=True)

    def restart(self, *, keep_state=True):
        self.stop()
        if not keep_state:
            self.forget()
        self.start()

    def put(self, key, text):
        self.call("PUT", f"/v1/kv/{key}", text.encode())

    def services(self):
        """This Consul agent's services, by id."""
        return self.get("/v1/agent/services")

    def checks(self):
        return self.get("/v1/agent/checks")

    def passing(self, name):
        return [entry["Service"] for entry in self.get(f"/v1/health/service/{name}?passing")]

    def make_token(self, rules, *, secret=""):
        token = {"Policies": [{"ID": self._make_policy(rules)}], "SecretID": secret}
        return self.call("PUT", "/v1/acl/token", token)["SecretID"]

    def login_tokens(self):
        """The tokens that workloads have logged in for, and not logged out of."""
        return [token for token in self.get("/v1/acl/tokens") if token.get("AuthMethod")]

    def trust(self, jwks_url):
        """Set up logins by workload identity, as Nomad's manual does. It survives `restart`."""
        claims = ("nomad_namespace", "nomad_job_id", "nomad_task", "nomad_service")
        self._jwt_config = {
            "JWKSURL": jwks_url,
            "JWTSupportedAlgs": ["RS256"],
            "BoundAudiences": ["consul.io"],
            "ClaimMappings": {claim: claim for claim in claims},
        }
        self._make_auth_method()

    def _make_auth_method(self):
        method = {"Name": AUTH_METHOD, "Type": "jwt", "Config": self._jwt_config}
        self.call("PUT", "/v1/acl/auth-method", method)
        role = {"Name": "nomad-default-tasks", "Policies": [{"ID": self._make_policy(TASK_RULES)}]}
        self.call("PUT", "/v1/acl/role", role)
        for kind, name, selector in (
            ("service", "${value.nomad_service}", '"nomad_service" in value'),
            ("role", "nomad-${value.nomad_namespace}-tasks", '"nomad_service" not in value'),
        ):
            rule = {"BindType": kind, "BindName": name, "Selector": selector}
            self.call("PUT", "/v1/acl/binding-rule", {"AuthMethod": AUTH_METHOD, **rule})

    def _make_policy(self, rules):
        return self.call("PUT", "/v1/acl/policy", {"Name": uuid.uuid4().hex, "Rules": rules})["ID"]

    def _config(self, is_new):
        if is_new:  # Raft keeps the server's address.
            with contextlib.ExitStack() as stack:
                held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in "ab"]
                self._ports = [listener.getsockname()[1] for listener in held]
        tokens = {"master": self.root_token, "agent": self.root_token}
        ports = {"http": self.port, "server": self._ports[0], "serf_lan": self._ports[1]}
        return {
            "server": True,
            "bootstrap": True,
            "node_name": "c1",
            "node_id": self._node_id,
            "data_dir": str(self.home / "data"),
            "bind_addr": "127.0.0.1",
            "client_addr": "127.0.0.1",
            "disable_update_check": True,
            "disable_coordinates": True,
            "performance": {"raft_multiplier": 1},
            "acl": {"enabled": True, "default_policy": "deny", "tokens": tokens}
            if self.acls
            else {},
            **self.settings,
            "ports": {**ports, "dns": -1, "serf_wan": -1, **self.settings.get("ports", {})},
        }

    def _is_ready(self):
        assert self.process.poll() is None, self.log[-2000:]
        with contextlib.suppress(OSError, ApiError):
            if self.acls:
                self.get("/v1/acl/policies")  # It leaves its legacy mode a moment after the start.
            return self.get("/v1/catalog/nodes")
        return False


@contextlib.contextmanager
def open_consul(*, start=True, **options):
    """`options` are those of `Consul`."""
    require(shutil.which("consul"), "no consul binary: run `make test`, or put one on PATH")
    with tempfile.TemporaryDirectory(prefix="consul") as home:
        consul = Consul(Path(home), **options)
        try:
            if start:
                consul.start()
            yield consul
        finally:
            consul.stop()
