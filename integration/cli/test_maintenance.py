"""Maintenance, actions and scaling policies on a real agent, under the stock CLI and under ours."""

import base64
import json
import os
import subprocess

import pytest

from integration.peer import nomad_binary
from integration.support.agent import CORELET, open_agent, read_until, wait_until
from integration.support.running import PATIENCE_S

CONFIG = """
client {
  meta { rack = "a" }
  chroot_env {
    "/lib"   = "/lib"
    "/lib64" = "/lib64"
    "/usr"   = "/usr"
  }
}
"""
JOB = """
job "web" {
  group "g" {
    ephemeral_disk { sticky = true }
    update { max_parallel = 0 }
    scaling {
      max = 3
      policy {
        cooldown = "1m"
        check "load" { query = "x" }
      }
    }
    task "t" {
      driver = "exec"
      config {
        command = "/bin/busybox"
        args    = ["sh", "-c", "echo -n ${meta.rack} >> /local/out; exec /bin/busybox sleep 600"]
      }
      scaling "mem" { max = 512 }
      action "greet" {
        command = "/bin/busybox"
        args    = ["sh", "-c", "echo hello; exit 3"]
      }
      resources { memory = 32 }
    }
  }
}
"""


class Cli:
    def __init__(self, agent, program):
        self.program = program
        self.env = {"PATH": os.environ["PATH"], "NOMAD_ADDR": agent.address}

    def start(self, *words, **options):
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        return subprocess.Popen([*self.program, *words], env=self.env, **pipes, **options)

    def __call__(self, *words, status=0, **options):
        with self.start(*words, **options) as process:
            try:
                output = process.communicate(timeout=PATIENCE_S)[0].decode()
            finally:
                process.kill()
        assert process.returncode == status, output
        return output


@pytest.fixture(scope="module")
def shared():
    with open_agent(config=CONFIG) as agent:
        yield agent


@pytest.fixture(params=["corelet", pytest.param("nomad", marks=pytest.mark.full)])
def cli(request, shared):
    yield Cli(shared, CORELET if request.param == "corelet" else [nomad_binary()])
    shared.purge()


def crash(agent):
    agent.kill()
    agent.start()


def written(agent, alloc):
    path = agent.data_dir / "alloc" / alloc["ID"] / "t/local/out"
    return path.read_text() if path.exists() else ""


def test_after_a_drain_and_a_crash_everything_comes_back_with_its_disk(shared, cli):
    old = shared.run(JOB)
    wait_until(lambda: written(shared, old) == "a", "the first run")
    cli("node", "drain", "-self", "-enable", "-yes", "-m", "new kernel")
    wait_until(lambda: not shared.node()["Drain"], "the end of the drain")
    assert [alloc["ClientStatus"] for alloc in shared.allocs("web")] == ["complete"]
    cli("node", "meta", "apply", "rack=b")
    crash(shared)
    node = shared.node()
    assert (node["SchedulingEligibility"], node["Meta"]["rack"]) == ("ineligible", "b")
    assert node["LastDrain"]["Meta"] == {"message": "new kernel"}
    assert "Node drain complete" in cli("node", "status", "-self")
    assert "the node is ineligible" in cli("job", "status", "web")
    cli("node", "eligibility", "-self", "-enable")
    new = shared.wait_alloc("web")
    wait_until(lambda: written(shared, new) == "ab", "the disk, and the new meta")
    assert json.loads(cli("node", "meta", "read", "-json"))["Static"] == {"rack": "a"}
    cli("node", "meta", "apply", "rack=a")


def test_actions_and_policies_change_in_place(shared, cli):
    alloc = shared.run(JOB)
    policies = json.loads(cli("scaling", "policy", "list", "-json"))
    [policy_id] = [policy["ID"] for policy in policies if policy["Type"] == "horizontal"]
    assert [policy["Target"].get("Task") for policy in policies].count("t") == 1
    shared.submit(JOB.replace("hello", "goodbye").replace("max = 3", "max = 4"))
    crash(shared)
    assert "goodbye" in cli("job", "action", "-job=web", "-group=g", "-task=t", "greet", status=3)
    assert "nope" in cli("job", "action", "-job=web", "-group=g", "-task=t", "nope", status=1)
    assert [stub["ID"] for stub in shared.allocs("web")] == [alloc["ID"]]
    policy = json.loads(cli("scaling", "policy", "info", "-json", policy_id[:8]))
    assert (policy["ID"], policy["Min"], policy["Max"]) == (policy_id, 1, 4)
    assert policy["Policy"] == {"cooldown": "1m", "check": [{"load": [{"query": "x"}]}]}


