"""Runs a hook's command inside a task."""

from collections.abc import Sequence

import attrs
import trio

from corelet.drivers import DriverError
from corelet.errors import first_error
from corelet.hooks._interface import TaskControl
from corelet.model import format_duration


@attrs.frozen
class CommandOutcome:
    exit_code: int | None  # None if it could not be run, or took too long.
    fault: str  # Why it could not be run.
    output: bytes = attrs.field(repr=False)  # The end of both streams. It may hold a secret.


async def run_command(
    control: TaskControl, argv: Sequence[str], timeout_ns: int, *, kept_bytes: int = 0
) -> CommandOutcome:
    output, code, fault = bytearray(), None, ""

    async def collect(stream: trio.abc.ReceiveStream) -> None:
        async for chunk in stream:
            output.extend(chunk)
            del output[: max(len(output) - kept_bytes, 0)]

    try:
        with trio.move_on_after(timeout_ns / 1e9):
            async with control.exec(argv) as session, trio.open_nursery() as nursery:
                nursery.start_soon(collect, session.stdout)
                nursery.start_soon(collect, session.stderr)
                await session.stdin.aclose()
                code = await session.wait()
                if not kept_bytes:
                    nursery.cancel_scope.cancel()
    except* (DriverError, trio.BrokenResourceError) as faults:
        fault = str(first_error(faults)) or "its connection broke"
    return CommandOutcome(code, fault, bytes(output))


async def run_inside(control: TaskControl, argv: Sequence[str], timeout_ns: int) -> str | None:
    """Run it, and give why it failed or else None."""
    outcome = await run_command(control, argv, timeout_ns)
    if outcome.fault or outcome.exit_code is None:
        return outcome.fault or f"it took over {format_duration(timeout_ns)}"
    return f"it exited with code {outcome.exit_code}" if outcome.exit_code else None
