"""The numbers that corelet writes to cgroups, and the audit of them, against the real kernel."""

import contextlib
import errno
import gc
import os
import sys
from pathlib import Path

import attrs
import inotify_simple
import pytest

from corelet.cgroupslib import NO_CPUS, Drift, Limits
from corelet.cgroupslib import _files as files
from corelet.cgroupslib.backends import _v1
from integration.cores.test_partitions import cgroups, masks, parent, run

__all__ = ["cgroups", "parent"]

MIB = 1024 * 1024
LIMITED = Limits(cpu_mhz=500, memory_mb=64, memory_max_mb=128, pids=50)
UNLIMITED = Limits(cpu_mhz=1, memory_mb=64, memory_max_mb=-1)
# In an order that v1 accepts, whichever limits the task has.
CHANGES = {
    "v1": [
        ("cpu.shares", 77),
        ("memory.swappiness", 60),
        ("memory.soft_limit_in_bytes", MIB),
        ("memory.limit_in_bytes", 32 * MIB),
        ("memory.memsw.limit_in_bytes", 32 * MIB),
        ("pids.max", 7),
    ],
    "v2": [
        ("cpu.weight", 77),
        ("memory.low", MIB),
        ("memory.max", 32 * MIB),
        ("memory.swap.max", MIB),
        ("pids.max", 7),
    ],
}


def audit(cgroups, limits):
    by_name = {task.name: limits for task in cgroups.tasks}
    return cgroups.partitions.audit(cgroups.split, cgroups.tasks, by_name)


def only_on(cgroups, *backends):
    if cgroups.partitions.backend not in backends:
        pytest.skip(f"only for {' and '.join(backends)}, which the virtual machine has")


@pytest.mark.parametrize("limits", [LIMITED, UNLIMITED], ids=["limited", "unlimited"])
def test_the_audit_puts_back_every_limit(cgroups, limits):
    task = cgroups.create(limits=limits)
    assert audit(cgroups, limits) == []
    changes = CHANGES["v1" if cgroups.partitions.backend == "v1" else "v2"]
    before = {(path := cgroups.file_of(task, name)): path.read_text() for name, _ in changes}
    for name, value in changes:
        cgroups.file_of(task, name).write_text(str(value))
    changed = [path for path in before if path.read_text() != before[path]]
    assert len(changed) >= 5  # The newest kernels ignore a write to v1's soft limit.

    findings = audit(cgroups, limits)
    assert {path: path.read_text() for path in before} == before
    assert [finding.description.partition(" instead of ")[0] for finding in findings] == [
        f"{path} was {dict(changes)[path.name]}" for path in changed
    ]
    assert {finding.run_id for finding in findings} == {task.name}
    assert audit(cgroups, limits) == []


def limits_read_by_an_audit(cgroups, limits, monkeypatch):
    """The tasks whose limits it reads. It must find nothing."""
    paths, read = [], files.read
    with monkeypatch.context() as patch:
        patch.setattr(files, "read", lambda path: paths.append(str(path)) or read(path))
        assert audit(cgroups, limits) == []
    return [task for task in cgroups.tasks if str(cgroups.file_of(task, "pids.max")) in paths]


def test_an_audit_reads_only_the_limits_that_may_have_changed(cgroups, monkeypatch):
    only_on(cgroups, "v1", "v2")  # systemd writes when it likes.
    first, second = (cgroups.create(limits=LIMITED) for _ in range(2))
    assert limits_read_by_an_audit(cgroups, LIMITED, monkeypatch) == [first, second]
    assert limits_read_by_an_audit(cgroups, LIMITED, monkeypatch) == []
    cgroups.file_of(second, "pids.max").write_text("50")
    assert limits_read_by_an_audit(cgroups, LIMITED, monkeypatch) == [second]
    findings = audit(cgroups, attrs.evolve(LIMITED, pids=60))
    assert [finding.run_id for finding in findings] == [first.name, second.name]


@pytest.mark.parametrize("call", ["__init__", "add_watch"])
def test_limits_that_cannot_be_watched_are_read_every_time(cgroups, monkeypatch, call):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(inotify_simple.INotify, call, refuse)
    task = cgroups.create(limits=LIMITED)
    assert audit(cgroups, LIMITED) == []
    cgroups.file_of(task, "pids.max").write_text("7")
    assert [finding.run_id for finding in audit(cgroups, LIMITED)] == [task.name]


def test_a_cgroup_that_another_program_made_afresh_gets_its_limits_again(cgroups):
    only_on(cgroups, "v1")
    fork_limit = cgroups.file_of(cgroups.create(limits=LIMITED), "pids.max")
    assert audit(cgroups, LIMITED) == []
    fork_limit.parent.rmdir()
    fork_limit.parent.mkdir()
    assert len(audit(cgroups, LIMITED)) == 1
    assert fork_limit.read_text() == "50\n"


def test_a_removed_task_leaves_no_watch(cgroups):
    def count_watches():
        count = 0
        for info in Path("/proc/self/fdinfo").iterdir():
            with contextlib.suppress(FileNotFoundError):
                count += info.read_text().count("inotify wd:")
        return count

    gc.collect()  # Earlier tests' backends have watches too.
    cgroups.create(limits=LIMITED)
    audit(cgroups, LIMITED)
    before, task = count_watches(), cgroups.create(limits=LIMITED)
    audit(cgroups, LIMITED)
    assert count_watches() > before
    cgroups.end(task)
    assert count_watches() == before


