"""Pure decisions about where a task goes."""

from corelet.placement._granting import ask_of
from corelet.placement._machine import topology_of
from corelet.placement._picking import PickError, pick_cpus
from corelet.placement._place import place
from corelet.placement._refusal import Refusal

__all__ = ["PickError", "Refusal", "ask_of", "pick_cpus", "place", "topology_of"]
