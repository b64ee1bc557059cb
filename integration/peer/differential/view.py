"""Reduces an agent's answers about a job to what an operator sees, with no ids and no times.

An allocation is known by its group, its index and its place among the allocations of that name:
`a[0]#1` is the second `a[0]`. So one that was replaced never looks like one updated in place.
"""

from collections import Counter

import attrs

from integration.peer.differential.jobs import S

_PROGRESS = (
    *("DesiredTotal", "DesiredCanaries", "PlacedAllocs", "HealthyAllocs", "UnhealthyAllocs"),
    *("Promoted", "AutoRevert", "AutoPromote"),
)


@attrs.frozen
class Answers:
    """What the API says of one job."""

    versions: list  # The newest first.
    job: dict
    allocs: list
    deployments: list
    evaluations: list
    summary: dict
    children: list  # Of `Answers`, the oldest first.


@attrs.frozen
class View:
    facts: dict  # By a path, such as ("alloc", "a[0]#1", "client").
    is_busy: bool  # Something is sure to happen yet.
    alloc_ids: dict
    deployment_id: str | None  # Of the latest.

    @property
    def version(self):
        return self.facts["job", "version"]

    def all(self, kind):
        """The facts of each "alloc", "deployment" or "version", by its name."""
        found = {}
        for path, value in self.facts.items():
            if path[0] == kind:
                found.setdefault(path[1], {})[path[2]] = value
        return found

    def allocs(self, **wanted):
        """The facts of each allocation that has the `wanted` ones, by its name."""
        return {name: of for name, of in self.all("alloc").items() if wanted.items() <= of.items()}

    def setting(self, group, key):
        """Of the current version."""
        return self.facts.get(("version", self.version, f"{group}.{key}"), 0)

    @property
    def latest_deployment(self):
        return next(reversed(self.all("deployment").values()), {})


NO_JOB = View({("job", "version"): -1}, False, {}, None)


def view_of(answers, processes):
    """`processes` has, by allocation id, the environment of each process that is alive."""
    facts, alloc_ids, is_busy = {}, {}, False
    deployments = _named(answers.deployments, lambda row: f"v{row['JobVersion']}")
    names = {row["ID"]: name for name, row in deployments.items()} | {None: None}
    family = {"": answers} | {f"child{n}/": child for n, child in enumerate(answers.children)}
    for prefix, member in family.items():
        facts |= _job_facts(prefix, member)
        is_busy |= _is_busy(member, processes)
        for name, alloc in _named(member.allocs, _alloc_name, prefix).items():
            alloc_ids[name] = alloc["ID"]
            of_alloc = _alloc_facts(alloc, processes.get(alloc["ID"], ()))
            of_alloc["deployment"] = names.get(alloc["DeploymentID"], "collected")
            facts |= {("alloc", name, key): value for key, value in of_alloc.items()}
    facts["job", "stray processes"] = len(processes.keys() - alloc_ids.values())
    for version in answers.versions:
        of_version = _version_facts(version)
        facts |= {("version", version["Version"], key): value for key, value in of_version.items()}
    for name, deployment in deployments.items():
        of_deployment = _deployment_facts(deployment)
        facts |= {("deployment", name, key): value for key, value in of_deployment.items()}
    latest_id = next((row["ID"] for row in reversed(deployments.values())), None)
    return View(facts, is_busy, alloc_ids, latest_id)


def _named(rows, name_of, prefix=""):
    seen, named = Counter(), {}
    for row in sorted(rows, key=lambda row: row["CreateIndex"]):
        name = name_of(row)
        named[f"{prefix}{name}#{seen[name]}"] = row
        seen[name] += 1
    return named


def _alloc_name(alloc):
    return alloc["Name"].rpartition(".")[2]


def _job_facts(prefix, answers):
    keys = ("Type", "Status", "Version", "Stable", "Stop", "Priority", "Dispatched")
    facts = {(f"{prefix}job", key.lower()): answers.job[key] for key in keys}
    facts[f"{prefix}job", "payload"] = answers.job["Payload"] or None
    counts = answers.summary["Summary"] | {"children": answers.summary["Children"] or {}}
    for group, of_group in counts.items():
        facts |= {("summary", prefix + group, key): n for key, n in of_group.items() if n}
    return facts


def _version_facts(version):
    facts = {"stable": version["Stable"], "stop": version["Stop"]}
    for group in version["TaskGroups"]:
        name, update = group["Name"], group["Update"] or {}
        facts[f"{name}.count"] = group["Count"]
        facts[f"{name}.release"] = group["Tasks"][0]["Env"]["RELEASE"]
        facts |= {f"{name}.{key}": update.get(key, 0) for key in ("Canary", "MaxParallel")}
    return facts


def _alloc_facts(alloc, environments):
    in_deployment = alloc["DeploymentStatus"] or {}
    return {
        "group": alloc["TaskGroup"],
        "index": int(alloc["Name"].rpartition("[")[2].rstrip("]")),
        "version": alloc["JobVersion"],
        "desired": alloc["DesiredStatus"],
        "client": alloc["ClientStatus"],
        "canary": in_deployment.get("Canary", False),
        "healthy": in_deployment.get("Healthy"),
        "reschedules": len((alloc["RescheduleTracker"] or {}).get("Events") or ()),
        "processes": [env["RELEASE"] + env.get("NOMAD_META_who", "") for env in environments],
    }


def _deployment_facts(deployment):
    facts = {"status": deployment["Status"], "description": deployment["StatusDescription"]}
    for name, group in deployment["TaskGroups"].items():
        facts |= {f"{name}.{key}": group[key] for key in _PROGRESS}
        facts[f"{name}.PlacedCanaries"] = len(group["PlacedCanaries"] or ())
    return facts


def _is_busy(answers, processes):
    if any(row["Status"] == "pending" for row in answers.evaluations):
        return True
    for alloc in answers.allocs:
        alive = processes.get(alloc["ID"], ())
        if alloc["ClientStatus"] == "pending" or bool(alive) != (
            alloc["ClientStatus"] == "running"
        ):
            return True
        if alive and (alloc["DesiredStatus"] != "run" or any(map(_will_end, alive))):
            return True
    return any(
        _will_move(row, answers) for row in answers.deployments if row["Status"] == "running"
    )


def _will_move(deployment, answers):
    """Whether a running deployment is due a verdict, or its progress deadline."""
    update = answers.job["TaskGroups"][0]["Update"]
    if update["HealthCheck"] == "manual":
        return True
    return update["MinHealthyTime"] < S and any(
        (alloc["DeploymentStatus"] or {}).get("Healthy") is None
        for alloc in answers.allocs
        if (alloc["DeploymentID"], alloc["ClientStatus"]) == (deployment["ID"], "running")
    )


def _will_end(env):
    program = env["PROGRAM"]
    return program == "completes" or (program == "crashes" and env["NOMAD_ALLOC_INDEX"] == "0")
