import attrs
import pytest
import trio

from corelet import hooks
from corelet.drivers import DriverError
from tests.runtime.cores.test_affinity_only import Outsider
from tests.runtime.harness import alloc, inline, task

LIVE = {"corelet_resize": "live"}
DB = alloc(task("db", cores=2), meta=LIVE)


def resized(old, **sizes):
    """Each size is a count of cores, or the fields of `TaskResources` that change."""
    sizes = {name: {"cores": new} if isinstance(new, int) else new for name, new in sizes.items()}
    held = {name: attrs.evolve(was, **sizes.get(name, {})) for name, was in old.resources.items()}
    tasks = tuple(
        attrs.evolve(one, resources=attrs.evolve(one.resources, cores=held[one.name].cores))
        for one in old.group.tasks
    )
    job = attrs.evolve(old.job, task_groups=(attrs.evolve(old.group, tasks=tasks),))
    return attrs.evolve(old, job=job, resources=held, resizes=old.resizes + 1)


def steps(machine, run_id):
    """Each distinct state of the kernel, as the run's cpus and those of `share`."""
    seen = [
        (str(runs[run_id].reserved), str(split.share)) for split, runs in machine.kernel.applied
    ]
    machine.kernel.applied.clear()
    return list(dict.fromkeys(seen))


async def test_neighbours_leave_before_growth_and_a_shrink_narrows_first(machine, autojump_clock):
    async with machine.agent():
        await machine.run(DB)
        run_id = machine.run_id("db")
        machine.kernel.applied.clear()
        await machine.run(grown := resized(DB, db=3))
        assert steps(machine, run_id) == [("0-1", "2-3"), ("0-1", "3"), ("0-2", "3")]
        await machine.run(resized(grown, db=1))
        assert steps(machine, run_id) == [("0-2", "3"), ("0", "3"), ("0", "1-3")]
        assert len(machine.calls("start")) == 1
        assert (machine.cpus(), machine.statuses["a"].resizes_done) == ({"db": "0"}, 2)
        assert "Resized to cpus 0-2 and 10 MB of memory" in machine.messages("db")


async def test_an_audit_between_its_steps_finds_nothing_to_repair(machine, autojump_clock):
    async def audit_until(resizes):
        while machine.statuses["a"].resizes_done < resizes:
            await machine.cores.audit()

    async with machine.agent():
        await machine.run(latest := DB)
        for cores in 3, 1:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(audit_until, latest.resizes + 1)
                await machine.run(latest := resized(latest, db=cores))
        assert machine.cores.counts().drifts == 0


async def test_two_tasks_trade_cpus_on_a_full_machine(machine, autojump_clock):
    both = alloc(task("x", cores=1), task("y", cores=3), meta=LIVE)
    async with machine.agent():
        await machine.run(both)
        await machine.run(resized(both, x=3, y=1))
        assert machine.cpus() == {"x": "0,2-3", "y": "1"}


async def test_one_that_cannot_fit_changes_nothing_until_it_can(machine, autojump_clock):
    async with machine.agent():
        await machine.run(DB, alloc(task("web"), id="b"))
        await machine.run(resized(DB, db={"cores": 4, "memory_mb": 99}), seconds=100)
        assert machine.messages("db").count("Waiting to resize: cannot reserve 2 more") == 1
        assert machine.split() == ("0-1", "2-3") and machine.statuses["a"].resizes_done == 0
        assert machine.kernel.written_limits[machine.run_id("db")].memory_mb == 10
        await machine.stop("b", seconds=30)
        assert machine.split() == ("0-3", "") and machine.statuses["a"].resizes_done == 1


