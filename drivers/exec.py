"""The `exec` driver: a process with its own namespaces and a read-only view of the host."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar

import attrs
import trio

from corelet.drivers import (
    DEFAULT_CAPABILITIES,
    INTERFACE_VERSION,
    LINUX_CAPABILITIES,
    Capabilities,
    DriverError,
    Fingerprint,
    KeeperDriver,
    Problem,
    Program,
    Sandbox,
    Started,
    TaskRun,
)
from corelet.drivers.raw_exec import DeniedIdsConfig, check_command, check_work_dir, id_ranges

Mode = Literal["private", "host"]

DEFAULT_CHROOT = (
    *("/bin", "/etc", "/lib", "/lib32", "/lib64", "/sbin", "/usr"),
    *("/run/resolvconf", "/run/systemd/resolve"),
)
_OLDEST_KERNEL = (5, 12)  # For mount_setattr.
_ULIMITS = (
    *("as", "core", "cpu", "data", "fsize", "locks", "memlock", "msgqueue", "nice", "nofile"),
    *("nproc", "rss", "rtprio", "rttime", "sigpending", "stack"),
)
_PRIORITY_ULIMITS = ("nice", "rtprio")  # They give what the capability sys_nice does.


def _capabilities(names: Iterable[str]) -> frozenset[str]:
    plain = frozenset(name.strip().lower().removeprefix("cap_") for name in names)
    return plain - {"all"} | frozenset(LINUX_CAPABILITIES) if "all" in plain else plain


def _no_such_capability(name: str) -> str | None:
    if _capabilities([name]) <= set(LINUX_CAPABILITIES):
        return None
    return f"cannot use the capability {name!r}: Linux has no such one. See capabilities(7)"


def _check_capabilities(_config: object, _field: Any, names: tuple[str, ...]) -> None:
    for message in filter(None, map(_no_such_capability, names)):
        raise ValueError(message)


def _refuse_no_pivot_root(_config: object, _field: Any, is_set: bool) -> None:
    if is_set:
        raise ValueError("cannot use no_pivot_root: a task could leave a mere chroot. Remove it")


def _read_ulimit(name: str, text: str) -> tuple[int, int]:
    if name not in _ULIMITS:
        raise ValueError(f"cannot set the ulimit {name!r}: Linux has {', '.join(_ULIMITS)}")
    if not (match := re.fullmatch(r"(-1|[0-9]{1,18})(?::(-1|[0-9]{1,18}))?", text)):
        raise ValueError(f'cannot read the ulimit {text!r}: write "LIMIT" or "SOFT:HARD"')
    soft, hard = int(match[1]), int(match[2] or match[1])
    if hard != -1 and not 0 <= soft <= hard:
        raise ValueError(f"cannot use the ulimit {text!r}: the soft limit is above the hard one")
    return soft, hard


def _check_ulimits(_config: object, _field: Any, ulimits: Mapping[str, str]) -> None:
    for name, text in ulimits.items():
        _read_ulimit(name, text)


@attrs.frozen(kw_only=True)
class SandboxConfig:
    """The task options that `java` has too."""

    args: tuple[str, ...] = ()
    work_dir: str = attrs.field(default="", validator=check_work_dir)
    pid_mode: Literal["", "private", "host"] = ""
    ipc_mode: Literal["", "private", "host"] = ""
    cap_add: tuple[str, ...] = ()
    cap_drop: tuple[str, ...] = ()
    ulimit: Mapping[str, str] = attrs.field(factory=dict, validator=_check_ulimits)
    shm_size: int = attrs.field(
        default=0, validator=[attrs.validators.ge(0), attrs.validators.lt(2**63)]
    )


ConfigT = TypeVar("ConfigT", bound=SandboxConfig)


@attrs.frozen(kw_only=True)
class ExecConfig(SandboxConfig):
    command: str = attrs.field(validator=check_command)


@attrs.frozen(kw_only=True)
class AllowedModes:
    """What a task may ask for, beside `private` and the plugin's default."""

    pid_mode: tuple[Mode, ...] = ()
    ipc_mode: tuple[Mode, ...] = ()


@attrs.frozen(kw_only=True)
class ExecPluginConfig(DeniedIdsConfig):
    allowed_modes: AllowedModes = AllowedModes()
    default_pid_mode: Mode = "private"
    default_ipc_mode: Mode = "private"
    allow_caps: tuple[str, ...] = attrs.field(
        default=DEFAULT_CAPABILITIES, validator=_check_capabilities
    )
    no_pivot_root: bool = attrs.field(default=False, validator=_refuse_no_pivot_root)


def _check_added(config: SandboxConfig, plugin: ExecPluginConfig, driver: str) -> Iterator[Problem]:
    for option, names in (("cap_add", config.cap_add), ("cap_drop", config.cap_drop)):
        for index, name in enumerate(names):
            message = _no_such_capability(name)
            is_allowed = _capabilities([name]) <= _capabilities(plugin.allow_caps)
            if not message and option == "cap_add" and not is_allowed:
                message = (
                    f"cannot add the capability {name!r}: this agent does not allow it. "
                    f'Add it to allow_caps in the agent\'s plugin "{driver}" block'
                )
            if message:
                yield Problem((option, index), message)


