"""Which programs are trusted, what counts as a handshake, and which exit codes are believed."""

import os

import pytest

from corelet.drivers import DriverError
from corelet.runtime import DriverBinary
from corelet.runtime.plugins import _binaries
from corelet.runtime.plugins.nomad import _launch
from corelet.runtime.plugins.nomad._launch import PluginError, parse_handshake, trusted_path
from corelet.runtime.plugins.nomad._protocol import messages
from corelet.runtime.plugins.nomad._task import _believed


@pytest.fixture
def program(tmp_path):
    (path := tmp_path / "plugins/nomad-driver-odd").parent.mkdir(mode=0o755)
    path.write_text("#!/bin/sh\necho run >> $0.runs; echo 'no such flag' >&2\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("mode", [0o775, 0o757])
@pytest.mark.parametrize("part", ["file", "folder", "folder of a link"])
def test_a_program_that_others_can_replace_is_refused_and_not_run(program, mode, part):
    (link := program.parent.parent / "links/nomad-driver-odd").parent.mkdir(mode=0o755)
    link.symlink_to(program)
    assert trusted_path(link) == program
    writable = {"file": program, "folder": program.parent, "folder of a link": link.parent}[part]
    writable.chmod(mode)
    with pytest.raises(DriverError, match=f"`chmod go-w {writable}`"):
        DriverBinary(link).load_spec()
    assert not program.with_suffix(".runs").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_program_is_refused(program):
    os.chown(program, 65534, -1)
    with pytest.raises(PluginError, match="belongs to user 65534"):
        trusted_path(program)


def test_a_program_that_fails_is_quoted_and_run_again_only_after_a_pause(program, monkeypatch):
    binary, now = DriverBinary(program), [0]
    monkeypatch.setattr(_binaries, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    for now[0], runs in (0, 3), (0.5, 3), (1, 6), (2.5, 6), (3, 9):  # Three tries each time.
        with pytest.raises(DriverError, match=r'driver "odd" .* printed \'no such flag\''):
            binary.load_spec()
        assert len(program.with_suffix(".runs").read_text().split()) == runs


def test_a_program_that_prints_no_handshake_is_killed(program, monkeypatch):
    program.write_text("#!/bin/sh\nexec sleep 1000\n")
    monkeypatch.setattr(_launch, "HANDSHAKE_S", 0)
    with pytest.raises(DriverError, match="printed no handshake"):
        DriverBinary(program).load_spec()
    assert not _launch._children


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("usage: odd", "not a Nomad plugin"),
        ("1|1|unix|/tmp/s|netrpc", "version 1 of the plugin protocol"),
        ("1|2|tcp|127.0.0.1:1|grpc|", "not a Nomad plugin"),
        ("1|2|unix|/tmp/s|grpc|CERTIFICATE", "asks for TLS"),
    ],
)
def test_a_wrong_handshake(line, words):
    assert parse_handshake("1|2|unix|/tmp/s|grpc|\r") == "/tmp/s"
    with pytest.raises(PluginError, match=words):
        parse_handshake(line)


def test_a_long_log_is_moved_aside_in_place(tmp_path):
    log = tmp_path / "plugin.log"
    for size, left in (_launch.MAX_LOG_BYTES,) * 2, (_launch.MAX_LOG_BYTES + 1, 0):
        log.write_bytes(bytes(size))
        _launch.rotate_log(tmp_path)
        assert log.stat().st_size == left
    assert (tmp_path / "plugin.log.1").stat().st_size == _launch.MAX_LOG_BYTES


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ({"exit": {}}, 0),
        ({"exit": {"code": 42}, "error": "it failed"}, 42),
        ({"exit": {"signal": 9}}, 137),
        ({"exit": {}, "error": "unable to get the exit code"}, None),
        ({"exit": {"code": -1}}, None),
        ({}, None),
    ],
)
def test_an_exit_code_that_may_be_false_is_unknown(reply, code):
    assert _believed(messages.Ended(**reply)).exit_code == code
