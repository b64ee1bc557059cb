"""Installed packages that offer drivers, as pip would leave them."""

import textwrap
import uuid

_HEADER = """
import os, sys, threading, time
import attrs, trio
from corelet.drivers import *

@attrs.frozen
class Command:
    command: str = "/bin/true"
    args: tuple[str, ...] = ()

class Sound(KeeperDriver):
    interface_version = 1
    task_config = Command

    async def fingerprint(self):
        return Fingerprint(healthy=True)

    def program(self, run):
        return Program(argv=(run.config.command, *run.config.args), env=run.env, cwd="/")

"""


def install(folder, name, source="Plugin = Sound", *, package=None):
    """`source` defines `Plugin`, and may build on `Sound`. Gives the module's name."""
    package, module = package or f"{name}-package", f"plugin_{uuid.uuid4().hex}"
    info = folder / f"{package.replace('-', '_')}-1.2.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text(f"[corelet.drivers]\n{name} = {module}:Plugin\n")
    (folder / f"{module}.py").write_text(_HEADER + textwrap.dedent(source))
    return module


def subclass(*lines):
    return "\n    ".join(["class Plugin(Sound):", *lines])
