"""The storm excuses a plugin's task only for the losses that the manual names."""

import time
from datetime import UTC, datetime

import attrs
import pytest

from integration.chaos.jobs import Event, judge
from integration.chaos.plugin_losses import with_ready_times
from integration.chaos.test_checks import GAP, PLAN, SOUND, STARTED, killed

UNKNOWN = {"events": [STARTED, Event("Terminated", 30, "Exit status unknown: ...", -1)]}
ZERO = {"events": [STARTED, Event("Terminated", 30, "Exit Code: 0", 0)]}
FAILURE = Event("Driver Failure", 9, "cannot start the task: the plugin ended before it answered")
CUT = {"events": [Event("Task Setup", 5), FAILURE], "log": [], "witness": []}


@pytest.mark.parametrize(
    ("changes", "kills", "found"),
    [
        (UNKNOWN, killed(19, "plugin"), []),
        (UNKNOWN, killed(12, "plugin"), ["lost exit code"]),
        (UNKNOWN, killed(19, "agent", "keeper"), ["lost exit code"]),
        (ZERO, killed(19, "plugin"), ["lost exit code"]),
        (GAP, killed(14, "agent", "keeper"), []),
        (GAP, killed(14, "keeper", "plugin"), ["lost line"]),
        (GAP, killed(14, "agent", "plugin"), ["lost line"]),
        (CUT, killed(8, "plugin"), []),
        (CUT, killed(2, "plugin"), ["lost task"]),
    ],
)
def test_what_is_excused(changes, kills, found):
    plan, outcome = attrs.evolve(PLAN, driver="podman"), attrs.evolve(SOUND, **changes)
    assert [one.partition(":")[0] for one in judge(plan, outcome, kills)[0]] == found


@pytest.mark.parametrize(("ready_s", "found"), [(15.5, []), (13, ["lost line"])])
def test_a_line_may_be_lost_only_until_a_slow_agent_is_ready(ready_s, found):
    booted_s = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    log = "".join(
        f"{datetime.fromtimestamp(booted_s + at_s, UTC).isoformat()} [INFO]  agent is ready\n"
        for at_s in (1, ready_s, 40)
    )
    kills = with_ready_times(killed(4, "agent", "keeper"), log)
    plan, outcome = attrs.evolve(PLAN, driver="podman"), attrs.evolve(SOUND, **GAP)
    assert [one.partition(":")[0] for one in judge(plan, outcome, kills)[0]] == found


@pytest.mark.parametrize(("ticks", "found"), [(0, []), (2, ["lost task"])])
def test_only_a_container_that_exits_at_once_may_be_lost_by_podman(ticks, found):
    message = "could not inspect container : cannot inspect container, status code: 500"
    events = [Event("Task Setup", 5), Event("Driver Failure", 9, message)]
    plan = attrs.evolve(PLAN, driver="podman", ticks=ticks)
    outcome = attrs.evolve(SOUND, **CUT | {"events": events})
    assert [one.partition(":")[0] for one in judge(plan, outcome, [])[0]] == found
