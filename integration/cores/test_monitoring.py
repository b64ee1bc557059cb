"""The alerts and the dashboard in examples/monitoring, under promtool and against a real agent."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from integration.support.running import IDLE, job, task
from tests.support import require

EXAMPLES = Path(__file__).parents[2] / "examples/monitoring"
RULES = EXAMPLES / "cores.rules.yml"
PANELS = json.loads((EXAMPLES / "cores.dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]

# Each alert's series, with its values by the minute on a bad host and on a good one.
CASES = {
    "CoreletCoreHasIntruder": ('cpu_foreign_seconds_total{cpu="2",', "0+6x30", "0+2x30"),
    "CoreletCoreIsInterrupted": ('cpu_interrupt_seconds_total{cpu="2",', "0+15x30", "0+9x30"),
    "CoreletCoreIsStolen": ('cpu_steal_seconds_total{cpu="2",', "0+9x30", "0+3x30"),
    "CoreletOwnerWaitsForCpu": (
        'task_runqueue_wait_seconds_total{task="db",alloc_id="a",',
        "0+9x30",
        "0+3x30",
    ),
    "CoreletLendingKeepsStopping": ("cpu_reclaims_total{", "0+1x30", "0x15 1x15"),
    "CoreletAllocationWaitsForCores": ("cpu_waiting{", "1x30", "0x29 1"),
    "CoreletIsolationIsBestEffort": ('isolation{level="affinity",', "1x30", "0x30"),
    "CoreletCannotRepairCgroups": ("cpu_failed_repairs_total{", "0x25 1x5", "3x30"),
}
ON_BOTH = {
    'cpu_owner_info{cpu="2",task="db",alloc_id="a",': "1x30",
    'cpus{partition="reserve",': "1x30",
    'task_runqueue_wait_seconds_total{task="shared",alloc_id="b",': "0+50x30",
}


def promtool(*arguments):
    require(shutil.which("promtool"), "no promtool: `make test` installs it")
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_rules_and_the_dashboards_queries(tmp_path):
    queries = (query.replace("$__rate_interval", "1m") for query in QUERIES)
    rules = [{"record": f"panel:{number}", "expr": query} for number, query in enumerate(queries)]
    (panels := tmp_path / "panels").write_text(
        json.dumps({"groups": [{"name": "g", "rules": rules}]})
    )
    promtool("check", "rules", RULES, panels)


def test_each_alert_fires_for_the_bad_host_only(tmp_path):
    assert re.findall(r"alert: (\w+)", RULES.read_text()) == list(CASES)
    series = [*CASES.values(), *((start, both, both) for start, both in ON_BOTH.items())]
    firing = [{"labels": f'{{alertname="{name}",instance="bad"}}', "value": 1} for name in CASES]
    test = {
        "interval": "1m",
        "input_series": [
            {"series": f'corelet_{start}instance="{host}"}}', "values": values}
            for start, bad, good in series
            for host, values in (("bad", bad), ("good", good))
        ],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
                "eval_time": "30m",
                "exp_samples": firing,
            }
        ],
    }
    (file := tmp_path / "test").write_text(
        json.dumps({"rule_files": [str(RULES)], "tests": [test]})
    )
    promtool("test", "rules", file)


@pytest.fixture
def served(agent):
    """The names of each metric's labels, on a host with an owner."""
    agent.run(job("db", task("t", IDLE, body="resources { cores = 1 }"), type="service"))
    with agent.open("GET", "/v1/metrics?format=prometheus") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {sample.name: set(sample.labels) for family in families for sample in family.samples}


def test_every_metric_and_label_that_they_name_is_served(served):
    for text in *RULES.read_text().split("- alert:")[1:], *QUERIES:
        names = set(re.findall(r"\b(?:corelet|nomad)_\w+", text))
        assert names and names <= served.keys(), text
        lists = re.findall(r"(?:on|group_left) \((.*?)\)", text)
        labels = {*re.findall(r"\w+", " ".join(lists)), *re.findall(r'(\w+)=~?"', text)}
        assert labels <= {"instance"}.union(*(served[name] for name in names)), text
