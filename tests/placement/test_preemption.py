import copy
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corelet.model import Allocation
from tests.model.jobs import group, job, ports
from tests.placement.machines import asking, holding, in_turn, node_of, put, seat, topology

TWO = node_of(topology())
SINGLE = "single-numa-node"


@pytest.mark.parametrize(
    ("held", "wish", "victims"),
    [
        pytest.param({"0-1": 20}, {"cores": 4}, [], id="nobody goes if there is room"),
        pytest.param({"0-3": 20, "4-5": 20, "6-7": 20}, {"cores": 4}, ["0-3"], id="the fewest"),
        pytest.param({"0-3": 20, "4-5": 20, "6-7": 20}, {"cores": 2}, ["4-5"], id="the smallest"),
        pytest.param({"0-3": 30, "4-5": 20, "6-7": 20}, {"cores": 4}, ["4-5", "6-7"], id="lowest"),
        pytest.param({"0": 10, "1-7": 30}, {"cores": 3}, ["1-7"], id="the needless are spared"),
        pytest.param({"0-3": 71, "4-7": 70}, {"cores": 4}, ["4-7"], id="a gap of ten"),
        pytest.param({"0-5": 75, "6-7": 20}, {"cores": 3}, None, id="it would not help"),
        pytest.param(
            {"0": 20, "1": 20, "4-6": 20}, {"cores": 4, "policy": SINGLE}, ["4-6"], id="aligned"
        ),
        pytest.param(
            {"0": 90, "1-3": 20, "4": 90, "5-7": 20},
            {"cores": 4, "policy": SINGLE},
            None,
            id="no node can be cleared",
        ),
        pytest.param(
            {"0,2": 90, "1,3": 10, "4": 20, "5": 20, "6": 90, "7": 10},
            {"cores": 2, "options": "whole-cores"},
            ["4", "5"],
            id="a whole core",
        ),
    ],
)
def test_victims_for_cores(held, wish, victims):
    others = [holding(cpus, cpus, priority) for cpus, priority in held.items()]
    result = put(asking("j", priority=80, **wish), TWO, others, preempt=True)
    if victims is None:
        assert "Preemption would not help: at priority 80" in result.message
    else:
        assert sorted(result.preempts) == victims


def test_nobody_goes_unless_preemption_is_on():
    assert put(asking("j", 1, priority=80), TWO, [holding("a", "0-7")]).label == "cores"


def test_a_job_never_evicts_itself():
    assert put(asking("a", 1, priority=80), TWO, [holding("a", "0-7")], preempt=True).label


def test_share_gets_a_cpu_back_or_is_cleared():
    *_, shared = in_turn(TWO, asking("all", 8, priority=20), asking("web", 0, priority=80))
    assert shared.preempts == ("all",)
    low = [asking(name, 0, priority=20) for name in "ab"]
    *_, greedy = in_turn(TWO, *low, asking("all", 8, priority=80))
    assert sorted(greedy.preempts) == ["a", "b"]


def test_the_cpu_that_the_host_keeps_is_counted():
    node = node_of(topology(), attributes={"corelet.isolation": "host"})
    others = [holding("a", "0-2"), holding("b", "3-5", 90)]
    assert put(asking("j", 2, priority=80), node, others, preempt=True).preempts == ("a",)


def test_memory_on_one_node_is_preempted_for():
    def bound(name, priority):
        return asking(name, 1, priority=priority, policy=SINGLE, MemoryMB=3000)

    *_, urgent = in_turn(TWO, bound("a", 30), bound("b", 20), bound("c", 80))
    assert (urgent.preempts, seat(urgent)) == (("b",), ("4", "1"))


def test_a_victim_for_memory_spares_one_for_cores():
    others = [holding("small", "0-3", 10), holding("large", "4-7", 20, MemoryMB=9000)]
    node = node_of(topology(), memory_mb=10_000)
    alloc = put(asking("j", 4, priority=80, MemoryMB=5000), node, others, preempt=True)
    assert alloc.preempts == ("large",)


def test_ports_and_bandwidth():
    def web(name, priority, static=(), mbits=0):
        networks = [ports(static)[0] | {"MBits": mbits}]
        return job(group(Networks=networks), ID=name, Priority=priority)

    _, _, port, refused, wide = in_turn(
        TWO,
        web("a", 20, [("http", 80)]),
        web("b", 20, mbits=700),
        web("c", 80, [("http", 80)]),
        web("d", 25, mbits=400),
        web("e", 80, mbits=400),
    )
    assert (port.preempts, wide.preempts) == (("a",), ("b",))
    assert "cannot fit 400 Mbit/s: 300 of 1000 are free" in refused.message


@given(
    st.lists(st.integers(0, 6), min_size=12, max_size=12),
    st.lists(st.sampled_from([10, 20, 30, 75]), min_size=7, max_size=7),
    st.integers(1, 8),
    st.sampled_from(["none", "restricted", SINGLE]),
    st.sampled_from(["", "whole-cores"]),
)
def test_victims_suffice_and_none_is_needless(owners, priorities, cores, policy, options):
    node = node_of(topology(3))
    others = [
        holding(str(one), ",".join(str(c) for c in range(12) if owners[c] == one), priorities[one])
        for one in set(owners) - {0}
    ]
    data = asking("j", cores, priority=80, policy=policy, options=options)
    before = copy.deepcopy((node, others))
    result = put(data, node, others, preempt=True)
    assert (node, others) == before

    def fits(gone):
        return isinstance(put(data, node, [o for o in others if o.id not in gone]), Allocation)

    eligible = {one.id: one.job.priority for one in others if one.job.priority <= 70}
    assert isinstance(result, Allocation) == fits(eligible)
    if not isinstance(result, Allocation):
        return
    victims = set(result.preempts)
    assert victims <= eligible.keys()
    assert fits(victims)
    assert not any(one.usage.cpus & result.usage.cpus for one in others if one.id not in victims)
    assert not any(fits(victims - {one}) for one in victims)
    if victims:
        ceiling = max(map(eligible.get, victims))
        assert not fits([one for one in eligible if eligible[one] < ceiling])
        under = [one for one in eligible if eligible[one] <= ceiling]
        assert not any(map(fits, itertools.combinations(under, len(victims) - 1)))
