"""One try of a script check, inside its task."""

from collections.abc import Sequence
from typing import Literal

import attrs

from corelet.hooks._commands import run_command
from corelet.hooks._interface import TaskControl
from corelet.model import format_duration

MAX_OUTPUT_BYTES = 4096  # The end of it is kept. Consul keeps no more.


@attrs.frozen
class ScriptResult:
    status: Literal["passing", "warning", "critical"]
    cause: str  # For events. The output may hold a secret, so only Consul gets that.
    output: str = attrs.field(repr=False)


async def run_script(control: TaskControl, argv: Sequence[str], timeout_ns: int) -> ScriptResult:
    outcome = await run_command(control, argv, timeout_ns, kept_bytes=MAX_OUTPUT_BYTES)
    if (code := outcome.exit_code) is None:
        why = f"the script took over {format_duration(timeout_ns)}"
        why = f"cannot run the script: {outcome.fault}" if outcome.fault else why
        return ScriptResult("critical", why, why)
    return ScriptResult(
        "passing" if code == 0 else "warning" if code == 1 else "critical",
        f"the script exited with code {code}",
        outcome.output.decode(errors="replace"),
    )
