"""Cpus, memory nodes and devices for an allocation: hints, then the policy, then the pick.

The placer and the node both decide here, so they agree whenever they see the same owners.
A *scope* is the tasks that are aligned together: one task, or all those in group scope.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import get_args

import attrs

from corelet.cgroupslib import NO_CPUS, CpuSet
from corelet.model import THROUGHOUT, Node, NumaPolicy, peak
from corelet.placement._refusal import Refusal
from corelet.placement.cpus._layout import Mask, layout_of, topology_of
from corelet.placement.cpus._picking import PickError, check_count, eligible_cpus, pick_cpus, reach
from corelet.placement.feasibility._devices import DeviceDemand, Pool, spare
from corelet.placement.numa._demands import (
    NARROWING,
    STRICT,
    AllocChoice,
    Demand,
    Taken,
    TaskChoice,
)
from corelet.placement.numa._hints import (
    Supply,
    cpu_supply,
    device_supply,
    memory_supply,
    shortlist,
)
from corelet.placement.numa._policies import merge
from corelet.placement.numa._refusals import misaligned, no_devices, unpickable

_Models = Sequence[tuple[Demand, DeviceDemand, Pool]]  # The model that each request is to draw on.

_NO_LIMIT_MB = 1 << 50  # For a NUMA node whose memory is unknown.
_MOST_MODEL_CHOICES = 32


def assign(
    demands: Sequence[Demand], node: Node, taken: Taken, proposed: Mapping[str, TaskChoice] = {}
) -> AllocChoice | Refusal:
    """Choose for each task. A proposal is followed if all of it is free and keeps the rules."""
    if proposed:
        followed = _Assigner(node, taken, proposed).assign(demands)
        if isinstance(followed, AllocChoice):
            return followed
    return _Assigner(node, taken, {}).assign(demands)


def bind_memory(
    demands: Sequence[Demand], node: Node, taken: Taken, mems: Mapping[str, CpuSet]
) -> tuple[dict[int, int], str]:
    """Count tasks' memory against the nodes that they have, and name one that lacks room."""
    return _Assigner(node, taken, {}).bind_to(demands, mems)


def width_of(demand: Demand, node: Node) -> int:
    """The most NUMA nodes that a strict policy would let the task have by itself."""
    if demand.alignment.policy != "restricted":
        return 1
    supplies = _Assigner(node, Taken(), {}).own_supplies([demand])
    return max((supply.width for supply in supplies), default=len(topology_of(node).nodes) or 1)


def _scopes(demands: Sequence[Demand]) -> Iterator[list[Demand]]:
    aligned = (demand for demand in demands if demand.alignment.policy != "none")
    together = [demand for demand in aligned if demand.alignment.scope == "group"]
    if together:
        yield sorted(together, key=lambda demand: -len(demand.alignment.options & NARROWING))
    names = {demand.task for demand in together}
    yield from ([demand] for demand in demands if demand.task not in names)


