"""An agent of either kind beside a real Vault, and the jobs that the tests give it."""

import contextlib

import attrs

from integration.cluster.harness import open_cluster
from integration.support.agent import open_agent, wait_until

# Each run prints its token, and on SIGUSR1 the one that is in the file.
SCRIPT = (
    "trap 'echo signalled $(/bin/busybox cat secrets/vault_token)' USR1; "
    "echo started $VAULT_TOKEN; while :; do /bin/busybox sleep 0.1; done"
)


def job(name, blocks, *, script=SCRIPT, group="", driver="raw_exec"):
    return f"""job "{name}" {{
      group "g" {{
        {group}
        update {{ min_healthy_time = "0s" }}
        reschedule {{
          attempts  = 0
          unlimited = false
        }}
        task "t" {{
          driver = "{driver}"
          config {{
            command = "/bin/busybox"
            args    = ["sh", "-c", "{script}"]
          }}
          resources {{
            cpu    = 20
            memory = 32
          }}
          {blocks}
        }}
      }}
    }}"""


@attrs.frozen
class Site:
    vault: object
    agent: object
    api: object  # Where jobs are sent: the agent, or its server.
    cluster: object = None

    def run(self, hcl, status="running"):
        return Alloc(self, self.api.run(hcl, status)["ID"])

    @contextlib.contextmanager
    def agent_down(self):
        self.agent.kill()
        try:
            yield
        finally:
            self.agent.start()

    def assert_hidden(self, *secrets):
        """None of them is in the agent's log, its own files, or the API's allocations."""
        files = [path for path in (self.agent.data_dir / "corelet").rglob("*") if path.is_file()]
        assert any(path.name == "state.db" for path in files)
        texts = {"the log": self.agent.log, "the API": str(self.api.get("/v1/allocations"))}
        for path in files:
            with contextlib.suppress(FileNotFoundError):
                texts[path] = path.read_bytes().decode("latin-1")
        assert [place for place, text in texts.items() if any(s in text for s in secrets)] == []

    def reset(self):
        if not self.agent.is_running:
            self.agent.start()
        (self.cluster or self.agent).purge()


@attrs.frozen
class Alloc:
    site: Site
    id: str

    def path(self, name, task="t"):
        return self.site.agent.data_dir / "alloc" / self.id / task / name

    @property
    def token(self):
        return self.path("private/vault_token").read_text()

    def lines(self, task="t"):
        path = self.path(f"logs/{task}.stdout.0", "alloc")
        return path.read_text().splitlines() if path.exists() else []

    def wait_lines(self, count, task="t"):
        wait_until(lambda: len(self.lines(task)) >= count, f"{count} lines of output")
        return self.lines(task)

    def state(self, task="t"):
        states = self.site.api.get(f"/v1/allocation/{self.id}").get("TaskStates") or {}
        return states.get(task) or {"Events": []}

    def events(self, task="t"):
        return [event["DisplayMessage"] for event in self.state(task)["Events"] or ()]

    def wait_event(self, text, task="t"):
        try:
            return wait_until(lambda: [one for one in self.events(task) if text in one], text)[0]
        except AssertionError as error:
            raise AssertionError(f"{error}: {self.events(task)}") from None


@contextlib.contextmanager
def open_site(vault, *, is_joined, config=None):
    config = config or vault.agent_config
    with contextlib.ExitStack() as stack:
        if is_joined:
            cluster = stack.enter_context(open_cluster(server_config=vault.server_config))
            site = Site(vault, cluster.add_node(config=config), cluster.api, cluster)
        else:
            agent = stack.enter_context(open_agent(config=config))
            site = Site(vault, agent, agent)
        vault.trust(f"{site.api.address}/.well-known/jwks.json")
        wait_until(lambda: "vault.version" in site.api.node()["Attributes"], "the fingerprint")
        yield site
