"""`corelet run`, `validate` and `plan`, which work on job files with no agent."""

from corelet.agent.run._job_files import check_job_files, explain
from corelet.agent.run._obstacles import forbidden_tasks, obstacles_to_servers_job
from corelet.agent.run._plan import plan_jobs
from corelet.agent.run._session import run_jobs
