"""Each check can fail: with a bug planted in the product, some schedule breaks its invariant."""

import attrs
import pytest

from corelet.cgroupslib import CpuAssignment, CpuSet, Ledger
from tests.simulation import run_id_fault, world
from tests.simulation.jobs import PINNING_DRIVER
from tests.simulation.scenario import Act, Scenario
from tests.simulation.schedule import run_schedule
from tests.simulation.test_scenarios import GROUP, JOB, TASK

_decide = Ledger.decide


def siblings_get_the_same_cpus(ledger, ask, pick):
    if isinstance(held := _decide(ledger, ask, pick), CpuAssignment):
        ids = list(held.all_cpus)
        cpus = {task: CpuSet.of(ids[: len(own)]) for task, own in held.cpus.items()}
        return attrs.evolve(held, cpus=cpus)
    return held


def lends_every_reserved_cpu(ledger, reserve):
    return reserve if ledger.lenders else CpuSet()


def names_of_all(tasks):
    return [task.name for task in tasks]


async def does_nothing(*_, **__):
    return []


async def finds_no_run(_):
    return False


async def answers_too_early(committer, txn):
    committer.commit_nowait(txn)


async def raises(*_):
    raise KeyError("oops")


# What is replaced, by what, the invariant that breaks, and a seed to begin the search at.
BUGS = [
    ("cgroupslib.Ledger.decide", siblings_get_the_same_cpus, world.TWO_OWNERS, 17),
    (
        "runtime.cores._affinity_only.AffinityOnlyTasks.repin_all",
        does_nothing,
        world.SHARED_ON_RESERVED,
        26,
    ),
    ("runtime.runners._run.Run.adopt", finds_no_run, world.RUNS_TWICE, 44),
    ("scheduler.actor._committer.Committer.commit", answers_too_early, world.JOB_LOST, 8),
    ("runtime.runners._lifecycle._is_prestart_done", lambda tasks: True, world.OUT_OF_ORDER, 3),
    ("runtime.runners._lifecycle._next_to_stop", names_of_all, world.OUT_OF_ORDER, 22),
    ("hooks.CpuPartitions.postrun", does_nothing, world.NOT_RELEASED, 0),
    ("hooks.Logs.prestart", raises, world.INTERNAL_ERROR, 0),
    ("scheduler.decisions._reconcile.needs_replacing", lambda *_: True, world.DISTURBED, 24),
    ("runtime.runners._alloc_runner.AllocRunner.update", lambda *_: None, world.OUTLIVES_JOB, 2),
    ("runtime.Orphans.hold_for", lambda *_: None, world.RUNS_TWICE, 134),
    ("runtime.runners._run.Run.interrupt", does_nothing, world.NOT_ASKED_TO_STOP, 30),
    ("cgroupslib.backends._former.FormerTrees.in_use", lambda _: [], world.SHARED_ON_RESERVED, 276),
]


@pytest.mark.parametrize(("where", "bug", "invariant", "seed"), BUGS, ids=[one[0] for one in BUGS])
def test_a_planted_bug_is_found(monkeypatch, where, bug, invariant, seed):
    monkeypatch.setattr(f"corelet.{where}", bug)
    assert is_broken(invariant, seed)


def test_run_ids_that_follow_the_order_of_the_tasks_are_found(monkeypatch):
    run_id_fault.plant(monkeypatch.setattr)
    assert is_broken(world.WRONG_TASK, 87)


def run_of(id_, **fields):
    group = attrs.evolve(
        GROUP, job_id=id_, name=id_, tasks=(attrs.evolve(TASK, name=id_, **fields),)
    )
    return attrs.evolve(JOB, id=id_, groups=(group,))


PINNED = {"driver": PINNING_DRIVER, "is_resizable": True}
LENDS_AND_RESIZES = Scenario(
    CpuSet.parse("0-5"),
    (
        Act(0, "run", run_of("lender", cores=2, joins_lending=True)),
        Act(1, "run", run_of("borrower", joins_lending=True)),
        Act(1, "run", run_of("shared")),
        Act(1, "run", run_of("pinned", cores=2, **PINNED)),
        Act(5, "resize", run_of("pinned", cores=1, memory_mb=64, **PINNED)),
    ),
)


@pytest.mark.parametrize(
    ("where", "bug", "invariant"),
    [
        ("cgroupslib.Ledger._lent", lends_every_reserved_cpu, world.BORROWS_UNLENT),
        ("runtime.cores._resizing.Resizes._move_owners", does_nothing, world.SHARED_ON_RESERVED),
        ("runtime.runners._run.Run.resize", does_nothing, world.JOB_LOST),
    ],
)
def test_a_bug_in_lending_or_resizing_is_found_at_once(monkeypatch, where, bug, invariant):
    monkeypatch.setattr("tests.simulation.schedule.draw_scenario", lambda _: LENDS_AND_RESIZES)
    assert run_schedule("0").violation is None
    monkeypatch.setattr(f"corelet.{where}", bug)
    assert run_schedule("0").violation.invariant == invariant


def is_broken(invariant, seed):
    found = (run_schedule(f"{one}:storm").violation for one in range(seed, seed + 300))
    return any(violation and violation.invariant == invariant for violation in found)