async def test_memory_is_not_set_below_what_is_in_use(machine, autojump_clock):
    machine.kernel.used_mb = 8
    async with machine.agent():
        await machine.run(DB)
        await machine.run(resized(DB, db={"cores": 1, "memory_mb": 5}), seconds=100)
        assert "to 5 MB of memory while it uses 8 MB" in machine.messages("db")
        run_id = machine.run_id("db")
        assert (machine.kernel.written_limits[run_id].memory_mb, machine.cpus()["db"]) == (
            10,
            "0-1",
        )
        machine.store.commit()
    async with machine.agent():
        await machine.pass_time(20)
        assert machine.kernel.limits[run_id].memory_mb == 10  # What the audit enforces.
        machine.kernel.used_mb = 4
        await machine.pass_time(40)
        assert machine.kernel.written_limits[run_id].memory_mb == 5 and machine.cpus()["db"] == "0"
        assert machine.kernel.limits[run_id].memory_mb == 5


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize("flushes", range(1, 6))
async def test_a_crash_at_any_save_leaves_one_size_or_the_other(
    machine, autojump_clock, cores, flushes
):
    def crashing(flush):
        async def crash_or_flush():
            if not next(left, None):
                await trio.sleep_forever()
            await flush()

        return crash_or_flush

    left, stores = iter(range(1, flushes)), (machine.store, machine.inventory)
    async with machine.agent():
        await machine.run(DB)
        for store in stores:
            store.commit()
            store.flush = crashing(store.flush)
        await machine.run(resized(DB, db=cores))
    for store in stores:
        store.staged = {}
        del store.flush
    async with machine.agent():
        await machine.pass_time(1)
        assert len(machine.kernel.split.reserve) == cores and len(machine.calls("start")) == 1
        assert machine.cores.statistics().assignments["a"].decision is not None
    sizes = {len(run.reserved) for _, runs in machine.kernel.applied for run in runs.values()}
    assert sizes == {2, cores}


async def test_growth_is_undone_if_a_pinned_neighbour_cannot_be_moved(machine, autojump_clock):
    async with machine.agent():
        await machine.run(DB)
        machine.driver = Outsider(machine.world)
        machine.driver.pins = []
        await machine.run(alloc(task("web"), id="b"))
        machine.driver.is_stuck = True
        await machine.run(resized(DB, db=3), seconds=0.5)
        assert machine.split() == ("0-1", "2-3") and "the engine is paused" in machine.messages(
            "db"
        )
        assert {
            len(run.reserved) for _, runs in machine.kernel.applied for run in runs.values()
        } == {0, 2}


async def test_a_pinned_owner_keeps_its_cpus_until_its_driver_has_moved_it(machine, autojump_clock):
    machine.driver = Outsider(machine.world)
    machine.driver.pins = []
    async with machine.agent():
        await machine.run(DB)
        machine.driver.is_stuck = True
        await machine.run(resized(DB, db=1), seconds=20)
        assert machine.split() == ("0-1", "2-3")
        machine.driver.is_stuck = False
        await machine.pass_time(20)
        assert machine.split() == ("0", "1-3") and machine.driver.pins[-1][2] == "0"


async def test_the_driver_is_asked_until_it_has_the_new_limits(machine, autojump_clock):
    told = []

    async def resize(run):
        told.append(run.limits.memory_mb)
        if len(told) < 3:
            raise DriverError("the engine is away")

    machine.driver.resize = resize
    async with machine.agent():
        await machine.run(DB)
        await machine.run(resized(DB, db={"memory_mb": 20}), seconds=100)
        assert told == [20, 20, 20] and machine.statuses["a"].resizes_done == 1


@pytest.fixture
def size_file(machine, tmp_path, monkeypatch):
    def use(**options):
        files = hooks.SizeFiles(**options)
        machine.alloc_hooks, machine.task_hooks = [files], [files.for_tasks()]
        return tmp_path / "a/db/local/corelet-size.env"

    monkeypatch.setattr(trio.to_thread, "run_sync", inline)
    machine.allocs_dir = tmp_path
    (tmp_path / "a").mkdir()
    return use


async def test_the_task_is_told_once_and_again_if_a_crash_lost_the_signal(
    machine, size_file, autojump_clock
):
    async def signal(run, number):
        signals.append((number.name, path.read_text().split()[0]))
        if len(signals) == 2:
            await trio.sleep_forever()

    path, signals, machine.driver.signal = size_file(), [], signal
    first = alloc(task("db", cores=2), meta=LIVE | {"corelet_resize_signal": "SIGHUP"})
    async with machine.agent():
        await machine.run(first)
        assert "NOMAD_CPU_CORES=0-1\n" in path.read_text()
        await machine.run(second := resized(first, db={"cores": 3, "memory_mb": 20}))
        assert "NOMAD_MEMORY_LIMIT=20\n" in path.read_text()
        await machine.run(resized(second, db=1))
    for _ in range(2):
        machine.store.commit()
        size_file()
        async with machine.agent():
            await machine.pass_time(5)
    assert signals == [("SIGHUP", f"NOMAD_CPU_CORES={cpus}") for cpus in ("0-2", "0", "0")]


async def test_in_a_cluster_an_event_says_that_the_key_has_no_effect(
    machine, size_file, autojump_clock
):
    size_file(is_joined=True)
    async with machine.agent():
        await machine.run(DB)
        assert "corelet_resize has no effect in a cluster" in machine.messages("db")
