"""The differences from Nomad that docs/scheduler.md lists, each under its name there.

An *excuse* covers one fact, and the job goes on. After a *parting* the two run different things, or
number their versions differently, so that job can be compared no further.
"""

import attrs

from integration.peer.differential import actions
from integration.peer.differential.view import View

EXCUSES, PARTINGS = {}, {}
_KEPT = 6  # Versions in Nomad, and deployments in corelet.


@attrs.frozen
class Case:
    """One action, and where it left Nomad ("theirs") and corelet ("ours")."""

    action: object
    their_refusal: str | None
    our_refusal: str | None
    before: View  # corelet's.
    theirs: View
    ours: View

    @property
    def is_system(self):
        return self.ours.facts["job", "type"] == "system"

    @property
    def has_reverted(self):
        """Whether corelet's current version is an automatic revert."""
        path = "deployment", f"v{self.ours.version - 1}#0", "description"
        return " - rolling back" in self.ours.facts.get(path, "")

    @property
    def only_ours(self):
        """The facts of each allocation that Nomad has not made."""
        return [of for name, of in self.ours.allocs().items() if name not in self.theirs.alloc_ids]

    @property
    def only_theirs(self):
        return [of for name, of in self.theirs.allocs().items() if name not in self.ours.alloc_ids]

    def differences(self):
        theirs = self.theirs.facts | {("accepted",): not self.their_refusal}
        ours = self.ours.facts | {("accepted",): not self.our_refusal}
        pairs = ((path, (theirs.get(path), ours.get(path))) for path in theirs | ours)
        return [(path, pair) for path, pair in pairs if pair[0] != pair[1]]


def excuse_for(case, path):
    values = case.theirs.facts.get(path), case.ours.facts.get(path)
    return next((name for name, covers in EXCUSES.items() if covers(case, path, *values)), None)


def parting_in(case):
    return next((name for name, applies in PARTINGS.items() if applies(case)), None)


def _listed(table, name):
    return lambda function: table.setdefault(name, function)


@_listed(EXCUSES, "Old versions")
def _(case, path, theirs, ours):
    kept = case.theirs.all("version")
    is_old = path[0] == "version" and path[1] <= case.ours.version - (_KEPT - 1)
    return is_old and path[1] not in kept and len(kept) >= _KEPT


@_listed(EXCUSES, "Old deployments")
def _(case, path, theirs, ours):
    collected = list(case.theirs.all("deployment"))[:-_KEPT]
    if path[0] == "alloc":
        return ours == "collected" and theirs in collected
    return path[0] == "deployment" and ours is None and path[1] in collected


@_listed(EXCUSES, "Health outside a deployment")
def _(case, path, theirs, ours):
    match path, ours:
        case ("alloc", name, "healthy"), None:
            return name in case.ours.allocs(deployment=None)
    return False


@_listed(EXCUSES, "Stopped before its verdict")
def _(case, path, theirs, ours):
    unjudged = case.ours.allocs(client="complete", healthy=None).keys()
    match path:
        case "alloc", name, "healthy":
            return theirs is False and name in unjudged
        case "deployment", name, key if key.endswith(".UnhealthyAllocs") and None not in (
            theirs,
            ours,
        ):
            blamed = case.theirs.allocs(deployment=name, group=key[0], healthy=False)
            return 0 < theirs - ours <= len(unjudged & blamed.keys())
    return False


@_listed(EXCUSES, "A verdict after the deployment's end")
def _(case, path, theirs, ours):
    match path:
        case "deployment", name, key if key.endswith("ealthyAllocs") and None not in (theirs, ours):
            verdict = key.endswith(".HealthyAllocs")
            judged = case.ours.allocs(deployment=name, group=key[0], healthy=verdict)
            is_over = case.ours.facts["deployment", name, "status"] in ("failed", "cancelled")
            return is_over and ours < theirs <= len(judged)
    return False


