"""Both command lines against a corelet agent, and ours against a real Nomad."""

import contextlib
import json
import os
import random
import re
import select
import shutil
import signal
import subprocess
import termios
import uuid

import pytest

from integration.agent.test_agent import make_certificate
from integration.peer import nomad_agent
from integration.support.agent import CORELET, open_agent, read_until, wait_until
from integration.support.running import LOOP, PATIENCE_S, job, mask_of, pids_of, task
from tests.support import require

SERVICE = (
    "trap 'echo got usr1; echo warned >&2' USR1; trap 'exit 0' INT TERM; "
    rf"printf 'one\n\033[2J\377\nthree\n' | tee local/note; {LOOP}"
)
OUTPUT = b"one\n\x1b[2J\xff\nthree\n"
SMALL = "resources {\n cpu = 20\n memory = 64\n}"


class Cli:
    def __init__(self, program, address, folder, **env):
        self.program, self.folder = program, folder
        self.env = {"PATH": os.environ["PATH"], "NOMAD_ADDR": address, **env}
        self.jobs = []

    def __call__(self, *words, status=0, input=b""):
        done = subprocess.run(
            [*self.program, *words],
            env=self.env,
            input=input,
            capture_output=True,
            timeout=PATIENCE_S,
        )
        assert done.returncode == status, done
        assert b"Traceback" not in done.stderr
        return done

    def text(self, *words, **options):
        done = self(*words, **options)
        return (done.stdout + done.stderr).decode()

    @contextlib.contextmanager
    def started(self, *words, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        with subprocess.Popen([*self.program, *words], env=self.env, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def write_job(self, script, *, body=SMALL, config="", type="service", group=""):
        name = f"cli{uuid.uuid4().hex[:8]}"
        path = self.folder / f"{name}.hcl"
        main = task("main", script, body=body, config=config)
        if type == "service":  # `job run` waits for its health.
            group += '\nupdate { min_healthy_time = "200ms" }'
        path.write_text(job(name, main, type=type, group=group))
        self.jobs.append(name)
        return name, path

    def allocs(self, name):
        allocs = json.loads(self("job", "status", "-json", name).stdout)[0]["Allocations"]
        return sorted(allocs, key=lambda alloc: alloc["CreateIndex"])

    def run_service(self, **options):
        """The job's ID, and the start of its allocation's, once the task has written."""
        name, path = self.write_job(SERVICE, **options)
        self("job", "run", path)
        wait_until(lambda: self.allocs(name)[0]["ClientStatus"] == "running")
        alloc = self.allocs(name)[0]["ID"][:7]
        self.wait_logs(alloc, OUTPUT)
        return name, alloc

    def wait_logs(self, alloc, expected):
        wait_until(lambda: self("alloc", "logs", alloc).stdout == expected, repr(expected))


@pytest.fixture(scope="module")
def corelet_address():
    with open_agent() as agent:
        yield agent.address


@pytest.fixture(scope="module")
def nomad_address(tmp_path_factory):
    require(os.geteuid() == 0, "only root can run Nomad's client")
    home = tmp_path_factory.mktemp("nomad")
    with nomad_agent(home, client=True) as nomad:
        yield nomad.address

        def is_collected():  # Until then each task's secrets folder is a mount.
            with contextlib.suppress(json.JSONDecodeError):  # The reply is empty.
                nomad.call("PUT", "/v1/client/gc")
            return not any(home.glob("data/alloc/*"))

        wait_until(is_collected, "Nomad to remove the allocations")


@pytest.fixture
def cli(request, tmp_path):
    client, _, server = request.param.split()
    address = request.getfixturevalue(f"{server}_address")
    program = CORELET
    if client == "nomad":
        program = [shutil.which(os.environ.get("NOMAD", "nomad"))]
        require(program[0], "no nomad binary: put one on PATH, or name it in $NOMAD")
    yield (cli := Cli(program, address, tmp_path))
    cleaner = Cli(CORELET, address, tmp_path)
    listed = cleaner.text("job", "status") if cli.jobs else ""
    if left := [name for name in cli.jobs if name in listed]:
        cleaner("job", "stop", *left)


def pairs(*names):
    return pytest.mark.parametrize("cli", names, indirect=True)


OURS = ("corelet to corelet", "corelet to nomad")
every_pair = pairs("nomad to corelet", *OURS)


@every_pair
def test_run_status_signal_restart_and_stop(cli):
    name, alloc = cli.run_service()
    assert name in cli.text("job", "status")
    assert alloc in cli.text("job", "status", name[:-1])
    assert 'Task "main" is "running"' in cli.text("alloc", "status", alloc)
    assert "ready" in cli.text("node", "status")
    assert alloc in cli.text("node", "status", "-self")
    assert json.loads(cli("job", "inspect", name).stdout)["Job"]["ID"] == name
    cli("job", "plan", cli.folder / f"{name}.hcl")

    cli("alloc", "signal", "-s", "SIGUSR1", alloc, "main")
    cli.wait_logs(alloc, OUTPUT + b"got usr1\n")
    cli("alloc", "restart", alloc)
    cli.wait_logs(alloc, OUTPUT + b"got usr1\n" + OUTPUT)
    wait_until(lambda: cli.allocs(name)[0]["ClientStatus"] == "running")
    cli("job", "restart", "-on-error=fail", name)
    cli.wait_logs(alloc, OUTPUT + b"got usr1\n" + OUTPUT * 2)

    assert pids_of(name)
    cli("job", "stop", name)
    wait_until(lambda: not pids_of(name), "the task to end")
    assert "dead (stopped)" in cli.text("job", "status", name)
    cli("job", "stop", "-purge", name)
    cli("job", "status", name, status=1)


@every_pair
def test_logs_and_files(cli):
    _, alloc = cli.run_service()
    assert cli("alloc", "logs", "-tail", "-n", "1", alloc).stdout == b"three\n"
    assert cli("alloc", "logs", "-tail", "-c=3", alloc).stdout == b"ee\n"
    assert "note" in cli.text("alloc", "fs", alloc, "main/local")
    assert "-rw" in cli.text("alloc", "fs", "-stat", alloc, "main/local/note")
    assert cli("alloc", "fs", alloc, "main/local/note").stdout == OUTPUT
    assert cli("alloc", "fs", "-tail", "-n=1", alloc, "main/local/note").stdout == b"three\n"
    assert cli("alloc", "fs", alloc, "missing", status=1).stdout == b""

    with (
        cli.started("alloc", "logs", "-f", alloc) as both,
        cli.started("alloc", "logs", "-f", "-tail", "-n=1", "-stdout", alloc) as tail,
        cli.started("alloc", "fs", "-f", alloc, "alloc/logs/main.stdout.0") as file,
    ):
        assert read_until(tail.stdout.fileno(), b"three\n") == b"three\n"
        assert read_until(file.stdout.fileno(), b"three\n") == OUTPUT

        def has_joined():  # It follows from the end, and gives no sign of when it begins.
            cli("alloc", "signal", "-s", "SIGUSR1", alloc)
            return len(select.select([both.stdout, both.stderr], [], [], 1)[0]) == 2

        wait_until(has_joined, "both streams")
        read_until(both.stderr.fileno(), b"warned")
        for follower in (both, tail, file):
            assert b"three" not in read_until(follower.stdout.fileno(), b"got usr1")


@every_pair
def test_exec_with_pipes_and_with_a_terminal(cli):
    _, alloc = cli.run_service()
    shell = ("alloc", "exec", alloc, "/bin/busybox", "sh")
    done = cli(*shell, "-c", "echo $NOMAD_TASK_NAME; echo err >&2; exit 3", status=3)
    assert (done.stdout, done.stderr) == (b"main\n", b"err\n")
    data = random.Random(0).randbytes(2 << 20)  # More than the buffers on the way hold.
    assert cli(*shell, "-c", "cat; sleep 1", input=data).stdout == data
    assert cli("alloc", "exec", "-i=false", alloc, "/bin/busybox", "cat", input=b"x").stdout == b""

    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal, "rb", 0):
        termios.tcsetwinsize(terminal, (31, 101))
        modes = termios.tcgetattr(terminal)
        with cli.started(*shell, stdin=terminal, stdout=terminal, stderr=terminal) as process:
            read_until(keyboard, b"# ")
            assert not termios.tcgetattr(terminal)[3] & termios.ICANON
            # One job, in a subshell: else Ctrl-C may reach only an stty that is already exiting.
            keys.write(b"(while :; do stty size; sleep 0.1; done)\r")
            read_until(keyboard, b"31 101")
            termios.tcsetwinsize(terminal, (42, 120))
            process.send_signal(signal.SIGWINCH)
            read_until(keyboard, b"42 120")
            keys.write(b"\x03")  # Ctrl-C is for the remote loop.
            read_until(keyboard, b"# ")
            keys.write(b"exit 7\r")
            assert process.wait(PATIENCE_S) == 7
        assert termios.tcgetattr(terminal) == modes


@every_pair
def test_a_job_that_does_not_fit_exits_2(cli):
    # For a service, Nomad's CLI would wait for the deployment until its deadline.
    name, path = cli.write_job("true", body="resources { cores = 999 }", type="batch")
    assert '"cores" exhausted' in cli.text("job", "plan", path, status=1)
    assert '"cores" exhausted' in cli.text("job", "run", path, status=2)
    assert '"cores" exhausted' in cli.text("job", "status", name)


@pairs(*OURS)
def test_ours_does_not_wait_for_a_service_that_does_not_fit(cli):
    _, path = cli.write_job("true", body="resources { cores = 999 }")
    assert '"cores" exhausted' in cli.text("job", "run", path, status=2)


@pairs(*OURS)
def test_run_follows_a_job_to_its_end(cli):
    once = "reschedule { attempts = 0 }"
    _, path = cli.write_job("exit 4", type="batch", group=once)
    text = cli.text("job", "run", path, status=1)
    assert "Terminated: Exit Code: 4" in text
    assert "task 'main' failed" in text
    name, path = cli.write_job("true", type="batch", group=once)
    assert "Started" in cli.text("job", "run", "-", input=path.read_bytes())
    wait_until(lambda: cli.allocs(name)[0]["ClientStatus"] == "complete")
    assert "is complete" in cli.text("job", "run", path)


@pairs(*OURS)
def test_replacing_waits_for_the_new_allocation(cli):
    name, alloc = cli.run_service()
    path = cli.folder / f"{name}.hcl"
    path.write_text(path.read_text().replace("got usr1", "changed"))
    cli("job", "plan", path, status=1)
    cli("job", "run", "-check-index=1", path, status=1)
    cli("job", "run", path)
    assert cli.allocs(name)[1]["ClientStatus"] == "running"
    cli("job", "restart", "-reschedule", name)
    assert cli.allocs(name)[2]["ClientStatus"] == "running"
    cli("alloc", "stop", cli.allocs(name)[2]["ID"])
    assert cli.allocs(name)[2]["ClientStatus"] == "complete"
    wait_until(lambda: len(cli.allocs(name)) == 4, "a replacement")
    cli("job", "stop", name)
    assert not pids_of(name)
    cli("alloc", "exec", alloc, "true", status=1)


@pairs(*OURS)
def test_a_mistake_that_the_agent_finds_is_shown_at_its_line(cli):
    _, path = cli.write_job("true", body="resources {\n cores = 1\n cpu = 100\n}")
    assert f"{path}:" in cli.text("job", "run", path, status=1)


@pairs("corelet to corelet")
def test_our_agent_explains_more(cli):
    _, path = cli.write_job("true", config="comand = 1")
    line = 1 + path.read_text().partition("comand")[0].count("\n")
    assert f"{path}:{line}:" in cli.text("job", "run", path, status=1)
    _, path = cli.write_job("true", body="resources { cores = 999 }")
    assert "999" in cli.text("job", "run", path, status=2).partition("Cannot place")[2]

    name, alloc = cli.run_service(body="resources { cores = 1 }")
    [cpu] = mask_of(min(pids_of(name)))
    assert re.search(rf"Reserved CPUs += {cpu}\n", cli.text("alloc", "status", "-stats", alloc))
    assert f"\n{cpu}     {alloc}" in cli.text("node", "status", "-self", "-stats", "-verbose")
    # This is no variable of Nomad's, so it runs only if the file's $${ } reached the agent.
    cli("job", "run", cli.write_job("test ${UNSET:-a} = a", type="batch")[1])


@pairs("corelet to corelet")
def test_following_ends_quietly(cli):
    _, alloc = cli.run_service()
    with cli.started("alloc", "logs", "-f", "-stdout", "-stderr", alloc) as process:
        read_until(process.stdout.fileno(), b"three")
        process.send_signal(signal.SIGINT)
        assert (process.wait(PATIENCE_S), process.stderr.read()) == (130, b"")
    with cli.started("alloc", "exec", alloc, "/bin/busybox", "yes", stdin=subprocess.PIPE) as yes:
        read_until(yes.stdout.fileno(), b"y\n")
        yes.stdout.close()
        assert (yes.wait(PATIENCE_S), yes.stderr.read()) == (141, b"")


def test_tls_a_token_and_the_unix_socket(tmp_path):
    make_certificate(tmp_path)
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    config = f"""
        acl {{ enabled = true }}
        tls {{
          http = true
          verify_https_client = true
          ca_file = "{cert}"
          cert_file = "{cert}"
          key_file = "{key}"
        }}"""
    with open_agent(config=config) as agent:
        _, alloc = Cli(CORELET, f"unix://{agent.socket}", tmp_path).run_service()
        cli = Cli(CORELET, agent.address.replace("http", "https"), tmp_path)
        assert "NOMAD_CACERT" in cli.text("job", "status", status=1)
        cli.env["NOMAD_CACERT"] = cert
        assert "NOMAD_CLIENT_CERT" in cli.text("job", "status", status=1)
        cli.env |= {"NOMAD_CLIENT_CERT": cert, "NOMAD_CLIENT_KEY": key}
        assert "NOMAD_TOKEN" in cli.text("job", "status", status=1)
        cli.env["NOMAD_TOKEN"] = agent.token
        cli("job", "status", "-tls-server-name=other", status=1)
        cli("job", "status", "-tls-server-name=other", "-tls-skip-verify")
        data = random.Random(0).randbytes(1 << 20)
        assert cli("alloc", "exec", alloc, "/bin/busybox", "cat", input=data).stdout == data