def test_a_limit_that_the_kernel_rounds_is_no_difference(cgroups):
    limits = Limits(cpu_mhz=10**7, memory_mb=2**43, memory_max_mb=2**43 + 1)
    cgroups.create(limits=limits)
    assert audit(cgroups, limits) == []


def test_a_task_is_passed_over_until_it_has_a_cgroup_and_known_limits(cgroups):
    fork_limit = cgroups.file_of(cgroups.create(), "pids.max")
    fork_limit.write_text("7")
    planned = cgroups.partitions.plan("planned", reserved=NO_CPUS, preferred=NO_CPUS)
    tasks = [*cgroups.tasks, planned]
    assert cgroups.partitions.audit(cgroups.split, tasks, {planned.name: LIMITED}) == []
    assert fork_limit.read_text() == "7\n"


def test_a_repair_that_is_refused_is_told_and_holds_up_no_other(cgroups):
    only_on(cgroups, "v1")
    limits = Limits(cpu_mhz=100, memory_mb=16, pids=50)
    task = cgroups.create(limits=limits)
    for name in "memory.memsw.limit_in_bytes", "memory.limit_in_bytes", "pids.max":
        cgroups.file_of(task, name).write_text("max" if name == "pids.max" else "-1")
    program = "import time; held = b'x' * 40_000_000; print(flush=True); time.sleep(600)"
    cgroups.spawn(task, sys.executable, "-S", "-c", program)
    findings = audit(cgroups, limits)
    assert (
        f"was unlimited instead of {16 * MIB}, and stays so: cannot write"
        in findings[0].description
    )
    assert cgroups.file_of(task, "pids.max").read_text() == "50\n"
    for _ in range(2):
        assert "and stays so" in audit(cgroups, limits)[0].description


def test_an_audit_does_not_let_a_task_fork_while_it_is_killed(cgroups, monkeypatch):
    only_on(cgroups, "v1")
    task = cgroups.create(limits=LIMITED)
    cgroups.spawn(task)
    kill_all, seen = _v1.kill_all, []

    def audit_and_kill(*arguments, **options):
        seen.append((audit(cgroups, LIMITED), cgroups.file_of(task, "pids.max").read_text()))
        kill_all(*arguments, **options)

    monkeypatch.setattr(_v1, "kill_all", audit_and_kill)
    cgroups.partitions.kill(task, timeout_s=60)
    assert seen == [([], "0\n")]


def test_the_audit_puts_back_the_flag_that_new_shared_tasks_rely_on(cgroups):
    only_on(cgroups, "v1")
    flag = cgroups.cpuset_of(cgroups.create()).parent / "cgroup.clone_children"
    flag.write_text("0")
    assert cgroups.partitions.audit(cgroups.split, cgroups.tasks, {}) == [
        Drift(None, f"{flag} was 0 instead of 1")
    ]
    assert flag.read_text() == "1\n"


def test_the_audit_puts_back_controllers_and_what_was_lost_with_them(cgroups):
    only_on(cgroups, "v2")
    cgroups.reserve(cgroups.usable)
    task = cgroups.create(reserved=cgroups.high, limits=LIMITED)
    process = cgroups.spawn(task)
    assert audit(cgroups, LIMITED) == []
    (cgroups.cpuset_of(task).parent / "cgroup.subtree_control").write_text("-cpuset -memory")
    assert "subtree_control had lost cpuset, memory" in audit(cgroups, LIMITED)[0].description
    assert cgroups.file_of(task, "memory.max").read_text() == f"{128 * MIB}\n"
    assert masks(process.pid) == {cgroups.high}


def test_systemd_is_given_the_repaired_limits(cgroups):
    only_on(cgroups, "systemd")
    task = cgroups.create(limits=UNLIMITED)
    cgroups.spawn(task)
    run("systemctl", "set-property", "--runtime", task.slice_name, "MemoryMax=32M", "TasksMax=7")
    run("systemctl", "daemon-reload")
    assert len(audit(cgroups, UNLIMITED)) == 2
    run("systemctl", "daemon-reload")
    assert {cgroups.file_of(task, one).read_text() for one in ("memory.max", "pids.max")} == {
        "max\n"
    }


def test_every_cgroup_above_a_task_covers_its_protected_memory(cgroups):
    only_on(cgroups, "v2", "systemd")
    cgroups.reserve(cgroups.high)
    first, second = (cgroups.create(limits=LIMITED) for _ in range(2))
    owner = cgroups.create(reserved=cgroups.high, limits=LIMITED)
    share, reserve = (Path(task.directories[0]).parent for task in (first, owner))

    def protected_mb():
        if first.slice_name:
            run("systemctl", "daemon-reload")
        texts = [(one / "memory.low").read_text() for one in (share, reserve, share.parent)]
        return [int(text) // MIB for text in texts]

    assert protected_mb() == [128, 64, 192]
    cgroups.end(second)
    assert protected_mb() == [64, 64, 128]

    (share.parent / "memory.low").write_text("0")
    assert audit(cgroups, LIMITED) == [
        Drift(None, f"{share.parent}/memory.low was 0 instead of {128 * MIB}")
    ]
    (share / "memory.low").write_text("0")  # As an earlier release left it.
    cgroups.reopen()
    assert protected_mb() == [64, 64, 128]

    cgroups.create()  # With no `memory_max`, nothing of it is protected.
    cgroups.end(first)
    cgroups.end(owner)
    assert protected_mb() == [0, 0, 0]

    os.removexattr(share.parent, "user.corelet.made")  # As if the operator had made it.
    (share.parent / "memory.low").write_text(str(500 * MIB))
    assert cgroups.partitions.audit(cgroups.split, cgroups.tasks, {}) == []
