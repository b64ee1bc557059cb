import subprocess
import sys

import pytest

from corelet.agent import ConfigError, load_config
from corelet.http_client import Address, TlsSettings
from corelet.model import Identity
from corelet.vault import VaultSettings

IDENTITY = """default_identity {
    aud = ["elsewhere"]
    ttl = "10m"
    extra_claims { who = "${job.id}:${task.name}" }
}"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.delenv("VAULT_NAMESPACE", raising=False)

    def load(*lines, outside=""):
        (path := tmp_path / "a.hcl").write_text("\n".join(("vault {", *lines, "}", outside)))
        return load_config([path])

    return load


def test_every_setting_is_read(load):
    config = load(
        "enabled = true",
        'name = "default"',
        'address = "vault.test:8200"',
        'namespace = "team/"',
        'jwt_auth_backend_path = "/jwt-east/"',
        'create_from_role = "usual"',
        *(f'{name} = "/etc/{name}"' for name in ("ca_file", "ca_path", "cert_file", "key_file")),
        "tls_skip_verify = true",
        'tls_server_name = "vault"',
        IDENTITY,
    )
    files = {name: f"/etc/{name}" for name in ("ca_file", "ca_path", "cert_file", "key_file")}
    assert config.warnings == ()
    assert config.client.vault == VaultSettings(
        address=Address(scheme="https", host="vault.test", port=8200),
        tls=TlsSettings(verify=False, server_name="vault", **files),
        namespace="team",
        auth_path="jwt-east",
        role="usual",
        default_identity=Identity(audience=("elsewhere",), ttl_ns=600 * 10**9),
        extra_claims={"who": "${job.id}:${task.name}"},
    )


def test_the_environment_gives_a_namespace_and_no_address(load, monkeypatch):
    monkeypatch.setenv("VAULT_ADDR", "http://127.0.0.1:1")
    monkeypatch.setenv("VAULT_NAMESPACE", "ops")
    assert load().client.vault is None
    settings = load("enabled = true").client.vault
    assert (str(settings.address), settings.namespace) == (
        "https://vault.service.consul:8200",
        "ops",
    )


def test_what_has_no_effect_is_named_without_its_value(load):
    [warning] = load('address = "http://x"', 'token = "hush"').warnings
    assert "vault.address (vault.enabled is not set), vault.token" in warning
    assert "hush" not in warning
    joined = 'client { servers = ["127.0.0.1"] }'
    [warning] = load("enabled = true", "default_identity { file = true }", outside=joined).warnings
    assert "vault.default_identity.file (the servers decide)" in warning


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('address = "ftp://x"', "cannot use vault.address: write it as"),
        ('address = "https://me:hush@x"', "holds a user's name"),
        ('name = "east"', "only one Vault cluster"),
        ('cert_file = "/x"', "Give both, or neither"),
        ('jwt_auth_backend_path = "../sys"', "a path in Vault"),
        ("default_identity { env = true }", "the task's identity block"),
        ('default_identity {\nextra_claims { a = "${job.di}" }\n}', "cannot fill in ${job.di}"),
        ('adress = "x"', "address"),
    ],
)
def test_mistakes(load, line, words):
    with pytest.raises(ConfigError) as raised:
        load("enabled = true", line)
    assert words in str(raised.value) and "a.hcl:" in str(raised.value)


@pytest.mark.full
@pytest.mark.parametrize("is_enabled", [False, True])
def test_validate_dials_nothing_and_imports_vault_only_if_it_is_enabled(tmp_path, is_enabled):
    (config := tmp_path / "a.hcl").write_text(
        f'vault {{\nenabled = {str(is_enabled).lower()}\naddress = "http://127.0.0.1:1"\n}}'
    )
    task = 'task "t" {\ndriver = "exec"\nconfig { command = "x" }\nvault {}\n}'
    (job := tmp_path / "j.hcl").write_text(f'job "j" {{\n{task}\n}}')
    program = f"""if True:
        import atexit, sys
        dials = []
        sys.addaudithook(lambda name, args: name == "socket.connect" and dials.append(args))
        atexit.register(lambda: print(dials, "corelet.vault" in sys.modules))
        sys.argv = ["corelet", "validate", "-config={config}", "{job}"]
        from corelet.cli import main
        sys.exit(main())
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.endswith(f"[] {is_enabled}\n"), done
    assert (done.returncode == 0) == is_enabled
    assert ("the agent has no Vault" in done.stderr) != is_enabled
