import json
import subprocess
import sys

import pytest

from corelet.cgroupslib import NO_CPUS, CpuSet
from corelet.drivers import DriverError, Host
from corelet.drivers._config import preview_config
from corelet.drivers.docker import DockerDriver, TaskConfig
from corelet.model import InvalidError
from tests.drivers.docker.support import make_run, plugin_config, task_config
from tests.support import reference_files

PRIVILEGED = {"allow_privileged": True}, "allow_privileged = true"
VOLUMES = {"volumes": {"enabled": True}}, "volumes {\n        enabled = true"
HOST_BINDING_VOLUME = {
    "target": "/host",
    "volume_options": {"driver_config": {"options": {"o": "bind", "device": "/"}}},
}


def check(options, settings=None):
    return DockerDriver.check(task_config(**options), plugin_config(**settings or {}))


@pytest.mark.parametrize(
    ("options", "path", "consent"),
    [
        ({"privileged": True}, ("privileged",), PRIVILEGED),
        *(
            ({option: mode}, (option,), (settings, f'allowed_modes {{ {option} = ["{mode}"] }}'))
            for option, mode, pattern in (
                ("pid_mode", "host", "host"),
                ("ipc_mode", "container:other", "container:*"),
                ("uts_mode", "host", "host"),
                ("userns_mode", "host", "*"),
            )
            for settings in ({"allow_privileged": True}, {"allowed_modes": {option: [pattern]}})
        ),
        (
            {"ulimit": {"rtprio": "0:10"}},
            ("ulimit", "rtprio"),
            ({"allow_caps": ["sys_nice"]}, '"sys_nice"]'),
        ),
        ({"volumes": ["local:/a", "/etc:/b"]}, ("volumes", 1), VOLUMES),
        ({"volumes": ["/etc/${NAME}:/b"]}, ("volumes", 0), VOLUMES),
        ({"volumes": ["local/../../..:/b"]}, ("volumes", 0), VOLUMES),
        ({"volume_driver": "local"}, ("volume_driver",), VOLUMES),
        (
            {"mount": [{"type": "bind", "source": "/", "target": "/a"}]},
            ("mount", 0, "source"),
            VOLUMES,
        ),
        ({"mounts": [HOST_BINDING_VOLUME]}, ("mounts", 0), VOLUMES),
        ({"load": "../../../image.tar"}, ("load",), VOLUMES),
        ({"security_opt": ["seccomp=/etc/profile.json"]}, ("security_opt", 0), VOLUMES),
        ({"devices": [{"host_path": "/dev/sda"}]}, ("devices", 0, "host_path"), VOLUMES),
        (
            {"cap_add": ["chown", "CAP_NET_RAW"]},
            ("cap_add", 1),
            ({"allow_caps": ["CHOWN", "net_raw"]}, '"sys_chroot", "net_raw"]'),
        ),
        ({"cap_add": ["ALL"]}, ("cap_add", 0), ({"allow_caps": ["all"]}, '"all"]')),
        (
            {"runtime": "runsc"},
            ("runtime",),
            ({"allow_runtimes": ["runsc"]}, 'allow_runtimes = ["runc", "nvidia", "runsc"]'),
        ),
    ],
)
def test_refusal_shows_the_block_that_gives_consent(options, path, consent):
    settings, shown = consent
    [problem] = check(options)
    assert problem.path == path
    assert 'plugin "docker" {' in problem.message
    assert shown in problem.message
    assert check(options, settings) == []


@pytest.mark.parametrize(
    "options",
    [
        {"volumes": ["local/a:/a:ro", "../alloc/data:/b"]},
        {"mount": [{"type": "tmpfs", "target": "/a"}]},
        {"load": "../../alloc/image.tar"},
        {"ipc_mode": "private", "network_mode": "host"},
        {"devices": [{"host_path": "/dev/zero", "container_path": "/dev/nothing"}]},
        {"image": "${IMAGE}", "cap_add": ["${CAP}"], "volumes": ["${VOLUME}"], "runtime": "${R}"},
    ],
)
def test_needs_no_consent(options):
    assert check(options) == []


