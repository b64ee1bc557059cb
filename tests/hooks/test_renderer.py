import os

import pytest

from corelet.hooks import Renderer
from corelet.hooks._env_file import parse_env_file
from corelet.hooks._renderer import RenderError
from corelet.model import Template

DOUBLING = '{{ $x := "x" }}{{ range loop 60 }}{{ $x = print $x $x }}{{ end }}'
SPINNING = "{{ range loop 100000 }}{{ $_ := sprig_until 100000 }}{{ end }}"


async def test_a_runaway_is_stopped_in_another_process_and_the_next_is_rendered(nursery):
    renderer = Renderer()
    nursery.start_soon(renderer.serve)

    async def render(source):
        return await renderer.render(Template(), source, lambda query: f"<{query[1]}\udcff>")

    assert (await render("plain"), renderer.pids) == ("plain", ())
    with pytest.raises(RenderError, match="too much memory"):
        await render(DOUBLING)
    [pid] = renderer.pids
    with pytest.raises(RenderError, match="takes too long"):
        await render(SPINNING)
    assert await render('{{ env "A" }}') == "<A\udcff>"
    assert not os.path.exists(f"/proc/{pid}")


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("A=b c  # why", "b c"),
        ("  export A = b\r", "b"),
        ('A="x\\n\\"y\\" # \\u00e9 "', 'x\n"y" # é '),
        ("A='\\n$B' \"c\"d", "\\n$B cd"),
        ("A=", ""),
        ("A=b=c", "b=c"),
    ],
)
def test_environment_lines(line, value):
    assert parse_env_file(f"# first\n\n{line}") == {"A": value}


@pytest.mark.parametrize("line", ["hunter2", "1A=hunter2", 'A="hunter2', 'A="\\hunter2"', "A=\0"])
def test_a_bad_line_is_named_and_not_shown(line):
    with pytest.raises(ValueError, match=r"^line 2: (?!.*hunter2)"):
        parse_env_file(f"A=b\n{line}")
