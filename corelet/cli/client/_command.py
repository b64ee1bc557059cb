"""What every command that talks to an agent shares: Nomad's flags, and how it ends.

    @client_command(unsupported="ui t")
    @flag("verbose", help="Show whole IDs.")
    def status(api: Api, verbose: bool) -> None: ...

A command raises `CliError` to fail, and returns a number for any other exit status.
"""

import functools
from collections.abc import Callable
from typing import Any

from corelet.cli._flags import Command, CommandFunction, Values, command, flag, option
from corelet.cli._format import CliError, discard_output
from corelet.cli.client._api import DEFAULT_ADDRESS, Api
from corelet.cli.client._http import TlsOptions

# Each flag's environment variable, placeholder and help.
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

verbose_flag = flag("verbose", help="Show whole IDs, and more detail.")
json_flag = flag("json", "as_json", help="Print the API's JSON.")
detach_flag = flag("detach", help="Print the evaluation's ID, and do not wait.")
no_shutdown_delay_flag = flag("no-shutdown-delay", help="Skip shutdown_delay.")


def client_command(
    *,
    unsupported: str = "",
    failure_status: int = 1,
    flags_come_first: bool = False,
    loads_agent: bool = False,
) -> Callable[[CommandFunction], Command]:
    """Declares a command that talks to an agent. It is given an `Api` as its first argument.

    `unsupported` names the flags of Nomad's own command that this one lacks.
    """

    def decorate(function: CommandFunction) -> Command:
        @functools.wraps(function, updated=())
        def connected(**values: Any) -> int | None:
            try:
                return function(take_api(values), **values)
            except BrokenPipeError:
                raise
            except OSError as error:  # The connection's own faults are CliErrors by now.
                discard_output()
                raise CliError(
                    f"cannot use stdin or stdout: {error.strerror}. Check where they lead."
                ) from None

        text = "Trust any certificate."
        flag("tls-skip-verify", variable="NOMAD_SKIP_VERIFY", help=text)(connected)
        for name, (variable, metavar, text) in reversed(_CONNECTION.items()):
            option(name, variable=variable, metavar=metavar, help=text)(connected)
        own = command()(function)
        if "no-color" not in own.flags:
            flag("no-color", "")(connected)  # Accepted, though the output has no colour.
        return Command(
            connected,
            (*own.parameters, *command()(connected).parameters),
            unsupported=("force-color", *unsupported.split()),
            failure_status=failure_status,
            flags_come_first=flags_come_first,
            loads_agent=loads_agent,
        )

    return decorate


def take_api(values: Values) -> Api:
    """Removes the flags that all commands share, and gives the connection that they describe."""
    tls = TlsOptions(*(values.pop(name) for name in TlsOptions._fields))
    address, *rest = (values.pop(name) for name in ("address", "token", "namespace", "region"))
    return Api(address or DEFAULT_ADDRESS, *rest)._replace(tls=tls)
