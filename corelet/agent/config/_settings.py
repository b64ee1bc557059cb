"""Checks configuration files against the schema, and merges them as Nomad does."""

import contextlib
import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from corelet.agent.config import _schema as schema
from corelet.agent.config._consul import CONSUL_SWITCHES, consul_settings, finds_servers
from corelet.agent.config._files import Fields, convert, locate, members, plain, read_tree
from corelet.agent.config._host import NAMED_BLOCKS, read_named_blocks
from corelet.agent.config._old_options import OLD_OPTIONS, as_plugin_config, driver_of
from corelet.agent.config._placement import add_devices
from corelet.agent.config._plugin_dir import programs_in, read_plugin_blocks, refuse_misspelt
from corelet.drivers import DriverError
from corelet.jobspec.hcl import HclError, Located, Location, quote, to_string
from corelet.model import InvalidError
from corelet.runtime import DeclaredDevice, DriverBinary, installed_drivers

if TYPE_CHECKING:  # An agent that has no Consul never imports it.
    from corelet.consul import ConsulSettings

_OPTIONS = "client.options"
_SECRET_WORDS = ("token", "password", "secret", "auth", "encrypt")
_VALUE = re.compile(r'([=:]\s*")((?:[^"\\]|\\.)*)')


class _Conflict(HclError):
    """A mistake that lies between settings, and not in one value."""

    names: tuple[str, ...] = ()


