import contextlib
import os

import pytest
import structlog.testing
import trio

from corelet.gotemplate import Answer, FunctionPolicy
from corelet.hooks import Renderer
from corelet.hooks.templates import _renderer
from corelet.hooks.templates._env_file import parse_env_file
from corelet.hooks.templates._renderer import RenderError
from corelet.model import Template

DOUBLING = '{{ $x := "x" }}{{ range loop 60 }}{{ $x = print $x $x }}{{ end }}'
SPINNING = "{{ range loop 100000 }}{{ $_ := sprig_until 100000 }}{{ end }}"


async def test_a_runaway_is_stopped_in_another_process_and_the_next_is_rendered(nursery):
    renderer = Renderer()
    nursery.start_soon(renderer.serve)

    async def render(source):
        return await renderer.render(
            Template(), source, lambda query: Answer.of(f"<{query[1]}\udcff>")
        )

    assert (await render("plain"), renderer.pids) == ("plain", ())
    with pytest.raises(RenderError, match="too much memory"):
        await render(DOUBLING)
    [pid] = renderer.pids
    with pytest.raises(RenderError, match="takes too long"):
        await render(SPINNING)
    assert await render('{{ env "A" }}') == "<A\udcff>"
    assert not os.path.exists(f"/proc/{pid}")


async def test_a_fault_fails_one_rendering_and_shows_no_secret(nursery):
    def planted(query):
        raise LookupError("hunter2")

    renderer = Renderer()
    nursery.start_soon(renderer.serve)
    with structlog.testing.capture_logs() as logs, pytest.raises(RenderError) as raised:
        await renderer.render(Template(), '{{ env "A" }}', planted)
    assert "internal error: LookupError" in str(raised.value)
    assert [entry["error"] for entry in logs] == ["LookupError"]
    assert "hunter2" not in f"{raised.value} {logs}"

    def unset(query):
        asked.append(query)
        return Answer.of(None)

    asked = []
    loop = '{{ range loop 100 }}{{ envOrDefault "A" "x" }}{{ end }}'
    for _ in range(2):
        assert await renderer.render(Template(), loop, unset) == "x" * 100
    assert asked == [("env", "A")] * 3  # The first rendering asks once, and is checked once.


async def test_a_result_is_reused_only_for_the_same_answers(nursery, monkeypatch):
    renderer, converse, renderings = Renderer(), _renderer._converse, []
    nursery.start_soon(renderer.serve)

    async def counted(process, request):
        renderings.append(request)
        return await converse(process, request)

    async def render(source, known=(), **values):
        asked, before = set(), len(renderings)

        def look_up(query):
            asked.add(query[1])
            return Answer.of(values[query[1]])

        answers = {("env", name): Answer.of(values[name]) for name in known}
        text = await renderer.render(Template(), source, look_up, known=answers)
        return text, "".join(sorted(asked)), len(renderings) - before

    monkeypatch.setattr(_renderer, "_converse", counted)
    either = '{{ if env "A" }}{{ env "B" }}{{ else }}{{ env "C" }}{{ end }}'
    assert await render(either, A="y", B="b") == ("b", "AB", 1)
    assert await render(either, A="y", B="b") == ("b", "AB", 0)
    assert await render(either, known="ABC", A="", B="b", C="c") == ("c", "AC", 1)
    assert await render("{{ sprig_uuidv4 }}") != await render("{{ sprig_uuidv4 }}")


async def test_a_denied_function_is_refused_in_the_process_too(nursery):
    renderer = Renderer(FunctionPolicy(denied=("sprig_u*",)))
    nursery.start_soon(renderer.serve)
    assert await renderer.render(Template(), '{{ sprig_lower "A" }}', print) == "a"
    with pytest.raises(RenderError, match=r"'sprig_upper' is in .*function_denylist"):
        await renderer.render(Template(), '{{ sprig_upper "a" }}', print)


@pytest.fixture
async def timed(nursery, monkeypatch):
    """Renders for so many seconds of the mock clock, and gives the time at which that ended."""

    async def converse(_process, request):
        await trio.sleep(float(request.message["source"].strip("{}")))
        return ""

    async def render(job, seconds):
        await renderer.render(Template(), f"{{{{{seconds}}}}}", print, job=job)
        return trio.current_time()

    monkeypatch.setattr(_renderer, "_converse", converse)
    monkeypatch.setattr(Renderer, "_open_process", lambda _: contextlib.nullcontext("process"))
    nursery.start_soon((renderer := Renderer()).serve)
    return render


async def test_a_runaway_at_count_5_holds_up_none_of_another_jobs_templates(
    timed, nursery, autojump_clock
):
    for _ in range(5):
        nursery.start_soon(timed, "runaway", 5)
    await trio.sleep(0.5)
    assert [await timed("other", 0.25) for _ in range(3)] == [1.25, 1.5, 1.75]


@pytest.mark.parametrize("jobs", [2, 3, 4])
async def test_among_many_runaways_a_job_waits_for_one_rendering(
    timed, nursery, jobs, autojump_clock
):
    for job in list(range(jobs)) * 5:
        nursery.start_soon(timed, job, 5)
    await trio.sleep(11.5)
    assert await timed("other", 0) <= 11.5 + 5


async def test_a_rendering_that_nobody_waits_for_is_dropped(timed, nursery, autojump_clock):
    with trio.move_on_after(1):
        async with trio.open_nursery() as stopped:
            for _ in range(5):
                stopped.start_soon(timed, "job", 5)
    assert await timed("job", 1) == 6


async def test_a_fault_outside_any_rendering_does_not_end_the_service(
    timed, monkeypatch, autojump_clock
):
    begin, faults = Renderer._begin, [ZeroDivisionError()]

    def planted(renderer, queue):
        if faults:
            raise faults.pop()
        return begin(renderer, queue)

    monkeypatch.setattr(Renderer, "_begin", planted)
    assert (await timed("job", 1), faults) == (2, [])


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
