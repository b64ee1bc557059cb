"""The `qemu` driver: a virtual machine, in a sandbox that has little of the host but QEMU."""

import contextlib
import os
import posixpath
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from signal import Signals
from typing import Any, Literal

import attrs
import trio

from corelet.concurrency import Backoff
from corelet.drivers import (
    INTERFACE_VERSION,
    Capabilities,
    DriverError,
    ExitResult,
    Fingerprint,
    Host,
    KeeperDriver,
    Mount,
    Problem,
    Program,
    Sandbox,
    Started,
    TaskRun,
)
from corelet.drivers.exec import fingerprint_sandbox
from corelet.drivers.host_program import VersionProbe, find_program

_PREFIX = "qemu-system-"
_MONITOR = "qm.sock"  # In the task's directory, under Nomad's name.
# Not all of /etc: QEMU has dac_override, to write to an image that root downloaded and to /dev/kvm.
_HOST_FILES = (
    *("/bin", "/lib", "/lib64", "/usr", "/etc/alternatives", "/etc/hosts", "/etc/ld.so.cache"),
    *("/etc/localtime", "/etc/qemu", "/etc/resolv.conf", "/etc/ssl/certs"),
)
_OWN_MEMORY_MB = 256  # Beside the guest's.
_TCG_CACHE_MB = 1024  # The most that translated code takes.
_PIN_AGAIN = Backoff(first_s=0.02, most_s=15)


def _check_name(_config: object, field: Any, name: str) -> None:
    """Refuse a comma, which would add an option that `args_allowlist` does not see."""
    if not re.fullmatch(r"[\w.:-]*", name):
        raise ValueError(f"cannot use {name!r} as {field.name}: give a name, and options in args")


def _check_paths(_config: object, _field: Any, paths: tuple[str, ...]) -> None:
    for path in paths:
        if not (path.startswith("/") and posixpath.normpath(path).strip("/")):
            raise ValueError(f"cannot use {path!r} in image_paths: give a full path, other than /")


@attrs.frozen(kw_only=True)
class QemuConfig:
    image_path: str = attrs.field(validator=attrs.validators.min_len(1))
    emulator: str = attrs.field(default="x86_64", validator=_check_name)
    machine_type: str = attrs.field(default="pc", validator=_check_name)
    accelerator: str = attrs.field(default="tcg", validator=_check_name)
    drive_interface: Literal["ide", "scsi", "sd", "mtd", "floppy", "pflash", "virtio", "none"] = (
        "ide"
    )
    graceful_shutdown: bool = False
    guest_agent: bool = False
    args: tuple[str, ...] = ()
    port_map: Mapping[str, int] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class QemuPluginConfig:
    image_paths: tuple[str, ...] = attrs.field(default=(), validator=_check_paths)
    args_allowlist: tuple[str, ...] = ()  # Empty for any, as is the next.
    emulators_allowlist: tuple[str, ...] = ()


