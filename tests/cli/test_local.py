"""`corelet parse`, `validate`, and what `run` refuses before it touches the host."""

import json

import pytest

from tests.cli.running import run_main
from tests.support import REPOSITORY

JOB = """\
variable "word" { default = "hi" }
job "j" {
  group "g" {
    task "t" {
      driver = "raw_exec"
      config {
        command = "/bin/echo"
        args    = [var.word]
      }
    }
  }
}
"""


@pytest.fixture
def corelet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, text=JOB, env=None):
        (tmp_path / "j.hcl").write_text(text)
        return run_main(*arguments, "j.hcl", env=env)

    return call


@pytest.mark.parametrize(
    ("flags", "env", "word"),
    [
        ([], {}, "hi"),
        (["-var", "word=a=b"], {}, "a=b"),
        (["-var=word=é"], {"NOMAD_VAR_word": "env"}, "é"),
        (["--var-file", "vars.hcl"], {}, "file"),
        ([], {"NOMAD_VAR_word": "env"}, "env"),
    ],
)
def test_parse_takes_variables_from_every_source(corelet, tmp_path, flags, env, word):
    (tmp_path / "vars.hcl").write_text('word = "file"')
    job = json.loads(corelet("parse", *flags, env=env).stdout)["Job"]
    assert job["TaskGroups"][0]["Tasks"][0]["Config"]["args"] == [word]


def test_with_several_files_a_variable_need_be_declared_in_only_one(corelet, tmp_path):
    (tmp_path / "other.hcl").write_text(JOB.replace("word", "noun"))
    assert corelet("validate", "-var=word=1", "-var=noun=2", "other.hcl").exit_code == 0
    assert "no such variable" in corelet("validate", "-var=verb=3", "other.hcl").stderr


@pytest.mark.parametrize("command", ["validate", "run"])
@pytest.mark.parametrize(
    ("right", "wrong", "where", "advice"),
    [
        ("command =", "comand =", "7:9", 'did you mean "command"?'),
        ("[var.word]", "var.word", "8:9", '"args" must be a list'),
        ('"raw_exec"', '"dokcer"', "5:7", 'Did you mean "docker"?'),
        ('        command = "/bin/echo"\n', "", "6:7", 'needs "command"'),
        ("[var.word]", '["${X:-y}"]', "8:", "$${"),
        ("      config {", "      resources {\ncpu = 1\ncores = 1\n}\nconfig {", "", "cores"),
    ],
)
def test_a_mistake_is_shown_at_its_line(corelet, command, right, wrong, where, advice):
    result = corelet(command, text=JOB.replace(right, wrong))
    assert result.exit_code == 1
    assert result.stderr.startswith(f"j.hcl:{where}") and advice in result.stderr


@pytest.mark.parametrize(
    ("right", "instead", "name"),
    [
        ("      config {", 'kind = "x"\nconfig {', "kind"),
        ('  group "g" {', 'group "g" {\ndisconnect {}', "disconnect"),
        (
            '"raw_exec"\n      config {',
            '"docker"\nconfig {\nimage = "x"\nprivileged = true',
            "priv",
        ),
    ],
)
def test_what_cannot_run_here_is_a_warning_at_validate_and_refused_at_run(
    corelet, right, instead, name
):
    text = JOB.replace(right, instead)
    checked, ran = corelet("validate", text=text), corelet("run", text=text)
    assert (checked.exit_code, ran.exit_code) == (0, 1)
    assert name in checked.stderr and name in ran.stderr and ran.stderr.startswith("j.hcl:")


def test_run_refuses_a_reschedule_policy_that_it_would_not_follow(corelet):
    text = JOB.replace('    task "t"', 'reschedule { delay = "10s" }\ntask "t"')
    assert "cannot reschedule under `corelet run`" in corelet("run", text=text).stderr


def test_run_refuses_two_jobs_of_one_name(corelet):
    assert "cannot run two jobs named 'j'" in corelet("run", "j.hcl").stderr


@pytest.mark.parametrize("command", ["parse", "validate", "run"])
def test_a_missing_file_is_named(command):
    result = run_main(command, "/no/such.hcl")
    assert result.exit_code == 1 and "/no/such.hcl" in result.stderr


@pytest.mark.parametrize("flag", ["-var=word", "-cpus=3-1"])
def test_a_bad_flag_is_explained(corelet, flag):
    result = corelet("run", flag)
    assert result.exit_code == 1 and flag.partition("=")[2] in result.stderr


def test_text_from_a_job_cannot_drive_the_terminal(corelet):
    result = corelet("validate", text=JOB.replace("raw_exec", "\\u001b[2J"))
    assert "\\x1b[2J" in result.stderr and "\x1b" not in result.stderr


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("examples/*.nomad.hcl")), ids=str)
def test_every_example_is_valid(path):
    assert run_main("validate", str(path)).exit_code == 0


@pytest.mark.parametrize("block", ['periodic { cron = "@daily" }', "parameterized {}"])
def test_run_sends_a_parent_job_to_the_agent(corelet, block):
    result = corelet("run", text=JOB.replace('"j" {', f'"j" {{\n  type = "batch"\n  {block}'))
    assert result.exit_code == 1
    assert "j.hcl:4:" in result.output and "start `corelet agent`" in result.output
    assert f"cannot start a {block.split()[0]} job" in result.output


def test_a_wrong_schedule_is_shown_at_its_line(corelet):
    block = 'type = "batch"\nperiodic {\ncrons = ["0 25 * * *"]\n}'
    result = corelet("validate", text=JOB.replace('"j" {', f'"j" {{\n{block}'))
    assert "j.hcl:5:" in result.output and "its hour is wrong" in result.output
