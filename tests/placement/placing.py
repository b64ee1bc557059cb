"""A node, and a short way to place jobs on it."""

import random

import attrs

from corelet.cgroupslib import CpuSet
from corelet.model import DriverInfo, Node, job_from_wire
from corelet.placement import place

NODE = Node(
    id="id1",
    name="box",
    cpus=CpuSet.parse("0-7"),
    cpu_mhz=8000,
    memory_mb=10_000,
    disk_mb=10_000,
    attributes={"driver.exec": "1", "driver.exec.version": "9"},
    drivers={
        "exec": DriverInfo(
            detected=True, healthy=True, description="", attributes={"version": "9"}
        ),
        "docker": DriverInfo(detected=True, healthy=False, description="start Docker"),
    },
)


def place_all(*jobs, **node_fields):
    """Place every copy of each job in turn. Gives an allocation or a refusal for each."""
    node = attrs.evolve(NODE, **node_fields)
    rng = random.Random(0)
    results, placed = [], []
    for job in map(job_from_wire, jobs):
        for group in job.task_groups:
            for index in range(group.count):
                result = place(job, group, index, node, placed, alloc_id=str(len(placed)), rng=rng)
                results.append(result)
                if not hasattr(result, "label"):
                    placed.append(result)
    return results


def labels(*jobs, **node_fields):
    """Each refusal's label, and None for each allocation."""
    return [getattr(result, "label", None) for result in place_all(*jobs, **node_fields)]
