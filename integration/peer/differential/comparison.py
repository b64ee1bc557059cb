"""Plays seeds on a pair of agents, and compares them after each action."""

import contextlib
import functools
import json
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs

from integration.peer import nomad_agent
from integration.peer.differential.actions import Run, first_run, next_action
from integration.peer.differential.excuses import Case, excuse_for, parting_in
from integration.peer.differential.side import Side
from integration.peer.differential.view import NO_JOB
from integration.support.agent import open_agent, wait_until
from integration.support.planting import plant
from integration.support.running import PATIENCE_S

ACTIONS = 12  # Of one seed.
AT_ONCE = 12  # Seeds.
_COLLECTS_AFTER_S = 280  # Nomad drops ended deployments five minutes after it starts.
# Nomad takes some steps with nothing to show that they are due. So a difference must last.
_PARTING_LASTS_S, _DIFFERENCE_LASTS_S = 4, PATIENCE_S / 4


@attrs.define
class Report:
    seed: int
    story: list = attrs.Factory(list)  # Each action, and what came of it.
    actions: Counter = attrs.Factory(Counter)
    excused: Counter = attrs.Factory(Counter)
    differences: dict = attrs.Factory(dict)  # Nomad's value and corelet's, by path.

    def __str__(self):
        found = (
            f"  {' '.join(map(str, path))}: Nomad has {theirs!r}, corelet has {ours!r}"
            for path, (theirs, ours) in self.differences.items()
        )
        replay = f"python -m integration.peer.differential {self.seed}"
        return "\n".join([f"seed {self.seed} (replay it with `{replay}`)", *self.story, *found])


@contextlib.contextmanager
def _open_pair(faults):
    """Nomad and corelet, each with a folder for its tasks' rolls. `faults` go to `plant`."""
    with (
        tempfile.TemporaryDirectory(prefix="differential") as home,
        open_agent(start=False) as corelet,
    ):
        if faults:
            plant(corelet, faults)
        corelet.spawn()
        with nomad_agent(Path(home), client=True) as nomad:
            corelet.wait_ready()
            try:
                yield [(api, Path(tempfile.mkdtemp(dir=home))) for api in (nomad, corelet)]
            finally:
                wait_until(lambda: _collect(nomad, Path(home)), "Nomad to unmount its allocations")


def _collect(nomad, home):
    for route in ("system", "client"):
        with contextlib.suppress(json.JSONDecodeError):  # The reply is empty.
            nomad.call("PUT", f"/v1/{route}/gc")
    return not any(home.glob("data/alloc/*"))


def play_all(seeds, actions=ACTIONS, faults=None):
    """Gives a report for each seed, on as many pairs of agents as that takes."""
    left = list(seeds)
    while left:
        with _open_pair(faults) as pair, contextlib.ExitStack() as stack:
            pool = ThreadPoolExecutor(AT_ONCE)
            stack.callback(pool.shutdown, cancel_futures=True)
            play = functools.partial(_play_in_time, pair, actions, time.monotonic())
            for report in filter(None, pool.map(play, tuple(left))):
                left.remove(report.seed)
                yield report


def _play_in_time(pair, actions, opened_at, seed):
    """Gives None if the seed needs a new pair."""
    began_s = time.monotonic() - opened_at
    if began_s > _COLLECTS_AFTER_S / 2:
        return None
    report = _play(pair, seed, actions)
    is_late = time.monotonic() - opened_at > _COLLECTS_AFTER_S
    is_first = began_s < 1  # It would do no better on a new pair.
    return None if report.differences and is_late and not is_first else report


def _play(pair, seed, actions):
    """Stops at the first difference that has no excuse."""
    rng, report = random.Random(seed), Report(seed)
    while not report.differences and report.actions.total() < actions:
        with _open_job(pair, f"seed-{seed}-{report.actions.total()}", report) as job:
            is_same = job.do(first_run(rng))
            while is_same and report.actions.total() < actions:
                is_same = job.do(next_action(rng, job.file, job.view))
    return report


@contextlib.contextmanager
def _open_job(pair, job_id, report):
    with contextlib.ExitStack() as stack:
        sides = [Side(api, job_id, folder) for api, folder in pair]
        for side in sides:
            stack.callback(side.purge)
        try:
            yield _Job(sides, report)
        except Exception as error:
            raise AssertionError(str(report)) from error


class _Job:
    """One job on both agents."""

    def __init__(self, sides, report):
        self._sides, self._report = sides, report
        self._excused = {}  # History stays in the views, and so do its differences.
        self.file = None  # The last that was run.
        self.view = NO_JOB  # corelet's.

    def do(self, action):
        """Gives whether the two are still alike enough to go on."""
        report = self._report
        refusals = [side.act(action) for side in self._sides]
        report.actions[type(action).__name__] += 1
        report.story.append(f"{report.actions.total():3}. {action}")
        for name, words in zip(("Nomad", "corelet"), refusals, strict=True):
            report.story += [f"     {name} refused: {words}"] if words else []
        case, differences = self._settle(action, refusals)
        excuses = {path: excuse_for(case, path) for path in differences}
        if not all(excuses.values()):
            if parting := parting_in(case):
                report.excused[parting] += 1
                report.story.append(f"     They part, so a new job follows. {parting}")
            else:
                report.differences = {p: differences[p] for p in excuses if not excuses[p]}
            return False
        report.excused.update(set(excuses.values()))
        self._excused |= differences
        self.view = case.ours
        if isinstance(action, Run) and not any(refusals):
            self.file = action.file
        return True

    def _settle(self, action, refusals):
        """Waits until the two are at rest and agree, or until it is plain that they will not."""
        last, began = None, time.monotonic()
        while time.monotonic() - began < 3 * PATIENCE_S:
            views = [side.wait_at_rest() for side in reversed(self._sides)]
            case, now = Case(action, *refusals, self.view, *reversed(views)), time.monotonic()
            differences = {
                path: pair for path, pair in case.differences() if self._excused.get(path) != pair
            }
            if case.theirs.is_busy or case.ours.is_busy:
                return case, differences | {("stuck",): (case.theirs.is_busy, case.ours.is_busy)}
            if case != last:
                last, since = case, now
            elif all(excuse_for(case, path) for path in differences) or now - since > (
                _PARTING_LASTS_S if parting_in(case) else _DIFFERENCE_LASTS_S
            ):
                return case, differences
        raise AssertionError(f"they keep changing: {differences}")
