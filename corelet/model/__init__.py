"""Frozen values, and their conversion to and from Nomad's wire names."""

from corelet.model._alloc import AllocatedPort, Allocation, DesiredStatus, TaskResources
from corelet.model._job import Job, TaskGroup
from corelet.model._node import DriverInfo, Node
from corelet.model._problem import InvalidError, Problem, WirePath
from corelet.model._status import AllocStatus, ClientStatus, EventType, TaskEvent, TaskState

__all__ = [
    "AllocStatus",
    "AllocatedPort",
    "Allocation",
    "ClientStatus",
    "DesiredStatus",
    "DriverInfo",
    "EventType",
    "InvalidError",
    "Job",
    "Node",
    "Problem",
    "TaskEvent",
    "TaskGroup",
    "TaskResources",
    "TaskState",
    "WirePath",
]
