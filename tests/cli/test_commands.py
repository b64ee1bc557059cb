import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from corelet.cli._index import COMMANDS
from tests.cli.wire import ALLOC_ID, alloc, job, routes_of
from tests.support import REPOSITORY

CLIENT_COMMANDS = [name for name in COMMANDS if " " in name]
RESTART = f"/v1/client/allocation/{ALLOC_ID}/restart"


@pytest.mark.parametrize(
    ("words", "body"),
    [
        ("-task t abc", {"TaskName": "t", "AllTasks": False}),
        ("--task=t abc other", {"TaskName": "t", "AllTasks": False}),
        ("abc t -no-color", {"TaskName": "t", "AllTasks": False}),
        ("-all-tasks=true -- abc", {"TaskName": "", "AllTasks": True}),
        ("--all-tasks -all-tasks=0 abc", {"TaskName": "", "AllTasks": False}),
    ],
)
def test_flags_are_read_as_nomad_reads_them(cli, canned, words, body):
    canned.routes |= routes_of(alloc()) | {RESTART: {}}
    assert cli("alloc", "restart", *words.split()).exit_code == 0
    assert json.loads(canned.requests[-1].body) == body


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("job run -preserve-counts x", 1, "does not support Nomad's -preserve-counts"),
        ("job status -t={{.}}", 1, "does not support Nomad's -t. Use -json"),
        ("job plan -policy-override x", 255, "does not support Nomad's -policy-override"),
        ("alloc logs -tial x", 1, "there is no flag '-tial'. Did you mean -tail?"),
        ("alloc logs -f=maybe x", 1, "Write -f=true or false"),
        ("alloc logs -n 1 -c 1 x", 1, "-n cannot go with -c"),
        ("alloc logs -group g x", 1, "Add -job"),
        ("alloc logs x -task", 1, "requires an argument"),
        ("alloc exec x", 1, "Missing argument"),
        ("alloc exec -t -i=false x sh", 1, "-t needs -i"),
        ("job restart -batch-wait=ask x", 1, "cannot use -batch-wait: 'ask' is no duration"),
        ("job restart -batch-size=0 x", 1, "'0' is no size"),
        ("job restart -on-error=maybe x", 1, "'maybe' is not one of ask, fail"),
        ("job revert x", 1, "VERSION"),
        ("job dispatch -priority 101 x", 1, "101 is not between 1 and 100"),
        ("job dispatch x missing", 1, "cannot read missing: No such file"),
        ("job inspect x y", 1, "cannot use the extra argument 'y'"),
        ("jbo status", 1, "there is no command 'jbo'"),
        ("job stat", 1, "there is no command 'stat'. Did you mean status?"),
        ("job", 1, "Usage: corelet job COMMAND"),
        ("agent -dve", 1, "Did you mean -dev?"),
        ("job run missing.hcl", 1, "cannot read missing.hcl"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(cli, canned, words, status, message):
    result = cli(*words.split())
    assert (result.exit_code, canned.requests) == (status, [])
    assert message in result.output


def test_flags_win_over_variables(cli, canned):
    canned.routes["/v1/jobs"] = []
    env = {"NOMAD_NAMESPACE": "a", "NOMAD_TOKEN": "secret"}
    cli("job", "status", env=env)
    cli("job", "status", "-namespace=b", "-token", "other", env=env)
    sent = [(one.query["namespace"], one.headers["X-Nomad-Token"]) for one in canned.requests]
    assert sent == [("a", "secret"), ("b", "other")]


def test_a_refused_token_says_what_to_do(cli, canned):
    canned.routes["/v1/jobs"] = b"HTTP/1.1 403 Forbidden\r\n\r\nPermission denied\x1b"
    result = cli("job", "status")
    assert result.exit_code == 1
    assert "403: Permission denied\\x1b\nIf the agent asks for a token" in result.output


def test_an_ambiguous_prefix_lists_the_matches(cli, canned):
    other = "abce" + ALLOC_ID[4:]
    canned.routes |= routes_of(alloc()) | {"/v1/allocations": [alloc(), alloc(ID=other)]}
    result = cli("alloc", "status", "abc")
    assert result.exit_code == 1
    assert ALLOC_ID in result.output
    assert other in result.output
    assert canned.requests[0].query["prefix"] == "ab"
    assert "Reserved CPUs  = 2-4,7" in cli("alloc", "status", "abcd").output


def test_a_whole_job_id_wins_and_a_part_stops_nothing_unasked(cli, canned):
    canned.routes |= {"/v1/jobs": [job(ID="web2"), job()], "/v1/job/web": job()}
    assert json.loads(cli("job", "inspect", "web").output) == {"Job": job()}
    canned.routes["/v1/jobs"] = [job()]
    assert "Give all of it, or -yes" in cli("job", "stop", "we").output
    assert {request.method for request in canned.requests} == {"GET"}


def test_one_of_several_tasks_must_be_named(cli, canned):
    canned.routes |= routes_of(alloc(tasks=("a", "b")))
    assert "Give -task one of: 'a', 'b'" in cli("alloc", "logs", "abc").output


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("job stop -purge w", ["web"]),
        ("alloc logs -job w", ["web"]),
        ("alloc status a", [ALLOC_ID]),
        ("alloc logs abc ", ["one", "two"]),
        ("alloc exec -task t", ["two"]),
        ("alloc logs -std", ["-stderr", "-stdout"]),
        ("job restart -on-error f", ["fail"]),
        ("job stop 'w", []),
        ("job st", ["status", "stop"]),
        ("node status ", []),  # The agent answers with an error.
    ],
)
def test_completion(cli, canned, line, expected):
    canned.routes |= routes_of(alloc(tasks=("one", "two")))
    canned.routes["/v1/jobs"] = [job(), job(ID="w$(reboot)")]
    env = {"COMP_LINE": f"corelet {line} later", "COMP_POINT": str(len(f"corelet {line}"))}
    assert cli(env={"_CORELET_COMPLETE": "line", **env}).output.split() == expected


