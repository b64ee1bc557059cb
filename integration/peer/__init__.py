"""A real Nomad on loopback, to compare with."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import attrs

from tests.support import REPOSITORY, require

_HOST = "127.0.0.1"
_START_TIMEOUT_S = 60
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class NomadError(Exception):
    """Nomad answered with an error. The message is its text."""


@attrs.frozen
class Nomad:
    address: str
    pid: int

    def call(self, method, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.address + path, data, method=method)
        try:
            with _DIRECT.open(request, timeout=30) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            with error:
                raise NomadError(error.read().decode()) from None


def nomad_binary(version=None):
    """$NOMAD or the one on PATH; or an older `version`, from where `make test-full` puts it."""
    if version:
        binary = REPOSITORY / ".tools" / f"nomad-{version}" / "bin" / "nomad"
        require(binary.exists(), f"no Nomad {version}: run `make old-nomads`")
        return str(binary)
    binary = shutil.which(os.environ.get("NOMAD", "nomad"))
    require(binary, "no nomad binary: put one on PATH, or name it in $NOMAD")
    return binary


def safe_settings(*, server, client):
    """The text of nomad.hcl. Nomad's merge of several files cannot switch a role off again."""
    text = Path(__file__).with_name("nomad.hcl").read_text()
    for role, is_wanted in (("server", server), ("client", client)):
        if not is_wanted:
            text, count = re.subn(rf"(?ms)^{role} {{$.*?^}}$", "", text)
            assert count == 1, f"the {role} block of nomad.hcl has changed its shape"
    return text


@contextlib.contextmanager
def nomad_agent(home, *, client=False, docker_host=None):
    """Run `nomad` ($NOMAD, or from PATH) on free ports, with its state and log under `home`.

    Without `client` it is only a server, so no job ever runs. With it, stop your jobs before
    leaving: tasks outlive the agent.
    """
    ports = _free_ports("http", "rpc", "serf")
    overrides = home / "overrides.json"
    overrides.write_text(json.dumps({"ports": ports}))
    config = home / "nomad.hcl"
    config.write_text(safe_settings(server=True, client=client))

    command = [nomad_binary(), "agent", f"-config={config}", f"-config={overrides}"]
    command.append(f"-data-dir={home / 'data'}")
    # Tasks inherit the agent's environment, so give it as little as possible.
    env = {name: os.environ[name] for name in ("PATH", "DOCKER_HOST") if name in os.environ}
    env |= {"DOCKER_HOST": docker_host} if docker_host else {}
    log = home / "nomad.log"
    with log.open("ab") as out:
        agent = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=out)
    try:
        nomad = Nomad(f"http://{_HOST}:{ports['http']}", agent.pid)
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not _is_ready(nomad, client=client):
            if agent.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"cannot start Nomad:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)
        yield nomad
    finally:
        agent.kill()
        agent.wait()


def _free_ports(*names):
    with contextlib.ExitStack() as stack:
        sockets = {name: stack.enter_context(socket.create_server((_HOST, 0))) for name in names}
        return {name: held.getsockname()[1] for name, held in sockets.items()}


def _is_ready(nomad, *, client):
    try:
        if client:
            return any(node["Status"] == "ready" for node in nomad.call("GET", "/v1/nodes"))
        return bool(nomad.call("GET", "/v1/node/pools"))
    except (OSError, NomadError):
        return False
