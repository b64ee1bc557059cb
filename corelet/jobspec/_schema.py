"""Nomad's job schema: every field's wire name, type and HCL name, in the order of Nomad's JSON.

A row reads `WireName type hcl_name`. An HCL name of `-` marks a field that only JSON has, and
`@label` one that the block's label fills. The types are

- `string`, `bool`, `int`, `int8`, `uint8`, `uint`, `duration`: zero when not set, or null with `?`;
- `strings`, a list, and `pairs`, a map of strings: arguments;
- `map` (of strings), `multimap` (of lists of strings) and `free` (anything): blocks with any keys;
  `map=` may also be assigned;
- `Name`, one block of that table; `[Name]`, any number; `{Name}`, any number, keyed by label;
- `!Feature`, which is refused.
"""

from fractions import Fraction
from typing import Literal, NamedTuple

from corelet.jobspec.hcl import HclError, Located, Location, Value

Shape = Literal["value", "keys", "one", "list", "keyed", "refused"]

_TABLES = {
    "Job": """
        Region string? region, Namespace string? namespace, ID string? id, Name string? name,
        Type string? type, Priority int? priority, AllAtOnce bool? all_at_once,
        Datacenters strings datacenters, NodePool string? node_pool,
        Constraints [Constraint] constraint, Affinities [Affinity] affinity,
        TaskGroups [Group] group, Update Update update, Multiregion !Multiregion multiregion,
        Spreads [Spread] spread, Periodic Periodic periodic,
        ParameterizedJob Parameterized parameterized, Reschedule Reschedule reschedule,
        Migrate Migrate migrate, Meta map= meta, UI UI ui,
        Stop bool? -, ParentID string? -, Dispatched bool -, DispatchIdempotencyToken string? -,
        Payload string? -, ConsulNamespace string? -, VaultNamespace string? -,
        NomadTokenID string? -, Status string? -, StatusDescription string? -, Stable bool? -,
        Version uint? -, SubmitTime int? -, CreateIndex uint? -, ModifyIndex uint? -,
        JobModifyIndex uint? -, VersionTag VersionTag -,
        _Tasks [Task] task, _Secrets [Secret] secret, _Vault Vault vault""",
    "Group": """
        Name string? @label, Count int? count, Constraints [Constraint] constraint,
        Affinities [Affinity] affinity, Tasks [Task] task, Spreads [Spread] spread,
        Volumes {Volume} volume, RestartPolicy Restart restart, Disconnect Disconnect disconnect,
        ReschedulePolicy Reschedule reschedule, EphemeralDisk EphemeralDisk ephemeral_disk,
        Update Update update, Migrate Migrate migrate, Networks [Network] network, Meta map= meta,
        Services [Service] service, ShutdownDelay duration? shutdown_delay,
        StopAfterClientDisconnect duration? stop_after_client_disconnect,
        MaxClientDisconnect duration? max_client_disconnect, Scaling Scaling scaling,
        Consul Consul consul, PreventRescheduleOnLost bool? prevent_reschedule_on_lost,
        _Secrets [Secret] secret, _Vault Vault vault""",
    "Task": """
        Name string @label, Driver string driver, User string user, Lifecycle Lifecycle lifecycle,
        Config free config, Constraints [Constraint] constraint, Affinities [Affinity] affinity,
        Env map= env, Services [Service] service, Resources Resources resources,
        RestartPolicy Restart restart, Meta map= meta, KillTimeout duration? kill_timeout,
        LogConfig Logs logs, Artifacts [Artifact] artifact, Vault Vault vault,
        Consul Consul consul, Templates [Template] template,
        DispatchPayload DispatchPayload dispatch_payload, VolumeMounts [VolumeMount] volume_mount,
        CSIPluginConfig !CSI csi_plugin, Leader bool leader, ShutdownDelay duration shutdown_delay,
        KillSignal string kill_signal, Kind string kind, ScalingPolicies [TaskScaling] scaling,
        Secrets [Secret] secret, Identity Identity -, Identities [Identity] identity,
        Actions [Action] action, Schedule Schedule schedule, CoreletLiterals strings -""",
    "Constraint": """
        LTarget string attribute, RTarget string value, Operand string operator,
        _version string version, _semver string semver, _regexp string regexp,
        _set_contains_any string set_contains_any, _set_contains_all string set_contains_all,
        _set_contains string set_contains, _distinct_hosts bool? distinct_hosts,
        _distinct_property string distinct_property,
        _is_set string is_set, _is_not_set string is_not_set""",
    "Affinity": """
        LTarget string attribute, RTarget string value, Operand string operator,
        Weight int8? weight, _version string version, _semver string semver, _regexp string regexp,
        _set_contains_any string set_contains_any, _set_contains_all string set_contains_all,
        _set_contains string set_contains""",
    "Spread": "Attribute string attribute, Weight int8? weight, SpreadTarget [Target] target",
    "Target": "Value string @label, Percent uint8 percent",
    "Update": """
        Stagger duration? stagger, MaxParallel int? max_parallel, HealthCheck string? health_check,
        MinHealthyTime duration? min_healthy_time, HealthyDeadline duration? healthy_deadline,
        ProgressDeadline duration? progress_deadline, Canary int? canary,
        AutoRevert bool? auto_revert, AutoPromote bool? auto_promote""",
    "Migrate": """
        MaxParallel int? max_parallel, HealthCheck string? health_check,
        MinHealthyTime duration? min_healthy_time, HealthyDeadline duration? healthy_deadline""",
    "Periodic": """
        Enabled bool? enabled, Spec string? cron, Specs strings crons, SpecType string? -,
        ProhibitOverlap bool? prohibit_overlap, TimeZone string? time_zone""",
    "Parameterized": """
        Payload string payload, MetaRequired strings meta_required,
        MetaOptional strings meta_optional""",
    "Reschedule": """
        Attempts int? attempts, Interval duration? interval, Delay duration? delay,
        DelayFunction string? delay_function, MaxDelay duration? max_delay,
        Unlimited bool? unlimited""",
    "Restart": """
        Interval duration? interval, Attempts int? attempts, Delay duration? delay,
        Mode string? mode, RenderTemplates bool? render_templates""",
    "Disconnect": """
        LostAfter duration? lost_after, StopOnClientAfter duration? stop_on_client_after,
        Replace bool? replace, Reconcile string? reconcile""",
    "UI": "Description string description, Links [Link] link",
    "Link": "Label string label, URL string url",
    "VersionTag": "Name string -, Description string -, TaggedTime int -",
    "Volume": """
        Name string @label, Type string type, Source string source, ReadOnly bool read_only,
        Sticky bool sticky, AccessMode string access_mode, AttachmentMode string attachment_mode,
        MountOptions MountOptions mount_options, PerAlloc bool per_alloc""",
    "MountOptions": "FSType string fs_type, MountFlags strings mount_flags",
    "VolumeMount": """
        Volume string? volume, Destination string? destination, ReadOnly bool? read_only,
        PropagationMode string? propagation_mode, SELinuxLabel string? selinux_label""",
    "EphemeralDisk": "Sticky bool? sticky, Migrate bool? migrate, SizeMB int? size",
    "Network": """
        Mode string mode, Device string device, CIDR string cidr, IP string ip, DNS DNS dns,
        ReservedPorts [Port] reserved_ports, DynamicPorts [Port] port, Hostname string hostname,
        MBits int? mbits, CNI CNI cni""",
    "DNS": "Servers strings servers, Searches strings searches, Options strings options",
    "Port": """
        Label string @label, Value int static, To int to, HostNetwork string host_network,
        IgnoreCollision bool ignore_collision""",
    "CNI": "Args pairs args",
    "Service": """
        Name string name, Tags strings tags, CanaryTags strings canary_tags,
        EnableTagOverride bool enable_tag_override, PortLabel string port,
        AddressMode string address_mode, Address string address, Checks [Check] check,
        CheckRestart CheckRestart check_restart, Connect !Connect connect, Meta map meta,
        CanaryMeta map canary_meta, TaggedAddresses map tagged_addresses, TaskName string task,
        OnUpdate string on_update, Identity Identity identity, Weights Weights weights,
        Provider string provider, Cluster string cluster, Kind string kind""",
    "Check": """
        Name string name, Type string type, Command string command, Args strings args,
        Path string path, Protocol string protocol, PortLabel string port, Expose bool expose,
        AddressMode string address_mode, Advertise string advertise, Interval duration interval,
        Timeout duration timeout, InitialStatus string initial_status, Notes string notes,
        TLSServerName string tls_server_name, TLSSkipVerify bool tls_skip_verify,
        Header multimap header, Method string method, CheckRestart CheckRestart check_restart,
        GRPCService string grpc_service, GRPCUseTLS bool grpc_use_tls, TaskName string task,
        SuccessBeforePassing int success_before_passing,
        FailuresBeforeCritical int failures_before_critical,
        FailuresBeforeWarning int failures_before_warning, Body string body,
        OnUpdate string on_update""",
    "CheckRestart": "Limit int limit, Grace duration? grace, IgnoreWarnings bool ignore_warnings",
    "Weights": "Passing int passing, Warning int warning",
    "Consul": "Namespace string namespace, Cluster string cluster, Partition string partition",
    "Vault": """
        Policies strings policies, Role string role, Namespace string? namespace,
        Cluster string cluster, Env bool? env, DisableFile bool? disable_file,
        ChangeMode string? change_mode, ChangeSignal string? change_signal,
        AllowTokenExpiration bool? allow_token_expiration""",
    "Scaling": """
        Min int? min, Max int? max, Policy free policy, Enabled bool? enabled, Type string type,
        ID string -, Namespace string -, Target pairs -, CreateIndex uint -, ModifyIndex uint -""",
    "Lifecycle": "Hook string hook, Sidecar bool sidecar",
    "Resources": """
        CPU int? cpu, Cores int? cores, MemoryMB int? memory, MemoryMaxMB int? memory_max,
        DiskMB int? disk, Networks [Network] network, Devices [Device] device, NUMA NUMA numa,
        SecretsMB int? secrets, IOPS int? iops""",
    "Device": """
        Name string @label, Count uint? count, Constraints [Constraint] constraint,
        Affinities [Affinity] affinity""",
    "NUMA": "Affinity string affinity, Devices strings devices",
    "Logs": """
        MaxFiles int? max_files, MaxFileSizeMB int? max_file_size, Enabled bool? enabled,
        Disabled bool? disabled""",
    "Artifact": """
        GetterSource string? source, GetterOptions map options, GetterHeaders map headers,
        GetterMode string? mode, GetterInsecure bool? insecure, RelativeDest string? destination,
        Chown bool chown""",
    "Template": """
        SourcePath string? source, DestPath string? destination, EmbeddedTmpl string? data,
        ChangeMode string? change_mode, ChangeScript ChangeScript change_script,
        ChangeSignal string? change_signal, Once bool? once, Splay duration? splay,
        Perms string? perms, Uid int? uid, Gid int? gid, LeftDelim string? left_delimiter,
        RightDelim string? right_delimiter, Envvars bool? env, VaultGrace duration? vault_grace,
        Wait Wait wait, ErrMissingKey bool? error_on_missing_key""",
    "ChangeScript": """
        Command string? command, Args strings args, Timeout duration? timeout,
        FailOnError bool? fail_on_error""",
    "Wait": "Min duration? min, Max duration? max",
    "DispatchPayload": "File string file",
    "Secret": """
        Name string @label, Provider string provider, Path string path, Config free config,
        Env map env""",
    "Identity": """
        Name string name, Audience strings aud, ChangeMode string change_mode,
        ChangeSignal string change_signal, Env bool env, File bool file, Filepath string filepath,
        ServiceName string service_name, TTL duration ttl""",
    "Action": "Name string @label, Command string command, Args strings args",
    "Schedule": "Cron Cron cron",
    "Cron": "Start string start, End string end, Timezone string timezone",
}
_TABLES["TaskScaling"] = _TABLES["Scaling"] + ", _Resource string @label"

