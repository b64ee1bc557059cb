"""What a seed draws: a machine, some jobs, and what the operator does with them."""

import functools
import random

import attrs

from corelet.cgroupslib import CpuSet
from tests.simulation.jobs import (
    DRIVER,
    PINNING_DRIVER,
    ROLLOUTS,
    GroupPlan,
    JobPlan,
    TaskPlan,
    edit_in_place,
    reorder,
    resize,
)

_HELPERS = [
    ("prestart", False),
    ("prestart", True),
    ("poststart", False),
    ("poststart", True),
    ("poststop", False),
]
# These leave the job as it is written.
_ORDERS = ("stop", "purge", "stop-alloc", "restart", "restart-task", "kill", "gc")
_CHANGES = ("update", "update", "edit", "edit", "reorder", "reorder", "regroup", "scale", "revert")
SUBMISSIONS = ("run", "resize", *_CHANGES)
# The agent is down for these.
HOST_VERBS = ("restart-agent", "change-cpus", "change-parent", "put-back-state", "lose-state")
VERBS = (*SUBMISSIONS, *_ORDERS, *HOST_VERBS, "promote", "fail-deployment", "back-up-state")


@attrs.frozen
class Act:
    after_s: float
    verb: str
    plan: JobPlan | None = None  # The job that it is done to, as it is from then on.
    pick: int = 0  # Which of the running tasks, where the verb needs one.
    cpus: CpuSet | None = None  # Those that are usable from then on.

    def __str__(self):
        return f"{self.verb} {self.plan.id if self.plan else self.cpus or ''}".strip()


@attrs.frozen(slots=False)
class Scenario:
    cpus: CpuSet  # Those that are usable at first.
    acts: tuple[Act, ...]

    @functools.cached_property
    def plans(self):
        return [act.plan for act in self.acts if act.plan]

    @functools.cached_property
    def groups(self):
        return [group for plan in self.plans for group in plan.groups]

    @functools.cached_property
    def cpu_sets(self):
        return [self.cpus, *(act.cpus for act in self.acts if act.cpus)]

    def group(self, name, edition):
        return next(one for one in self.groups if (one.name, one.edition) == (name, edition))

    def sizes_of(self, group, task):
        """Each count of cores that the task is asked to have, in that edition."""
        alike = (
            one for one in self.groups if (one.name, one.edition) == (group.name, group.edition)
        )
        return {one.task(task.name).cores for one in alike}

    def has_canaries(self, name):
        return any(one.has_canary for one in self.groups if one.name == name)

    def has_room_for(self, job_ids, cpus):
        return _cpus_for([plan for plan in self.plans if plan.id in job_ids]) <= len(cpus)


def _cpus_for(plans):
    """Enough for all the jobs, at the worst moment of any update."""
    groups, cores = [group for plan in plans for group in plan.groups], 0
    for name in {group.name for group in groups}:
        own = [group for group in groups if group.name == name]
        count = max(one.count for one in own) + any(one.has_canary for one in own)
        tasks = [task for group in own for task in group.tasks]
        # Tasks that trade cores hold both sizes for a while.
        live = {task.name for task in tasks if task.is_resizable}
        most = sum(max(task.cores for task in tasks if task.name == name) for name in live)
        fixed = (sum(task.cores for task in one.tasks if not task.is_resizable) for one in own)
        cores += count * (most + max(fixed))
    return cores + any(not task.cores for group in groups for task in group.tasks)


@functools.lru_cache(1)
def draw_scenario(seed):
    return _Drawing(seed).scenario()


