import typing

import attrs
import pytest

from corelet import model
from corelet.model import job_from_wire, unsupported
from corelet.model._resources import Cni
from corelet.model._services import Consul, ServiceWeights, Vault
from corelet.model._task import Action, Secret
from corelet.model.validate._unsupported import REFUSED
from tests.model.jobs import VALID, G, T, job, with_group, with_task

# The fields that corelet acts on, or that have no effect on one host in Nomad either.
SUPPORTED = {
    model.Job: "id name namespace region priority parent_id datacenters node_pool all_at_once meta "
    "constraints affinities spreads task_groups ui type update periodic parameterized_job",
    Consul: "",
    ServiceWeights: "passing warning",
    model.TaskGroup: "name count meta services tasks networks shutdown_delay_ns ephemeral_disk "
    "restart_policy reschedule_policy migrate constraints affinities spreads volumes "
    "update scaling "
    "consul",
    model.Task: "name driver user config env meta leader lifecycle kill_signal kill_timeout_ns "
    "shutdown_delay_ns restart_policy log_config resources constraints affinities "
    "services templates artifacts volume_mounts scaling_policies actions "
    "dispatch_payload literals consul vault secrets identity identities",
    model.Identity: "name audience change_mode change_signal env file filepath service_name ttl_ns",
    Vault: "role policies namespace cluster env disable_file change_mode change_signal "
    "allow_token_expiration",
    Secret: "name provider path config env",
    Cni: "args",
    model.JobUpdate: "stagger_ns max_parallel",
    model.UpdateStrategy: "stagger_ns max_parallel health_check min_healthy_time_ns canary "
    "healthy_deadline_ns progress_deadline_ns auto_revert auto_promote",
    model.ScalingPolicy: "min max enabled type policy",
    Action: "name command args",
    model.Periodic: "enabled spec specs spec_type prohibit_overlap time_zone",
    model.ParameterizedJob: "payload meta_required meta_optional",
    model.DispatchPayload: "file",
    model.Service: "name task_name port_label address tags canary_tags checks meta canary_meta "
    "on_update provider namespace "
    "address_mode enable_tag_override tagged_addresses weights kind identity",
    model.Check: "name path protocol port_label interval_ns timeout_ns notes tls_server_name "
    "tls_skip_verify method header body check_restart task_name on_update "
    "type address_mode command args initial_status grpc_service grpc_use_tls "
    "success_before_passing failures_before_critical failures_before_warning",
    model.CheckRestart: "limit grace_ns ignore_warnings",
    model.Template: "source_path dest_path embedded_tmpl change_mode change_signal change_script "
    "once splay_ns perms uid gid left_delim right_delim envvars wait err_missing_key",
    model.ChangeScript: "command args timeout_ns fail_on_error",
    model.TemplateWait: "min_ns max_ns",
    model.Resources: "cores cpu memory_mb memory_max_mb secrets_mb networks devices numa disk_mb",
    model.Device: "name count constraints affinities",
    model.Numa: "affinity devices",
    model.EphemeralDisk: "size_mb sticky migrate",
    model.Network: "mode hostname dns reserved_ports dynamic_ports mbits cni",
    model.Dns: "servers searches options",
    model.Port: "label value to host_network",
    model.Volume: "name type source read_only sticky access_mode attachment_mode per_alloc",
    model.VolumeMount: "volume destination read_only propagation_mode",
    model.Artifact: "getter_source getter_options getter_headers getter_mode getter_insecure "
    "relative_dest chown",
    model.RestartPolicy: "attempts interval_ns delay_ns mode render_templates",
    model.ReschedulePolicy: "attempts interval_ns delay_ns delay_function max_delay_ns unlimited",
    model.MigrateStrategy: "max_parallel health_check min_healthy_time_ns healthy_deadline_ns",
    model.Lifecycle: "hook sidecar",
    model.LogConfig: "max_files max_file_size_mb disabled",
    model.Constraint: "l_target r_target operand",
    model.Affinity: "l_target r_target operand weight",
    model.Spread: "attribute weight spread_target",
    model.SpreadTarget: "value percent",
    model.Ui: "description links",
    model.UiLink: "label url",
}


@pytest.mark.parametrize("cls", SUPPORTED)
def test_every_field_is_either_supported_or_refused(cls):
    supported = SUPPORTED[cls].split()
    fields = attrs.fields_dict(cls)
    assert sorted([*supported, *REFUSED.get(cls, ())]) == sorted(fields)
    for name in supported:
        for inner in filter(attrs.has, (fields[name].type, *typing.get_args(fields[name].type))):
            assert inner in SUPPORTED
            # The search enters only the classes of its table.
            assert inner not in REFUSED or cls in REFUSED


@pytest.mark.parametrize(
    "name",
    ["service", "batch", "memory", "ports", "task ports", "lifecycle", "preferences", "ui", "stop"],
)
def test_a_supported_job_passes(name):
    assert unsupported(job_from_wire(VALID[name])) == []


@pytest.mark.parametrize(
    ("data", "path", "name"),
    [
        (job(Stop=True), ("Stop",), "Stop"),
        (with_group(Networks=[{"Mode": "x"}]), (*G, "Networks", 0, "Mode"), "'x'"),
        (with_task(Services=[{"Connect": {}}]), (*T, "Services", 0, "Connect"), "connect"),
        (with_task(Resources={"IOPS": 1}), (*T, "Resources", "IOPS"), "iops"),
        (with_task(Consul={"Partition": "p"}), (*T, "Consul", "Partition"), "partition"),
    ],
)
def test_the_rest_is_refused_by_name(data, path, name):
    [problem] = unsupported(job_from_wire(data))
    assert problem.path == path
    assert name in problem.message
