"""The command that writes a first job file."""

from pathlib import Path

from corelet.cli._flags import UsageError, argument, flag, option
from corelet.cli._format import CliError, say
from corelet.cli.client._api import Api
from corelet.cli.client._command import client_command

_TEMPLATES = "nomad/job-templates/"
_EXAMPLE = """\
# Run this with `corelet job run`, and see who has which cpu with `corelet cores`.
job "example" {
  # A group's tasks are placed together, `count` times.
  group "web" {
    count = 1

    # The task gets a free port, as NOMAD_PORT_http.
    network {
      port "http" {}
    }

    # An update goes on only once this check passes.
    service {
      name     = "example"
      provider = "nomad"
      port     = "http"

      check {
        type     = "http"
        path     = "/"
        interval = "5s"
        timeout  = "2s"
      }
    }

    task "server" {
      # exec runs one of the host's programs in a sandbox. For an image, use docker.
      driver = "exec"

      config {
        command = "/usr/bin/python3"
        args = [
          "-m", "http.server", "${NOMAD_PORT_http}",
          "--bind", "${NOMAD_IP_http}", "--directory", "${NOMAD_TASK_DIR}",
        ]
      }

      # The file is written before the task starts.
      template {
        destination = "local/index.html"
        data        = "Hello from {{ env \\"NOMAD_ALLOC_NAME\\" }}\\n"
      }

      # `cores` gives the task cpus of its own. To share them, write `cpu = 100`, in MHz.
      resources {
        cores  = 1
        memory = 64
      }
    }
  }
}
"""


@client_command(unsupported="connect")
@argument("file", metavar="[FILE]", required=False, read=Path, default=Path("example.nomad.hcl"))
@flag("short", help="Leave out the comments.")
@option("template", metavar="NAME", help=f"Write the variable {_TEMPLATES}NAME instead.")
@flag("list-templates", help="List those variables, and write nothing.")
def init(api: Api, file: Path, short: bool, template: str | None, list_templates: bool) -> None:
    """Write an example job to FILE, or to example.nomad.hcl. It replaces no file."""
    if short + bool(template) + list_templates > 1:
        raise UsageError("Give only one of -short, -template and -list-templates.")
    if list_templates:
        names = [
            found["Path"].removeprefix(_TEMPLATES) for found in api.get("vars", prefix=_TEMPLATES)
        ]
        say("\n".join(names) or f"There are no variables under {_TEMPLATES}.")
        return
    lines = _EXAMPLE.splitlines(keepends=True)
    text = "".join(line for line in lines if not (short and line.lstrip().startswith("#")))
    if template:
        items = (api.get_if_any(f"var/{_TEMPLATES}{template}") or {}).get("Items") or {}
        if not (text := items.get("template", "")):
            raise CliError(
                f"cannot find the template {template!r}. Save it as the item `template` of the "
                f"variable {_TEMPLATES}{template}."
            )
    try:
        with file.open("x", encoding="utf-8") as output:
            output.write(text)
    except OSError as error:
        raise CliError(f"cannot write {file}: {error.strerror}. Name another file.") from None
    say(f"Wrote {file}.")
