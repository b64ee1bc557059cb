"""The black-box scenarios that Nomad passes, against our agent under each driver."""

import subprocess
import sys
from pathlib import Path

import pytest

from integration.agent import open_agent

FOLDER = Path(__file__).with_name("scenarios")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("driver", ["raw_exec", "exec", "docker"])
def test_scenarios(driver, request):
    host = request.getfixturevalue("docker_engine").host if driver == "docker" else None
    with open_agent(docker_host=host) as agent:
        agent.wait_driver(driver)
        options = [f"--addr={agent.address}", f"--driver={driver}", "--parallel=6", "--verbose"]
        done = subprocess.run([sys.executable, FOLDER / "run", *options])
        assert done.returncode == 0
