"""A podman service of the tests' own, with the image `localhost/busybox:local`, and its plugin.

It has its own storage, socket and settings. Its containers' cgroups are podman's usual ones, which
are named by their ids and go with them.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from integration.support.agent import wait_until
from integration.support.engine import end_programs_in, import_busybox, remove_tree
from integration.support.running import PATIENCE_S, task
from tests.support import require

IMAGE = "localhost/busybox:local"
PLUGIN = "nomad-driver-podman"
_CGROUPS = Path("/sys/fs/cgroup")
_PARENTS = [_CGROUPS / "libpod_parent", *(top / "libpod_parent" for top in _CGROUPS.glob("*/"))]
_SYSTEMD_V2 = Path("/run/systemd/system").exists() and (_CGROUPS / "cgroup.procs").exists()
_RUNTIME = "runc" if (_CGROUPS / "unified").exists() else "crun"  # crun refuses hybrid hosts.
_OWN_NETWORK = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
_SETTINGS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
netns = "none"
[network]
network_config_dir = "{directory}/networks"
[engine]
cgroup_manager = "{manager}"
events_logger = "none"
lock_type = "file"
runtime = "{runtime}"
"""


def podman_task(name, script, *, body="", config='network_mode = "host"'):
    return task(name, script, driver="podman", body=body, config=f'image = "{IMAGE}"\n{config}')


class Podman:
    """With `has_own_network` the service has a network namespace, for its bridge and its rules."""

    def __init__(self, directory, has_own_network):
        self._through = _OWN_NETWORK if has_own_network else ()
        self.directory = directory
        self.plugin_dir = directory / "plugins"
        self.binary = self.plugin_dir / PLUGIN
        self.socket = directory / "sock"
        self.settings = {"socket_path": f"unix://{self.socket}"}
        self.env = {"PATH": os.environ["PATH"], "CONTAINERS_CONF": f"{directory}/containers.conf"}
        self._command = ["podman", f"--root={directory}/root", f"--runroot={directory}/run"]
        self._command += [f"--tmpdir={directory}/tmp", "--storage-driver=vfs"]
        self._service = None

    @property
    def entering(self):
        """A command that runs another in the service's network."""
        return ["nsenter", f"--target={self._service.pid}", "--net"]

    def config(self, settings=""):
        """The settings that give an agent, corelet's or Nomad's, this podman."""
        return f"""
            plugin_dir = "{self.plugin_dir}"
            plugin "{PLUGIN}" {{
              config {{
                socket_path = "unix://{self.socket}"
                {settings}
              }}
            }}
        """

    def run(self, *arguments, **options):
        command = [*self._command, *arguments]
        done = subprocess.run(command, env=self.env, capture_output=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    def containers(self):
        return [one["Names"][0] for one in json.loads(self.run("ps", "--all", "--format=json"))]

    def plugin_pids(self):
        found = []
        for program in Path("/proc").glob("[0-9]*/exe"):
            with contextlib.suppress(OSError):
                if program.readlink() == self.binary:
                    found.append(int(program.parent.name))
        return found

    def start(self):
        self.socket.unlink(missing_ok=True)
        with (self.directory / "service.log").open("ab") as log:
            self._service = subprocess.Popen(
                [
                    *self._through,
                    *self._command,
                    "system",
                    "service",
                    "--time=0",
                    f"unix://{self.socket}",
                ],
                env=self.env,
                cwd=self.directory,  # conmon leaves a file there when memory runs out.
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(lambda: self.socket.exists() or self._service.poll() is not None, "podman")
        assert self._service.poll() is None, (self.directory / "service.log").read_text()

    def stop(self):
        self._service.kill()
        self._service.wait(PATIENCE_S)

    def end_plugins(self):
        """End what runs our own copy of the plugin, which outlives an agent that was killed."""
        for pid in self.plugin_pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def end_monitors(self):
        """End our own `conmon` processes, which linger for five minutes after an exec."""
        end_programs_in(self.directory, "conmon")

    def import_image_from_data(self, archive, *_names, **_changes):
        """What `import_busybox` calls on Docker's client."""
        self.run("import", "--quiet", "--change=ENV=PATH=/bin", "-", IMAGE, input=archive)


def _remove_empty_parents(parents):
    for parent in parents:
        with contextlib.suppress(OSError):  # Another podman is using it.
            if (parent / "conmon").exists():
                (parent / "conmon").rmdir()
            parent.rmdir()


@contextlib.contextmanager
def open_podman(*, under="/tmp", has_own_network=False):
    require(os.geteuid() == 0, "only root can start podman as the tests do")
    for program in ("podman", _RUNTIME, PLUGIN):
        require(shutil.which(program), f"no {program}: `make test` installs it")
    with contextlib.ExitStack() as stack:
        directory = Path(tempfile.mkdtemp(prefix="podman", dir=under))
        stack.callback(remove_tree, directory)
        podman = Podman(directory, has_own_network)
        manager = "systemd" if _SYSTEMD_V2 else "cgroupfs"
        settings = _SETTINGS.format(directory=directory, manager=manager, runtime=_RUNTIME)
        (directory / "containers.conf").write_text(settings)
        podman.plugin_dir.mkdir(mode=0o755)
        shutil.copyfile(shutil.which(PLUGIN), podman.binary)  # The package lets its group write.
        podman.binary.chmod(0o755)
        import_busybox(podman, IMAGE)
        stack.callback(_remove_empty_parents, [path for path in _PARENTS if not path.exists()])
        stack.callback(podman.end_monitors)
        stack.callback(podman.end_plugins)
        stack.callback(podman.run, "rm", "--all", "--force", "--time=0")
        podman.start()
        stack.callback(podman.stop)
        yield podman
