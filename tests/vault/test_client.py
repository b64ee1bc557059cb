"""What the client makes of answers that a healthy single Vault never gives."""

import json

import pytest

from corelet.http_client import HttpClient, Reply, parse_address
from corelet.vault import RefusedError, Session, UnavailableError, Vault, VaultSettings
from corelet.vault._kv import Mount


@pytest.fixture
def answering(monkeypatch):
    """Gives a client whose servers give these replies in turn, and the list of its requests."""

    def make(*replies, address="https://standby:8200"):
        left, requests = list(replies), []

        async def request(self, method, path, *, headers, **_):
            requests.append((str(self._address), path, headers))
            status, body, *location = left.pop(0)
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            return Reply(status, {"location": location[0]} if location else {}, data)

        monkeypatch.setattr(HttpClient, "request", request)
        return Vault(VaultSettings(address=parse_address(address))), requests

    return make


async def test_a_standbys_redirect_is_followed_once(answering):
    redirect = (307, b"", "https://active:8200/v1/x")
    vault, requests = answering(redirect, (200, {"a": 1}), redirect, redirect)
    assert await vault.call("GET", "x", token="t", namespace="n") == {"a": 1}
    headers = {"X-Vault-Token": "t", "X-Vault-Namespace": "n", "X-Vault-Request": "true"}
    assert requests[1] == ("https://active:8200", "/v1/x", headers)
    with pytest.raises(UnavailableError, match="status 307"):
        await vault.call("GET", "x")


@pytest.mark.parametrize("location", ["http://active/v1/x", "unix:///x", "/v1/y", "https://[", ""])
async def test_a_redirect_cannot_take_the_token_out_of_tls(answering, location):
    vault, requests = answering((307, b"", location))
    with pytest.raises(UnavailableError, match="api_addr"):
        await vault.call("GET", "x", token="t")
    assert len(requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        (502, b"<html>"),
        (429, {"errors": None}),
        (412, {"errors": [1]}),
        (200, b"<html>"),
        (200, []),
        (200, {"auth": "hush"}),
        (200, {"lease_duration": "hush"}),
        (200, {"data": "hush"}),
    ],
)
async def test_an_odd_answer_is_an_outage(answering, reply):
    vault, _ = answering(reply)
    with pytest.raises(UnavailableError) as raised:
        await Session(vault, "t").renew_self(1)
    assert "hush" not in raised.value.in_full


async def test_an_error_repeats_no_credential_and_no_control_character(answering):
    vault, _ = answering((400, {"errors": ["bad\n\t* a.b.c \x1b[2J"]}), (200, {"auth": {}}))
    with pytest.raises(RefusedError) as raised:
        await vault.log_in("a.b.c", role="", namespace="")
    assert raised.value.in_full == "Vault answered with status 400: bad * ... \\x1b[2J"
    with pytest.raises(RefusedError, match="gave no token"):
        await vault.log_in("a.b.c", role="", namespace="")


async def test_a_mount_is_looked_up_once_also_under_a_namespace(answering):
    mount = {"data": {"path": "kv/", "type": "kv", "options": {"version": "2"}}}
    vault, requests = answering((200, mount), (200, {}), (200, {}))
    session = Session(vault, "t")
    for name in "ab":
        await session.read(f"team/kv/{name}")
    assert [path for _, path, _ in requests[1:]] == ["/v1/team/kv/data/a", "/v1/team/kv/data/b"]


@pytest.mark.parametrize(
    ("path", "section", "result"),
    [
        ("s/x", "data", "s/data/x"),
        ("s/data/x", "data", "s/data/x"),
        ("s/subkeys/x", "data", "s/subkeys/x"),
        ("s/data", "data", "s/data/data"),
        ("s/database/x", "data", "s/data/database/x"),
        ("s", "metadata", "s/metadata"),
        ("s/metadata", "metadata", "s/metadata"),
        ("some/x", "data", "some/x"),
    ],
)
def test_the_paths_of_kv_2(path, section, result):
    assert Mount("s/", is_kv_v2=True).api_path(path, section) == result
