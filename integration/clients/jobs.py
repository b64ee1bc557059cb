"""The jobs on which real clients try their calls."""

import re

from integration.support.running import IDLE, job, task
from tests.support import REPOSITORY

_SMALL = "resources {\ncpu = 20\nmemory = 20\n}"
_ACTION = 'action "greet" {\ncommand = "/bin/echo"\nargs = ["from an action"]\n}'


def web(version=0):
    """A service with one canary, whose deployments wait for whoever promotes or fails them."""
    script = f"echo version {version}; trap true USR1; {IDLE}"
    group = """
      scaling {
        min = 1
        max = 3
      }
      update {
        canary           = 1
        min_healthy_time = "1ms"
      }
      service {
        name     = "web"
        provider = "nomad"
      }"""
    return job("web", task("t", script, body=f"{_SMALL}\n{_ACTION}"), type="service", group=group)


def _parent(name, block):
    return job(name, task("t", "true", body=_SMALL)).replace(
        'type = "batch"', f'type = "batch"\n{block}'
    )


CRON = _parent("cron", 'periodic {\ncrons = ["0 0 1 1 *"]\n}')
WORKER = _parent("worker", 'parameterized {\npayload = "optional"\n}')


def running_alloc(agent):
    """The id of an allocation of `web` that runs, and is meant to."""
    wanted = [one for one in agent.allocs("web") if one["DesiredStatus"] == "run"]
    return next((one["ID"] for one in wanted if one["ClientStatus"] == "running"), None)


def awaiting_promotion(agent):
    """The id of the deployment of `web`, once its canary is healthy."""
    deployment = agent.get("/v1/job/web/deployment")
    group = deployment["TaskGroups"]["g"]
    is_ready = group["DesiredCanaries"] and group["HealthyAllocs"] and not group["Promoted"]
    return is_ready and deployment["Status"] in ("running", "paused") and deployment["ID"]


def is_settled(agent):
    return agent.get("/v1/job/web/deployment")["Status"] != "running"


def listed_in_the_manual(heading):
    """The patterns in the tables under that heading of docs/api.md."""
    page = (REPOSITORY / "docs/api.md").read_text()
    section = re.split(r"\n#+ ", page.split(f" {heading}\n")[1])[0]
    cells = re.findall(r"^\|(.*?)\|", section, re.M)
    return [pattern for cell in cells for pattern in re.findall("`(.+?)`", cell)]
