"""Checks of a group's network and volumes."""

import ipaddress
import posixpath
import re

from corelet.model._job import TaskGroup
from corelet.model._names import quote, suggest
from corelet.model._problem import Problem
from corelet.model._resources import Dns, Network, Volume, VolumeMount
from corelet.model._validate_policies import Problems, under

BRIDGE_INTERFACE = "eth0"  # Inside the namespace.

_MAX_HOSTNAME = 64  # The kernel's.
_HOSTNAME = re.compile(rf"[\w.-]{{1,{_MAX_HOSTNAME}}}", re.ASCII)
_WORD = re.compile(r"[!-~]{1,255}")
_PROPAGATIONS = ("private", "host-to-task", "bidirectional")
_ACCESS_MODES = ("single-node-writer", "single-node-reader-only", "single-node-multi-writer")


def network_of(group: TaskGroup) -> Network:
    return group.networks[0] if group.networks else Network()


def check_volumes(group: TaskGroup) -> Problems:
    for name, volume in group.volumes.items():
        if volume.type not in ("host", "csi"):
            message = f'cannot use a volume of type {quote(volume.type)}: write type = "host"'
            yield Problem(("Volumes", name, "Type"), message)
        if not volume.source:
            message = f"cannot find the volume {quote(name)}: set source to a host_volume's name"
            yield Problem(("Volumes", name, "Source"), message)
    for number, task in enumerate(group.tasks):
        for index, mount in enumerate(task.volume_mounts):
            yield from under(_check_mount(mount, group), "Tasks", number, "VolumeMounts", index)


def _check_mount(mount: VolumeMount, group: TaskGroup) -> Problems:
    if mount.volume not in group.volumes:
        fix = suggest(mount.volume, group.volumes, "add a volume block of that name to the group")
        yield Problem(("Volume",), f"cannot mount the volume {quote(mount.volume)}: {fix}")
    if mount.propagation_mode not in ("", *_PROPAGATIONS):
        message = f"cannot use this propagation_mode: write one of {', '.join(_PROPAGATIONS)}"
        yield Problem(("PropagationMode",), message)


def why_not_a_mount_point(destination: str) -> str:
    if "\0" in destination:
        return "remove the NUL character"
    if posixpath.normpath("/" + destination.lstrip("/")) == "/":
        return "it would hide the task's whole root. Set destination to a folder such as /data"
    return ""


def unsupported_uses(group: TaskGroup) -> Problems:
    """What Nomad's validation lets through, and corelet would have to ignore or could not do."""
    network = network_of(group)
    yield from under(_check_group_network(network), "Networks", 0)
    for index, later in enumerate(group.networks[1:], 1):
        yield from under(_only_ports(later, "the group's first network block"), "Networks", index)
    for name, volume in group.volumes.items():
        yield from under(_check_access(volume), "Volumes", name)
    for number, task in enumerate(group.tasks):
        for index, own in enumerate(task.resources.networks):
            problems = _only_ports(own, "the group's network block")
            yield from under(problems, "Tasks", number, "Resources", "Networks", index)
        for index, mount in enumerate(task.volume_mounts):
            if why := why_not_a_mount_point(mount.destination):
                path = ("Tasks", number, "VolumeMounts", index, "Destination")
                yield Problem(path, f"cannot mount a volume at {quote(mount.destination)}: {why}")


def _check_group_network(network: Network) -> Problems:
    if network.mode not in ("", "host") and not network.is_isolated:
        fix = 'corelet runs no CNI plugin; write "bridge", "host" or "none"'
        yield Problem(("Mode",), f"cannot run a job with mode = {quote(network.mode)}: {fix}")
    elif network.hostname and not network.is_isolated:
        message = 'cannot set a hostname on the host\'s network: add mode = "bridge"'
        yield Problem(("Hostname",), message)
    yield from check_names(network, filled_in=False)


def check_names(network: Network, *, filled_in: bool) -> Problems:
    """They become lines of files. Until `filled_in`, one with `${` has the benefit of the doubt."""

    def is_known(text: str) -> bool:
        return filled_in or "${" not in text

    if (name := network.hostname) and is_known(name) and not _HOSTNAME.fullmatch(name):
        fix = f"use up to {_MAX_HOSTNAME} letters, digits, dashes and dots"
        yield Problem(("Hostname",), f"cannot use the hostname {quote(name)}: {fix}")
    dns = network.dns or Dns()
    for server in filter(is_known, dns.servers):
        if not (_WORD.fullmatch(server) and _is_address(server)):
            message = f"cannot use {quote(server)} as a dns server: give an IP address"
            yield Problem(("DNS", "Servers"), message)
    for key, words in (("Searches", dns.searches), ("Options", dns.options)):
        for word in filter(is_known, words):
            if not _WORD.fullmatch(word):
                message = f"cannot use {quote(word)} in dns {key.lower()}: give one ASCII word"
                yield Problem(("DNS", key), message)


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _only_ports(network: Network, home: str) -> Problems:
    given = {"Mode": network.mode not in ("", "host"), "Hostname": network.hostname}
    for key, is_given in (given | {"DNS": network.dns is not None}).items():
        if is_given:
            yield Problem((key,), f"cannot set {key.lower()} here: move it to {home}")


def _check_access(volume: Volume) -> Problems:
    if volume.access_mode not in ("", *_ACCESS_MODES):
        fix = f"remove it, or write one of {', '.join(_ACCESS_MODES)}"
        yield Problem(
            ("AccessMode",),
            f"cannot run a job with access_mode = {quote(volume.access_mode)}: {fix}",
        )
    if volume.attachment_mode not in ("", "file-system"):
        message = (
            f"cannot run a job with attachment_mode = {quote(volume.attachment_mode)}: remove it"
        )
        yield Problem(("AttachmentMode",), message)
