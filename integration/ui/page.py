"""Steps that the page's tests share."""

import json
import urllib.parse

from integration.support.agent import wait_until
from integration.support.running import IDLE, job, task

SMALL = "resources {\ncpu = 10\nmemory = 16\n}"
QUICK_UPDATE = 'update { min_healthy_time = "1ms" }'

# Each text that can be seen and is too small or too faint. Colours are blended on a canvas.
_UNREADABLE = """(() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of ["white", ...colours]) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map((byte) => byte / 255)
      .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const hasText = (e) => [...e.childNodes].some((n) => n.nodeType === 3 && n.data.trim());
  const all = [...document.body.querySelectorAll("*")];
  return all.filter((e) => e.checkVisibility() && hasText(e)).flatMap((element) => {
    const behind = [];
    for (let e = element; e; e = e.parentElement) {
      behind.unshift(getComputedStyle(e).backgroundColor);
    }
    const { color, fontSize } = getComputedStyle(element);
    const pair = [luminance(behind), luminance([...behind, color])];
    const ratio = Math.max(...pair) / Math.min(...pair);
    const isReadable = ratio >= 4.5 && parseFloat(fontSize) >= 12;
    return isReadable ? [] : [[element.outerHTML.slice(0, 80), ratio, fontSize]];
  });
})()"""
# Each element that is wider than the window, or that hides some of its own width.
_CUT_OFF = """[...document.body.querySelectorAll("*")].filter((element) => {
  if (!element.checkVisibility() || !element.textContent.trim()) return false;
  const { left, right } = element.getBoundingClientRect();
  const clips = getComputedStyle(element).overflowX !== "visible";
  const isClipped = clips && element.scrollWidth > element.clientWidth + 1;
  return left < 0 || right > innerWidth + 0.5 || isClipped;
}).map((element) => element.outerHTML.slice(0, 80))"""


def service(name, *tasks, group="", count=1):
    tasks = tasks or [task("t", IDLE, body=SMALL)]
    return job(name, *tasks, type="service", group=f"count = {count}\n{QUICK_UPDATE}\n{group}")


def with_a_long_backoff(hcl):
    """A task that crashes then waits an hour for its restart."""
    policy = 'restart {\nattempts = 1\ndelay = "1h"\ninterval = "2h"\n}'
    return hcl.replace("restart { attempts = 0 }", policy)


def started(agent, hcl):
    """Runs a job. Gives its first allocation's ID, once all of that one's tasks have started."""
    job_id = agent.submit(hcl)

    def find():
        stub, *_ = agent.allocs(job_id) or [{"TaskStates": None}]
        starts = [state["StartedAt"] for state in (stub["TaskStates"] or {}).values()]
        return starts and all(at and at > "2" for at in starts) and stub["ID"]

    return wait_until(find, f"{job_id} to start")


def show(browser, agent, **view):
    browser.open(f"{agent.address}/ui#{urllib.parse.urlencode(view)}")
    browser.wait_text("#link", "live")


def view_of(browser):
    return dict(urllib.parse.parse_qsl(browser.evaluate("location.hash")[1:]))


def read_now(browser):
    """Ends the page's pauses, as coming back to its tab does."""
    browser.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def sign_in(browser, token):
    browser.wait_text("#sign-in", "Sign in")
    browser.fill("#token", token)
    browser.click("#sign-in button")


def row(alloc_id):
    return f"a.alloc[data-key='{alloc_id}']"


def card(job_id, namespace="default"):
    return f".job[data-key={json.dumps(f'{namespace}/{job_id}')}]"


def item(browser, subject):
    """Waits for the item of attention about that subject, and gives its text."""
    browser.wait_text(".item b", subject)
    return next(text for text in browser.texts(".item") if subject in text)


def is_in_view(browser, selector):
    return browser.evaluate(f"""{{
        const element = document.querySelector({json.dumps(selector)});
        const {{ left, top, width, height }} = element.getBoundingClientRect();
        element.contains(document.elementFromPoint(left + width / 2, top + height / 2));
    }}""")


def check_readable(browser):
    """At a desktop's width and a phone's, light and dark."""
    for size in (1400, 1000), (360, 740):
        browser.resize(*size)
        assert browser.evaluate(_CUT_OFF) == [], size
        for scheme in "light", "dark":
            browser.prefer(scheme)
            assert browser.evaluate(_UNREADABLE) == [], (size, scheme)
