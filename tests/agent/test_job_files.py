"""The checks that `corelet run` and `corelet plan` share."""

import pytest

from corelet.agent import ClientConfig
from corelet.agent.run import check_job_files, plan_jobs
from corelet.jobspec import JobFileError

JOB = """
job "one" {
  task "main" {
    driver = "raw_exec"
    config { command = "true" }
  }
}
"""


def test_a_plan_refuses_the_same_job_twice(tmp_path):
    (path := tmp_path / "one.nomad.hcl").write_text(JOB)
    config = ClientConfig().for_one_user()
    checked = check_job_files([path, path], config, variables={}, var_files=())
    with pytest.raises(JobFileError, match="cannot plan two jobs named 'one'"):
        plan_jobs(checked, config, preempting=frozenset(), sysroot=None)
