import json

import pytest

from corelet.hooks import CniSettings, HookError
from corelet.hooks.network import _cni
from corelet.hooks.network._cni_config import MAX_FILE_BYTES, parse_network, read_networks


def test_the_first_file_with_a_name_wins_and_a_bad_one_spoils_no_other(tmp_path):
    single = {"name": "a", "type": "ptp", "cniVersion": "0.4.0"}
    (tmp_path / "0.conflist").write_text("{")
    (tmp_path / "1.conf").write_bytes(b"\xef\xbb\xbf" + json.dumps(single).encode() + b"\r\n")
    (tmp_path / "2.json").write_text(json.dumps(single | {"type": "bridge"}))
    (tmp_path / "3.bak").write_text(json.dumps(single | {"name": "b"}))
    assert read_networks(tmp_path) == {"a": [single]}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[]", "name"),
        ('{"name": "a", "plugins": []}', "at least one"),
        ('{"name": "a", "type": "../sh"}', "type"),
        ("[" * 100_000, "nested"),
        ('{"name": "a", "type": "b"}'.ljust(MAX_FILE_BYTES + 1), "larger"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_network_is_explained(text, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_network(text.encode())


def test_a_file_may_be_as_large_as_the_limit():
    assert parse_network(b'{"name": "a", "type": "b"}'.ljust(MAX_FILE_BYTES))[0] == "a"


def test_the_address_is_the_ipv4_one_inside_the_namespace():
    ips = [(0, "10.0.0.1/24"), (1, "fd00::2/64"), (1, "10.0.0.2/24")]
    result = {
        "interfaces": [{"name": "br"}, {"name": "eth0", "sandbox": "/ns"}],
        "ips": [{"interface": index, "address": address} for index, address in ips],
    }
    found = _cni.read_result(result)
    assert (found.address, found.ipv6_address) == ("10.0.0.2", "fd00::2")
    assert _cni.read_result({"ip4": {"ip": "10.0.0.3/8"}}).address == "10.0.0.3"


@pytest.mark.parametrize("result", [{}, {"ips": [{"address": "x"}]}, {"ips": 1}, {"dns": 1}])
def test_a_result_with_no_address_is_refused(result):
    with pytest.raises(HookError):
        _cni.read_result(result)


@pytest.fixture
def join(tmp_path):
    """Joins a network whose one plugin is a shell script, which gets the command as $1."""

    def join(script):
        (tmp_path / "a.conf").write_text('{"name": "a", "type": "plugin"}')
        (tmp_path / "plugin").write_text(f"#!/bin/sh\ncd {tmp_path}; set -- $CNI_COMMAND\n{script}")
        (tmp_path / "plugin").chmod(0o755)
        (home := tmp_path / "home").mkdir()
        return _cni.join(CniSettings(path=(tmp_path,), config_dir=tmp_path), "a", home, {}, {})

    return join


def test_a_plugin_that_hangs_is_ended(join, tmp_path, monkeypatch):
    monkeypatch.setattr(_cni, "PLUGIN_TIMEOUT_S", 0.01)
    with pytest.raises(HookError, match="did not end"):
        join("sleep 600")
    assert not (tmp_path / "home/cni.json").exists()


def test_a_leave_that_fails_can_be_tried_again(join, tmp_path):
    join("""[ $1 = ADD ] && echo '{"ip4": {"ip": "10.0.0.3/8"}}' || rm mended""")
    for _ in range(2):
        with pytest.raises(HookError, match="cannot leave the CNI network 'a'"):
            _cni.leave(tmp_path / "home")
    (tmp_path / "mended").touch()
    _cni.leave(tmp_path / "home")
    assert not (tmp_path / "mended").exists()
