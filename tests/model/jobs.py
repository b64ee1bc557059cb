"""Jobs in Nomad's JSON. The tables here are also put to a real Nomad server."""

S = 1_000_000_000


def task(name="t", **fields):
    return {"Name": name, "Driver": "exec", **fields}


def group(*tasks, **fields):
    return {"Name": "g", "Tasks": list(tasks) or [task()], **fields}


def job(*groups, **fields):
    return {"ID": "j", "TaskGroups": list(groups) or [group()], **fields}


def with_task(**fields):
    return job(group(task(**fields)))


def with_group(**fields):
    return job(group(**fields))


def constraint(left, operand, right=""):
    return {"LTarget": left, "Operand": operand, "RTarget": right}


def ports(static=(), dynamic=()):
    return [
        {
            "ReservedPorts": [{"Label": label, "Value": value} for label, value in static],
            "DynamicPorts": [{"Label": label} for label in dynamic],
        }
    ]


def _periodic(**fields):
    return job(Type="batch", Periodic={"SpecType": "cron", **fields})


def _constrained(operand, right, left="${meta.a}"):
    return job(Constraints=[constraint(left, operand, right)])


def _rescheduled(function, attempts, interval_s):
    policy = {"Unlimited": False, "DelayFunction": function, "Delay": 10 * S, "MaxDelay": 60 * S}
    return with_group(ReschedulePolicy=policy | {"Attempts": attempts, "Interval": interval_s * S})


def _identity(**fields):
    return with_task(Identities=[{"Name": "x", **fields}])


def _secret(**fields):
    return with_task(Secrets=[{"Name": "s", "Provider": "nomad", "Path": "a", **fields}])


def _action(**fields):
    return with_task(Actions=[{"Name": "a", "Command": "c", **fields}])


VALID = {
    "action": _action(Name="a_b.c", Args=["x"]),
    "identity's signal": _identity(ChangeMode="signal", ChangeSignal="sighup"),
    "default identity's audience": with_task(Identity={"Audience": ["x"]}),
    "consul block": with_task(Consul={}),
    **{kind: job(Type=kind) for kind in ("service", "batch", "system", "sysbatch")},
    "blanks": job(Region="", Namespace="", NodePool="", Priority=0, Datacenters=[], Meta=None),
    "keys in lower case": {"id": "j", "taskgroups": [{"name": "g", "tasks": [task()]}]},
    "cores": with_task(Resources={"Cores": 2}),
    "memory": with_task(Resources={"MemoryMB": 64, "MemoryMaxMB": -1, "SecretsMB": 8}),
    "no copies": with_group(Count=0),
    "restart merged": job(
        group(task(RestartPolicy={"Attempts": 1}), task("u"), RestartPolicy={"Delay": S}),
        Type="batch",
    ),
    "short task interval": with_task(RestartPolicy={"Interval": S}),
    "update merged": job(group(Update={"Canary": 1}), Update={"MaxParallel": 3, "Stagger": S}),
    "update off": job(Update={"MaxParallel": 0}),
    "reschedule merged": job(
        group(ReschedulePolicy={"Delay": 9 * S}), Reschedule={"DelayFunction": "constant"}
    ),
    "reschedule off": with_group(ReschedulePolicy={"Attempts": 0, "Unlimited": False}),
    "constant fits": _rescheduled("constant", 3, 30),
    "exponential fits": _rescheduled("exponential", 5, 161),
    "fibonacci fits": _rescheduled("fibonacci", 6, 111),
    "migrate merged": job(group(Migrate={"MaxParallel": 2}), Migrate={"MinHealthyTime": S}),
    "logs off": with_task(LogConfig={"Disabled": True, "MaxFiles": 1}),
    "lifecycle": job(group(task(Leader=True), task("u", Lifecycle={"Hook": "prestart"}))),
    "stop": job(group(task(KillTimeout=0, ShutdownDelay=S), ShutdownDelay=S)),
    "config": with_task(Config={"args": ["a", 1.5], "m": [{"k": None}], "e": []}, Env={"A": ""}),
    "ports": with_group(Networks=ports([("a", 80)], ["b"])),
    "task ports": job(
        group(*(task(name, Resources={"Networks": ports(dynamic=[name])}) for name in "tu"))
    ),
    "posix class": _constrained("regexp", r"^[[:alpha:]]+\z"),
    "pessimistic version": _constrained("version", "~> 1.2, != 1.4"),
    "distinct hosts": _constrained("distinct_hosts", "true", left=""),
    "preferences": job(
        Affinities=[constraint("${meta.a}", "=", "b")], Spreads=[{"Attribute": "${meta.a}"}]
    ),
    "periodic": job(Type="batch", Periodic={"Spec": "0 * * * *"}),
    "parameterized": job(Type="batch", ParameterizedJob={}),
    "ui": job(UI={"Description": "d", "Links": [{"Label": "l", "URL": "u"}]}),
    "files": with_task(
        Templates=[{"DestPath": "local/a", "EmbeddedTmpl": "a"}],
        Artifacts=[{"GetterSource": "http://127.0.0.1/a", "GetterMode": "file"}],
    ),
    "service with a check": job(
        group(
            Networks=ports(dynamic=["a"]),
            Services=[
                {
                    "Provider": "nomad",
                    "PortLabel": "a",
                    "CheckRestart": {"Limit": 2},
                    "Checks": [{"Type": "tcp", "Interval": 5 * S, "Timeout": S}],
                }
            ],
        )
    ),
}

