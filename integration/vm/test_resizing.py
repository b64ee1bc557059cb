"""Live resizes and lending, on each cgroup backend."""

import json
import sys

import pytest

from integration.vm import TIMEOUT_S, run_in_vm

pytestmark = [pytest.mark.vm, pytest.mark.full, pytest.mark.timeout(TIMEOUT_S + 60)]

DRIVERS = ["docker", "exec"]
IN_THE_GUEST = (
    f"{sys.executable} -m integration.guest_scripts.resizing {' '.join(DRIVERS)} > $OUT/seen.json; "
    f"{sys.executable} -m pytest -q --tb=short integration/cores/test_lending.py "
    "-k 'not an_agent and not waits'"
)


@pytest.fixture(scope="module", params=["v1", "v2", "systemd"])
def guest(request, tmp_path_factory):
    backend, out = request.param, tmp_path_factory.mktemp("guest")
    done = run_in_vm(
        ["sh", "-c", IN_THE_GUEST],
        cgroup="v1" if backend == "v1" else "v2",
        systemd=backend == "systemd",
        docker=True,
        cores=2,
        memory="2G",
        env={"CI": "1", "CORELET_TEST_BACKEND": backend, "CORELET_TEST_PATIENCE_S": 90},
        out=out,
    )
    print(done.stdout, done.stderr)
    return json.loads((out / "seen.json").read_text()) | {"backend": backend, "done": done}


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_task_grows_and_shrinks_with_the_same_pid(guest, driver):
    first, grown, shrunk, adopted = moments = guest[driver]["moments"]
    assert guest["backend"] in guest["log"] and "made from outside" not in guest["log"]
    assert [len(moment["owner"]) for moment in moments] == [2, 4, 1, 1]
    assert set(first["owner"]) < set(grown["owner"]) > set(shrunk["owner"])
    assert [moment["memory"] for moment in moments] == [[64], [128], [48], [48]]
    assert (grown["told"], shrunk["told"], adopted) == (grown["owner"], shrunk["owner"], shrunk)
    assert len({moment["pid"] for moment in moments}) == guest[driver]["allocs"] == 1


@pytest.mark.parametrize("driver", DRIVERS)
def test_only_the_borrower_is_ever_on_the_owners_cpus(guest, driver):
    assert guest[driver]["looks"] > 10 and guest[driver]["overlaps"] == []
    for moment in guest[driver]["moments"]:
        assert set(moment["neighbour"]) == set(guest["cpus"]) - set(moment["owner"])
        assert moment["borrower"] == guest["cpus"]


def test_the_backend_lends(guest):
    assert guest["done"].returncode == 0, guest["done"].stdout
