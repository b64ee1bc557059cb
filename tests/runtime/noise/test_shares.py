import random

import pytest

from corelet.cgroupslib import NO_CPUS, CpuSet
from corelet.runtime.noise._interrupts import Source, counts_between, parse_table
from corelet.runtime.noise._kernel import (
    CpuCounters,
    CpuUse,
    HostCounters,
    Thread,
    read_cpu_use,
    read_pressure,
)
from corelet.runtime.noise._meter import CpuTotals
from corelet.runtime.noise._shares import CpuTime, Interval, Owner, Sample, divide

DB = ("a", "db")


def percents(cpus, use, *, threads=None, borrowers=None, run_id="r"):
    """Of 100 seconds from zero, in which one owner had all these cpus."""

    def zero(counted):
        return counted and CpuUse(0, None if counted.by_cpu is None else {})

    owned = CpuSet.of(cpus)
    lent = owned if borrowers else NO_CPUS
    start = {cpu: CpuCounters(processes_s=end.processes_s and 0) for cpu, end in cpus.items()}
    first = Owner(cpus=owned, run_id="r", use=zero(use))
    last = Owner(cpus=owned, run_id=run_id, use=use, threads=threads or {})
    return divide(
        Sample(
            host=HostCounters(0, start), owners={DB: first}, lent=lent, borrowers=zero(borrowers)
        ),
        Sample(host=HostCounters(100, cpus), owners={DB: last}, lent=lent, borrowers=borrowers),
    ).percents()


def test_an_idle_owner_is_not_charged_for_a_busy_cpu():
    found = percents({0: CpuCounters(idle_s=2, interrupts_s=3, steal_s=4)}, CpuUse(0.2))
    assert found[0] == pytest.approx(CpuTime(0.2, 0, 90.8, 3, 4))


def test_where_all_processes_are_counted_the_rest_of_a_busy_cpu_is_interrupts():
    found = percents({0: CpuCounters(idle_s=70, processes_s=20)}, CpuUse(15, {0: 15}))
    assert found[0] == pytest.approx(CpuTime(owner=15, others=5, interrupts=10))


def test_an_interrupt_is_not_also_counted_for_the_process_that_it_hit():
    found = percents({0: CpuCounters(interrupts_s=40, processes_s=100)}, CpuUse(50, {0: 50}))
    assert found[0] == pytest.approx(CpuTime(owner=30, others=30, interrupts=40))


def test_on_cgroup_v2_the_threads_say_which_cpu_the_owner_used():
    cpus = {2: CpuCounters(), 3: CpuCounters()}
    found = percents(cpus, CpuUse(100), threads={7: Thread(pid=7, run_s=100, cpu=3)})
    assert found == {2: CpuTime(others=100), 3: CpuTime(owner=100)}


def test_a_thread_that_moved_or_ended_makes_no_intruder():
    cpus = {2: CpuCounters(idle_s=40), 3: CpuCounters(idle_s=70)}
    found = percents(cpus, CpuUse(90), threads={7: Thread(pid=7, run_s=80, cpu=3)})
    assert found == {2: CpuTime(owner=60), 3: CpuTime(owner=30)}


@pytest.mark.parametrize(
    ("borrowers", "theirs"),
    [(CpuUse(150, {0: 60, 1: 90}), 60), (CpuUse(150), 90), (CpuUse(25), 25)],
)
def test_borrowers_are_told_from_intruders(borrowers, theirs):
    found = percents({0: CpuCounters()}, CpuUse(10), borrowers=borrowers)
    assert found[0] == pytest.approx(CpuTime(owner=10, borrowers=theirs, others=90 - theirs))


def test_an_owner_that_cannot_be_seen_has_no_intruders():
    assert percents({0: CpuCounters(idle_s=20)}, None) == {0: CpuTime(owner=80)}


def test_an_interval_in_which_the_owner_restarted_is_left_out():
    assert percents({0: CpuCounters()}, CpuUse(1), run_id="next") == {}


def test_rounding_adds_up_to_no_intruder_and_hides_none():
    totals, chance, error, seen = CpuTotals(), random.Random(1), 0, []
    for _ in range(2000):
        before, error = error, chance.uniform(0, 0.01)
        totals.add(Interval(0.25, {0: CpuTime(others=error - before)}))
        seen.append(totals.seconds[0].others)
    assert seen == sorted(seen) and seen[-1] <= 0.01
    for others_s in -50, 10:
        totals.add(Interval(100, {0: CpuTime(others=others_s)}))
    assert totals.seconds[0].others == pytest.approx(10, abs=0.05)


def test_cgroup_v2s_files(tmp_path):
    (tmp_path / "cpu.stat").write_text("usage_usec 2500000\nuser_usec 1\n")
    lines = "some avg10=0.00 avg60=0.00 avg300=0.00 total=1500000\nfull avg10=0.00 total=7\n"
    (tmp_path / "io.pressure").write_text(lines)
    assert read_cpu_use([tmp_path / "gone", tmp_path]) == CpuUse(2.5)
    assert read_pressure([tmp_path]) == {"io": 1.5}


def test_interrupts_are_counted_by_cpu_with_one_offline_and_a_counter_that_wraps():
    def table(disk, timer):
        text = f"""    CPU0   CPU2
          36:   5   {disk}  PCI-MSIX-0000:00:02.0    1-edge      nvme0q1, eth0
         LOC:   9   {timer}  Local timer interrupts
         NMI:   1   1  Non-maskable interrupts
         ERR:   {timer}"""
        return dict(parse_table(text, is_soft=False))

    assert counts_between(table(2**32 - 1, 10), table(4, 30), 2) == {
        Source("device", "36", "nvme0q1, eth0"): 5,
        Source("cpu", "LOC", "Local timer interrupts"): 20,
    }
