"""What is mounted in a container. By whatever path, the allocation's logs are read-only."""

import os
import posixpath
from collections.abc import Iterator
from typing import Any

import attrs

from corelet.drivers import DriverError, Mount
from corelet.drivers.docker._config import DockerRun, MountConfig, PluginConfig
from corelet.drivers.docker._paths import HostPaths
from corelet.drivers.docker._syntax import VolumeBind

_PROPAGATION = {"host-to-task": "rslave", "bidirectional": "rshared"}
_HUGE_PAGES = "/dev/hugepages"


def mount_fields(run: DockerRun, plugin: PluginConfig, paths: HostPaths) -> dict[str, Any]:
    """Give the `Binds` and `Mounts` of a `HostConfig`."""
    volumes = list(_volumes(run, paths))
    mounts = [_resolved(mount, paths) for mount in run.config.mount + run.config.mounts]
    binds = [mount for mount in mounts if mount.type == "bind" and not mount.readonly]
    writable = [volume for volume in volumes if "ro" not in volume.options]
    writable += [VolumeBind(mount.source, mount.target) for mount in binds]
    # The engine refuses two mounts at one target, and another there hides the logs anyway.
    targets = {_clean(mount.target) for kind in (volumes, mounts, run.mounts) for mount in kind}
    for volume in writable:
        for guard in _log_guards(volume, paths):
            if guard.target in targets:
                break
            targets.add(guard.target)
            volumes.append(guard)
    return {
        "Binds": [_bind(volume, plugin) for volume in volumes],
        "Mounts": [*map(_mount, mounts), *_given_mounts(run), *_huge_pages(run, targets)],
    }


def _log_guards(volume: VolumeBind, paths: HostPaths) -> Iterator[VolumeBind]:
    """Bind the logs read-only, and each folder above them on itself so that none is renamed."""
    names = paths.way_to_logs(volume.source) if posixpath.isabs(volume.source) else ()
    for depth in range(1, len(names) + 1):
        yield VolumeBind(
            posixpath.join(volume.source, *names[:depth]),
            _clean(posixpath.join(volume.target, *names[:depth])),
            ("ro",) if depth == len(names) else (),
        )


def _clean(target: str) -> str:
    return posixpath.normpath(f"/{target.lstrip('/')}")


def _volumes(run: DockerRun, paths: HostPaths) -> Iterator[VolumeBind]:
    yield VolumeBind(paths.resolve_own(run.dirs.alloc), "/alloc")
    yield VolumeBind(paths.resolve_own(run.dirs.local), "/local")
    yield VolumeBind(paths.resolve_own(run.dirs.secrets), "/secrets")
    for volume in map(VolumeBind.parse, run.config.volumes):
        if run.config.volume_driver and "/" not in volume.source:
            yield volume
            continue
        source, options = paths.resolve(volume.source), volume.options
        if paths.is_in_logs(source):
            if not os.path.exists(source):  # The engine would make a folder in a log's place.
                why = "there is no such log. Mount ../alloc/logs."
                raise DriverError(f"cannot mount {volume.source!r}: {why}", recoverable=True)
            options = ("ro", *(option for option in options if option != "rw"))
        yield VolumeBind(source, volume.target, options)


def _resolved(mount: MountConfig, paths: HostPaths) -> MountConfig:
    if mount.type != "bind":
        return mount
    source = paths.resolve(mount.source)
    return attrs.evolve(mount, source=source, readonly=mount.readonly or paths.is_in_logs(source))


def _bind(volume: VolumeBind, plugin: PluginConfig) -> str:
    if ":" in volume.source:
        raise DriverError(f"cannot mount {volume.source!r}: Docker allows no colon in the path")
    options = dict.fromkeys(filter(None, (*volume.options, plugin.volumes.selinuxlabel)))
    return ":".join(filter(None, (volume.source, volume.target, ",".join(options))))


def _mount(mount: MountConfig) -> dict[str, Any]:
    bind, volume, tmpfs = mount.bind_options, mount.volume_options, mount.tmpfs_options
    fields: dict[str, Any] = {
        "Type": mount.type,
        "Source": mount.source,
        "Target": mount.target,
        "ReadOnly": mount.readonly,
        "BindOptions": bind and {"Propagation": bind.propagation},
        "TmpfsOptions": tmpfs and {"SizeBytes": tmpfs.size, "Mode": tmpfs.mode},
    }
    if volume:
        driver = volume.driver_config
        fields["VolumeOptions"] = {
            "NoCopy": volume.no_copy,
            "Labels": dict(volume.labels),
            "DriverConfig": driver and {"Name": driver.name, "Options": dict(driver.options)},
        }
    return {name: value for name, value in fields.items() if value}


def _given_mounts(run: DockerRun) -> Iterator[dict[str, Any]]:
    config, mounts = run.config, list(run.mounts)
    has_own_dns = config.dns_servers or config.dns_search_domains or config.dns_options
    if run.resolv_conf and not has_own_dns:
        mounts.append(Mount(source=run.resolv_conf, target="/etc/resolv.conf", read_only=True))
    for mount in mounts:
        yield {
            "Type": "bind",
            "Source": str(mount.source),
            "Target": mount.target,
            "ReadOnly": mount.read_only,
            # Blank is private, except where the engine's own folder is below the source.
            "BindOptions": {"Propagation": _PROPAGATION.get(mount.propagation, "")},
        }


def _huge_pages(run: DockerRun, targets: set[str]) -> Iterator[dict[str, Any]]:
    """Mount a hugetlbfs of the container's own, as a volume that is removed with it."""
    for size, count in run.limits.huge_pages.items():
        if count and _HUGE_PAGES not in targets:
            options = f"mode=1777,pagesize={size.removesuffix('B')}"
            local = {"type": "hugetlbfs", "device": "hugetlbfs", "o": options}
            yield {
                "Type": "volume",
                "Target": _HUGE_PAGES,
                "VolumeOptions": {
                    "NoCopy": True,
                    "DriverConfig": {"Name": "local", "Options": local},
                },
            }
