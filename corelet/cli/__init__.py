"""The `corelet` command. A command's module is imported only when it is used."""

import importlib

import click

# Each command's module, and its name there.
_COMMANDS = {
    "parse": ("_local", "parse"),
    "run": ("_local", "run"),
    "validate": ("_local", "validate"),
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, name = _COMMANDS[cmd_name]
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "-help", "--help"]})
@click.version_option(None, "-version", "--version", package_name="corelet", prog_name="corelet")
def main() -> None:
    """Run Nomad jobs on cores that are really reserved."""
