"""The storm itself. $CORELET_TEST_SEED repeats the one that a failure names."""

import json
import os
import random
import sys

import pytest

from integration.chaos.jobs import CHURNED_DRIVERS
from integration.chaos.operator import OPERATIONS
from integration.chaos.storm import run_storm
from integration.support.guest import ENV
from integration.vm import run_in_vm
from tests.simulation import run_id_fault

pytestmark = pytest.mark.full

GUEST_KILLS, GUEST_TIMEOUT_S = 10, 2400
GUEST_OPERATIONS = ("reorder", "resize", "change-parent", "put-back-state")


@pytest.fixture
def seed():
    chosen = int(os.environ.get("CORELET_TEST_SEED") or random.SystemRandom().getrandbits(32))
    print(f"CORELET_TEST_SEED={chosen}")
    return chosen


def check(report, kills):
    assert not report["findings"], "\n".join([f"seed {report['seed']}", *report["findings"]])
    assert sum(report["kills"].values()) == kills
    assert set(report["kills"]) == {"agent", "keeper", "both", "engine", "plugin"}
    assert report["comparisons"] > 0


@pytest.mark.timeout(3600)
def test_two_hundred_kills(seed):
    report = run_storm(200, seed)
    check(report, 200)
    kinds = {f"{driver} {kind}" for driver in CHURNED_DRIVERS for kind in ("pinned", "shared")}
    assert set(report["jobs"]) == kinds and report["borrowings"] > 0
    assert set(report["operations"]) == set(OPERATIONS)


def test_run_ids_that_follow_the_order_of_the_tasks_are_found(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import runpy, sys\n"
        "if 'agent' in sys.orig_argv:\n"
        f"    runpy.run_path({run_id_fault.__file__!r})['plant']()\n"
    )
    operations = ["reorder", "restart-agent"]
    report = run_storm(0, 1, operations=operations, agent_env={"PYTHONPATH": str(tmp_path)})
    kinds = {finding.partition(":")[0] for finding in report["findings"]}
    assert kinds & {"disturbed task", "doubled task"}


@pytest.mark.vm
@pytest.mark.timeout(GUEST_TIMEOUT_S + 300)
def test_a_shorter_storm_on_v2_with_systemd(seed):
    command = [sys.executable, "-m", "integration.chaos.storm", str(GUEST_KILLS), str(seed)]
    command += ["--operations", *GUEST_OPERATIONS]
    shape = {"sockets": 1, "cores": 3, "threads": 1, "memory": "2G"}
    done = run_in_vm(
        [*command, "--slowness=5", "--engine-under=/run"],  # Its /tmp is itself an overlay.
        cgroup="v2",
        systemd=True,
        env=ENV | {"PATH": os.environ["PATH"]},
        timeout_s=GUEST_TIMEOUT_S,
        **shape,
    )
    print(done.stderr)
    assert done.stdout, f"the storm with seed {seed} came to no end"
    report = json.loads(done.stdout)
    check(report, GUEST_KILLS)
    assert set(report["operations"]) == set(GUEST_OPERATIONS)
    assert report["backend"] == "systemd"
