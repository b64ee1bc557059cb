"""A joined node's own HTTP API: it judges tokens as the servers do, and passes the rest on."""

import json
import re
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from integration.cluster.harness import open_cluster
from integration.support.agent import CORELET, ApiError, wait_until
from integration.support.browser import open_browser
from integration.support.running import IDLE, PATIENCE_S, job, task

NAMESPACE = "team-a"
SMALL = "resources {\ncpu = 20\nmemory = 32\n}\nidentity { env = true }"
SCRIPT = f"echo hello; echo $NOMAD_TOKEN > $NOMAD_ALLOC_DIR/token; {IDLE}"
ON_FIRST = 'constraint {\nattribute = "${node.unique.name}"\nvalue = "corelet1"\n}'


@pytest.fixture(scope="module")
def cluster():
    with open_cluster(acl=True, tls=True) as cluster:
        cluster.api.call("POST", f"/v1/namespace/{NAMESPACE}", {"Name": NAMESPACE})
        yield cluster


@pytest.fixture(scope="module")
def node(cluster):
    return cluster.add_node()


@pytest.fixture(scope="module")
def careless(cluster, node):
    """A second node, whose own settings have no ACLs and no TLS on its API."""
    careless = cluster.add_node(start=False)
    careless.joining, count = re.subn(
        r"\b((?:enabled|http|verify_https_client) += )true", r"\1false", careless.joining
    )
    assert count == 3
    careless.address = careless.address.replace("https:", "http:")
    careless.start()
    cluster.wait_node(careless)
    return careless


@pytest.fixture(scope="module")
def alloc(cluster, node):
    tasks = [task(driver, SCRIPT, driver=driver, body=SMALL) for driver in ("exec", "raw_exec")]
    text = job("web", *tasks, type="service", group=ON_FIRST)
    done = cluster.nomad(
        "job", "run", "-detach", f"-namespace={NAMESPACE}", "-", at=node, stdin=text
    )
    assert done.returncode == 0, done.stderr

    def find():
        for stub in node.get(f"/v1/allocations?namespace={NAMESPACE}"):
            if [one["State"] for one in (stub["TaskStates"] or {}).values()] == ["running"] * 2:
                return stub["ID"]
        return None

    alloc_id = wait_until(find, "both tasks")
    wait_until(lambda: node.logs(alloc_id, "exec"), "their output")
    return alloc_id


def status(member, path, token, body=None):
    try:
        member.open("PUT" if body else "GET", path, body, {"X-Nomad-Token": token}).close()
    except ApiError as error:
        return error.status
    return 200


def own_routes(alloc):
    """Each with a body if it is a write, and the least that it needs."""
    files = f"{alloc}?path=alloc/logs/exec.stdout.0"
    return [
        (f"/v1/client/allocation/{alloc}/stats", None, "read-job"),
        (f"/v1/client/allocation/{alloc}/checks", None, "read-job"),
        (f"/v1/client/allocation/{alloc}/signal", {"Signal": "SIGCONT"}, "alloc-lifecycle"),
        (f"/v1/client/fs/logs/{alloc}?task=exec&type=stdout", None, "read-logs"),
        *((f"/v1/client/fs/{verb}/{files}", None, "read-fs") for verb in ("cat", "stat", "stream")),
        (f"/v1/client/fs/readat/{files}&offset=1&limit=1", None, "read-fs"),
        (f"/v1/client/fs/ls/{alloc}", None, "read-fs"),
        ("/v1/client/stats", None, "node"),
        ("/v1/metrics", None, "node"),
        ("/v1/corelet/allocations", None, "node"),
        ("/v1/corelet/cores", None, "node"),
        ("/v1/corelet/cores/why?subject=web", None, "node"),
        ("/v1/corelet/cores/verify", None, "node"),
        ("/v1/agent/self", None, "agent"),
    ]


def grant(*capabilities, on=NAMESPACE):
    return f'namespace "{on}" {{ capabilities = {json.dumps(capabilities)} }}\n'


@pytest.mark.parametrize(
    "right", ["read-job", "alloc-lifecycle", "read-logs", "read-fs", "node", "agent"]
)
def test_each_right_opens_its_own_routes_and_no_others(cluster, node, alloc, right):
    rules = f'{right} {{ policy = "read" }}' if right in ("node", "agent") else grant(right)
    token = cluster.new_token(rules + '\nnamespace "default" { policy = "write" }')
    for path, body, need in own_routes(alloc):
        is_allowed = need == right or (need, right) == ("read-logs", "read-fs")
        assert status(node, path, token, body) == (200 if is_allowed else 403), path


