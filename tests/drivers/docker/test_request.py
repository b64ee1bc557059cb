import os

import attrs
import pytest

from corelet.cgroupslib import CpuSet, Limits, TaskCgroup
from corelet.drivers import DriverError
from corelet.drivers.docker._confinement import confinement, why_foreign, why_wrong_cgroup_driver
from corelet.drivers.docker._paths import HostPaths
from corelet.drivers.docker._request import build_request
from corelet.drivers.docker._syntax import Image
from corelet.model import AllocatedPort
from tests.drivers.docker.support import make_run, plugin_config, task_config

MIB = 1 << 20
DIGEST = "sha256:" + "0" * 64
PORTS = (
    AllocatedPort(label="http", value=20001, to=80, host_ip="127.0.0.1"),
    AllocatedPort(label="admin", value=20002, to=-1, host_ip="127.0.0.1"),
    AllocatedPort(label="db", value=20003, host_ip="127.0.0.1", task="web"),
    AllocatedPort(label="theirs", value=20004, host_ip="127.0.0.1", task="other"),
)


def request_for(run, **settings):
    plugin = plugin_config(**settings)
    paths = HostPaths(run.dirs, may_leave=plugin.volumes.enabled)
    return build_request(run, plugin, agent_id="agent", paths=paths)


def test_what_a_job_leaves_out_is_left_to_the_image(tmp_path):
    run = make_run(tmp_path, {"cpuset_cpus": "0-63"})
    request = request_for(run)
    assert request.keys() == {"Image", "Labels", "HostConfig"}
    assert "CpusetCpus" not in request["HostConfig"]
    assert request["HostConfig"]["Binds"] == [
        f"{run.dirs.alloc}:/alloc",
        f"{run.dirs.local}:/local",
        f"{run.dirs.secrets}:/secrets",
        f"{run.dirs.alloc}/logs:/alloc/logs:ro",
    ]


@pytest.mark.parametrize(
    ("text", "name", "registry"),
    [
        ("redis", "redis:latest", "docker.io"),
        ("library/redis:7", "library/redis:7", "docker.io"),
        ("index.docker.io/a/b", "index.docker.io/a/b:latest", "docker.io"),
        ("localhost/a", "localhost/a:latest", "localhost"),
        ("https://hub.test:5000/a/b:1.0", "hub.test:5000/a/b:1.0", "hub.test:5000"),
        (f"hub.test/a:1@{DIGEST}", f"hub.test/a@{DIGEST}", "hub.test"),
    ],
)
def test_image_names(text, name, registry):
    assert (str(Image.parse(text)), Image.parse(text).registry) == (name, registry)


@pytest.mark.parametrize(
    ("memory_max_mb", "hard_mb", "soft_mb"), [(0, 64, 0), (128, 128, 64), (-1, 0, 64)]
)
def test_memory(tmp_path, memory_max_mb, hard_mb, soft_mb):
    limits = Limits(cpu_mhz=1, memory_mb=64, memory_max_mb=memory_max_mb)
    host = request_for(make_run(tmp_path, {}, limits=limits))["HostConfig"]
    assert host.get("Memory", 0) == host.get("MemorySwap", 0) == hard_mb * MIB
    assert host.get("MemoryReservation", 0) == soft_mb * MIB
    assert host["CpuShares"] == 2


@pytest.mark.parametrize(("asked", "given"), [(0, 100), (-1, 100), (40, 40)])
def test_a_container_has_the_hosts_pids_limit_even_with_no_cgroup(tmp_path, asked, given):
    limits = Limits(cpu_mhz=1, memory_mb=64, pids=100)
    run = make_run(tmp_path, {"pids_limit": asked}, limits=limits)
    assert request_for(run)["HostConfig"]["PidsLimit"] == given


def test_a_pids_limit_above_the_hosts_is_refused(tmp_path):
    limits = Limits(cpu_mhz=1, memory_mb=64, pids=100)
    with pytest.raises(DriverError, match=r"above 100.*corelet \{ pids_limit = 101 \}"):
        request_for(make_run(tmp_path, {"pids_limit": 101}, limits=limits))


