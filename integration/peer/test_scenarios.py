"""The black-box scenarios that Nomad passes, against our agent under each driver."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from integration.cluster.harness import open_cluster
from integration.support.agent import open_agent, wait_until
from integration.support.consul import open_consul
from integration.support.vault import vault_server

FOLDER = Path(__file__).parents[1] / "scenarios"
# The list of nomad.hcl, less Consul and Vault, which are on loopback here.
FINGERPRINTS = """client {
  options = { "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean" }
}
"""


@pytest.fixture
def docker_host(driver, request):
    return request.getfixturevalue("docker_engine").host if driver == "docker" else None


def run_scenarios(api, driver, *more, env=None):
    api.wait_driver(driver)
    options = [f"--addr={api.address}", f"--driver={driver}", "--parallel=6", "--verbose"]
    return subprocess.run([sys.executable, FOLDER / "run", *options, *more], env=env).returncode


@pytest.mark.timeout(600)
@pytest.mark.parametrize("driver", ["raw_exec", "exec", "docker"])
def test_scenarios(driver, docker_host):
    with open_agent(docker_host=docker_host) as agent:
        assert run_scenarios(agent, driver) == 0


@pytest.mark.full
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("driver", ["exec", "docker"])
def test_scenarios_through_a_nomad_server(driver, docker_host):
    with open_cluster() as cluster:
        cluster.add_node(docker_host=docker_host)
        status = run_scenarios(cluster.api, driver)
        cluster.purge()
        assert status == 0


@pytest.mark.full
@pytest.mark.timeout(600)
@pytest.mark.parametrize("client", ["lone", "joined", "nomad"])
def test_scenarios_with_consul_and_vault(client, tmp_path):
    """`$SCENARIOS` names some of them, by name or tag."""
    with contextlib.ExitStack() as stack:
        consul = stack.enter_context(open_consul())
        vault = stack.enter_context(vault_server(tmp_path))
        config = consul.block() + vault.agent_config
        if client == "lone":
            api = stack.enter_context(open_agent(config=config))
        else:
            of_server = consul.block() + vault.server_config
            cluster = stack.enter_context(open_cluster(server_config=of_server))
            api = cluster.api
            if client == "joined":
                cluster.add_node(config=config)
            else:
                cluster.add_stock_client(config=config + FINGERPRINTS)
        wait_until(lambda: {"consul.version", "vault.version"} <= api.node()["Attributes"].keys())
        vault.trust(f"{api.address}/.well-known/jwks.json")
        vault.enable_pki()
        names = os.environ.get("SCENARIOS", "consul vault").split()
        servers = [f"--consul={consul.address}", f"--vault={vault.address}"]
        env = os.environ | {"VAULT_TOKEN": vault.root_token}
        assert run_scenarios(api, "raw_exec", *servers, *names, env=env) == 0
