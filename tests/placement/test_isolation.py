import random

import pytest

from corelet.cgroupslib import CpuSet
from corelet.model import DriverInfo, InvalidError, Node, job_from_wire
from corelet.placement import Refusal, place
from tests.model.jobs import group, job, task

KEY = "corelet_isolation"


def refusal(level, *, wanted=None, of_job=None, no_cgroup="", cores=0):
    meta, job_meta = ({KEY: text} if text else None for text in (wanted, of_job))
    data = task("t", Driver="docker", Meta=meta, Resources={"Cores": cores})
    one = job_from_wire(job(group(data), Meta=job_meta))
    node = Node(
        id="n",
        name="n",
        cpus=CpuSet.parse("0-3"),
        cpu_mhz=4000,
        memory_mb=4096,
        disk_mb=10_000,
        attributes={"corelet.isolation": level, "driver.docker.no_cgroup": no_cgroup},
        drivers={"docker": DriverInfo(detected=True, healthy=True, description="")},
    )
    result = place(one, one.task_groups[0], 0, node, [], alloc_id="a", rng=random.Random(0))
    return result.message if isinstance(result, Refusal) else ""


@pytest.mark.parametrize(
    ("level", "refused"),
    [("host", []), ("cpuset", ["host"]), ("affinity", ["host", "cpuset"])],
)
def test_a_job_is_refused_only_below_its_weakest_level(level, refused):
    asked = ["host", "cpuset", "affinity", None]
    assert [wanted for wanted in asked if refusal(level, wanted=wanted)] == refused


def test_the_nearest_setting_wins():
    assert "it would get affinity" in refusal("affinity", of_job="cpuset")
    assert refusal("affinity", of_job="cpuset", wanted="affinity") == ""


def test_a_driver_with_no_cgroup_lowers_its_own_tasks_level():
    assert refusal("cpuset", no_cgroup="it is rootless", cores=1) == ""
    message = refusal("cpuset", wanted="cpuset", no_cgroup="it is rootless")
    assert "would get affinity, as it is rootless" in message


def test_at_the_host_level_such_a_driver_can_only_share():
    assert refusal("host", no_cgroup="it is rootless") == ""
    assert "cannot reserve cores" in refusal("host", no_cgroup="it is rootless", cores=1)


def test_an_unknown_level_is_refused_by_name():
    with pytest.raises(InvalidError, match="did you mean 'cpuset'"):
        refusal("cpuset", wanted="cpusets")
