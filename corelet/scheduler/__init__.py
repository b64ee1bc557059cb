"""Sources of allocations that place on this host alone."""

from corelet.scheduler._fixed import FixedPlan, PlacementError, place_all

__all__ = ["FixedPlan", "PlacementError", "place_all"]
