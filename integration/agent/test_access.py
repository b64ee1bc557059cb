"""Who can call a real agent, tried with real users, tasks and certificates."""

import contextlib
import grp
import json
import os
import shlex
import shutil
import signal
import socket
import stat
import subprocess

import pytest

from integration.guest_scripts.hosts import as_user
from integration.support.agent import ApiError, open_agent, wait_until
from integration.support.engine import IMAGE
from integration.support.running import job, task
from tests.support import require

STRANGER, USER = 54321, 54322
ACL = "acl { enabled = true }"


def curl(agent, *options, unix=False, through=(), **identity):
    """The status of a request for the list of jobs, or 0 if there was no connection."""
    require(shutil.which("curl"), "no curl")
    command = [
        *through,
        "curl",
        "-qs",
        "--noproxy",
        "*",
        "-m",
        "30",
        "-w",
        "\n%{http_code}",
        *options,
    ]
    command += ["--unix-socket", agent.socket] if unix else []
    done = subprocess.run([*command, f"{agent.address}/v1/jobs"], capture_output=True, **identity)
    return int(done.stdout.split()[-1])


def user(uid, *groups):
    return {"user": uid, "group": uid, "extra_groups": groups}


def submitter(agent, driver, *, config=""):
    """Runs a task, as root, that submits an empty body. Gives what the task was told."""
    arguments = ["wget", "-O-", "--post-data={}"]
    hcl = f"""
        job "submitter-{driver}" {{
          type = "batch"
          group "g" {{
            restart {{ attempts = 0 }}
            reschedule {{ attempts = 0 }}
            task "t" {{
              driver = "{driver}"
              user = "root"
              env {{ no_proxy = "*" }}
              config {{
                command = "/bin/busybox"
                args = {json.dumps([*arguments, f"{agent.address}/v1/jobs"])}
                {config}
              }}
            }}
          }}
        }}"""
    return agent.logs(agent.run(hcl, "failed")["ID"], "t", "stderr")


def status_of(agent, *arguments):
    try:
        with agent.open(*arguments) as reply:
            return reply.status
    except ApiError as error:
        return error.status


def test_by_default_only_root_gets_in_and_only_on_loopback(agent):
    assert (curl(agent), curl(agent, unix=True)) == (200, 200)
    assert curl(agent, **user(STRANGER)) == 403
    assert curl(agent, unix=True, **user(STRANGER)) == 0
    agent.socket.chmod(0o666)  # The file's mode is not all that guards it.
    assert curl(agent, unix=True, **user(STRANGER)) == 403
    with open("/proc/net/tcp") as table:
        listeners = [row[1] for row in map(str.split, table) if row[3] == "0A"]
    ours = [place for place in listeners if place.endswith(f":{agent.port:04X}")]
    assert ours == [f"0100007F:{agent.port:04X}"]


def test_the_configured_group_gets_in():
    group = next(one for one in grp.getgrall() if one.gr_gid)
    with open_agent(config=f'corelet {{ group = "{group.gr_name}" }}') as agent:
        for unix in False, True:
            assert curl(agent, unix=unix, **user(STRANGER, group.gr_gid)) == 200
        assert curl(agent, **user(STRANGER)) == 403


def test_a_caller_that_hangs_up_first_is_not_taken_for_root(agent):
    parsed = agent.call("POST", "/v1/jobs/parse", {"JobHCL": _IDLE_JOB, "Canonicalize": True})
    body = json.dumps({"Job": parsed})
    request = f"PUT /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    agent.process.send_signal(signal.SIGSTOP)
    try:
        os.seteuid(STRANGER)
        with socket.create_connection(("127.0.0.1", agent.port)) as connection:
            connection.sendall((request + body).encode())
    finally:
        os.seteuid(0)
        agent.process.send_signal(signal.SIGCONT)
    assert curl(agent) == 200
    assert agent.get("/v1/jobs") == []


_IDLE_JOB = """
    job "idle" {
      group "g" {
        count = 0
        task "t" {
          driver = "raw_exec"
          config { command = "/bin/true" }
        }
      }
    }"""


@pytest.mark.parametrize("driver", ["exec", "raw_exec"])
def test_a_task_cannot_submit_a_job_even_as_root(driver):
    with open_agent(config='client { options = { "user.denylist" = "none" } }') as agent:
        assert "HTTP/1.1 403" in submitter(agent, driver)


def test_a_container_on_the_hosts_network_cannot_submit_a_job(docker_engine):
    config = 'plugin "docker" {\n config { allow_privileged = true }\n}'
    with open_agent(docker_host=docker_engine.host, config=config) as agent:
        agent.wait_driver("docker")
        options = f'image = "{IMAGE}"\nnetwork_mode = "host"'
        assert "HTTP/1.1 403" in submitter(agent, "docker", config=options)


