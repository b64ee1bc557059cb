"""What one more service costs while many templates watch them all.

The figure is the cpu time of the agent and its helpers, the rendering process among them, less what
the same job takes while no template watches.
"""

import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks._agents import open_corelet, subject_of
from benchmarks._figures import Figure
from benchmarks._jobs import Task, quiet_task, running, until
from benchmarks._processes import BUSYBOX, MARK, agent_processes, cpu_seconds
from benchmarks._sizes import Sizes
from integration.support.agent import Agent

_TEMPLATES, _SERVICES, _SERVICES_PER_JOB = 50, 200, 20
_MOST_S = 0.21
_SETTLE_S = 0.5  # For the saves that follow the last file.
_DESTINATION = "local/services"
_LISTING = (
    "{{ range nomadServices }}{{ range nomadService .Name }}"
    "{{ .Name }} {{ .Address }}:{{ .Port }}\n{{ end }}{{ end }}"
)
_SHAPES = {
    "equal texts": _LISTING,
    "a text for each task": _LISTING + "# {{ env `NOMAD_ALLOC_ID` }}",
}


def templates(sizes: Sizes) -> Iterator[Figure]:
    rounds = max(sizes.runs // 2, 1)
    for shape, text in _SHAPES.items():
        with open_corelet() as agent:
            for number in range(_SERVICES // _SERVICES_PER_JOB):
                _offer(agent, f"base{number}", _SERVICES_PER_JOB)
            alone_s = statistics.median(_one_more_s(agent, f"alone{n}", []) for n in range(rounds))
            with running(agent.address, [_watcher(text)], count=_TEMPLATES) as job:
                job.wait("Running")
                files = [*agent.data_dir.glob(f"alloc/*/main/{_DESTINATION}")]
                assert len(files) == _TEMPLATES
                time.sleep(_SETTLE_S)
                cost_s = statistics.median(
                    _one_more_s(agent, f"more{n}", files) for n in range(rounds)
                )
        name = f"One more service, {shape}, s of cpu"
        yield Figure(name, cost_s - alone_s).under(_MOST_S)


def _watcher(text: str) -> Task:
    template = {
        "EmbeddedTmpl": text,
        "DestPath": _DESTINATION,
        "ChangeMode": "noop",
        "Wait": {"Min": 0},
    }
    return {**quiet_task("raw_exec"), "Templates": [template]}


def _offer(agent: Agent, name: str, count: int) -> None:
    """Run a job with the services NAME-0, NAME-1 and so on."""
    service = 'service {{\nname = "{}-{}"\nprovider = "nomad"\nport = "p"\n}}\n'
    agent.run(f"""job "{name}" {{
      group "g" {{
        network {{
          port "p" {{}}
        }}
        {"".join(service.format(name, number) for number in range(count))}
        task "main" {{
          driver = "raw_exec"
          config {{
            command = "{BUSYBOX}"
            args    = ["sh", "-c", "sleep 86400 & wait", "{MARK}"]
          }}
          resources {{
            cpu    = 10
            memory = 32
          }}
        }}
      }}
    }}""")


def _one_more_s(agent: Agent, name: str, files: Sequence[Path]) -> float:
    """The cpu time from the submission of a service until it is in all these files."""
    roots = subject_of(agent).pids
    before = cpu_seconds(agent_processes(roots))
    _offer(agent, name, 1)
    until(lambda: all(f"{name}-0 " in file.read_text() for file in files))
    time.sleep(_SETTLE_S)
    after = cpu_seconds(agent_processes(roots))
    return sum(used - before.get(pid, 0) for pid, used in after.items())
