"""The commands that need no agent, with podman's plugin."""

import json
import subprocess

import pytest

from integration.support.agent import CORELET
from integration.support.podman import podman_task
from integration.support.running import MY_CPUS, Run, job, parse_cpus


@pytest.fixture
def config(podman, tmp_path):
    (path := tmp_path / "agent.hcl").write_text(podman.config())
    return path


def corelet(*arguments):
    done = subprocess.run([*CORELET, *map(str, arguments)], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout + done.stderr


def line_of(path, text):
    lines = path.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def test_validate_shows_mistakes_by_the_plugins_schema_with_no_engine(podman, config, tmp_path):
    config.write_text(podman.config().replace(str(podman.socket), str(tmp_path / "no-engine")))
    options = 'hostnam = "h"\nmemory_swappiness = "lots"'
    (file := tmp_path / "web.hcl").write_text(job("web", podman_task("t", "true", config=options)))
    status, output = corelet("validate", "-config", config, file)
    assert status == 1 and 'did you mean "hostname"' in output
    for option in "hostnam", "lots":
        assert f"{file}:{line_of(file, option)}:" in output


@pytest.mark.full
@pytest.mark.parametrize(
    ("setting", "words"),
    [("recover_stopped = true", "cannot use recover_stopped"), ("gcc = 1", 'did you mean "gc"')],
)
def test_a_mistake_in_the_plugins_own_settings_has_its_line(podman, config, setting, words):
    config.write_text(podman.config(setting))
    status, output = corelet("plugins", "-config", config)
    assert status == 1 and words in output and f"{config}:{line_of(config, setting)}:" in output


@pytest.mark.full
def test_a_block_must_name_the_file(podman, config):
    config.write_text(podman.config().replace('"nomad-driver-podman"', '"podman"'))
    assert 'Write plugin "nomad-driver-podman"' in corelet("plugins", "-config", config)[1]


@pytest.mark.full
def test_plugins_and_doctor_show_the_driver(podman, config):
    listing = subprocess.check_output([*CORELET, "plugins", "-json", "-config", config])
    (row,) = [row for row in json.loads(listing) if "podman" in row.values()]
    assert {"nomad-driver-podman", "image", True} <= {
        v for v in row.values() if type(v) in (str, bool)
    }
    report = corelet("doctor", "-config", config)[1]
    assert any("driver podman" in line and "level cpuset" in line for line in report.splitlines())
    assert not podman.plugin_pids()


@pytest.mark.full
def test_corelet_run_runs_a_container_on_its_core(podman, config, tmp_path):
    owner = podman_task("t", f"echo {MY_CPUS}", body="resources { cores = 1 }")
    (file := tmp_path / "once.hcl").write_text(job("once", owner))
    run = Run(["-config", config, file], env={**podman.env, "CORELET_RUNTIME_DIR": str(tmp_path)})
    try:
        assert run.finish() == 0, run.text
    finally:
        run.close()
    assert [len(parse_cpus(line)) for line in run.output("once.g[0].t")] == [1]
    assert not podman.plugin_pids() and not podman.containers()
