"""The control planes of a lone host: the agent's scheduler, and that of `corelet run`."""

from corelet.scheduler._fixed import FixedControlPlane, PlacementError, place_all
from corelet.scheduler._settings import SchedulerSettings
from corelet.scheduler.actor._events import Event
from corelet.scheduler.actor._scheduler import Scheduler
from corelet.scheduler.decisions._updates import task_needs_replacing
from corelet.scheduler.state._node_records import Drain, NodePool
from corelet.scheduler.state._records import (
    AllocRecord,
    Deployment,
    Evaluation,
    GroupProgress,
    JobVersion,
    Namespace,
    Row,
    ScalingEvent,
    Submission,
    Unplaced,
    VersionTag,
)
from corelet.scheduler.state._state import JOBS, AllocView, JobView, NodeView, State
from corelet.scheduler.writes._commands import (
    Dispatch,
    Fail,
    Force,
    OperatorCommand,
    Pause,
    Promote,
    SetHealth,
    SetStable,
    Tag,
    Untag,
)
from corelet.scheduler.writes._node_changes import (
    CancelDrain,
    DeleteNodePool,
    PutNodePool,
    SetEligibility,
    StartDrain,
)
from corelet.scheduler.writes._requests import CommandResult
