import contextlib
import subprocess
import sys

import pytest

from corelet.cgroupslib import CgroupError, CpuSet, claim_cpus

HOLD = """
import sys
from corelet.cgroupslib import CpuSet, claim_cpus
with claim_cpus(CpuSet.parse(sys.argv[1]), exclusive=sys.argv[2] == "True"):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def runtime_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("CORELET_RUNTIME_DIR", str(tmp_path / "run"))
    return tmp_path / "run"


@contextlib.contextmanager
def held_by_another(cpus, *, exclusive):
    command = [sys.executable, "-c", HOLD, cpus, str(exclusive)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"held\n"
        yield other


def refusal(cpus, *, exclusive):
    try:
        with claim_cpus(CpuSet.parse(cpus), exclusive=exclusive):
            return None
    except CgroupError as error:
        return str(error)


@pytest.mark.parametrize(("theirs", "ours"), [(True, True), (True, False), (False, True)])
def test_a_conflict_names_the_cpus_and_the_holder(theirs, ours):
    with held_by_another("2-3,6,9", exclusive=theirs) as other:
        assert refusal("0-7", exclusive=ours) == (
            f"cannot manage cpus 2-3,6: another corelet (pid {other.pid}) is using them. "
            "Stop it, or give each its own cpus."
        )
        with held_by_another("0-1", exclusive=True):  # The refused claim kept nothing.
            assert refusal("4-5", exclusive=True) is None


def test_claims_that_reserve_nothing_coexist():
    with held_by_another("0-3", exclusive=False):
        assert refusal("0-3", exclusive=False) is None


def test_a_claim_ends_with_its_process():
    with held_by_another("0-3", exclusive=True) as other:
        other.kill()
        other.wait()
        assert refusal("0-3", exclusive=True) is None


def test_a_directory_that_others_can_write_is_refused(runtime_dir):
    runtime_dir.mkdir()
    runtime_dir.chmod(0o777)
    assert "Set CORELET_RUNTIME_DIR" in refusal("0", exclusive=True)


def test_a_cpu_that_comes_later_goes_to_whoever_claims_it_first():
    with claim_cpus(CpuSet.parse("0-1"), exclusive=True) as claim_more:
        with held_by_another("2", exclusive=True):
            assert claim_more(CpuSet.parse("1-3")) == CpuSet.parse("1,3")
        command = [sys.executable, "-c", HOLD, "3", "True"]
        late = subprocess.run(command, input="", capture_output=True, text=True)
        assert "cannot manage cpus 3: another corelet" in late.stderr
        assert claim_more(CpuSet.parse("0-3")) == CpuSet.parse("0-3")
