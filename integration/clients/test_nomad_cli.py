"""Every subcommand of `nomad` is run against a lone host, or is listed in docs/api.md."""

import re
import shlex
import subprocess
import uuid
from fnmatch import fnmatchcase

import pytest

from integration.clients import jobs
from integration.peer import nomad_binary
from integration.support.agent import wait_until
from integration.support.running import PATIENCE_S

pytestmark = pytest.mark.full

SECRET = str(uuid.uuid4())
FILES = {
    "secret": SECRET,
    **{f"web{version}.hcl": jobs.web(version) for version in range(5)},
    "cron.hcl": jobs.CRON,
    "worker.hcl": jobs.WORKER,
    "pool.hcl": 'node_pool "spare" {}',
    "policy.hcl": 'node { policy = "read" }',
}
# What a word in braces stands for, once there is one.
IDS = {
    "secret": lambda _: SECRET,
    "alloc": jobs.running_alloc,
    "canaried": jobs.awaiting_promotion,
    "settled": lambda agent: jobs.is_settled(agent) and "web",
    "eval": lambda agent: agent.get("/v1/evaluations")[0]["ID"],
    "node": lambda agent: agent.node()["ID"],
    "instance": lambda agent: [one["ID"] for one in agent.get("/v1/service/web")][:1],
    "scaling": lambda agent: agent.get("/v1/scaling/policies")[0]["ID"],
    "role": lambda agent: agent.get("/v1/acl/roles")[0]["ID"],
    "token": lambda agent: agent.get("/v1/acl/tokens")[-1]["AccessorID"],
}
# Each command in turn, and after the bar a pattern for what it prints.
SCRIPT = r"""
    job validate web0.hcl                               | validation successful
    job plan web0.hcl                                   | All tasks successfully allocated
    job run web0.hcl                                    | successful
    run -detach cron.hcl                                | next launch time
    job run worker.hcl                                  | registration successful
    job status web                                      | Status += running
    status web                                          | Status += running
    job inspect web                                     | "ID": "web"
    job allocs web                                      | running
    job deployments web                                 | successful
    job eval -detach web                                | eval ID
    job periodic force -detach cron                     | Evaluation ID
    job dispatch -detach -idempotency-token=a worker    | worker/dispatch-
    job action -job=web -group=g -task=t -i=false greet | from an action
    action -job=web -group=g -task=t -i=false greet     | from an action
    alloc status -stats {alloc}                         | Task "t" is "running"
    alloc logs {alloc}                                  | version 0
    alloc fs {alloc} alloc/logs                         | t.stdout.0
    alloc checks {alloc}                                | Status of 0
    alloc exec -i=false {alloc} /bin/echo inside        | inside
    exec -i=false {alloc} /bin/echo inside              | inside
    alloc signal -s SIGUSR1 {alloc}                     |
    alloc restart {alloc}                               |
    job restart -yes web                                | successfully
    alloc stop -detach {alloc}                          | -
    service info -filter='"{alloc}" in AllocID' web     | Job ID
    service list                                        | web
    service delete web {instance}                       | deleted
    eval list -filter='JobID matches "^we"'             | job-register
    eval status {eval}                                  | Status += complete
    job run -detach web1.hcl                            | successful
    deployment status {canaried}                        | requires manual promotion
    deployment pause {canaried}                         | paused
    deployment resume -detach {canaried}                | resumed
    deployment promote -detach {canaried}               | -
    job history -p -diff-version=0 {settled}            | version 0.*version 1
    job run -detach web2.hcl                            | successful
    deployment fail -detach {canaried}                  | failed
    deployment list                                     | failed
    job run -detach web3.hcl                            | successful
    deployment status {canaried}                        | Canaries
    job promote -detach web                             | -
    job tag apply -name=good -version=1 {settled}       | tagged
    job history -p -diff-tag=good web                   | Tag Name += good
    job tag unset -name=good web                        | removed
    job scale -detach {settled} 2                       | Evaluation ID
    job scaling-events web                              | Task Group
    scaling policy list                                 | web
    scaling policy info {scaling}                       | Max += 3
    job revert -detach web 1                            | -
    job stop -detach web                                | -
    job start -detach web                               | -
    stop -detach web                                    | -
    start -detach web                                   | -
    node status -self -stats                            | Eligibility += eligible
    node status -filter='"raw_exec" in Drivers'         | ready
    node eligibility -disable {node}                    | ineligible
    node drain -enable -yes -force {node}               | complete
    node drain -disable -yes {node}                     | unset
    node meta apply rack=7                              |
    node meta read                                      | rack += 7
    node pool apply pool.hcl                            | applied
    node pool list                                      | spare
    node pool info spare                                | Name += spare
    node pool jobs default                              | web
    node pool nodes default                             | ready
    node pool delete spare                              | deleted
    namespace apply -description=Ours team              | applied
    namespace list                                      | Ours
    namespace status team                               | Name += team
    namespace inspect team                              | "Name": "team"
    namespace delete team                               | deleted
    var put a/b key=value                               | value
    var get -item=key a/b                               | value
    var list -filter='Path contains "a/"'               | a/b
    var lock -shell=false a/lock /bin/echo held         | held
    var purge a/b                                       | purged
    acl bootstrap secret                                | management
    acl policy apply nodes policy.hcl                   | wrote
    acl policy list                                     | nodes
    acl policy info nodes                               | policy = "read"
    acl role create -name=staff -policy=nodes           | staff
    acl role update -description=People {role}          | People
    acl role list                                       | staff
    acl role info {role}                                | nodes
    acl token create -name=ada -policy=nodes -ttl=1h    | Secret ID
    acl token update -name=eve {token}                  | eve
    acl token list                                      | eve
    acl token info {token}                              | nodes
    acl token self -token={secret}                      | management
    acl policy self -token={secret}                     |
    acl token delete {token}                            | deleted
    acl role delete {role}                              | deleted
    acl policy delete nodes                             | deleted
    agent-info                                          | node_id
    server members                                      | alive
    operator api /v1/regions                            | global
    operator metrics                                    | Gauges
    operator scheduler set-config -preempt-batch-scheduler=true | updated
    operator scheduler get-config                       | Batch Scheduler += true
    operator snapshot save state.snap                   | state.snap
    operator snapshot restore state.snap                | Restored
    system gc                                           |
"""
STEPS = [[part.strip() for part in line.split("|")] for line in SCRIPT.strip().splitlines()]


