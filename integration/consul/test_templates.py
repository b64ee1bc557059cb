"""Templates that read a real Consul with ACLs, from a lone host and from a joined node."""

import contextlib
import time
from pathlib import Path

import pytest

from integration.support.agent import open_agent, wait_until
from integration.support.consul import open_consul
from integration.support.running import IDLE, job, task

JOBS = Path(__file__).with_name("jobs")


def with_identity(name):
    """With ACLs a task needs a token, and a `consul` block gives it one."""
    text = (JOBS / f"{name}.nomad.hcl").read_text()
    return text.replace('driver = "raw_exec"', 'driver = "raw_exec"\nconsul {}')


def wait_output(site, alloc, name, text):
    wait_until(lambda: site.api.logs(alloc["ID"], name) == text, f"the output {text!r}")


def servers_in(path):
    return [line.split()[1] for line in path.read_text().splitlines() if line.startswith("server")]


def register(consul, port):
    body = {"ID": f"web-{port}", "Name": "web", "Port": port, "Tags": ["v1"]}
    consul.call("PUT", "/v1/agent/service/register", body)


def test_consul_key(site):
    site.api.submit(with_identity("consul-key"))
    alloc = site.api.wait_alloc("consul-key", "pending")
    wait_until(lambda: site.api.get(f"/v1/allocation/{alloc['ID']}").get("TaskStates"))
    site.wait_event(alloc, "app", r"^Missing: kv\.block\(app/greeting\)$")
    site.consul.put("app/greeting", "hello")
    site.api.wait_alloc("consul-key")
    wait_output(site, alloc, "app", "hello info\n")
    site.agent.kill()
    site.consul.put("app/level", "debug")
    site.agent.start()
    site.wait_event(alloc, "app", "Template with change_mode restart re-rendered")
    wait_output(site, alloc, "app", "hello info\nhello debug\n")
    assert site.restarts(alloc, "app") == 1


@pytest.mark.full
def test_consul_upstreams(site):
    def expected():
        passing = sorted(site.consul.passing("web"), key=lambda one: one["ID"])
        return [f"{one['Address']}:{one['Port']}" for one in passing]

    alloc = site.api.run(with_identity("consul-upstreams"))
    file = site.folder(alloc, "proxy") / "local/upstreams"
    assert file.read_text() == "# web\n"
    site.api.submit((JOBS / "consul-http.nomad.hcl").read_text())
    site.wait_deployed("consul-http")
    wait_until(lambda: len(servers_in(file)) == 2, "two upstreams")
    site.api.call("POST", "/v1/job/consul-http/scale", {"Count": 3, "Target": {"Group": "web"}})
    wait_until(lambda: len(servers_in(file)) == 3, "three upstreams")
    assert servers_in(file) == expected()
    last = f"reload\n{file.read_text()}"
    wait_until(lambda: site.api.logs(alloc["ID"], "proxy").endswith(last), "a reload")
    assert site.restarts(alloc, "proxy") == 0


@pytest.mark.full
@pytest.mark.parametrize("is_agent_killed", [False, True])
def test_a_consul_with_no_state_takes_nothing_from_a_file(site, is_agent_killed):
    register(site.consul, 1)
    alloc = site.api.run(with_identity("consul-upstreams"))
    file = site.folder(alloc, "proxy") / "local/upstreams"
    site.consul.stop()
    site.wait_event(alloc, "proxy", "cannot follow Consul")
    if is_agent_killed:
        site.agent.kill()
        site.agent.start()  # Consul's set-up fetches a lone host's keys.
    site.consul.forget()
    site.consul.start()
    wait_until(site.consul.login_tokens, "a new login")
    time.sleep(15)  # For the template's next try, and its wait.
    assert servers_in(file) == ["127.0.0.1:1"]
    try:
        for port in (1, 2):
            register(site.consul, port)
        wait_until(lambda: len(servers_in(file)) == 2, "the new upstream")
        assert "reload\n# web\nreload" not in site.api.logs(alloc["ID"], "proxy")
        assert site.restarts(alloc, "proxy") == 0
    finally:
        for port in (1, 2):
            site.consul.call("PUT", f"/v1/agent/service/deregister/web-{port}")


def connections(pid, port):
    """Count the process's established connections to a port, as the kernel lists them."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            sockets.add(str(descriptor.readlink()))
    rows = map(str.split, Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:])
    to_port = (row for row in rows if row[2].endswith(f":{port:04X}") and row[3] == "01")
    return sum(f"socket:[{row[9]}]" in sockets for row in to_port)


@pytest.mark.full
def test_200_tasks_that_watch_a_service_cost_one_connection():
    template = """
        resources {
          cpu    = 1
          memory = 10
        }
        template {
          data        = "{{ range service \\"web\\" }}server {{ .Port }}\\n{{ end }}"
          destination = "local/out"
          change_mode = "noop"
          wait { min = "0s" }
        }
    """
    group = "count = 200\nephemeral_disk { size = 101 }"
    many = job("many", task("t", IDLE, body=template), type="service", group=group)
    roomy = 'client {\ndisk_total_mb = 100000\ntemplate { max_stale = "5s" }\n}'
    with open_consul() as consul, open_agent(config=consul.block() + roomy) as agent:

        def files():
            return list(map(servers_in, agent.data_dir.glob("alloc/*/t/local/out")))

        agent.submit(many)
        wait_until(lambda: files() == [[]] * 200, "200 files")
        register(consul, 7)
        wait_until(lambda: files() == [["7"]] * 200, "200 changed files")
        # One more may be left from the fingerprint, or from the list of services.
        wait_until(lambda: 1 <= connections(agent.process.pid, consul.port) <= 2, "one watch")
