"""Each option, as the container or the kernel shows it."""

import json
import os
import stat
import urllib.request
import uuid
from pathlib import Path

import pytest
from docker.types import IPAMConfig, IPAMPool

from corelet.cgroupslib import Limits
from corelet.drivers import DriverError
from corelet.model import AllocatedPort
from integration.docker.bench import IDLE, eventually, log
from integration.support.engine import free_port

CONSENT = {"allow_privileged": True, "allow_caps": ["all"], "volumes": {"enabled": True}}
MIB = 1 << 20
LAST_CAPABILITY = Path("/proc/sys/kernel/cap_last_cap")


async def observe(bench, run, expected):
    """What each of `expected`'s commands prints inside the container."""
    output = await bench.shell(run, "; ".join(f'echo "$({{ {c}; }} 2>&1)@"' for c in expected))
    return dict(zip(expected, (" ".join(part.split()) for part in output.split("@")), strict=False))


def cgroup_file(v1, v2):
    return f"cd /sys/fs/cgroup; cat {v1} 2>/dev/null || cat {v2}"


async def test_process_options(bench):
    limits = Limits(cpu_mhz=500, memory_mb=64, memory_max_mb=96)
    run = bench.new_run(
        entrypoint=["env", "VIA=entrypoint"],
        args=["-c", f"echo $VIA $GREETING; {IDLE}"],
        work_dir="/tmp",
        group_add=["4242"],
        init=True,
        interactive=True,
        labels={"team": "shop"},
        logging={"type": "local", "config": {"max-size": "1m"}},
        healthchecks={"disable": True},
        runtime="runc",
        ulimit={"nofile": "200:300", "nproc": 4242},
        pids_limit=50,
        oom_score_adj=500,
        cpu_hard_limit=True,
        cpu_cfs_period=200_000,
        cgroupns="private",
        security_opt=["no-new-privileges", "seccomp=local/profile.json"],
        fields={"env": {"GREETING": "a $b"}, "user": "nobody", "limits": limits},
    )
    rule = {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}
    profile = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}
    (run.dirs.local / "profile.json").write_text(json.dumps(profile))
    await bench.start(run)
    expected = {
        "id -u; id -G": "65534 65534 4242",
        "pwd": "/tmp",
        "cat /proc/1/comm": "docker-init",
        "readlink /proc/1/fd/0 | cut -c1-4": "pipe",
        # The task's own: runc 1.1.5 now and then gives an exec the wrong soft limit on files.
        "grep 'open files' /proc/1/limits": "Max open files 200 300 files",
        "grep processes /proc/1/limits": "Max processes 4242 4242 processes",
        "cat /proc/1/oom_score_adj": "500",
        "grep NoNewPrivs /proc/1/status": "NoNewPrivs: 1",
        "mkdir /tmp/a 2>/dev/null || echo denied": "denied",
        "tail -1 /proc/1/cgroup | cut -d: -f3": "/",
        cgroup_file("pids/pids.max", "pids.max"): "50",
        cgroup_file("cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us", "cpu.max"): "50000 200000",
        cgroup_file("memory/memory.limit_in_bytes", "memory.max"): str(96 * MIB),
    }
    assert await observe(bench, run, expected) == expected
    await eventually(lambda: log(run) == "entrypoint a $b\nready\n")
    found = bench.inspect(run)
    assert found["Config"]["Labels"]["team"] == "shop"
    # Newer kernels accept a v1 soft limit and show none, so this is the engine's word.
    assert found["HostConfig"]["MemoryReservation"] == 64 * MIB
    assert found["Config"]["Healthcheck"] == {"Test": ["NONE"]}
    assert found["HostConfig"]["LogConfig"] == {"Type": "local", "Config": {"max-size": "1m"}}
    assert (found["HostConfig"]["Runtime"], found["HostConfig"]["CpuShares"]) == ("runc", 500)


async def test_filesystem_options(bench):
    run = bench.new_run(
        readonly_rootfs=True,
        shm_size=8 * MIB,
        volumes=["local/file:/etc/file:ro", "../alloc/new:/new"],
        mount=[{"type": "bind", "source": "secrets", "target": "/keys", "readonly": True}],
        mounts=[{"type": "tmpfs", "target": "/scratch", "tmpfs_options": {"size": 2 * MIB}}],
        devices=[{"host_path": "/dev/zero", "container_path": "/dev/nothing"}],
        cap_drop=["chown"],
    )
    (run.dirs.local / "file").write_text("in local")
    (run.dirs.secrets / "key").write_text("in secrets")
    await bench.start(run)
    expected = {
        "cat /local/file /etc/file": "in localin local",
        "cat /secrets/key /keys/key": "in secretsin secrets",
        "touch /a /etc/file /keys/a 2>&1 | grep -c Read-only": "3",
        "touch /new/a; ls /alloc/new": "a",
        "df -k /dev/shm /scratch | tail -2 | tr -s ' ' | cut -d' ' -f2": "8192 2048",
        "stat -c %t:%T /dev/nothing": "1:5",
        "grep CapBnd /proc/1/status": "CapBnd: 00000000a80405fa",
    }
    assert await observe(bench, run, expected) == expected
    assert (run.dirs.alloc / "new" / "a").exists()


