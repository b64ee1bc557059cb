"""What a task may not ask for: unsupported options, bad values, and what needs consent."""

import ipaddress
import json
import posixpath
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

import attrs

from corelet.drivers import CpuSet, Problem
from corelet.drivers.docker._config import PluginConfig, TaskConfig, seconds
from corelet.drivers.docker._syntax import (
    Image,
    VolumeBind,
    capability_names,
    parse_ulimit,
    seccomp_file,
)

LABEL_PREFIX = "corelet."

_UNSUPPORTED = {
    "container_exists_attempts": "Remove it: each run's container has a name of its own.",
    "isolation": "Remove it: it is for Windows.",
}
_PRIVATE_IPC_MODES = ("none", "private", "shareable")
# Every container has these already.
_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_ALLOW_PRIVILEGED = ["allow_privileged = true"]
_ALLOW_VOLUMES = ["volumes {", "  enabled = true", "}"]


@attrs.frozen
class _Finding:
    path: tuple[str | int, ...]
    message: str
    depends_on: str = ""  # The text that was judged, if filling it in could change the verdict.


def find_problems(config: TaskConfig, plugin: PluginConfig, *, filled_in: bool) -> list[Problem]:
    """List what is wrong or not allowed. Values with `${` are skipped until it is `filled_in`."""
    findings = [
        *_unsupported(config),
        *_bad_values(config),
        *_privileges(config, plugin),
        *(() if plugin.volumes.enabled else _host_paths(config)),
        *(() if plugin.volumes.enabled or plugin.allow_privileged else _devices(config)),
    ]
    return [
        Problem(finding.path, finding.message)
        for finding in findings
        if filled_in or "${" not in finding.depends_on
    ]


def refuse_host_path(path: str) -> str:
    return _refusal(f"use {path!r}, which is outside the allocation,", _ALLOW_VOLUMES)


def _refusal(action: str, settings: Sequence[str]) -> str:
    body = "".join(f"      {line}\n" for line in settings)
    return (
        f"cannot {action} without the operator's consent. "
        "To give it, add this to the agent's configuration:\n"
        f'  plugin "docker" {{\n    config {{\n{body}    }}\n  }}'
    )


def _unsupported(config: TaskConfig) -> Iterator[_Finding]:
    for name, advice in _UNSUPPORTED.items():
        if getattr(config, name):
            yield _Finding((name,), f"the docker option {name} is not supported. {advice}")


def _bad_values(config: TaskConfig) -> Iterator[_Finding]:
    def read(reader: Callable[[str], object], text: str, *path: str | int) -> Iterator[_Finding]:
        try:
            reader(text)
        except ValueError as error:
            yield _Finding(path, str(error), text)

    yield from read(Image.parse, config.image, "image")
    yield from read(seconds, config.image_pull_timeout or "0", "image_pull_timeout")
    yield from read(CpuSet.parse, config.cpuset_cpus, "cpuset_cpus")
    for index, text in enumerate(config.volumes):
        yield from read(VolumeBind.parse, text, "volumes", index)
    for index, text in enumerate(config.dns_servers):
        yield from read(ipaddress.ip_address, text, "dns_servers", index)
    for name, text in config.ulimit.items():
        yield from read(parse_ulimit, text, "ulimit", name)
    for name in config.labels:
        if name.startswith(LABEL_PREFIX):
            message = f"cannot set the label {name!r}: {LABEL_PREFIX}* is the agent's. Rename it."
            yield _Finding(("labels", name), message)
    if config.cpu_cfs_period and not 1000 <= config.cpu_cfs_period <= 1_000_000:
        message = "cannot use this cpu_cfs_period: give 1000 to 1000000 microseconds"
        yield _Finding(("cpu_cfs_period",), message)
    for option in ("mount", "mounts"):
        for index, mount in enumerate(getattr(config, option)):
            for kind in ("bind", "volume", "tmpfs"):
                if kind != mount.type and getattr(mount, f"{kind}_options"):
                    message = f'cannot use {kind}_options on a {mount.type}: set type = "{kind}"'
                    yield _Finding((option, index, f"{kind}_options"), message)


