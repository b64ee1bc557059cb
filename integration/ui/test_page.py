"""The page, as an operator uses it, against a real agent."""

import contextlib
import http.server
import os
import re
import signal
import threading

import pytest

from integration.cli.test_cli import Cli
from integration.support.agent import CORELET, open_agent, wait_until
from integration.support.running import IDLE, job, task
from integration.ui.page import (
    SMALL,
    card,
    check_readable,
    is_in_view,
    item,
    read_now,
    row,
    service,
    show,
    started,
    view_of,
    with_a_long_backoff,
)
from tests.support import require

MARKUP = "<img/src=x/onerror=alert(1)>"
HEALTHY = f"echo all is well; echo warned >&2; {IDLE}"
# It crashes three times, and then stays, so that it is running when the page looks.
CRASHES = (
    f"echo no database >&2; echo >> local/runs; [ $(wc -l < local/runs) -gt 3 ] || exit 3; {IDLE}"
)
RESTARTS = f'{SMALL}\nrestart {{\nattempts = 9\ndelay = "10ms"\n}}'
SET_HIDDEN = """
    Object.defineProperty(document, "hidden", {value: %s, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
"""


@pytest.fixture(scope="module")
def agent():
    require(len(os.sched_getaffinity(0)) > 1, "one cpu cannot be both reserved and shared")
    with open_agent() as agent:
        first = task("migrate", "true", body=f'lifecycle {{ hook = "prestart" }}\n{SMALL}')
        owner = task("postgres", HEALTHY, body="resources { cores = 1 }")
        agent.db = started(agent, service("db", first, owner))
        tasks = task("front", HEALTHY, body=SMALL), task("worker", CRASHES, body=RESTARTS)
        agent.shop = started(agent, service("shop", *tasks))

        def has_settled():
            worker = agent.allocs("shop")[0]["TaskStates"]["worker"]
            return (worker["State"], worker["Restarts"]) == ("running", 3)

        wait_until(has_settled)
        yield agent


@pytest.fixture(autouse=True)
def _purge_the_tests_own_jobs(agent):
    yield
    for stub in agent.get("/v1/jobs"):
        if stub["ID"] not in ("db", "shop"):
            agent.call("DELETE", f"/v1/job/{stub['ID'].replace('/', '%2F')}?purge=true")


def test_the_map_the_timeline_and_the_charts_of_a_task_that_owns_a_cpu(agent, browser):
    cpu = agent.get("/v1/corelet/cores")["Reserved"]["Cpus"]
    show(browser, agent)
    browser.wait_text("#owners", "db.g[0]/postgres")
    assert browser.texts(".cpu.reserved small") == [cpu]
    browser.click(".cpu.reserved")
    browser.wait_text("#why", "cores = 1")
    browser.click("a.holder")
    browser.wait_text("#log", "all is well")
    assert browser.texts("#timeline .name") == ["migrate", "postgres"]
    first, main = browser.evaluate(
        "[...document.querySelectorAll('#timeline .track .running')]"
        ".map(bar => bar.getBoundingClientRect().toJSON())"
    )
    assert first["left"] < main["left"] and first["right"] < main["right"]
    assert {"Received", "Started", "Terminated"} <= set(browser.texts("#events td"))
    assert browser.texts("#task-facts") == [f"raw_exec · owns cpu {cpu}"]
    used, memory, waited = browser.texts(".chart b")
    assert re.fullmatch(r"[\d.]+%", used) and re.fullmatch(r"[\d.]+ [KM]iB", memory)
    assert re.fullmatch(r"[\d.]+%", waited)
    assert re.search(r"[\d.]+ .iB of [\d.]+ .iB in use", browser.texts("#memory")[0])
    browser.wait_text("a.holder", "owner ")


def test_a_job_that_waits_has_the_reason_that_job_status_gives(agent, browser, tmp_path):
    agent.submit(service("huge", task("t", IDLE, body="resources { cores = 4000 }")))
    status = " ".join(Cli(CORELET, agent.address, tmp_path).text("job", "status", "huge").split())
    show(browser, agent)
    reason = item(browser, "huge.g").partition('1 allocation of group "g" waits: ')[2]
    assert "4000" in reason.replace(",", "") and reason in status
    assert browser.texts(f"{card('huge')} .badge") == ["waiting"]
    assert reason in browser.texts(f"{card('huge')} .unplaced")[0]


