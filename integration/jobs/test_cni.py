"""CNI networks, with the standard plugins, in the network namespaces of the bridge's tests."""

import json
import os
import signal
from pathlib import Path

import pytest

from integration.cluster.harness import open_cluster
from integration.jobs.test_bridge import (  # noqa: F401
    HOST,
    bridged,
    greeter,
    greeting,
    ports_of,
    sh,
    wait_started,
    world,
)
from integration.support.agent import ApiError, open_agent, wait_until
from integration.support.running import IDLE, pids_of, task
from tests.support import require

PLUGINS = Path("/usr/lib/cni")
# Notes each call, and passes the result on. With HOLD among its arguments, an ADD waits for a file.
SPY = """#!/bin/sh
[ "$CNI_COMMAND" ] || { echo "CNI spy plugin v1.2.3" >&2; exit 0; }
request=$(cat); cd "$(dirname "$0")"
echo "$CNI_COMMAND $CNI_ARGS" >> ../calls
case "$CNI_COMMAND $CNI_ARGS" in
  ADD*HOLD*) until [ -e ../go ]; do sleep 0.05; done; echo "ADD ends" >> ../calls;;
  ADD*REFUSE*) echo '{"code": 7, "msg": "no room", "details": "try later"}'; exit 1;;
esac
echo "$request" | /usr/bin/python3 -c \
  'import json, sys; print(json.dumps(json.load(sys.stdin).get("prevResult")))'
"""


def write_networks(home):
    for folder in ("bin", "config"):
        (home / folder).mkdir()
    (home / "bin/spy").write_text(SPY)
    (home / "bin/spy").chmod(0o755)
    ranges = [[{"subnet": "10.77.0.0/24"}], [{"subnet": "fd77::/64"}]]
    ipam = {"type": "host-local", "ranges": ranges, "dataDir": str(home / "leases")}
    bridge = {"type": "bridge", "bridge": "cnitest", "isDefaultGateway": True, "ipam": ipam}
    plugins = [
        bridge | {"dns": {"nameservers": ["10.77.0.53"]}},
        {"type": "portmap", "capabilities": {"portMappings": True}},
        {"type": "spy"},
    ]
    for name, network in (("lan", {"plugins": plugins}), ("odd", {"type": "absent"})):
        text = json.dumps({"cniVersion": "1.0.0", "name": name, **network})
        (home / f"config/{name}.conflist").write_text(text)
    return f"""client {{
      network_interface = "card"
      cni_path          = "{home}/bin:{PLUGINS}"
      cni_config_dir    = "{home}/config"
    }}"""


@pytest.fixture(scope="module")
def shared_agent(world):  # noqa: F811
    require((PLUGINS / "bridge").exists(), "no CNI plugins: install containernetworking-plugins")
    with open_agent(start=False) as agent:
        agent.config = write_networks(agent.home)
        agent.start()
        yield agent


@pytest.fixture
def agent(shared_agent):
    (shared_agent.home / "calls").write_text("")
    yield shared_agent
    shared_agent.purge()
    wait_until(lambda: str(shared_agent.data_dir) not in Path("/proc/mounts").read_text())
    assert leases(shared_agent) == []
    assert "veth" not in sh("ip link")
    assert "--to-destination" not in sh("iptables -t nat --list-rules")


def leases(agent):
    return sorted(path.name for path in agent.home.glob("leases/lan/10.*"))


def calls(agent):
    return (agent.home / "calls").read_text().splitlines()


def on_lan(name, *tasks, network="", args="", **options):
    network += f"\n cni {{\n args = {{ {args} }}\n }}" if args else ""
    return bridged(name, *tasks, mode="cni/lan", network=network, **options)


