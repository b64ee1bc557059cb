"""The frozen values that all parts share: jobs, allocations, nodes and statuses.

`validate` checks a job, and `wire` converts values to and from Nomad's JSON. `meta` reads corelet's
own settings in a job, and `syntax` parses the fields that have a syntax of their own.
"""

from corelet.durations import format_duration
from corelet.model._alloc import (
    THROUGHOUT,
    AllocatedPort,
    AllocatedResources,
    Allocation,
    AllocUsage,
    DesiredStatus,
    TaskResources,
    peak,
    phase_of,
    usage_of,
)
from corelet.model._discovery import Registration, Variable, choose_instances, tags_by_service
from corelet.model._job import PREEMPT_BY_DEFAULT, Job, JobType, TaskGroup, Ui, UiLink, network_of
from corelet.model._node import (
    DeviceInstance,
    DriverInfo,
    HostNetwork,
    HostVolume,
    Nic,
    Node,
    node_variables,
)
from corelet.model._plain import PlainWithJobIds, from_plain, to_plain
from corelet.model._policies import (
    Affinity,
    Constraint,
    JobUpdate,
    MigrateStrategy,
    ParameterizedJob,
    Periodic,
    ReschedulePolicy,
    RestartPolicy,
    ScalingPolicy,
    Spread,
    SpreadTarget,
    UpdateStrategy,
)
from corelet.model._problem import InvalidError, Problem, WirePath, quote, wire_name
from corelet.model._resources import (
    CNI_PREFIX,
    Cni,
    Device,
    Dns,
    EphemeralDisk,
    Network,
    Numa,
    Port,
    Resources,
    Volume,
    VolumeMount,
)
from corelet.model._services import Check, CheckRestart, Consul, Identity, Service, Vault
from corelet.model._status import (
    BRIDGE_INTERFACE,
    AllocHealth,
    AllocStatus,
    ClientStatus,
    EventType,
    TaskEvent,
    TaskState,
)
from corelet.model._task import (
    Artifact,
    ChangeScript,
    DispatchPayload,
    Lifecycle,
    LogConfig,
    Secret,
    Task,
    Template,
    TemplateWait,
)
from corelet.model.meta._alignment import (
    Alignment,
    CpuOption,
    NumaPolicy,
    alignment_of,
    default_alignment,
    valid_meta_value,
)
from corelet.model.meta._hook_keys import (
    HOOK_KEYS,
    PRESTOP_KEY,
    READY_DEADLINE_KEY,
    READY_KEY,
    REGISTER_KEY,
)
from corelet.model.meta._isolation import NO_CGROUP_ATTRIBUTE, task_level, why_too_weak
from corelet.model.meta._lending import borrows, lends
from corelet.model.meta._resizing import resize_signal, resizes_live
from corelet.model.meta._tuning import (
    REALTIME_KEY,
    check_tuning,
    huge_pages_of,
    realtime_of,
    why_no_huge_pages,
    why_no_realtime,
)
from corelet.model.syntax._artifact_source import (
    ARCHIVES,
    Checksum,
    GitSource,
    HttpSource,
    SourceError,
    parse_checksum,
    parse_source,
    redacted,
)
from corelet.model.syntax._cron import next_launch_ns
from corelet.model.syntax._operands import UNEQUAL, value_test
from corelet.model.validate._artifacts import why_not_headers
from corelet.model.validate._checking import under
from corelet.model.validate._job import MAX_COUNT, validate
from corelet.model.validate._network import check_network_names
from corelet.model.validate._services import check_service_ports
from corelet.model.validate._unsupported import Feature, unsupported
from corelet.model.validate._volumes import why_not_a_mount_point
from corelet.model.wire._job import block_to_wire, job_from_wire, job_to_wire, stored_job_from_wire
from corelet.model.wire._node import devices_by_model, node_to_wire
from corelet.model.wire._status import (
    CLIENT_DESCRIPTIONS,
    network_status_to_wire,
    task_states_to_wire,
)
