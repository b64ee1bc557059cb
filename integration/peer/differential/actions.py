"""What an operator does, and the seeded choice of what comes next."""

import attrs

from integration.peer.differential.jobs import EDITS, Group, JobFile

_KINDS = {"service": 12, "system": 3, "batch": 3, "parameterized": 2}
_GROUP_NAMES = ("a", "b")


@attrs.frozen
class Run:
    file: JobFile


@attrs.frozen
class Promote:
    group: str | None = None  # None for all.


@attrs.frozen
class FailDeployment:
    pass


@attrs.frozen
class Pause:
    is_paused: bool


@attrs.frozen
class KillTask:
    alloc: str


@attrs.frozen
class StopAlloc:
    alloc: str


@attrs.frozen
class Revert:
    version: int


@attrs.frozen
class Scale:
    group: str
    count: int


@attrs.frozen
class Stop:
    pass


@attrs.frozen
class Dispatch:
    who: str | None  # None leaves out meta that the job requires.
    token: str = ""


def first_run(rng):
    kind = _weighted(rng, _KINDS)
    names = _GROUP_NAMES[: rng.choice((1, 1, 2))]
    file = JobFile(kind, tuple(Group(name, _count(rng, kind, least=1)) for name in names))
    file = _new_policy(rng, file)
    return Run(_tidied(rng, _new_release(rng, file) if rng.random() < 0.3 else file))


def next_action(rng, file, view):
    """Mostly one that makes sense in `view`, but now and then one that should be refused."""
    status = view.latest_deployment.get("status")
    is_active, is_stopped = status in ("running", "paused"), view.facts["job", "stop"]
    awaits = is_active and "promotion" in view.latest_deployment["description"]
    deploys, group = bool(status), rng.choice(file.groups).name
    running = sorted(view.allocs(client="running"))
    alloc = rng.choice(running) if running else None
    dispatch = Dispatch(rng.choice(("ada", "bob", "eve", None)), rng.choice(("", "", "token")))
    weights = {
        Run(_edited(rng, file)): 6 if is_active else 12,
        Run(file): 4 if is_stopped else 1,
        Promote(rng.choice((None, None, group))): 8 if awaits else 0.3 * deploys,
        FailDeployment(): 4 if is_active else 0.2 * deploys,
        Pause(status != "paused"): {"running": 2, "paused": 8}.get(status, 0),
        KillTask(alloc): (4 if is_active else 2) * bool(alloc),
        StopAlloc(alloc): bool(alloc),
        Revert(max(view.version - rng.choice((0, 1, 1, 2, 2, 3, 4)), 0)): 2
        if view.version
        else 0.1,
        Scale(group, _count(rng, file.kind)): 2,
        Stop(): 0.2 if is_stopped else 1,
        dispatch: 15 if file.kind == "parameterized" else 0.1,
    }
    return _weighted(rng, weights)


def _weighted(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def _count(rng, kind, least=0):
    most = {"system": 1, "service": 3}.get(kind, 2)
    return rng.randint(least if rng.random() < 0.3 else 1, most)


def _edited(rng, file):
    edits = {_new_release: 8, _small_edit: 3, _new_policy: 2, _new_count: 2, _other_groups: 1}
    for _ in range(rng.choice((1, 1, 2))):
        file = _weighted(rng, edits)(rng, file)
    return _tidied(rng, file)


def _new_release(rng, file):
    if file.has_deployments:
        health = _weighted(rng, {"quick": 6, "stalls": 4, "overdue": 0.7})
        program = rng.choice(("runs", "crashes")) if health == "stalls" else "runs"
    else:
        health, program = "quick", rng.choice(("runs", "completes", "crashes"))
    release = max(group.release for group in file.groups) + 1
    changed = rng.sample(file.groups, rng.randint(1, len(file.groups)))
    groups = tuple(
        attrs.evolve(old, release=release, program=program)
        if old in changed or old.program == "crashes"
        else old
        for old in file.groups
    )
    return attrs.evolve(file, groups=groups, health=health)


def _small_edit(rng, file):
    return attrs.evolve(file, edits=tuple(sorted({*file.edits} ^ {rng.choice(list(EDITS))})))


def _new_policy(rng, file):
    file = attrs.evolve(file, reschedule=rng.choice(("never", "once", "always")))
    if not file.has_deployments:
        return file
    most = 1 if file.kind == "system" else 2
    canaries = (0, 1, 1, most) if rng.random() < 0.7 else (0,)
    return attrs.evolve(
        file,
        groups=tuple(attrs.evolve(old, canary=rng.choice(canaries)) for old in file.groups),
        max_parallel=_weighted(rng, {0: 0.6, 1: 5, 2: 4}),
        auto_promote=rng.random() < 0.3,
        auto_revert=rng.random() < 0.5,
    )


def _new_count(rng, file):
    groups = (attrs.evolve(old, count=_count(rng, file.kind)) for old in file.groups)
    return attrs.evolve(file, groups=tuple(groups))


def _other_groups(rng, file):
    if len(file.groups) > 1:
        return attrs.evolve(file, groups=(rng.choice(file.groups),))
    [kept] = file.groups
    [name] = set(_GROUP_NAMES) - {kept.name}
    return attrs.evolve(file, groups=(kept, attrs.evolve(kept, name=name, program="runs")))


def _tidied(rng, file):
    """Canaries that make little sense soon part the two agents, so they are rare."""
    if rng.random() < 0.95:
        groups = (
            attrs.evolve(old, canary=min(old.canary, old.count) if file.max_parallel else 0)
            for old in file.groups
        )
        file = attrs.evolve(file, groups=tuple(groups))
    return _without_races(file)


def _without_races(file):
    """Let only one group crash, and not for ever."""
    crashing = [group for group in file.groups if group.program == "crashes"]
    if not crashing:
        return file
    groups = (
        attrs.evolve(old, program="runs") if old in crashing[1:] else old for old in file.groups
    )
    reschedule = "once" if file.reschedule == "always" else file.reschedule
    return attrs.evolve(file, groups=tuple(groups), reschedule=reschedule)
