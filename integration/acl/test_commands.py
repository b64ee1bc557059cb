"""`nomad acl` and `corelet acl` against a lone host."""

import json
import re
import subprocess
import uuid

import pytest

from integration.peer import nomad_binary
from integration.support.agent import CORELET, ApiError, open_agent
from integration.support.running import IDLE, PATIENCE_S, job, task

ACL = "acl { enabled = true }"
READER = 'namespace "default" { policy = "read" }'


def status_of(agent, path, token):
    try:
        agent.open("GET", path, headers={"X-Nomad-Token": token}).close()
    except ApiError as error:
        return error.status
    return 200


@pytest.mark.parametrize("program", ["nomad", pytest.param("corelet", marks=pytest.mark.full)])
def test_from_bootstrap_to_a_deleted_token(program):
    command = [nomad_binary()] if program == "nomad" else CORELET

    def acl(words, *, token=None, stdin="", fails=False):
        env = {"NOMAD_ADDR": agent.address, "NOMAD_TOKEN": root if token is None else token}
        done = subprocess.run(
            [*command, "acl", *words.split()],
            env=env,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return json.loads(done.stdout) if "-json" in words else done.stdout + done.stderr

    with open_agent(config=ACL) as agent:
        root = str(uuid.uuid4())
        assert acl("bootstrap -json -", token="", stdin=root)["SecretID"] == root
        assert "already done" in acl("bootstrap", fails=True)
        assert "no capability" in acl(
            "policy apply bad -", stdin='namespace "a" { capabilities = ["x"] }', fails=True
        )
        acl("policy apply -description=Looks reader -", stdin=READER)
        acl("policy apply -namespace=default -job=web of-web -", stdin='node { policy = "read" }')
        assert READER in acl("policy info reader")
        assert [one["JobACL"] and one["JobACL"]["JobID"] for one in acl("policy list -json")] == [
            "web",
            None,
        ]

        role = acl("role create -name=staff -policy=reader -json")["ID"]
        made = acl("token create -name=ada -role-name=staff -ttl=8h -json")
        secret, accessor = made["SecretID"], made["AccessorID"]
        assert made["ExpirationTime"] > made["CreateTime"]
        assert re.search(r"Name += ada", acl("token self", token=secret))
        assert "of-web" not in acl("policy list", token=secret)
        assert "403" in acl("token list", token=secret, fails=True)
        assert "403" in acl("policy info of-web", token=secret, fails=True)
        assert secret not in acl(f"token info {accessor}") + acl("token list")

        agent.kill()
        agent.start()
        assert [status_of(agent, path, secret) for path in ("/v1/jobs", "/v1/nodes")] == [200, 403]
        acl(f"role update -policy=of-web {role}")
        assert "of-web" in acl("role info -by-name staff") and "staff" in acl("role list")
        assert status_of(agent, "/v1/nodes", secret) == 200
        acl(f"role delete {role}")
        assert status_of(agent, "/v1/jobs", secret) == 403
        acl(f"token update -policy=reader {accessor}")
        assert status_of(agent, "/v1/jobs", secret) == 200
        assert "reader" in acl("policy self", token=secret)
        acl("policy delete of-web")
        acl(f"token delete {accessor}")
        assert status_of(agent, "/v1/jobs", secret) == status_of(agent, "/v1/jobs", "") == 403

        acl("policy apply anonymous -", stdin=READER)
        assert [status_of(agent, path, "") for path in ("/v1/jobs", "/v1/nodes")] == [200, 403]
        assert status_of(agent, "/v1/nodes", agent.token) == 200
        assert root not in agent.log and secret not in agent.log


def test_a_host_that_is_in_use_is_bootstrapped_only_by_the_operator():
    with open_agent(config=ACL) as agent:
        agent.headers = {"X-Nomad-Token": agent.token}
        alloc = agent.run(job("idle", task("t", IDLE), type="service"))
        with pytest.raises(ApiError, match=r"403.*operator\.token"):
            agent.call("PUT", "/v1/acl/bootstrap", headers={"X-Nomad-Token": ""})
        assert agent.call("PUT", "/v1/acl/bootstrap")["Type"] == "management"

        def token_for(rules):
            name = uuid.uuid4().hex
            agent.call("PUT", f"/v1/acl/policy/{name}", {"Rules": rules})
            fields = {"Type": "client", "Policies": [name]}
            return agent.call("PUT", "/v1/acl/token", fields)["SecretID"]

        scraper = token_for('metrics { policy = "read" }')
        paths = "/v1/metrics", "/v1/agent/self", "/v1/client/stats", "/v1/agent/health"
        assert [status_of(agent, path, scraper) for path in paths] == [200, 403, 403, 200]
        assert [status_of(agent, path, "") for path in paths] == [403, 403, 403, 200]

        for capabilities, told in ("", "needs alloc-node-exec"), ('"alloc-node-exec"', "inside"):
            rules = f'namespace "default" {{\npolicy = "write"\ncapabilities = [{capabilities}]\n}}'
            done = subprocess.run(
                [*CORELET, "alloc", "exec", "-i=false", alloc["ID"], "/bin/echo", "inside"],
                env={"NOMAD_ADDR": agent.address, "NOMAD_TOKEN": token_for(rules)},
                capture_output=True,
                text=True,
                timeout=PATIENCE_S,
            )
            assert told in done.stdout + done.stderr
