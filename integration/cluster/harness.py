"""Real Nomad servers on loopback, and nodes that join them: corelet's and Nomad's own.

    with open_cluster(servers=3, acl=True, tls=True) as cluster:
        node = cluster.add_node()
        alloc = cluster.api.run(JOB)

Every member is an `Api` that sends the management token and a certificate where they are needed.
"""

import contextlib
import json
import os
import random
import signal
import socket
import ssl
import subprocess
import tempfile
from pathlib import Path

from integration.cluster.confinement import Confinement, remove_cgroups
from integration.cluster.relay import Relay
from integration.peer import nomad_binary, safe_settings
from integration.support.agent import Agent, Api, ApiError, wait_until
from integration.support.running import PATIENCE_S
from tests.support import require

# A silent node is down after 6 to 8 seconds, where Nomad's defaults take 20 to 30.
_SHORT_HEARTBEATS = """server {
  min_heartbeat_ttl      = "2s"
  heartbeat_grace        = "4s"
  failover_heartbeat_ttl = "20s"
}"""
_PORTS_PER_NODE = 200


def answers(probe):
    """The result of `probe`, or None while nothing listens or there is no leader."""
    with contextlib.suppress(OSError, ApiError):
        return probe()


def _reserved_port():
    """A closed connection keeps the kernel from giving it out again for a minute."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        listener.accept()[0].close()
        return listener.getsockname()[1]


class Certificates:
    """An authority, and a certificate for each of the roles "server", "client" and "cli"."""

    def __init__(self, folder):
        self.folder, self.ca = folder, folder / "nomad-agent-ca.pem"
        folder.mkdir()
        for words in ("ca create", *(f"cert create -{r}" for r in ("server", "client", "cli"))):
            command = [nomad_binary(), "tls", *words.split()]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)

    def cert(self, role):
        return self.folder / f"global-{role}-nomad.pem"

    def key(self, role):
        return self.folder / f"global-{role}-nomad-key.pem"

    def block(self, role):
        return f"""tls {{
          http                   = true
          rpc                    = true
          verify_server_hostname = true
          verify_https_client    = true
          ca_file                = "{self.ca}"
          cert_file              = "{self.cert(role)}"
          key_file               = "{self.key(role)}"
        }}"""

    def context(self, role):
        context = ssl.create_default_context(cafile=self.ca)
        context.load_cert_chain(self.cert(role), self.key(role))
        return context


class _Nomad(Api):
    """One `nomad agent` process. It can be started again after `kill`."""

    def __init__(self, home, binary):
        super().__init__()
        self.home, self.name, self._binary = home, home.name, binary
        self.port, self.rpc_port, self.serf_port = (_reserved_port() for _ in range(3))
        self.address = f"http://127.0.0.1:{self.port}"
        self.config, self.process = [], None

    @property
    def log(self):
        return (self.home / "nomad.log").read_text()

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def _start(self, settings, through=()):
        own = f"ports {{\nhttp = {self.port}\nrpc = {self.rpc_port}\nserf = {self.serf_port}\n}}"
        command = [*through, self._binary, "agent", f"-node={self.name}"]
        command.append(f"-data-dir={self.home / 'data'}")
        # Nomad takes each block only once in a file.
        for number, text in enumerate([settings, own, *self.config]):
            (self.home / f"{number}.hcl").write_text(text)
            command.append(f"-config={self.home}/{number}.hcl")
        with (self.home / "nomad.log").open("ab") as log:
            self.process = subprocess.Popen(
                command,
                env={
                    "PATH": os.environ["PATH"],
                    "GOMAXPROCS": "2",  # Idle threads spin, which is dear on emulated cpus.
                    "DOCKER_HOST": f"unix://{self.home}/no-engine.sock",
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def kill(self):
        if self.is_running:
            self.process.kill()
            self.process.wait()


class Server(_Nomad):
    relay = None  # With one, it is the address that nodes are given and told.

    @property
    def address_for_nodes(self):
        return self.relay.address if self.relay else self.rpc_address

    @property
    def rpc_address(self):
        return f"127.0.0.1:{self.rpc_port}"

    def start(self):
        self._start(safe_settings(server=True, client=False))


class StockClient(_Nomad):
    """Nomad's own client. Its tasks, mounts and cgroups end with it."""

    def __init__(self, home, binary):
        super().__init__(home, binary)
        self.confinement = Confinement()

    def start(self):
        self._start(safe_settings(server=False, client=True), self.confinement.enter())

    def cgroups(self):
        return self.confinement.cgroups


