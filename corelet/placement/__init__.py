"""Pure decisions about whether an allocation fits on a node, and what it gets there."""

from corelet.placement._cpu_request import cpu_request_of
from corelet.placement._place import place
from corelet.placement._refusal import Refusal
from corelet.placement._resize import changes_size, larger_of, resize, resize_request_of
from corelet.placement.cpus._layout import topology_of
from corelet.placement.cpus._picking import PickError, pick_cpus
from corelet.placement.feasibility._devices import split_quantity
from corelet.placement.feasibility._fit import mhz_per_core
from corelet.placement.preemption._resources import MIN_PRIORITY_DELTA
