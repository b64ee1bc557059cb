"""The black-box scenarios under podman's plugin."""

import pytest

from integration.cluster.harness import open_cluster
from integration.peer.test_scenarios import run_scenarios
from integration.support.agent import open_agent
from integration.support.podman import IMAGE

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]


def test_on_a_lone_host(podman):
    with open_agent(config=podman.config()) as agent:
        status = run_scenarios(agent, "podman", f"--image={IMAGE}")
        agent.purge()
    assert status == 0
    assert not podman.containers()


def test_through_a_nomad_server(podman):
    with open_cluster() as cluster:
        cluster.add_node(config=podman.config())
        status = run_scenarios(cluster.api, "podman", f"--image={IMAGE}")
        cluster.purge()
    assert status == 0