def test_a_group_keeps_its_network_through_an_update_and_a_crash(agent):
    report = task(
        "report", f"echo $NOMAD_ALLOC_IP_web; cat /etc/resolv.conf; {IDLE}", driver="exec"
    )
    text = on_lan(
        "lan",
        greeter("web"),
        report,
        network='port "web" { to = 80 }',
        args='Pool = "${node.pool}"',
        type="service",
    )
    alloc = wait_started(agent, text)
    [address], port = leases(agent), ports_of(alloc)["web"]
    assert alloc["NetworkStatus"]["Address"] == address
    wait_until(lambda: greeting(address, 80) == greeting(HOST, port) == "web", "both addresses")
    expected = f"{address}\nnameserver 10.77.0.53\n"
    wait_until(lambda: agent.logs(alloc["ID"], "report").startswith(expected), "its report")
    [call] = calls(agent)
    assert {"Pool=default", f"NOMAD_ALLOC_ID={alloc['ID']}"} <= set(call.split(";"))

    pids = pids_of(alloc["JobID"], "web")
    agent.submit(text.replace("attempts = 0", "attempts = 1"))
    agent.kill()
    agent.start()
    wait_until(lambda: agent.allocs(alloc["JobID"])[0]["JobVersion"] == 1, "the update")
    wait_until(lambda: agent.wait_alloc(alloc["JobID"])["NetworkStatus"]["Address"] == address)
    assert (greeting(HOST, port), calls(agent)) == ("web", [call])
    assert pids[0] in pids_of(alloc["JobID"], "web")


def test_a_join_that_a_crash_cut_short_is_undone_first(agent):
    job_id = agent.submit(on_lan("held", task("t", IDLE), args='HOLD = "1"'))
    wait_until(lambda: calls(agent), "the last plugin to run")
    agent.kill()
    agent.start()
    (agent.home / "go").touch()
    alloc = agent.wait_alloc(job_id)
    assert [call.split()[0] for call in calls(agent)] == ["ADD", "ADD", "DEL", "ADD", "ADD"]
    assert leases(agent) == [alloc["NetworkStatus"]["Address"]]


@pytest.mark.full
def test_the_network_of_a_lost_allocation_is_undone_without_its_file(agent):
    alloc = agent.run(on_lan("lost", greeter("web"), network='port "web" {}'))
    agent.kill()
    for pid in pids_of(alloc["JobID"]):
        os.kill(pid, signal.SIGKILL)
    [state] = agent.data_dir.rglob("state.db")
    for path in state.parent.glob("state.db*"):
        path.unlink()
    away = (agent.home / "config/lan.conflist").rename(agent.home / "away")
    agent.start()
    wait_until(lambda: not leases(agent), "the address to be released")
    away.rename(agent.home / "config/lan.conflist")
    agent.stop()
    sh(f"umount -l {agent.data_dir}/alloc/*/*/secrets || true; rm -r {agent.data_dir}/alloc/*")
    agent.start()


def test_a_plugins_refusal_fails_the_allocation_and_leaves_nothing(agent):
    alloc = agent.run(on_lan("refused", task("t", "true"), args='REFUSE = "1"'), "failed")
    assert "its plugin spy failed: no room; try later" in json.dumps(alloc["TaskStates"])


def test_the_node_offers_only_the_networks_that_can_work(agent):
    node = agent.node()
    modes = {network["Mode"] for network in node["NodeResources"]["Networks"]}
    assert {mode for mode in modes if "/" in mode} == {"cni/lan"}
    assert node["Attributes"]["plugins.cni.version.spy"] == "v1.2.3"
    for mode, why in (("cni/odd", "its plugin 'absent' is not in"), ("cni/x", "has 'cni/lan'")):
        job_id = agent.submit(bridged("blocked", task("t", "true"), mode=mode))
        assert why in json.dumps(agent.get(f"/v1/job/{job_id}/evaluations"))
    with pytest.raises(ApiError, match="cannot pass 'A' to CNI plugins"):
        agent.submit(on_lan("bad", task("t", "true"), args='A = "1;IP=10.77.0.9"'))


@pytest.mark.full
def test_nomads_servers_place_a_group_only_on_a_network_that_the_node_has(world):  # noqa: F811
    require((PLUGINS / "bridge").exists(), "no CNI plugins: install containernetworking-plugins")
    with open_cluster() as cluster:
        node = cluster.add_node(start=False)
        node.config = write_networks(node.home).replace('"card"', '"lo"')
        node.start()
        cluster.wait_node(node)
        missing = cluster.api.submit(bridged("odd", task("t", "true"), mode="cni/odd"))
        text = on_lan("lan", greeter("web"), network='port "web" { to = 80 }', args='A = "b"')
        address = cluster.api.run(text)["NetworkStatus"]["Address"]
        wait_until(lambda: greeting(address, 80) == "web", "the task to answer")
        assert "A=b" in calls(node)[0].split(";")
        assert "missing network" in json.dumps(cluster.api.get(f"/v1/job/{missing}/evaluations"))
        cluster.purge()
        assert leases(node) == []
