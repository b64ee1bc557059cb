"""Chooses where our parent cgroup goes. The *base* is the cgroup that holds it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._layout import Hierarchy, Layout, read_layout
from corelet.cgroupslib._partitions import CgroupError
from corelet.cgroupslib._processes import MAX_PASSES

_AGENT_LEAF = "corelet.agent"  # Where the processes of a v2 base go.


def choose_parent(layout: Layout, name: str) -> Path | None:
    """Choose the directory of the parent `name`. None if no hierarchy could have cpusets."""
    if not (hierarchy := layout.with_cpusets):
        return None
    top = hierarchy.top
    # An operator may have made the parent for us, in a base that we cannot write.
    base = top if os.access(top / name, os.W_OK) else _writable_base(hierarchy)
    parent, spare = base / name, _for_this_user(base / name)
    copies = [root / parent.relative_to(top) for root in (layout.tops if layout.v1 else [top])]
    ours = [copy / part for copy in copies for part in ("", "share", "reserve", "borrow")]
    # Tasks in it may own the cpus that we would hand out, so only an idle one is passed over.
    is_left_over = any(map(_is_another_users, ours)) and not files.pids_below(*copies)
    return spare if spare.exists() or (is_left_over and os.access(base, os.W_OK)) else parent


def _writable_base(hierarchy: Hierarchy) -> Path:
    """The top of the hierarchy if we may write there, or else a cgroup delegated to us."""
    own = hierarchy.own
    if own and not os.access(hierarchy.top, os.W_OK) and os.access(own, os.W_OK):
        return own.parent if own.name.startswith(_AGENT_LEAF) else own
    return hierarchy.top


def _for_this_user(cgroup: Path) -> Path:
    return cgroup.with_name(f"{cgroup.name}_{os.geteuid()}")


def _is_another_users(cgroup: Path) -> bool:
    """Whether a cgroup is another user's. Root avoids one, as that user could change its cpus."""
    try:
        owner = cgroup.stat().st_uid
    except OSError:
        return False
    user = os.geteuid()
    return owner != user and (user == 0 or not os.access(cgroup, os.W_OK))


def move_processes_out(base: Path) -> None:
    """Empty a v2 base into a child, so that it can pass controllers on."""
    if not (base / "cgroup.type").exists():  # The true root may hold processes.
        return
    leaf = base / _AGENT_LEAF
    _move_processes(base, _for_this_user(leaf) if _is_another_users(leaf) else leaf)


def _move_processes(source: Path, target: Path) -> None:
    for _ in range(MAX_PASSES):
        pids = files.read_ids([source / "cgroup.procs"])
        if not pids:
            return
        files.make(target)
        for pid in pids:
            # A process may have ended. If one stays, the next step fails and says so.
            with contextlib.suppress(CgroupError):
                files.write(target / "cgroup.procs", pid)


@contextlib.contextmanager
def base_restored(name: str) -> Iterator[None]:
    """Afterwards, undo what setting up the parent `name` in the block did to a v2 base."""
    parent = choose_parent(read_layout(), name)
    if parent is None or not (control := parent.parent / "cgroup.subtree_control").exists():
        yield
        return
    base, enabled = parent.parent, set(files.read(control).split())
    children = set(files.children(base))
    try:
        yield
    finally:
        new = set(files.children(base)) - children
        # Any other new child may rely on the controllers.
        if all(child.name.startswith(_AGENT_LEAF) for child in new):
            with contextlib.suppress(CgroupError):  # Refused if a child passes them on by now.
                for controller in set(files.read(control).split()) - enabled:
                    files.write(control, f"-{controller}")
                for leaf in new:
                    _move_processes(leaf, base)
                    files.remove_subtree(leaf)
