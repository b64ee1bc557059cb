import attrs

from corelet.placement import cpu_request_of
from tests.model.jobs import group, job, task
from tests.placement.placing import NODE, labels, place_all


def asking(id, cores=1, **meta):
    meta = {f"corelet_{key}": value for key, value in meta.items()}
    return job(group(task("t", Meta=meta, Resources={"Cores": cores})), ID=id)


def test_huge_pages_are_counted_by_size():
    wanted = ("5x2MB", "4x2MB", "3x2MB", "1x1GB", "1x64KB")
    jobs = [asking(f"j{index}", huge_pages=text) for index, text in enumerate(wanted)]
    results = place_all(*jobs, huge_pages={"2MB": 8, "1GB": 1})
    assert [hasattr(result, "label") for result in results] == [False, True, False, False, True]
    assert "3 of 8 are free" in results[1].message
    assert "counts none of that size" in results[4].message


def test_a_priority_above_the_operators_is_not_placed():
    jobs = asking("a", realtime="fifo:50"), asking("b", realtime="fifo:51")
    assert labels(*jobs, max_realtime_priority=50) == [None, "real-time priority"]


def test_the_agent_keeps_a_cpu_beside_a_real_time_task():
    assert labels(asking("a"), asking("b", 7)) == [None, None]
    jobs = asking("a", realtime="rr:1"), asking("b", 7), asking("c", 6)
    realtime, refused, rest = place_all(*jobs, max_realtime_priority=1)
    assert "so that the agent keeps a cpu" in refused.message
    node = attrs.evolve(NODE, max_realtime_priority=1)
    assert [cpu_request_of(alloc, node).has_shared for alloc in (realtime, rest)] == [True, False]