def nomad(*words, **options):
    return subprocess.run(
        [nomad_binary(), *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE_S,
        **options,
    )


def subcommands(*words):
    _, *listing = re.split(r"(?m)^(?:Subcommands|Common commands):$", nomad(*words, "-h").stdout)
    names = re.findall(r"(?m)^    ([a-z][\w-]*)  +\S", "".join(listing))
    return [leaf for name in names for leaf in subcommands(*words, name)] or [" ".join(words)]


def test_each_subcommand_is_run_or_listed():
    patterns, known = jobs.listed_in_the_manual("The nomad command"), subcommands()
    run = {name for name in known if any(f"{line} ".startswith(f"{name} ") for line, _ in STEPS)}
    listed = {name for name in known if any(fnmatchcase(name, one) for one in patterns)}
    assert len(known) > 150
    assert (sorted(set(known) - run - listed), sorted(run & listed)) == ([], [])


def test_they_work(agent, tmp_path):
    def fill(found):
        value = wait_until(lambda: IDS[found[1]](agent), found[0])
        return value[0] if isinstance(value, list) else value

    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    failures, env = [], {"NOMAD_ADDR": agent.address, "NOMAD_TOKEN": agent.token}
    for line, pattern in STEPS:
        try:
            done = nomad(*shlex.split(re.sub(r"\{(\w+)\}", fill, line)), env=env, cwd=tmp_path)
        except Exception as error:
            failures.append(f"{line}: {error}")
            break  # The later ones would each wait in vain.
        is_change = line.startswith("job plan")  # Its status says that it would place something.
        if done.returncode != is_change or not re.search(pattern, done.stdout, re.S):
            failures.append(f"{line}: status {done.returncode}: {done.stdout[-300:]!r}")
    assert not failures, "\n".join(failures)
