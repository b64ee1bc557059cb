"""A Docker Engine of the tests' own, with the image `busybox:local`.

Several can run at once, and beside a system engine: each has its own containerd, sockets,
bridge, subnet and parent cgroup, and none changes the host's firewall or forwarding.
"""

import contextlib
import io
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

import docker
import requests

from corelet.cgroupslib import pidfd_open
from integration.support.running import PATIENCE_S
from tests.support import require

IMAGE = "busybox:local"
USES_CONTAINERD_STORE = os.environ.get("CORELET_TEST_IMAGE_STORE") == "containerd"

_BUSYBOX = "/bin/busybox"
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_ENV = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}


class BorrowedEngine:
    """An engine that something else runs, such as the virtual machine."""

    def __init__(self, host):
        self.host = host
        self.client = docker.APIClient(host, version="auto")

    def restart(self, **_options):
        require(False, "cannot restart the engine in $CORELET_TEST_DOCKER_HOST")

    stop = start = kill = restart


class Engine:
    """`host` is the value for DOCKER_HOST, and `client` a low-level `docker.APIClient`."""

    def __init__(self, directory, bridge, cgroup):
        self.host = f"unix://{directory}/sock"
        self.client = None
        self._directory = directory
        self._bridge, self._cgroup = bridge, cgroup
        self._dockerd = None
        self._settings = {}

    def start(self, *, live_restore=False, settings=None):
        """`settings` are more of daemon.json, until the next stop."""
        self._settings = settings or {}
        config = self._write_config(live_restore)
        self._dockerd = _spawn(self._directory, "dockerd", "--config-file", config)
        wait_until_ready(self._dockerd, self._directory / "dockerd.log", self._connect)

    def stop(self, *, live_restore=False):
        """Stop dockerd, and with it the containers unless `live_restore`."""
        if self._dockerd is None:
            return
        if self._dockerd.poll() is None and self.client:
            self._write_config(live_restore)
            self._dockerd.send_signal(signal.SIGHUP)
            wait_until_ready(
                self._dockerd,
                self._directory / "dockerd.log",
                lambda: self.client.info()["LiveRestoreEnabled"] == live_restore,
            )
        _end(self._dockerd)
        self._dockerd = None

    def kill(self):
        self._dockerd.kill()
        self._dockerd.wait()
        self._dockerd = None

    def restart(self, *, live_restore=False, settings=None):
        self.stop(live_restore=live_restore)
        self.start(live_restore=live_restore, settings=settings)

    def forgotten_containers(self):
        """A dockerd that is killed during a start can leave one in containerd, with its shim."""
        known = {one["Id"] for one in self.client.containers(all=True)}
        return set(self._ctr("containers", "list", "--quiet").split()) - known

    def remove_forgotten_containers(self):
        for container in self.forgotten_containers():
            self._ctr("tasks", "delete", "--force", container)
            self._ctr("containers", "delete", container)

    def _ctr(self, *arguments):
        command = ["ctr", f"--address={self._directory}/containerd.sock", "--namespace=moby"]
        return subprocess.run(
            [*command, *arguments], env=_ENV, capture_output=True, text=True
        ).stdout

    def _connect(self):
        with contextlib.suppress(docker.errors.DockerException, requests.RequestException):
            self.client = self.client or docker.APIClient(self.host, version="auto")
            return self.client.ping()
        return False

    def _write_config(self, live_restore):
        directory = self._directory
        systemd = Path("/run/systemd/system").exists() and (_CGROUP_ROOT / "cgroup.procs").exists()
        settings = {
            "hosts": [self.host],
            "data-root": f"{directory}/data",
            "exec-root": f"{directory}/exec",
            "pidfile": f"{directory}/pid",
            "deprecated-key-path": f"{directory}/key.json",
            "containerd": f"{directory}/containerd.sock",
            "cgroup-parent": self._cgroup if systemd else f"/{self._cgroup}",
            # Not "none": that makes dockerd delete docker0, whoever owns it.
            "bridge": self._bridge,
            "iptables": False,
            "ip-masq": False,
            "ip-forward": False,
            "live-restore": live_restore,
        }
        if USES_CONTAINERD_STORE:
            settings["features"] = {"containerd-snapshotter": True}
        path = directory / "daemon.json"
        path.write_text(json.dumps(settings | self._settings))
        return path

    def _shut_down(self):
        if self.client:
            if self._dockerd is None:
                self.start()
            for container in self.client.containers(all=True):
                with contextlib.suppress(docker.errors.APIError):  # Already on its way out.
                    self.client.remove_container(container["Id"], force=True)
            self.client.prune_networks()
        self.stop()
        if self.client:
            self.client.close()