@attrs.define(eq=False)
class Settings:
    """The merged settings of the files that have been read so far, by dotted name."""

    values: dict[str, Any] = attrs.Factory(dict)
    places: dict[str, Location] = attrs.Factory(dict)
    plugins: dict[str, dict[str, Any]] = attrs.Factory(dict)
    devices: dict[str, DeclaredDevice] = attrs.Factory(dict)
    binaries: list[DriverBinary] = attrs.Factory(list)
    blocks: set[str] = attrs.Factory(set)  # Those that are written, even if empty.
    without_effect: set[str] = attrs.Factory(set)
    mistakes: list[HclError] = attrs.Factory(list)
    _unread: set[str] = attrs.Factory(set)  # The settings whose values were mistakes.
    _old_options: dict[str, dict[str, Located]] = attrs.Factory(dict)  # By driver and name.
    _refused_of_server: dict[str, HclError] = attrs.Factory(dict)
    _other_plugins: dict[str, list[Located]] = attrs.Factory(dict)  # They name no Python driver.

    @property
    def is_joined(self) -> bool:
        lists_servers = any(map(self.values.get, schema.SERVER_LISTS))
        return lists_servers or finds_servers(self.values, self.blocks)

    @contextlib.contextmanager
    def noting_mistakes(self, name: str = "") -> Iterator[None]:
        """Note a mistake in the block, which reads that setting, and go on after the block."""
        try:
            yield
        except _Conflict as error:
            # A setting that could not be read looks absent, which is no second mistake.
            unread = {name.partition(".")[0] for name in self._unread}
            if not any(name.partition(".")[0] in unread for name in error.names):
                self.mistakes.append(error)
        except HclError as error:
            self.mistakes.append(error)
            if name in schema.HONOURED:
                self._unread.add(name)

    def add_file(self, path: Path) -> None:
        with self.noting_mistakes():
            self._add_block("", read_tree(path))

    def finish(self) -> None:
        """Settle what depends on settings that any file may hold."""
        programs = programs_in(self.values)
        for name, blocks in self._other_plugins.items():
            with self.noting_mistakes():
                self._add_binary(name, blocks, programs)
        if unnamed := ", ".join(map(quote, sorted(programs.keys() - self._other_plugins.keys()))):
            self.without_effect.add(f"{unnamed} in plugin_dir (no plugin block names it)")
        for driver, options in self._old_options.items():
            if driver in self.plugins:  # As in Nomad, a `plugin` block replaces them all.
                why = f'(plugin "{driver}" replaces it)'
                self.without_effect.update(f"{name} {why}" for name in options)
                continue
            with self.noting_mistakes():
                self.plugins[driver] = self._check_plugin(driver, as_plugin_config(options))
        if (count := self.values.get("server.bootstrap_expect", 0)) > 1:
            message = f"corelet cannot be one of {count} servers. Write 1, or remove it."
            self._refuse("server.bootstrap_expect", message, self.places["server.bootstrap_expect"])
        # Shops give every host one file, whose `server` block only the servers turn on.
        for name, error in self._refused_of_server.items():
            if self.values.get("server.enabled", not self.is_joined):
                self.mistakes.append(error)
            else:
                self.values.pop(name, None)
                self.without_effect.add(f"{name} (the server is not enabled)")

    def add_flag(self, flag: str, name: str, value: object) -> None:
        try:
            self._put(name, schema.HONOURED[name](value))
        except HclError as error:
            self.mistakes.append(HclError(f"cannot use -{flag}: {error}"))
        self.places.pop(name, None)

    def fields(self, table: Fields) -> dict[str, Any]:
        """Make keyword arguments of the settings that are set. As in Nomad, 0 or blank is not."""
        values = {field: self.values.get(name) for field, (name, _) in table.items()}
        return {field: value for field, value in values.items() if value}

    def consul(self) -> "ConsulSettings | None":
        return consul_settings(
            self.values, self.blocks, self.mistake, self.without_effect, is_joined=self.is_joined
        )

    def warnings(self) -> tuple[str, ...]:
        names = ", ".join(sorted(self.without_effect))
        return (f"these settings have no effect in corelet: {names}",) if names else ()

    def mistake(self, message: str, *names: str) -> HclError:
        """Make an error at the position of the first of these settings that a file sets."""
        error = _Conflict(message, next(filter(None, map(self.places.get, names)), None))
        error.names = names
        return error

    def _add_block(self, block: str, node: Located) -> None:
        for key, member in members(block, node):
            if member.value is not None:
                name = f"{block}.{key}" if block else key
                with self.noting_mistakes(name):
                    # Only an option's own name has dots in it.
                    if "." in key and block != _OPTIONS:
                        raise _unknown(block, key, member.at)
                    self._add(block, key, schema.FORMER_NAMES.get(name, name), member)

    def _add(self, block: str, key: str, name: str, node: Located) -> None:
        if name in schema.HONOURED:
            self._set(name, convert(name, schema.HONOURED[name], node), node.at)
        elif name in schema.MAPS:
            entries = self.values.setdefault(name, {})
            for entry, member in members(name, node):
                entries[entry] = convert(name, to_string, member)
        elif name in schema.WITHOUT_EFFECT:
            self.without_effect.add(name)
        elif name in schema.REFUSED:
            if plain(node) not in (False, "false", "", [], {}, [{}]):
                self._refuse(name, schema.REFUSED[name], node.at)
        elif name in OLD_OPTIONS:
            value = convert(name, OLD_OPTIONS[name][1], node)
            self._old_options.setdefault(driver_of(name), {})[name] = Located(node.at, value)
        elif name in NAMED_BLOCKS:
            self.values.setdefault(name, {}).update(read_named_blocks(name, node))
        elif name == "corelet.device":
            add_devices(self.devices, node)
        elif name == "plugin":
            for driver, member in members(name, node):
                with self.noting_mistakes():
                    self._add_plugin(driver, member)
        elif block != _OPTIONS and _names_in(name):
            self.blocks.add(name)
            self._add_block(name, node)
        elif block == "limits":  # Nomad lets any key through here.
            self.without_effect.add(f"limits.{quote(key)} (there is no such setting)")
        else:
            raise _unknown(block, key, node.at)

    def _refuse(self, name: str, why: str, at: Location) -> None:
        error = HclError(f"cannot use {name}: {why}", at)
        if not name.startswith("server."):
            raise error
        self._refused_of_server[name] = error

    def _set(self, name: str, value: object, at: Location) -> None:
        # Nomad cannot tell false, 0 or "" from a setting left out, so they undo nothing.
        earlier = self.places.get(name)
        can_undo = name.startswith(_OPTIONS) or name in CONSUL_SWITCHES
        if earlier and self.values[name] and not value and not can_undo:
            self.without_effect.add(
                f"{name} at {at.source.name}:{at.line} "
                f"(it cannot undo {earlier.source.name}:{earlier.line})"
            )
        else:
            self._put(name, value)
            self.places[name] = at

    def _put(self, name: str, value: Any) -> None:
        is_list = name in schema.SERVER_LISTS
        self.values[name] = (*self.values.get(name, ()), *value) if is_list else value

    def _add_plugin(self, driver: str, node: Located) -> None:
        if driver not in installed_drivers():  # A later file may give `plugin_dir`.
            self._other_plugins.setdefault(driver, []).append(node)
            return
        args, config = read_plugin_blocks(driver, [node])
        if args is not None:
            self.without_effect.add(f"plugin.{driver}.args")
        if config.value:
            self.plugins[driver] = self._check_plugin(driver, config)

    def _add_binary(self, name: str, blocks: list[Located], programs: dict[str, Path]) -> None:
        if name not in programs:
            refuse_misspelt(name, blocks[0].at, [*installed_drivers(), *programs])
            # The agent must start, to look after any task that the driver left running.
            self.without_effect.add(f"plugin.{name} (no such driver is installed)")
            return
        args, config = read_plugin_blocks(name, blocks)
        self.binaries.append(binary := DriverBinary(programs[name], args or ()))
        with contextlib.suppress(DriverError):  # It will be reported as unhealthy.
            binary.load_spec()  # Only the program knows its driver's name.
        if installed_drivers(self.binaries)[binary.name] is binary:
            self.plugins[binary.name] = self._check_plugin(binary.name, config)

    def _check_plugin(self, driver: str, config: Located) -> dict[str, Any]:
        data: dict[str, Any] = plain(config)
        try:
            installed_drivers(self.binaries)[driver].load_spec().decode_plugin_config(data)
        except DriverError:
            pass  # The plugin's own fault. It will be reported as unhealthy.
        except InvalidError as error:
            for problem in error.problems:
                self.mistakes.append(HclError(problem.message, locate(config, problem.path)))
        return data


def describe_mistake(error: HclError) -> str:
    """Show a mistake with its line, less any value there that may be a secret."""
    heading, _, line = str(error).partition("\n")
    words = re.findall("[a-z]+", line.lower())
    if any(difflib.get_close_matches(word, _SECRET_WORDS, cutoff=0.75) for word in words):
        line = _VALUE.sub(lambda found: found[1] + "*" * len(found[2]), line)
    return f"{heading}\n{line}" if line else heading


def _names_in(block: str) -> set[str]:
    prefix = f"{block}." if block else ""
    inside = {name.removeprefix(prefix) for name in schema.SETTINGS if name.startswith(prefix)}
    return inside if block == _OPTIONS else {name.partition(".")[0] for name in inside}


def _unknown(block: str, key: str, at: Location) -> HclError:
    message = f"there is no setting {quote(key)} {f'in {block}' if block else 'at the top level'}."
    if block == _OPTIONS and key.startswith(("docker.", "driver.raw_exec.")):
        return HclError(f"{message} A driver's settings go in its plugin block.", at)
    elsewhere = [name for name in sorted(schema.HONOURED) if name.rpartition(".")[2] == key]
    if elsewhere:
        return HclError(f"{message} Did you mean {' or '.join(elsewhere)}?", at)
    return HclError(message, at, misspelt=key, known=_names_in(block))
