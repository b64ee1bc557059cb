"""What corelet knows of particular plugins, beyond what the protocol lets them say."""

from collections.abc import Mapping
from typing import Literal

import attrs


@attrs.frozen(kw_only=True)
class Quirks:
    cgroup: Literal["own", "unknown"] = "unknown"  # As in `Capabilities`.
    logs_in_cri_format: bool = False  # Both streams come through the FIFO for stdout.
    devices_option: str = ""  # It ignores a task's devices, but takes them in this option.
    # In the error of a start that only removed an earlier run's container, so the next will work.
    cleared_the_way: str = ""
    # In the error of a start that did run the task, but lost sight of it and removed it.
    lost_the_task: str = ""
    # Settings that are off unless they are given, and are refused if on, each with the reason.
    unsafe_settings: Mapping[str, str] = attrs.field(factory=dict)


_KNOWN = {
    "podman": Quirks(
        cgroup="own",
        logs_in_cri_format=True,
        devices_option="devices",
        cleared_the_way="cannot delete container, status code: 200",
        lost_the_task="failed to start task, could not inspect container",
        unsafe_settings={
            "recover_stopped": "it would start an ended container again, on cpus that may have "
            "an owner by then"
        },
    )
}


def quirks_of(driver: str) -> Quirks:
    return _KNOWN.get(driver, Quirks())
