"""What an operator can do to the allocations on this node, however the call arrives."""

from corelet.runtime.noise._interrupts import Source
from corelet.runtime.noise._intrusions import causes_of
from corelet.runtime.noise._meter import TaskWaits
from corelet.runtime.noise._shares import CpuTime, mean
from corelet.runtime.noise._survey import CpuNoise, Intruder, Survey
from corelet.runtime.operations._errors import OperationError
from corelet.runtime.operations._exec import ExecOutput, relay
from corelet.runtime.operations._exec_input import ExecInputs, ExecMessage
from corelet.runtime.operations._files import FileInfo
from corelet.runtime.operations._host import read_disk
from corelet.runtime.operations._operations import Operations
from corelet.runtime.operations._sampler import HostUsage, TaskUsage
from corelet.runtime.operations._streams import Frame, Frames, Position
from corelet.runtime.operations._telemetry import Telemetry
from corelet.runtime.operations._wire import (
    alloc_usage_to_wire,
    cpu_time_to_wire,
    exec_output_to_json,
    exit_to_json,
    file_to_wire,
    frame_to_json,
    host_usage_to_wire,
)
