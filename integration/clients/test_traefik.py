"""Real Traefik routes by a lone host's services, and holds nothing but its own identity."""

import contextlib
import ctypes
import http.client
import os
import shutil
import subprocess

import pytest

from integration.support.agent import open_agent, wait_until
from integration.support.running import PATIENCE_S, job, task
from tests.support import require

_CLONE_NEWNET = 0x40000000
PORT = 8000
TRAEFIK = f"""
  --global.checknewversion=false --global.sendanonymoususage=false --log.level=INFO
  --entrypoints.web.address=127.0.0.1:{PORT} --providers.providersThrottleDuration=100ms
  --providers.nomad.endpoint.address=$NOMAD_UNIX_ADDR
  --providers.nomad.watch=true --providers.nomad.exposedByDefault=false
"""
SMALL = 'kill_signal = "SIGKILL"\nresources {\ncpu = 20\nmemory = %d\n}'


@pytest.fixture
def only_loopback():
    """Moves this thread, and so all that it starts, into a network namespace of its own."""
    require(os.geteuid() == 0, "only root can make a network namespace")
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as original:
        assert libc.unshare(_CLONE_NEWNET) == 0
        try:
            subprocess.run(["/bin/busybox", "ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(original.fileno(), _CLONE_NEWNET) == 0


def site(name, *, is_exposed=True):
    script = (
        f"echo {name} > local/index.html; exec /bin/busybox httpd -f -h local -p $NOMAD_ADDR_www"
    )
    tags = f'["traefik.enable={str(is_exposed).lower()}"]'
    group = f"""
      network {{
        port "www" {{}}
      }}
      service {{
        name     = "{name}"
        port     = "www"
        provider = "nomad"
        tags     = {tags}
      }}"""
    return job(name, task("t", script, body=SMALL % 20), type="service", group=group)


def fetch(host):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", PORT, PATIENCE_S)) as proxy:
        try:
            proxy.request("GET", "/", headers={"Host": host})
        except ConnectionRefusedError:
            return None
        reply = proxy.getresponse()
        return reply.read().decode().strip() if reply.status == 200 else reply.status


def test_it_follows_the_catalogue_with_only_its_identity(only_loopback):
    require(traefik := shutil.which("traefik"), "no traefik")
    with open_agent(config="acl { enabled = true }") as agent:
        agent.headers = {"X-Nomad-Token": agent.token}
        agent.run(site("early"))
        agent.run(site("hidden", is_exposed=False))
        script = " ".join(["exec", traefik, *TRAEFIK.split()])
        body = f"identity {{ env = true }}\n{SMALL % 500}"
        proxy = agent.run(job("traefik", task("t", script, body=body), type="service"))
        try:
            wait_until(lambda: fetch("early") == "early", "the first route")
            agent.run(site("late"))  # With watch = true, only an event can tell it of this one.
            wait_until(lambda: fetch("late") == "late", "a route for a new service")
            assert fetch("hidden") == 404
            agent.call("DELETE", "/v1/job/early")
            wait_until(lambda: fetch("early") == 404, "a stopped service's route to go")
            assert "ERR" not in agent.logs(proxy["ID"], "t")

            agent.kill()
            assert fetch("late") == "late"
            agent.start()
            agent.run(site("after"))
            wait_until(lambda: fetch("after") == "after", "a route after the agent's restart")
        finally:
            if agent.is_running:
                print(agent.logs(proxy["ID"], "t")[-4000:])
