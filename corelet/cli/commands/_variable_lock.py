"""The command that runs a program while it holds a variable's lock."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Sequence

from corelet.cli._flags import argument, flag, option, whole_number
from corelet.cli._format import CliError, warn
from corelet.cli.client._api import Api, ResponseError, Wire
from corelet.cli.client._command import client_command
from corelet.cli.commands._durations import seconds

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RENEW_AGAIN_S = 1.0


@client_command(unsupported="verbose", flags_come_first=True)
@argument("path")
@argument("command", metavar="COMMAND...", multiple=True)
@option("ttl", "ttl_s", metavar="DURATION", read=seconds, default=15, help="The default is 15s.")
@option(
    "delay",
    "delay_s",
    metavar="DURATION",
    read=seconds,
    default=15,
    help="How long a lost lock stays closed. The default is 15s.",
)
@flag("early-return", help="Fail at once if another holds the lock.")
@option("max-retry", read=whole_number(0), metavar="N", help="Give up after N more tries.")
@option("backoff", "backoff_s", metavar="DURATION", read=seconds, default=1, help="Between tries.")
@flag("shell", default=True, help="Run COMMAND in /bin/sh. On by default; -shell=false for not.")
def lock(
    api: Api,
    path: str,
    command: Sequence[str],
    ttl_s: float,
    delay_s: float,
    early_return: bool,
    max_retry: int | None,
    backoff_s: float,
    shell: bool,
) -> int:
    """Wait for a variable's lock, run a command while holding it, and exit with its status.

    If the lock is lost, the command is ended before another can take it.
    """
    route, tries = f"var/{path.strip('/')}", 0
    terms = {"TTL": f"{round(ttl_s * 1000)}ms", "LockDelay": f"{round(delay_s * 1000)}ms"}
    while True:
        asked_at = time.monotonic()
        try:
            held = {"Lock": api.put(route, {"Lock": terms}, **{"lock-acquire": ""})["Lock"]}
            break
        except ResponseError as error:
            if error.status != 409:
                raise
        if early_return or tries == max_retry:
            raise CliError(f"cannot lock {path!r}: another holds it. Try again later.")
        tries += 1
        time.sleep(backoff_s)
    try:
        child = _start(["/bin/sh", "-c", " ".join(command)] if shell else command)
        if not _keep_renewing(api, route, held, child, asked_at, ttl_s):
            _end(child, grace_s=delay_s / 2)
            raise CliError(f"cannot renew the lock on {path!r}, so the command was ended.")
        return child.returncode if child.returncode >= 0 else 128 - child.returncode
    finally:
        try:
            api._replace(timeout_s=ttl_s).put(route, held, **{"lock-release": ""})
        except CliError:
            warn(f"Warning: cannot release the lock on {path!r}. It ends by itself.")


def _start(argv: Sequence[str]) -> subprocess.Popen[bytes]:
    try:
        # In a session of its own, so that all that it starts can be ended with it.
        child = subprocess.Popen(argv, start_new_session=True)
    except OSError as error:
        raise CliError(f"cannot run {argv[0]!r}: {error.strerror}.") from None
    for number in _PASSED_ON:
        signal.signal(number, lambda received, _: _signal(child, received))
    return child


def _keep_renewing(
    api: Api, route: str, held: Wire, child: subprocess.Popen[bytes], since: float, ttl_s: float
) -> bool:
    """Renews until the child has ended. Gives False if the lock was lost first."""
    wait_s = ttl_s / 3
    while not _has_ended(child, wait_s):
        asked_at = time.monotonic()
        if (left_s := since + ttl_s - asked_at) <= 0:
            return False
        try:
            api._replace(timeout_s=left_s).put(route, held, **{"lock-renew": ""})
            since, wait_s = asked_at, ttl_s / 3
        except CliError as error:
            if isinstance(error, ResponseError) and error.status < 500:
                return False
            wait_s = _RENEW_AGAIN_S  # The agent may be restarting.
    return True


def _end(child: subprocess.Popen[bytes], *, grace_s: float) -> None:
    _signal(child, signal.SIGTERM)
    _has_ended(child, grace_s)
    _signal(child, signal.SIGKILL)
    child.wait()


def _has_ended(child: subprocess.Popen[bytes], wait_s: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(wait_s)
    return child.returncode is not None


def _signal(child: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, number)
