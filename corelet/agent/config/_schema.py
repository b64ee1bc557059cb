"""Every setting of a Nomad agent, and what corelet does with it.

A name is the path through the blocks. A setting is honoured, means nothing here, or is refused
because ignoring it would be unsafe. Any other name is a mistake.
"""

from corelet.agent.config import _values as read
from corelet.agent.config._consul import CONSUL_SETTINGS
from corelet.agent.config._files import Fields, Readers
from corelet.agent.config._host import HOST_SETTINGS, NAMED_BLOCKS
from corelet.agent.config._old_options import OLD_OPTIONS
from corelet.agent.config._placement import PLACEMENT_SETTINGS
from corelet.agent.config._telemetry import TELEMETRY_SETTINGS
from corelet.agent.config._templates import TEMPLATE_SETTINGS
from corelet.agent.config._vault import EXTRA_CLAIMS, VAULT_SETTINGS
from corelet.jobspec.hcl import to_bool, to_int, to_string

SERVER_LISTS = ("client.servers", "client.server_join.retry_join")  # Later ones add to them.
ACL_TTLS = ("acl.policy_ttl", "acl.role_ttl", "acl.token_ttl")
DRAIN = "client.drain_on_shutdown"

# The settings that become a field as they are: a table for each class, by the name of the field.
AGENT: Fields = {
    "data_dir": ("data_dir", read.absolute_path),
    "alloc_dir": ("client.alloc_dir", read.absolute_path),
    "state_dir": ("client.state_dir", read.absolute_path),
    "log_level": ("log_level", read.log_level),
    "log_json": ("log_json", to_bool),
}
LOG_FILE: Fields = {
    "path": ("log_file", read.log_file),
    "rotate_bytes": ("log_rotate_bytes", read.count),
    "rotate_after_s": ("log_rotate_duration", read.seconds),
    "max_files": ("log_rotate_max_files", to_int),
}
HTTP: Fields = {
    "port": ("ports.http", read.port),
    "advertise": ("advertise.http", read.host_and_port),
    "needs_token": ("acl.enabled", to_bool),
    "has_public_metrics": ("corelet.public_metrics", to_bool),
    "socket": ("corelet.socket", read.absolute_path),
    "allowed_hosts": ("corelet.allowed_hosts", read.hosts),
    "connections_per_address": ("limits.http_max_conns_per_client", read.count),
    "handshake_s": ("limits.https_handshake_timeout", read.seconds),
}
CLIENT: Fields = {
    "cgroup_parent": ("client.cgroup_parent", to_string),
    "reservable_cpus": ("client.reservable_cores", read.cpus),
    "host_cpus": ("client.reserved.cores", read.cpus),
    "pids_limit": ("corelet.pids_limit", read.pids),
    "max_kill_timeout_s": ("client.max_kill_timeout", read.seconds),
    "disable_remote_exec": ("client.disable_remote_exec", to_bool),
    "registers_consul_services": ("corelet.register_consul_services", to_bool),
    "allowed_drivers": ("client.options.driver.allowlist", read.names),
    "denied_drivers": ("client.options.driver.denylist", read.names),
}
NODE: Fields = {
    "name": ("name", to_string),
    "datacenter": ("datacenter", to_string),
    "region": ("region", to_string),
    "node_class": ("client.node_class", to_string),
    "node_pool": ("client.node_pool", to_string),
    "network_interface": ("client.network_interface", read.with_addresses),
    "network_mbits": ("client.network_speed", read.count),
    "cpu_total_compute": ("client.cpu_total_compute", read.count),
    "memory_total_mb": ("client.memory_total_mb", read.count),
    "disk_total_mb": ("client.disk_total_mb", read.count),
    "reserved_cpu_mhz": ("client.reserved.cpu", read.count),
    "reserved_memory_mb": ("client.reserved.memory", read.count),
    "reserved_disk_mb": ("client.reserved.disk", read.count),
    "reserved_ports": ("client.reserved.reserved_ports", read.ports),
    "max_realtime_priority": ("corelet.max_realtime_priority", read.realtime_priority),
    "counts_huge_pages": ("corelet.count_huge_pages", to_bool),
    "min_dynamic_port": ("client.min_dynamic_port", read.port),
    "max_dynamic_port": ("client.max_dynamic_port", read.port),
}
SCHEDULER: Fields = {
    "gc_interval": ("client.gc_interval", read.seconds),
    "gc_max_allocs": ("client.gc_max_allocs", read.count),
    "gc_disk_usage_threshold": ("client.gc_disk_usage_threshold", read.percent),
    "gc_inode_usage_threshold": ("client.gc_inode_usage_threshold", read.percent),
    "max_job_count": ("server.job_max_count", read.count),
    "max_versions": ("server.job_tracked_versions", read.count),
}
RETRIES: Fields = {
    "retry_interval_s": ("client.server_join.retry_interval", read.seconds),
    "retry_max": ("client.server_join.retry_max", read.count),
}
LEAVING: Fields = {
    "leave_on_interrupt": ("leave_on_interrupt", to_bool),
    "leave_on_terminate": ("leave_on_terminate", to_bool),
}
DRAIN_OPTIONS: Fields = {
    "deadline_s": (f"{DRAIN}.deadline", read.seconds),
    "force": (f"{DRAIN}.force", to_bool),
    "ignore_system_jobs": (f"{DRAIN}.ignore_system_jobs", to_bool),
}