def test_a_task_cannot_use_the_unix_socket(agent):
    text = _IDLE_JOB.replace("count = 0", "").replace(
        'command = "/bin/true"',
        f'command = "{shutil.which("curl")}"\n'
        f'args = ["-qs", "--unix-socket", "{agent.socket}", "http://localhost/v1/jobs"]',
    )
    alloc = agent.run(text.replace('"idle" {', '"caller" {\ntype = "batch"'), "complete")
    assert "a task may not call the API" in agent.logs(alloc["ID"], "t")


def with_token(agent):
    return "-H", f"X-Nomad-Token: {agent.token}"


def test_root_in_another_pid_or_mount_namespace_needs_the_token(agent):
    for through in ["unshare", "--mount"], ["unshare", "--pid", "--fork"]:
        for unix in False, True:
            assert curl(agent, unix=unix, through=through) == 403
            assert curl(agent, "-H", "X-Nomad-Token: wrong", unix=unix, through=through) == 403
            assert curl(agent, *with_token(agent), unix=unix, through=through) == 200
    assert curl(agent, "-H", "X-Nomad-Token: of another cluster") == 200
    # A browser in a sandbox gets the page, which then asks for the token.
    page = ["curl", "-qsf", "--noproxy", "*", f"{agent.address}/ui"]
    assert b"<html" in subprocess.check_output(["unshare", "--mount", *page])


def test_a_container_that_corelet_did_not_start_needs_the_token(agent, docker_engine):
    def fetch(*options):
        engine = docker_engine.client
        container = engine.create_container(
            IMAGE,
            ["wget", "-O-", *options, f"{agent.address}/v1/jobs"],
            host_config=engine.create_host_config(network_mode="host"),
        )
        try:
            engine.start(container)
            engine.wait(container)
            return engine.logs(container).decode()
        finally:
            engine.remove_container(container, force=True)

    assert "HTTP/1.1 403" in fetch()
    assert "[]" in fetch("--header", f"X-Nomad-Token: {agent.token}")


def test_the_operator_needs_no_token_for_an_agent_with_mounts_of_its_own():
    with open_agent(start=False) as agent:
        agent.start(through=["unshare", "--mount"])
        assert (curl(agent), curl(agent, unix=True)) == (200, 200)
        assert curl(agent, through=["nsenter", "--mount", f"--target={agent.process.pid}"]) == 200
        assert curl(agent, through=["unshare", "--mount"]) == 403


@pytest.fixture
def agent_of_a_user():
    """It can write no cgroup, so its level is `affinity`."""
    with open_agent(start=False) as agent:
        os.chown(agent.home, USER, USER)
        agent.start(through=shlex.split(as_user(USER)))
        agent.headers = {"X-Nomad-Token": agent.token}
        assert "isolation level affinity" in agent.log
        yield agent


def test_an_agent_that_is_not_root_wants_the_token_of_those_it_cannot_see(agent_of_a_user):
    agent = agent_of_a_user
    assert curl(agent, **user(USER)) == curl(agent, unix=True, **user(USER)) == 200
    assert (curl(agent), curl(agent, *with_token(agent))) == (403, 200)
    # The Unix socket names the process, and that is enough to tell where it is.
    assert curl(agent, unix=True) == 200
    assert curl(agent, unix=True, through=["unshare", "--mount"]) == 403


def test_a_task_with_no_cgroup_needs_the_token(agent_of_a_user):
    agent = agent_of_a_user
    call = f"{shutil.which('curl')} -qs --noproxy 127.0.0.1 {agent.address}/v1/jobs"
    # The second has neither the task's environment nor its parent.
    script = f"""
        {call}; echo
        (/usr/bin/env -i /bin/sh -c 'read go; {call}' < fifo > out &)
        echo go > fifo; until grep -q . out; do usleep 20000; done; head -n1 out; echo
        {call} -H 'X-Nomad-Token: {agent.token}'
    """
    alloc = agent.run(job("caller", task("t", f"mkfifo fifo; {script}")), "complete")
    first, second, third = agent.logs(alloc["ID"], "t").splitlines()
    assert "a task may not call the API" in first
    assert "a task may not call the API" in second
    assert json.loads(third)[0]["ID"] == "caller"


def test_with_acls_every_tcp_caller_needs_the_token():
    with open_agent(config=ACL) as agent:
        token = agent.token
        assert stat.S_IMODE((agent.data_dir / "operator.token").stat().st_mode) == 0o600
        assert curl(agent) == curl(agent, "-H", "X-Nomad-Token: wrong") == 403
        assert curl(agent, unix=True) == 200
        agent.stop()
        agent.start()
        for header in f"X-Nomad-Token: {token}", f"Authorization: Bearer {token}":
            assert curl(agent, "-H", header, **user(STRANGER)) == 200
        assert token not in agent.log


