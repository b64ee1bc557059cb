"""What every command that talks to an agent shares: Nomad's flags, and how it ends.

    @client_command(refuses="ui t")
    @flag("verbose", help="Show whole IDs.")
    def status(api: Api, verbose: bool) -> None: ...

A command raises `CliError` to fail, and returns a number for any other exit status.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import click

from corelet.cli._api import DEFAULT_ADDRESS, Api
from corelet.cli._format import warn
from corelet.cli._http import CliError, Tls
from corelet.cli._options import F, option

INTERRUPTED = 130  # 128 + SIGINT, as a shell reports it.
PIPE_CLOSED = 141  # 128 + SIGPIPE.

# Each flag's variable, placeholder and help.
_CONNECTION = {
    "address": ("NOMAD_ADDR", "URL", f"The agent. The default is {DEFAULT_ADDRESS}."),
    "namespace": ("NOMAD_NAMESPACE", "NAME", "The namespace, or * for all."),
    "region": ("NOMAD_REGION", "NAME", "The region."),
    "token": ("NOMAD_TOKEN", "SECRET", "The token."),
    "ca-cert": ("NOMAD_CACERT", "FILE", "The authority to trust."),
    "ca-path": ("NOMAD_CAPATH", "DIR", "A folder of authorities to trust."),
    "client-cert": ("NOMAD_CLIENT_CERT", "FILE", "The certificate to present."),
    "client-key": ("NOMAD_CLIENT_KEY", "FILE", "Its key."),
    "tls-server-name": ("NOMAD_TLS_SERVER_NAME", "NAME", "The name on the agent's certificate."),
}
_BOOLEANS = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}


def flag(name: str, parameter: str | None = None, **settings: Any) -> Callable[[F], F]:
    return option(name, parameter, is_flag=True, **settings)


def verbose_flag(command: F) -> F:
    return flag("verbose", help="Show whole IDs, and more detail.")(command)


def json_flag(command: F) -> F:
    return flag("json", "as_json", help="Print the API's JSON.")(command)


def detach_flag(command: F) -> F:
    return flag("detach", help="Print the evaluation's ID, and do not wait.")(command)


def no_shutdown_delay_flag(command: F) -> F:
    return flag("no-shutdown-delay", help="Skip shutdown_delay.")(command)


def client_command(
    *, refuses: str = "", failure_status: int = 1, flags_come_first: bool = False
) -> Callable[[Callable[..., int | None]], click.Command]:
    """`refuses` names the flags of Nomad's own command that this one lacks."""

    def decorate(function: Callable[..., int | None]) -> click.Command:
        @functools.wraps(function)
        def callback(**parameters: Any) -> int | None:
            return function(take_api(parameters), **parameters)

        command = click.command(cls=_ClientCommand)(callback)
        command.refused = {"force-color", *refuses.split()}
        command.failure_status = failure_status
        command.allow_interspersed_args = not flags_come_first
        for name, (variable, metavar, text) in _CONNECTION.items():
            option(name, envvar=variable, metavar=metavar, help=f"{text} [${variable}]")(command)
        skip_help = "Trust any certificate. [$NOMAD_SKIP_VERIFY]"
        flag("tls-skip-verify", envvar="NOMAD_SKIP_VERIFY", help=skip_help)(command)
        if all(one.name != "no_color" for one in command.params):
            flag("no-color", hidden=True, expose_value=False)(command)  # It never has any.
        return command

    return decorate


def take_api(parameters: dict[str, Any]) -> Api:
    """Removes the flags that all commands share, and gives the connection that they describe."""
    tls = Tls(*(parameters.pop(name) for name in Tls._fields))
    address, *rest = (parameters.pop(name) for name in ("address", "token", "namespace", "region"))
    return Api(address or DEFAULT_ADDRESS, *rest)._replace(tls=tls)


class _ClientCommand(click.Command):
    refused: set[str]
    failure_status: int

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            args, switches = self._read_go_flags(ctx, args)
            rest = super().parse_args(ctx, args)
        except click.UsageError as error:
            raise self._misuse(error) from None
        ctx.params.update(switches)
        return rest

    def invoke(self, ctx: click.Context) -> None:
        try:
            status = super().invoke(ctx)
        except click.UsageError as error:
            raise self._misuse(error) from None
        except CliError as error:
            warn(str(error))
            status = self.failure_status
        except (KeyboardInterrupt, click.Abort):
            status = INTERRUPTED
        except OSError as error:  # The connection's own faults are CliErrors by now.
            # Python flushes once more as it exits, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            status = PIPE_CLOSED
            if not isinstance(error, BrokenPipeError):
                warn(f"cannot use stdin or stdout: {error.strerror}. Check where they lead.")
                status = self.failure_status
        ctx.exit(status or 0)

    def _misuse(self, error: click.UsageError) -> click.UsageError:
        """With click's own status, 2, a typing mistake would pass for a job that does not fit."""
        vars(error)["exit_code"] = self.failure_status
        return error

    def _read_go_flags(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[list[str], dict[str, bool]]:
        """The arguments for click to parse, and the value of each switch that was given.

        Left alone, click would read `-task` as `-t -a -s -k`, and refuse `-t=false`.
        """
        options = {
            spelling.lstrip("-"): one
            for one in self.get_params(ctx)
            if isinstance(one, click.Option)
            for spelling in one.opts
        }
        kept: list[str] = []
        switches: dict[str, bool] = {}
        words = iter(args)
        for word in words:
            is_flag = word.startswith("-") and word not in ("-", "--")
            if word == "--" or not (is_flag or self.allow_interspersed_args):
                kept += [word, *words]
                break
            if not is_flag:
                kept.append(word)
                continue
            name, equals, value = word.removeprefix("-").removeprefix("-").partition("=")
            known = options.get(name)
            if known is None:
                if not ctx.resilient_parsing:
                    raise self._unknown(ctx, name, list(options))
            elif not known.is_flag:
                given = value if equals else next(words, None)
                kept.append(f"--{name}" if given is None else f"--{name}={given}")
            elif known.is_eager:
                kept.append(word)
            elif not equals or value.lower() in _BOOLEANS:
                if known.expose_value:
                    switches[str(known.name)] = not equals or _BOOLEANS[value.lower()]
            elif not ctx.resilient_parsing:
                raise click.UsageError(f"cannot read {word!r}. Write -{name}=true or false.", ctx)
        return kept, switches

    def _unknown(self, ctx: click.Context, name: str, known: list[str]) -> click.UsageError:
        if name in self.refused:
            fix = "Use -json and a tool such as jq." if name in ("t", "filter") else "Leave it out."
            return click.UsageError(f"corelet does not support Nomad's -{name}. {fix}", ctx)
        import difflib

        close = "".join(
            f" Did you mean -{one}?" for one in difflib.get_close_matches(name, known, 1)
        )
        return click.UsageError(f"there is no flag {'-' + name!r}.{close}", ctx)
