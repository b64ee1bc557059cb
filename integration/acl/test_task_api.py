"""A task calls the API with its own identity, on a lone host and on a joined node."""

import contextlib
import http.client
import json
import os
import socket
from pathlib import Path

import jwt
import pytest

from integration.cluster.harness import open_cluster
from integration.peer import nomad_binary
from integration.support.agent import ApiError, open_agent, wait_until
from integration.support.running import IDLE, PATIENCE_S, job, pids_of, task

IDENTITIES = """
  identity {
    env  = true
    file = true
  }
  identity {
    name = "cloud"
    aud  = ["cloud.test"]
    ttl  = "1h"
    file = true
  }
  resources {
    cpu    = 20
    memory = 100
  }
"""
SERVICE = 'service {\nname = "shop"\nprovider = "nomad"\ntags = ["%s"]\n}'


def shop(name, tag="first"):
    return job(
        name, task("t", IDLE, driver="exec", body=IDENTITIES), type="service", group=SERVICE % tag
    )


@contextlib.contextmanager
def open_site(kind):
    """Gives the agent that runs the tasks, and the API that takes the jobs."""
    if kind == "lone":
        with open_agent() as agent:
            yield agent, agent
    else:
        with open_cluster(acl=kind == "cluster with acls") as cluster:
            yield cluster.add_node(), cluster.api


class Workload:
    """Calls as the task would: by the socket and the token that its own process sees."""

    def __init__(self, job_id):
        self.pid = pids_of(job_id)[0]
        self.root = Path(f"/proc/{self.pid}/root")
        pairs = Path(f"/proc/{self.pid}/environ").read_text().split("\0")
        self.env = dict(pair.partition("=")[::2] for pair in pairs)

    def call(self, path, method="GET", token=None):
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(PATIENCE_S)
            connection.sock.connect(
                f"{self.root}{self.env['NOMAD_UNIX_ADDR'].removeprefix('unix://')}"
            )
            token = self.env["NOMAD_TOKEN"] if token is None else token
            body = '{"Items": {"a": "b"}}' if method == "PUT" else None
            connection.request(method, f"/v1/{path}", body, {"X-Nomad-Token": token})
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def is_served(self):
        with contextlib.suppress(ConnectionError):
            return self.call("services")[0] == 200


def status_at(agent, path, token):
    try:
        agent.call("GET", path, headers={"X-Nomad-Token": token})
    except ApiError as error:
        return error.status
    return 200


@pytest.mark.parametrize(
    "kind",
    [
        "lone",
        "cluster without acls",
        pytest.param("cluster with acls", marks=pytest.mark.full),
    ],
)
def test_a_task_reads_services_and_its_own_variables_until_it_is_over(kind):
    name = f"shop-{os.urandom(4).hex()}"
    with open_site(kind) as (agent, api):
        for path in f"nomad/jobs/{name}", "nomad/jobs/other":
            api.call("PUT", f"/v1/var/{path}", {"Items": {"key": path}})
        alloc = api.run(shop(name))
        own = Workload(name)
        cloud = (own.root / "secrets/nomad_cloud.jwt").read_text()

        def check():
            wait_until(lambda: '"shop"' in own.call("service/shop")[1], "the service")
            assert json.loads(own.call(f"var/nomad/jobs/{name}")[1])["Items"]["key"].endswith(name)
            refused = [
                own.call("var/nomad/jobs/other"),
                own.call(f"var/nomad/jobs/{name}", "PUT"),
                own.call("jobs"),
                own.call("corelet/cores"),
                own.call("services", token=""),
                own.call("services", token="nonsense"),
            ]
            assert [status for status, _ in refused] == [403] * len(refused)
            with agent.open(
                "GET", "/.well-known/jwks.json", headers={"X-Nomad-Token": ""}
            ) as reply:
                keys = jwt.PyJWKSet.from_json(reply.read().decode())
            key = keys[jwt.get_unverified_header(cloud)["kid"]]
            claims = jwt.decode(cloud, key, ["RS256"], audience="cloud.test", leeway=5)
            assert (claims["nomad_allocation_id"], claims["nomad_task"]) == (alloc["ID"], "t")
            assert claims["sub"] == f"global:default:{name}:g:t:cloud"

        check()
        if kind != "cluster with acls":  # Those servers take an identity for any audience.
            assert own.call("services", token=cloud)[0] == 403
        api.submit(shop(name, tag="second"))
        wait_until(lambda: "second" in own.call("services")[1], "the update in place")
        agent.kill()
        agent.start()
        wait_until(own.is_served, "the socket")
        check()
        assert pids_of(name)[0] == own.pid
        assert (own.root / "secrets/nomad_cloud.jwt").read_text() == cloud
        token = own.env["NOMAD_TOKEN"]
        assert status_at(agent, "/v1/services", token) == 200
        saved = b"".join(path.read_bytes() for path in agent.data_dir.glob("corelet/state.db*"))
        assert b"PRIVATE KEY" not in saved and cloud.encode() not in saved
        assert token not in agent.log

        api.call("DELETE", f"/v1/job/{name}")
        api.wait_alloc(name, "complete")
        assert status_at(agent, "/v1/services", token) == 403


def test_a_policy_for_a_job_reaches_its_identity_and_its_templates(agent):
    rules = """namespace "default" {
      capabilities = ["list-jobs"]
      variables { path "shared/*" { capabilities = ["read"] } }
    }"""
    binding = {"Namespace": "default", "JobID": "reader"}
    agent.call("PUT", "/v1/acl/policy/shared", {"Rules": rules, "JobACL": binding})
    for path in "shared/db", "private/db":
        agent.call("PUT", f"/v1/var/{path}", {"Items": {"key": path}})
    body = """
      identity { env = true }
      env { NOMAD_ADDR = "${NOMAD_UNIX_ADDR}" }
      template {
        destination = "local/db"
        data = "{{ range nomadVarList }}{{ with nomadVar .Path }}{{ .key }};{{ end }}{{ end }}"
      }"""
    nomad = nomad_binary()
    script = f"cat local/db; {nomad} var get -item key shared/db; {nomad} job status; true"
    told = {}
    for name in "reader", "other":
        alloc = agent.run(job(name, task("t", script, body=body)), "complete")
        told[name] = agent.logs(alloc["ID"], "t"), agent.logs(alloc["ID"], "t", "stderr")
    assert told["reader"][0].startswith("shared/db;shared/dbID") and told["reader"][1] == ""
    assert (told["other"][0], told["other"][1].count("403")) == ("", 2)
