"""The messages and calls of Nomad's driver plugins, as far as corelet uses them.

The names are our own. A test compares the numbers and types with those of a real plugin.
"""

from corelet.runtime.plugins.grpc import Method, build_messages

API_VERSION = "v0.1.0"
DRIVER_TYPE, DEVICE_TYPE = 2, 3
UNDETECTED, HEALTHY = 0, 2
RUNNING = 1
GROUP_NETWORK = 1
FILESYSTEMS = ("none", "chroot", "image", "unveil")

messages = build_messages(
    {
        "Empty": "",
        "Duration": "1 seconds int64",
        "Info": "1 type int32, 2 api_versions *string, 3 version string, 4 name string",
        "Schema": "1 spec Spec",
        "Spec": """1 object ?ObjectSpec, 2 array ?ArraySpec, 3 attr ?AttrSpec, 4 block ?BlockSpec,
            5 block_attrs ?AttrSpec, 6 block_list ?BlocksSpec, 7 block_set ?BlocksSpec,
            8 block_map ?BlockMapSpec, 9 default ?DefaultSpec, 10 literal ?LiteralSpec""",
        "ObjectSpec": "1 fields {Spec}",
        "ArraySpec": "1 items *Spec",
        "AttrSpec": "1 name string, 2 type string, 3 required bool",
        "BlockSpec": "1 name string, 2 required bool, 3 nested Spec",
        "BlocksSpec": "1 name string, 2 least uint64, 3 most uint64, 4 nested Spec",
        "BlockMapSpec": "1 name string, 2 labels *string, 3 nested Spec",
        "DefaultSpec": "1 primary Spec, 2 fallback Spec",
        "LiteralSpec": "1 text string",
        "Settings": "1 config bytes, 2 agent AgentSettings, 3 api_version string",
        "AgentSettings": "1 driver DriverSettings",
        "DriverSettings": "1 highest_port uint32, 2 lowest_port uint32, 3 topology Topology",
        "Topology": "1 nodes *uint32, 2 distances Distances, 3 cores *Core, 4 total_mhz uint64",
        "Distances": "1 size uint32, 2 values *uint32",
        "Core": """1 socket uint32, 2 node uint32, 3 id uint32, 6 base_mhz uint64, 7 top_mhz uint64,
            8 guessed_mhz uint64""",
        "CapabilitiesReply": "1 capabilities Capabilities",
        "Capabilities": """1 signals bool, 2 exec bool, 3 filesystem int32, 4 network_modes *int32,
            5 makes_network bool, 6 refuses_mounts int32, 8 has_no_logs bool,
            9 wants_dynamic_users bool""",
        "Fingerprint": "1 attributes {Attribute}, 2 health int32, 3 reason string, 4 error string",
        "Attribute": "1 real ?double, 2 whole ?int64, 3 text ?string, 4 flag ?bool, 5 unit string",
        "Start": "1 task Task",
        "Task": """1 id string, 2 name string, 3 config bytes, 4 env {string},
            6 resources Resources, 7 mounts *Mount, 8 devices *Device, 9 user string,
            10 alloc_dir string, 11 stdout_path string, 12 stderr_path string, 13 group_name string,
            14 job_name string, 15 alloc_id string, 16 network Network, 17 dns Dns,
            18 job_id string, 19 namespace string, 21 node_id string, 22 parent_job_id string""",
        "Resources": "1 allocated Allocated, 2 linux Linux, 3 ports *Port",
        "Allocated": "1 cpu Cpu, 2 memory Memory, 5 networks *TaskNetwork",
        "Cpu": "1 mhz int64",
        "Memory": "2 mb int64, 3 max_mb int64",
        "TaskNetwork": "3 address string, 6 ports *TaskPort",
        "TaskPort": "1 label string, 2 value int32",
        "Linux": """3 shares int64, 4 memory_bytes int64, 6 cpuset_cpus string, 8 fraction double,
            9 cpuset_cgroup string""",
        "Port": "1 label string, 2 value int32, 3 to int32, 4 host_ip string",
        "Mount": "1 target string, 2 source string, 3 read_only bool, 4 propagation string",
        "Device": "1 target string, 2 source string, 3 permissions string",
        "Network": "1 mode int32, 2 path string, 4 hosts Hosts",
        "Hosts": "1 hostname string, 2 address string",
        "Dns": "1 servers *string, 2 searches *string, 3 options *string",
        "Started": "3 handle bytes, 4 network DriverNetwork",
        "DriverNetwork": "1 ports {int32}, 2 address string, 3 advertises bool",
        "Recoverable": "1 is_recoverable bool",
        "Recover": "1 id string, 2 handle bytes",
        "Id": "1 id string",
        "Ended": "1 exit Exit, 2 error string",
        "Exit": "1 code int32, 2 signal int32, 3 oom_killed bool",
        "Stop": "1 id string, 2 timeout Duration, 3 signal string",
        "Signal": "1 id string, 2 signal string",
        "Destroy": "1 id string, 2 force bool",
        "Inspection": "1 task Status, 2 driver DriverStatus",
        "Status": "3 state int32",
        "DriverStatus": "1 attributes {string}",
        "Measure": "1 id string, 2 interval Duration",
        "StatsReply": "1 stats Stats",
        "Stats": "3 usage Usage",
        "Usage": "1 cpu CpuUsage, 2 memory MemoryUsage",
        "CpuUsage": """1 system_percent double, 2 user_percent double, 4 throttled_periods uint64,
            5 throttled_ns uint64""",
        "MemoryUsage": "1 rss uint64, 2 cache uint64, 3 peak uint64, 7 total uint64, 8 swap uint64",
        "Event": "1 id string, 5 message string",
        "Command": "1 id string, 2 argv *string, 3 timeout Duration",
        "CommandResult": "1 stdout bytes, 2 stderr bytes, 3 exit Exit",
        "ExecInput": "1 setup ExecSetup, 2 size TerminalSize, 3 stdin Io",
        "ExecSetup": "1 id string, 2 argv *string, 3 tty bool",
        "TerminalSize": "1 rows int32, 2 columns int32",
        "ExecOutput": "1 stdout Io, 2 stderr Io, 3 has_exited bool, 4 exit Exit",
        "Io": "1 data bytes, 2 close bool",
    }
)


