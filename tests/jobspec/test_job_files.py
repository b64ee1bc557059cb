import json
import os
import subprocess
import sys

import pytest

from corelet.jobspec import JobFileError, load_job, parse_job
from corelet.model import Problem
from tests.jobspec.cases import config_of

JOB = """\
job "web" {
  group "g" {
    network {
      port "a" {}
      port "b" { static = 80 }
    }
    task "t" {
      config {
        args = ["-c", "x"]
        mount {
          target = "/a"
        }
        text = <<-EOT
          one
          two
        EOT
      }
    }
  }
}
"""
TASK = ("TaskGroups", 0, "Tasks", 0)


def parse(text, **options):
    return parse_job(text, filename="j.hcl", **options)


def in_config(lines, before=""):
    return f'{before}\njob "j" {{\ntask "t" {{\nconfig {{\n{lines}\n}}\n}}\n}}'


@pytest.mark.parametrize(
    "saved",
    ["\ufeff" + JOB, JOB.replace("\n", "\r\n"), JOB.replace("  ", "\t"), JOB.rstrip()],
    ids=["byte-order mark", "CRLF", "tabs", "no final newline"],
)
def test_how_a_file_was_saved_makes_no_difference(saved, tmp_path):
    (tmp_path / "j").write_bytes(saved.encode())
    job = load_job(tmp_path / "j")
    assert job.wire == parse(saved).wire == parse(JOB).wire
    assert config_of(job.wire)["text"] == "one\ntwo\n"


@pytest.mark.parametrize(
    ("path", "place"),
    [
        ((), "1:1"),
        ((*TASK, "Config", "mount", 0, "target"), "11:11"),
        ((*TASK, "Config", "args", 1), "9:23"),
        ((*TASK, "Config", "image"), "8:7"),
        ((*TASK, "Resources", "CPU"), "7:5"),
        (("TaskGroups", 0, "Networks", 0, "ReservedPorts", 0, "Value"), "5:18"),
        (("TaskGroups", 5, "Tasks"), "2:3"),
    ],
)
def test_a_problem_points_at_the_nearest_thing_written(path, place):
    assert parse(JOB).explain(Problem(path, "bad")).startswith(f"j.hcl:{place}: bad\n")


def test_a_problem_in_json_shows_its_line_and_a_caret():
    job = parse('{"Job": {"TaskGroups": [{},\n  {"count": 2}]}}')
    assert job.explain(Problem(("TaskGroups", 1, "Count"), "bad")) == (
        'j.hcl:2:4: bad\n      {"count": 2}]}}\n       ^'
    )


def test_our_own_output_reads_back_with_or_without_the_wrapper():
    job = parse(JOB)
    assert parse(job.to_json()).wire == parse(json.dumps(job.wire)).wire == job.wire


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (in_config('a = ["$${B} ${C}", "$${A:-x}"]'), ["A:-x", "B"]),
        (in_config("m {\na = <<E\n$${A}\nE\n}"), ["A"]),
        (in_config("a = local.s", 'locals { s = "$${A}" }'), ["A"]),
        (in_config('a = "${A}"', 'locals { unused = "$${A}" }'), None),
    ],
)
def test_names_written_escaped_are_listed_only_for_running(text, names):
    job = parse(text)
    assert job.runnable["TaskGroups"][0]["Tasks"][0].get("CoreletLiterals") == names
    assert "CoreletLiterals" not in job.to_json()
    again = parse(json.dumps(job.runnable))
    assert (again.runnable, again.wire) == (job.runnable, job.wire)


def test_each_source_of_variables_overrides_the_one_before(tmp_path):
    (tmp_path / "j").write_text(
        in_config("v = [var.a, var.b, var.c, var.d]", "variables {\na=0\nb=0\nc=0\nd=0\n}")
    )
    (tmp_path / "vars").write_text("c = 2\nd = 2")
    job = load_job(
        tmp_path / "j",
        environ={f"NOMAD_VAR_{name}": "1" for name in "bcde"},
        var_files=[tmp_path / "vars"],
        variables={"d": "3"},
    )
    assert config_of(job.wire) == {"v": [0, 1, 2, 3]}


def test_variables_can_come_as_text():
    job = parse(in_config("v = var.a", 'variable "a" {}'), var_text="a = [1]")
    assert config_of(job.wire) == {"v": [1]}


def test_a_long_chain_of_locals_in_any_order():
    chain = "".join(f"l{n} = local.l{n + 1} + 1\n" for n in range(5000))
    job = parse(in_config("v = local.l0", f"locals {{\n{chain}l5000 = 0\n}}"))
    assert config_of(job.wire) == {"v": 5000}


def test_dynamic_blocks_expand_inside_config():
    job = parse(in_config('dynamic "m" {\nfor_each = [1, 2]\ncontent { a = m.value }\n}'))
    assert config_of(job.wire) == {"m": [{"a": 1}, {"a": 2}]}


def test_a_map_of_objects_keeps_its_keys_in_config():
    job = parse(in_config("v = convert({a = {b = 1}}, map(map(number)))"))
    assert config_of(job.wire) == {"v": {"a": {"b": 1}}}


def test_a_task_keeps_its_own_secrets_and_gets_its_groups():
    job = parse('job "j" {\ngroup "g" {\nsecret "a" {}\ntask "t" {\nsecret "b" {}\n}\n}\n}')
    assert [each["Name"] for each in job.wire["TaskGroups"][0]["Tasks"][0]["Secrets"]] == ["b", "a"]


@pytest.mark.parametrize(
    ("shorthand", "expected"),
    [
        ('is_set = "${meta.a}"', ["${meta.a}", "", "is_set"]),
        ('set_contains_any = "a"', ["", "a", "set_contains_any"]),
    ],
)
def test_no_constraint_shorthand_is_ignored(shorthand, expected):
    job = parse(f'job "j" {{\nconstraint {{ {shorthand} }}\n}}')
    assert list(job.wire["Constraints"][0].values()) == expected


@pytest.mark.parametrize("call", ['file("j")', 'try(file("j"), 1)', 'fileset(".", "*")'])
def test_text_from_elsewhere_cannot_look_at_files(call):
    with pytest.raises(JobFileError, match="did not come from a file"):
        parse(in_config(f"v = {call}"))


def test_files_that_cannot_be_read(tmp_path):
    with pytest.raises(JobFileError, match=r"cannot read .*none: No such file"):
        load_job(tmp_path / "none")
    with pytest.raises(JobFileError, match="Is a directory"):
        load_job(tmp_path)
    (tmp_path / "latin").write_bytes(b"\n# caf\xe9\n")
    with pytest.raises(JobFileError, match="latin:2:6: this is not UTF-8"):
        load_job(tmp_path / "latin")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "j").write_text(in_config('v = file("pipe")'))
    with pytest.raises(JobFileError, match="pipe is not a regular file"):
        load_job(tmp_path / "j")


def test_importing_loads_no_heavy_library():
    code = "import sys, corelet.jobspec; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"trio", "cattrs", "yaml", "re2"} & set(loaded)


def test_spaces_after_a_heredocs_marker_are_ignored():
    assert parse(JOB.replace("EOT\n", "EOT  \n")).wire == parse(JOB).wire
