"""What an agent loads before any job needs it."""

import subprocess
import sys

LOADED_ON_DEMAND = {
    *("docker", "requests", "httpx", "pyroute2", "prometheus_client"),
    *("gotpl", "yaml", "re2", "rich", "pygments", "google.protobuf"),
}
START = """
import importlib.util, sys
from corelet.cli._lean_start import prepare_interpreter
prepare_interpreter()
import corelet.agent._service
from corelet.runtime import installed_drivers
for name in ("docker", "exec", "raw_exec"):
    installed_drivers()[name].load_spec()
print(*sys.modules)
assert importlib.util.find_spec("rich"), "a plugin could not import it, or it is not installed"
"""


def test_an_agent_starts_without_the_heavy_libraries():
    loaded = set(subprocess.check_output([sys.executable, "-c", START], text=True).split())
    assert "hypercorn" in loaded
    assert not loaded & LOADED_ON_DEMAND


def test_an_import_leaves_the_interpreter_alone():
    settings = "(gc.get_threshold(), sys.getswitchinterval())"
    script = f"import gc, sys; old = {settings}; import corelet.agent; assert old == {settings}"
    subprocess.run([sys.executable, "-c", script], check=True)