@_listed(EXCUSES, "Joining a deployment that has ended")
def _(case, path, theirs, ours):
    def latecomers(deployment, **wanted):
        status = case.theirs.facts.get(("deployment", deployment, "status"))
        members = case.theirs.allocs(deployment=deployment, **wanted).keys()
        outsiders = case.ours.allocs(deployment=None).keys()
        return members & outsiders if status in ("successful", "failed", "cancelled") else ()

    match path:
        case "alloc", name, "deployment":
            return name in latecomers(theirs)
        case "deployment", name, key if key.endswith("Allocs") and None not in (theirs, ours):
            return 0 < theirs - ours <= len(latecomers(name, group=key[0]))
    return False


@_listed(EXCUSES, "A finished allocation whose slot is gone")
def _(case, path, theirs, ours):
    if path[0] != "alloc" or (theirs, ours) not in (("run", "stop"), ("stop", "run")):
        return False
    of = case.ours.allocs()[path[1]]
    is_gone = of["index"] >= case.ours.setting(of["group"], "count")
    return is_gone and of["client"] != "running" and case.ours.facts["job", "type"] != "service"


@_listed(EXCUSES, "The wait for promotion")
def _(case, path, theirs, ours):
    is_silent = theirs == "Deployment is running" and "promotion" in (ours or "")
    return is_silent and (case.is_system or case.action == actions.Pause(False))


@_listed(PARTINGS, "Stopping a stopped job")
def _(case):
    is_again = case.action == actions.Stop() and case.before.facts["job", "stop"]
    return is_again and case.theirs.version == case.ours.version + 1


@_listed(PARTINGS, "Reverting to a stopped version")
def _(case):
    is_refused = isinstance(case.action, actions.Revert) and bool(case.our_refusal)
    has_stopped = case.theirs.facts["job", "stop"] and case.theirs.version > case.before.version
    return has_stopped and (is_refused or case.has_reverted)


@_listed(PARTINGS, "Scaling during a deployment")
def _(case):
    return "active deployment" in (case.their_refusal or "") and not case.our_refusal


@_listed(PARTINGS, "Stopping a system job's allocation")
def _(case):
    is_stop = isinstance(case.action, actions.StopAlloc)
    return case.is_system and is_stop and bool(case.only_ours) and not case.only_theirs


@_listed(PARTINGS, "Placing a system job again")
def _(case):
    failed = {_slot(of) for of in case.ours.allocs(client="failed", desired="run").values()}
    return case.is_system and any(_slot(of) in failed for of in case.only_theirs)


@_listed(PARTINGS, "The version of an old allocation that comes back")
def _(case):
    is_held = case.before.latest_deployment.get("status") in ("failed", "paused")
    theirs = case.theirs.allocs(version=case.ours.version)
    return is_held and any(
        name in theirs and name not in case.before.alloc_ids and of["version"] < case.ours.version
        for name, of in case.ours.allocs().items()
    )


@_listed(PARTINGS, "A new version after a failure")
def _(case):
    failed = {_slot(of) for of in case.theirs.allocs(client="failed", desired="run").values()}
    is_new = case.ours.version > case.before.version
    return is_new and any(_slot(of) in failed for of in case.only_ours)


@_listed(PARTINGS, "An old allocation that fails during an update")
def _(case):
    if not isinstance(case.action, actions.KillTask):
        return False
    killed = case.before.allocs()[case.action.alloc]
    slot = {"group": killed["group"], "index": killed["index"], "version": case.ours.version}
    is_fresh = case.ours.allocs(**slot, reschedules=0).keys()
    is_fresh_there = case.theirs.allocs(**slot, reschedules=0).keys()
    return killed["version"] < case.ours.version and bool(is_fresh - is_fresh_there)


