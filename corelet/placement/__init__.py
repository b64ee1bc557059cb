"""Pure decisions about where a task goes."""

from corelet.placement._assign import assign
from corelet.placement._picking import PickError, pick_cpus
from corelet.placement._place import place
from corelet.placement._refusal import Refusal
from corelet.placement._wants import Assignment, Grant, Taken, sum_by_node, wants_of

__all__ = [
    "Assignment",
    "Grant",
    "PickError",
    "Refusal",
    "Taken",
    "assign",
    "pick_cpus",
    "place",
    "sum_by_node",
    "wants_of",
]
