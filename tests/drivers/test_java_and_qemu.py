import attrs
import pytest

from corelet.drivers import CpuSet, DriverError, Host, TaskCgroup, decode_config
from corelet.drivers.exec import ExecPluginConfig
from corelet.drivers.host_program import VersionProbe
from corelet.drivers.java import JavaConfig, JavaDriver
from corelet.drivers.qemu import QemuConfig, QemuDriver, QemuPluginConfig
from corelet.model import InvalidError
from tests.drivers.keeper.support import make_run

HOST = Host(agent_id="agent", keeper=None)
STRICT = QemuPluginConfig(
    image_paths=("/srv/images/",), args_allowlist=("-smp",), emulators_allowlist=("x86_64",)
)


def with_cores(run, cpus):
    return attrs.evolve(run, cgroup=TaskCgroup(name="run", reserved=CpuSet.parse(cpus)))


def test_the_jvm_is_told_its_cores_before_the_jobs_own_options(tmp_path):
    options = {"class": "Main", "class_path": "/local", "jvm_options": ["-Xmx1g"], "args": ["a"]}
    run = make_run(tmp_path, config=decode_config(JavaConfig, options))
    driver = JavaDriver(ExecPluginConfig(), HOST)
    assert driver.program(run).argv[1:] == ("-Xmx1g", "Main", "a")
    program = driver.program(with_cores(run, "2-4"))
    assert program.argv[1:3] == ("-XX:ActiveProcessorCount=3", "-Xmx1g")
    assert program.env["CLASSPATH"] == "/local"


def test_java_needs_something_to_run_and_consent_under_its_own_name():
    with pytest.raises(InvalidError, match='set "jar_path" or "class"'):
        decode_config(JavaConfig, {"class_path": "/local"})
    [problem] = JavaDriver.check(JavaConfig(class_="A", pid_mode="host"), ExecPluginConfig())
    assert 'plugin "java"' in problem.message


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ({"image_path": "local/a.img", "args": ["-smp", "2"]}, None),
        ({"image_path": "../alloc/a.img", "emulator": "qemu-system-x86_64"}, None),
        ({"image_path": "/local/a.img"}, None),
        ({"image_path": "/srv/images/a/b.img"}, None),
        ({"image_path": "/srv/images-2/a.img"}, "image_paths"),
        ({"image_path": "/srv/images/../a.img"}, "image_paths"),
        ({"image_path": "//dev/sda"}, "image_paths"),
        ({"image_path": "../../a.img"}, "image_paths"),
        ({"image_path": "a", "args": ["--drive", "file=b"]}, "args_allowlist"),
        ({"image_path": "a", "emulator": "arm"}, "emulators_allowlist"),
    ],
)
def test_qemu_allows_what_the_plugin_lists(options, setting):
    problems = QemuDriver.check(decode_config(QemuConfig, options), STRICT)
    assert [setting in problem.message for problem in problems] == [True] * bool(setting)


@pytest.mark.parametrize("option", ["machine_type", "accelerator", "emulator", "drive_interface"])
def test_a_name_cannot_carry_a_further_qemu_option(option):
    with pytest.raises(InvalidError, match=option):
        decode_config(QemuConfig, {"image_path": "a", option: "pc,firmware=b"})


def test_a_machine_has_a_vcpu_for_each_core_and_its_image_is_only_a_path(tmp_path):
    run = make_run(tmp_path, config=QemuConfig(image_path="nbd:a,snapshot=on"))
    argv = QemuDriver(STRICT, HOST).program(with_cores(run, "2-4")).argv
    assert argv[argv.index("-smp") + 1] == "3"
    assert "file=/nbd:a,,snapshot=on,if=ide,id=image0" in argv


@pytest.mark.parametrize("driver", [JavaDriver, QemuDriver])
async def test_a_driver_without_its_program_is_not_detected(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    found = await driver(driver.plugin_config(), HOST).fingerprint()
    assert not found.detected and "Install" in found.reason


async def test_a_program_is_asked_again_only_when_it_is_replaced(tmp_path):
    def install(script):
        (new := tmp_path / "new").write_text(f"#!/bin/sh\n{script}")
        new.chmod(0o755)
        return str(new.replace(tmp_path / "program"))

    probe, path = VersionProbe("-v", tmp_path), install("echo $$")
    assert await probe.ask(path) == await VersionProbe("-v", tmp_path).ask(path)
    with pytest.raises(DriverError, match="broken"):
        await probe.ask(install("echo broken >&2; exit 1"))
