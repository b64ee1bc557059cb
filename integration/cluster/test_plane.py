"""A corelet node under real Nomad servers."""

import pytest

from integration.agent import wait_until
from integration.cluster.harness import open_cluster


def job(name, script="sleep 3600", *, type="service", top="", group="", task=""):
    return f"""
    job "{name}" {{
      type = "{type}"
      {top}
      group "g" {{
        {group}
        task "t" {{
          driver = "raw_exec"
          config {{
            command = "/bin/sh"
            args    = ["-c", <<-END
              {script}
            END
            ]
          }}
          {task}
        }}
      }}
    }}"""


@pytest.fixture(scope="module")
def shared():
    with open_cluster() as cluster:
        cluster.add_node()
        yield cluster


def test_a_batch_runs_to_its_end(shared):
    alloc = shared.api.run(job("hello", "echo $NOMAD_ALLOC_NAME", type="batch"), "complete")
    assert wait_until(lambda: shared.api.logs(alloc["ID"], "t")) == "hello.g[0]\n"