G = ("TaskGroups", 0)
T = (*G, "Tasks", 0)
_RIGHT = ("Constraints", 0, "RTarget")
_STATIC = (*G, "Networks", 0, "ReservedPorts")
_IDENTITY, _SECRET = (*T, "Identities", 0), (*T, "Secrets", 0)
_ATTEMPTS = (*G, "ReschedulePolicy", "Attempts")

# Each is the job, the path of its one mistake, and a part of the message.
INVALID = {
    "vault's mode": (
        with_task(Vault={"ChangeMode": "script"}),
        (*T, "Vault", "ChangeMode"),
        "noop",
    ),
    "identity's name": (_identity(Name="a b"), (*_IDENTITY, "Name"), "128 letters"),
    "blank audience": (_identity(Audience=[""]), (*_IDENTITY, "Audience"), "blank"),
    "identity's mode": (_identity(ChangeMode="x"), (*_IDENTITY, "ChangeMode"), "restart"),
    "idle signal": (_identity(ChangeSignal="SIGHUP"), (*_IDENTITY, "ChangeSignal"), "without"),
    "no signal": (_identity(ChangeMode="signal"), (*_IDENTITY, "ChangeSignal"), "name one"),
    "negative ttl": (_identity(TTL=-1), (*_IDENTITY, "TTL"), "at least"),
    "filepath alone": (_identity(Filepath="a"), (*_IDENTITY, "Filepath"), "file = true"),
    "default's ttl": (_identity(Name="default", TTL=S), (*T, "Identity", "TTL"), "name the"),
    "two defaults": (with_task(Identities=[{"Env": True}, {}]), (*_IDENTITY, "Name"), "two"),
    "service's audience": (
        with_group(Services=[{"Name": "s", "Identity": {}}]),
        (*G, "Services", 0, "Identity", "Audience"),
        "set aud",
    ),
    "secret's name": (_secret(Name="a-b"), (*_SECRET, "Name"), "underscores"),
    "secret's provider": (_secret(Provider=""), (*_SECRET, "Provider"), "set provider"),
    "secret's path": (_secret(Path=""), (*_SECRET, "Path"), "set path"),
    "secret's env": (_secret(Env={"a": "b"}), (*_SECRET, "Env"), "remove it"),
    "plugin's config": (_secret(Provider="x", Config={"a": 1}), (*_SECRET, "Config"), "use env"),
    "secret with no vault": (_secret(Provider="vault"), (*_SECRET, "Provider"), "add a vault"),
    "twin secrets": (
        with_task(Secrets=[{"Name": "s", "Provider": "nomad", "Path": "a"}] * 2),
        (*T, "Secrets", 1, "Name"),
        "rename",
    ),
    "action's name": (_action(Name="a b"), (*T, "Actions", 0, "Name"), "no spaces"),
    "action's command": (_action(Command=""), (*T, "Actions", 0, "Command"), "set command"),
    "twin actions": (
        with_task(Actions=[{"Name": "a", "Command": "c"}] * 2),
        (*T, "Actions", 1, "Name"),
        "rename",
    ),
    "scaling's type": (
        with_group(Scaling={"Max": 3, "Type": "x"}),
        (*G, "Scaling", "Type"),
        "horizontal",
    ),
    "scaling's min": (
        with_group(Scaling={"Min": -1, "Max": 3}, Count=0),
        (*G, "Scaling", "Min"),
        "0",
    ),
    "no id": (job(ID=None), ("ID",), "missing"),
    "space in id": (job(ID="a b"), ("ID",), "spaces"),
    "type": (job(Type="cron"), ("Type",), "'service' or 'batch'"),
    "priority": (job(Priority=101), ("Priority",), "from 1 to 100"),
    "blank datacenter": (job(Datacenters=[""]), ("Datacenters",), "blank"),
    "no groups": (job(TaskGroups=[]), ("TaskGroups",), "add a group"),
    "twin groups": (job(group(), group()), ("TaskGroups", 1, "Name"), "rename"),
    "no tasks": (with_group(Tasks=[]), (*G, "Tasks"), "add a task"),
    "twin tasks": (job(group(task(), task())), (*G, "Tasks", 1, "Name"), "rename"),
    "count": (with_group(Count=-1), (*G, "Count"), "at least 0"),
    "system count": (job(group(Count=2), Type="system"), (*G, "Count"), "from 0 to 1"),
    "count as text": (with_group(Count="2"), (*G, "Count"), "whole number, not '2'"),
    "count as fraction": (with_group(Count=1.9), (*G, "Count"), "whole number"),
    "count as bool": (with_group(Count=True), (*G, "Count"), "whole number"),
    "huge number": (with_task(KillTimeout=2**63), (*T, "KillTimeout"), "64 bits"),
    "bool as text": (with_task(Leader="false"), (*T, "Leader"), "true or false"),
    "list as text": (job(Datacenters="dc1"), ("Datacenters",), "a list"),
    "number in env": (with_task(Env={"A": 1}), (*T, "Env", "A"), "a string"),
    "no driver": (with_task(Driver=""), (*T, "Driver"), "missing"),
    "two leaders": (
        job(group(task(Leader=True), task("u", Leader=True))),
        (*G, "Tasks", 1, "Leader"),
        "keep one",
    ),
    "attribute": (_constrained("=", "a", "${a}"), ("Constraints", 0, "LTarget"), "attr.NAME"),
    "hook": (with_task(Lifecycle={"Hook": "early"}), (*T, "Lifecycle", "Hook"), "'prestart'"),
    "slash in task": (with_task(Name="../x"), (*T, "Name"), "slashes"),
    "NUL in task": (with_task(Name="a\0"), (*T, "Name"), "NUL"),
    "task named alloc": (with_task(Name="alloc"), (*T, "Name"), "another name"),
    "cpu and cores": (
        with_task(Resources={"CPU": 5, "Cores": 1}),
        (*T, "Resources", "CPU"),
        "both",
    ),
    "no cpu": (with_task(Resources={"CPU": 0}), (*T, "Resources", "CPU"), "at least 1"),
    "memory": (with_task(Resources={"MemoryMB": 9}), (*T, "Resources", "MemoryMB"), "least 10"),
    "memory max": (
        with_task(Resources={"MemoryMaxMB": 299}),
        (*T, "Resources", "MemoryMaxMB"),
        "memory_max = 299: make it at least 300",
    ),
    "secrets": (with_task(Resources={"SecretsMB": 301}), (*T, "Resources", "SecretsMB"), "300"),
    "logs fill disk": (with_task(LogConfig={"MaxFiles": 30}), (*T, "LogConfig"), "300 MB of"),
    "no logs": (with_task(LogConfig={"MaxFiles": 0}), (*T, "LogConfig", "MaxFiles"), "least 1"),
    "kill timeout": (with_task(KillTimeout=-1), (*T, "KillTimeout"), "at least 0s"),
    "long kill timeout": (with_task(KillTimeout=601 * S), (*T, "KillTimeout"), "10m0s"),
    "restarts overflow": (
        with_group(RestartPolicy={"Attempts": 3, "Interval": 44 * S}),
        (*G, "RestartPolicy", "Attempts"),
        "raise interval to 45s",
    ),
    "restart interval": (
        with_group(RestartPolicy={"Attempts": 0, "Interval": S}),
        (*G, "RestartPolicy", "Interval"),
        "at least 5s",
    ),
    "delay without attempts": (
        with_group(RestartPolicy={"Attempts": 0, "Mode": "delay"}),
        (*G, "RestartPolicy", "Mode"),
        "raise attempts",
    ),
    "limited and unlimited": (with_group(ReschedulePolicy={"Attempts": 1}), _ATTEMPTS, "false"),
    "constant overflows": (_rescheduled("constant", 3, 29), _ATTEMPTS, "30s"),
    "exponential overflows": (_rescheduled("exponential", 5, 159), _ATTEMPTS, "2m40s"),
    "batch update": (job(Type="batch", Update={"Canary": 1}), (*G, "Update"), "remove"),
    "batch migrate": (job(group(Migrate={}), Type="batch"), (*G, "Migrate"), "remove"),
    "cron": (_periodic(Specs=["@daily", "61 * * * *"]), ("Periodic", "Specs", 1), "its minute"),
    "no cron": (_periodic(), ("Periodic",), "set crons"),
    "cron and crons": (_periodic(Spec="@daily", Specs=["@daily"]), ("Periodic", "Spec"), "both"),
    "time zone": (_periodic(Spec="@daily", TimeZone="../x"), ("Periodic", "TimeZone"), "Paris"),
    "meta in both lists": (
        job(Type="batch", ParameterizedJob={"MetaRequired": ["a"], "MetaOptional": ["a"]}),
        ("ParameterizedJob", "MetaOptional"),
        "both required and optional",
    ),
    "payload outside": (
        with_task(DispatchPayload={"File": "../../../x"}),
        (*T, "DispatchPayload", "File"),
        "stays in the allocation",
    ),
    "periodic service": (job(Periodic={"Spec": "@daily"}), ("Periodic",), "batch"),
    "operator": (_constrained("regex", "a"), ("Constraints", 0, "Operand"), "mean 'regexp'"),
    "regexp": (_constrained("regexp", "("), _RIGHT, "RE2"),
    "lookahead": (_constrained("regexp", "(?=a)"), _RIGHT, "RE2"),
    "version": (_constrained("version", "new"), _RIGHT, ">= 1.2.0"),
    "pessimistic semver": (_constrained("semver", "~> 1.2"), _RIGHT, ">= 1.2.0"),
    "no value": (_constrained("=", ""), _RIGHT, "set a value"),
    "needless value": (_constrained("is_set", "a"), _RIGHT, "no value"),
    "distinct count": (_constrained("distinct_property", "0"), _RIGHT, "how many"),
    "no attribute": (_constrained("=", "a", ""), ("Constraints", 0, "LTarget"), "attribute"),
    "distinct in task": (
        with_task(Constraints=[constraint("", "distinct_hosts")]),
        (*T, "Constraints", 0, "Operand"),
        "move it",
    ),
    "port too high": (with_group(Networks=ports([("a", 65536)])), (*_STATIC, 0, "Value"), "65535"),
    "port twice": (
        with_group(Networks=ports([("a", 80), ("b", 80)])),
        (*_STATIC, 1, "Value"),
        "'a' has it",
    ),
    "label twice": (
        with_group(Networks=ports([("a", 80), ("a", 81)])),
        (*_STATIC, 1, "Label"),
        "of its own",
    ),
}