REQUIRED = {"Lifecycle": "hook", "Action": "command", "Scaling": "max"}  # In HCL.
LABEL = "@label"
LITERALS = "CoreletLiterals"
_LEFT_OUT_WHEN_NULL = ("CSIPluginConfig", LITERALS)
_ZERO = {"string": "", "bool": False}
INTEGERS = {
    "int": range(-(2**63), 2**63),
    "duration": range(-(2**63), 2**63),
    "int8": range(-128, 128),
    "uint8": range(256),
    "uint": range(2**64),
}
_REFUSALS = {
    "Connect": "Consul Connect. Remove the connect block, and reach the service by its port.",
    "CSI": "CSI. Use a host volume instead.",
    "Multiregion": "multiregion jobs. Remove the multiregion block.",
}
Record = dict[str, Located]  # A wire object being built, with each value's place in the file.


class SchemaField(NamedTuple):
    """One field of a block: its names in JSON and in HCL, and what it holds."""

    wire: str  # With "_" first, HCL's shorthand for other fields: it never reaches the wire.
    hcl: str
    type: str
    shape: Shape
    unset: Value  # Its value when the file leaves it out.
    assignable: bool  # Whether HCL may write it as `name = value`.

    @property
    def is_shorthand(self) -> bool:
        return self.wire.startswith("_")

    @property
    def is_always_written(self) -> bool:
        return not self.is_shorthand and self.wire not in _LEFT_OUT_WHEN_NULL