CLUSTER_SETTINGS: Readers = {
    **dict([*RETRIES.values(), *LEAVING.values(), *DRAIN_OPTIONS.values()]),
    **dict.fromkeys(SERVER_LISTS, read.servers),
    **dict.fromkeys(ACL_TTLS, read.seconds),
    "client.node_max_allocs": read.count,
    "corelet.server_http_addresses": read.server_urls,
    "tls.rpc": to_bool,
    "tls.verify_server_hostname": to_bool,
}

HONOURED: Readers = {
    **dict(row for table in (AGENT, HTTP, CLIENT, NODE, SCHEDULER) for row in table.values()),
    **dict(LOG_FILE.values()),
    "bind_addr": read.ip_address,
    "plugin_dir": read.absolute_path,
    "addresses.http": read.ip_addresses,
    "tls.http": to_bool,
    "tls.ca_file": read.path,
    "tls.cert_file": read.path,
    "tls.key_file": read.path,
    "tls.verify_https_client": to_bool,
    "tls.tls_min_version": read.oldest_tls,
    "server.enabled": to_bool,
    "server.bootstrap_expect": read.count,
    "client.enabled": to_bool,
    "client.options.env.denylist": read.names,
    "client.options.user.denylist": read.names,
    "client.options.user.checked_drivers": read.names,
    "corelet.group": read.group_id,
    "corelet.isolation": read.isolation,
    **PLACEMENT_SETTINGS,
    **HOST_SETTINGS,
    **TELEMETRY_SETTINGS,
    **TEMPLATE_SETTINGS,
    **CONSUL_SETTINGS,
    **VAULT_SETTINGS,
    **CLUSTER_SETTINGS,
}

# Blocks whose keys the operator chooses.
MAPS = ("client.meta", "client.chroot_env", EXTRA_CLAIMS)

FORMER_NAMES = {
    "client.options.driver.whitelist": "client.options.driver.allowlist",
    "client.options.driver.blacklist": "client.options.driver.denylist",
    "client.options.env.blacklist": "client.options.env.denylist",
    "client.options.user.blacklist": "client.options.user.denylist",
}

