"""What a seed draws: a machine, some jobs, and what the operator does with them."""

import functools
import random

import attrs

from corelet.model import job_from_wire

S = 10**9
DRIVER, LOOSE_DRIVER = "scripted", "loose"  # The second cannot enter cgroups, and pins its tasks.
_HELPERS = [
    ("prestart", False),
    ("prestart", True),
    ("poststart", False),
    ("poststart", True),
    ("poststop", False),
]


@attrs.frozen(kw_only=True)
class TaskPlan:
    name: str
    hook: str = "main"
    sidecar: bool = False
    leader: bool = False
    finishes: bool  # It is meant to run once, to its end.
    cores: int
    driver: str
    script: dict
    shutdown_delay_s: int

    def wire(self, edition):
        return {
            "Name": self.name,
            "Driver": self.driver,
            "Config": self.script,
            "Env": {"EDITION": str(edition)},
            "Leader": self.leader,
            "Lifecycle": {"Hook": self.hook, "Sidecar": self.sidecar}
            if self.hook != "main"
            else None,
            "Resources": {"Cores": self.cores} if self.cores else {"CPU": 10},
            "KillTimeout": 2 * S,
            "ShutdownDelay": self.shutdown_delay_s * S,
        }


@attrs.frozen(kw_only=True, slots=False)
class JobPlan:
    id: str
    edition: int = 0  # In the tasks' environment, so a new one replaces them.
    is_batch: bool
    priority: int
    count: int
    tasks: tuple[TaskPlan, ...]
    restarts: int
    rollout: str  # "none", "rolling" or "canary".
    has_service: bool
    shutdown_delay_s: int

    def task(self, name):
        return next(one for one in self.tasks if one.name == name)

    @property
    def most_cores(self):
        return sum(one.cores for one in self.tasks) * (self.count + (self.rollout == "canary"))

    @property
    def shares(self):
        return not all(one.cores for one in self.tasks)

    @functools.cached_property
    def job(self):
        group = {
            "Name": "g",
            "Count": self.count,
            "Tasks": [one.wire(self.edition) for one in self.tasks],
            "ShutdownDelay": self.shutdown_delay_s * S,
            "RestartPolicy": {"Attempts": self.restarts, "Delay": S, "Mode": "fail"},
            "ReschedulePolicy": {
                "Unlimited": True,
                "Attempts": 0,
                "Interval": 0,
                "Delay": 5 * S,
                "DelayFunction": "constant",
            },
        }
        if self.has_service:
            group["Services"] = [{"Name": self.id, "Provider": "nomad"}]
        if not self.is_batch:
            group["Update"] = {
                "MaxParallel": int(self.rollout != "none"),
                "Canary": int(self.rollout == "canary"),
                "AutoPromote": self.rollout == "canary",
                "MinHealthyTime": S,
            }
        kind = "batch" if self.is_batch else "service"
        return job_from_wire(
            {"ID": self.id, "Type": kind, "Priority": self.priority, "TaskGroups": [group]}
        )


@attrs.frozen
class Act:
    after_s: float
    verb: str
    plan: JobPlan  # The job that it is done to, as it is from then on.


@attrs.frozen
class Scenario:
    cpus: int
    acts: tuple[Act, ...]

    def plan(self, job_id, edition):
        plans = (act.plan for act in self.acts)
        return next(one for one in plans if (one.id, one.edition) == (job_id, edition))

    def has_room_for(self, job_ids):
        return _cpus_for([act.plan for act in self.acts if act.plan.id in job_ids]) <= self.cpus


def _cpus_for(plans):
    """Enough for all the jobs, at the worst moment of any update."""
    cores = 0
    for id_ in {plan.id for plan in plans}:
        own = [plan for plan in plans if plan.id == id_]
        widest = max(own, key=lambda plan: sum(one.cores for one in plan.tasks))
        cores += attrs.evolve(widest, count=max(plan.count for plan in own)).most_cores
    return cores + any(plan.shares for plan in plans)


@functools.lru_cache(1)
def draw_scenario(seed):
    rng = random.Random(f"scenario {seed}")
    drivers = [DRIVER, LOOSE_DRIVER, LOOSE_DRIVER] if rng.random() < 0.3 else [DRIVER]
    latest = {id_: _draw_job(rng, id_, drivers) for id_ in "abc"[: rng.choice([1, 1, 2, 2, 2, 3])]}
    acts = [Act(_draw_pause(rng), "run", plan) for plan in latest.values()]
    for _ in range(rng.choice([0, 0, 1, 1, 2, 3])):
        plan = rng.choice(list(latest.values()))
        verb = rng.choice(
            ["update", "update", "scale", "stop", "purge", "stop-alloc", "restart", "kill", "gc"]
        )
        if verb == "scale" and not plan.is_batch:
            verb, plan = "run", attrs.evolve(plan, count=3 - plan.count)
        elif verb in ("update", "scale"):
            first = attrs.evolve(plan.tasks[0], cores=rng.choice([0, 1, 2]))
            plan = attrs.evolve(plan, edition=plan.edition + 1, tasks=(first, *plan.tasks[1:]))
            verb = "run"
        latest[plan.id] = plan
        acts.append(Act(_draw_pause(rng), verb, plan))
    plans = [act.plan for act in acts]
    least = max(_cpus_for([one for one in plans if one.id == id_]) for id_ in latest)
    return Scenario(rng.choice([least, least + 1, _cpus_for(plans)]), tuple(acts))


def _draw_pause(rng):
    return rng.choice([0, 0.002, 0.3, 1, 1, 3])


def _draw_job(rng, id_, drivers):
    is_batch = rng.random() < 0.4
    is_pinned = rng.random() < (0.55 if id_ == "a" else 0.85)  # Owners mostly find tasks running.

    def draw_task(name, finishes, **role):
        script = {"stop_for": rng.choice([0, 0.5]), "ignores_stop": rng.random() < 0.1}
        script |= {"prepare_for": rng.choice([0, 0, 0.4]), "start_for": rng.choice([0, 0, 0.2])}
        if finishes:
            script |= {"run_for": rng.choice([0.1, 1, 2]), "exit_codes": [0]}
            if rng.random() < 0.15:
                script["exit_codes"] = [1, 0]
        return TaskPlan(
            name=f"{id_}-{name}",
            finishes=finishes,
            cores=rng.choice([0, 0, 1, 1, 1, 2]) if is_pinned else 0,
            driver=rng.choice(drivers),
            script=script,
            shutdown_delay_s=int(rng.random() < 0.1),
            **role,
        )

    tasks = [draw_task("main", is_batch, leader=rng.random() < 0.2)]
    if rng.random() < 0.15:
        tasks.append(draw_task("second", is_batch))
    for hook, sidecar in rng.sample(_HELPERS, rng.choice([0, 0, 0, 1, 1, 2])):
        name = hook + "-sidecar" * sidecar
        tasks.append(draw_task(name, not sidecar, hook=hook, sidecar=sidecar))
    return JobPlan(
        id=id_,
        is_batch=is_batch,
        priority=rng.choice([20, 50, 80]),
        count=rng.choice([1, 1, 1, 1, 2]) if len(tasks) < 3 else 1,
        tasks=tuple(tasks),
        restarts=rng.choice([0, 2]),
        rollout="none" if is_batch else rng.choice(["none", "none", "rolling", "canary"]),
        has_service=rng.random() < 0.2,
        shutdown_delay_s=int(rng.random() < 0.15),
    )