class QemuDriver(KeeperDriver[QemuConfig, QemuPluginConfig]):
    interface_version = INTERFACE_VERSION
    task_config = QemuConfig
    plugin_config = QemuPluginConfig
    capabilities = Capabilities(
        filesystem="chroot", network=True, resolv_conf=True, mounts=True, realtime=True
    )

    def __init__(self, config: QemuPluginConfig, host: Host) -> None:
        super().__init__(config, host)
        self._probe = VersionProbe("--version", host.state_dir)

    @classmethod
    def check(cls, config: QemuConfig, plugin: QemuPluginConfig) -> Sequence[Problem]:
        return [
            Problem(path, f'cannot use {text!r}: add it to {setting} in the plugin "qemu" block')
            for path, text, setting in _not_allowed(config, plugin)
            if "${" not in text
        ]

    @classmethod
    def memory_max_mb(cls, config: QemuConfig, memory_mb: int) -> int:
        return memory_mb + _OWN_MEMORY_MB + _TCG_CACHE_MB * ("tcg" in config.accelerator)

    async def fingerprint(self) -> Fingerprint:
        found = await trio.to_thread.run_sync(_find_emulators)
        names = sorted(found.intersection(self.config.emulators_allowlist or found))
        if not (names and (path := await find_program(_PREFIX + names[-1]))):
            reason = f"there is no {_PREFIX}* on the agent's PATH that it may use. Install QEMU"
            return Fingerprint(healthy=False, detected=False, reason=reason)
        if not (sandbox := await fingerprint_sandbox("qemu")).healthy:
            return sandbox
        match = re.search(r"version ([0-9.]+)", await self._probe.ask(path))
        attributes = {"version": match[1] if match else "", "emulators": ",".join(names)}
        return Fingerprint(healthy=True, attributes=attributes)

    async def start(self, run: TaskRun[QemuConfig]) -> Started:
        program = self.program(run)
        for _, text, setting in _not_allowed(run.config, self.config):
            raise DriverError(f"cannot use {text!r}: it is not in the plugin's {setting}")
        if not (path := await find_program(program.argv[0])):
            raise DriverError(f"cannot run {program.argv[0]}: it is not on the agent's PATH")
        folders = map(Path, self.config.image_paths)
        mounts = [Mount(source=f, target=str(f)) for f in folders if await trio.Path(f).exists()]
        has_kvm = "kvm" in run.config.accelerator or "-enable-kvm" in run.config.args
        kvm = ["/dev/kvm"] if has_kvm and await trio.Path("/dev/kvm").exists() else []
        devices = tuple(dict.fromkeys([*run.device_files, *kvm]))
        run = attrs.evolve(run, mounts=(*run.mounts, *mounts), device_files=devices)
        program = attrs.evolve(program, argv=(path, *program.argv[1:]))
        return await self.host.keeper.launch(run, program)

    def program(self, run: TaskRun[QemuConfig]) -> Program:
        return Program(
            argv=(_PREFIX + _short(run.config.emulator), *_arguments(run)),
            env={**run.env, "TMPDIR": "/tmp/."},  # For "/tmp" itself, QEMU takes /var/tmp.
            cwd="/",
            user=run.user or "nobody",
            sandbox=Sandbox(
                binds={path: path for path in _HOST_FILES},
                capabilities=frozenset({"dac_override", "net_bind_service"}),
            ),
        )

    async def wait(self, run: TaskRun[QemuConfig]) -> ExitResult:
        async def keep_vcpus_pinned(pid: int) -> None:
            # No event tells of a new vcpu, or that a change of the cpuset has undone the pinning.
            async for _ in _PIN_AGAIN.tries():
                await trio.to_thread.run_sync(pin_vcpus, pid)

        started = await self.host.keeper.find(run)
        failure = None
        async with trio.open_nursery() as nursery:
            if started and started.pid and run.cgroup.partition == "reserve":
                nursery.start_soon(keep_vcpus_pinned, started.pid)
            try:
                result = await super().wait(run)
            except DriverError as error:  # The nursery would wrap it in a group.
                failure = error
            nursery.cancel_scope.cancel()
        if failure:
            raise failure
        return result

    async def stop(self, run: TaskRun[QemuConfig], signal: Signals) -> None:
        if run.config.graceful_shutdown and signal != Signals.SIGKILL:
            try:
                return await trio.to_thread.run_sync(_press_power_button, run.dirs.root / _MONITOR)
            except OSError as error:
                run.emit(f"Sending {signal.name}, as QEMU's monitor is out of reach: {error}")
        return await super().stop(run, signal)


def _short(emulator: str) -> str:
    return emulator.removeprefix(_PREFIX) or "x86_64"


def _find_emulators() -> set[str]:
    found = set()
    # Each check of the driver's health does this, and /bin is often a link to /usr/bin.
    for folder in {os.path.realpath(folder) for folder in os.get_exec_path()}:
        with contextlib.suppress(OSError):
            names = (name for name in os.listdir(folder) if name.startswith(_PREFIX))
            found |= {_short(name) for name in names if os.access(f"{folder}/{name}", os.X_OK)}
    return found