def _field(wire: str, notation: str, hcl: str) -> SchemaField:
    name = notation.strip("[]{}!?=")
    unset = 0 if notation in INTEGERS else _ZERO.get(notation)
    if notation[0] == "!":
        return SchemaField(wire, hcl, name, "refused", None, assignable=False)
    if name in _TABLES:
        shapes: dict[str, Shape] = {"[": "list", "{": "keyed"}
        return SchemaField(wire, hcl, name, shapes.get(notation[0], "one"), None, assignable=False)
    if name in ("map", "multimap", "free"):
        return SchemaField(wire, hcl, name, "keys", None, assignable=notation.endswith("="))
    return SchemaField(wire, hcl, name, "value", unset, assignable=True)


SCHEMA = {
    name: tuple(_field(*row.split()) for row in rows.split(",")) for name, rows in _TABLES.items()
}


def unsupported_feature(feature: str, at: Location) -> HclError:
    return HclError(f"corelet does not support {_REFUSALS[feature]}", at)


def in_range(value: int, type: str) -> int:
    allowed = INTEGERS[type]
    if value not in allowed:
        raise HclError(f"{value} is out of range. Use {allowed[0]} to {allowed[-1]}.")
    return value


def blank(table: str, at: Location) -> Record:
    """Gives a record in which no field is set."""
    fields = SCHEMA[table]
    return {field.wire: Located(at, field.unset) for field in fields if field.is_always_written}


def locate(value: Value, at: Location) -> Located:
    """Turns a computed value into wire data, with sorted keys and numbers as Go would hold them."""
    if isinstance(value, dict):
        value = {key: locate(value[key], at) for key in sorted(value)}
    elif isinstance(value, list):
        value = [locate(item, at) for item in value]
    else:
        value = wire_scalar(value)
    return Located(at, value)


def wire_scalar(value: Value) -> Value:
    inexact = isinstance(value, Fraction) or (isinstance(value, int) and abs(value) >= 2**63)
    return float(value) if inexact else value


def reject_csi_volume(table: str, record: Record) -> None:
    if table == "Volume" and record["Type"].value == "csi":
        raise unsupported_feature("CSI", record["Type"].at)
