"""The qemu driver, with the host's real QEMU and guests of one sector."""

import os
import shutil
import socket
import stat
from pathlib import Path
from signal import Signals

import attrs
import pytest
import trio

from corelet.drivers import AllocatedPort, DriverError, decode_config
from corelet.drivers.qemu import QemuConfig, QemuDriver
from corelet.drivers.testing import DriverConformance
from corelet.drivers.testing._harness import open_harness
from integration.support.agent import open_agent, wait_until
from integration.support.engine import free_port
from integration.support.running import cgroup_of, job, mask_of, pids_of
from tests.support import require

# Writes "up" to the serial port, waits for the ACPI power button, writes "down" and switches off.
GUEST = (
    bytes.fromhex(
        "fa"  # cli
        "ba0206 b80001 ef"  # Enable the power button's event: out 0x602, 0x100.
        "baf803 b05e ee b075 ee b070 ee b05e ee"  # "^up^"
        "ba0006 ed f6c401 74fa"  # Until in 0x600 has the bit 0x100.
        "baf803 b064 ee b06f ee b077 ee b06e ee"  # "down"
        "ba0406 b80020 ef f4"  # out 0x604, 0x2000.
    ).ljust(510, b"\0")
    + b"\x55\xaa"
    + bytes((1 << 20) - 512)
)
MONITOR = (
    "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect('/kit.sock'); "
    "s.sendall(sys.argv[1].encode() + b'\\n'); s.makefile().read()"
)


@pytest.fixture(autouse=True)
def _qemu():
    require(os.geteuid() == 0, "needs root")
    require(len(os.sched_getaffinity(0)) >= 2, "needs two cpus")
    require(shutil.which("qemu-system-x86_64"), "no QEMU: install qemu-system-x86")


class WithGuest(QemuDriver):
    async def prepare(self, run):
        (run.dirs.local / "guest,1.img").write_bytes(GUEST)  # Root's, as an artifact is.


def open_qemu(**plugin):
    def make(host):
        return WithGuest(decode_config(QemuDriver.plugin_config, plugin), host)

    return open_harness(make, lambda _: {"image_path": "x"}, timeout_s=60)


def machine(harness, *, reserved=False, ports=(), **options):
    config = decode_config(QemuConfig, {"image_path": "local/guest,1.img", **options})
    return attrs.evolve(harness.new_run("", reserved=reserved), config=config, ports=ports)


def vcpu_masks(pid):
    threads = sorted(Path(f"/proc/{pid}/task").iterdir(), key=lambda t: (t / "comm").read_text())
    return [mask_of(t.name) for t in threads if (t / "comm").read_text().startswith("CPU ")]


@pytest.mark.full
class TestQemu(DriverConformance):
    """The kit's tasks are shell scripts that look at the host, which no guest can do.

    So QEMU runs each as the source of a migration, and is then told to exit with its status. QEMU
    passes no signal on, and its exit device gives only odd codes, so three checks are its own.
    """

    driver = WithGuest

    def task_config(self, script):
        source = (
            f"(\n{script}\n) > /proc/$PPID/fd/1; code=$?; command=quit; "
            '[ $code = 0 ] || command="o 0xf4 $((code / 2))"; '
            f'/usr/bin/python3 -c "{MONITOR}" "$command"'
        )
        devices = ["-nodefaults", "-device", "isa-debug-exit,iobase=0xf4"]
        monitor = ["-monitor", "unix:/kit.sock,server=on,wait=off"]
        drive = ["-set", "drive.image0.format=raw"]
        args = [*devices, *monitor, *drive, "-incoming", f"exec:{source}"]
        return {"image_path": "local/guest,1.img", "args": args}

    async def test_stop_signal(self):
        async with open_qemu() as harness:
            for signal in (Signals.SIGTERM, Signals.SIGINT):
                run, _ = await harness.start(machine(harness))
                await harness.wait_output(run, "^up^")
                await harness.driver.stop(run, signal)
                assert (await harness.wait(run)).exit_code == 0
                await harness.destroy(run)
                assert f"terminating on signal {signal.value}" in harness.output(run, "stderr")

    async def test_kill_timeout(self):
        async with open_qemu() as harness:
            paused = machine(harness, graceful_shutdown=True, args=["-S"])
            run, _ = await harness.start(paused)
            await harness.wait_until((run.dirs.root / "qm.sock").exists, "the monitor")
            await harness.driver.stop(run, Signals.SIGTERM)
            await harness.driver.stop(run, Signals.SIGKILL)
            assert (await harness.wait(run)).exit_code == 137

    async def test_recovery_of_an_ended_task(self):
        async with self._harness() as harness:
            run, _ = await harness.start(harness.new_run("exit 7"))
            harness.replace_driver()
            await harness.wait_gone(run)
            assert await harness.driver.recover(run)
            assert (await harness.wait(run)).exit_code == 7


