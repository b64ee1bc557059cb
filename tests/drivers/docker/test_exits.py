import pytest

from corelet.drivers import NO_CPUS
from corelet.drivers.docker._containers import Container
from corelet.drivers.docker._driver import _exit_result
from corelet.drivers.docker._events import Watch


def exited(code):
    return Container(
        id="c",
        has_started=True,
        is_running=False,
        pid=0,
        exit_code=code,
        oom_killed=False,
        error="",
        cpus=NO_CPUS,
    )


@pytest.mark.parametrize(
    ("code", "announced", "was_watched", "is_doubtful"),
    [
        (255, None, False, True),
        (255, 255, False, False),
        (255, None, True, False),
        (0, None, False, True),
        (0, None, True, False),
        (3, None, False, False),
    ],
)
def test_the_code_that_docker_makes_up_is_flagged(code, announced, was_watched, is_doubtful):
    result = _exit_result(exited(code), Watch("run", exit_code=announced), was_watched=was_watched)
    assert (result.exit_code, "lost in a crash" in result.message) == (code, is_doubtful)


@pytest.mark.parametrize(("announced", "made_up"), [(0, 255), (3, 255), (3, 0)])
def test_a_code_that_docker_announced_and_then_lost_stands(announced, made_up):
    result = _exit_result(exited(made_up), Watch("run", exit_code=announced), was_watched=False)
    assert (result.exit_code, result.message) == (announced, "")
