"""A real Consul with ACLs, and an agent that uses it: a lone host, or a node of a real server."""

import contextlib
import re

import attrs

from integration.cluster.harness import open_cluster
from integration.support.agent import Agent, Api, open_agent, wait_until
from integration.support.consul import Consul, open_consul

IDENTITIES = """
service_identity {
  aud = ["consul.io"]
  ttl = "1h"
}
task_identity {
  aud = ["consul.io"]
  ttl = "1h"
}
"""


@attrs.frozen
class Site:
    consul: Consul
    agent: Agent
    api: Api  # Where jobs go.

    def events(self, alloc, task):
        state = (self.api.get(f"/v1/allocation/{alloc['ID']}")["TaskStates"] or {}).get(task)
        return [event["DisplayMessage"] for event in state["Events"]] if state else []

    def wait_event(self, alloc, task, pattern):
        def find():
            return [text for text in self.events(alloc, task) if re.search(pattern, text)]

        try:
            return wait_until(find, f"an event like {pattern!r}")[0]
        except AssertionError as error:
            raise AssertionError(f"{error}: {self.events(alloc, task)}") from None

    def restarts(self, alloc, task):
        return self.api.get(f"/v1/allocation/{alloc['ID']}")["TaskStates"][task]["Restarts"]

    def wait_deployed(self, job_id, version=0):
        def is_done():
            found = self.api.get(f"/v1/job/{job_id}/deployment") or {}
            return (found.get("JobVersion"), found.get("Status")) == (version, "successful")

        wait_until(is_done, f"version {version} of {job_id} to be deployed")

    def folder(self, alloc, task):
        return self.agent.data_dir / "alloc" / alloc["ID"] / task

    def services(self, name):
        """What the Consul agent has under that name, by id."""
        return {id_: one for id_, one in self.consul.services().items() if one["Service"] == name}

    def check(self, name):
        return next((one for one in self.consul.checks().values() if one["Name"] == name), {})

    def clear(self):
        """Stop every job, and wait until Consul has none of their services and tokens."""
        self.api.purge_jobs()

        def is_clear():
            services = [id_ for id_ in self.consul.services() if id_.startswith("_nomad-task-")]
            return not services and not self.consul.login_tokens()

        wait_until(is_clear, "Consul to be rid of the jobs' services and tokens")


@contextlib.contextmanager
def open_site(kind, **options):
    """`kind` is "lone" or "joined". `options` are those of `Agent`."""
    with contextlib.ExitStack() as stack:
        consul = stack.enter_context(open_consul(acls=True))
        if kind == "lone":
            config = consul.block(f"auto_advertise = true\n{IDENTITIES}")
            api = agent = stack.enter_context(open_agent(config=config, **options))
        else:
            cluster = stack.enter_context(open_cluster(server_config=consul.block(IDENTITIES)))
            agent = cluster.add_node(config=consul.block("auto_advertise = true"), **options)
            api = cluster.api
        wait_until(lambda: "consul.version" in api.node()["Attributes"], "the fingerprint")
        consul.trust(f"{api.address}/.well-known/jwks.json")
        yield Site(consul, agent, api)