async def test_each_vcpu_gets_one_cpu_again_after_the_cpuset_is_written(nursery):
    async with open_qemu() as harness:
        usable, partitions = harness.partitions.usable, harness.partitions
        run = machine(harness, reserved=True, args=["-smp", "2"])
        run, pid = await harness.start(run)
        await harness.wait_output(run, "^up^")
        wide = attrs.evolve(run.cgroup, reserved=usable)
        split = attrs.evolve(harness.split, share=usable - usable, reserve=usable)
        nursery.start_soon(harness.driver.wait, run)
        partitions.apply(split, [wide])
        os.sched_setaffinity(pid, usable)
        expected = [{cpu} for cpu in sorted(usable)[:2]]
        await harness.wait_until(lambda: vcpu_masks(pid) == expected, "a cpu for each vcpu")
        assert partitions.audit(split, [wide], {}) == []
        assert vcpu_masks(pid) == expected
        nursery.cancel_scope.cancel()


@pytest.mark.full
async def test_a_machine_reaches_only_its_own_files_and_image_paths(tmp_path):
    images, private = tmp_path / "images", tmp_path / "private.img"
    images.mkdir()
    for path in (images / "base.img", private):
        path.write_bytes(GUEST)
    (images / "link.img").symlink_to(private)
    async with open_qemu(image_paths=[str(images)]) as harness:
        run, pid = await harness.start(machine(harness, image_path=f"{images}/base.img"))
        await harness.wait_output(run, "^up^")
        root = Path(f"/proc/{pid}/root")
        devices = {p.name for p in (root / "dev").iterdir() if stat.S_ISCHR(p.lstat().st_mode)}
        assert devices == {"null", "zero", "full", "random", "urandom", "tty"}
        assert not (root / "etc/passwd").exists()
        with pytest.raises(DriverError, match="not in the plugin's image_paths"):
            await harness.start(machine(harness, image_path=f"{images}/../private.img"))
        for options in ({"image_path": f"{images}/link.img"}, {"args": ["-hdb", str(private)]}):
            run = await harness.run_to_end(machine(harness, **options))
            assert "No such file or directory" in harness.output(run, "stderr")


@pytest.mark.full
async def test_ports_and_the_guest_agent_listen():
    port = AllocatedPort(label="ssh", value=free_port(), host_ip="127.0.0.1")
    async with open_qemu() as harness:
        options = {"port_map": {"ssh": 22}, "guest_agent": True, "machine_type": "q35"}
        run, _ = await harness.start(machine(harness, ports=(port,), **options))
        await harness.wait_output(run, "^up^")
        socket.create_connection((port.host_ip, port.value)).close()
        assert (run.dirs.root / "qa.sock").is_socket()


def test_a_guest_outlives_the_agent_and_is_shut_down_by_its_power_button(tmp_path):
    (tmp_path / "guest.img").write_bytes(GUEST)
    task = f"""task "vm" {{
        driver       = "qemu"
        kill_timeout = "30s"
        config {{
          image_path        = "{tmp_path}/guest.img"
          graceful_shutdown = true
        }}
        resources {{
          cores  = 1
          memory = 128
        }}
    }}"""
    config = f'plugin "qemu" {{\n config {{ image_paths = ["{tmp_path}"] }}\n }}'
    with open_agent(config=config) as agent:
        alloc = agent.run(job("qemu-guest", task, type="service"))
        wait_until(lambda: "^up^" in agent.logs(alloc["ID"], "vm"), "the guest to boot")
        assert "x86_64" in agent.node()["Attributes"]["driver.qemu.emulators"].split(",")
        [pid] = pids_of("qemu-guest")
        memory = cgroup_of(pid, "memory")
        [limit] = [*memory.glob("memory.limit_in_bytes"), *memory.glob("memory.max")]
        assert int(limit.read_text()) > 128 << 20, "QEMU needs room beside the guest's memory"
        agent.kill()
        agent.start()
        agent.call("DELETE", "/v1/job/qemu-guest")
        agent.wait_alloc("qemu-guest", "complete")
        assert agent.logs(alloc["ID"], "vm").endswith("^up^down")


@pytest.mark.full
@pytest.mark.skipif(not Path("/dev/kvm").exists(), reason="this host has no KVM")
async def test_only_a_task_that_asks_for_kvm_has_its_device():
    async with open_qemu() as harness:
        for accelerator in ("kvm:tcg", "tcg"):
            run, pid = await harness.start(machine(harness, accelerator=accelerator, args=["-S"]))
            has_kvm = await trio.Path(f"/proc/{pid}/root/dev/kvm").exists()
            assert has_kvm == ("kvm" in accelerator)
            await harness.destroy(run)
