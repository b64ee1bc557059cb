"""The agent and the keeper run out of descriptors."""

import contextlib
import http.client
import itertools
import json
import os
import resource
import socket

import pytest

from integration.support.agent import wait_until
from integration.support.running import IDLE, PATIENCE_S, cgroup_of

RETRYING = 'restart {\nattempts = 1000\ninterval = "1h"\ndelay = "1s"\nmode = "fail"\n}\n'
UNTIL_TOLD = "until [ -e $NOMAD_ALLOC_DIR/go ]; do usleep 50000; done; "
SMALL = "resources {\ncpu = 10\nmemory = 16\n}\n"


@contextlib.contextmanager
def leaving(pid, count):
    """For the block, the process can open that many more."""
    taken = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    free = (number for number in itertools.count() if number not in taken)
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (next(itertools.islice(free, count, None)), hard))
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))


class Caller:
    """One connection, which stays open."""

    def __init__(self, agent, *, is_unix=False):
        self._connection = http.client.HTTPConnection("localhost", agent.port, timeout=PATIENCE_S)
        if is_unix:
            self._connection.sock = socket.socket(socket.AF_UNIX)
            self._connection.sock.settimeout(PATIENCE_S)
            self._connection.sock.connect(str(agent.socket))
        self.close = self._connection.close

    def ask(self, method, path, body=None):
        self._connection.request(method, path, body and json.dumps(body))
        reply = self._connection.getresponse()
        return reply.status, reply.read().decode()

    def events(self, job_id):
        allocs = json.loads(self.ask("GET", f"/v1/job/{job_id}/allocations")[1])
        states = (state for alloc in allocs for state in (alloc["TaskStates"] or {}).values())
        return [event for state in states for event in state["Events"]]


def test_a_crowd_of_callers_leaves_the_agent_enough_to_work_with(scene):
    agent = scene.agent
    job = agent.call("POST", "/v1/jobs/parse", {"JobHCL": scene.describe("true")})
    with scene.bounded(), leaving(agent.process.pid, 100), contextlib.ExitStack() as stack:
        for _ in range(101):
            caller = stack.enter_context(contextlib.closing(Caller(agent)))
            status, text = caller.ask("GET", "/v1/regions")
            if status != 200:
                break
        assert status == 503 and "LimitNOFILE" in text
        operator = stack.enter_context(contextlib.closing(Caller(agent, is_unix=True)))
        assert operator.ask("PUT", "/v1/jobs", {"Job": job})[0] == 200
        wait_until(lambda: "Exit Code: 0" in str(operator.events(job["ID"])), "the job to end")


@pytest.mark.full
def test_a_crowd_of_tasks_leaves_the_keeper_enough_to_work_with(scene):
    (keeper,) = scene.agent.helpers("keeper")
    rotating = "logs {\nmax_files = 5\nmax_file_size = 1\n}"
    writer = scene.submit(UNTIL_TOLD + "seq 300000; exit 9", body=rotating)
    alloc = scene.agent.wait_alloc(writer)

    def outcome(name):
        events = scene.state(name)["Events"]
        return [one for one in events if one["Type"] in ("Started", "Driver Failure")]

    with scene.bounded(), leaving(keeper, 45):
        for _ in range(12):
            name = scene.submit(IDLE, body=RETRYING + SMALL)
            event = wait_until(lambda name=name: outcome(name), "its start")[0]
            if event["Type"] != "Started":
                break
        assert "LimitNOFILE" in event["DisplayMessage"]
        (scene.folder(writer) / "go").touch()
        scene.agent.wait_alloc(writer, "failed")
        assert "Exit Code: 9" in str(scene.state(writer))
        assert scene.agent.logs(alloc["ID"], "main").split() == [*map(str, range(1, 300_001))]
        scene.agent.wait_alloc(name)  # In the writer's place.


def count_refusals(caller, logs):
    paths = logs, "/v1/client/stats", "/v1/corelet/cores/verify"
    replies = [caller.ask("GET", path) for path in paths]
    for status, text in replies:
        assert status == 200 or (status, "open files" in text) == (503, True), text
    return sum(status == 503 for status, _ in replies)


@pytest.mark.full
def test_an_agent_with_none_left_loses_no_task_and_says_why_it_starts_none(scene):
    """With one more left each time, another step of a start or an end is the one that fails."""
    agent = scene.agent
    share = cgroup_of(scene.bystanders[1].pid, "cpuset").parent / "cpuset.cpus"
    refusals = 0
    with (
        scene.bounded(),
        scene.leaking_no_descriptor(),
        contextlib.closing(Caller(agent)) as caller,
    ):
        for count in range(7):
            ending = scene.submit(UNTIL_TOLD + "echo last; exit 9")
            alloc, go = agent.wait_alloc(ending), scene.folder(ending) / "go"
            hcl = scene.describe("true", driver="exec", body=RETRYING)
            job = agent.call("POST", "/v1/jobs/parse", {"JobHCL": hcl})
            assert caller.ask("GET", "/v1/regions")[0] == 200
            logs = f"/v1/client/fs/logs/{alloc['ID']}?task=main&type=stdout&plain=true"
            with (
                leaving(agent.process.pid, count),
                socket.create_connection(("127.0.0.1", agent.port)),
            ):
                refusals += count_refusals(caller, logs)  # Before a task's end frees any.
                share.write_text(share.read_text())  # Brings on an audit.
                go.touch()
                assert caller.ask("PUT", "/v1/jobs", {"Job": job})[0] == 200
                wait_until(lambda job=job: len(caller.events(job["ID"])) > 1, "a try at its start")
                assert caller.ask("GET", "/v1/nodes")[0] == 200
                refusals += count_refusals(caller, logs)
            check_end(scene, ending)
            wait_until(lambda job=job: scene.state(job["ID"])["State"] == "dead", "the newcomer")
            state = scene.state(job["ID"])
            assert not state["Failed"] or "open files" in str(state["Events"])
            assert "internal error" not in str(state)
    assert refusals


def test_a_keeper_with_none_left_loses_no_task(scene):
    """Only a limit that is lowered under it brings it to that."""
    ending = scene.submit(UNTIL_TOLD + "echo last; exit 9")
    scene.agent.wait_alloc(ending)
    with leaving(scene.agent.helpers("keeper")[0], 0):
        newcomer = scene.submit("true", body=RETRYING)
        wait_until(lambda: "LimitNOFILE" in str(scene.state(newcomer)), "a refusal")
        (scene.folder(ending) / "go").touch()
        check_end(scene, ending)
    scene.agent.wait_alloc(newcomer, "complete")


def check_end(scene, job_id):
    alloc = scene.agent.wait_alloc(job_id, "failed")
    assert "Exit Code: 9" in str(scene.state(job_id))
    assert scene.agent.logs(alloc["ID"], "main") == "last\n"