@pytest.mark.parametrize(
    ("options", "allowed", "added", "dropped"),
    [
        ({}, ["chown", "net_raw"], ["CHOWN"], ["ALL"]),
        ({"cap_add": ["net_raw"]}, ["chown", "net_raw"], ["CHOWN", "NET_RAW"], ["ALL"]),
        ({"cap_drop": ["CAP_KILL"]}, ["chown", "kill"], ["CHOWN"], ["ALL"]),
        ({"cap_drop": ["all"], "cap_add": ["kill"]}, ["all"], ["KILL"], ["ALL"]),
        ({"cap_add": ["all"], "cap_drop": ["mknod"]}, ["all"], ["ALL"], ["MKNOD"]),
        ({}, [], None, ["ALL"]),
    ],
)
def test_capabilities(tmp_path, options, allowed, added, dropped):
    host = request_for(make_run(tmp_path, options), allow_caps=allowed)["HostConfig"]
    assert (host.get("CapAdd"), host["CapDrop"]) == (added, dropped)


def test_named_ports_and_the_tasks_own_are_published(tmp_path):
    run = make_run(tmp_path, {"ports": ["http", "admin"], "port_map": {"db": 6379}}, ports=PORTS)
    request = request_for(run)
    assert request["HostConfig"]["PortBindings"] == {
        f"{inner}/{protocol}": [{"HostIp": "127.0.0.1", "HostPort": outer}]
        for inner, outer in [(80, "20001"), (20002, "20002"), (6379, "20003")]
        for protocol in ("tcp", "udp")
    }
    assert request["Env"] == ["NOMAD_PORT_db=6379"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"ports": ["theirs"]}, "network block"), ({"port_map": {"http": 80}}, "a `to`")],
)
def test_unknown_ports_are_refused(tmp_path, options, message):
    with pytest.raises(DriverError, match=message):
        request_for(make_run(tmp_path, options, ports=PORTS))


def test_nomads_labels_come_only_with_extra_labels(tmp_path):
    run = make_run(tmp_path, {})
    assert all(name.startswith("corelet.") for name in request_for(run)["Labels"])
    labels = request_for(run, extra_labels=["task*"])["Labels"]
    assert {name: value for name, value in labels.items() if name.startswith("com.")} == {
        "com.hashicorp.nomad.alloc_id": "alloc-1",
        "com.hashicorp.nomad.task_group_name": "front",
        "com.hashicorp.nomad.task_name": "web",
    }


def test_the_tasks_logging_wins_over_the_plugins(tmp_path):
    logging = {"type": "journald", "config": {"tag": "a"}}
    plain, own = make_run(tmp_path, {}), make_run(tmp_path, {"logging": {"driver": "none"}})
    assert request_for(plain)["HostConfig"]["LogConfig"]["Config"]["max-size"] == "2m"
    assert request_for(plain, logging=logging)["HostConfig"]["LogConfig"]["Type"] == "journald"
    assert request_for(own, logging=logging)["HostConfig"]["LogConfig"] == {
        "Type": "none",
        "Config": {},
    }


def test_the_selinux_label_joins_a_volumes_options(tmp_path):
    run = make_run(tmp_path, {"volumes": ["local/a:/a:ro"]})
    binds = request_for(run, volumes={"selinuxlabel": "z"})["HostConfig"]["Binds"]
    assert (binds[0], binds[3]) == (f"{run.dirs.alloc}:/alloc:z", f"{run.dirs.local}/a:/a:ro,z")


def test_a_variable_with_a_nul_is_refused_without_its_value(tmp_path):
    with pytest.raises(DriverError, match="'TOKEN'") as caught:
        request_for(make_run(tmp_path, {}, env={"TOKEN": "hunter2\0"}))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"volumes": ["local/link:/a"]},
        {"volumes": ["local/link/missing:/a"]},
        {"mount": [{"type": "bind", "source": "local/link", "target": "/a"}]},
        {"security_opt": ["seccomp=local/link/profile.json"]},
    ],
)
def test_a_link_out_of_the_allocation_needs_consent(tmp_path, options):
    run = make_run(tmp_path, options)
    (tmp_path / "profile.json").write_text("{}")
    (run.dirs.local / "link").symlink_to(tmp_path)
    with pytest.raises(DriverError, match="outside the allocation"):
        request_for(run)
    assert "local/link" not in str(request_for(run, volumes={"enabled": True}))


