import json
from pathlib import Path

import attrs
import pytest

from corelet.cgroupslib import CpuSet
from corelet.model import (
    Allocation,
    AllocStatus,
    EventType,
    Node,
    TaskEvent,
    TaskResources,
    TaskState,
    from_plain,
    job_from_wire,
    to_plain,
)
from tests.model import jobs

CPUS = CpuSet.parse("0-2,8")


@attrs.frozen
class Saved:
    path: Path
    cpus: CpuSet | None
    ports: frozenset[int]
    flag: bool = False


VALUES = [
    Saved(Path("/a"), None, frozenset()),
    Node(id="i", name="n", cpus=CPUS, cpu_mhz=1, memory_mb=2, disk_mb=3),
    AllocStatus(
        alloc_id="a",
        cpus={"t": CPUS},
        tasks={"t": TaskState(events=(TaskEvent(type=EventType.SETUP, time_ns=1, message="m"),))},
    ),
    *(
        Allocation(
            id="a",
            job=job_from_wire(data),
            group_name="g",
            resources={"t": TaskResources(cpu_mhz=1, memory_mb=2, cpus=CPUS)},
        )
        for data in jobs.VALID.values()
    ),
]


@pytest.mark.parametrize("value", VALUES)
def test_a_value_survives_json(value):
    assert from_plain(type(value), json.loads(json.dumps(to_plain(value)))) == value


def test_the_saved_form_is_readable():
    saved = Saved(Path("/a"), CPUS, frozenset({9, 1}))
    assert to_plain(saved) == {"path": "/a", "cpus": "0-2,8", "ports": [1, 9], "flag": False}


@pytest.mark.parametrize("damage", [{"flag": "false"}, {"ports": [1.9]}, {"cpus": "x"}, {"y": 1}])
def test_damage_is_not_coerced(damage):
    with pytest.raises(ValueError, match="cannot read a saved Saved"):
        from_plain(Saved, {"path": "/a", "cpus": None, "ports": []} | damage)