@_listed(PARTINGS, "A healthy allocation that fails during a deployment")
def _(case):
    if not isinstance(case.action, actions.KillTask):
        return False
    is_active = case.before.latest_deployment.get("status") in ("running", "paused")
    left = case.theirs.allocs(version=case.before.version, healthy=True, desired="run")
    return is_active and case.action.alloc in left and bool(case.only_ours)


@_listed(PARTINGS, "Stopped before its verdict")
def _(case):
    if not isinstance(case.action, actions.StopAlloc):
        return False
    stopped = case.before.allocs()[case.action.alloc]
    is_blamed = case.action.alloc in case.theirs.allocs(healthy=False)
    return stopped["healthy"] is None and stopped["deployment"] is not None and is_blamed


@_listed(PARTINGS, "Scaling down after a failure")
def _(case):
    failed = case.before.allocs(client="failed", desired="run")
    return any(
        case.ours.setting(of["group"], "count") < case.before.setting(of["group"], "count")
        and case.theirs.allocs(group=of["group"], desired="run").keys()
        != case.ours.allocs(group=of["group"], desired="run").keys()
        for of in failed.values()
    )


@_listed(PARTINGS, "Promoting after a failure")
def _(case):
    failed = {of["group"] for of in case.before.allocs(client="failed", desired="run").values()}
    canaries = case.before.allocs(client="running", canary=True).keys()
    is_stopped = canaries & case.theirs.allocs(desired="stop").keys()
    is_promotion = isinstance(case.action, actions.Promote)
    return is_promotion and any(name[0] in failed for name in is_stopped)


@_listed(PARTINGS, "Canaries in an automatic revert")
def _(case):
    return case.has_reverted and any(
        count and case.ours.latest_deployment.get(key) == 0
        for key, count in case.theirs.latest_deployment.items()
        if key.endswith(".DesiredCanaries")
    )


@_listed(PARTINGS, "A system job after a failed deployment")
def _(case):
    is_missing = case.ours.all("deployment").keys() - case.theirs.all("deployment").keys()
    has_failed = case.theirs.latest_deployment.get("status") == "failed"
    return case.is_system and has_failed and bool(is_missing)


@_listed(PARTINGS, "A system job's canaries in several groups")
def _(case):
    is_queued = any(path[0] == "summary" and path[2] == "Queued" for path in case.theirs.facts)
    return case.is_system and is_queued and any(of["canary"] for of in case.only_ours)


@_listed(PARTINGS, "Canaries with nothing to replace")
def _(case):
    failed = case.before.allocs(client="failed", desired="run").values()
    return any(
        case.theirs.latest_deployment.get(key) and case.ours.latest_deployment.get(key) == 0
        for key in (f"{of['group']}.DesiredCanaries" for of in failed)
    )


@_listed(PARTINGS, "More canaries than count")
def _(case):
    return any(
        of["index"] >= case.ours.facts["version", of["version"], f"{of['group']}.count"]
        for of in case.only_ours
        if of["canary"]
    )


@_listed(PARTINGS, "Canaries with no deployment")
def _(case):
    return any(
        case.theirs.setting(of["group"], "Canary")
        and not case.theirs.setting(of["group"], "MaxParallel")
        and of["version"] < case.theirs.version
        for of in case.theirs.allocs(client="running").values()
    )


@_listed(PARTINGS, "The index of an old allocation that comes back")
def _(case):
    slots = [_slot(of) for of in case.theirs.allocs(client="running", canary=False).values()]
    return len(set(slots)) < len(slots) and bool(case.before.allocs(client="running", canary=True))


@_listed(PARTINGS, "Updates in place and max_parallel")
def _(case):
    unproven = case.ours.allocs(client="running", version=case.ours.version, healthy=None)
    groups = {of["group"] for name, of in unproven.items() if name in case.before.alloc_ids}
    running = case.ours.allocs(client="running").values()
    groups &= {of["group"] for of in running if of["version"] < case.ours.version}
    return any(of["group"] in groups for of in case.only_theirs)


def _slot(alloc):
    return alloc["group"], alloc["index"]
