"""What an operator does to move a node over: check the jobs, and start on the old configuration."""

import subprocess
from pathlib import Path

import pytest

from integration.cluster.harness import Node, open_cluster
from integration.jobs.test_bridge import entered, sh
from integration.support.agent import CORELET, Api, ApiError, wait_until
from integration.support.running import IDLE, job, task

PRODUCTION = Path(__file__).with_name("production-client.hcl")
# The folders that it names are overlays, in a mount namespace that only the agent has.
OVERLAYS = """for top in /opt /srv /var/log; do
  mkdir -p $0/upper$top $0/work$top
  mount -t overlay overlay -o lowerdir=$top,upperdir=$0/upper$top,workdir=$0/work$top $top
done
mkdir -p /srv/pg /opt/nomad/plugins
exec "$@"
"""


class ProductionNode(Node):
    def command(self):
        (own := self.home / "own.hcl").write_text(
            f'client {{ cgroup_parent = "{self.cgroup_parent}" }}'
        )
        apart = ["unshare", "--mount", "sh", "-ec", OVERLAYS, str(self.home)]
        return [*apart, *CORELET, "agent", f"-config={PRODUCTION}", f"-config={own}"]


@pytest.fixture(scope="module")
def cluster():
    """Its network namespace has the cards and the server's port that the configuration names."""
    with entered():
        sh("""
            ip link set lo up
            ip link add eth0 type veth peer name docker0
            ip address add 10.77.0.5/24 dev eth0; ip link set eth0 up
            ip address add 172.17.0.1/16 dev docker0; ip link set docker0 up
        """)
        with open_cluster(acl=True, rpc_port=4647) as cluster:
            yield cluster


def test_every_job_on_the_servers_is_judged(cluster):
    csi = """volume "data" {
      type            = "csi"
      source          = "d"
      access_mode     = "single-node-writer"
      attachment_mode = "file-system"
    }"""
    cluster.api.call("POST", "/v1/namespace/other", {"Name": "other"})
    jobs = {
        "default": job("fine", task("t", IDLE), group='disconnect { lost_after = "1h" }'),
        "other": job("stored", task("t", IDLE), group=csi),
    }
    for namespace, text in jobs.items():
        done = cluster.nomad("job", "run", "-detach", f"-namespace={namespace}", "-", stdin=text)
        assert done.returncode == 0, done.stderr
    (config := cluster.home / "node.hcl").write_text(
        'plugin "raw_exec" { config { enabled = true } }'
    )

    def validate(*flags):
        command = [*CORELET, "validate", "-from-cluster", *flags]
        done = subprocess.run(command, env=cluster.command_env(), capture_output=True, text=True)
        assert not done.stderr
        return done.returncode, done.stdout.splitlines()

    status, (_headings, *rows, _, total) = validate(f"-config={config}")
    assert (status, total) == (1, "1 of 2 jobs would run on this node.")
    assert {tuple(row.split()[:2]) for row in rows} == {("other", "stored")}
    assert "csi" in rows[0]
    assert validate(f"-config={config}", "-namespace=default")[0] == 0
    assert "cannot use the driver 'raw_exec': it is off" in validate("-namespace=default")[1][1]
    cluster.api.purge_jobs()


def test_a_production_configuration_starts_unedited_and_joins(cluster):
    (home := cluster.home / "worker-1").mkdir(mode=0o711)
    cluster.nodes.append(node := ProductionNode(home))
    node.start()
    stub = cluster.wait_node(node)
    attributes = cluster.api.get(f"/v1/node/{stub['ID']}")["Attributes"]
    assert attributes["unique.advertise.address"] == "10.77.0.5:5656"
    for address in ("127.0.0.1", "172.17.0.1", "10.77.0.5"):
        api = Api()
        api.address = f"http://{address}:5656"
        assert api.get("/v1/agent/health")["client"]["ok"]
        with pytest.raises(ApiError, match=r"HTTP 40[13]"):
            api.get("/v1/agent/self")

    network = 'network {\nport "web" {}\n}'
    script = f"echo $NOMAD_IP_web $NOMAD_TASK_DIR; {IDLE}"
    alloc = cluster.api.run(job("web", task("t", script), type="service", group=network))
    said = wait_until(lambda: cluster.api.logs(alloc["ID"], "t"), "the task's output").split()
    assert said == ["10.77.0.5", f"/srv/big/alloc/{alloc['ID']}/t/local"]
    assert node.stop() == 0  # It drains first.
    assert cluster.api.get(f"/v1/allocation/{alloc['ID']}")["ClientStatus"] == "complete"
    assert (home / "upper/opt/nomad/state/corelet/state.db").exists()
    assert "agent is ready" in (home / "upper/var/log/nomad/client.log").read_text()
