import itertools
import statistics
import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corelet.cgroupslib import CpuSet, Topology
from corelet.model import CpuOption
from corelet.placement import PickError, pick_cpus
from tests.placement.machines import topology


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
        ("hybrid", "0-6", 2, "4-5"),
        ("hybrid", "0-6", 4, "0-1,4-5"),  # The third small core would leave half of a large one.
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
def test_a_pick_is_exact_and_splits_at_most_one_whole_core(shape, data):
    free = CpuSet.of(data.draw(st.sets(st.sampled_from(list(shape.cpus)))))
    count = data.draw(st.integers(0, len(free)))
    picked = pick_cpus(shape, free, count)
    assert picked <= free
    assert len(picked) == count
    split = [core for core in shape.cores if core <= free and core & picked and core - picked]
    assert len(split) <= 1


@given(st.sampled_from([*MACHINES.values(), topology(4, 2, sockets=2)]), st.data())
def test_every_option_picks_the_count_from_the_free(shape, data):
    free = CpuSet.of(data.draw(st.sets(st.sampled_from(list(shape.cpus)))))
    count = data.draw(st.integers(0, len(free)))
    options = data.draw(st.sets(st.sampled_from(typing.get_args(CpuOption)), max_size=2))
    options -= {"spread-cores"} if len(options) > 1 else set()
    hint = data.draw(st.none() | st.sets(st.sampled_from(list(shape.nodes) or [0]), min_size=1))
    sums = {0}
    for core in shape.cores:
        sums |= {total + len(core) for total in sums if core <= free}
    if "whole-cores" in options and count not in sums:
        with pytest.raises(PickError):
            pick_cpus(shape, free, count, options, hint)
        return
    picked = pick_cpus(shape, free, count, options, hint)
    assert (len(picked), picked - free) == (count, CpuSet())
    if "whole-cores" in options:
        assert all(core <= picked for core in shape.cores if core & picked)


def test_spreading_over_cores_parts_siblings_that_are_numbered_in_a_row():
    shape = topology(1, 4)
    assert str(pick_cpus(shape, shape.cpus, 5, ["spread-cores"])) == "0-2,4,6"


@given(st.lists(st.integers(4, 8), min_size=5, max_size=5), st.integers(9, 12))
def test_spreading_leaves_the_nodes_as_even_as_any_choice_would(spare, count):
    shape = topology(5, 8, 1)
    free = CpuSet.of(node * 8 + cpu for node, amount in enumerate(spare) for cpu in range(amount))
    picked = pick_cpus(shape, free, count, ["spread-numa"])
    taken = [len(picked & node.cpus) for node in shape.nodes.values()]
    parts = [amount for amount in taken if amount]
    if max(parts) - min(parts) > 1:
        assert min(parts) == count // len(parts)
    spreads = [
        statistics.pvariance(left)
        for order in set(itertools.permutations(taken))
        if min(left := [have - take for have, take in zip(spare, order, strict=True)]) >= 0
    ]
    assert statistics.pvariance([a - b for a, b in zip(spare, taken, strict=True)]) == min(spreads)
