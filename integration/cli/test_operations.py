"""The stock `nomad` CLI against a real agent, under each driver."""

import contextlib
import json
import os
import pty
import re
import select
import shutil
import subprocess
import termios
from pathlib import Path

import attrs
import pytest

from integration.support.agent import ApiError, open_agent, read_until, wait_until
from integration.support.engine import IMAGE
from integration.support.running import PATIENCE_S
from tests.support import require

SCRIPT = """
cd $NOMAD_TASK_DIR
trap 'echo got-hup' HUP
trap 'busybox seq 300000; echo flooded' USR1
trap exit INT TERM
echo content > file
echo key > $NOMAD_SECRETS_DIR/key
busybox ln -sf ../secrets/key link-to-secret
busybox ln -sf /etc/passwd link-out
busybox mkfifo fifo
echo started
while :; do busybox sleep 0.1; done
"""


@attrs.frozen
class Cli:
    agent: object
    alloc_id: str

    @property
    def env(self):
        return {"NOMAD_ADDR": self.agent.address, "NOMAD_CLI_NO_COLOR": "1"}

    def command(self, words, *rest):
        return [shutil.which("nomad"), *words.split(), self.alloc_id[:8], *rest]

    def run(self, words, *rest, code=0, input=""):
        done = subprocess.run(
            self.command(words, *rest),
            env=self.env,
            input=input,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    @contextlib.contextmanager
    def start(self, words, *rest, **streams):
        streams = streams or {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(self.command(words, *rest), env=self.env, **streams) as process:
            try:
                yield process
            finally:
                process.kill()

    def state(self):
        return self.agent.get(f"/v1/allocation/{self.alloc_id}")["TaskStates"]["t"]

    def wait_started(self, times):
        def has_started():
            return self.agent.logs(self.alloc_id, "t").count("started") == times

        wait_until(has_started, "the task to start")


@pytest.fixture(scope="module", params=["raw_exec", "exec", "docker"])
def cli(request):
    require(shutil.which("nomad"), "no nomad binary on PATH")
    driver = request.param
    host = request.getfixturevalue("docker_engine").host if driver == "docker" else None
    image = f'image = "{IMAGE}"' if host else ""
    script = SCRIPT.replace("busybox", "/bin/busybox")
    with open_agent(docker_host=host) as agent:
        agent.wait_driver(driver)
        alloc = agent.run(f"""
            job "served" {{
              group "g" {{
                task "t" {{
                  driver = "{driver}"
                  logs {{ max_file_size = 1 }}
                  config {{
                    {image}
                    command = "/bin/busybox"
                    args = {json.dumps(["sh", "-c", script])}
                  }}
                }}
              }}
            }}""")
        running = Cli(agent, alloc["ID"])
        running.wait_started(1)
        yield running


def test_signal(cli):
    cli.run("alloc signal -s SIGHUP")
    wait_until(lambda: "got-hup" in cli.run("alloc logs").stdout, "the task to get the signal")
    assert "Signaling" in [event["Type"] for event in cli.state()["Events"]]
    assert "name one such as" in cli.run("alloc signal -s SIGNONE", code=1).stderr


def test_following_logs_loses_nothing_across_rotation(cli):
    with cli.start("alloc logs -f -stdout") as follower:
        read_until(follower.stdout.fileno(), b"started\n")
        cli.run("alloc signal -s SIGUSR1")
        lines = read_until(follower.stdout.fileno(), b"flooded\n").decode().split()
    assert lines[-300_001:-1] == [str(number) for number in range(1, 300_001)]
    assert "t.stdout.1" in cli.run("alloc fs", "alloc/logs").stdout
    assert cli.run("alloc logs -tail -n 2").stdout == "300000\nflooded\n"


def test_following_both_streams_from_the_end(cli):
    with cli.start("alloc logs -f") as follower:

        def has_output():
            cli.run("alloc signal -s SIGHUP")
            return select.select([follower.stdout], [], [], 0.3)[0]

        wait_until(has_output, "new output")
        assert "flooded" not in read_until(follower.stdout.fileno(), b"got-hup\n").decode()


def test_exec(cli):
    script = "/bin/busybox cat; echo $NOMAD_TASK_NAME >&2; exit 7"
    typed = "a line of input\n" * 20_000
    done = cli.run("alloc exec -t=false", "/bin/busybox", "sh", "-c", script, code=7, input=typed)
    assert (done.stdout == typed, done.stderr) == (True, "t\n")


def test_exec_of_a_missing_program_says_so(cli):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with cli.start("alloc exec -t=false", "/none", **streams) as process:
        assert b"/none" in process.communicate(timeout=PATIENCE_S)[0]
        assert process.returncode != 0


def test_exec_with_a_terminal(cli):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (31, 97))
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    script = "echo ready; read word; /bin/busybox stty size; echo got-$word; exit 3"
    with (
        open(ours, "rb"),
        open(theirs, "rb"),
        cli.start("alloc exec -t", "/bin/busybox", "sh", "-c", script, **streams) as process,
    ):
        read_until(ours, b"ready")
        os.write(ours, b"this\r")
        assert "31 97" in read_until(ours, b"got-this").decode()
        assert process.wait(PATIENCE_S) == 3


def test_a_command_ends_when_its_caller_is_killed(cli):
    marker = f"{os.getpid()}0"

    def is_running():
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                if path.read_bytes() == f"/bin/busybox\0sleep\0{marker}\0".encode():
                    return True
        return False

    with cli.start("alloc exec -t=false", "/bin/busybox", "sleep", marker):
        wait_until(is_running, "the command to start")
    wait_until(lambda: not is_running(), "the command to end")


def test_files(cli):
    assert re.search(r"^p.* fifo$", cli.run("alloc fs", "t/local").stdout, re.MULTILINE)
    assert cli.run("alloc fs", "t/local/file").stdout == "content\n"
    assert cli.run("alloc fs -tail -c 3", "t/local/file").stdout == "nt\n"
    assert "8 B" in cli.run("alloc fs -stat", "t/local/file").stdout
    with cli.start("alloc fs -f", "t/local/file") as follower:
        read_until(follower.stdout.fileno(), b"content\n")
        with (cli.agent.data_dir / "alloc" / cli.alloc_id / "t/local/file").open("a") as file:
            file.write("more\n")
        assert read_until(follower.stdout.fileno(), b"\n").decode() == "more\n"


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("secrets/key", 403),
        ("local/link-to-secret", 403),
        ("local/link-out", 403),
        ("local/fifo", 400),
    ],
)
def test_files_that_are_never_served(cli, path, status):
    assert os.path.exists(cli.agent.data_dir / "alloc" / cli.alloc_id / "t" / path)
    for route in "cat", "readat", "stream":
        with pytest.raises(ApiError) as refusal:
            cli.agent.open("GET", f"/v1/client/fs/{route}/{cli.alloc_id}?path=t/{path}")
        assert refusal.value.status == status