def _privileges(config: TaskConfig, plugin: PluginConfig) -> Iterator[_Finding]:
    if not plugin.allow_privileged:
        if config.privileged:
            message = _refusal("run a privileged container", _ALLOW_PRIVILEGED)
            yield _Finding(("privileged",), message)
        for option in ("ipc_mode", "pid_mode", "uts_mode", "userns_mode"):
            mode = getattr(config, option)
            patterns = getattr(plugin.allowed_modes, option)
            patterns += _PRIVATE_IPC_MODES if option == "ipc_mode" else ()
            if mode and not any(fnmatchcase(mode, pattern) for pattern in patterns):
                modes = json.dumps([*getattr(plugin.allowed_modes, option), mode])
                setting = f"allowed_modes {{ {option} = {modes} }}"
                yield _Finding((option,), _refusal(f"set {option} to {mode!r}", [setting]), mode)

    allowed = capability_names(plugin.allow_caps)
    wanted = capability_names(config.cap_add)
    for index, name in enumerate(wanted):
        if name not in allowed and "all" not in allowed:
            setting = f"allow_caps = {json.dumps(list(dict.fromkeys(allowed + wanted)))}"
            message = _refusal(f"add the capability {name!r}", [setting])
            yield _Finding(("cap_add", index), message, name)

    may_prioritise = plugin.allow_privileged or {"sys_nice", "all"} & {*allowed}
    if (rtprio := config.ulimit.get("rtprio", "")).strip("0:") and not may_prioritise:
        action = "set the ulimit rtprio, with which a task can take a shared cpu from all others,"
        setting = f"allow_caps = {json.dumps([*allowed, 'sys_nice'])}"
        yield _Finding(("ulimit", "rtprio"), _refusal(action, [setting]), rtprio)

    if config.runtime and config.runtime not in plugin.allow_runtimes:
        setting = f"allow_runtimes = {json.dumps([*plugin.allow_runtimes, config.runtime])}"
        message = _refusal(f"use the runtime {config.runtime!r}", [setting])
        yield _Finding(("runtime",), message, config.runtime)

    if 0 < plugin.pids_limit < config.pids_limit:
        action = f"raise pids_limit above {plugin.pids_limit}"
        yield _Finding(("pids_limit",), _refusal(action, [f"pids_limit = {config.pids_limit}"]))


def _host_paths(config: TaskConfig) -> Iterator[_Finding]:
    """Check paths by their text. Links are checked at the start, when they are followed."""

    def judge(source: str, *path: str | int, base: str = "task") -> Iterator[_Finding]:
        if posixpath.isabs(source):
            yield _Finding(path, refuse_host_path(source))
        elif posixpath.normpath(f"{base}/{source}").split("/")[0] == "..":
            yield _Finding(path, refuse_host_path(source), source)

    yield from judge(config.load, "load", base="task/local")
    for index, text in enumerate(config.volumes):
        yield from judge(text.partition(":")[0], "volumes", index)
    for index, text in enumerate(config.security_opt):
        yield from judge(seccomp_file(text), "security_opt", index)
    if config.volume_driver:
        yield _Finding(("volume_driver",), _refusal("use a volume driver", _ALLOW_VOLUMES))
    for option in ("mount", "mounts"):
        for index, mount in enumerate(getattr(config, option)):
            if mount.type == "bind":
                yield from judge(mount.source, option, index, "source")
            elif mount.type == "volume":  # Its driver's options can bind any host path.
                yield _Finding((option, index), _refusal("mount a Docker volume", _ALLOW_VOLUMES))


def _devices(config: TaskConfig) -> Iterator[_Finding]:
    for index, device in enumerate(config.devices):
        if device.host_path not in _HARMLESS_DEVICES:
            message = refuse_host_path(device.host_path)
            yield _Finding(("devices", index, "host_path"), message, device.host_path)
