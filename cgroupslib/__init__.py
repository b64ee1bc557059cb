"""Cpu sets, topology, cgroups and the ledger of reserved cores. Usable without the rest."""

from corelet.cgroupslib._base import base_restored, choose_parent
from corelet.cgroupslib._claim import Claim, claim_cpus, runtime_lock
from corelet.cgroupslib._cpuset import NO_CPUS, CpuSet
from corelet.cgroupslib._escape import ThreadMask, find_escape, kill_escaped, read_masks
from corelet.cgroupslib._files import list_processes, pids_below
from corelet.cgroupslib._findings import Drift, Shortfall
from corelet.cgroupslib._foreign_finder import count_oom_kills, find_foreign_place, find_own_cgroup
from corelet.cgroupslib._foreign_place import ForeignPlace
from corelet.cgroupslib._huge_pages import read_huge_pages
from corelet.cgroupslib._layout import Layout, read_layout
from corelet.cgroupslib._ledger import (
    CpuAssignment,
    CpuRequest,
    DecisionRecord,
    Ledger,
    Picker,
    Rules,
    Shortage,
    list_some,
)
from corelet.cgroupslib._mounts import read_mounts, unescape_mount_path
from corelet.cgroupslib._other_agents import OtherAgent, find_other_agents
from corelet.cgroupslib._partitions import (
    CgroupError,
    Level,
    Limits,
    Partitions,
    Split,
    TaskCgroup,
    Usage,
    allowed_cpus,
    hard_limit_mb,
)
from corelet.cgroupslib._pidfd import pidfd_open, pidfd_send_signal
from corelet.cgroupslib._process_finder import read_process
from corelet.cgroupslib._processes import confine_process, default_pids_limit, ticks_since_boot
from corelet.cgroupslib._resize import (
    ResizeRequest,
    begin_resize,
    with_transit_taken,
    without_transit,
)
from corelet.cgroupslib._run_queue import RunQueueCounter, RunQueueTimes, counts_run_queue_wait
from corelet.cgroupslib._topology import NumaNode, Topology, read_online_cpus, read_topology
from corelet.cgroupslib.backends._composite import with_affinity_only_tasks
from corelet.cgroupslib.backends._foreign import place_foreign, with_foreign_tasks
from corelet.cgroupslib.backends._former import parent_of
from corelet.cgroupslib.backends._open import (
    has_host_level_tree,
    open_partitions,
    own_cpus,
    usable_cpus,
)
from corelet.cgroupslib.backends._systemd import systemd_is_init
