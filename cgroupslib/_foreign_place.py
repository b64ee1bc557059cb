"""Where a task really is, when its driver and not corelet decides on its cgroup."""

from typing import Literal

import attrs

from corelet.cgroupslib._cpuset import NO_CPUS, CpuSet


@attrs.frozen
class ForeignPlace:
    """What was found of a task after its start. It is saved with the task's own cgroup."""

    kind: Literal[
        "unknown",  # It has not been looked for yet, or ended before it was found.
        "inside",  # It is in the cgroup that corelet made for it.
        "adopted",  # It is alone in a cgroup of its driver's, whose cpuset corelet now writes.
        "pinned",  # It has no cgroup to itself, so corelet sets its threads' affinity.
        "unseen",  # corelet cannot find or cannot move it.
    ] = "unknown"
    # The adopted cgroup, as in `TaskCgroup`. The first directory has the cpuset.
    path: str = ""
    directories: tuple[str, ...] = ()
    cpus: CpuSet = NO_CPUS  # Those on which an unseen task was started, and so still runs.
    was_born_elsewhere: bool = False  # It was found on other cpus than its driver was given.