async def test_network_options(bench):
    port = AllocatedPort(label="http", value=free_port(), to=80, host_ip="127.0.0.1")
    run = bench.new_run(
        f"httpd -h /local; {IDLE}",
        network_mode="",
        ports=["http"],
        hostname="shop",
        mac_address="02:68:b3:29:da:98",
        extra_hosts=["db.test:127.0.0.9"],
        dns_servers=["127.0.0.53"],
        dns_search_domains=["shop.test"],
        dns_options=["ndots:3"],
        sysctl={"net.core.somaxconn": 777},
        fields={"ports": (port,)},
    )
    (run.dirs.local / "index.html").write_text("served")
    await bench.start(run)
    expected = {
        "hostname": "shop",
        "cat /sys/class/net/eth0/address": "02:68:b3:29:da:98",
        "grep db.test /etc/hosts": "127.0.0.9 db.test",
        "grep ^nameserver /etc/resolv.conf": "nameserver 127.0.0.53",
        "grep -E '^(options|search)' /etc/resolv.conf | sort": "options ndots:3 search shop.test",
        "cat /proc/sys/net/core/somaxconn": "777",
    }
    assert await observe(bench, run, expected) == expected
    await eventually(lambda: "ready" in log(run))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port.value}", timeout=30) as answer:
        assert answer.read() == b"served"


async def test_an_address_on_a_network_of_the_users(bench):
    prefix = f"198.19.{os.getpid() % 256}"
    name = f"net{uuid.uuid4().hex[:8]}"
    bench.client.create_network(name, ipam=IPAMConfig(pool_configs=[IPAMPool(f"{prefix}.0/24")]))
    run = bench.new_run(network_mode=name, ipv4_address=f"{prefix}.42", network_aliases=["shop"])
    try:
        await bench.start(run)
        assert f"{prefix}.42/24" in await bench.shell(run, "ip address")
        assert "shop" in bench.inspect(run)["NetworkSettings"]["Networks"][name]["Aliases"]
    finally:
        await bench.driver.destroy(run)
        bench.client.remove_network(name)


async def test_options_that_need_consent(bench, tmp_path):
    bench.new_driver(**CONSENT)
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "file").write_text("host")
    os.mknod(tmp_path / "device", stat.S_IFCHR | 0o666, os.makedev(1, 5))
    volume = f"volume{uuid.uuid4().hex[:8]}"
    binding = {"name": "local", "options": {"type": "none", "o": "bind", "device": str(outside)}}
    run = bench.new_run(
        volumes=[f"{outside}:/a", f"{volume}:/named"],
        volume_driver="local",
        mount=[
            {"type": "bind", "source": str(outside), "target": "/b"},
            {"target": "/c", "volume_options": {"no_copy": True, "driver_config": binding}},
        ],
        devices=[{"host_path": str(tmp_path / "device"), "container_path": "/dev/mine"}],
        cap_add=["sys_time"],
        cap_drop=["all"],
        network_mode="host",
        ipc_mode="host",
        pid_mode="host",
        uts_mode="host",
        userns_mode="host",
    )
    pid = (await bench.start(run)).pid
    expected = {
        "cat /a/file /b/file /c/file": "hosthosthost",
        "stat -c %t:%T /dev/mine": "1:5",
        "grep CapBnd /proc/self/status": "CapBnd: 0000000002000000",
    }
    assert await observe(bench, run, expected) == expected
    for kind in ("net", "ipc", "pid", "uts", "user"):
        assert os.readlink(f"/proc/{pid}/ns/{kind}") == os.readlink(f"/proc/self/ns/{kind}")
    await bench.driver.destroy(run)
    bench.client.remove_volume(volume)  # Fails unless it was made.


def capabilities(pid, kind):
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{kind}:")[1].split()[0], 16)


@pytest.mark.skipif(
    capabilities("self", "CapBnd") != (2 << int(LAST_CAPABILITY.read_text())) - 1,
    reason="root lacks a capability here, so no engine can run a privileged container",
)
async def test_privileged(bench):
    bench.new_driver(**CONSENT)
    pid = (await bench.start(bench.new_run(privileged=True))).pid
    sys_admin = 1 << 21
    assert capabilities(pid, "CapEff") & sys_admin


async def test_a_link_planted_by_a_task_is_not_mounted(bench, tmp_path):
    run = bench.new_run(volumes=["../alloc/link:/a"])
    (run.dirs.alloc / "link").symlink_to(tmp_path)
    with pytest.raises(DriverError, match="outside the allocation"):
        await bench.start(run)
    assert bench.containers() == []


async def test_the_engines_refusal_is_passed_on(bench):
    with pytest.raises(DriverError, match=r"cannot create the container: .*no-such-log-driver"):
        await bench.start(bench.new_run(logging=[{"type": "no-such-log-driver"}]))
