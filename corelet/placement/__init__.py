"""Pure decisions about where a task goes."""

from corelet.placement._picking import pick_cpus
from corelet.placement._place import place
from corelet.placement._refusal import Refusal

__all__ = ["Refusal", "pick_cpus", "place"]