def test_a_task_that_crashes_beside_a_healthy_one(agent, browser):
    show(browser, agent)
    assert re.search(r"3 restarts\. Last exit .* ago: Exit Code: 3", item(browser, "shop.g/worker"))
    assert browser.texts(f"{row(agent.shop)} .badge") == ["failing"]
    assert browser.texts(f"{row(agent.shop)} .note") == ["worker: 3 restarts"]
    assert browser.texts(f"{row(agent.db)} .badge") == ["running"]
    assert browser.texts(".job h3") == ["shop", "db"]
    browser.click(row(agent.shop))
    browser.wait_text("#log", "no database")
    assert view_of(browser) == {"alloc": agent.shop, "task": "worker", "log": "stderr"}


def test_a_view_survives_a_reload_going_back_and_sharing(agent, browser):
    def seen(tab):
        parts = "#alloc-name", "#task-name", "#streams [aria-current]", ".cpu[aria-current] small"
        return [tab.evaluate("filter.value"), *map(tab.texts, (".job h3", *parts))]

    def wait_for_the_view(tab):
        tab.wait_text("#log", "warned")
        tab.wait_text("#why h3", "1")
        assert seen(tab) == ["shop", ["shop"], ["shop.g[0]"], ["front"], ["stderr"], ["1"]]

    show(browser, agent)
    browser.wait_text(".cpu", "1")
    browser.press("/", *"shop")
    for selector in (
        row(agent.shop),
        ".row[data-key=front]",
        "[data-key=stderr]",
        ".cpu[data-key='1']",
    ):
        browser.click(selector)
    wait_for_the_view(browser)
    browser.reload()
    wait_for_the_view(browser)
    with browser.another_tab() as other:
        other.open(browser.evaluate("location.href"))
        wait_for_the_view(other)
    browser.click("#close")
    assert browser.texts("#detail") == []
    browser.evaluate("history.back()")
    wait_for_the_view(browser)
    browser.evaluate("history.go(-5)")  # Four choices, and one step for all the typing.
    browser.wait_text(".job h3", "db")
    assert seen(browser) == ["", ["shop", "db"], [], [], [], []]


@pytest.mark.parametrize(
    ("words", "jobs"),
    [
        ("postgres", ["db"]),
        ("SHOP worker", ["shop"]),
        ("db ", ["db"]),
        ("failing", ["shop"]),
        ("shop postgres", []),
    ],
)
@pytest.mark.full
def test_the_filter(agent, browser, words, jobs):
    show(browser, agent)
    browser.press("/", *words)
    assert browser.texts(".job h3") == jobs
    assert len(browser.texts("a.alloc")) == len(jobs)
    assert browser.texts("#unlisted") == ([] if jobs else ["Nothing matches the filter."])


def test_the_log_is_one_key_away(agent, browser):
    browser.resize(360, 740)
    show(browser, agent)
    browser.press("l")
    browser.wait_text("#log", "no database")
    assert browser.evaluate("document.activeElement.id") == "log" and is_in_view(browser, "#log")
    browser.press("Escape", "j", "l", "e")
    browser.wait_text("#log", "warned")
    assert view_of(browser) == {"alloc": agent.db, "task": "postgres", "log": "stderr"}


def test_the_focused_log_stays_where_it_is_when_a_part_above_it_grows(agent, browser):
    browser.resize(360, 740)
    show(browser, agent)
    browser.press("l")
    browser.wait_text("#log", "no database")
    # Not every browser anchors its scrolling, and none does so on the focused element.
    browser.evaluate('document.documentElement.style.overflowAnchor = "none"')
    top = 'document.querySelector("#log").getBoundingClientRect().top'
    before = browser.evaluate(top)
    new = started(agent, service("above"))
    read_now(browser)
    browser.wait_text(row(new), "running")
    assert browser.evaluate(top) == pytest.approx(before, abs=2)


