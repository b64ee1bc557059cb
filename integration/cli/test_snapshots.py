"""A host is rebuilt from a snapshot, under the stock CLI and under ours."""

import base64
import json
import os

import pytest

from integration.cli.test_maintenance import Cli, crash
from integration.peer import nomad_agent, nomad_binary
from integration.support.agent import CORELET, open_agent, wait_until


def job(name, script, kind="service"):
    return f"""
    job "{name}" {{
      type = "{kind}"
      task "t" {{
        driver       = "exec"
        kill_timeout = "100ms"
        config {{
          command = "/bin/busybox"
          args    = ["sh", "-c", "{script}"]
        }}
        template {{
          destination = "local/password"
          data        = "{{{{ with nomadVar \\"nomad/jobs\\" }}}}{{{{ .password }}}}{{{{ end }}}}"
          change_mode = "noop"
          splay       = "0s"
        }}
        identity {{ file = true }}
        resources {{ memory = 32 }}
      }}
    }}"""


def read(agent, alloc, path):
    return (agent.data_dir / "alloc" / alloc["ID"] / "t" / path).read_text()


def set_password(agent, text):
    agent.call("PUT", "/v1/var/nomad/jobs", {"Items": {"password": text}})


@pytest.mark.parametrize("name", ["corelet", pytest.param("nomad", marks=pytest.mark.full)])
def test_a_host_is_rebuilt(name, tmp_path):
    program, file = CORELET if name == "corelet" else [nomad_binary()], tmp_path / "host.snap"
    with open_agent() as old:
        set_password(old, "first")
        web = old.run(job("web", "exec /bin/busybox sleep 600"))
        old.run(job("once", "true", "batch"), "complete")
        secret = old.call("PUT", "/v1/acl/token", {"Type": "management"})["SecretID"]
        Cli(old, program)("operator", "snapshot", "save", file)
        keys, node_id = old.get("/.well-known/jwks.json"), old.node()["ID"]

        set_password(old, "second")
        wait_until(lambda: read(old, web, "local/password") == "second", "the new password")
        Cli(old, program)("operator", "snapshot", "restore", file)
        wait_until(lambda: read(old, web, "local/password") == "first", "the old password")
        assert [(one["ID"], one["ClientStatus"]) for one in old.allocs("web")] == [
            (web["ID"], "running")
        ]
    if name == "corelet":
        assert file.stat().st_mode & 0o777 == 0o600
    shown = Cli(old, CORELET)("operator", "snapshot", "inspect", file)
    assert "the key that signs workload identities" in shown
    assert "first" not in shown

    with open_agent() as new:
        assert new.get("/.well-known/jwks.json") != keys
        Cli(new, program)("operator", "snapshot", "restore", file)
        assert new.get("/.well-known/jwks.json") == keys
        crash(new)
        web = new.wait_alloc("web")
        assert read(new, web, "local/password") == "first"
        assert [alloc["ClientStatus"] for alloc in new.allocs("once")] == ["complete"]
        assert "complete" in Cli(new, program)("alloc", "status", new.allocs("once")[0]["ID"])
        assert (new.get("/.well-known/jwks.json"), new.node()["ID"] != node_id) == (keys, True)
        own = new.call("GET", "/v1/acl/token/self", headers={"X-Nomad-Token": secret})
        assert own["Type"] == "management"


@pytest.mark.full
def test_a_large_snapshot_and_a_tasks_token_under_a_new_key(tmp_path):
    file = tmp_path / "host.snap"
    with open_agent() as old, open_agent(start=False) as new:
        for number in range(200):  # More than the API takes in any other request.
            text = base64.b64encode(os.urandom(48_000)).decode()
            old.call("PUT", f"/v1/var/v{number}", {"Items": {"a": text}})
        set_password(old, "first")
        old.run(job("web", "exec /bin/busybox sleep 600"))
        Cli(old, CORELET)("operator", "snapshot", "save", file)
        assert file.stat().st_size > 8 << 20
        old.close()
        new.start()
        set_password(new, "other")
        web = new.run(job("web", "exec /bin/busybox sleep 600"))
        before = read(new, web, "secrets/nomad_token")
        Cli(new, CORELET)("operator", "snapshot", "restore", file)
        assert len(new.get("/v1/vars")) == 201
        wait_until(lambda: read(new, web, "secrets/nomad_token") != before, "a new token")
        headers = {"X-Nomad-Token": read(new, web, "secrets/nomad_token")}
        assert (
            new.call("GET", "/v1/var/nomad/jobs", headers=headers)["Items"]["password"] == "first"
        )


@pytest.mark.full
def test_neither_kind_of_agent_takes_the_others_snapshot(tmp_path):
    with open_agent() as ours, nomad_agent(tmp_path) as theirs:
        to_ours, to_theirs = Cli(ours, [nomad_binary()]), Cli(theirs, [nomad_binary()])
        to_ours("operator", "snapshot", "save", tmp_path / "ours.snap")
        to_theirs("operator", "snapshot", "save", tmp_path / "theirs.snap")
        refusal = to_ours("operator", "snapshot", "restore", tmp_path / "theirs.snap", status=1)
        assert "one of Nomad's servers" in refusal
        refusal = to_theirs("operator", "snapshot", "restore", tmp_path / "ours.snap", status=1)
        assert "unexpected file" in refusal
        shown = Cli(ours, CORELET)(
            "operator", "snapshot", "inspect", "-json", tmp_path / "ours.snap"
        )
        assert json.loads(shown)["Jobs"] == 0
