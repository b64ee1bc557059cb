"""A client that sees jobs through, one after another, whether or not there is an agent."""

import collections
import contextlib
import http.client
import time
from datetime import datetime

import attrs

from integration.chaos.jobs import Event, Outcome, judge
from integration.support.agent import ApiError
from integration.support.running import PATIENCE_S

_JOB_PATIENCE_S = 3 * PATIENCE_S


def uptime_s():
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@attrs.define
class Churn:
    agent: object
    mark: str
    tick_s: float
    finished: list = attrs.Factory(list)  # Of plans, each with its outcome.
    findings: list = attrs.Factory(list)

    def see_through(self, plan):
        with self._noting(plan):
            self.submit(plan)
            if plan.ending == "is stopped":
                self.wait_begun(plan)
                time.sleep(plan.ticks * self.tick_s)
            self.finish(plan)

    def submit(self, plan):
        def attempt():
            # To submit a job again is to ask for another run, so first see if it was taken.
            known = self.agent.get(f"/v1/jobs?prefix={plan.name}")
            return known or self.agent.submit(plan.hcl(self.mark, self.tick_s))

        self._persist(attempt, "it to be accepted")

    def wait_begun(self, plan):
        def has_begun():
            allocs = self.agent.allocs(plan.name)
            return allocs and (self._read(allocs[0], "witness") or _is_over(allocs[0]))

        try:
            self._persist(has_begun, "it to begin")
        except TimeoutError as error:
            evaluations = self.agent.get(f"/v1/job/{plan.name}/evaluations")
            tasks = [alloc["TaskStates"] for alloc in self.agent.allocs(plan.name)]
            error.add_note(f"{plan.name} has {tasks or evaluations}")
            raise

    def finish(self, plan):
        path = f"/v1/job/{plan.name}"
        with self._noting(plan):
            if plan.ending == "is stopped":
                self._persist(lambda: self.agent.call("DELETE", path), "the stop")
            self.finished.append((plan, self._persist(lambda: self._outcome(plan), "its end")))
            self._persist(lambda: self._purge(plan), "the purge")

    def verdicts(self, kills):
        findings, excused = list(self.findings), collections.Counter()
        for plan, outcome in self.finished:
            found, allowed = judge(plan, outcome, kills)
            excused.update(allowed)
            if found:
                events = [f"{event.at_s:.2f} {event.message}" for event in outcome.events]
                span = outcome.witness[:1] + outcome.witness[-1:]
                findings.append(
                    f"{'; '.join(found[:4] + found[4:][-1:])}: {plan}, {span}, {events}"
                )
        return findings, excused

    def _outcome(self, plan):
        allocs = self.agent.allocs(plan.name)
        if not (allocs and all(map(_is_over, allocs))):
            return None
        alloc = allocs[0]
        booted_s = time.time() - uptime_s()
        state = alloc["TaskStates"]["main"]
        finished_s = datetime.fromisoformat(state["FinishedAt"]).timestamp() - booted_s
        return Outcome(
            allocations=len(allocs),
            events=[
                Event(
                    one["Type"],
                    one["Time"] / 1e9 - booted_s,
                    one["DisplayMessage"],
                    one["ExitCode"],
                )
                for one in state["Events"]
            ]
            + [Event("Finished", finished_s)],
            log=self._read(alloc, "logs/main.stdout.0"),
            witness=self._read(alloc, "witness"),
            edges=self._read(alloc, "edges"),
        )

    def _purge(self, plan):
        if self.agent.get(f"/v1/jobs?prefix={plan.name}"):
            self.agent.call("DELETE", f"/v1/job/{plan.name}?purge=true")
        return True

    def _read(self, alloc, name):
        path = self.agent.data_dir / "alloc" / alloc["ID"] / "alloc" / name
        return path.read_text().splitlines() if path.exists() else []

    def _persist(self, attempt, what):
        deadline = time.monotonic() + _JOB_PATIENCE_S
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError, http.client.HTTPException, ValueError):
                if result := attempt():
                    return result
            time.sleep(4 * self.tick_s)
        raise TimeoutError(f"waited {_JOB_PATIENCE_S:g}s for {what}")

    @contextlib.contextmanager
    def _noting(self, plan):
        try:
            yield
        except (ApiError, TimeoutError) as error:
            allocs = "no agent answers"
            with contextlib.suppress(ApiError, OSError, http.client.HTTPException):
                allocs = self.agent.allocs(plan.name)
            self.findings.append(f"lost task: {error}: {plan}, {allocs}")


def _is_over(alloc):
    return alloc["ClientStatus"] in ("complete", "failed")
