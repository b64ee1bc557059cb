"""`validate -config` and `config validate`."""

import pytest

from tests.cli.running import run_main

JOB = """job "j" {
  group "g" {
    %s
    task "t" {
      driver = "%s"
      user   = "%s"
      config { command = "true" }
    }
  }
}"""
JOINED = 'client { servers = ["192.0.2.1"] }'
DISCONNECT = 'disconnect { lost_after = "1h" }'


@pytest.mark.parametrize(
    ("config", "job", "refusal"),
    [
        ("", ("", "raw_exec", ""), "j.hcl:5:7: cannot use the driver 'raw_exec': it is off"),
        ('client { options { "driver.raw_exec.enable" = "1" } }', ("", "raw_exec", ""), None),
        ('client { options { "driver.denylist" = "exec" } }', ("", "exec", ""), "rules it out"),
        ("", ("", "exec", "root"), "j.hcl:6:7: cannot run as user 'root'"),
        ("", (DISCONNECT, "exec", ""), "disconnect"),
        (JOINED, (DISCONNECT, "exec", ""), None),
    ],
)
def test_a_job_is_judged_as_that_agent_would(tmp_path, monkeypatch, config, job, refusal):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "agent.hcl").write_text(config)
    (tmp_path / "j.hcl").write_text(JOB % job)
    result = run_main("validate", "-config=agent.hcl", "j.hcl")
    assert (result.exit_code, "is a valid job" in result.stdout) == (bool(refusal), not refusal)
    assert refusal in result.stderr if refusal else not result.stderr
    assert run_main("validate", "j.hcl").exit_code == 0


@pytest.mark.parametrize("words", [(), ("-from-cluster", "j.hcl")])
def test_it_needs_files_or_the_cluster(words):
    result = run_main("validate", *words)
    assert (result.exit_code, "-from-cluster" in result.stderr) == (1, True)


def test_a_configuration_is_checked_and_nothing_is_made(tmp_path):
    (tmp_path / "a.hcl").write_text(f'data_dir = "{tmp_path}/d"\nlog_file = "{tmp_path}/l/"')
    result = run_main("config", "validate", str(tmp_path))
    assert (result.exit_code, result.stdout) == (0, "The configuration is valid.\n")
    (tmp_path / "b.hcl").write_text("one = 1\ntwo = 2")
    result = run_main("config", "validate", str(tmp_path))
    assert (result.exit_code, result.stderr.count("there is no setting")) == (1, 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.hcl", "b.hcl"]
