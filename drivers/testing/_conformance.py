"""The checks that every driver must pass. Each runs real tasks, and asks the kernel about them."""

import contextlib
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from signal import Signals
from typing import Any, ClassVar

import attrs
import pytest
import trio

from corelet.cgroupslib import open_partitions, read_topology
from corelet.drivers import (
    CpuSet,
    Driver,
    Host,
    StartInDoubtError,
    TaskRun,
    decode_config,
    why_not_a_driver,
)
from corelet.drivers.testing._harness import Harness, open_harness

# The shell's own commands only, so that nothing comes before it.
_SHOW_CPUS = (
    "while read -r key value; do case $key in Cpus_allowed_list:) echo $value;; esac; "
    "done < /proc/self/status"
)
_AWAIT_GATE = 'echo ready; until [ -e "$NOMAD_TASK_DIR/gate" ]; do sleep 0.05; done'
_PINNED_STARTS = 3  # A driver that pins after the start may win the race now and then.


class DriverConformance:
    """The conformance kit. Subclass it as `TestNAME`, and set `driver` and `task_config`."""

    pytestmark = pytest.mark.trio

    driver: ClassVar[type[Driver[Any, Any]]]
    plugin_config: ClassVar[Mapping[str, Any]] = {}  # As in the agent's `config` block.
    patience_s: ClassVar[float] = 60  # For each check.

    def task_config(self, script: str) -> Mapping[str, Any]:
        """The `config` block of a task that runs `script` in a POSIX shell."""
        raise NotImplementedError(f"{type(self).__name__} must define task_config(self, script)")

    def leftovers(self, run: TaskRun[Any]) -> Sequence[object]:
        """What the driver has made for the run and the kit cannot see, such as containers."""
        return ()

    @pytest.fixture(autouse=True)
    def _skip_what_does_not_apply(self, request: pytest.FixtureRequest) -> None:
        """Skip here and not in the checks, where pytest-trio would drop the reason."""
        check = request.function.__name__.removeprefix("test_")
        if not getattr(self.driver.capabilities, check, True):
            pytest.skip(f"the driver does not claim {check}")
        if check in ("first_instruction_pinning", "cgroup"):
            partitions = open_partitions(f"corelet_{uuid.uuid4().hex}", topology=read_topology())
            partitions.tear_down()
            if check == "cgroup" and partitions.level != "cpuset":
                pytest.skip("needs a writable cgroup: run as root")
            if check != "cgroup" and len(partitions.usable) < 2:
                pytest.skip("needs two cpus")

    def _harness(self) -> contextlib.AbstractAsyncContextManager[Harness]:
        def make_driver(host: Host) -> Driver[Any, Any]:
            return self.driver(decode_config(self.driver.plugin_config, self.plugin_config), host)

        return open_harness(make_driver, self.task_config, timeout_s=self.patience_s)

    async def test_interface(self) -> None:
        reason = why_not_a_driver(self.driver)
        assert not reason, f"corelet would refuse the driver: {reason}"

    async def test_fingerprint(self) -> None:
        async with self._harness() as harness:
            found = await harness.driver.fingerprint()
            assert found.healthy and found.detected, f"the driver is unhealthy: {found.reason}"

    async def test_exit_codes(self) -> None:
        async with self._harness() as harness:
            for code in (0, 3):
                run, _ = await harness.start(harness.new_run(f"exit {code}"))
                codes = [(await harness.wait(run)).exit_code for _ in range(2)]
                assert codes == [code, code], "each wait must give the task's own exit code"

    async def test_stop_signal(self) -> None:
        async with self._harness() as harness:
            for signal, code in ((Signals.SIGTERM, 21), (Signals.SIGINT, 22)):
                script = f"trap 'exit 21' TERM; trap 'exit 22' INT; {_AWAIT_GATE}"
                run, _ = await _start_ready(harness, script)
                await harness.driver.stop(run, signal)
                result = await harness.wait(run)
                assert result.exit_code == code, f"stop must deliver {signal.name} to the task"

    async def test_signal(self) -> None:
        async with self._harness() as harness:
            run, _ = await _start_ready(harness, f"trap 'echo signalled' USR1; {_AWAIT_GATE}")
            await harness.driver.signal(run, Signals.SIGUSR1)
            await harness.wait_output(run, "signalled")
            _open_gate(run)
            assert (await harness.wait(run)).exit_code == 0, (
                "the task must outlive a trapped signal"
            )

    async def test_kill_timeout(self) -> None:
        async with self._harness() as harness:
            run, _ = await _start_ready(harness, f"trap 'echo ignored' TERM; {_AWAIT_GATE}")
            harness.waiting_for = "stop to return, which must not wait for the task to end"
            await harness.driver.stop(run, Signals.SIGTERM)
            await harness.wait_output(run, "ignored")
            await harness.driver.stop(run, Signals.SIGKILL)
            result = await harness.wait(run)
            assert result.exit_code == 128 + Signals.SIGKILL, "a killed task's exit code is 137"

    async def test_output(self) -> None:
        async with self._harness() as harness:
            script = "echo first; echo complaint >&2; seq 50000; printf last"
            run = await harness.run_to_end(harness.new_run(script))
            assert harness.output(run, "stderr") == "complaint\n", "stderr has a log of its own"
            lines = harness.output(run).split("\n")
            is_whole = lines == ["first", *map(str, range(1, 50001)), "last"]
            assert is_whole, f"after destroy, stdout has {len(lines)} of 50002 lines, or wrong ones"

    async def test_environment(self) -> None:
        async with self._harness() as harness:
            value = "two  words, 'quotes', \"more\", $HOME, é=\\\nand a second line"
            script, env = 'printf %s "$AWKWARD|${EMPTY-unset}"', {"AWKWARD": value, "EMPTY": ""}
            run = await harness.run_to_end(harness.new_run(script, env=env))
            assert harness.output(run) == f"{value}|", "the task must get run.env unchanged"

    async def test_directories(self) -> None:
        async with self._harness() as harness:
            script = 'touch "$NOMAD_ALLOC_DIR/a" "$NOMAD_TASK_DIR/b" "$NOMAD_SECRETS_DIR/c"'
            run = await harness.run_to_end(harness.new_run(script))
            for path in (run.dirs.alloc / "a", run.dirs.local / "b", run.dirs.secrets / "c"):
                assert path.exists(), f"the task must be able to write in {path.parent.name}"

    async def test_first_instruction_pinning(self) -> None:
        async with self._harness() as harness:
            for reserved in (True, False) * _PINNED_STARTS:
                run = await harness.run_to_end(harness.new_run(_SHOW_CPUS, reserved=reserved))
                assert CpuSet.parse(harness.output(run)) == run.cpus, "it must be born on its cpus"

    async def test_cgroup(self) -> None:
        """Limits, and a change of cpus, reach only what is in the task's cgroup."""
        async with self._harness() as harness:
            run, pid = await _start_ready(harness, _AWAIT_GATE)
            directories, place = run.cgroup.directories, harness.cgroup_of(run).foreign
            if self.driver.capabilities.cgroup != "given":
                assert place and place.kind in ("inside", "adopted"), (
                    "start must give the pid of a task that has a cpuset to itself"
                )
                directories = place.directories or directories
            for directory in directories:
                members = _members(Path(directory))
                assert members and pid in {None, *members}, f"the task must be in {directory}"

    async def test_recovery_of_a_running_task(self) -> None:
        async with self._harness() as harness:
            run, pid = await _start_ready(harness, f"{_AWAIT_GATE}; echo after; exit 5")
            harness.replace_driver()
            found = await harness.driver.recover(run)
            assert found and found.pid == pid, "a new instance must find the running task"
            _open_gate(run)
            assert (await harness.wait(run)).exit_code == 5, "a recovered task keeps its exit code"
            await harness.destroy(run)
            assert harness.output(run) == "ready\nafter\n", "a recovered task's log goes on"

    async def test_recovery_of_an_ended_task(self) -> None:
        async with self._harness() as harness:
            run, _ = await _start_ready(harness, f"{_AWAIT_GATE}; exit 6")
            harness.replace_driver()
            _open_gate(run)
            await harness.wait_gone(run)
            assert await harness.driver.recover(run), "an ended task would be run a second time"
            assert (await harness.wait(run)).exit_code == 6, "an ended task keeps its exit code"

    async def test_recovery_without_the_handle(self) -> None:
        """The agent may die after a task has begun, and before its handle is saved."""
        async with self._harness() as harness:
            run, _ = await _start_ready(harness, _AWAIT_GATE)
            harness.replace_driver()
            with contextlib.suppress(StartInDoubtError):
                found = await harness.driver.recover(attrs.evolve(run, handle=""))
                assert found, "a task whose handle was not saved would be run a second time"

    async def test_recovery_of_a_task_that_never_started(self) -> None:
        async with self._harness() as harness:
            found = await harness.driver.recover(harness.new_run("exit 0"))
            assert found is None, "a task that never started would never be run"

    async def test_repeated_destroy(self) -> None:
        async with self._harness() as harness:
            ended = await harness.run_to_end(harness.new_run("exit 0"))
            never_started = harness.new_run("exit 0")
            for _ in range(2):
                await harness.destroy(ended)
                await harness.destroy(never_started)
                harness.replace_driver()

    async def test_leftovers(self) -> None:
        async with self._harness() as harness:
            run, _ = await _start_ready(harness, f"sleep 1000 & {_AWAIT_GATE}")
            await harness.destroy(run)
            await harness.wait_gone(run)
            assert not await harness.host.keeper.find(run), "destroy must call keeper.forget"
            mounts = await trio.Path("/proc/self/mounts").read_text()
            assert run.alloc_id not in mounts, "destroy must undo the task's mounts"
            assert not self.leftovers(run), "destroy must remove all that was made for the run"

    async def test_exec(self) -> None:
        async with self._harness() as harness:
            run, _ = await _start_ready(harness, _AWAIT_GATE, reserved=True)
            harness.waiting_for = "the command to end"
            command = ["/bin/sh", "-c", f"read -r code; {_SHOW_CPUS}; exit $code"]
            async with harness.driver.exec(run, command, tty=False) as session:
                await session.stdin.send_all(b"4\n")
                output = b"".join([chunk async for chunk in session.stdout])
                assert await session.wait() == 4, "a command has its own input and exit code"
            assert CpuSet.parse(output.decode()) == run.cpus, "a command runs on the task's cpus"

    async def test_statistics(self) -> None:
        async with self._harness() as harness:
            run, _ = await _start_ready(harness, _AWAIT_GATE)
            usage = await harness.driver.statistics(run)
            assert usage.memory_bytes > 0, "a running task uses some memory"


async def _start_ready(
    harness: Harness, script: str, *, reserved: bool = False
) -> tuple[TaskRun[Any], int | None]:
    run, pid = await harness.start(harness.new_run(script, reserved=reserved))
    await harness.wait_output(run, "ready")
    return run, pid


def _open_gate(run: TaskRun[Any]) -> None:
    (run.dirs.local / "gate").touch()


def _members(cgroup: Path) -> set[int]:
    return {int(pid) for path in cgroup.rglob("cgroup.procs") for pid in path.read_text().split()}
