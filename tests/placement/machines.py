"""Machines of any shape, and jobs that ask for parts of them."""

import random

import attrs

from corelet.cgroupslib import CpuSet, NumaNode, Topology
from corelet.model import Allocation, job_from_wire
from corelet.placement import place
from tests.model.jobs import group, job, task
from tests.placement.placing import NODE


def topology(nodes=2, cores=2, threads=2, *, sockets=None, node_mb=4000, stride=1):
    """Siblings are numbered in a row. Nodes are near within a socket, and `stride` apart in id."""
    size, per_socket = cores * threads, nodes // (sockets or nodes)

    def span(unit, number):
        return CpuSet.of(range(number * unit, (number + 1) * unit))

    def distances(one):
        return {
            other * stride: 10
            + 2 * (one != other)
            + 20 * (one // per_socket != other // per_socket)
            for other in range(nodes)
        }

    return Topology(
        cpus=span(nodes * size, 0),
        cores=tuple(span(threads, core) for core in range(nodes * cores)),
        sockets={one: span(size * per_socket, one) for one in range(nodes // per_socket)},
        nodes={
            one * stride: NumaNode(
                cpus=span(size, one), memory_bytes=node_mb << 20, distances=distances(one)
            )
            for one in range(nodes)
        },
        l3_groups=tuple(span(size, one) for one in range(nodes)),
    )


def node_of(shape, **fields):
    sizes = {"cpu_mhz": 1000 * len(shape.cpus), "memory_mb": 10**7, "disk_mb": 10**7}
    return attrs.evolve(NODE, **{"cpus": shape.cpus, "topology": shape, **sizes, **fields})


def asking(name, cores, *, priority=50, policy=None, options=None, **resources):
    meta = {"corelet_numa": policy, "corelet_cpu_options": options}
    meta = {key: value for key, value in meta.items() if value is not None}
    tasks = task(Resources={"Cores": cores, **resources})
    return job(group(tasks), ID=name, Priority=priority, Meta=meta)


def put(data, node, others=(), **keywords):
    one = job_from_wire(data)
    rng = random.Random(0)
    return place(one, one.task_groups[0], 0, node, others, alloc_id=one.id, rng=rng, **keywords)


def holding(name, cpus, priority=20, **resources):
    """An allocation that has just these cpus."""
    cpus = CpuSet.parse(cpus)
    one = job_from_wire(asking(name, len(cpus), priority=priority, **resources))
    alone = put(asking(name, len(cpus), **resources), node_of(topology(1, 64)))
    held = {"t": attrs.evolve(alone.resources["t"], cpus=cpus)}
    return Allocation(id=name, job=one, group_name="g", resources=held)


def in_turn(node, *jobs):
    placed, results = [], []
    for data in jobs:
        results.append(result := put(data, node, placed, preempt=True))
        if isinstance(result, Allocation):
            placed = [one for one in placed if one.id not in result.preempts] + [result]
    return results


def seat(alloc, name="t"):
    return str(alloc.resources[name].cpus), str(alloc.resources[name].mems)