@pytest.mark.full
def test_enter_opens_the_focused_row_after_a_new_job_has_moved_it(agent, browser):
    show(browser, agent)
    browser.evaluate(f'document.querySelector("{row(agent.db)}").focus()')
    new = started(agent, service("ahead"))
    read_now(browser)
    browser.wait_text(row(new), "running")
    assert browser.texts(".job h3") == ["shop", "ahead", "db"]
    browser.press("Enter")
    assert browser.texts("#alloc-name") == ["db.g[0]"]


@pytest.mark.full
def test_a_stopped_service_has_a_neutral_end_and_a_purged_one_says_so(agent, browser):
    alloc = started(agent, service("brief", task("t", "exec sleep 600", body=SMALL)))
    show(browser, agent, alloc=alloc)
    agent.call("DELETE", "/v1/job/brief")
    browser.wait_text("#alloc-status", "stopped")
    assert any("Signal: 2" in text for text in browser.texts("#events td"))
    assert (
        browser.texts(f"#detail .track .bad, #events [data-tone=bad], {card('brief')} .bad") == []
    )
    assert not any("brief" in text for text in browser.texts(".item"))

    agent.call("DELETE", "/v1/job/brief?purge=true")
    read_now(browser)
    browser.wait_text("#gone", "purged")
    assert browser.texts("#alloc-name") == ["brief.g[0]"] and browser.texts("#log") == []
    browser.reload()
    browser.wait_text("#gone", "not on this node")


@pytest.mark.full
def test_a_driver_failure_is_a_failure_and_a_jobs_name_stays_text(agent, browser):
    broken = job(MARKUP, task("t", "true", body=SMALL)).replace("/bin/busybox", "/no/such/program")
    agent.call("PUT", "/v1/jobs", {"Job": _parsed(agent, broken)})
    show(browser, agent)
    assert "Driver Failure" in item(browser, MARKUP)
    browser.click(f"{card(MARKUP)} a.alloc")
    assert "Driver Failure" in browser.texts("#events [data-tone=bad] td")
    assert browser.texts("#alloc-name") == [f"{MARKUP}.g[0]"]
    browser.wait_text("#log-note", "The task has not started.")
    assert browser.texts("main img") == []


def _parsed(agent, hcl):
    return agent.call("POST", "/v1/jobs/parse", {"JobHCL": hcl, "Canonicalize": True})


@pytest.mark.full
def test_a_failing_check_and_a_failed_deployment(agent, browser):
    group = """
        network {
          port "http" {}
        }
        service {
          name = "${NOMAD_JOB_NAME}-http"
          provider = "nomad"
          port = "http"
          check {
            name = "listens"
            type = "tcp"
            interval = "1s"
            timeout = "1s"
          }
        }"""
    alloc = started(agent, service("deaf", group=group))
    show(browser, agent, alloc=alloc)
    assert "refused" in item(browser, "deaf, service deaf-http: listens")
    assert browser.texts(f"{card('deaf')} .check") == ["0 of 1 passing · listens"]
    assert browser.texts(f"{row(alloc)} .badge") == ["unhealthy"]
    [registered] = agent.get(f"/v1/allocation/{alloc}/services")
    browser.wait_text("#service-list", f"port http is {registered['Address']}:{registered['Port']}")

    agent.call("PUT", f"/v1/deployment/fail/{agent.get('/v1/job/deaf/deployment')['ID']}", {})
    assert "Deployment failed" in item(browser, "deaf, version 0")
    assert browser.texts(f"{card('deaf')} .deployment .bad") == ["failed"]


@pytest.mark.full
def test_long_names_are_whole_on_a_phone_and_times_are_in_one_named_zone(agent, browser):
    name, group = "payments_reconciliation_" * 4, "settlement_workers_" * 3
    hook = f'lifecycle {{\nhook = "poststart"\nsidecar = true\n}}\n{SMALL}'
    tasks = task("main", IDLE, body=SMALL), task("exporter_of_metrics_" * 3, CRASHES, body=hook)
    hcl = service(name, *tasks).replace('group "g"', f'group "{group}"')
    alloc = started(agent, with_a_long_backoff(hcl))
    browser.call("Emulation.setTimezoneOverride", timezoneId="Asia/Kathmandu")
    show(browser, agent, alloc=alloc, cpu=1)
    item(browser, name)
    browser.wait_text("#why h3", "1")
    check_readable(browser)
    assert browser.evaluate("innerWidth") == 360
    assert browser.texts(f"{row(alloc)} .name") == [f"{group}[0]"]
    assert browser.texts("#timeline .role") == ["main", "poststart sidecar"]
    start = agent.get(f"/v1/allocation/{alloc}")["TaskStates"]["main"]["StartedAt"]
    assert start.endswith("Z") and start[:19].replace("T", " ") in browser.texts("#events td")
    assert "UTC" in browser.texts(".tick")[0] and "in UTC" in browser.texts("#alloc-body")[0]


