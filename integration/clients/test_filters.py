"""A real Nomad server chooses the same jobs by each filter as corelet does."""

import pytest

from integration.cluster.harness import open_cluster
from integration.support.agent import ApiError
from tests.api.server.test_filters import CASES, JOBS, jobs_where


@pytest.mark.full
def test_nomad_agrees_with_each_case():
    def chosen(text):
        try:
            return " ".join(job["ID"] for job in cluster.api.get(f"/v1/{jobs_where(text)}"))
        except ApiError as error:
            return error.text

    with open_cluster() as cluster:
        for job in JOBS:
            (task,) = job["TaskGroups"][0]["Tasks"]
            task["Resources"]["CPU"] = 100
            cluster.api.call("PUT", "/v1/jobs", {"Job": job})
        found = {text: chosen(text) for text in CASES}
    assert {text: jobs for text, jobs in found.items() if jobs != CASES[text]} == {}