def test_an_open_address_demands_a_token_of_strangers():
    """Both ends are in a network namespace of the test's own, which has only loopback."""
    config = 'bind_addr = "0.0.0.0"\ncorelet { public_metrics = true }'
    with open_agent(start=False, config=config) as agent:
        isolated = ["unshare", "--net", "sh", "-c", 'busybox ip link set lo up && exec "$@"', "-"]
        agent.start(through=isolated)
        inside = ["nsenter", "--net", f"--target={agent.process.pid}"]
        stranger = [*inside, f"--setuid={STRANGER}", f"--setgid={STRANGER}"]
        assert (curl(agent, through=inside), curl(agent, through=stranger)) == (200, 403)
        assert curl(agent, *with_token(agent), through=stranger) == 200
        for path in "/v1/agent/health", "/v1/metrics":
            assert curl(agent, "--request-target", path, through=stranger) == 200


def make_certificates(directory):
    """An authority, and a server's and a client's certificate from it."""
    require(shutil.which("openssl"), "no openssl")
    directory.mkdir(exist_ok=True)
    for name in "ca", "server", "client":
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
        command += f" -subj /CN={name} -keyout {name}.key -out {name}.pem"
        if name != "ca":
            command += " -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return ["--cacert", directory / "ca.pem"], [
        *("--cert", directory / "client.pem"),
        *("--key", directory / "client.key"),
    ]


@contextlib.contextmanager
def tls_agent(directory, *, verify, oldest="tls12"):
    config = f"""tls {{
        http = true
        tls_min_version = "{oldest}"
        ca_file = "{directory}/ca.pem"
        cert_file = "{directory}/server.pem"
        key_file = "{directory}/server.key"
        verify_https_client = {str(verify).lower()}
    }}"""
    with open_agent(config=config) as agent:
        agent.address = agent.address.replace("http", "https")
        yield agent


def test_mutual_tls_demands_a_certificate_from_the_authority_and_reloads(tmp_path):
    trust, ours = make_certificates(tmp_path / "ours")
    old_trust, foreign = make_certificates(tmp_path / "other")
    with tls_agent(tmp_path / "ours", verify=True) as agent:
        assert curl(agent, *trust, *ours, "--tls-max", "1.2") == 200
        assert curl(agent, *trust) == curl(agent, *trust, *foreign) == 0

        shutil.copy(tmp_path / "ours/ca.pem", tmp_path / "other/ca.pem")
        (tmp_path / "ours/server.key").write_text("damaged")
        agent.process.send_signal(signal.SIGHUP)
        agent.wait_log("the old certificates stay in use")
        assert curl(agent, *old_trust, *ours) == 200

        make_certificates(tmp_path / "ours")
        agent.process.send_signal(signal.SIGHUP)
        wait_until(lambda: curl(agent, *trust, *ours) == 200, "the new certificate")
        assert curl(agent, *old_trust, *ours) == 0


def test_tls_alone_lets_no_stranger_in(tmp_path):
    make_certificates(tmp_path)
    with tls_agent(tmp_path, verify=False, oldest="tls13") as agent:
        assert curl(agent, "-k", "--tls-max", "1.2") == 0
        assert (curl(agent, "-k"), curl(agent, "-k", **user(STRANGER))) == (200, 403)


def test_foreign_hosts_and_origins_are_refused():
    with open_agent(config='corelet { allowed_hosts = ["node.test"] }') as agent:
        assert curl(agent, "-H", "Host: node.test") == 200
        assert curl(agent, "-H", "Host: other.test") == 403
        assert curl(agent, "-H", "Origin: http://other.test") == 403


def test_limits(agent):
    assert status_of(agent, "PUT", "/v1/jobs", b" " * (9 << 20)) == 413
    assert status_of(agent, "GET", "/v1/jobs", None, {"Padding": "x" * 70_000}) == 431
    parsed = agent.call("POST", "/v1/jobs/parse", {"JobHCL": _IDLE_JOB, "Canonicalize": True})
    parsed["TaskGroups"][0]["Count"] = 10**9
    assert status_of(agent, "PUT", "/v1/jobs", {"Job": parsed}) == 400
    with contextlib.ExitStack() as held:
        for _ in range(512):
            held.enter_context(socket.create_connection(("127.0.0.1", agent.port)))
        assert (curl(agent), curl(agent, unix=True)) == (429, 200)
    wait_until(lambda: curl(agent) == 200, "room for a connection")
    assert agent.get("/v1/jobs") == []
