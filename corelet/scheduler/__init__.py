"""Sources of allocations that place on this host alone."""

from corelet.scheduler._errors import ConflictError, NotFoundError
from corelet.scheduler._events import Event
from corelet.scheduler._fixed import FixedPlan, PlacementError, place_all
from corelet.scheduler._records import (
    AllocRecord,
    Evaluation,
    JobRecord,
    JobVersion,
    Namespace,
    Row,
    ScalingEvent,
    Submission,
    Unplaced,
)
from corelet.scheduler._requests import Receipt
from corelet.scheduler._scheduler import Scheduler
from corelet.scheduler._settings import DiskUsage, SchedulerSettings
from corelet.scheduler._state import AllocView, JobView, NodeView, State
from corelet.scheduler._updates import task_needs_replacing

__all__ = [
    "AllocRecord",
    "AllocView",
    "ConflictError",
    "DiskUsage",
    "Evaluation",
    "Event",
    "FixedPlan",
    "JobRecord",
    "JobVersion",
    "JobView",
    "Namespace",
    "NodeView",
    "NotFoundError",
    "PlacementError",
    "Receipt",
    "Row",
    "ScalingEvent",
    "Scheduler",
    "SchedulerSettings",
    "State",
    "Submission",
    "Unplaced",
    "place_all",
    "task_needs_replacing",
]
