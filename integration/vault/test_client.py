"""The client, against a real Vault."""

import contextlib

import pytest

from corelet.vault import (
    DeniedError,
    NoSecretError,
    RefusedError,
    Session,
    UnavailableError,
    Vault,
)


@pytest.fixture
async def client(vault):
    async with contextlib.aclosing(Vault(vault.settings)) as made:
        yield made


async def test_kv_2_is_read_written_and_listed_with_either_spelling(vault, client):
    root = Session(client, vault.root_token)
    await root.write("secret/app/a b", {"k": "1"})
    await root.write("/secret/data/app/a b", {"k": "2"})
    await root.write("secret/app/more/database", {"k": "3"})
    assert vault.read("secret/data/app/a%20b")["data"] == {"k": "2"}
    assert (await root.read("secret/app/a b")).data["data"] == {"k": "2"}
    assert (await root.read("secret/data/app/a b?version=1")).data["data"] == {"k": "1"}
    assert (await root.read("secret/metadata/app/a b")).data["current_version"] == 2
    for path in ("secret/app", "secret/app/", "secret/metadata/app"):
        assert await root.list(path) == ("a b", "more/")
    assert "app/" in await root.list("secret/")
    assert await root.list("secret/nothing") == ()


async def test_kv_1_is_not_rewritten(vault, client):
    root = Session(client, vault.root_token)
    await root.write("kv/app", {"k": "v", "ttl": "30s"})
    found = await root.read("kv/app")
    assert (found.data["k"], found.lease_duration, found.renewable) == ("v", 30, False)


async def test_each_failure_has_its_type(vault, client):
    denials = []
    root = Session(client, vault.root_token)
    plain = Session(client, vault.new_token(policies=["default"]), "", lambda: denials.append(1))
    vault.put("gone", k="v")
    vault.call("DELETE", "/v1/secret/data/gone")
    for path in ("secret/never", "secret/gone", "nowhere/x"):
        with pytest.raises(NoSecretError):
            await root.read(path)
    with pytest.raises(DeniedError, match=r"^permission denied$"):
        await plain.read("secret/gone")
    assert denials
    with pytest.raises(RefusedError, match="as a part"):
        await root.read("secret/../sys/mounts")
    with vault.sealed(), pytest.raises(UnavailableError, match=r"^Vault is sealed$"):
        await root.read("secret/gone")


async def test_a_token_is_renewed_and_revoked(vault, client):
    session = Session(client, vault.new_token(policies=["default"], ttl="10m"))
    assert (await session.renew_self(1200)).auth.lease_duration == 1200
    await session.revoke_self()
    assert not vault.is_valid(session.token)
