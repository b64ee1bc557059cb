"""The `raw_exec` driver: a process on the host, in its cgroup and with no other isolation."""

import fnmatch
import re
from collections.abc import Mapping
from typing import Any

import attrs

from corelet.drivers import (
    INTERFACE_VERSION,
    Capabilities,
    DriverError,
    Fingerprint,
    KeeperDriver,
    Program,
    TaskRun,
)

_DISABLED = (
    "raw_exec is off, since its tasks are not isolated. To allow it, add "
    'plugin "raw_exec" { config { enabled = true } } to the agent\'s configuration'
)


def id_ranges(text: str) -> tuple[tuple[int, int], ...]:
    """Read user or group ids, written like `0,10-15`."""
    ranges = []
    for part in text.split(",") if text.strip() else ():
        match = re.fullmatch(r"([0-9]{1,10})(?:-([0-9]{1,10}))?", part.strip())
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if first > last:
            raise ValueError(f"cannot read {part!r}: write ids and ranges, such as 0,10-15")
        ranges.append((first, last))
    return tuple(ranges)


def _check_ids(_config: object, _field: Any, text: str) -> None:
    id_ranges(text)


def check_command(_config: object, _field: Any, command: str) -> None:
    if not command:
        raise ValueError("cannot run an empty command: name a program")


def check_work_dir(_config: object, _field: Any, path: str) -> None:
    if path and not path.startswith("/"):
        raise ValueError(f"cannot use {path!r} as work_dir: it must be an absolute path")


def _check_oom_score_adj(_config: object, _field: Any, score: int) -> None:
    if not 0 <= score <= 1000:
        raise ValueError(f"cannot use {score} as oom_score_adj: it must be from 0 to 1000")


def _refuse_cgroup_override(_config: object, field: Any, value: object) -> None:
    if value:
        raise ValueError(
            f"cannot use {field.name}: outside its own cgroup the task could run on reserved "
            "cores. Remove it, and set limits in `resources`"
        )


@attrs.frozen(kw_only=True)
class DeniedIdsConfig:
    """The plugin options that `exec` has too."""

    denied_host_uids: str = attrs.field(default="", validator=_check_ids)
    denied_host_gids: str = attrs.field(default="", validator=_check_ids)


@attrs.frozen(kw_only=True)
class RawExecConfig:
    command: str = attrs.field(validator=check_command)
    args: tuple[str, ...] = ()
    work_dir: str = attrs.field(default="", validator=check_work_dir)
    oom_score_adj: int = attrs.field(default=0, validator=_check_oom_score_adj)
    denied_envvars: tuple[str, ...] = ()
    cgroup_v1_override: Mapping[str, str] = attrs.field(
        factory=dict, validator=_refuse_cgroup_override
    )
    cgroup_v2_override: str = attrs.field(default="", validator=_refuse_cgroup_override)


@attrs.frozen(kw_only=True)
class RawExecPluginConfig(DeniedIdsConfig):
    """The `config` of the agent's `plugin "raw_exec"` block."""

    enabled: bool = False
    denied_envvars: tuple[str, ...] = ()


class RawExecDriver(KeeperDriver[RawExecConfig, RawExecPluginConfig]):
    """Has the keeper run each task as it is."""

    interface_version = INTERFACE_VERSION
    task_config = RawExecConfig
    plugin_config = RawExecPluginConfig
    capabilities = Capabilities(
        signal=True, exec=True, network=True, resolv_conf=True, realtime=True
    )

    async def fingerprint(self) -> Fingerprint:
        if self.config.enabled:
            return Fingerprint(healthy=True)
        return Fingerprint(healthy=False, detected=False, reason=_DISABLED)

    def program(self, run: TaskRun[RawExecConfig]) -> Program:
        if not self.config.enabled:
            raise DriverError(f"cannot start the task: {_DISABLED}")
        denied = (*self.config.denied_envvars, *run.config.denied_envvars)
        return Program(
            argv=(run.config.command, *run.config.args),
            env={
                name: value
                for name, value in run.env.items()
                if not any(fnmatch.fnmatchcase(name, pattern) for pattern in denied)
            },
            cwd=run.config.work_dir or str(run.dirs.root),
            user=run.user,
            denied_uids=id_ranges(self.config.denied_host_uids),
            denied_gids=id_ranges(self.config.denied_host_gids),
            oom_score_adj=run.config.oom_score_adj,
        )
