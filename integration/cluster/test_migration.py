"""A disk with `migrate = true` follows its allocation between corelet's nodes and Nomad's."""

import pytest

from integration.cluster.harness import open_cluster
from integration.support.agent import ApiError, wait_until

# Each run adds its node's name. The last line of a run is written only as it stops.
SCRIPT = """
B=/bin/busybox; cd /alloc/data
[ -e big ] || { $B head -c 3000000 /dev/urandom > big; $B md5sum big > sum; $B ln -s big link; }
$B md5sum -c sum && $B cmp big link && echo -n "$NODE " >> /local/trail
trap '$B sleep 2; echo -n "stopped " >> /local/trail; exit' INT TERM
while :; do $B sleep 0.1; done
"""
JOB = f"""
job "d" {{
  group "g" {{
    ephemeral_disk {{ migrate = true }}
    update {{ max_parallel = 0 }}
    task "t" {{
      driver = "exec"
      env {{ NODE = "${{node.unique.name}}" }}
      config {{
        command = "/bin/busybox"
        args    = ["sh", "-c", <<EOT\n{SCRIPT}EOT\n]
      }}
      resources {{ memory = 64 }}
    }}
  }}
}}"""


def wait_trail(cluster, text):
    """The allocation whose file comes to hold the text."""

    def find():
        try:
            alloc = cluster.api.allocs("d")[-1]
            with cluster.api.open(
                "GET", f"/v1/client/fs/cat/{alloc['ID']}?path=t/local/trail"
            ) as got:
                return got.read().decode() == text and alloc
        except (ApiError, IndexError):
            return None

    try:
        return wait_until(find, repr(text))
    except AssertionError as error:
        raise AssertionError(f"{error}: {cluster.api.allocs('d')[-1]['TaskStates']}") from None


def drain(cluster, member):
    node_id = cluster.wait_node(member)["ID"]
    wait_until(lambda: cluster.api.get(f"/v1/node/{node_id}")["HTTPAddr"], "the node's address")
    cluster.api.call("PUT", f"/v1/node/{node_id}/drain", {"DrainSpec": {"Deadline": -1}})


def events(cluster):
    states = cluster.api.allocs("d")[-1]["TaskStates"] or {"t": {"Events": []}}
    return " ".join(event["DisplayMessage"] for event in states["t"]["Events"] or ())


@pytest.mark.full
@pytest.mark.parametrize("is_secure", [True, False], ids=["ACLs and TLS", "open"])
def test_a_disk_goes_to_nomads_client_and_comes_back(is_secure):
    with open_cluster(acl=is_secure, tls=is_secure) as cluster:
        node = cluster.add_node()
        cluster.api.submit(JOB)
        first = wait_trail(cluster, "corelet1 ")
        with pytest.raises(ApiError, match="only the node of the allocation's successor"):
            node.get(f"/v1/client/allocation/{first['ID']}/snapshot")
        stock = cluster.add_stock_client()
        drain(cluster, node)
        wait_trail(cluster, "corelet1 stopped stock1 ")

        cluster.api.call("PUT", f"/v1/node/{first['NodeID']}/drain", {"MarkEligible": True})
        drain(cluster, stock)
        wait_until(lambda: "the previous allocation" in events(cluster), "the wait, or the copy")
        node.kill()
        node.start()
        wait_trail(cluster, "corelet1 stopped stock1 stopped corelet1 ")


@pytest.mark.full
def test_a_disk_on_a_node_that_is_down_is_given_up_with_an_event():
    with open_cluster(short_heartbeats=True) as cluster:
        node = cluster.add_node()
        cluster.api.submit(JOB)
        alloc = wait_trail(cluster, "corelet1 ")
        wait_until(lambda: cluster.api.get(f"/v1/node/{alloc['NodeID']}")["HTTPAddr"], "an address")
        node.close()
        cluster.add_node()
        wait_trail(cluster, "corelet2 ")
        # The file is read from the node, but the events come by its next report to the servers.
        wait_until(lambda: "Task started" in events(cluster), "the node's report")
        assert "on the node 'corelet1', which cannot be reached" in events(cluster)
