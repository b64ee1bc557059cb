"""The host's pools of huge pages, and a cgroup's limits on them. Sizes are named as `2MB` is."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._partitions import CgroupError

_POOLS = Path("/sys/kernel/mm/hugepages")
_UNITS = {"GB": 1 << 30, "MB": 1 << 20, "KB": 1 << 10}


def read_huge_pages(pools: Path = _POOLS) -> dict[str, int]:
    """Count the pages that the operator has reserved, for each size that has any."""
    found = {}
    for pool in sorted(pools.glob("hugepages-*kB")):
        size = int(pool.name.removeprefix("hugepages-").removesuffix("kB")) << 10
        unit = next(unit for unit, factor in _UNITS.items() if size >= factor)
        count = files.read_number(pool / "nr_hugepages")
        if count := count - files.read_number(pool / "surplus_hugepages"):
            found[f"{size // _UNITS[unit]}{unit}"] = count
    return found


def huge_page_settings(cgroup: Path, pages: Mapping[str, int], *, is_v1: bool) -> dict[str, int]:
    """Give each file's value. Past the `rsvd` limit mmap fails; past the other there is SIGBUS."""
    limit = "limit_in_bytes" if is_v1 else "max"
    return {
        f"{cgroup}/hugetlb.{size}.{name}": count * int(size[:-2]) * _UNITS[size[-2:]]
        for size, count in pages.items()
        for name in (limit, f"rsvd.{limit}")
    }


def limit_huge_pages(top: Path, cgroup: Path, pages: Mapping[str, int], *, is_v1: bool) -> None:
    """Limit a new cgroup. systemd does not know this controller, so it is passed down from here."""
    for above in () if is_v1 else reversed(cgroup.parents):
        control = above / "cgroup.subtree_control"
        if above.is_relative_to(top) and "hugetlb" not in files.read(control).split():
            with contextlib.suppress(CgroupError):  # The missing file is reported below.
                files.write(control, "+hugetlb")
    for path, value in huge_page_settings(cgroup, pages, is_v1=is_v1).items():
        if Path(path).exists():
            files.write(path, value)
        elif value and ".rsvd." not in path:  # That one came with Linux 5.7.
            raise CgroupError(
                f"cannot limit the task's huge pages: there is no {path}. "
                "Mount the hugetlb controller, or delegate it to corelet."
            )