def test_bash_completes_at_a_tab(canned):
    canned.routes["/v1/jobs"] = [job()]
    env = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "NOMAD_ADDR": canned.address}
    # After the tab, the keys go to the start of the line and put `echo` there.
    keys = 'eval "$(_CORELET_COMPLETE=bash_source corelet)"\ncorelet job sto\tw\t\x01echo \n'
    command = ["bash", "--norc", "-i"]
    done = subprocess.run(
        command, input=keys, env=env, capture_output=True, text=True, start_new_session=True
    )
    assert done.stdout == "corelet job stop web\n"


def run_process(canned, *arguments, **options):
    env = {"NOMAD_ADDR": canned.address}
    return subprocess.run([sys.executable, *arguments], env=env, stderr=subprocess.PIPE, **options)


@pytest.mark.parametrize(
    "words", ["--help", "job status", "alloc status abc", "alloc logs abc", "job stop web"]
)
def test_a_command_imports_nothing_slow(canned, words):
    canned.routes |= routes_of(alloc()) | {"/v1/jobs": [job()], "/v1/job/web": job()}
    canned.routes |= {"/v1/job/web/allocations": [], f"/v1/client/fs/logs/{ALLOC_ID}": {}}
    # Those of the other commands too, though they are not run.
    others = "".join(
        f"import corelet.cli.commands.{COMMANDS[name][0]};" for name in CLIENT_COMMANDS
    )
    code = f"""if True:
        import atexit, sys; {others}
        atexit.register(lambda: print(*sys.modules, file=sys.stderr))
        import corelet.__main__"""
    done = run_process(canned, "-c", code, *words.split(), stdout=subprocess.DEVNULL, check=True)
    modules = set(done.stderr.decode().split())
    ours = {name.split(".")[1] for name in modules if name.startswith("corelet.")}
    assert ours == {"cli", "errors", "terminal"}
    slow = "trio attrs cattrs rich http.client email ssl wsproto h11 logging dataclasses inspect"
    assert modules.isdisjoint(slow.split())


def test_a_closed_pipe_is_quiet_and_a_full_disk_is_named(canned):
    canned.routes["/v1/jobs"] = [job()]
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "wb") as closed, open("/dev/full", "wb") as full:
        done = run_process(canned, "-m", "corelet", "job", "status", stdout=closed)
        assert (done.returncode, done.stderr) == (141, b"")
        done = run_process(canned, "-m", "corelet", "job", "status", stdout=full)
    assert done.returncode == 1
    assert done.stderr.startswith(b"cannot use stdin or stdout: No space left")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_is_in_the_manual(cli, name):
    assert cli(*name.split(), "-h").output.startswith(f"Usage: corelet {name} ")
    assert f"`{name}" in (REPOSITORY / "docs/cli.md").read_text()


def test_the_agents_objections_are_shown_at_their_lines(cli, canned, tmp_path):
    path = tmp_path / "web.hcl"
    path.write_text('job "web" {\n  group "g" {\n    count = 3\n  }\n}\n')
    reason = b"Job.TaskGroups[0].Count: too many: use 2\nJob: no good\nand more"
    canned.routes["/v1/jobs"] = b"HTTP/1.1 400 Bad Request\r\n\r\n" + reason
    result = cli("job", "run", str(path))
    assert result.exit_code == 1
    assert [line for line in result.output.splitlines() if not line.startswith(" ")] == [
        f"{path}:3:5: too many: use 2",
        f"{path}:1:1: no good",
        "and more",
    ]
