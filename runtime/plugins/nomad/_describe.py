"""Runs a binary for a moment to ask what it is, and makes a `Driver` class of the answer.

The plugin gets no settings here, so it reaches for no engine.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from signal import Signals

import attrs
import trio

from corelet.drivers import Capabilities, DriverError
from corelet.errors import first_error
from corelet.runtime.plugins.grpc import Channel, Code, GrpcError, Message
from corelet.runtime.plugins.nomad import _protocol as protocol
from corelet.runtime.plugins.nomad._driver import NomadDriver
from corelet.runtime.plugins.nomad._launch import (
    PluginEndedError,
    PluginError,
    read_handshake,
    spawn,
)
from corelet.runtime.plugins.nomad._quirks import Quirks, quirks_of
from corelet.runtime.plugins.nomad._schema import SchemaError, config_class
from corelet.terminal import one_line

ANSWER_S = 20.0
_TRIES = 3


@attrs.frozen(kw_only=True)
class Description:
    name: str
    version: str
    driver: type[NomadDriver]


def describe_binary(command: Sequence[str]) -> Description:
    """Describe the driver that `command` starts. This blocks, and raises `DriverError`."""
    try:
        with tempfile.TemporaryDirectory(prefix="corelet_plugin_") as folder:
            return _description(command, *trio.run(_keep_asking, command, Path(folder)))
    except (PluginError, OSError, ExceptionGroup) as error:
        raise DriverError(str(first_error(error))) from None


async def _keep_asking(command: Sequence[str], folder: Path) -> list[Message]:
    """One death must not cost the plugin's running tasks their driver, and so their exit codes."""
    for _ in range(_TRIES - 1):
        try:
            return await _ask(command, folder)
        except* (PluginEndedError, ConnectionError):
            pass
    return await _ask(command, folder)


async def _ask(command: Sequence[str], folder: Path) -> list[Message]:
    process = spawn(command, folder)
    try:
        process = await read_handshake(process, folder)
        channel = Channel(await trio.open_unix_socket(process.socket))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(channel.serve)
            nursery.cancel_scope.relative_deadline = ANSWER_S
            answers = await _ask_over(channel)
            nursery.cancel_scope.cancel()
            return answers
        raise PluginError(f"it did not say what it is in {ANSWER_S:g}s")
    finally:
        await process.end()


async def _ask_over(channel: Channel) -> list[Message]:
    try:
        _check_is_driver(info := await channel.call(protocol.PLUGIN_INFO))
        questions = protocol.CONFIG_SCHEMA, protocol.TASK_CONFIG_SCHEMA, protocol.CAPABILITIES
        return [info, *[await channel.call(question) for question in questions]]
    except GrpcError as error:
        why = one_line(str(error)[:300])
        if error.code == Code.UNIMPLEMENTED:
            raise PluginError(f"it is not a Nomad driver: {why}") from None
        kind = PluginEndedError if error.code == Code.UNAVAILABLE else PluginError
        raise kind(f"it did not answer: {why}") from None


def _check_is_driver(info: Message) -> None:
    if info.type == protocol.DEVICE_TYPE:
        raise PluginError(
            "it is a device plugin, and corelet runs only driver plugins. Declare the devices "
            "with corelet { device } blocks"
        )
    if info.type != protocol.DRIVER_TYPE:
        raise PluginError(f"it is a plugin of type {info.type}, and not a driver")
    if protocol.API_VERSION not in info.api_versions:
        raise PluginError(f"it does not speak version {protocol.API_VERSION} of the driver API")
    if not (0 < len(info.name) <= 64 and info.name.replace("-", "_").isidentifier()):
        raise PluginError(f"it calls itself {info.name[:80]!r}, which is no name for a driver")


def _description(
    command: Sequence[str], info: Message, settings: Message, options: Message, able: Message
) -> Description:
    quirks = quirks_of(info.name)
    try:
        members = {
            "task_config": config_class(options.spec),
            "plugin_config": config_class(settings.spec, quirks.unsafe_settings),
            "capabilities": _capabilities(able.capabilities, quirks),
            "name": info.name,
            "command": tuple(command),
            "abilities": able.capabilities,
            "quirks": quirks,
        }
    except SchemaError as error:
        raise PluginError(f"its schema cannot be read: {error}") from None
    driver = type("NomadDriver", (NomadDriver,), members)
    return Description(name=info.name, version=one_line(info.version[:64]), driver=driver)


def _capabilities(able: Message, quirks: Quirks) -> Capabilities:
    filesystem = dict(enumerate(protocol.FILESYSTEMS)).get(able.filesystem, "new kind of")
    if filesystem not in ("none", "image", "unveil"):
        raise PluginError(f"it needs the agent to build a {filesystem} filesystem for each task")
    has_image = filesystem == "image"
    return Capabilities(
        filesystem="image" if has_image else "none",
        stop_signal=Signals.SIGTERM if has_image else Signals.SIGINT,
        signal=able.signals,
        exec=able.exec,
        statistics=True,
        network=protocol.GROUP_NETWORK in able.network_modes and not able.makes_network,
        resolv_conf=True,
        mounts=not able.refuses_mounts,
        mount_propagation=not able.refuses_mounts,
        cgroup=quirks.cgroup,
    )
