"""Kills the agent, the keeper, the Docker Engine and podman's plugin while jobs come and go.

    python -m integration.chaos.storm KILLS SEED

The seed fixes the jobs, the victims and the pauses. Where each kill lands is up to the kernel too.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import os
import random
import signal
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import attrs

from integration.chaos.churn import Churn, uptime_s
from integration.chaos.jobs import CHURNED_DRIVERS, DRIVERS, Kill, Plan
from integration.chaos.leftovers import count_descriptors, find_leftovers, remove_leftovers
from integration.chaos.observer import observing
from integration.chaos.operator import OPERATIONS, Operator
from integration.chaos.plugin_losses import restarts_by_the_agent, with_ready_times
from integration.support.agent import has_ended, open_agent, wait_until
from integration.support.counter import shells_of
from integration.support.engine import open_engine
from integration.support.podman import open_podman
from integration.support.running import PATIENCE_S
from tests.support import require

# Each act has its part of the kills, and its victims. A leak dies with its process, so the keeper
# lives through the first act and the agent through the second.
ACTS = (
    (0.2, ("agent", "agent", "engine", "plugin")),
    (0.2, ("keeper", "keeper", "engine")),
    (0.6, ("agent", "keeper", "both", "both", "engine", "plugin")),
)
_CONSENT_TO_HOST_PIDS = """
    plugin "docker" {
      config { allow_privileged = true }
    }
    plugin "exec" {
      config {
        allowed_modes { pid_mode = ["host"] }
      }
    }
