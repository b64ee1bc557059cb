"""One try of a script check, inside its task."""

from collections.abc import Sequence
from typing import Literal

import attrs
import trio

from corelet.drivers import DriverError
from corelet.errors import first_error
from corelet.hooks._interface import TaskControl
from corelet.model import format_duration

MAX_OUTPUT_BYTES = 4096  # The end of it is kept. Consul keeps no more.


@attrs.frozen
class ScriptResult:
    status: Literal["passing", "warning", "critical"]
    cause: str  # For events. The output may hold a secret, so only Consul gets that.
    output: str = attrs.field(repr=False)


async def run_script(control: TaskControl, argv: Sequence[str], timeout_ns: int) -> ScriptResult:
    output = bytearray()

    async def collect(stream: trio.abc.ReceiveStream) -> None:
        async for chunk in stream:
            output.extend(chunk)
            del output[:-MAX_OUTPUT_BYTES]

    code, why = None, f"the script took over {format_duration(timeout_ns)}"
    try:
        with trio.move_on_after(timeout_ns / 1e9):
            async with control.exec(argv) as session, trio.open_nursery() as nursery:
                nursery.start_soon(collect, session.stdout)
                nursery.start_soon(collect, session.stderr)
                await session.stdin.aclose()
                code = await session.wait()
    except* (DriverError, trio.BrokenResourceError) as faults:
        why = f"cannot run the script: {str(first_error(faults)) or 'its connection broke'}"
    if code is None:
        return ScriptResult("critical", why, why)
    return ScriptResult(
        "passing" if code == 0 else "warning" if code == 1 else "critical",
        f"the script exited with code {code}",
        output.decode(errors="replace"),
    )