def _check_modes(config: SandboxConfig, plugin: ExecPluginConfig, driver: str) -> Iterator[Problem]:
    allowed = plugin.allowed_modes
    for option, mode, allowed_here in (
        ("pid_mode", config.pid_mode, (plugin.default_pid_mode, *allowed.pid_mode)),
        ("ipc_mode", config.ipc_mode, (plugin.default_ipc_mode, *allowed.ipc_mode)),
    ):
        if mode == "host" and mode not in allowed_here:
            message = (
                f'cannot use {option} = "host": the task could reach other jobs, and this agent '
                f'does not allow it. Add allowed_modes {{ {option} = ["host"] }} to the config '
                f'in the agent\'s plugin "{driver}" block'
            )
            yield Problem((option,), message)
    if config.shm_size and (config.ipc_mode or plugin.default_ipc_mode) == "host":
        message = 'cannot set shm_size: the task has the host\'s /dev/shm. Set ipc_mode = "private"'
        yield Problem(("shm_size",), message)


def _check_priority(
    config: SandboxConfig, plugin: ExecPluginConfig, driver: str
) -> Iterator[Problem]:
    for name in _PRIORITY_ULIMITS:
        is_raised = config.ulimit.get(name, "").strip("0:")
        if is_raised and "sys_nice" not in _capabilities(plugin.allow_caps):
            message = (
                f"cannot set the ulimit {name}: the task could take a shared cpu from all others. "
                f'Add "sys_nice" to allow_caps in the agent\'s plugin "{driver}" block'
            )
            yield Problem(("ulimit", name), message)


class SandboxDriver(KeeperDriver[ConfigT, ExecPluginConfig]):
    """Has the keeper run each task in a `Sandbox`. It is the base of `exec` and of `java`."""

    name: ClassVar[str]
    interface_version = INTERFACE_VERSION
    plugin_config = ExecPluginConfig
    capabilities = Capabilities(
        filesystem="chroot",
        signal=True,
        exec=True,
        network=True,
        resolv_conf=True,
        mounts=True,
        realtime=True,
    )

    @classmethod
    def check(cls, config: ConfigT, plugin: ExecPluginConfig) -> Sequence[Problem]:
        checks = (_check_added, _check_modes, _check_priority)
        return [problem for check in checks for problem in check(config, plugin, cls.name)]

    async def start(self, run: TaskRun[ConfigT]) -> Started:
        # Not in `program`: an adopted task has its namespaces already, and its checks must run.
        for problem in self.check(run.config, self.config):
            raise DriverError(problem.message)
        return await super().start(run)

    async def fingerprint(self) -> Fingerprint:
        return await fingerprint_sandbox(self.name)

    def sandboxed(
        self, run: TaskRun[ConfigT], *argv: str, also_binds: Iterable[str] = ()
    ) -> Program:
        task, plugin = run.config, self.config
        for problem in _check_added(task, plugin, self.name):
            raise DriverError(problem.message)
        # With setuid or dac_override, any other user would be root in all but name.
        default = DEFAULT_CAPABILITIES if run.user == "root" else ("net_bind_service",)
        basis = _capabilities(default) & _capabilities(plugin.allow_caps)
        binds = self.host.chroot_env or {path: path for path in DEFAULT_CHROOT}
        return Program(
            argv=argv,
            env=run.env,
            cwd=task.work_dir or "/",
            user=run.user or "nobody",
            denied_uids=id_ranges(plugin.denied_host_uids),
            denied_gids=id_ranges(plugin.denied_host_gids),
            ulimits={name: _read_ulimit(name, text) for name, text in task.ulimit.items()},
            sandbox=Sandbox(
                binds={path: path for path in also_binds} | dict(binds),
                capabilities=basis - _capabilities(task.cap_drop) | _capabilities(task.cap_add),
                host_pid=(task.pid_mode or plugin.default_pid_mode) == "host",
                host_ipc=(task.ipc_mode or plugin.default_ipc_mode) == "host",
                shm_bytes=task.shm_size,
            ),
        )


class ExecDriver(SandboxDriver[ExecConfig]):
    name = "exec"
    task_config = ExecConfig

    def program(self, run: TaskRun[ExecConfig]) -> Program:
        return self.sandboxed(run, run.config.command, *run.config.args)


async def fingerprint_sandbox(driver: str) -> Fingerprint:
    """Find whether this agent can make a `Sandbox`, for the driver of that name."""
    reason = (lack := await _what_is_lacking()) and f"{driver} needs {lack}"
    cause: Literal["needs_root"] | None = "needs_root" if os.geteuid() != 0 else None
    return Fingerprint(healthy=not reason, detected=not reason, reason=reason, cause=cause)


async def _what_is_lacking() -> str:
    if os.geteuid() != 0:
        return "root to isolate tasks. Run corelet as root, or use raw_exec or docker"
    release = os.uname().release
    if tuple(map(int, re.findall(r"[0-9]+", release)[:2])) < _OLDEST_KERNEL:
        return f"Linux 5.12 or later, not {release}. Upgrade, or use raw_exec or docker"
    status = await trio.Path("/proc/self/status").read_text()
    held = int(status.partition("CapEff:")[2].split()[0], 16)
    if not held >> LINUX_CAPABILITIES.index("sys_admin") & 1:
        return (
            "the capability sys_admin to isolate tasks. "
            "Give it to corelet's container or unit, or use raw_exec or docker"
        )
    return ""