"""
_ROOMY_DISK = "client { disk_total_mb = 100000 }\n"  # The guest's has room for four allocations.
_SHARED_LANES = 2
_TICK_S = 0.05
_LONGEST_CALM_S = 2.0
_LONGEST_OUTAGE_S = 0.7
_HASTE = 0.2  # How often a kill does not wait for the last victim to be back.


class Killer:
    def __init__(self, agent, engine, podman, rng, slowness):
        self._podman = podman
        self.kills = []
        self.strikes = collections.Counter()
        self._agent, self._engine, self._rng, self._slowness = agent, engine, rng, slowness
        self._engine_starter = ThreadPoolExecutor(1)
        self._engine_is_back = self._engine_starter.submit(lambda: None)

    def strike(self, victim):
        rng = self._rng
        if rng.random() > _HASTE:
            self._agent.wait_ready()
        time.sleep(rng.uniform(0, _LONGEST_CALM_S) * self._slowness)
        outage_s = rng.uniform(0, _LONGEST_OUTAGE_S) * self._slowness
        if victim == "engine":
            self._engine_is_back.result()
            at_s = uptime_s()
            self._engine.kill()
            self._engine_is_back = self._engine_starter.submit(self._revive_engine, at_s, outage_s)
        elif victim == "plugin":
            self._kill_plugin()
        else:
            self._kill_ours(["agent", "keeper"] if victim == "both" else [victim], outage_s)
        self.strikes[victim] += 1

    def wait_calm(self):
        self._engine_is_back.result()
        self._agent.wait_ready()

    def _kill_ours(self, victims, outage_s):
        agent = self._agent
        assert agent.is_running, "the agent ended by itself"
        pids = {"agent": agent.process.pid}
        if "keeper" in victims:
            pids["keeper"] = wait_until(self._live_keeper, "a keeper")
        self._rng.shuffle(victims)
        at_s = uptime_s()
        for victim in victims:
            os.kill(pids[victim], signal.SIGKILL)
        if "agent" in victims:
            agent.process.wait()
            time.sleep(outage_s)
            agent.spawn()
        self.kills += [Kill(victim, at_s, uptime_s(), self._slowness) for victim in victims]

    def _kill_plugin(self):
        """Also one that an agent has started only to describe it."""
        pids, at_s = set(wait_until(self._podman.plugin_pids, "a plugin")), uptime_s()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait_until(lambda: set(self._podman.plugin_pids()) - pids, "a new plugin")
        self.kills.append(Kill("plugin", at_s, uptime_s() + self._slowness, self._slowness))

    def _live_keeper(self):
        return next((pid for pid in self._agent.helpers("keeper") if not has_ended(pid)), None)

    def _revive_engine(self, at_s, outage_s):
        time.sleep(outage_s)
        self._engine.start(live_restore=True)
        self.kills.append(Kill("engine", at_s, uptime_s(), self._slowness))


@attrs.define
class Storm:
    seed: int
    churn: Churn
    killer: Killer

    def play(self, act, victims):
        churn = self.churn
        residents = [
            Plan(
                name=f"{churn.mark}-{act}-{driver}-resident",
                driver=driver,
                cores=0,
                ending="is stopped",
                ticks=0,
                exit_code=3,
            )
            for driver in CHURNED_DRIVERS
        ]
        name = f"{churn.mark}-{act}-borrower"
        residents.append(attrs.evolve(residents[act % len(DRIVERS)], name=name, joins_lending=True))
        for driver in CHURNED_DRIVERS:
            churn.agent.wait_driver(driver)
        for step in churn.submit, churn.wait_begun:
            for plan in residents:
                step(plan)
        pids = tuple(shells_of(plan.name)[0] for plan in residents)
        beside = {"neighbours": pids[:-1], "borrowers": pids[-1:]}
        # One owner more than there is room for, so that cpus pass straight from one to the next.
        owners = min(len(os.sched_getaffinity(0)), 4)
        is_over = threading.Event()

        def lane(number, cores):
            rng = random.Random(f"{self.seed} {act} {number}")
            for count in itertools.count():
                name = f"{churn.mark}-{act}-{number}-{count:04}"
                churn.see_through(Plan.draw(rng, name, cores=cores, **beside))
                if is_over.is_set():
                    return

        with ThreadPoolExecutor(owners + _SHARED_LANES) as pool:
            wants = [1] * owners + [0] * _SHARED_LANES
            lanes = [pool.submit(lane, *numbered) for numbered in enumerate(wants)]
            try:
                for victim in victims:
                    self.killer.strike(victim)
            finally:
                is_over.set()
                self.killer.wait_calm()
            for one in lanes:
                one.result()
        for plan in residents:
            churn.finish(plan)


def draw_victims(rng, kills):
    """For each act."""
    ends = [round(kills * part) for part in itertools.accumulate(part for part, _ in ACTS)]
    for (start, end), (_, victims) in zip(itertools.pairwise([0, *ends]), ACTS, strict=True):
        yield _deal(rng, victims, end - start)


def _deal(rng, deck, count):
    """Like cards, so that even a short storm has every kind."""
    return [*itertools.chain(*(rng.sample(deck, len(deck)) for _ in range(count)))][:count]


def run_storm(kills, seed, *, operations=None, slowness=1.0, engine_under="/tmp", agent_env=None):
    """The report. `slowness` stretches every pause, for an emulated machine.

    After the kills come the `operations`, one for every four kills unless they are named, each with
    a kill of its own.
    """
    require(len(os.sched_getaffinity(0)) > 1, "an owner and its neighbours need two cpus")
    require("CORELET_TEST_DOCKER_HOST" not in os.environ, "cannot kill a borrowed engine")
    mark, rng, findings = f"chaos{uuid.uuid4().hex[:6]}", random.Random(seed), []
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(open_engine(under=engine_under, live_restore=True))
        stack.callback(engine.remove_forgotten_containers)
        podman = stack.enter_context(open_podman(under=engine_under))
        config = _ROOMY_DISK + _CONSENT_TO_HOST_PIDS + podman.config()
        agent = stack.enter_context(
            open_agent(docker_host=engine.host, config=config, env=agent_env)
        )
        agent.wait_driver("podman")
        when_new = count_descriptors(agent)
        churn = Churn(agent, mark, _TICK_S * slowness)
        killer = Killer(agent, engine, podman, rng, slowness)
        leftovers = functools.partial(find_leftovers, agent, engine, mark, when_new)
        with observing(mark, 0.01 * slowness) as seen:
            for act, victims in enumerate(list(draw_victims(rng, kills))):
                if victims:
                    Storm(seed, churn, killer).play(act, victims)
                    findings += _settle(leftovers)
            if operations is None:
                operations = _deal(rng, list(OPERATIONS), kills // 4)
            operator = Operator(agent, Killer(agent, engine, podman, rng, slowness), rng, mark)
            if operations:
                victims = _deal(rng, ACTS[-1][1], len(operations))
                findings += operator.work(zip(operations, victims, strict=True)) or _settle(
                    leftovers
                )
        for at_s in restarts_by_the_agent(agent.log):
            killer.kills.append(Kill("plugin", at_s, at_s + 3 * slowness, slowness))
        verdicts, excused = churn.verdicts(with_ready_times(killer.kills, agent.log))
        churned = {plan.name for plan, _ in churn.finished}
        findings += verdicts + seen["findings"] + _doubles(seen["tasks"], churned) + _crashes(agent)
        report = {
            "seed": seed,
            "findings": findings,
            "excused": excused,
            "kills": killer.strikes,
            "operations": operator.done,
            "jobs": collections.Counter(
                f"{plan.driver} {'pinned' if plan.cores else 'shared'}"
                for plan, _ in churn.finished
            ),
            "containers that the engine forgot": len(engine.forgotten_containers()),
            "stopped containers left in podman": len(podman.containers()),
            "lines": sum(len(outcome.witness) for _, outcome in churn.finished),
            "sweeps": seen["sweeps"],
            "comparisons": seen["comparisons"],
            "borrowings": seen["borrowings"],
            "backend": agent.log.partition("backend=")[2].split()[0],
        }
        # Here, since closing the agent has checks of its own that may raise.
        print(json.dumps(report, indent=2), *killer.kills * bool(findings), sep="\n")
        if findings:
            remove_leftovers(agent, engine)
    return report


def _settle(find):
    with contextlib.suppress(AssertionError):
        wait_until(lambda: time.sleep(0.2) or not find(), timeout_s=PATIENCE_S / 2)
    return find()


def _doubles(tasks, churned):
    jobs = collections.Counter(job for task in tasks if (job := task.partition("/")[0]) in churned)
    return [f"doubled task: {job} ran in {n} allocations" for job, n in jobs.items() if n > 1]


def _crashes(agent):
    keepers = (agent.data_dir / "corelet/keeper/keeper.log").read_text()
    agents = "".join(agent.log.partition("Traceback")[1:])
    return [f"crash: {text[:3000]}" for text in (keepers, agents) if text]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kills", type=int)
    parser.add_argument("seed", type=int)
    parser.add_argument("--operations", nargs="*", choices=OPERATIONS, metavar="NAME")
    parser.add_argument("--slowness", type=float, default=1)
    parser.add_argument("--engine-under", default="/tmp", metavar="DIR")
    with contextlib.redirect_stdout(sys.stderr):
        result = run_storm(**vars(parser.parse_args()))
    print(json.dumps(result))
    sys.exit(bool(result["findings"]))
