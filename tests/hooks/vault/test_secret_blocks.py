import attrs
import pytest
import trio

from corelet.hooks import Environment, FillConfig, HookError, SecretBlocks, redact
from corelet.hooks.environment._secret_blocks import MAX_SECRET_CHARS
from corelet.hooks.vault import VaultSecrets
from corelet.model import Secret
from tests.hooks.test_job_checks import verdict
from tests.hooks.vault.fakes import open_agent

BLOCK = Secret(name="s", provider="vault", path="kv/x")


async def prepare(vault, store, setup):
    """Gives the prepared setup, or the error."""
    async with open_agent(vault, store) as agent:
        blocks = SecretBlocks({"vault": VaultSecrets(agent.sessions)})
        try:
            for hook in (agent.hook, blocks, Environment({}, "parent"), FillConfig()):
                setup = await hook.prestart(setup)
        except HookError as error:
            return error
    return setup


async def test_only_what_the_job_names_reaches_the_task(autojump_clock, vault, store, make_setup):
    vault.secrets["kv/x"] = {"a": "${secret.s.unused}", "list": [1, "é"], "unused": "hush"}
    fields = {"secrets": (BLOCK,), "env": {"A": "${secret.s.a}"}}
    setup, _ = make_setup(fields=fields | {"config": {"args": ["${secret.s.list}"]}})
    prepared = await prepare(vault, store, setup)
    assert (prepared.env["A"], prepared.config) == ("${secret.s.unused}", {"args": ['[1, "é"]']})
    assert "hush" not in str(prepared.env)
    assert set(prepared.hidden) == {"VAULT_TOKEN", "secret.s.a", "secret.s.list"}


async def test_an_absent_secret_is_given_up_on_after_five_minutes(
    autojump_clock, vault, store, make_setup
):
    setup, events = make_setup(fields={"secrets": (BLOCK,)})
    error = await prepare(vault, store, setup)
    assert str(error) == "cannot read the secret 's' at 'kv/x': nothing is at that path"
    assert events == ["Missing: the secret 's' at 'kv/x': nothing is at that path"]
    assert error.recoverable and 300 <= trio.current_time() <= 315


async def test_the_wrong_engine_is_named(autojump_clock, vault, store, make_setup):
    vault.secrets["kv/x"] = {"a": "b"}
    setup, _ = make_setup(fields={"secrets": (attrs.evolve(BLOCK, config={"engine": "kv_v2"}),)})
    assert 'Write engine = "kv"' in str(await prepare(vault, store, setup))


@pytest.mark.parametrize("over", [0, 1])
async def test_the_limit_on_size(autojump_clock, vault, store, make_setup, over):
    vault.secrets["kv/x"] = {"a": "x" * (MAX_SECRET_CHARS - len("secret.s.a") + over)}
    result = await prepare(vault, store, make_setup(fields={"secrets": (BLOCK,)})[0])
    assert isinstance(result, HookError) == bool(over)


@pytest.mark.parametrize(
    ("message", "value", "shown"),
    [
        ("no file /x/hunter2.", "hunter2", "no file /x/${S}."),
        ("no file 'correct-horse-bat...", "correct-horse-battery", "no file '${S}..."),
        ("bad 'a\\nb'", "a\nb", "bad '${S}'"),
        ("GET /a%20%23b", "a #b", "GET /${S}"),
        ("no host db.internal", "https://me:pw@db.internal/x", "no host ${S}"),
        ("nothing to hide", "", "nothing to hide"),
        ("nothing to hide", "no-thing-at-all", "nothing to hide"),
    ],
)
def test_redaction(message, value, shown):
    assert redact(message, {"S": value}) == shown


def secret(*lines, provider="vault"):
    inside = "\n".join((f'provider = "{provider}"', 'path = "x"', *lines))
    return f'vault {{}}\nsecret "s" {{\n{inside}\n}}\n'


@pytest.mark.parametrize(
    ("block", "words"),
    [
        (secret('config { engine = "kv_v2" }') + "env { A = secret.s.k }", ""),
        (secret('config { namespace = "n" }', provider="nomad"), ""),
        ("vault {}\nenv { A = VAULT_TOKEN }", ""),
        ("env { A = secret.s.k }", "there is no"),
        ('vault { cluster = "east" }', "the Vault cluster 'east'"),
        (secret(provider="aws"), "runs no secret plugins"),
        (secret('config { engine = "kv2" }'), 'write "kv" or "kv_v2"'),
        (secret('config { namespace = "n" }'), "takes only engine"),
        (secret("config { namespace = 1 }", provider="nomad"), "a name in quotes"),
        (secret() + 'service {\nprovider = "nomad"\ntags = ["${secret.s.k}"]\n}', "in a service"),
    ],
)
def test_a_job_is_checked_with_no_call_to_vault(tmp_path, block, words):
    found = verdict(tmp_path, block, vault=object())
    assert words in found and bool(words) == bool(found)


def test_an_agent_with_no_vault_refuses_the_block(tmp_path):
    assert "j.hcl:7:" in (found := verdict(tmp_path, "vault {}")) and "enabled = true" in found
