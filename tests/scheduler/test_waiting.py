"""Many waiting jobs cost nothing until one of them may fit."""

import pytest

from corelet.scheduler.actor._waiting import ALL_TRIED_UP_TO
from corelet.scheduler.writes import _evaluate
from tests.scheduler.harness import Site

ELSEWHERE = [{"LTarget": "${meta.rack}", "Operand": "=", "RTarget": "x"}]


@pytest.fixture
def tried(monkeypatch):
    """The jobs that were evaluated with no request."""
    ids, evaluate = [], _evaluate.evaluate

    def record(txn, uid):
        ids.append(txn.jobs[uid].id)
        return evaluate(txn, uid)

    monkeypatch.setattr(_evaluate, "evaluate", record)
    return ids


async def test_only_the_jobs_that_may_fit_are_tried(autojump_clock, tried):
    async with Site().running() as site:
        room = site.node.memory_mb - site.node.reserved_memory_mb
        await site.run("large", memory=room - 100, Type="batch")
        await site.run("small", memory=100, Type="batch")
        for number in range(ALL_TRIED_UP_TO):
            await site.run(f"huge{number}", memory=room + 1)
        await site.run("elsewhere", Constraints=ELSEWHERE)
        await site.run("next", memory=room)
        tried.clear()
        await site.end("small")
        assert tried == ["small"]
        await site.end("large")
        assert (sorted(tried), site.states("next")) == (["large", "next", "small"], ["run/pending"])

        await site.run("huge0", memory=room)  # What it needs is worked out afresh.
        await site.stop("next")
        await site.end("next")
        assert site.states("huge0") == ["run/pending"]


async def test_a_job_that_evicts_is_tried_once_its_victims_would_be_enough(autojump_clock, tried):
    async with Site().running(preempting=frozenset({"service"})) as site:
        room = site.node.memory_mb - site.node.reserved_memory_mb
        await site.run("victim", memory=room - 200, Priority=40)
        await site.run("first", memory=100, Type="batch", Priority=41)
        await site.run("second", memory=100, Type="batch", Priority=41)
        for number in range(ALL_TRIED_UP_TO):
            await site.run(f"humble{number}", memory=room, Priority=49)
        await site.run("urgent", memory=room, Priority=50)
        tried.clear()
        await site.end("first")
        assert tried == ["first"]
        await site.end("second")
        assert sorted(tried) == ["first", "second", "urgent"]
        assert site.states("victim") == ["evict/pending"]