def test_callers_without_a_good_token_get_nothing(cluster, node, alloc):
    restart = (f"/v1/client/allocation/{alloc}/restart", {"TaskName": "exec"}, "")
    operator = {"X-Nomad-Token": node.token}
    for path, body, _ in [*own_routes(alloc), restart, ("/v1/nodes", None, "")]:
        for token in ("", "nonsense", str(uuid.uuid4())):
            assert status(node, path, token, body) == 403, path
    assert status(node, "/v1/agent/health", "") == status(node, "/ui/", "") == 200
    assert status(node, "/v1/jobs", "", b" " * 100_000) == 413
    # The operator's token is for this node alone.
    assert node.call("GET", "/v1/corelet/allocations", headers=operator)[0]["ID"] == alloc
    assert status(node, "/v1/nodes", node.token) == 403


READ_JOB, OTHER = "read-job", "list-jobs"
POLICIES = {
    "a glob": ([grant(READ_JOB, on="t*")], 200),
    "a glob that does not match": ([grant(READ_JOB, on="t*b")], 403),
    "an exact rule before a glob": ([grant(READ_JOB, on="team-a*") + grant(OTHER)], 403),
    "the closer glob denies": ([grant(READ_JOB, on="*") + grant("deny", on="team*")], 403),
    "the closer glob allows": ([grant("deny", on="*") + grant(READ_JOB, on="team*")], 200),
    "a tie, one way": ([grant(READ_JOB, on="te*") + grant("deny", on="*-a")], 200),
    "a tie, the other way": ([grant("deny", on="te*") + grant(READ_JOB, on="*-a")], 403),
    "policies add up": ([grant(OTHER), grant(READ_JOB)], 200),
    "deny wins": ([grant(READ_JOB), f'namespace "{NAMESPACE}" {{ policy = "deny" }}'], 403),
    "a short form": ([f'namespace "{NAMESPACE}" {{ policy = "read" }}'], 200),
}


@pytest.mark.parametrize("through_a_role", [False, pytest.param(True, marks=pytest.mark.full)])
def test_policies_mean_what_they_mean_to_the_server(cluster, node, alloc, through_a_role):
    api = cluster.api
    for case, (texts, expected) in POLICIES.items():
        names = [cluster.new_policy(text) for text in texts]
        fields = {"Policies": names}
        if through_a_role:
            role = {"Name": names[0], "Policies": [{"Name": name} for name in names]}
            fields = {"Roles": [{"ID": api.call("POST", "/v1/acl/role", role)["ID"]}]}
        token = api.call("POST", "/v1/acl/token", {"Type": "client", **fields})["SecretID"]
        theirs = status(api, f"/v1/job/web?namespace={NAMESPACE}", token)
        ours = status(node, f"/v1/client/allocation/{alloc}/checks", token)
        assert (ours, theirs) == (expected, expected), case


def test_a_workload_has_the_policies_of_its_job(cluster, node, alloc):
    cluster.new_policy(grant("read-logs"), JobACL={"Namespace": NAMESPACE, "JobID": "web"})
    token = wait_until((node.data_dir / "alloc" / alloc / "alloc" / "token").read_text).strip()
    assert status(node, f"/v1/client/fs/logs/{alloc}?task=exec&type=stdout", token) == 200
    assert status(node, f"/v1/client/fs/ls/{alloc}", token) == 403


@pytest.mark.parametrize("at", ["node", "careless"])
def test_exec_into_a_task_that_sees_the_host_needs_more(cluster, alloc, at, request):
    """`careless` does not have the allocation, so it passes the websocket on."""
    at = request.getfixturevalue(at)

    def run(name, *capabilities):
        token = cluster.new_token(grant("read-job", *capabilities))
        words = ["alloc", "exec", f"-namespace={NAMESPACE}", f"-task={name}", alloc]
        script = ["/bin/busybox", "sh", "-c", "cat; exit 7"]
        return cluster.nomad(*words, *script, at=at, token=token, stdin="x" * 300_000)

    for done in run("exec", "alloc-exec"), run("raw_exec", "alloc-exec", "alloc-node-exec"):
        assert (done.returncode, len(done.stdout)) == (7, 300_000), done.stderr
    for done in run("exec"), run("raw_exec", "alloc-exec"):
        assert (done.returncode, done.stdout) == (1, ""), done.stderr


def test_a_node_with_acls_off_opens_no_hole(cluster, careless, alloc):
    for path in "/v1/corelet/cores", "/v1/nodes", f"/v1/client/fs/ls/{alloc}":
        assert status(careless, path, "") == 403, path
        assert status(careless, path, cluster.token) == 200, path