class _Assigner:
    def __init__(self, node: Node, taken: Taken, proposed: Mapping[str, TaskChoice]) -> None:
        self._node, self._taken = node, taken
        self._proposed = defaultdict(TaskChoice, proposed)  # An empty choice proposes nothing.
        self._layout = layout_of(topology_of(node))
        self._cpus = node.cpus - taken.cpus
        self._devices = {device.id for device in node.devices} - taken.devices
        self._bound: dict[int, list[tuple[str, int]]] = {}  # Each node's phases and MB so far.

    def assign(self, demands: Sequence[Demand]) -> AllocChoice | Refusal:
        tasks: dict[str, TaskChoice] = {}
        for scope in _scopes(demands):
            served = self._serve(scope)
            if isinstance(served, Refusal):
                return served
            for demand in scope:
                chosen = tasks[demand.task] = served[demand.task]
                self._cpus -= chosen.cpus
                self._devices -= set(chosen.devices)
                self._bind(demand, chosen.mems)
        return AllocChoice(tasks, {node: peak(self._bound[node]) for node in sorted(self._bound)})

    def bind_to(
        self, demands: Sequence[Demand], mems: Mapping[str, CpuSet]
    ) -> tuple[dict[int, int], str]:
        short = ""
        for demand in (demand for demand in demands if demand.task in mems):
            free_mb, need_mb = self._memory([demand], mems[demand.task])
            short = demand.task if need_mb > sum(free_mb.values()) else short
            self._bind(demand, mems[demand.task])
        return {node: peak(self._bound[node]) for node in sorted(self._bound)}, short

    def _serve(self, scope: Sequence[Demand]) -> dict[str, TaskChoice] | Refusal:
        alternatives = []
        for demand in scope:
            options = demand.alignment.options
            try:
                eligible = eligible_cpus(self._layout, self._cpus, options)
                check_count(self._layout, eligible, demand.cores, options)
            except PickError as error:
                return unpickable(demand, error)
            for device in demand.devices:
                free, count = self._devices_for(demand), device.request.count
                pools = [pool for pool in device.pools if len(spare(pool, free)) >= count]
                if not pools:
                    return no_devices(demand, device, free)
                alternatives.append([(demand, device, pool) for pool in pools])
        refusals = []
        for models in itertools.islice(itertools.product(*alternatives), _MOST_MODEL_CHOICES):
            served = self._align(scope, models)
            if not isinstance(served, Refusal):
                return served
            refusals.append(served)
        return refusals[0]

    def _align(self, scope: Sequence[Demand], models: _Models) -> dict[str, TaskChoice] | Refusal:
        policy = max((demand.alignment.policy for demand in scope), key=get_args(NumaPolicy).index)
        supplies = []
        if policy != "none":
            supplies = [*self.own_supplies(scope), *self._device_supplies(models)]
        if not supplies:
            return self._pick(scope, models, None, is_strict=False)
        numa = self._layout.topology.nodes
        nodes = frozenset(node for supply in supplies for node in supply.free)
        distances = {}
        if any("prefer-closest" in demand.alignment.options for demand in scope) and all(
            node in numa and numa[node].distances for node in nodes
        ):
            distances = {node: numa[node].distances for node in nodes}
        masks = shortlist(supplies, distances)
        merged = merge(policy, nodes, [supply.hints(masks) for supply in supplies], distances)
        if not merged.admit:
            return misaligned(scope, policy, supplies)
        return self._pick(scope, models, merged.hint.mask or nodes, policy in STRICT)

    def own_supplies(self, scope: Sequence[Demand]) -> list[Supply]:
        """Give the supplies of cpus and memory. A shared task's memory is never bound."""
        if not (pinned := [demand for demand in scope if demand.cores]):
            return []
        options = {option for demand in pinned for option in demand.alignment.options}
        kinds = {demand.alignment.options & NARROWING for demand in pinned}
        supplies = []
        for kind in sorted(kinds | {frozenset.intersection(*kinds)}, key=sorted):
            alike = [demand for demand in pinned if kind <= demand.alignment.options]
            held = [self._proposed[demand.task].cpus for demand in alike]
            need, asked = sum(demand.cores for demand in alike), kind | (options & {"align-socket"})
            exact = CpuSet.union(held) if all(held) else None
            supply = cpu_supply(self._layout, self._node.cpus, self._cpus, need, asked, exact)
            supplies.append(supply)
        total_mb = {node: self._total_mb(node) for node in self._layout.nodes}
        supplies.append(memory_supply(total_mb, *self._memory(pinned, self._layout.nodes)))
        # These go together, or else cpus that need two nodes could never agree with memory
        # that needs one.
        found = list(filter(None, supplies))
        width, on = max(supply.width for supply in found), found[0].sockets
        return [attrs.evolve(supply, width=width, sockets=on) for supply in found]

    def _device_supplies(self, models: _Models) -> Iterator[Supply]:
        pools: dict[tuple[str, ...], list[tuple[Demand, DeviceDemand, Pool]]] = {}
        for demand, device, pool in models:
            if _must_be_near(demand, device):
                ids = tuple(instance.id for instance in pool)
                pools.setdefault(ids, []).append((demand, device, pool))
        for ids, requests in pools.items():
            proposed = [self._proposed[demand.task].devices for demand, _, _ in requests]
            held = set(ids).intersection(itertools.chain(*proposed)) if all(proposed) else None
            need = sum(device.request.count for _, device, _ in requests)
            if supply := device_supply(requests[0][2], self._devices, need, held):
                yield supply

    def _pick(
        self, scope: Sequence[Demand], models: _Models, mask: Mask | None, is_strict: bool
    ) -> dict[str, TaskChoice] | Refusal:
        layout, free, used = self._layout, self._cpus, set[str]()
        tasks = {}
        for demand in scope:
            options, proposal = demand.alignment.options, self._proposed[demand.task]
            allowed = free & (proposal.cpus or free)
            if mask and is_strict:
                allowed &= reach(layout, mask, options)
            try:
                cpus = pick_cpus(layout.topology, allowed, demand.cores, options, mask)
            except PickError as error:
                return unpickable(demand, error)
            free -= cpus
            ids: list[str] = []
            for _, device, pool in (model for model in models if model[0] is demand):
                near, left = mask or layout.nodes_of(cpus), self._devices_for(demand) - used
                able = sorted(spare(pool, left), key=lambda item: item.numa_node not in near)
                if is_strict and _must_be_near(demand, device):
                    able = [item for item in able if item.numa_node in (None, *near)]
                if len(able) < device.request.count:
                    return no_devices(demand, device, {item.id for item in able})
                ids += [item.id for item in able[: device.request.count]]
                used.update(ids)
            tasks[demand.task] = TaskChoice(cpus=cpus, devices=tuple(ids))
        for demand in scope if mask else ():
            if demand.cores:
                chosen = tasks[demand.task]
                near = (mask or frozenset()) | layout.nodes_of(chosen.cpus)
                tasks[demand.task] = attrs.evolve(chosen, mems=self._mems(demand, scope, near))
        return tasks

    def _devices_for(self, demand: Demand) -> set[str]:
        proposed = self._proposed[demand.task].devices
        return self._devices.intersection(proposed or self._devices)

    def _mems(self, demand: Demand, scope: Sequence[Demand], near: Mask) -> CpuSet:
        """Choose the task's memory nodes. It is left unbound if its memory would not fit there."""
        for nodes in (self._proposed[demand.task].mems, near):
            with_memory = [node for node in nodes if self._total_mb(node)]
            free_mb, need_mb = self._memory([other for other in scope if other.cores], with_memory)
            if sum(free_mb.values()) >= need_mb:
                return CpuSet.of(with_memory)
        return NO_CPUS

    def _total_mb(self, node: int) -> int:
        if not (numa := self._layout.topology.nodes.get(node)):
            return _NO_LIMIT_MB if node in self._layout.nodes else 0
        return _NO_LIMIT_MB if numa.memory_bytes is None else numa.memory_bytes >> 20

    def _memory(self, scope: Sequence[Demand], nodes: Iterable[int]) -> tuple[dict[int, int], int]:
        """What each node has free for as long as these tasks run, and what they need."""
        phases = {demand.phase for demand in scope}
        free_mb = {}
        for node in nodes:
            used = self._taken.bound_memory_mb.get(node, 0)
            if own := self._bound.get(node):
                always = THROUGHOUT in phases
                used += peak(bound for bound in own if always or bound[0] in (THROUGHOUT, *phases))
            free_mb[node] = max(self._total_mb(node) - used, 0)
        return free_mb, peak((demand.phase, demand.memory_mb) for demand in scope)

    def _bind(self, demand: Demand, mems: CpuSet) -> None:
        """Count the task's memory against its nodes, as evenly as their room allows."""
        free_mb, left = self._memory([demand], mems)
        for done, node in enumerate(sorted(free_mb, key=free_mb.__getitem__), 1):
            others = len(free_mb) - done
            part = min(free_mb[node], math.ceil(left / (others + 1))) if others else left
            self._bound.setdefault(node, []).append((demand.phase, part))
            left -= part


def _must_be_near(demand: Demand, device: DeviceDemand) -> bool:
    return demand.alignment.devices is None or device.request.name in demand.alignment.devices
