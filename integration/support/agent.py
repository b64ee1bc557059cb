"""A real `corelet agent` process with a port, a data directory and a parent cgroup of its own.

The `agent` fixture gives a running one. For other settings use `open_agent`.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid
from pathlib import Path

from corelet.cgroupslib import pidfd_open
from integration.support.engine import free_port
from integration.support.running import PATIENCE_S
from tests.support import require

PEER_CONFIG = Path(__file__).parents[1] / "peer/nomad.hcl"
CORELET = (sys.executable, "-m", "corelet")

_POLL_S = PATIENCE_S / 1200  # In a slow guest, quick polls would take the cpu from the work.


class ApiError(Exception):
    def __init__(self, status, text):
        super().__init__(f"HTTP {status}: {text}")
        self.status, self.text = status, text


def wait_until(probe, what="the condition", timeout_s=PATIENCE_S):
    """The first true result of `probe`."""
    deadline = time.monotonic() + timeout_s
    while not (result := probe()):
        assert time.monotonic() < deadline, f"waited {timeout_s:g}s for {what}"
        time.sleep(_POLL_S)
    return result


def read_until(descriptor, wanted):
    """The bytes read by the time `wanted` is among them. Other output buys no more time."""
    seen, deadline = b"", time.monotonic() + PATIENCE_S
    while wanted not in seen:
        left = deadline - time.monotonic()
        assert left > 0, seen[-2000:]
        assert select.select([descriptor], [], [], left)[0], seen[-2000:]
        seen += (chunk := os.read(descriptor, 1 << 20))
        assert chunk, seen[-2000:]
    return seen


def has_ended(pid):
    try:
        pidfd = pidfd_open(pid)
    except ProcessLookupError:
        return True
    with open(pidfd, "rb") as process:
        return bool(select.select([process], [], [], 0)[0])


class Api:
    """Nomad's HTTP API on a loopback port, whoever serves it."""

    def __init__(self):
        self.port = free_port()
        self.address = f"http://127.0.0.1:{self.port}"
        self.ssl_context = None  # For an https `address`.
        self.headers = {}  # Sent with every request.

    def open(self, method, path, body=None, headers=None):
        """The raw reply, for streams and headers. Raises `ApiError` unless it is a success."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = self.headers | (headers or {})
        request = urllib.request.Request(self.address + path, data, headers, method=method)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self.ssl_context)
        )
        try:
            return opener.open(request, timeout=PATIENCE_S)
        except urllib.error.HTTPError as error:
            with error:
                raise ApiError(error.code, error.read().decode(errors="replace")) from None

    def call(self, method, path, body=None, headers=None):
        with self.open(method, path, body, headers) as reply:
            return json.loads(reply.read() or "null")

    def get(self, path):
        return self.call("GET", path)

    def submit(self, hcl):
        """Returns the job's id."""
        job = self.call("POST", "/v1/jobs/parse", {"JobHCL": hcl, "Canonicalize": True})
        self.call("PUT", "/v1/jobs", {"Job": job})
        return job["ID"]

    def allocs(self, job_id):
        """Oldest first."""
        stubs = self.get(f"/v1/job/{job_id}/allocations")
        return sorted(stubs, key=lambda stub: (stub["CreateIndex"], stub["Name"]))

    def wait_alloc(self, job_id, status="running"):
        """The job's first allocation with that ClientStatus, in full."""

        def find():
            return [stub for stub in self.allocs(job_id) if stub["ClientStatus"] == status]

        try:
            return self.get(f"/v1/allocation/{wait_until(find, f'{job_id} {status}')[0]['ID']}")
        except AssertionError as error:
            raise AssertionError(f"{error}: {self.allocs(job_id)}") from None

    def run(self, hcl, status="running"):
        return self.wait_alloc(self.submit(hcl), status)

    def logs(self, alloc_id, task, stream="stdout"):
        query = f"task={task}&type={stream}&plain=true&origin=start&offset=0"
        with self.open("GET", f"/v1/client/fs/logs/{alloc_id}?{query}") as reply:
            return reply.read().decode(errors="replace")

    def node(self):
        return self.get(f"/v1/node/{self.get('/v1/nodes')[0]['ID']}")

    def wait_driver(self, name, *, healthy=True):
        def find():
            driver = (self.node()["Drivers"] or {}).get(name)
            return driver and driver["Healthy"] == healthy and driver

        return wait_until(find, f"driver {name} to have Healthy = {healthy}")

    def purge_jobs(self):
        for job in self.get("/v1/jobs?namespace=*"):
            query = urllib.parse.urlencode({"namespace": job["Namespace"], "purge": "true"})
            path = f"/v1/job/{urllib.parse.quote(job['ID'], safe='')}"
            self.call("DELETE", f"{path}?{query}&no_shutdown_delay=true")