def _method(service: str, name: str, request: str, reply: str) -> Method:
    return Method(f"/{service}/{name}", getattr(messages, request), getattr(messages, reply))


_BASE = "hashicorp.nomad.plugins.base.proto.BasePlugin"
_DRIVER = "hashicorp.nomad.plugins.drivers.proto.Driver"

PLUGIN_INFO = _method(_BASE, "PluginInfo", "Empty", "Info")
CONFIG_SCHEMA = _method(_BASE, "ConfigSchema", "Empty", "Schema")
SET_CONFIG = _method(_BASE, "SetConfig", "Settings", "Empty")
INIT = _method(_DRIVER, "Init", "Empty", "Empty")
TASK_CONFIG_SCHEMA = _method(_DRIVER, "TaskConfigSchema", "Empty", "Schema")
CAPABILITIES = _method(_DRIVER, "Capabilities", "Empty", "CapabilitiesReply")
FINGERPRINT = _method(_DRIVER, "Fingerprint", "Empty", "Fingerprint")
START_TASK = _method(_DRIVER, "StartTask", "Start", "Started")
RECOVER_TASK = _method(_DRIVER, "RecoverTask", "Recover", "Empty")
WAIT_TASK = _method(_DRIVER, "WaitTask", "Id", "Ended")
STOP_TASK = _method(_DRIVER, "StopTask", "Stop", "Empty")
SIGNAL_TASK = _method(_DRIVER, "SignalTask", "Signal", "Empty")
DESTROY_TASK = _method(_DRIVER, "DestroyTask", "Destroy", "Empty")
INSPECT_TASK = _method(_DRIVER, "InspectTask", "Id", "Inspection")
TASK_STATS = _method(_DRIVER, "TaskStats", "Measure", "StatsReply")
TASK_EVENTS = _method(_DRIVER, "TaskEvents", "Empty", "Event")
EXEC_TASK = _method(_DRIVER, "ExecTask", "Command", "CommandResult")
EXEC_TASK_STREAMING = _method(_DRIVER, "ExecTaskStreaming", "ExecInput", "ExecOutput")
# go-plugin's own. A plugin that prints would block if nobody took its output.
STREAM_STDIO = _method("plugin.GRPCStdio", "StreamStdio", "Empty", "Empty")
