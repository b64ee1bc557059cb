"""Prints the cpu time that one more service costs, while 50 templates watch 200 services.

Run it as root: `python -m benchmarks.templates`. The time is the agent's and its rendering
process's, less what the same job costs while no template watches.
"""

import functools
import statistics
import time
from pathlib import Path

from integration.support.agent import Agent, open_agent, wait_until

TEMPLATES, SERVICES, ROUNDS = 50, 200, 5
EVERY = (
    "{{ range nomadServices }}{{ range nomadService .Name }}"
    "{{ .Name }} {{ .Address }}:{{ .Port }}\\n{{ end }}{{ end }}"
)
SHAPES = {"equal texts": EVERY, "a text for each task": EVERY + "# {{ env `NOMAD_ALLOC_ID` }}"}


def _job(name: str, count: int, in_group: str = "", in_task: str = "") -> str:
    return f"""job "{name}" {{
      group "g" {{
        count = {count}
        {in_group}
        task "t" {{
          driver = "raw_exec"
          config {{
            command = "/bin/sleep"
            args    = ["3600"]
          }}
          resources {{
            cpu    = 1
            memory = 10
          }}
          {in_task}
        }}
      }}
    }}"""


def _offering(name: str, count: int) -> str:
    block = 'service {{\nname = "{}-{}"\nprovider = "nomad"\nport = "p"\n}}\n'
    services = "".join(block.format(name, number) for number in range(count))
    return _job(name, 1, 'network {\nport "p" {}\n}\n' + services)


def _cpu_s(agent: Agent) -> float:
    """Add up the threads of the agent and of its children."""
    assert agent.process is not None
    own = Path(f"/proc/{agent.process.pid}")
    children = [pid for file in own.glob("task/*/children") for pid in file.read_text().split()]
    processes = [own, *(Path("/proc", pid) for pid in children)]
    files = [file for process in processes for file in process.glob("task/*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def _cost_s(agent: Agent, name: str, watchers: int) -> float:
    def is_everywhere(text: str) -> bool:
        files = agent.data_dir.glob("alloc/*/t/local/out")
        return sum(text in file.read_text() for file in files) == watchers

    costs = []
    for number in range(ROUNDS):
        before = _cpu_s(agent)
        agent.run(_offering(job := f"{name}{number}", 1))
        wait_until(functools.partial(is_everywhere, f"{job}-0 "))
        time.sleep(0.5)
        costs.append(_cpu_s(agent) - before)
    return statistics.median(costs)


def main() -> None:
    for shape, data in SHAPES.items():
        with open_agent(config="client { disk_total_mb = 100000 }") as agent:
            for number in range(SERVICES // 20):
                agent.run(_offering(f"base{number}", 20))
            alone_s = _cost_s(agent, "alone", 0)
            options = 'destination = "local/out"\nchange_mode = "noop"\nwait { min = "0s" }'
            template = f'template {{\ndata = "{data}"\n{options}\n}}'
            agent.submit(_job("watchers", TEMPLATES, in_task=template))
            print(f"{shape}: {_cost_s(agent, 'more', TEMPLATES) - alone_s:.2f} s of cpu")


if __name__ == "__main__":
    main()
