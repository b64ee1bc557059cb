"""Does to running jobs what operators do, with a kill in the middle of each operation.

After each, the kernel must have one process for each task that is wanted and no other, and every
process that the operation gave no cause to stop must be the one that it was before.
"""

import collections
import contextlib
import os
import shutil
import signal
import time

import attrs

from integration.chaos.jobs import DRIVERS
from integration.chaos.services import (
    MOST_CORES_OF_THE_OWNER,
    draw_app,
    draw_group,
    draw_owner,
    find_processes,
    slots_of,
)
from integration.support.agent import ApiError, wait_until
from integration.support.running import PATIENCE_S, mask_of
from tests.simulation.jobs import edit_in_place, reorder, resize

OPERATIONS = (
    "edit",
    "reorder",
    "regroup",
    "scale",
    "resize",
    "update",
    "canary",
    "revert",
    "collect",
    "restart-agent",
    "change-parent",
    "change-cpus",
    "put-back-state",
    "put-back-state-and-inventory",
    "lose-state",
)
_PATIENCE_S = 3 * PATIENCE_S


class FindingError(Exception):
    """It ends the operations, since each of them starts from what the last one left."""


class Operator:
    def __init__(self, agent, killer, rng, mark):
        self.done = collections.Counter()
        self._agent, self._killer, self._rng, self._mark = agent, killer, rng, mark
        self._app_id, self._owner_id = f"{mark}-app", f"{mark}-owner"
        self._first_parent, self._config = agent.cgroup_parent, agent.config
        self._wanted = {}
        self._processes = set()  # Those that have no cause to end.
        self._edition = 0
        self._victim = None  # Of the operation under way, until it is killed.
        self._forgotten = set()  # Allocations that a lost record has left the files of.

    def work(self, operations_and_victims):
        """Gives the findings."""
        name = "the first start"
        try:
            for driver in DRIVERS:
                self._agent.wait_driver(driver)
            self._submit(draw_app(self._rng, self._mark))
            self._submit(draw_owner(self._rng, self._mark))
            self._settle()
            for name, self._victim in operations_and_victims:
                getattr(self, f"_{name.replace('-', '_')}")()
                self._strike()
                self._settle()
                self._restart_a_task()
                self.done[name] += 1
            name = "the last stop"
            for id_ in list(self._wanted):
                self._stop(id_)
            self._settle()
            self._clean_up()
        except FindingError as error:
            return [f"{error}, in {name} after {self.done.total()} operations"]
        finally:
            self._agent.cgroup_parent = self._first_parent  # The next one's name begins with it.
        return []

    # The operations

    def _edit(self):
        for plan in list(self._wanted.values()):
            self._submit(edit_in_place(plan, self._rng, most=9))

    def _reorder(self):
        self._submit(reorder(self._app, self._rng))

    def _regroup(self):
        """A group comes before the others, or goes."""
        groups = tuple(one for one in self._app.groups if one.name != "extra")
        if groups == self._app.groups:
            extra = draw_group(self._app_id, "extra", [self._rng.choice(DRIVERS)], self._mark)
            groups = (extra, *groups)
        self._submit(attrs.evolve(self._app, groups=groups))

    def _scale(self):
        group = self._group("one")
        count = self._rng.choice([one for one in (1, 2, 3) if one != group.count])
        self._want(self._app.with_group(attrs.evolve(group, count=count)))
        body = {"Count": count, "Target": {"Group": group.name}}
        self._agent.call("POST", f"/v1/job/{self._app_id}/scale", body)

    def _resize(self):
        """The owner grows and shrinks. On two cpus, the others must wait for it to shrink."""
        app = resize(self._app, self._rng, most_cores=0)
        if len(os.sched_getaffinity(0)) <= MOST_CORES_OF_THE_OWNER:
            self._stop(self._app_id)
        self._submit(resize(self._wanted[self._owner_id], self._rng, MOST_CORES_OF_THE_OWNER))
        if self._rng.random() < 0.5:
            self._strike()
        self._settle()
        self._submit(resize(self._wanted[self._owner_id], self._rng, MOST_CORES_OF_THE_OWNER))
        self._submit(app)

    def _update(self):
        self._submit(self._next_edition("many"))
        self._submit(self._next_edition("owner"))

    def _canary(self):
        self._submit(self._next_edition("one"))

    def _revert(self):
        before, path = self._app, f"/v1/job/{self._app_id}"
        version = self._agent.get(path)["Version"]
        self._submit(reorder(self._next_edition(self._rng.choice(["many", "one"])), self._rng))
        self._settle()
        self._want(before)
        self._agent.call("POST", f"{path}/revert", {"JobID": before.id, "JobVersion": version})

    def _collect(self):
        self._submit(self._next_edition("owner"))
        self._settle()
        self._submit(self._next_edition("owner"))
        self._agent.call("PUT", "/v1/system/gc")

    def _restart_agent(self):
        with self._agent_down():
            pass

    def _change_parent(self):
        """The next owner's cpu has to be taken from tasks in the former tree."""
        agent, first, owner = self._agent, self._first_parent, self._next_edition("owner")
        if self._rng.random() < 0.7:
            self._stop(self._owner_id)
            self._settle()
        with self._agent_down():
            agent.cgroup_parent = f"{first}_next" if agent.cgroup_parent == first else first
        self._submit(owner)

    def _change_cpus(self):
        """With no owner, since the observer counts on an owner's cpus never changing."""
        owner, cpu = self._wanted[self._owner_id], self._rng.choice(sorted(os.sched_getaffinity(0)))
        self._stop(self._owner_id)
        self._settle()
        wait_until(self._has_owner_ended, "the owner to give its cpus back")
        with self._agent_down():
            self._agent.config += f'\nclient {{\nreserved {{ cores = "{cpu}" }}\n}}'
        self._strike()
        self._settle()
        if stayed := [one for one in self._processes if cpu in mask_of(one.pid)]:
            raise FindingError(f"astray: {stayed[0]} has cpu {cpu}, which is kept for the host")
        with self._agent_down():
            self._agent.config = self._config
        self._submit(owner)

    def _has_owner_ended(self):
        allocs = self._agent.allocs(self._owner_id)
        return all(one["ClientStatus"] not in ("pending", "running") for one in allocs)

    def _put_back_state_and_inventory(self):
        """Only the kernel, the keeper and the engine then know of the newer runs."""
        self._put_back_state(("state", "inventory"))

    def _put_back_state(self, names=("state",)):
        backup = self._agent.home / "backup"
        wanted, recorded = dict(self._wanted), set(self._processes)
        with self._agent_down():
            backup.mkdir()
            for path in self._files_of(names):
                shutil.copy2(path, backup)
        self._submit(self._next_edition("owner"))
        self._rng.choice([self._scale, self._update, self._regroup, self._reorder])()
        self._settle()
        self._restart_a_task()
        with self._replacing(names, self._processes - recorded):
            for path in backup.iterdir():
                path.rename(self._agent.data_dir / "corelet" / path.name)
            backup.rmdir()
            self._wanted = wanted

    def _lose_state(self):
        with self._replacing(["state"], set(self._processes), list(self._wanted.values())):
            pass

    # Their parts

    @property
    def _app(self):
        return self._wanted[self._app_id]

    def _group(self, name):
        groups = (group for plan in self._wanted.values() for group in plan.groups)
        return next(group for group in groups if group.name == name)

    def _next_edition(self, name):
        self._edition += 1
        group = attrs.evolve(self._group(name), edition=self._edition)
        return self._wanted[group.job_id].with_group(group)

    def _want(self, plan):
        self._wanted[plan.id] = plan
        slots = slots_of(self._wanted.values())
        self._processes = {one for one in self._processes if one.slot in slots}

    def _submit(self, plan):
        self._want(plan)
        self._agent.call("PUT", "/v1/jobs", {"Job": plan.wire()})

    def _stop(self, job_id):
        del self._wanted[job_id]
        self._processes = {one for one in self._processes if one.slot.job_id != job_id}
        self._agent.call("DELETE", f"/v1/job/{job_id}")

    def _restart_a_task(self):
        """It must be that task's process that ends, and no other."""
        process = self._rng.choice(sorted(self._processes))
        self._processes.remove(process)
        path = f"/v1/client/allocation/{process.alloc_id}/restart"
        self._agent.call("PUT", path, {"TaskName": process.slot.task})
        self._settle(without={process})

    def _strike(self):
        if victim := self._victim:
            self._victim = None
            self._killer.strike(victim)
            self._killer.wait_calm()

    @contextlib.contextmanager
    def _agent_down(self):
        self._agent.stop(self._rng.choice([signal.SIGTERM, signal.SIGKILL]))
        yield
        self._agent.start()

    def _files_of(self, databases):
        folder = self._agent.data_dir / "corelet"
        return [path for name in databases for path in folder.glob(f"{name}.db*")]

    @contextlib.contextmanager
    def _replacing(self, databases, unrecorded, then_submit=()):
        """Each of `unrecorded` is let stop, ends before its job goes on, and keeps its files."""
        before = set(self._processes)
        self._processes -= unrecorded
        with self._agent_down():
            folders = {one.name for one in self._agent.data_dir.glob("alloc/*")}
            for path in self._files_of(databases):
                path.unlink()
            yield
        self._forgotten |= folders - {one["ID"] for one in self._agent.get("/v1/allocations")}
        for plan in then_submit:
            self._submit(plan)
        self._strike()
        self._settle(without=unrecorded)
        for old in unrecorded:
            if not (witness := old.witness(self._agent)).exists():
                raise FindingError(f"lost files: those of {old}, which had no record")
            lines = map(str.split, witness.read_text().splitlines())
            ends = [float(at) for at, word in lines if word == "end" and float(at) > old.born_s]
            if not ends:
                raise FindingError(f"killed: {old}, which had no record, was not let stop")
            for new in self._processes - before:
                if new.slot.job_id == old.slot.job_id and new.born_s < ends[0]:
                    raise FindingError(f"doubled task: {new} began before {old} had ended")

    def _settle(self, without=frozenset()):
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            found = find_processes(self._mark)
            if gone := self._processes - found:
                raise FindingError(f"disturbed task: {min(gone)} has ended for no cause")
            if not (why := self._why_unsettled(found, without)):
                self._processes = found
                return
            if time.monotonic() > deadline:
                raise FindingError(why)
            time.sleep(PATIENCE_S / 600)

    def _why_unsettled(self, found, without):
        is_deploying, wanted = self._promote(), slots_of(self._wanted.values())
        counts = collections.Counter(one.slot for one in found)
        if stray := [one for one in found if one.slot not in wanted or one in without]:
            return f"stray task: {stray[0]} still runs"
        if children := [one for one in found if not one.is_a_shell()]:
            return f"stray task: {children[0]} outlives its shell"
        if doubled := [slot for slot, count in counts.items() if count > 1]:
            return f"doubled task: {doubled[0]}"
        if missing := wanted - counts.keys():
            return f"lost task: {min(missing)} does not run"
        for one in (one for one in found if one.slot.job_id == self._owner_id):
            if (count := len(mask_of(one.pid))) != self._group("owner").cores:
                return f"astray: {one} has {count} cpus"
        if unknown := [one for one in found if not self._is_shown_running(one)]:
            return f"lost task: {unknown[0]} runs, and the agent does not say so"
        return "stuck: the deployment does not end" if is_deploying else ""

    def _is_shown_running(self, process):
        allocs = self._agent.allocs(process.slot.job_id)
        states = next((one["TaskStates"] for one in allocs if one["ID"] == process.alloc_id), None)
        return (states or {}).get(process.slot.task, {}).get("State") == "running"

    def _promote(self):
        """Whether a deployment is under way."""
        deployment = self._agent.get(f"/v1/job/{self._app_id}/deployment")
        if not (deployment and deployment["Status"] == "running"):
            return False
        with contextlib.suppress(ApiError):  # It has no canaries, or they are not healthy yet.
            body = {"DeploymentID": deployment["ID"], "All": True}
            self._agent.call("POST", f"/v1/deployment/promote/{deployment['ID']}", body)
        return True

    def _clean_up(self):
        agent = self._agent
        agent.purge_jobs()
        for alloc_id in self._forgotten:
            shutil.rmtree(agent.data_dir / "alloc" / alloc_id, ignore_errors=True)
