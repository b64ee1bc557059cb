"""The keys of a task's meta that its hooks read and check."""

from corelet.model.meta._tuning import HUGE_PAGES_KEY, REALTIME_KEY

READY_KEY, READY_DEADLINE_KEY = "corelet_ready", "corelet_ready_deadline"
PRESTOP_KEY = "corelet_prestop"
REGISTER_KEY = "corelet_register"  # It may be in a service's, a group's or a job's meta too.
HOOK_KEYS = (READY_KEY, READY_DEADLINE_KEY, PRESTOP_KEY, REALTIME_KEY, HUGE_PAGES_KEY)