@pytest.mark.full
def test_a_tag_names_a_version_to_revert_to(shared, cli):
    shared.submit(JOB)
    cli("job", "tag", "apply", "-name=good", "-description=It works", "web")
    shared.submit(JOB.replace("hello", "goodbye"))
    crash(shared)
    assert "It works" in cli("job", "history", "web")
    cli("job", "revert", "-detach", "web", "good")
    assert "hello" in shared.get("/v1/job/web/actions")[0]["Args"][2]
    cli("job", "tag", "unset", "-name=good", "web")
    assert "It works" not in cli("job", "history", "web")


@pytest.mark.full
def test_node_pools(shared, cli, tmp_path):
    (spec := tmp_path / "pool.hcl").write_text(
        'node_pool "gpu" {\n description = "Fast ones"\n meta {\n team = "ml"\n }\n}\n'
    )
    cli("node", "pool", "apply", spec)
    crash(shared)
    shared.submit(JOB.replace('group "g"', 'node_pool = "gpu"\ngroup "g"'))
    assert "Fast ones" in cli("node", "pool", "list")
    assert "ml" in cli("node", "pool", "info", "gpu")
    assert "web" in cli("node", "pool", "jobs", "gpu")
    assert "web" not in cli("node", "pool", "jobs", "default")
    node_id = shared.node()["ID"][:8]
    assert [node_id in cli("node", "pool", "nodes", pool) for pool in ("all", "gpu")] == [
        True,
        False,
    ]
    assert "non-terminal jobs" in cli("node", "pool", "delete", "gpu", status=1)
    shared.purge()
    cli("node", "pool", "delete", "gpu")


@pytest.mark.full
def test_a_lock_is_held_through_a_crash_and_its_renewals(shared, cli, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with cli.start("var", "lock", "-ttl=10s", "leader", f"echo holding; cat {fifo}") as holder:
        try:
            read_until(holder.stdout.fileno(), b"holding")
            held = shared.get("/v1/var/leader")["Lock"]
            crash(shared)
            # Longer than the TTL and the delay, so only renewals can keep it.
            index = shared.get("/v1/var/leader")["ModifyIndex"]
            assert shared.get(f"/v1/var/leader?index={index}&wait=27s")["Lock"] == held
            with cli.start("var", "lock", "-early-return", "leader", "echo second") as other:
                assert b"second\n" not in other.communicate(timeout=PATIENCE_S)[0]
        finally:
            fifo.write_text("")
        assert holder.wait(PATIENCE_S) == 0
    assert "Lock" not in shared.get("/v1/var/leader")
    cli("var", "purge", "leader")


def test_monitor_shows_levels_below_the_agents_own(shared, cli):
    def provoke():  # A refused request is logged at the debug level.
        with pytest.raises(Exception, match="403"):
            shared.call("GET", "/v1/jobs", headers={"Origin": "http://elsewhere.test"})

    with cli.start("monitor", "-log-level=debug") as monitor:
        try:
            os.set_blocking(monitor.stdout.fileno(), False)
            seen = wait_until(lambda: provoke() or monitor.stdout.read(), "a line")
        finally:
            monitor.kill()
    assert b"[DEBUG] refused a request" in seen
    assert "refused a request" not in shared.log
    with shared.open("GET", "/v1/agent/monitor?log_level=debug&log_json=true") as reply:
        assert reply.read(2) == b"{}"
        provoke()
        line = base64.b64decode(json.loads(reply.read1())["Data"])
    assert json.loads(line)["@level"] == "debug"


@pytest.mark.full
@pytest.mark.parametrize("flags", [[], ["-short"]], ids=str)
def test_the_file_that_job_init_writes_is_accepted(shared, cli, tmp_path, flags):
    cli("job", "init", *flags, cwd=tmp_path)
    text = (tmp_path / "example.nomad.hcl").read_text()
    assert "exists" in cli("job", "init", *flags, cwd=tmp_path, status=1)
    if cli.program == CORELET:
        shared.submit(text)
        wait_until(lambda: shared.get("/v1/service/example"), "the service")
        alloc_id = shared.wait_alloc("example")["ID"]

        def statuses():
            results = shared.get(f"/v1/client/allocation/{alloc_id}/checks").values()
            return [result["Status"] for result in results]

        wait_until(lambda: statuses() == ["success"], "the check")
    else:  # It names an image, and this agent has no Docker Engine, so it waits.
        assert shared.submit(text) == "example"
        checked = Cli(shared, CORELET)("validate", "example.nomad.hcl", cwd=tmp_path)
        assert "cannot" not in checked
