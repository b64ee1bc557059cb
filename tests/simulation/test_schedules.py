"""The invariants hold under every schedule, and a schedule can be replayed."""

import subprocess
import sys

import pytest

from tests.simulation.schedule import run_schedule
from tests.support import REPOSITORY


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.simulation", *arguments]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_sample():
    assert "60 schedules, 0 failed" in simulate("--count=60", "--stride=8")


@pytest.mark.parametrize("name", ["1627:storm", "6942:storm", "7360:storm", "7877:storm"])
def test_a_schedule_that_changes_the_state_or_the_parent_at_an_awkward_moment(name):
    simulate(name)


def test_a_sibling_that_fails_on_a_full_disk_lets_no_finished_task_run_again():
    simulate("2449:storm")


def test_main_tasks_wait_for_a_prestart_task_that_ended_before_its_restart():
    simulate("148:crash@121")


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_ten_thousand_schedules():
    assert "10000 schedules, 0 failed" in simulate("--count=10000")


@pytest.mark.full
@pytest.mark.timeout(600)
def test_another_process_runs_the_same_schedules_step_for_step():
    first, second = (simulate("--count=150", "--stride=16").splitlines()[0] for _ in range(2))
    assert "digest" in first and first == second


def test_a_crash_comes_at_its_crossing_after_the_same_steps_as_with_none():
    calm, crashed = run_schedule("3").trace, run_schedule("3:crash@12").trace
    at = next(index for index, (_, what) in enumerate(crashed) if what.startswith("CRASH"))
    assert at >= 12 and crashed[:at] == calm[:at]
    assert crashed[at] == (calm[at][0], f"CRASH at: {calm[at][1]}")
