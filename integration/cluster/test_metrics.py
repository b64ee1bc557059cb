"""Metrics beside those of Nomad's client and server, and under a real Prometheus."""

import json
import re
import shutil
import subprocess
import urllib.parse

import pytest
from prometheus_client.parser import text_string_to_metric_families

from integration.cluster.harness import answers, open_cluster
from integration.support.agent import Api, ApiError, open_agent, wait_until
from integration.support.running import IDLE, job, task
from tests.support import require

TELEMETRY = """telemetry {
  collection_interval        = "1s"
  prometheus_metrics         = true
  publish_allocation_metrics = true
  publish_node_metrics       = true
}"""
COMPARED = re.compile(
    r"nomad_client_(host|allocated|unallocated|allocations|allocs|tasks|uptime)"
    r"|nomad_nomad_(job_summary|job_status|blocked_evals)_"
)
V1_ONLY = {f"nomad_client_allocs_memory_kernel_{name}" for name in ("usage", "max_usage")}
SIZED = "resources {\ncpu = 100\nmemory = 64\n}"
JOBS = (
    job("web", task("t", IDLE, driver="exec", body=SIZED), type="service"),
    job("big", task("t", IDLE, body="resources {\ncpu = 70\nmemory = 9000000\n}")),
)


def scrape(*members):
    samples = []
    for member in members:
        with member.open("GET", "/v1/metrics?format=prometheus") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        # The parser adds "_total" to a counter's samples, so take the family's name.
        for family in families:
            samples += [sample._replace(name=family.name) for sample in family.samples]
    return [sample for sample in samples if COMPARED.match(sample.name)]


def value(samples, name):
    return max((sample.value for sample in samples if sample.name == name), default=None)


SAME = {
    "nomad_client_allocated_cpu": 100,
    "nomad_client_allocated_memory": 64,
    "nomad_client_allocated_disk": 300,
    "nomad_client_allocations_running": 1,
    "nomad_client_allocs_cpu_allocated": 100,
    "nomad_client_allocs_memory_allocated": 64 << 20,
    "nomad_client_allocs_running": 1,
    "nomad_nomad_job_summary_queued": 1,
    "nomad_nomad_job_summary_running": 1,
    "nomad_nomad_job_status_pending": 1,
    "nomad_nomad_blocked_evals_total_blocked": 1,
    "nomad_nomad_blocked_evals_job_memory": 9000000,
}


def settled(api, *members):
    for text in JOBS:
        api.submit(text)

    def find():
        samples = scrape(*members)
        return {name: value(samples, name) for name in SAME} == SAME and samples

    return wait_until(find, "the metrics to settle")


def test_the_names_labels_and_units_are_nomads(agent):
    with open_cluster(server_config=TELEMETRY) as cluster:
        theirs = settled(cluster.api, cluster.api, cluster.add_stock_client(config=TELEMETRY))
    ours = settled(agent, agent)

    def shapes(samples):
        return {(sample.name, *sorted(sample.labels)) for sample in samples}

    assert {shape[0] for shape in shapes(theirs) - shapes(ours)} <= V1_ONLY
    for name in ("nomad_client_host_memory_total", "nomad_client_host_disk_size"):
        assert value(ours, name) == pytest.approx(value(theirs, name))  # Theirs are float32.
    gauges = {gauge["Name"]: gauge for gauge in agent.get("/v1/metrics")["Gauges"]}
    assert gauges["nomad.client.allocated.memory"]["Value"] == 64


def test_prometheus_scrapes_with_a_token_that_can_do_nothing_else(tmp_path):
    require(shutil.which("prometheus"), "no prometheus: see scripts/install-test-tools")
    with open_agent(config=f"acl {{ enabled = true }}\n{TELEMETRY}") as agent:
        assert "Give the scraper a token" in agent.log
        with pytest.raises(ApiError, match=r"HTTP 40[13]"):
            agent.get("/v1/metrics")
        agent.headers["X-Nomad-Token"] = agent.token
        agent.run(JOBS[0])
        policy = {"Name": "metrics", "Rules": 'metrics { policy = "read" }'}
        agent.call("PUT", "/v1/acl/policy/metrics", policy)
        token = agent.call("PUT", "/v1/acl/token", {"Type": "client", "Policies": ["metrics"]})
        for path in ("nodes", "job/web", "agent/self", "client/stats", "corelet/cores"):
            with pytest.raises(ApiError, match="HTTP 403"):
                agent.call("GET", f"/v1/{path}", headers={"X-Nomad-Token": token["SecretID"]})

        target = {
            "job_name": "corelet",
            "scrape_interval": "1s",
            "metrics_path": "/v1/metrics",
            "authorization": {"credentials": token["SecretID"]},
            "static_configs": [{"targets": [f"127.0.0.1:{agent.port}"]}],
        }
        (config := tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [target]}))
        server, query = Api(), urllib.parse.quote("nomad_client_allocs_memory_allocated{task='t'}")
        command = ["prometheus", f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data"]

        def ask():
            return server.get(f"/api/v1/query?query={query}")["data"]["result"]

        with subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{server.port}"]) as run:
            try:
                (series,) = wait_until(lambda: answers(ask), "the first scrape")
            finally:
                run.kill()
        assert series["value"][1] == str(64 << 20)
