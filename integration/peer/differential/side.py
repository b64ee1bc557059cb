"""One job on one of the two agents: acts on it through the HTTP API, and looks at it."""

import base64
import contextlib
import time
from pathlib import Path
from urllib.parse import quote

from integration.peer import NomadError
from integration.peer.differential import actions
from integration.peer.differential.jobs import to_wire
from integration.peer.differential.view import NO_JOB, Answers, view_of
from integration.support.agent import ApiError, wait_until
from integration.support.running import PATIENCE_S

_FIRST_PAUSE_S, _LATER_PAUSE_S = 0.5, 1.2  # Looking costs more cpu than the work does.


class Side:
    def __init__(self, api, job_id, folder):
        self._api, self._id, self._roll = api, job_id, folder / job_id
        self._roll.touch()
        self._children, self._deployment_ids = [], {}
        self._job = self._versions = None
        self.view = NO_JOB  # The last.

    def act(self, action):
        """Gives the agent's words if it refuses."""
        try:
            reply = self._api.call(*self._request(action))
        except (ApiError, NomadError) as error:
            return str(error)
        if (child := (reply or {}).get("DispatchedJobID")) and child not in self._children:
            self._children.append(child)
        return None

    def wait_at_rest(self):
        """The view once it is not busy, or once it has been busy for too long without a change."""
        pause_s, since = _FIRST_PAUSE_S, time.monotonic()
        while True:
            time.sleep(pause_s)
            children = [self._ask(child, []) for child in self._children]
            last, self.view = self.view, view_of(self._ask(self._id, children), self._processes())
            since = since if self.view == last else time.monotonic()
            if not self.view.is_busy or time.monotonic() - since > PATIENCE_S / 2:
                return self.view
            pause_s = _LATER_PAUSE_S

    def purge(self):
        for job_id in (self._id, *self._children):
            with contextlib.suppress(ApiError, NomadError):  # It may have been refused.
                self._api.call("DELETE", f"{_path(job_id)}?purge=true")
        wait_until(lambda: not self._processes(), f"the tasks of {self._id} to end")

    def _request(self, action):
        job, view = _path(self._id), self.view
        of_deployment = {"DeploymentID": view.deployment_id}
        match action:
            case actions.Run(file):
                return "PUT", "/v1/jobs", {"Job": to_wire(file, self._id, self._roll)}
            case actions.Promote(group):
                body = of_deployment | ({"Groups": [group]} if group else {"All": True})
                return "PUT", f"/v1/deployment/promote/{view.deployment_id}", body
            case actions.FailDeployment():
                return "PUT", f"/v1/deployment/fail/{view.deployment_id}", of_deployment
            case actions.Pause(is_paused):
                body = of_deployment | {"Pause": is_paused}
                return "PUT", f"/v1/deployment/pause/{view.deployment_id}", body
            case actions.KillTask(alloc):
                body = {"Task": "t", "Signal": "SIGKILL"}
                return "PUT", f"/v1/client/allocation/{view.alloc_ids[alloc]}/signal", body
            case actions.StopAlloc(alloc):
                return "PUT", f"/v1/allocation/{view.alloc_ids[alloc]}/stop", {}
            case actions.Revert(version):
                return "PUT", f"{job}/revert", {"JobID": self._id, "JobVersion": version}
            case actions.Scale(group, count):
                return "PUT", f"{job}/scale", {"Target": {"Group": group}, "Count": count}
            case actions.Stop():
                return "DELETE", job
            case actions.Dispatch(who, token):
                body = {"JobID": self._id, "Meta": {"who": who} if who else {}}
                body["Payload"] = base64.b64encode(f"for {who}".encode()).decode()
                query = f"?idempotency_token={token}" if token else ""
                return "PUT", f"{job}/dispatch{query}", body
        raise NotImplementedError(action)

    def _ask(self, job_id, children):
        def get(route):
            return self._api.call("GET", _path(job_id) + route)

        job = get("")
        if job_id == self._id and job != self._job:  # The dearest of the answers.
            self._job, self._versions = job, get("/versions")["Versions"]
        return Answers(
            versions=self._versions if job_id == self._id else [],
            job=job,
            allocs=[self._with_deployment(stub) for stub in get("/allocations")],
            deployments=get("/deployments") if job_id == self._id else [],
            evaluations=get("/evaluations"),
            summary=get("/summary"),
            children=children,
        )

    def _with_deployment(self, stub):
        """A list leaves that field out."""
        key = stub["ID"], stub["ModifyIndex"]
        if key not in self._deployment_ids:
            alloc = self._api.call("GET", f"/v1/allocation/{stub['ID']}")
            self._deployment_ids[key] = alloc.get("DeploymentID") or None
        return stub | {"DeploymentID": self._deployment_ids[key]}

    def _processes(self):
        """Asks the kernel which of those that signed the roll are alive."""
        alive = {}
        for pid, alloc_id in map(str.split, self._roll.read_text().splitlines()):
            with contextlib.suppress(OSError):
                pairs = Path("/proc", pid, "environ").read_text(errors="replace").split("\0")
                env = dict(pair.partition("=")[::2] for pair in pairs)
                if env.get("NOMAD_ALLOC_ID") == alloc_id:  # Else the pid was used again.
                    alive.setdefault(alloc_id, []).append(env)
        return alive


def _path(job_id):
    return f"/v1/job/{quote(job_id, safe='')}"
