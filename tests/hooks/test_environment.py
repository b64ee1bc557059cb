import attrs
import pytest

from corelet.cgroupslib import CpuSet
from corelet.hooks import Environment, FillConfig, HookError
from corelet.model import AllocatedPort
from tests.runtime.harness import alloc, task

HOST_ENV = {"PATH": "/bin", "VAULT_TOKEN": "s", "NOMAD_TOKEN": "s", "NOMAD_VAR_password": "s"}


async def prepare(setup):
    return await FillConfig().prestart(await Environment(HOST_ENV, "corelet").prestart(setup))


async def test_the_nomad_variables(setup_for):
    group = alloc(task("web", cores=2), id="0123456789abcdef")
    setup = await prepare(setup_for(group, cpus={"web": CpuSet.parse("2-3")}))
    assert setup.env == {
        "PATH": "/bin",
        "NOMAD_ALLOC_DIR": "/alloc",
        "NOMAD_TASK_DIR": "/local",
        "NOMAD_SECRETS_DIR": "/secrets",
        "NOMAD_ALLOC_ID": "0123456789abcdef",
        "NOMAD_SHORT_ALLOC_ID": "01234567",
        "NOMAD_ALLOC_NAME": "job-0123456789abcdef.g[0]",
        "NOMAD_ALLOC_INDEX": "0",
        "NOMAD_TASK_NAME": "web",
        "NOMAD_GROUP_NAME": "g",
        "NOMAD_JOB_ID": "job-0123456789abcdef",
        "NOMAD_JOB_NAME": "job-0123456789abcdef",
        "NOMAD_NAMESPACE": "default",
        "NOMAD_REGION": "global",
        "NOMAD_DC": "dc1",
        "NOMAD_PARENT_CGROUP": "corelet",
        "NOMAD_CPU_LIMIT": "100",
        "NOMAD_CPU_CORES": "2-3",
        "NOMAD_MEMORY_LIMIT": "10",
    }


async def test_what_a_task_sees_depends_on_its_driver(setup_for, tmp_path):
    on_host = await prepare(setup_for(alloc(task("t")), filesystem="none"))
    in_image = await prepare(setup_for(alloc(task("t")), filesystem="image"))
    assert on_host.env["NOMAD_TASK_DIR"] == f"{tmp_path}/a/t/local"
    assert "PATH" not in in_image.env


async def test_meta_is_merged_task_over_group_and_exported_in_both_cases(setup_for):
    one = task("t", fields={"meta": {"log-level": "in ${node.datacenter}"}})
    env = (await prepare(setup_for(alloc(one, meta={"log-level": "x", "a": "b"})))).env
    assert {name: value for name, value in env.items() if "_META_" in name} == {
        "NOMAD_META_log_level": "in dc1",
        "NOMAD_META_LOG_LEVEL": "in dc1",
        "NOMAD_META_a": "b",
        "NOMAD_META_A": "b",
    }


async def test_ports(setup_for):
    ports = (
        AllocatedPort(label="w-w", value=20001, to=80, host_ip="127.0.0.1"),
        AllocatedPort(label="db", value=5432, host_ip="::1", task="other"),
    )
    env = (await prepare(setup_for(attrs.evolve(alloc(task("t")), ports=ports)))).env
    assert (env["NOMAD_PORT_w_w"], env["NOMAD_HOST_PORT_w_w"]) == ("80", "20001")
    assert (env["NOMAD_ADDR_w_w"], env["NOMAD_IP_w_w"]) == ("127.0.0.1:20001", "127.0.0.1")
    assert env["NOMAD_ADDR_other_db"] == "[::1]:5432"


@pytest.mark.parametrize(
    ("written", "filled"),
    [
        ("${node.unique.name} ${meta.rack}", "box r1"),
        ("${attr.unique.network.ip-address}", "127.0.0.1"),
        ("${PATH}:/opt", "/bin:/opt"),
        ("${unknown} ${attr.unknown} ${X:-y} $HOME", "${unknown} ${attr.unknown} ${X:-y} $HOME"),
    ],
)
async def test_env_leaves_what_it_does_not_know(setup_for, written, filled):
    one = task("t", fields={"env": {"V": written}})
    assert (await prepare(setup_for(alloc(one)))).env["V"] == filled


@pytest.mark.parametrize(
    ("written", "filled"),
    [
        ("${NOMAD_TASK_DIR}/x ${OWN}", "/local/x dc1!"),
        ('${env["OWN"]} ${ meta.rack }', "dc1! r1"),
        ("${X:-y} ${#list} ${escaped}", "${X:-y} ${#list} ${escaped}"),
        ("$${OWN}", "${OWN}"),
    ],
)
async def test_config_is_filled_in_at_any_depth(setup_for, written, filled):
    fields = {"env": {"OWN": "${NOMAD_DC}!"}, "literals": ("escaped",)}
    one = task("t", fields=fields, mount=[{"args": [written, 1]}])
    setup = await prepare(setup_for(alloc(one)))
    assert setup.config == {"mount": [{"args": [filled, 1]}]}


async def test_an_unknown_name_in_config_gets_a_suggestion_and_the_escape(setup_for):
    with pytest.raises(HookError) as caught:
        await prepare(setup_for(alloc(task("t", command="${NOMAD_TASK_DIRR}"))))
    assert caught.value.event == "Failed Validation"
    assert "Did you mean ${NOMAD_TASK_DIR}?" in str(caught.value)
    assert "write $${NOMAD_TASK_DIRR}" in str(caught.value)


async def test_expansion_is_bounded(setup_for):
    one = task("t", fields={"env": {"BIG": "x" * 100_000}}, args=["${BIG}" * 100_000])
    with pytest.raises(HookError, match="grows by over 8 MiB"):
        await prepare(setup_for(alloc(one)))
