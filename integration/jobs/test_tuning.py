"""What an agent refuses of real-time priority and huge pages. The guest tests what it gives."""

import pytest

from integration.guest_scripts.pinned_services import submit, why_blocked
from integration.support.agent import ApiError


def test_without_the_operators_consent_a_job_waits_and_says_why(agent):
    realtime = submit(agent, "realtime", "true", cores=1, realtime="fifo:10")
    assert "corelet { max_realtime_priority = 10 }" in why_blocked(agent, realtime)
    pages = submit(agent, "pages", "true", huge_pages="1x2MB")
    assert "corelet { count_huge_pages = true }" in why_blocked(agent, pages)
    for meta, complaint in (
        ({"realtime": "fifo:10"}, "on a shared task"),
        ({"realtime": "fifo:100"}, "from 1 to 99"),
        ({"huge_pages": "2MB"}, "a count and a page size"),
    ):
        with pytest.raises(ApiError, match=complaint):
            submit(agent, "wrong", "true", **meta)