class _Drawing:
    def __init__(self, seed):
        self._rng = rng = random.Random(f"scenario {seed}")
        # A seed's last digit says which part of its tasks lend or borrow, and are resized.
        self._cores_rng = random.Random(f"cores {seed}")
        self._lending, self._resizing = 0.7 * (seed[-1] in "389"), 0.8 * (seed[-1] in "489")
        self._drivers = [DRIVER, PINNING_DRIVER, PINNING_DRIVER] if rng.random() < 0.3 else [DRIVER]
        self._acts = []
        self._versions = {}  # By job, oldest first.
        self._editions = 0

    def scenario(self):
        rng = self._rng
        for id_ in "abc"[: rng.choice([1, 1, 2, 2, 2, 3])]:
            self._add("run", self._job(id_))
        self._resizes()
        if rng.random() < 0.25:
            self._wrong_records()
        else:
            self._everyday_acts(rng.choice([0, 1, 1, 2, 3, 5]))
        plans = [act.plan for act in self._acts if act.plan]
        least = max(_cpus_for([one for one in plans if one.id == id_]) for id_ in self._versions)
        first = cpus = CpuSet.of(range(rng.choice([least, least + 1, _cpus_for(plans)])))
        for at, act in enumerate(self._acts):
            if act.verb == "change-cpus":
                cpus = self._other_cpus(cpus)
                self._acts[at] = attrs.evolve(act, cpus=cpus)
        return Scenario(first, tuple(self._acts))

    def _add(self, verb, plan=None):
        pause_s = self._rng.choice([0, 0.002, 0.3, 1, 1, 3])
        self._acts.append(Act(pause_s, verb, plan, pick=self._rng.randrange(12)))
        if verb in SUBMISSIONS:
            self._versions.setdefault(plan.id, []).append(plan)

    def _everyday_acts(self, count):
        rng = self._rng
        for _ in range(count):
            plan = rng.choice(list(self._versions.values()))[-1]
            verb = rng.choice([*_ORDERS, *_CHANGES, "restart-agent", "change-cpus"])
            if verb in HOST_VERBS:
                self._add(verb)
            elif verb in _ORDERS:
                self._add(verb, plan)
            else:
                self._add(verb, plan := getattr(self, f"_{verb}")(plan))
                self._follow_up(plan)
        self._resizes()

    def _resizes(self):
        rng = self._cores_rng
        for _ in range(rng.choice([0, 1, 1, 2])):
            plan = rng.choice(list(self._versions.values()))[-1]
            if (resized := resize(plan, rng, most_cores=3)) != plan:
                self._acts.append(Act(rng.choice([0, 0.002, 0.3, 1, 3]), "resize", resized))
                self._versions[plan.id].append(resized)

    def _follow_up(self, plan):
        """What an update has left wrong may show only under the next agent, or in the next run."""
        rng = self._rng
        if any(one.rollout != "none" for one in plan.groups) and rng.random() < 0.4:
            self._add(rng.choice(["promote", "promote", "fail-deployment"]), plan)
        if rng.random() < 0.4:
            self._add("restart-agent")
        if rng.random() < 0.3:
            self._add("restart-task", plan)

    def _wrong_records(self):
        """The next agent's records, or its configuration, are not those of what is running."""
        rng = self._rng
        verb = rng.choice(["change-parent", "put-back-state", "put-back-state", "lose-state"])
        if verb == "put-back-state":
            self._add("back-up-state")
        self._everyday_acts(rng.choice([0, 1, 1, 2]) + (verb == "put-back-state"))
        self._add(verb)
        if rng.random() < 0.2:
            self._add(rng.choice(["change-parent", "change-cpus", "restart-agent"]))
        for versions in list(self._versions.values()):
            if rng.random() < 0.6:
                self._add("run", versions[-1])
        if rng.random() < 0.5:
            self._add("run", self._job("d"))
        self._everyday_acts(rng.choice([0, 0, 1]))

    def _other_cpus(self, cpus):
        ids = list(cpus)
        gained = self._rng.choice([[], [max(ids) + 1], [max(ids) + 1]])
        if not gained or self._rng.random() < 0.7:
            ids.remove(self._rng.choice(ids))
        return CpuSet.of(ids + gained) or cpus

    # Each of these gives the job's next version.

    def _update(self, plan):
        """One group's allocations are replaced, and any other's are updated in place."""
        group = self._rng.choice(plan.groups)
        first = attrs.evolve(group.tasks[0], cores=self._rng.choice([0, 1, 2]))
        tasks = (first, *group.tasks[1:])
        return plan.with_group(attrs.evolve(group, edition=self._edition(), tasks=tasks))

    def _edit(self, plan):
        rng = self._rng
        if rng.random() < 0.2:
            rollout = self._rollout(plan.is_batch)
            plan = plan.with_group(attrs.evolve(rng.choice(plan.groups), rollout=rollout))
        if rng.random() < 0.2:
            plan = attrs.evolve(plan, priority=rng.choice([20, 50, 80]))
        return edit_in_place(plan, rng)

    def _reorder(self, plan):
        return reorder(plan, self._rng)

    def _regroup(self, plan):
        """The first group goes, or a new one comes before it."""
        if len(plan.groups) > 1:
            return attrs.evolve(plan, groups=plan.groups[1:])
        group = self._group(plan.id, plan.is_batch, is_pinned=self._rng.random() < 0.5)
        return attrs.evolve(plan, groups=(group, *plan.groups))

    def _scale(self, plan):
        group = self._rng.choice(plan.groups)
        count = self._rng.choice([one for one in (0, 1, 2, 2) if one != group.count])
        return plan.with_group(attrs.evolve(group, count=count))

    def _revert(self, plan):
        if len(self._versions[plan.id]) == 1:
            self._add("update", self._update(plan))
        return self._rng.choice(self._versions[plan.id][:-1])

    def _edition(self):
        self._editions += 1
        return self._editions

    def _rollout(self, is_batch):
        return "none" if is_batch else self._rng.choice(["none", *ROLLOUTS])

    def _job(self, id_):
        rng = self._rng
        is_batch = rng.random() < 0.35
        is_pinned = rng.random() < (
            0.55 if id_ == "a" else 0.85
        )  # Owners mostly find tasks running.
        groups = [self._group(id_, is_batch, is_pinned) for _ in range(1 + (rng.random() < 0.12))]
        priority = rng.choice([20, 50, 80])
        return JobPlan(id=id_, is_batch=is_batch, priority=priority, groups=tuple(groups))

    def _group(self, job_id, is_batch, is_pinned):
        rng, edition = self._rng, self._edition()
        name = f"{job_id}{edition}"

        def draw_task(role, finishes, **fields):
            script = {"stop_for": rng.choice([0, 0.5]), "ignores_stop": rng.random() < 0.1}
            script |= {"prepare_for": rng.choice([0, 0, 0.4]), "start_for": rng.choice([0, 0, 0.2])}
            if finishes:
                script |= {"run_for": rng.choice([0.1, 1, 2]), "exit_codes": [0]}
                if rng.random() < 0.15:
                    script["exit_codes"] = [1, 0]
            return TaskPlan(
                name=f"{name}-{role}",
                finishes=finishes,
                cores=rng.choice([0, 0, 1, 1, 1, 2]) if is_pinned else 0,
                driver=rng.choice(self._drivers),
                script=script,
                joins_lending=self._cores_rng.random() < self._lending,
                is_resizable=self._cores_rng.random() < self._resizing,
                shutdown_delay_s=int(rng.random() < 0.1),
                **fields,
            )

        tasks = [draw_task("main", is_batch, leader=rng.random() < 0.2)]
        if rng.random() < 0.25:
            tasks.append(draw_task("second", is_batch))
        for hook, sidecar in rng.sample(_HELPERS, rng.choice([0, 0, 0, 1, 1, 2])):
            role = hook + "-sidecar" * sidecar
            tasks.append(draw_task(role, not sidecar, hook=hook, sidecar=sidecar))
        return GroupPlan(
            job_id=job_id,
            name=name,
            edition=edition,
            is_batch=is_batch,
            count=rng.choice([1, 1, 1, 1, 2]) if len(tasks) < 3 else 1,
            tasks=tuple(tasks),
            restarts=rng.choice([0, 2]),
            rollout=self._rollout(is_batch),
            auto_reverts=rng.random() < 0.3,
            shutdown_delay_s=int(rng.random() < 0.15),
            edits=frozenset({"services"} if rng.random() < 0.2 else ()),
        )