# The settings that mean nothing here, by block. Their contents are not checked.
_WITHOUT_EFFECT = {
    "": """
        autopilot disable_anonymous_signature disable_update_check enable_debug
        enable_syslog eventlog http_api_response_headers keyring
        log_include_location reporting rpc sentinel syslog_facility ui
    """,
    "acl": "replication_token token_max_expiration_ttl token_min_expiration_ttl",
    "telemetry": """
        circonus_api_app circonus_api_token circonus_api_url circonus_broker_id
        circonus_broker_select_tag circonus_check_display_name circonus_check_id
        circonus_check_force_metric_activation
        circonus_check_instance_id circonus_check_search_tag circonus_check_tags
        circonus_submission_interval circonus_submission_url collection_interval datadog_address
        datadog_tags disable_allocation_hook_metrics disable_quota_utilization_metrics
        disable_rpc_rate_metrics_labels in_memory_collection_interval in_memory_retention_period
        statsd_address statsite_address
    """,
    "addresses": "rpc serf",
    "advertise": "rpc serf",
    "audit": "filter sink",
    "ports": "rpc serf",
    "limits": "rpc_handshake_timeout rpc_max_conns_per_client",
    "tls": "rpc_upgrade_mode tls_cipher_suites tls_prefer_server_cipher_suites",
    "consul": """
        allow_unauthenticated grpc_address grpc_ca_file server_auto_join
        server_failures_before_critical server_failures_before_warning server_http_check_name
        server_rpc_check_name server_serf_check_name share_ssl
    """,
    "vault": "allow_unauthenticated connection_retry_interval task_token_ttl token",
    "server": """
        acl_token_gc_threshold authoritative_region batch_eval_gc_threshold client_introduction
        csi_plugin_gc_threshold csi_volume_claim_gc_interval csi_volume_claim_gc_threshold data_dir
        deploy_query_rate_limit deployment_gc_threshold enable_event_broker enabled_schedulers
        encrypt eval_gc_threshold event_buffer_size failover_heartbeat_ttl heartbeat_grace
        job_default_priority job_gc_interval job_gc_threshold job_max_priority
        job_max_source_size license_path max_heartbeats_per_second
        min_heartbeat_ttl node_gc_threshold non_voting_server num_schedulers oidc_issuer
        plan_rejection_tracker protocol_version raft_boltdb raft_multiplier raft_protocol
        raft_snapshot_interval raft_snapshot_threshold raft_trailing_logs redundancy_zone
        rejoin_after_leave retry_interval retry_max root_key_gc_interval root_key_gc_threshold
        root_key_rotation_threshold search start_timeout upgrade_version
    """,
    "server.default_scheduler_config": """
        memory_oversubscription_enabled scheduler_algorithm
    """,
    "client": """
        alloc_mounts_dir bridge_network_subnet_ipv6 client_max_port
        client_min_port common_plugin_dir cpu_disable_dmidecode
        disk_free_mb fingerprint gc_parallel_destroys gc_volumes_on_node_gc
        host_volume_plugin_dir host_volumes_dir log_file
        no_host_uuid nomad_service_discovery preferred_address_family
        users
    """,
    "client.artifact": """
        disable_artifact_inspection disable_filesystem_isolation filesystem_isolation_extra_paths
        gcs_timeout hg_timeout s3_timeout
    """,
    "client.options": """
        fingerprint.allowlist fingerprint.blacklist fingerprint.denylist fingerprint.whitelist
        fingerprint.network.disallow_link_local
    """,
}
WITHOUT_EFFECT = frozenset(
    f"{block}.{name}".lstrip(".")
    for block, names in _WITHOUT_EFFECT.items()
    for name in names.split()
)

_NO_SERVER = "corelet is never one of Nomad's servers. To join them as a node, set client.servers."

# The settings that stop the start, each with the reason. A false or empty value is accepted, and
# so is anything in a `server` block that is not in use.
REFUSED = {
    "client.server_join.start_join": "it is only for servers. Write retry_join.",
    "server.server_join": _NO_SERVER,
    "server.retry_join": _NO_SERVER,
    "server.start_join": _NO_SERVER,
    "audit.enabled": "corelet keeps no audit log. Remove it.",
    "server.default_scheduler_config.pause_eval_broker": "jobs would still be placed. Remove it.",
    "server.default_scheduler_config.reject_job_registration": (
        "jobs would still be accepted. Remove it."
    ),
}

SETTINGS = frozenset(
    {*HONOURED, *MAPS, *FORMER_NAMES, *WITHOUT_EFFECT, *REFUSED, "plugin", "corelet.device"}
).union(NAMED_BLOCKS, OLD_OPTIONS)