@contextlib.contextmanager
def open_engine(*, under="/tmp", live_restore=False):
    """The engine in $CORELET_TEST_DOCKER_HOST, or else a new one that leaves with the block."""
    if host := os.environ.get("CORELET_TEST_DOCKER_HOST"):
        yield BorrowedEngine(host)
        return
    require(os.geteuid() == 0, "only root can start a Docker Engine")
    for program, package in [("dockerd", "docker.io"), ("ip", "iproute2")]:
        require(shutil.which(program, path=_ENV["PATH"]), f"no {program}: install {package}")
    require(Path(_BUSYBOX).exists(), f"no {_BUSYBOX}: install busybox-static")

    with contextlib.ExitStack() as stack:
        # A socket's path holds only 107 bytes, so this is not under pytest's directory.
        directory = Path(tempfile.mkdtemp(prefix="engine", dir=under))
        stack.callback(remove_tree, directory)
        bridge = _claim_bridge()
        stack.callback(subprocess.run, ["ip", "link", "delete", bridge], env=_ENV, check=True)
        # Not named after the bridge, whose name is unique only in one network namespace.
        cgroup = f"test{directory.name}.slice"
        stack.callback(remove_cgroup, cgroup)
        # A dockerd that is killed during a start can leave a shim with no container.
        stack.callback(end_programs_in, directory, "containerd-shim")
        containerd = _spawn(directory, "containerd", "--config", _containerd_config(directory))
        stack.callback(_end, containerd)
        wait_until_ready(
            containerd, directory / "containerd.log", (directory / "containerd.sock").exists
        )
        engine = Engine(directory, bridge, cgroup)
        stack.callback(engine._shut_down)
        engine.start(live_restore=live_restore)
        import_busybox(engine.client, IMAGE)
        yield engine


def import_busybox(client, image):
    """Make a new image of a static busybox. Each has an id of its own."""
    applets = subprocess.check_output([_BUSYBOX, "--list"], text=True).split()
    files = {
        "bin/busybox": Path(_BUSYBOX).read_bytes(),
        "etc/passwd": b"root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
        "etc/group": b"root:x:0:\nnogroup:x:65534:\n",
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:

        def add(name, content=b"", **fields):
            member = tarfile.TarInfo(name)
            member.size, member.mode, member.mtime = len(content), 0o755, time.time()
            for field, value in fields.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(content))

        add("tmp", type=tarfile.DIRTYPE, mode=0o1777)
        for name, content in files.items():
            add(name, content)
        for applet in sorted(set(applets) - {"busybox"}):
            add(f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
    repository, _, tag = image.rpartition(":")
    client.import_image_from_data(
        buffer.getvalue(), repository, tag, changes=["ENV PATH=/bin", 'CMD ["sh"]']
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until_ready(process, log, is_ready):
    deadline = time.monotonic() + PATIENCE_S
    while not is_ready():
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"{process.args[0]} is not ready:\n{log.read_text()[-3000:]}")
        time.sleep(0.02)


def _spawn(directory, program, *arguments):
    with open(directory / f"{program}.log", "ab") as log:
        # Its own session, so that Ctrl-C leaves it up for the clean-up.
        return subprocess.Popen(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=_ENV,
            start_new_session=True,
        )


def _end(process):
    process.terminate()
    try:
        process.wait(PATIENCE_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def end_programs_in(directory, name):
    """End the processes of that name whose arguments name a file in our own `directory`."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_ours = f"{directory}/".encode() in (process / "cmdline").read_bytes()
            if is_ours and (process / "comm").read_text() == f"{name}\n":
                with open(pidfd_open(int(process.name)), "rb") as pidfd:
                    os.kill(int(process.name), signal.SIGKILL)
                    assert select.select([pidfd], [], [], PATIENCE_S)[0], f"{name} did not end"


def _containerd_config(directory):
    path = directory / "containerd.toml"
    path.write_text(f"""
        version = 2
        root = "{directory}/containerd"
        state = "{directory}/state"
        disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
        grpc.address = "{directory}/containerd.sock"
    """)
    return path


def _claim_bridge():
    """The kernel lets one engine make each name, and the name decides the subnet."""
    for number in range(256):
        name = f"testengine{number}"
        add = ["ip", "link", "add", name, "type", "bridge"]
        result = subprocess.run(add, env=_ENV, capture_output=True, text=True)
        if result.returncode == 0:
            address = f"198.18.{number}.1/24"  # A range set aside for tests.
            subprocess.run(["ip", "address", "add", address, "dev", name], env=_ENV, check=True)
            return name
        if "File exists" not in result.stderr:
            break
    raise RuntimeError(f"cannot make a bridge for the engine: {result.stderr}")


def remove_cgroup(name):
    for hierarchy in [_CGROUP_ROOT, *_CGROUP_ROOT.iterdir()]:
        for directory, _, _ in os.walk(hierarchy / name, topdown=False):
            os.rmdir(directory)


def remove_tree(directory):
    mounts = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
    for mount in reversed(mounts):
        if Path(mount).is_relative_to(directory):
            subprocess.run(["umount", "--lazy", mount], env=_ENV, check=True)
    shutil.rmtree(directory)
