"""What docs/nomad-plugins.md allows a plugin's task to lose, and when."""

import re
import time
from datetime import datetime

import attrs

CALLED_OFF = "restarting a plugin, to call off a start that an earlier agent asked for"
_CUT_BY = {
    "cannot start the task: the plugin ended before it answered": "plugin",
    "the agent or the plugin ended while the task was starting": "agent",
}
_NEW_AGENT_S = 6  # From its spawn until it has adopted a task, in units of a kill's reach.


def restarts_by_the_agent(log):
    """The moments, since the boot, at which the agent itself killed the plugin."""
    return _moments(CALLED_OFF, log)


def with_ready_times(kills, log):
    """A loaded or emulated machine may take longer to start an agent than any guess."""
    ready = _moments("agent is ready", log)
    return [
        attrs.evolve(kill, ready_at_s=next((one for one in ready if one >= kill.back_at_s), 0))
        for kill in kills
    ]


def _moments(text, log):
    booted_s = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    stamps = re.findall(rf"^(\S+) .*{text}", log, re.M)
    return [datetime.fromisoformat(stamp).timestamp() - booted_s for stamp in stamps]


def is_start_cut(before, event, kills):
    """Whether a `Driver Failure` is that of a start in which the agent or the plugin died."""
    return any(
        kill.victim == _CUT_BY.get(event.message) and before.at_s <= kill.back_at_s
        for kill in kills
        if kill.at_s <= event.at_s
    )


def is_lost_by_podman(event):
    """Whether a `Driver Failure` is that of a container that ended as podman was inspecting it."""
    return (
        "could not inspect container : cannot inspect container, status code: 500" in event.message
    )


def was_unwatched(end_s, event, outcome, kills):
    """Whether the plugin that watched a task died before it could say how the task had ended."""
    began_s = max((at_s for at_s in outcome.moments("begin") if at_s <= end_s), default=end_s)
    # With no handle, no later plugin can take the task over.
    has_no_handle = any(
        kill.victim == "agent" and abs(kill.at_s - began_s) <= 3 * kill.reach_s for kill in kills
    )
    return any(
        kill.victim == "plugin"
        and kill.at_s <= event.at_s
        and (began_s if has_no_handle else end_s) <= when_adopted(kill, kills)
        for kill in kills
    )


def had_no_reader(written_s, kills):
    """Whether a line was written after both holders of its FIFO had died, and before adoption."""
    return any(
        kill.victim == "keeper"
        and _outage(kill, kills)
        and kill.at_s - kill.reach_s <= written_s <= when_adopted(kill, kills)
        for kill in kills
    )


def _outage(kill, kills):
    """The kills of the agent that kept it from replacing the victim, one after another."""
    found, until_s = [], kill.back_at_s + kill.reach_s
    for other in sorted(kills, key=lambda one: one.at_s):
        back_s = max(
            other.back_at_s + _NEW_AGENT_S * other.reach_s, other.ready_at_s + other.reach_s
        )
        if other.victim == "agent" and other.at_s <= until_s and kill.at_s <= back_s:
            found.append(back_s)
            until_s = max(until_s, back_s)
    return found


def when_adopted(kill, kills):
    return max([kill.back_at_s + kill.reach_s, *_outage(kill, kills)])
