"""Who may call each route. A route that is added needs its row here.

A row is the grants of which any one is enough, and the routes, under /v1. A grant is a capability
in the namespace, or is named in `GRANTS`. "anyone" needs no token, and "valid" any token at all.
With "in-body" the namespace is in the body, so the handler checks it and the table cannot.
"""

from corelet.acl import NAMESPACE_CAPABILITIES

NODE_READ, AGENT_READ = "node-read node-write", "agent-read agent-write"
ROWS = {
    "anyone": "GET agent/health /.well-known/jwks.json /ui client/allocation/:id/snapshot",
    "valid": """
        GET regions status/leader status/peers namespaces node/pools
            acl/policies acl/policy/self acl/policy/:id acl/roles acl/role/:id acl/role/name/:id
            acl/token/self acl/token/:id
        PUT search""",
    "management": """
        GET acl/tokens
        PUT namespace namespace/:id system/gc operator/snapshot
            acl/bootstrap acl/policy/:id acl/role acl/role/:id acl/token acl/token/:id
        DELETE namespace/:id acl/policy/:id acl/role/:id acl/token/:id""",
    " ".join(NAMESPACE_CAPABILITIES): "GET namespace/:id",
    "list-jobs": "GET jobs",
    "read-job": """
        GET job/:id job/:id/summary job/:id/versions job/:id/submission job/:id/allocations
            job/:id/evaluations job/:id/deployment job/:id/deployments job/:id/actions
            job/:id/services allocations allocation/:id allocation/:id/services
            evaluations evaluation/:id evaluation/:id/allocations
            deployments deployment/:id deployment/allocations/:id
            client/allocation/:id/stats client/allocation/:id/checks""",
    "read-job workload": "GET services service/:id",
    f"read-job workload {NODE_READ}": "GET event/stream",
    f"read-job {NODE_READ}": "GET corelet/overview corelet/overview/usage",
    "read-job read-job-scaling": "GET job/:id/scale",
    "read-job in-body": "PUT validate/job",
    "submit-job register-job in-body": "PUT jobs job/:id",
    "submit-job plan-job in-body": "PUT job/:id/plan",
    "submit-job parse-job": "PUT jobs/parse",
    "submit-job scale-job": "PUT job/:id/scale",
    "submit-job evaluate-job": "PUT job/:id/evaluate",
    "submit-job revert-job": "PUT job/:id/revert",
    "submit-job stable-job": "PUT job/:id/stable",
    "submit-job dispatch-job force-periodic-job": "PUT job/:id/periodic/force",
    "submit-job deregister-job purge-job": "DELETE job/:id",
    "submit-job promote-deployment": "PUT deployment/promote/:id",
    "submit-job fail-deployment": "PUT deployment/fail/:id",
    "submit-job pause-deployment": "PUT deployment/pause/:id",
    "submit-job set-alloc-health-deployment": "PUT deployment/allocation-health/:id",
    "submit-job delete-service-registration": "DELETE service/:id/:instance",
    "dispatch-job": "PUT job/:id/dispatch",
    "alloc-lifecycle": """
        PUT allocation/:id/stop client/allocation/:id/signal client/allocation/:id/restart""",
    "alloc-exec": "GET client/allocation/:id/exec WEBSOCKET client/allocation/:id/exec",
    "alloc-exec in-body": "WEBSOCKET job/:id/action",
    "submit-job tag-job-version": """
        PUT job/:id/versions/:name/tag DELETE job/:id/versions/:name/tag""",
    "list-scaling-policies": "GET scaling/policies",
    "read-scaling-policy in-body": "GET scaling/policy/:id",
    "pool-read": "GET node/pool/:id node/pool/:id/nodes node/pool/:id/jobs",
    "pool-write": "PUT node/pools node/pool/:id",
    "pool-delete": "DELETE node/pool/:id",
    "node-write": "PUT node/:id/drain node/:id/eligibility client/metadata",
    "read-logs read-fs": "GET client/fs/logs/:id",
    "read-fs": """
        GET client/fs/ls/:id client/fs/stat/:id client/fs/cat/:id client/fs/readat/:id
            client/fs/stream/:id""",
    "variable-list variable-read workload": "GET vars",
    "variable-read": "GET var/:id",
    "variable-write in-body": "PUT var/:id",
    "variable-destroy": "DELETE var/:id",
    NODE_READ: """
        GET nodes node/:id node/:id/allocations agent/members client/stats client/metadata
            corelet/cores corelet/cores/why corelet/cores/noise
            corelet/cores/verify corelet/allocations""",
    AGENT_READ: "GET agent/self agent/monitor",
    f"metrics-read {NODE_READ}": "GET metrics",
    "operator-read operator-write": "GET operator/scheduler/configuration",
    "snapshot-save operator-write": "GET operator/snapshot",
    "operator-write": "PUT operator/scheduler/configuration",
}


def in_namespace(name, capabilities, on_variables=()):
    def listed(names):
        return "capabilities = [" + ", ".join(f'"{name}"' for name in names) + "]"

    variables = f'variables {{ path "*" {{ {listed(on_variables)} }} }}' if on_variables else ""
    return f'namespace "{name}" {{ {listed(capabilities)} {variables} }}'


_ON_VARIABLES = ("list", "read", "write", "destroy")
# The rules of a token for each grant.
GRANTS = {
    **{name: in_namespace("default", [name]) for name in NAMESPACE_CAPABILITIES},
    **{f"variable-{name}": in_namespace("default", [], [name]) for name in _ON_VARIABLES},
    **{
        f"{block}-{level}": f'{block} {{ policy = "{level}" }}'
        for block in ("node", "agent", "operator", "quota", "plugin")
        for level in ("read", "write")
    },
    **{
        f"pool-{name}": f'node_pool "*" {{ capabilities = ["{name}"] }}'
        for name in ("read", "write", "delete")
    },
    "snapshot-save": 'operator { capabilities = ["snapshot-save"] }',
    "metrics-read": 'metrics { policy = "read" }',
    "elsewhere": in_namespace("other", NAMESPACE_CAPABILITIES, _ON_VARIABLES),
    "denied": in_namespace("default", [*NAMESPACE_CAPABILITIES, "deny"], [*_ON_VARIABLES, "deny"]),
}


def expected():
    """Gives the names of the callers that get through, by method and path."""
    table = {}
    for grants, routes in ROWS.items():
        callers = {*grants.replace("in-body", "elsewhere").split(), "management"}
        if callers & {"anyone", "valid"}:
            callers = {*GRANTS, "workload", "management"}
            callers |= {"none", "unknown"} if grants == "anyone" else set()
        for word in routes.split():
            if word.isupper():
                method = word
            else:
                assert table.setdefault((method, word), callers) is callers, (
                    f"{word} is there twice"
                )
    return table
