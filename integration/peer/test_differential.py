"""The same operator actions on Nomad and on corelet. $CORELET_TEST_SEED plays one other seed."""

import os
import re

import pytest

from integration.peer.differential.comparison import AT_ONCE, play_all
from integration.peer.differential.excuses import EXCUSES, PARTINGS
from tests.support import REPOSITORY

# An update that changes only a task's environment leaves the old process running.
ENV_IN_PLACE = {
    "corelet.scheduler.decisions._updates._replacing_fields": (
        "from corelet.scheduler.decisions import _updates; _updates._IN_PLACE_FOR_TASK.add('env')"
    )
}


def test_the_manual_lists_exactly_the_differences_that_are_excused():
    manual = (REPOSITORY / "docs/scheduler.md").read_text()
    section = manual.partition("\n## Differences from Nomad\n")[2].partition("\n## ")[0]
    assert set(re.findall(r"(?m)^\| (.+?) \|", section)) == {"Case", *EXCUSES, *PARTINGS}


@pytest.mark.full
@pytest.mark.timeout(900)
def test_both_settle_alike():
    seed = os.environ.get("CORELET_TEST_SEED")
    reports = play_all([int(seed)] if seed else range(2 * AT_ONCE))
    if failed := [str(report) for report in reports if report.differences]:
        pytest.fail("\n".join(failed), pytrace=False)


@pytest.mark.full
def test_a_planted_fault_is_found():
    [report] = play_all([106], actions=2, faults=ENV_IN_PLACE)  # A run, and a new release.
    assert report.differences["alloc", "a[0]#0", "processes"] == ([], ["0"])
    assert "`python -m integration.peer.differential 106`" in str(report)
    assert "2. Run(" in str(report)
