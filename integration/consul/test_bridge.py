"""Services at an allocation's own address. Consul and the agent are in a namespace of their own."""

import pytest

from integration.consul.test_services import SMALL, service
from integration.jobs.test_bridge import CONFIG, GATEWAY, world  # noqa: F401
from integration.support.agent import open_agent, wait_until
from integration.support.consul import open_consul
from integration.support.running import job, task

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("world")]

ALLOC = 'address_mode = "alloc"'


def bridged(name, *services):
    script = "exec /bin/busybox nc -ll -p 8080 -e /bin/busybox true"
    network = 'network {\nmode = "bridge"\nport "http" { to = 8080 }\n}'
    member = task("t", script, body=f'{SMALL}\nkill_signal = "SIGKILL"')
    return job(name, member, group="\n".join([network, *services]))


def test_address_mode_alloc_under_both_providers():
    check = f'type = "tcp"\n{ALLOC}'
    held = f'{ALLOC}\nprovider = "nomad"\nmeta {{ corelet_register = "healthy" }}'
    with open_consul() as consul, open_agent(config=f"{CONFIG}\n{consul.block()}") as agent:
        agent.run(bridged("consuls", service("theirs", ALLOC, check)))
        agent.run(bridged("ours", service("ours", held, check)))

        def listed():
            found = [*consul.passing("theirs"), *agent.get("/v1/service/ours")]
            return [(one["Address"], one["Port"]) for one in found] if len(found) == 2 else []

        before = wait_until(listed, "both checks to pass")
        subnet = GATEWAY.rpartition(".")[0]
        assert sorted(before) == [(f"{subnet}.2", 8080), (f"{subnet}.3", 8080)]
        agent.kill()
        consul.restart(keep_state=False)
        agent.start()
        assert wait_until(listed, "the services to be back") == before

        failed = agent.run(bridged("v6", service("v6", 'address_mode = "alloc_ipv6"')), "failed")
        assert "no IPv6 address of its own" in str(failed["TaskStates"])