class Agent(Api):
    """Its settings are peer/nomad.hcl, then its own port and cgroup, then the HCL in `config`."""

    def __init__(
        self,
        home,
        *,
        config="",
        docker_host=None,
        env=None,
        data_dir=None,
        flags=(),
        expects_faults=False,
    ):
        super().__init__()
        self.home = home
        self.data_dir = data_dir or home / "data"
        self.socket = home / "api.sock"
        self.cgroup_parent = f"corelet_test_{uuid.uuid4().hex[:10]}"
        self.config, self.flags = config, flags
        self.env = {
            "PATH": os.environ["PATH"],
            "CORELET_RUNTIME_DIR": str(home / "run"),
            "DOCKER_HOST": docker_host or f"unix://{home}/no-engine.sock",
            **(env or {}),
        }
        self.expects_faults = expects_faults
        self.process = None
        self._log = home / "agent.log"
        self._log.touch()
        self._starts = 0

    # The process

    @property
    def log(self):
        return self._log.read_text()

    @property
    def token(self):
        return (self.data_dir / "operator.token").read_text().strip()

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def write_config(self):
        (self.home / "own.hcl").write_text(f"""
            ports {{ http = {self.port} }}
            client {{ cgroup_parent = "{self.cgroup_parent}" }}
            corelet {{ socket = "{self.socket}" }}
        """)
        (self.home / "test.hcl").write_text(self.config)
        return [PEER_CONFIG, self.home / "own.hcl", self.home / "test.hcl"]

    def command(self):
        configs = [f"-config={path}" for path in self.write_config()]
        data_dir = [] if "-dev" in self.flags else [f"-data-dir={self.data_dir}"]
        return [*CORELET, "agent", *configs, *data_dir, *self.flags]

    def start(self, *, through=()):
        """Returns once it serves. `through` is a command that executes the agent's."""
        self.spawn(through=through)
        self.wait_ready()

    def spawn(self, *, through=()):
        assert not self.is_running
        self._starts = self.log.count("agent is ready")
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [*through, *self.command()],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_ready(self):
        wait_until(
            lambda: not self.is_running or self.log.count("agent is ready") > self._starts,
            "the agent",
        )
        assert self.is_running, self.log

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(PATIENCE_S)

    def kill(self):
        self.stop(signal.SIGKILL)

    def helpers(self, name):
        """The pids of this agent's "keeper" or "reaper" processes."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                is_named = (process / "comm").read_text() == f"corelet-{name}\n"
                if is_named and (process / "cwd").readlink().is_relative_to(self.home):
                    found.append(int(process.name))
        return found

    def cgroups(self):
        root = Path("/sys/fs/cgroup")
        return [*root.glob(f"{self.cgroup_parent}*"), *root.glob(f"*/{self.cgroup_parent}*")]

    def wait_log(self, text):
        wait_until(lambda: text in self.log, f"{text!r} in the agent's log")

    def purge(self):
        """Remove every job, and wait until the allocations' files are gone."""
        self.purge_jobs()
        wait_until(lambda: not any(self.data_dir.glob("alloc/*")), "the allocations to be removed")

    def close(self):
        """Stop every job and the agent, and check that nothing is left."""
        if self.process is None:
            return
        if any(self.data_dir.glob("alloc/*")) or (not self.is_running and self.cgroups()):
            if not self.is_running or self.config:
                # With no settings of the test's, the API needs no token and no certificate.
                self.kill()
                self.config, self.address = "", f"http://127.0.0.1:{self.port}"
                self.start()
            self.purge()
        if self.is_running:
            assert self.stop() == 0
        wait_until(lambda: not self.helpers("keeper") + self.helpers("reaper"), "the keeper to end")
        assert self.cgroups() == []
        assert self.expects_faults or "Traceback" not in self.log


@contextlib.contextmanager
def open_agent(*, start=True, **options):
    """`options` are those of `Agent`."""
    require(os.geteuid() == 0, "only root can run the agent's tests")
    require(Path("/bin/busybox").exists(), "no /bin/busybox: install busybox-static")
    # Not pytest's directory: a socket's path is short, and a task's user must reach its files.
    home = Path(tempfile.mkdtemp(prefix="agent", dir="/tmp"))
    home.chmod(0o711)
    agent = Agent(home, **options)
    try:
        if start:
            agent.start()
        yield agent
    finally:
        try:
            agent.close()
        finally:
            if agent.is_running:
                agent.kill()
            print(agent.log[-20_000:])  # pytest shows it with a failure.
        shutil.rmtree(home)