def _not_allowed(
    config: QemuConfig, plugin: QemuPluginConfig
) -> Iterator[tuple[tuple[str | int, ...], str, str]]:
    """Give the path and the text of each such value, and the setting that would allow it."""
    image = Path(posixpath.normpath(posixpath.join("task", config.image_path)))
    folders = ("/alloc", "/local", "/secrets", *map(posixpath.normpath, plugin.image_paths))
    if image.parts[:1] in (("/",), ("//",), ("..",)) and not any(
        map(image.is_relative_to, folders)
    ):
        yield ("image_path",), config.image_path, "image_paths"
    if plugin.emulators_allowlist and _short(config.emulator) not in plugin.emulators_allowlist:
        yield ("emulator",), config.emulator, "emulators_allowlist"
    for index, arg in enumerate(config.args if plugin.args_allowlist else ()):
        if arg.strip().startswith("-") and arg not in plugin.args_allowlist:
            yield ("args", index), arg, "args_allowlist"


def _arguments(run: TaskRun[QemuConfig]) -> Iterator[str]:
    task = run.config
    image = posixpath.join("/", task.image_path).replace(",", ",,")  # So it names no protocol.
    yield from ("-machine", f"type={task.machine_type or 'pc'},accel={task.accelerator or 'tcg'}")
    yield from ("-name", f"guest={posixpath.basename(image)},debug-threads=on")
    yield from ("-m", f"{run.limits.memory_mb}M", "-nographic")
    yield from ("-drive", f"file={image},if={task.drive_interface},id=image0")
    if run.cgroup.reserved and "-smp" not in task.args:
        yield from ("-smp", str(len(run.cgroup.reserved)))
    if task.accelerator == "kvm":
        yield from ("-cpu", "host")
    if task.graceful_shutdown:
        yield from ("-monitor", f"unix:/{_MONITOR},server=on,wait=off")
    if task.guest_agent:
        yield from ("-chardev", "socket,path=/qa.sock,server=on,wait=off,id=qga0")
        yield from ("-device", "virtio-serial")
        yield from ("-device", "virtserialport,chardev=qga0,name=org.qemu.guest_agent.0")
    yield from task.args
    if task.port_map:
        yield from ("-netdev", ",".join(("user,id=user.0", *_forwards(run))))
        yield from ("-device", "virtio-net,netdev=user.0")


def _forwards(run: TaskRun[QemuConfig]) -> Iterator[str]:
    ports = {port.label: port for port in run.ports}
    for label, guest_port in run.config.port_map.items():
        if not (port := ports.get(label)):
            raise DriverError(f"cannot map the port {label!r}: add it to the group's network block")
        outer = f":{port.inside}" if run.network else f"{port.host_ip}:{port.value}"
        yield from (f"hostfwd={protocol}:{outer}-:{guest_port}" for protocol in ("tcp", "udp"))


def pin_vcpus(pid: int) -> None:
    """Deal out the cpus that QEMU's main thread has now, which follow any resize. Blocks."""
    with contextlib.suppress(OSError):  # It has ended, or its cpus are changing.
        cpus = sorted(os.sched_getaffinity(pid))
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if match := re.match(rb"CPU ([0-9]+)/", (thread / "comm").read_bytes()):
                    os.sched_setaffinity(int(thread.name), {cpus[int(match[1]) % len(cpus)]})


def _press_power_button(monitor: Path) -> None:
    descriptor = os.open(monitor, os.O_PATH | os.O_NOFOLLOW)  # The task may have put a link there.
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(5)
        connection.connect(f"/proc/self/fd/{descriptor}")
        connection.sendall(b"system_powerdown\n")
        connection.shutdown(socket.SHUT_WR)
        for _ in range(1000):  # QEMU drops the input of a client that leaves before its echo.
            if not connection.recv(4096):
                break
