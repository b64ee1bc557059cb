"""The same policies and requests go to a Nomad server and to a lone host."""

import pytest

from integration.cluster.harness import open_cluster
from integration.support.agent import ApiError, open_agent
from integration.support.running import IDLE, job, task
from tests.acl.test_policy import RULES
from tests.api.route_rules import GRANTS, expected

pytestmark = pytest.mark.full

WEB = job("web", task("t", IDLE), type="service", group="scaling { max = 2 }")
_ABOUT_WEB = {"JobID": "web", "JobVersion": 9}
# Each is allowed or refused as a real one would be, and changes nothing that a later one needs.
WRITES = {
    "PUT jobs": lambda site: {"Job": site.job},
    "PUT job/web/plan": lambda site: {"Job": site.job},
    "PUT validate/job": lambda site: {"Job": site.job},
    "PUT jobs/parse": lambda _: {"JobHCL": WEB},
    "PUT job/web/evaluate": lambda _: {"JobID": "web"},
    "PUT job/web/revert": lambda _: _ABOUT_WEB,
    "PUT job/web/stable": lambda _: _ABOUT_WEB,
    "PUT job/web/dispatch": lambda _: {"JobID": "web"},
    "PUT job/web/periodic/force": lambda _: {},
    "PUT job/web/scale": lambda _: {"Target": {"Group": "none"}, "Count": 1},
    "PUT deployment/pause/{deployment}": lambda site: {"DeploymentID": site.ids["deployment"]},
    "PUT deployment/promote/{deployment}": lambda site: {
        "DeploymentID": site.ids["deployment"],
        "Groups": ["none"],
    },
    "PUT var/new": lambda _: {"Items": {"a": "b"}},
    "PUT namespace/new": lambda _: {"Name": "new"},
    "PUT acl/token": lambda _: {"Type": "client", "Policies": ["none"]},
    "PUT job/web/versions/v/tag": lambda _: {"Version": 9},
    "PUT node/pool/new": lambda _: {"Name": "new"},
    "PUT node/{node}/eligibility": lambda _: {"Eligibility": "eligible"},
    "DELETE node/pool/none": lambda _: None,
    "DELETE var/none": lambda _: None,
    "DELETE job/none": lambda _: None,
    "DELETE job/none?purge=true": lambda _: None,
    "DELETE service/none/none": lambda _: None,
}
# Streams, corelet's own, and routes whose answer depends on whose record is asked for.
LEFT_OUT = (
    "/",
    "corelet/",
    "event/",
    "metrics",
    "client/",
    "acl/",
    "agent/monitor",
    "operator/snap",
)
# Nomad refuses nobody here: it gives an empty list or a 404, where corelet says what is lacking.
NEVER_REFUSED = {"GET vars", "GET allocation/:id", "GET job/:id/submission"}


class Site:
    def __init__(self, api):
        self.api = api
        alloc = api.run(WEB)
        self.job = api.call("PUT", "/v1/jobs/parse", {"JobHCL": WEB, "Canonicalize": True})
        self.ids = {"allocation": alloc["ID"], "evaluation": alloc["EvalID"], "job": "web"}
        self.ids |= {"deployment": alloc["DeploymentID"], "node": alloc["NodeID"]}
        self.ids["scaling"] = api.get("/v1/scaling/policies")[0]["ID"]
        self.tokens = {
            name: self._token(name, rules)
            for name, rules in GRANTS.items()
            if "metrics" not in name
        }

    def _token(self, name, rules):
        self.api.call("PUT", f"/v1/acl/policy/{name}", {"Name": name, "Rules": rules})
        fields = {"Type": "client", "Policies": [name]}
        return self.api.call("PUT", "/v1/acl/token", fields)["SecretID"]

    def allowed(self, request):
        method, path = request.split()
        body = WRITES[request](self) if request in WRITES else None
        path = path.replace("pool/:id", "pool/default")
        path = path.replace(":id", self.ids.get(path.split("/")[0], "default"))
        names = set()
        for name, token in self.tokens.items():
            try:
                url = f"/v1/{path.format(**self.ids)}"
                self.api.open(method, url, body, {"X-Nomad-Token": token}).close()
            except ApiError as error:
                if "Permission denied" in error.text:
                    continue
            names.add(name)
        return names

    def parsed(self, rules):
        self.api.call("PUT", "/v1/acl/policy/p", {"Name": "p", "Rules": rules})
        return _plain(self.api.get("/v1/acl/policy/p")["RulesJSON"])


def _plain(value):
    if isinstance(value, dict):
        kept = {
            key: one for key, one in value.items() if one and key not in ("ExtraKeysHCL", "Raw")
        }
        return {
            key: set(one) if key == "Capabilities" else _plain(one) for key, one in kept.items()
        }
    return [_plain(one) for one in value] if isinstance(value, list) else value


@pytest.fixture(scope="module")
def sites():
    with open_cluster(acl=True) as cluster, open_agent(start=False) as agent:
        cluster.add_node()
        agent.start()
        yield Site(cluster.api), Site(agent)


def test_the_same_tokens_are_let_through(sites):
    reads = (
        f"GET {path}"
        for method, path in expected()
        if method == "GET" and not path.startswith(LEFT_OUT)
    )
    nomad, ours = sites
    differences = {}
    for request in {*reads, *WRITES} - NEVER_REFUSED:
        theirs, own = nomad.allowed(request), ours.allowed(request)
        if theirs != own:
            differences[request] = {"only Nomad": theirs - own, "only corelet": own - theirs}
    assert not differences, "\n".join(f"{key}: {one}" for key, one in differences.items())


@pytest.mark.parametrize(
    "rules",
    [
        RULES,
        'namespace "*" { policy = "write" }',
        'namespace "a" { policy = "scale" }',
        'namespace "a" { policy = "deny" }\nhost_volume "v*" { policy = "write" }',
        'node_pool "*" { policy = "write" }\noperator { policy = "write" }',
        'operator { policy = "read" }\nplugin { policy = "list" }',
        '{"namespace": {"a": {"policy": "read"}}, "agent": {"policy": "read"}}',
    ],
)
def test_rules_are_spelt_out_alike(sites, rules):
    nomad, ours = sites
    assert ours.parsed(rules) == nomad.parsed(rules)
