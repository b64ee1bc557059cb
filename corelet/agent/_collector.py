"""Says when the garbage collector runs in an agent. `cli/_lean_start.py` covers the imports."""

import gc

import trio

# Nearly all that a restore makes is kept, and looking for garbage in it would slow it by a tenth.
_RESTORING = 1_000_000  # New objects between collections.
_RESTORING_S = 5
# What a finished allocation leaves is old and in cycles, so full collections must be common.
_SERVING = (5000, 1, 1)


async def pace_collections(*, task_status: trio.TaskStatus[None]) -> None:
    """Start this before the allocations are restored."""
    gc.collect(0)
    gc.freeze()  # All that exists by now is kept, so never scan it.
    gc.set_threshold(_RESTORING)
    task_status.started()
    await trio.sleep(_RESTORING_S)
    gc.set_threshold(*_SERVING)
