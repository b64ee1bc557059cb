"""What a real agent loads. Every module stays in its memory, and delays each of its starts."""

import re

from corelet.jobspec import parse_job
from integration.support.agent import open_agent
from integration.support.running import IDLE, job, task

UNUSED = {
    *("cryptography", "docker", "google.protobuf", "gotpl", "httpx", "jwt", "msgpack"),
    *("prometheus_client", "pygments", "pyroute2", "re2", "requests", "rich", "yaml"),
    *("asyncio", "cronsim", "gzip", "http.client", "idna", "tarfile", "wsproto", "zoneinfo"),
    *("_hashlib", "_ssl"),  # Each brings OpenSSL.
    *("corelet.agent.doctor", "corelet.agent.run", "corelet.jobspec.reader"),
    *("corelet.cluster", "corelet.consul", "corelet.vault"),
}


def loaded_by(agent):
    return set(re.findall(r"^import '([\w.]+)'", agent.log, re.MULTILINE))


def test_an_agent_loads_only_what_its_jobs_use():
    text = job("plain", task("main", IDLE, driver="exec"))
    with open_agent(env={"PYTHONVERBOSE": "1"}) as agent:
        agent.wait_driver("docker", healthy=False)
        agent.call("PUT", "/v1/jobs", {"Job": parse_job(text, filename="plain.hcl").runnable})
        agent.wait_alloc("plain")
        assert loaded_by(agent) & UNUSED == set()
        agent.submit(text)
        assert "corelet.jobspec.reader" in loaded_by(agent)