def test_no_consent_lets_a_standard_directory_leave(tmp_path):
    run = make_run(tmp_path, {})
    run.dirs.local.rmdir()
    run.dirs.local.symlink_to(tmp_path)
    with pytest.raises(DriverError, match="has become a link"):
        request_for(run, volumes={"enabled": True})


def test_a_colon_behind_a_link_cannot_rewrite_the_bind(tmp_path):
    run = make_run(tmp_path, {"volumes": ["local/link:rw"]})
    (run.dirs.local / "link").symlink_to("other:/target")
    with pytest.raises(DriverError, match="no colon"):
        request_for(run)


def test_a_pipe_is_not_read_as_a_file(tmp_path):
    run = make_run(tmp_path, {})
    os.mkfifo(run.dirs.local / "pipe")
    run = attrs.evolve(run, config=task_config(security_opt=["seccomp=local/pipe"]))
    with pytest.raises(DriverError, match="not a regular file"):
        request_for(run)


PLAIN = TaskCgroup(name="t", path="/corelet/share/t")
SLICE = TaskCgroup(name="t", path="/c.slice/c-t.slice", slice_name="c-t.slice")
NONE = TaskCgroup(name="t")


def confine(cgroup, **info):
    info = {"KernelVersion": "6.1", "CgroupDriver": "cgroupfs", "CPUSet": True} | info
    return confinement(info, cgroup, CpuSet.of([2, 3]), kernel="6.1")


def test_the_parent_is_named_as_the_engines_driver_wants():
    assert confine(PLAIN) == {"CgroupParent": "/corelet/share/t"}
    assert confine(SLICE) == {"CgroupParent": "/c.slice/c-t.slice"}
    assert confine(SLICE, CgroupDriver="systemd") == {"CgroupParent": "c-t.slice"}
    assert confine(NONE, CgroupDriver="systemd") == {"CpusetCpus": "2-3"}


def why_not(cgroup, sees=True, **info):
    info = {"KernelVersion": "6.1", "CgroupDriver": "cgroupfs"} | info
    foreign = why_foreign(info, kernel="6.1", sees_our_cgroups=sees)
    return foreign or why_wrong_cgroup_driver(info, cgroup)


@pytest.mark.parametrize(
    ("cgroup", "info", "reason"),
    [
        (PLAIN, {"CgroupDriver": "systemd"}, "cgroup driver, systemd"),
        (PLAIN, {"CgroupDriver": "none"}, "cgroup driver, none"),
        (PLAIN, {"KernelVersion": "6.6-linuxkit"}, "another kernel"),
        (PLAIN, {"OperatingSystem": "Docker Desktop"}, "Docker Desktop"),
        (PLAIN, {"sees": False}, "outside corelet's container"),
        (SLICE, {"CgroupDriver": "systemd", "SecurityOptions": ["name=rootless"]}, "rootless"),
    ],
)
def test_an_engine_that_cannot_enter_our_cgroups_says_why(cgroup, info, reason):
    assert reason in why_not(cgroup, **info)
    assert why_not(PLAIN) == why_not(SLICE, CgroupDriver="systemd") == ""


def test_an_engine_with_no_cpusets_is_refused():
    with pytest.raises(DriverError, match="cannot use cpusets"):
        confine(NONE, CPUSet=False)


def test_on_a_smaller_virtual_machine_only_a_shared_task_makes_do():
    machine = {"KernelVersion": "6.6-linuxkit", "NCPU": 3}
    assert confine(NONE, **machine) == {"CpusetCpus": "2"}
    with pytest.raises(DriverError, match='reservable_cores = "0-2"'):
        confine(TaskCgroup(name="t", reserved=CpuSet.of([2, 3])), **machine)
    with pytest.raises(DriverError, match="only 0-1"):
        confine(NONE, **machine | {"NCPU": 2})


@pytest.mark.parametrize(("own", "expected"), [(0, 300), (700, 700)])
def test_the_plugins_oom_score_is_for_a_task_that_sets_none(tmp_path, own, expected):
    request = request_for(make_run(tmp_path, {"oom_score_adj": own}), oom_score_adj=300)
    assert request["HostConfig"]["OomScoreAdj"] == expected
