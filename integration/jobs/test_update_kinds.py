"""Which changes replace an allocation, by our rules and by a real Nomad's plan."""

import copy

import pytest

from corelet.model import job_from_wire
from corelet.scheduler.decisions._updates import needs_replacing
from integration.cluster.harness import open_cluster
from integration.support.consul import open_consul
from tests.model.jobs import S, group, job, task

_VAULT = """
vault {
  enabled = true
  address = "http://127.0.0.1:1"
  default_identity { aud = ["vault.io"] }
}
"""
_FINDS_CONSUL = """
client {
  options = { "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,vault" }
}
"""
_CHECK = {"Name": "c", "Type": "script", "Command": "x", "Interval": 9 * S, "Timeout": S}
_SLEEP = {"Driver": "raw_exec", "Config": {"command": "/bin/sleep", "args": ["600"]}}
BASE = job(
    group(
        task(
            **_SLEEP,
            Vault={"Role": "r"},
            Identities=[{"Name": "x", "Audience": ["a"]}],
            Secrets=[{"Name": "s", "Provider": "nomad", "Path": "a"}],
            Actions=[{"Name": "a", "Command": "c"}],
            Services=[{"Name": "s", "Checks": [_CHECK]}],
        ),
        # It never ends, so the main task never asks for Vault, which is not there.
        task("first", **_SLEEP, Lifecycle={"Hook": "prestart"}),
        Scaling={"Max": 3},
        # It takes the place of the constraint that Nomad would add.
        Constraints=[{"LTarget": "${attr.vault.version}", "Operand": "is_not_set"}],
    )
)
T, SERVICE = ("Tasks", 0), ("Tasks", 0, "Services", 0)
# A path in the group, its new value, and whether that replaces the allocation.
CHANGES = [
    ((*T, "Vault"), None, True),
    ((*T, "Vault", "Role"), "other", True),
    ((*T, "Vault", "Env"), False, True),
    ((*T, "Vault", "DisableFile"), True, True),
    ((*T, "Vault", "ChangeMode"), "noop", True),
    ((*T, "Vault", "AllowTokenExpiration"), True, True),
    ((*T, "Vault", "Policies"), ["p"], False),
    (("Consul",), {}, False),
    (("Consul",), {"Namespace": "default"}, False),
    ((*T, "Consul"), {}, False),
    ((*T, "Identity"), {"Env": True}, True),
    ((*T, "Identities", 0, "TTL"), 3600 * S, True),
    ((*T, "Identities", 0, "Audience"), ["b"], True),
    ((*T, "Secrets", 0, "Path"), "b", True),
    ((*T, "Actions", 0, "Command"), "d", False),
    ((*T, "Actions"), None, False),
    ((*T, "ScalingPolicies"), [{"Type": "vertical_cpu"}], False),
    (("Scaling", "Policy"), {"cooldown": "1m"}, False),
    ((*SERVICE, "Identity"), {"Audience": ["consul.io"]}, False),
    ((*SERVICE, "AddressMode"), "driver", False),
    ((*SERVICE, "Weights"), {"Passing": 5}, False),
    ((*SERVICE, "EnableTagOverride"), True, False),
    ((*SERVICE, "TaggedAddresses"), {"wan": "192.0.2.1"}, False),
    ((*SERVICE, "Checks", 0, "Command"), "y", False),
]
each_change = pytest.mark.parametrize(("path", "value", "replaces"), CHANGES, ids=str)


def changed(path, value):
    new = copy.deepcopy(BASE)
    block = new["TaskGroups"][0]
    for step in path[:-1]:
        block = block[step]
    block[path[-1]] = value
    return new


@pytest.fixture(scope="module")
def nomad():
    with open_consul() as consul, open_cluster(server_config=_VAULT) as cluster:
        cluster.add_stock_client(config=consul.block() + _FINDS_CONSUL + _VAULT)
        cluster.api.call("PUT", "/v1/jobs", {"Job": BASE})
        cluster.api.wait_alloc("j")
        yield cluster.api


@each_change
def test_ours(path, value, replaces):
    old, new = job_from_wire(BASE), job_from_wire(changed(path, value))
    assert old != new
    assert needs_replacing(old, new, "g") == replaces


@pytest.mark.full
@each_change
def test_nomads(nomad, path, value, replaces):
    plan = nomad.call("PUT", "/v1/job/j/plan", {"Job": changed(path, value), "Diff": True})
    counts = plan["Annotations"]["DesiredTGUpdates"]["g"]
    assert (counts["DestructiveUpdate"], counts["InPlaceUpdate"]) == (replaces, not replaces)
