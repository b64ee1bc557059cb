"""An emulated machine with 20 cpus, for tests marked `vm`."""

import subprocess
import sys
from pathlib import Path

from tests.support import REPOSITORY

SCRIPT = Path(__file__).with_name("run-in-vm")
TIMEOUT_S = 900


def run_in_vm(
    command,
    *,
    cgroup,
    systemd=False,
    docker=False,
    kernel="6.1",
    sockets=2,
    cores=5,
    threads=2,
    memory="3G",
    env=None,
    out=None,
    timeout_s=TIMEOUT_S,
):
    """Boot a guest, run `command` as root in the checkout, and return its CompletedProcess.

    Each socket is a NUMA node, and siblings are numbered side by side. With `docker` the guest
    has an engine and the image busybox:local. Files written under $OUT come back in `out`.
    The calling test needs a `timeout` mark above `timeout_s`.
    """
    options = {
        "cgroup": cgroup,
        "kernel": kernel,
        "sockets": sockets,
        "cores": cores,
        "threads": threads,
        "memory": memory,
        "timeout": timeout_s,
        "out": out,
    }
    arguments = [f"--{name}={value}" for name, value in options.items() if value is not None]
    arguments += [f"--env={name}={value}" for name, value in (env or {}).items()]
    arguments += ["--systemd"] * systemd + ["--docker"] * docker
    return subprocess.run(
        [sys.executable, SCRIPT, *arguments, "--", *command],
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
    )