def test_an_allowed_mode_allows_no_other():
    settings = {"allowed_modes": {"pid_mode": ["container:*"], "ipc_mode": ["host"]}}
    problems = check({"pid_mode": "host", "ipc_mode": "host", "privileged": True}, settings)
    assert [problem.path for problem in problems] == [("privileged",), ("pid_mode",)]


def test_pids_limit_cannot_exceed_the_operators():
    assert check({"pids_limit": 10}, {"pids_limit": 10}) == []
    [problem] = check({"pids_limit": 11}, {"pids_limit": 10})
    assert "pids_limit = 11" in problem.message


async def test_text_that_only_looks_unfilled_gets_no_benefit_at_the_start(tmp_path):
    run = make_run(tmp_path, {"devices": [{"host_path": "/dev/${x}/../sda"}]})
    plugin = plugin_config(endpoint=f"unix://{tmp_path}/none")
    driver = DockerDriver(plugin, Host(agent_id="a", keeper=None))
    for step in (driver.prepare, driver.start):
        with pytest.raises(DriverError, match="without the operator's consent"):
            await step(run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"isolation": "process"}, "isolation is not supported"),
        ({"image": "Redis"}, "lower case"),
        ({"image": "a/../../containers/x"}, "cannot read the image's name"),
        ({"image": "https://me:hunter2@example.test/a"}, "in an auth block"),
        ({"image_pull_timeout": "5"}, "as a duration"),
        ({"cpuset_cpus": "3-1"}, "in a cpu list"),
        ({"volumes": ["local"]}, "SOURCE:TARGET"),
        ({"ulimit": {"nofile": "many"}}, "SOFT:HARD"),
        ({"dns_servers": ["nameserver"]}, "IPv4 or IPv6 address"),
        ({"labels": {"corelet.run_id": "x"}}, "is the agent's"),
        ({"cpu_cfs_period": 1_000_001}, "1000 to 1000000"),
        ({"mount": {"type": "tmpfs", "target": "/a", "bind_options": {}}}, 'type = "bind"'),
    ],
)
def test_mistakes_are_named(options, message):
    [problem] = check(options)
    assert problem.path[0] in options
    assert message in problem.message
    assert "hunter2" not in problem.message


@pytest.mark.parametrize(
    "settings", [{"gc": {"image_delay": "soon"}}, {"endpoint": "ssh://somewhere"}]
)
def test_plugin_mistakes_are_refused(settings):
    with pytest.raises(InvalidError, match="cannot"):
        plugin_config(**settings)


def test_settings_without_effect_are_listed():
    plugin = plugin_config(infra_image="pause", extra_labels=["job_id", "node_id"])
    assert plugin.settings_without_effect() == ["infra_image", "extra_labels: node_id"]
    assert plugin_config().settings_without_effect() == []


def test_cpuset_cpus_is_a_preference():
    assert DockerDriver.preferred_cpus(task_config(cpuset_cpus="1-2")) == CpuSet.of([1, 2])
    assert DockerDriver.preferred_cpus(task_config(cpuset_cpus="${X}")) == NO_CPUS


def test_a_config_does_not_print_its_password():
    assert "hunter2" not in repr(task_config(auth={"username": "me", "password": "hunter2"}))


def test_checking_does_not_import_the_sdk():
    script = """
import sys
from corelet.drivers.docker import DockerDriver, PluginConfig, TaskConfig
assert not DockerDriver.check(TaskConfig(image="redis"), PluginConfig())
assert not {"docker", "requests"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.reference
@pytest.mark.parametrize("path", reference_files("jobs/*.json"))
def test_real_jobs_pass_with_consent(path):
    plugin = plugin_config(allow_privileged=True, allow_caps=["all"], volumes={"enabled": True})
    job = json.loads(path.read_text())
    groups = job.get("Job", job).get("TaskGroups", ())
    for task in (task for group in groups for task in group.get("Tasks", ())):
        if task.get("Driver") == "docker" and "image" in task.get("Config", {}):
            assert DockerDriver.check(preview_config(TaskConfig, task["Config"]), plugin) == []
