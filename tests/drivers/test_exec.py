import os

import pytest

from corelet.drivers import DriverError, Host, decode_config
from corelet.drivers.exec import DEFAULT_CAPABILITIES, ExecConfig, ExecDriver, ExecPluginConfig
from tests.drivers.keeper.support import make_run

HOST = Host(agent_id="agent", keeper=None)


@pytest.mark.parametrize(
    ("options", "path", "complaint"),
    [
        ({"cap_add": ("chown", "net_raw")}, ("cap_add", 1), "does not allow it"),
        ({"cap_add": ("ALL",)}, ("cap_add", 0), "does not allow it"),
        ({"cap_add": ("flying",)}, ("cap_add", 0), "Linux has no such one"),
        ({"cap_drop": ("flying",)}, ("cap_drop", 0), "Linux has no such one"),
    ],
)
def test_bad_capabilities_are_refused_at_check_and_at_start(tmp_path, options, path, complaint):
    config = ExecConfig(command="true", **options)
    (problem,) = ExecDriver.check(config, ExecPluginConfig())
    assert problem.path == path and complaint in problem.message
    with pytest.raises(DriverError, match=complaint):
        ExecDriver(ExecPluginConfig(), HOST).program(make_run(tmp_path, config=config))


@pytest.mark.parametrize(
    ("allowed", "options", "expected"),
    [
        (("all",), {}, set(DEFAULT_CAPABILITIES)),
        (("chown", "net_raw"), {}, {"chown"}),
        (("chown", "kill"), {"cap_drop": ("CAP_KILL",)}, {"chown"}),
        (("all",), {"cap_drop": ("all",), "cap_add": ("Net_Raw",)}, {"net_raw"}),
    ],
)
def test_root_has_the_allowed_defaults_less_drops_plus_adds(tmp_path, allowed, options, expected):
    run = make_run(tmp_path, config=ExecConfig(command="true", **options), user="root")
    program = ExecDriver(ExecPluginConfig(allow_caps=allowed), HOST).program(run)
    assert program.sandbox.capabilities == expected


@pytest.mark.parametrize("options", [{"allow_caps": ("flying",)}, {"no_pivot_root": True}])
def test_bad_plugin_options_are_refused(options):
    with pytest.raises(ValueError, match="cannot use"):
        ExecPluginConfig(**options)


@pytest.mark.parametrize(("option", "other"), [("pid_mode", "ipc_mode"), ("ipc_mode", "pid_mode")])
async def test_a_namespace_of_the_hosts_needs_the_operators_consent(tmp_path, option, other):
    config = ExecConfig(command="true", **{option: "host"})

    def check(plugin):
        return ExecDriver.check(config, decode_config(ExecPluginConfig, plugin))

    for plugin in ({}, {"allowed_modes": [{other: ["host"]}]}):
        (problem,) = check(plugin)
        assert problem.path == (option,)
        assert f'allowed_modes {{ {option} = ["host"] }}' in problem.message
    assert not check({"allowed_modes": [{option: ["host"]}]})
    assert not check({f"default_{option}": "host"})
    with pytest.raises(DriverError, match="does not allow it"):
        await ExecDriver(ExecPluginConfig(), HOST).start(make_run(tmp_path, config=config))


async def test_without_root_it_is_unhealthy_and_says_what_to_do(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    fingerprint = await ExecDriver(ExecPluginConfig(), HOST).fingerprint()
    assert not fingerprint.healthy and "Run corelet as root" in fingerprint.reason
    assert fingerprint.cause == "needs_root"


@pytest.mark.parametrize(
    ("ulimit", "complaint"),
    [
        ({"files": "1"}, "Linux has as, core"),
        ({"nofile": "many"}, "SOFT:HARD"),
        ({"nofile": "2:1"}, "above the hard one"),
        ({"nofile": "-1:1"}, "above the hard one"),
    ],
)
def test_a_bad_ulimit_is_refused(ulimit, complaint):
    with pytest.raises(ValueError, match=complaint):
        ExecConfig(command="true", ulimit=ulimit)


@pytest.mark.parametrize("name", ["rtprio", "nice"])
def test_a_ulimit_on_priority_needs_sys_nice(name):
    config = ExecConfig(command="true", ulimit={name: "0:10"})
    assert [p.path for p in ExecDriver.check(config, ExecPluginConfig())] == [("ulimit", name)]
    assert not ExecDriver.check(config, ExecPluginConfig(allow_caps=("sys_nice",)))
    assert not ExecDriver.check(ExecConfig(command="true", ulimit={name: "0"}), ExecPluginConfig())


def test_the_hosts_shared_memory_cannot_be_sized():
    config = ExecConfig(command="true", shm_size=1)
    (problem,) = ExecDriver.check(config, ExecPluginConfig(default_ipc_mode="host"))
    assert problem.path == ("shm_size",)