# Nomad takes these, and then never places the job, fails on the node, or ignores the mistake.
INVALID_ONLY_HERE = {
    "identity outside": (
        _identity(File=True, Filepath="../../a"),
        (*_IDENTITY, "Filepath"),
        "in the",
    ),
    "task's count": (
        with_task(ScalingPolicies=[{"Max": 5}]),
        (*T, "ScalingPolicies", 0, "Type"),
        "vertical_cpu",
    ),
    "no main task": (with_task(Lifecycle={"Hook": "prestart"}), (*T, "Lifecycle"), "no main"),
    "misspelt field": (with_task(KilSignal="SIGINT"), (*T, "KilSignal"), "mean 'KillSignal'"),
    "signal": (with_task(KillSignal="SIGTREM"), (*T, "KillSignal"), "mean 'SIGTERM'"),
    "task named dot": (with_task(Name="."), (*T, "Name"), "another name"),
    "task named dots": (with_task(Name=".."), (*T, "Name"), "another name"),
    "long task name": (with_task(Name="é" * 101), (*T, "Name"), "200 bytes"),
    "equals in env": (with_task(Env={"A=B": "c"}), (*T, "Env", "A=B"), '"="'),
    "NUL in env": (with_task(Env={"A": "\0"}), (*T, "Env", "A"), "NUL"),
    "NUL in meta": (job(Meta={"a": "\0"}), ("Meta", "a"), "NUL"),
    "long env": (with_task(Env={"A": "x" * 131070}), (*T, "Env", "A"), "shorten"),
    "surrogate": (with_task(Env={"A": "\ud800"}), (*T, "Env", "A"), "Unicode"),
    "many copies": (with_group(Count=10_001), (*G, "Count"), "10000"),
}