def test_blocking_queries_and_streams_are_passed_on(cluster, node):
    with node.open("GET", "/v1/namespaces") as reply:
        index = reply.headers["X-Nomad-Index"]
    with (
        node.open("GET", "/v1/event/stream?topic=NodePool") as events,
        ThreadPoolExecutor() as pool,
    ):
        blocked = pool.submit(node.get, f"/v1/namespaces?index={index}")
        node.call("POST", "/v1/node/pool/late", {"Name": "late"})
        assert any(b'"late"' in line for line in events)
        assert not blocked.done()
        node.call("POST", "/v1/namespace/late", {"Name": "late"})
        assert "late" in [one["Name"] for one in blocked.result()]


def test_what_is_meant_for_this_agent_never_acts_on_a_server(cluster, node, careless):
    assert status(node, "/v1/agent/force-leave?node=server1.global", cluster.token, b"{}") == 404
    assert node.get("/v1/agent/self")["config"]["NodeName"] == node.name
    other_id = cluster.wait_node(careless)["ID"]
    for words in ["own=1"], [f"-node-id={other_id}", "other=1"]:
        done = cluster.nomad("node", "meta", "apply", *words, at=node)
        assert done.returncode == 0, done.stderr
    dynamic = [one.get("/v1/client/metadata")["Dynamic"] for one in (node, careless)]
    assert dynamic == [{"own": "1"}, {"other": "1"}]


def test_both_command_lines_work_at_the_node(cluster, node, alloc):
    env = cluster.command_env(node) | {"NOMAD_NAMESPACE": NAMESPACE}
    shared = [
        (["job", "status", "web"], alloc[:8]),
        (["node", "status"], node.name),
        (["alloc", "status", alloc], "raw_exec"),
        (["alloc", "logs", "-task=exec", alloc], "hello"),
        (["alloc", "exec", "-task=exec", alloc, "/bin/busybox", "echo", "inside"], "inside"),
    ]
    runs = [([cluster.binary, *words], text) for words, text in shared]
    runs += [([cluster.binary, "node", "status", "-self"], node.name)]
    runs += [([*CORELET, *words], text) for words, text in [*shared, (["cores"], node.name)]]
    for command, text in runs:
        done = subprocess.run(
            command, env=env, input="", capture_output=True, text=True, timeout=PATIENCE_S
        )
        assert (done.returncode, done.stderr) == (0, ""), command
        assert text in done.stdout, command


@pytest.mark.full
def test_the_page_shows_this_nodes_allocations(cluster, careless, alloc):
    here = ON_FIRST.replace("corelet1", careless.name)
    careless.run(job("near", task("t", SCRIPT, body=SMALL), type="service", group=here))
    token = cluster.new_token(grant("read-job", "read-logs", on="*") + 'node { policy = "read" }')
    with open_browser() as browser:
        browser.open(f"{careless.address}/ui")
        browser.wait_text("#link", "signed out")
        browser.fill("#token", token)
        browser.evaluate("document.querySelector('#sign-in').requestSubmit()")
        browser.wait_text(".job h3", "near")
        browser.press("l")
        browser.wait_text("#log", "hello")
        assert browser.texts(".job h3") == ["near"]
        assert browser.faults() == []


@pytest.mark.full
def test_with_no_server_the_node_still_answers_for_itself():
    with open_cluster(acl=True) as cluster:
        node = cluster.add_node()
        node.get("/v1/corelet/cores")
        cluster.servers[0].kill()
        assert status(node, "/v1/corelet/cores", cluster.token) == 200
        assert status(node, "/v1/corelet/cores", node.token) == 200
        assert status(node, "/v1/corelet/cores", str(uuid.uuid4())) == 503
        with pytest.raises(ApiError, match=r"502: cannot reach a server.*server_http_addresses"):
            node.get("/v1/jobs")


@pytest.mark.full
def test_servers_without_acls():
    with open_cluster() as cluster:
        usual, strict = cluster.add_node(), cluster.add_node(config="acl { enabled = true }")
        for path in "/v1/corelet/cores", "/v1/nodes":
            assert status(usual, path, "") == 200
            assert status(strict, path, "") == status(strict, path, "anything") == 403
            assert status(strict, path, strict.token) == 200
            with pytest.raises(ApiError, match="403: Permission denied: pages from the Origin"):
                usual.call("GET", path, headers={"Origin": "http://elsewhere.invalid"})
