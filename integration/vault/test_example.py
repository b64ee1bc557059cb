"""examples/traefik.nomad.hcl and shop.nomad.hcl, unedited, with ACLs on in Consul and Vault."""

import concurrent.futures
import os
import re
import shutil
import threading

import pytest

from integration.cli.test_cli import Cli
from integration.cli.test_examples import PASSWORD, fetch, run
from integration.support.agent import CORELET, open_agent, wait_until
from integration.support.consul import open_consul
from integration.support.engine import free_port
from tests.support import require

IDENTITIES = 'service_identity { aud = ["consul.io"] }\ntask_identity { aud = ["consul.io"] }'
MOST_REQUESTS = 6000


@pytest.fixture
def consul():
    with open_consul(acls=True) as server:
        yield server


@pytest.fixture
def agent(consul, vault):
    programs = {"traefik": "traefik", "redis-server": "redis-check-rdb"}  # One program, two names.
    for program in programs.values():
        require(shutil.which(program), f"no {program}: run `make test`")
    with open_agent(start=False, env={"PATH": f"/opt/bin:{os.environ['PATH']}"}) as one:
        (one.home / "bin").mkdir()
        for name, program in programs.items():
            shutil.copy(shutil.which(program), one.home / "bin" / name)
        usual = "\n".join(
            f'"/{name}" = "/{name}"' for name in ("bin", "etc", "lib", "lib64", "usr")
        )
        chroot = f'client {{\nchroot_env {{\n{usual}\n"{one.home}/bin" = "/opt/bin"\n}}\n}}\n'
        one.config = chroot + consul.block(IDENTITIES) + vault.agent_config
        one.start()
        for server in (consul, vault):
            server.trust(f"{one.address}/.well-known/jwks.json")
        yield one
        for stub in one.get("/v1/allocations"):  # pytest shows this with a failure.
            for task, state in (stub["TaskStates"] or {}).items():
                print(stub["Name"], [event["DisplayMessage"] for event in state["Events"]])
                print(one.logs(stub["ID"], task, "stderr")[-1000:])
        print(consul.checks())
        one.purge()


@pytest.mark.full
@pytest.mark.timeout(400)
def test_traefik_fails_no_request_while_the_shop_is_updated(agent, consul, vault, tmp_path):
    cli, port = Cli(CORELET, agent.address, tmp_path), free_port()
    answers, done = [], threading.Event()

    def keep_asking():
        while not done.wait(0.02):
            assert len(answers) < MOST_REQUESTS, "the update outlasted the client"
            answers.append(fetch(port))

    def old_ones_have_stopped():
        stubs = (stub for stub in agent.allocs("shop") if stub["TaskGroup"] == "web")
        return [stub["ClientStatus"] for stub in stubs] == ["complete"] * 2 + ["running"] * 2

    vault.put("default/shop/db", password=PASSWORD)
    address = f"consul_address=127.0.0.1:{consul.port}"
    run(cli, "traefik", "-detach", "-var", f"port={port}", "-var", address)
    run(cli, "shop")
    wait_until(lambda: fetch(port)[0] == 200, "the first release")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        client = pool.submit(keep_asking)
        try:
            run(cli, "shop", "-var", "release=2")
            wait_until(old_ones_have_stopped, "the first release to stop")
            count = len(answers)
            wait_until(lambda: client.done() or len(answers) > count + 10, "ten more answers")
        finally:
            done.set()
        client.result()
    assert [answer for answer in answers if answer[0] != 200] == []
    pages = [re.fullmatch(r"release (\d), visit (\d+)\n", body).groups() for _, body in answers]
    releases, visits = zip(*pages, strict=True)
    assert (releases[0], set(releases[-10:])) == ("1", {"2"})
    # Every request reached the one database, which takes only Vault's password.
    assert list(map(int, visits)) == list(range(2, len(answers) + 2))