@pytest.mark.full
def test_a_link_from_another_site_opens_the_page_but_that_site_gets_no_data(agent, chromium):
    link = f'<a href="{agent.address}/ui#filter=db">corelet</a>'
    with _site_with(link) as site, chromium.another_tab() as tab:
        tab.open(site)
        url = f"{agent.address}/v1/corelet/overview"
        with tab.leaving():
            tab.evaluate(f"location = '{url}'")
        assert "pages from other sites" in tab.texts("body")[0]
        tab.open(site)
        with tab.leaving():
            tab.click("a")
        tab.wait_text("#link", "live")
        assert tab.texts(".job h3") == ["db"]


@contextlib.contextmanager
def _site_with(html):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(html.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://localhost:{server.server_port}"  # To a browser, not 127.0.0.1's site.
        finally:
            server.shutdown()


@pytest.mark.full
def test_more_pages_than_a_browser_has_connections(agent, browser):
    with contextlib.ExitStack() as stack:
        tabs = [browser, *(stack.enter_context(browser.another_tab()) for _ in range(7))]
        for tab in tabs:
            show(tab, agent, alloc=agent.db)
            tab.wait_text("#log", "all is well")
        started(agent, service("news"))
        for tab in tabs:
            tab.wait_text(".job h3", "news")
            tab.wait_text("#link", "live")
            assert not tab.evaluate("document.hidden")


@pytest.mark.full
def test_a_hidden_page_asks_for_nothing(agent, browser):
    show(browser, agent, alloc=agent.db, cpu=0)
    browser.wait_text("#log", "all is well")
    browser.evaluate(SET_HIDDEN % "true")
    browser.wait_text("#link", "stale")  # So whatever was under way has ended.
    asked = len(browser.requests())
    started(agent, service("unseen"))
    browser.evaluate("new Promise((resolve) => setTimeout(resolve, 2500))")
    assert len(browser.requests()) == asked and "unseen" not in browser.texts(".job h3")
    browser.evaluate(SET_HIDDEN % "false")
    browser.wait_text(".job h3", "unseen")


@pytest.mark.full
def test_a_frozen_agent_is_plainly_stale_wherever_one_has_scrolled(agent, browser):
    browser.resize(360, 600)
    show(browser, agent, alloc=agent.db)
    browser.wait_text("#log", "all is well")
    browser.evaluate("scrollTo(0, 1e6)")
    agent.process.send_signal(signal.SIGSTOP)
    try:
        browser.wait_text("#stale", "The agent does not answer. This is how it was at")
        assert browser.texts("#link") == ["stale"]
        assert browser.evaluate("scrollY") > 600 and is_in_view(browser, "#stale")
        check_readable(browser)
    finally:
        agent.process.send_signal(signal.SIGCONT)
    browser.wait_text("#link", "live")
    assert browser.texts("#stale") == []


@pytest.mark.full
def test_the_page_carries_on_after_the_agent_is_killed_and_a_job_is_updated(agent, browser):
    alloc = started(agent, service("kept", task("t", HEALTHY, body=SMALL)))
    show(browser, agent, alloc=alloc)
    browser.wait_text("#log", "all is well")
    agent.kill()
    browser.wait_text("#link", "stale")
    agent.start()
    agent.submit(service("kept", task("t", HEALTHY, body=SMALL), count=2))
    browser.wait_text("#alloc-facts", "version 1")
    browser.wait_text("#link", "live")
    assert browser.texts(f"{card('kept')} .name") == ["g[0]", "g[1]"]
    assert browser.texts("#log") == ["all is well\n"]
