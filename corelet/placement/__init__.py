"""Pure decisions about where a task goes."""

from corelet.placement._picking import pick_cpus

__all__ = ["pick_cpus"]
