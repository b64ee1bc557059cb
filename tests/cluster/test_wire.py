import base64

import attrs
import pytest

from corelet.cgroupslib import CpuSet, Topology
from corelet.cgroupslib._topology import NumaNode
from corelet.cluster.allocs._wire import AllocReader
from corelet.cluster.node._wire import describe_node, free_cores_meta
from corelet.model import DeviceInstance
from tests.cluster.scripted import NODE, wire_alloc

TWO_NODES = Topology(
    cpus=CpuSet.parse("0-7"),
    cores=tuple(CpuSet.of([cpu, cpu + 4]) for cpu in range(4)),
    nodes={0: NumaNode(cpus=CpuSet.parse("0-1,4-5")), 1: NumaNode(cpus=CpuSet.parse("2-3,6-7"))},
)


def read(wire):
    return AllocReader(lambda job: ()).read_all([wire])[0]


def test_the_servers_cores_are_only_a_count():
    resources = read(wire_alloc("a", cores=(6, 7))).alloc.resources["t"]
    assert (resources.cores, list(resources.cpus)) == (2, [])


def test_zero_is_a_value_and_a_whole_float_is_an_integer():
    fields = {"RestartPolicy": {"Attempts": 0}, "Config": {"a": [{"b": 100.0, "c": 0.5}]}}
    (task,) = read(wire_alloc("a", task=fields | {"Novel": False})).alloc.group.tasks
    assert task.restart_policy.attempts == 0
    assert repr(task.config) == "{'a': [{'b': 100, 'c': 0.5}]}"


def test_a_payload_is_unpacked_and_what_only_servers_read_is_left_to_them():
    wire = wire_alloc("a", slot=12, group={"Count": 50_000, "Consul": {"Cluster": "default"}})
    other_group = {"Name": "h", "Tasks": [{"Vault": {}}]}
    wire["Job"] |= {"Payload": "\x02\x04hi", "Dispatched": True, "Priority": 900}
    wire["Job"]["TaskGroups"].append(other_group)
    alloc = read(wire).alloc
    assert (base64.b64decode(alloc.job.payload), alloc.name) == (b"hi", "j.g[12]")


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"task": {"Kind": "x"}}, "task 't': cannot run a job with kind = 'x'"),
        ({"task": {"Novel": True}}, "the field 'Novel' in its Task"),
        ({"task": {"Name": ".."}}, "cannot name a task '..'"),
        ({"task": {"Meta": {"corelet_numa": "sideways"}}}, "'sideways' is unknown"),
        ({"task": {"KillTimeout": "soon"}}, "cannot read 'KillTimeout': write a whole number"),
        ({"ID": "../../etc"}, "not a UUID"),
        ({"Job": None}, "cannot read the allocation"),
        ({"TaskGroup": "gone"}, "cannot read the allocation"),
    ],
)
def test_a_refusal_names_its_cause(changes, why):
    placement = read(wire_alloc("a", **changes))
    assert placement.alloc is None
    assert why in placement.refusal


@pytest.mark.parametrize(
    ("free", "aligned", "whole"),
    [("0-7", 4, 4), ("0-3,6", 3, 2), ("0-3", 2, 0), ("0-1,4-5", 3, 2), ("3", 0, 0)],
)
def test_the_largest_free_aligned_set_leaves_a_cpu_for_share(free, aligned, whole):
    node = attrs.evolve(NODE, cpus=TWO_NODES.cpus, topology=TWO_NODES)
    assert free_cores_meta(node, CpuSet.parse(free)) == {
        "unique.corelet.free_aligned_cores": str(aligned),
        "unique.corelet.free_aligned_whole_cores": str(whole),
    }


def test_servers_see_ids_without_gaps_and_all_that_they_can_reserve_fits():
    node = attrs.evolve(NODE, cpus=CpuSet.parse("2-3,8-9"), reserved_cpu_mhz=400)
    cores = describe_node(node, node.cpus)["NodeResources"]["Processors"]["Topology"]["Cores"]
    assert [(one["ID"], one["Disable"]) for one in cores] == [(n, n == 3) for n in range(4)]
    assert sum(one["BaseSpeed"] for one in cores) == 3600


def test_a_devices_attributes_have_nomads_types():
    given = {"a": "80 GiB", "b": "1.5", "c": "true", "d": "3 apples"}
    node = attrs.evolve(NODE, devices=(DeviceInstance(id="x", group="v/t/m", attributes=given),))
    assert describe_node(node, node.cpus)["NodeResources"]["Devices"][0]["Attributes"] == {
        "a": {"Int": 80, "Unit": "GiB"},
        "b": {"Float": 1.5, "Unit": ""},
        "c": {"Bool": True},
        "d": {"String": "3 apples"},
    }
