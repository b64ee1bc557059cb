import base64
import json
import os

import pytest

from corelet.drivers import DriverError
from corelet.drivers.docker._config import Auth, PluginAuth
from corelet.drivers.docker._credentials import ANONYMOUS, Credentials, find_credentials

LOGIN = {"auth": base64.b64encode(b"file:pass:word").decode()}
FROM_FILE = Credentials(username="file", password="pass:word")


@pytest.fixture
def docker_config(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name, script in {
        "echo": """printf '{"Username": "%s", "Secret": "s"}' "$(cat)" """,
        "token": """echo '{"Username": "<token>", "Secret": "t"}'""",
        "empty": "echo credentials not found in native keychain; exit 1",
        "broken": "echo hunter2; echo hunter2 >&2; exit 3",
        "garbled": "echo hunter2",
    }.items():
        (tmp_path / f"docker-credential-{name}").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / f"docker-credential-{name}").chmod(0o755)
    return tmp_path / "config.json"


@pytest.mark.parametrize(
    ("settings", "registry", "expected"),
    [
        ({"auths": {"https://index.docker.io/v1/": LOGIN}}, "docker.io", FROM_FILE),
        ({"hub.test": LOGIN}, "hub.test", FROM_FILE),
        ({"auths": {"hub.test": LOGIN}}, "hub.test:5000", ANONYMOUS),
        (
            {"auths": {"hub.test": {}}, "credsStore": "echo"},
            "hub.test",
            Credentials(username="hub.test", password="s"),
        ),
        (
            {"credHelpers": {"hub.test": "token"}, "credsStore": "broken"},
            "hub.test",
            Credentials(identitytoken="t"),
        ),
        ({"credsStore": "empty"}, "hub.test", ANONYMOUS),
    ],
)
async def test_dockers_own_file(docker_config, settings, registry, expected):
    docker_config.write_text(json.dumps(settings), encoding="utf-8-sig")
    assert await find_credentials(registry, None, PluginAuth()) == expected


async def test_the_task_comes_before_the_file_and_the_file_before_the_helper(docker_config):
    docker_config.write_text(json.dumps({"auths": {"hub.test": LOGIN}}))
    plugin = PluginAuth(config=str(docker_config), helper="echo")
    assert (await find_credentials("hub.test", Auth(username="task"), plugin)).username == "task"
    assert await find_credentials("hub.test", None, plugin) == FROM_FILE
    assert (await find_credentials("other.test", None, plugin)).username == "other.test"


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{"credsStore": "broken"}', "exited with status 3"),
        ('{"credsStore": "garbled"}', "not JSON"),
        ('{"credsStore": "absent"}', "cannot be run"),
        ('{"auths": {"hub.test": "hunter2"}}', "not as `docker login` writes it"),
        ("hunter2", "not as `docker login` writes it"),
    ],
)
async def test_a_failure_names_its_cause_and_no_secret(docker_config, content, reason):
    docker_config.write_text(content)
    with pytest.raises(DriverError, match=reason) as caught:
        await find_credentials("hub.test", None, PluginAuth())
    assert "hunter2" not in str(caught.value)


def test_secrets_are_taken_out_of_a_registrys_error():
    assert FROM_FILE.redact(f"bad {LOGIN['auth']} pass:word") == "bad <redacted> <redacted>"
