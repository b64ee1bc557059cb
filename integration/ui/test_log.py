"""The page's log, of a real task that copies to its stdout what the test gives it."""

import itertools

import pytest

from integration.support.agent import open_agent, wait_until
from integration.support.running import task
from integration.ui.page import SMALL, check_readable, read_now, service, show, started

COPIES = "mkfifo local/in; exec cat 0<> local/in"
ROTATES = f"{SMALL}\nlogs {{\nmax_files = 2\nmax_file_size = 1\n}}"
TOP_LINE = """{
    const { left, top } = log.getBoundingClientRect();
    const { offsetNode, offset } = document.caretPositionFromPoint(left + 11, top + 20);
    offsetNode.data.slice(offset).split("\\n")[0];
}"""


class Writer:
    names = (f"writer{number}" for number in itertools.count())

    def __init__(self, agent):
        self.agent = agent
        self.alloc = started(agent, service(next(self.names), task("t", COPIES, body=ROTATES)))
        self._fifo = agent.data_dir / f"alloc/{self.alloc}/t/local/in"
        wait_until(self._fifo.exists)

    def write(self, text):
        """Returns once the log has it."""
        data = text if isinstance(text, bytes) else text.encode()
        self._fifo.write_bytes(data)

        def has_arrived():
            query = "task=t&type=stdout&plain=true&origin=end&offset=200"
            with self.agent.open("GET", f"/v1/client/fs/logs/{self.alloc}?{query}") as reply:
                return reply.read().endswith(data[-200:])

        wait_until(has_arrived)


def lines(first, last, width=0):
    return "".join(f"line {number:<{width}}.\n" for number in range(first, last))


@pytest.fixture(scope="module")
def agent():
    with open_agent() as agent:
        yield agent


@pytest.fixture
def writer(agent):
    return Writer(agent)


def grow(browser, writer, text):
    writer.write(text)
    read_now(browser)
    browser.wait(f"log.textContent.includes({text.splitlines()[-1]!r})")


@pytest.mark.full
def test_colours_and_carriage_returns_and_still_only_text(agent, browser, writer):
    show(browser, agent, alloc=writer.alloc)
    browser.wait_text("#log-note", "Nothing has been written to stdout.")
    writer.write("\x1b[1;31merror\x1b[0m <img src=x onerror=alert(1)>\r\n10%\r20%\r\x1b[Kdone\n")
    # A sequence and a character that each come in two parts.
    for part, shown in (b"a\x1b[3", "a"), (b"2mb\xc3", "ab"), (b"\xa9\x1b[m\n", "abé\n"):
        writer.write(part)
        read_now(browser)
        browser.wait(f"log.textContent.endsWith({shown!r})")
    assert browser.texts("#log") == ["error <img src=x onerror=alert(1)>\n10%\n20%\ndone\nabé\n"]
    assert browser.texts("#log .red.bold") == ["error"] and browser.texts("#log .green") == ["bé"]
    colour = "getComputedStyle(document.querySelector('{}')).color".format
    assert len({browser.evaluate(colour(one)) for one in ("#log", ".red", ".green")}) == 3
    assert browser.texts("#log img") == browser.texts("#log-note:not(:empty)") == []

    pairs = itertools.product(range(30, 38), range(40, 48))
    grow(browser, writer, "".join(f"\x1b[{ink};{back}mx" for ink, back in pairs) + "\x1b[m\nend\n")
    check_readable(browser)


@pytest.mark.full
def test_a_selection_stays_while_the_log_grows(agent, browser, writer):
    writer.write("first\nunfinished")
    show(browser, agent, alloc=writer.alloc)
    browser.wait_text("#log", "unfinished")
    browser.evaluate("""{
        const [from, to] = [...log.children].map((block) => block.firstChild);
        getSelection().setBaseAndExtent(from, 2, to, 5);
    }""")
    for more in " no more\n", lines(0, 100):
        grow(browser, writer, more)
        assert browser.evaluate("[getSelection().toString(), log.scrollTop]") == ["rst\nunfin", 0]
    assert browser.texts("#log") == [f"first\nunfinished no more\n{lines(0, 100)}"]


def test_the_readers_place_stays_and_earlier_output_can_be_loaded(agent, browser, writer):
    writer.write(lines(0, 2000, 60))
    show(browser, agent, alloc=writer.alloc)
    browser.wait_text("#log-note", "Cut to the last 64 KiB.")
    assert browser.texts("#log")[0].startswith("line ")
    browser.evaluate("log.scrollIntoView(); log.scrollTop = 1000")
    place = browser.evaluate(TOP_LINE)
    assert place.startswith("line 1")
    grow(browser, writer, lines(2000, 2200, 60))
    assert browser.evaluate(TOP_LINE) == place
    browser.click("#earlier")
    browser.wait("earlier.hidden")
    assert browser.evaluate(TOP_LINE) == place
    assert browser.texts("#log") == [lines(0, 2200, 60)]

    browser.evaluate("log.scrollTop = log.scrollHeight")
    grow(browser, writer, lines(2200, 2300))
    assert browser.evaluate("log.scrollHeight - log.scrollTop - log.clientHeight") < 2


@pytest.mark.full
def test_a_log_is_followed_across_rotations_and_says_what_it_lacks(agent, browser, writer):
    show(browser, agent, alloc=writer.alloc)
    browser.wait_text("#log-note", "Nothing")
    grow(browser, writer, "start\n")
    for first in range(0, 2400, 400):
        grow(browser, writer, lines(first, first + 400, 1000))
    [text] = browser.texts("#log")
    assert 400_000 < len(text) < 600_000 and lines(0, 2400, 1000).endswith(text)
    while browser.texts("#earlier"):
        size = browser.evaluate("log.textContent.length")
        browser.click("#earlier")
        browser.wait(f"earlier.hidden || log.textContent.length > {size}")
    assert browser.texts("#log") == [agent.logs(writer.alloc, "t")]
    assert browser.texts("#log-note") == ["Earlier output has been rotated away."]

    browser.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
    writer.write(lines(2400, 3200, 1000))
    browser.evaluate("delete document.hidden")
    grow(browser, writer, "after the flood\n")
    assert "left out" in browser.texts("#log .gap")[0]
