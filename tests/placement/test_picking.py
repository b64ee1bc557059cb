import pytest
from hypothesis import given
from hypothesis import strategies as st

from corelet.cgroupslib import CpuSet, Topology
from corelet.placement import pick_cpus


def machine(cores):
    groups = tuple(map(CpuSet.parse, cores.split()))
    return Topology(cpus=CpuSet.union(groups), cores=groups)


MACHINES = {
    "far siblings": machine("0,4 1,5 2,6 3,7"),
    "hybrid": machine("0-1 2-3 4 5 6"),
    "four threads with gaps": machine("0-3 88-91 92-95"),
}


@pytest.mark.parametrize(
    ("name", "free", "count", "picked"),
    [
        ("far siblings", "0-7", 0, ""),
        ("far siblings", "0-7", 4, "0-1,4-5"),
        ("far siblings", "0-7", 3, "0-1,4"),
        ("far siblings", "1-7", 2, "1,5"),
        ("far siblings", "0-6", 1, "3"),
        ("far siblings", "0-6", 3, "0,3-4"),
        ("far siblings", "0-3", 2, "0-1"),
        ("hybrid", "0-6", 2, "0-1"),
        ("hybrid", "0-6", 3, "0-1,4"),
        ("hybrid", "1-6", 4, "2-5"),
        ("hybrid", "0-2", 1, "2"),
        ("four threads with gaps", "1-3,88-93", 6, "88-93"),
    ],
)
def test_whole_cores_come_first_then_split_ones(name, free, count, picked):
    assert str(pick_cpus(MACHINES[name], CpuSet.parse(free), count)) == picked


def test_too_few_are_refused_and_offline_cpus_do_not_count():
    with pytest.raises(ValueError, match="cannot pick 3 cpus: 2 are free"):
        pick_cpus(MACHINES["hybrid"], CpuSet.parse("5-9"), 3)


@given(st.sampled_from(list(MACHINES.values())), st.data())
def test_a_pick_is_exact_and_splits_at_most_one_whole_core(topology, data):
    free = CpuSet.of(data.draw(st.sets(st.sampled_from(list(topology.cpus)))))
    count = data.draw(st.integers(0, len(free)))
    picked = pick_cpus(topology, free, count)
    assert picked <= free
    assert len(picked) == count
    split = [core for core in topology.cores if core <= free and core & picked and core - picked]
    assert len(split) <= 1