class Node(Agent):
    """A corelet agent with no server of its own. `joining` is the HCL that `Cluster` gave it."""

    def __init__(self, home, **options):
        super().__init__(home, **options)
        self.name, self.joining = home.name, ""

    def write_config(self):
        _, own, test = super().write_config()
        safe, joining = self.home / "safe.hcl", self.home / "joining.hcl"
        safe.write_text(safe_settings(server=False, client=True))
        joining.write_text(self.joining)
        return [safe, own, joining, test]

    def close(self):
        """Ends whatever is left without the servers' help, since a test may have killed them."""
        if self.is_running:
            self.kill()
        remove_cgroups(self.cgroups())
        for pid in self.helpers("keeper") + self.helpers("reaper"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        mounts = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
        for mount in reversed(mounts):
            if Path(mount).is_relative_to(self.home):
                subprocess.run(["umount", "--lazy", mount], check=True)


class Cluster:
    def __init__(self, home, *, version, acl, tls):
        self.home, self.binary, self._has_acl = home, nomad_binary(version), acl
        self.certificates = Certificates(home / "tls") if tls else None
        self.servers, self.nodes, self.stock_clients = [], [], []
        self.token = ""  # The management token.
        self._first_port = random.SystemRandom().randrange(20_000, 30_000, _PORTS_PER_NODE)

    @property
    def api(self):
        """A server that is running."""
        return next(server for server in self.servers if server.is_running)

    @property
    def members(self):
        return [*self.servers, *self.nodes, *self.stock_clients]

    def _new_home(self, kind, others):
        home = self.home / f"{kind}{len(others) + 1}"
        home.mkdir(mode=0o711)
        return home

    def _secure(self, member, role):
        """Returns the blocks for the member's configuration."""
        blocks = ["acl { enabled = true }"] if self._has_acl else []
        if self.token:
            member.headers["X-Nomad-Token"] = self.token
        if self.certificates:
            member.address = member.address.replace("http:", "https:")
            member.ssl_context = self.certificates.context("cli")
            blocks.append(self.certificates.block(role))
        return blocks

    def start_servers(self, count, config, *, relay, rpc_port=None):
        for _ in range(count):
            self.servers.append(Server(self._new_home("server", self.servers), self.binary))
        self.servers[0].rpc_port = rpc_port or self.servers[0].rpc_port
        peers = json.dumps([f"127.0.0.1:{server.serf_port}" for server in self.servers])
        join = f'server_join {{\nretry_join = {peers}\nretry_interval = "1s"\n}}'
        own = f"server {{\nbootstrap_expect = {count}\n{join if count > 1 else ''}\n}}"
        for server in self.servers:
            server.config = [own, *self._secure(server, "server"), *config]
            if relay:
                server.relay = Relay(server.rpc_port)
                server.config.append(f'advertise {{ rpc = "{server.relay.address}" }}')
            server.start()
        self.wait_leader()
        if self._has_acl:
            reply = self._wait(lambda: self.api.call("POST", "/v1/acl/bootstrap"), "a first token")
            self.token = reply["SecretID"]
            for server in self.servers:
                server.headers["X-Nomad-Token"] = self.token
        # Until the keyring is made, no allocation can be placed.
        for server in self.servers:
            self._wait(lambda s=server: s.get("/v1/operator/keyring/keys"), "the servers' keyring")

    def _wait(self, probe, what):
        return wait_until(lambda: answers(probe), what, 2 * PATIENCE_S)

    def wait_leader(self):
        def find():
            assert any(server.is_running for server in self.servers), self.servers[0].log
            address = self.api.get("/v1/status/leader")
            return [s for s in self.servers if s.is_running and s.address_for_nodes == address]

        return self._wait(find, "a leader")[0]

    def _client_block(self, servers):
        low = self._first_port + _PORTS_PER_NODE * len(self.nodes + self.stock_clients)
        return f"""client {{
          servers          = {json.dumps(servers or [s.address_for_nodes for s in self.servers])}
          min_dynamic_port = {low}
          max_dynamic_port = {low + _PORTS_PER_NODE - 1}
        }}"""

    def add_node(self, *, start=True, servers=None, **options):
        """A corelet node, once it is ready. `options` are those of `Agent`."""
        require(os.geteuid() == 0, "only root can run a node")
        node = Node(self._new_home("corelet", self.nodes), **options)
        blocks = [f'name = "{node.name}"', self._client_block(servers)]
        urls = json.dumps([server.address for server in self.servers])
        blocks.append(f"corelet {{ server_http_addresses = {urls} }}")
        node.joining = "\n".join(blocks + self._secure(node, "client"))
        self.nodes.append(node)
        if start:
            node.start()
            self.wait_node(node)
        return node

    def add_stock_client(self, *, config=""):
        require(os.geteuid() == 0, "only root can run Nomad's client")
        client = StockClient(self._new_home("stock", self.stock_clients), self.binary)
        client.config = [self._client_block(None), *self._secure(client, "client"), config]
        self.stock_clients.append(client)
        client.start()
        self.wait_node(client)
        return client

    def wait_node(self, member, status="ready"):
        """The servers' entry for that node in /v1/nodes, once it has the status."""

        def find():
            stubs = self.api.get("/v1/nodes")
            return [s for s in stubs if (s["Name"], s["Status"]) == (member.name, status)]

        return self._wait(find, f"{member.name} to be {status}")[0]

    @contextlib.contextmanager
    def cut_off(self, node):
        """Needs `relay`."""
        for server in self.servers:
            server.relay.cut(node.process.pid)
        yield
        for server in self.servers:
            server.relay.mend()

    def new_policy(self, rules, **fields):
        """Returns its name."""
        name = f"policy-{os.urandom(4).hex()}"
        self.api.call("POST", f"/v1/acl/policy/{name}", {"Name": name, "Rules": rules, **fields})
        return name

    def new_token(self, rules):
        """The secret of a new token whose only policy is the HCL in `rules`."""
        fields = {"Type": "client", "Policies": [self.new_policy(rules)]}
        return self.api.call("POST", "/v1/acl/token", fields)["SecretID"]

    def command_env(self, member=None, token=None):
        """The environment that points `nomad` or `corelet` at a member."""
        env = {
            "PATH": os.environ["PATH"],
            "NOMAD_ADDR": (member or self.api).address,
            "NOMAD_TOKEN": self.token if token is None else token,
        }
        if self.certificates:
            env["NOMAD_CACERT"] = str(self.certificates.ca)
            env["NOMAD_CLIENT_CERT"] = str(self.certificates.cert("cli"))
            env["NOMAD_CLIENT_KEY"] = str(self.certificates.key("cli"))
        return env

    def nomad(self, *words, at=None, token=None, stdin=""):
        """Run the `nomad` command against a server, or the member `at`."""
        return subprocess.run(
            [self.binary, *words],
            env=self.command_env(at, token),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE_S,
        )

    def purge(self):
        """Remove every job, and wait until the corelet nodes have removed the allocations."""
        self.api.purge_jobs()

        def is_clean():
            self.api.call("PUT", "/v1/system/gc")
            return not any(any(node.data_dir.glob("alloc/*")) for node in self.nodes)

        self._wait(is_clean, "the allocations to be removed")

    def close(self):
        with contextlib.ExitStack() as stack:
            for server in self.servers:
                stack.callback(server.kill)
                if server.relay:
                    stack.callback(server.relay.close)
            for node in self.nodes:
                stack.callback(node.close)
            for client in self.stock_clients:
                stack.callback(client.confinement.remove)
                stack.callback(client.kill)


@contextlib.contextmanager
def open_cluster(
    *,
    servers=1,
    version=None,
    acl=False,
    tls=False,
    short_heartbeats=False,
    relay=False,
    server_config="",
    rpc_port=None,
):
    """Servers with a leader. `version` is "1.9.7" or "1.7.7", or None for the usual `nomad`.

    Leaving kills every task. Containers and bridge networks need a `Cluster.purge` first.
    """
    # Not pytest's directory: a socket's path is short, and a task's user must reach its files.
    with tempfile.TemporaryDirectory(prefix="cluster", dir="/tmp") as folder:
        Path(folder).chmod(0o711)
        cluster = Cluster(Path(folder), version=version, acl=acl, tls=tls)
        try:
            heartbeats = _SHORT_HEARTBEATS if short_heartbeats else ""
            cluster.start_servers(
                servers, [heartbeats, server_config], relay=relay, rpc_port=rpc_port
            )
            yield cluster
        finally:
            cluster.close()
            for member in cluster.members:  # pytest shows them with a failure.
                print(f"--- {member.name}\n{member.log[-8_000:]}")
        assert not any("Traceback" in node.log for node in cluster.nodes)