def test_statistics(cli):
    script = "echo ready; while :; do :; done"
    with cli.start("alloc exec -t=false", "/bin/busybox", "sh", "-c", script) as busy:
        read_until(busy.stdout.fileno(), b"ready")

        def is_busy():
            usage = cli.agent.get(f"/v1/client/allocation/{cli.alloc_id}/stats")["ResourceUsage"]
            return usage["CpuStats"]["Percent"] > 10

        wait_until(is_busy, "the task's use of cpu to show")
    text = cli.run("alloc status -stats").stdout
    assert re.search(r"[0-9.]+ [KM]iB/300 MiB", text) and "Throttled Periods" in text
    with cli.agent.open("GET", "/v1/metrics?format=prometheus") as reply:
        assert re.search(rb'allocs_memory_usage\{.*job="served".*\} [1-9]', reply.read())


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("node status -self -stats", "Host Resource Utilization"),
        ("server members", "alive"),
        ("agent-info", "node_id"),
    ],
)
def test_the_agent_describes_itself(agent, words, expected):
    require(shutil.which("nomad"), "no nomad binary on PATH")
    command = [shutil.which("nomad"), *words.split()]
    done = subprocess.run(command, env=Cli(agent, "").env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert expected in done.stdout


def test_restart(cli):
    for count, words in enumerate(["alloc restart", "alloc restart -all-tasks"], start=1):
        cli.run(words)
        cli.wait_started(count + 1)
        wait_until(lambda: cli.state()["State"] == "running", "the task to run")
        assert cli.state()["Restarts"] == count
