"""Headless Chromium, driven through the DevTools protocol on a pair of pipes."""

import base64
import collections
import contextlib
import itertools
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile

from integration.support.agent import wait_until
from integration.support.running import PATIENCE_S
from tests.support import require

_FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--hide-scrollbars",
    "--no-first-run",
    # These keep it off the network.
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
)


_KEY_CODES = {"Enter": 13, "Escape": 27, "Tab": 9, "ArrowRight": 39}


class _Pipes:
    """The connection to Chromium, which its tabs share."""

    def __init__(self, process):
        self._process, self._unread, self._ids = process, b"", itertools.count(1)
        self.events = collections.defaultdict(list)  # By session.

    def call(self, method, params, session):
        message = {"id": next(self._ids), "method": method, "params": params, **session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != message["id"]:
            self.events[reply.get("sessionId")].append(reply)
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self):
        pipe = self._process.stdout.fileno()
        while b"\0" not in self._unread:
            assert select.select([pipe], [], [], PATIENCE_S)[0], "Chromium does not answer"
            self._unread += (chunk := os.read(pipe, 1 << 20))
            assert chunk, "Chromium has ended"
        text, _, self._unread = self._unread.partition(b"\0")
        return json.loads(text)


class Browser:
    """One tab, in a window of its own so that it is never hidden."""

    def __init__(self, pipes):
        self._pipes = pipes
        self._target = pipes.call(
            "Target.createTarget", {"url": "about:blank", "newWindow": True}, {}
        )
        self._session = pipes.call("Target.attachToTarget", self._target | {"flatten": True}, {})
        self._events = pipes.events[self._session["sessionId"]]
        for domain in "Page", "Runtime", "Log", "Network":
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(1200, 900)

    def call(self, method, **params):
        return self._pipes.call(method, params, self._session)

    @contextlib.contextmanager
    def another_tab(self):
        tab = Browser(self._pipes)
        try:
            yield tab
        finally:
            self._pipes.call("Target.closeTarget", tab._target, {})

    def open(self, url):
        """Loads the page afresh, even if only its fragment is new."""
        self.call("Page.navigate", url="about:blank")
        self._events.clear()
        self.call("Page.navigate", url=url)
        self.wait("document.readyState == 'complete'")

    def reload(self):
        with self.leaving():
            self.call("Page.reload")

    @contextlib.contextmanager
    def leaving(self):
        """Waits for the document that the block loads."""
        before = len(self._seen("Page.loadEventFired"))
        yield

        def has_loaded():
            self._pipes.call("Browser.getVersion", {}, {})  # Events are read during a call.
            return len(self._seen("Page.loadEventFired")) > before

        wait_until(has_loaded, "the next page")

    def evaluate(self, script):
        reply = self.call(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def wait(self, script):
        return wait_until(lambda: self.evaluate(script), script)

    def texts(self, selector):
        """Of the elements that can be seen."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(e => e.checkVisibility()).map(e => e.textContent)")

    def wait_text(self, selector, text):
        try:
            wait_until(lambda: any(text in one for one in self.texts(selector)), repr(text))
        except AssertionError as error:
            found = str(self.texts(selector))[-2000:]
            raise AssertionError(f"{error} in {selector}: {found} {self.faults()}") from None

    def click(self, selector):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).click()")

    def fill(self, selector, value):
        self.evaluate(f"""{{
            const field = document.querySelector({json.dumps(selector)});
            field.value = {json.dumps(value)};
            field.dispatchEvent(new Event("input"));
        }}""")

    def press(self, *keys):
        """As the keyboard does, so that the browser's own actions follow."""
        for key in keys:
            fields = {"key": key, "windowsVirtualKeyCode": _KEY_CODES.get(key, 0)}
            text = {"Enter": "\r"}.get(key, key if len(key) == 1 else "")
            self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **fields)
            self.call("Input.dispatchKeyEvent", type="keyUp", **fields)

    def resize(self, width, height, scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def screenshot(self):
        """The whole page, as a PNG."""
        clip = self.call("Page.getLayoutMetrics")["cssContentSize"] | {"scale": 1}
        reply = self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(reply["data"])

    def requests(self):
        """Every URL since `open`."""
        return [one["request"]["url"] for one in self._seen("Network.requestWillBeSent")]

    def faults(self):
        """Uncaught errors, and whatever the content security policy has blocked."""
        entries = (one["entry"] for one in self._seen("Log.entryAdded"))
        blocked = [entry for entry in entries if entry["source"] == "security"]
        return self._seen("Runtime.exceptionThrown") + blocked

    def _seen(self, method):
        return [one["params"] for one in self._events if one.get("method") == method]


@contextlib.contextmanager
def open_browser():
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    require(program, "no chromium: install it, or set CHROMIUM")
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # It will not start otherwise.
    # Chromium takes its commands on descriptor 3, and answers on 4.
    through = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        subprocess.Popen(
            [*through, program, *_FLAGS, *as_root, f"--user-data-dir={home}"],
            env={"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": home},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield Browser(_Pipes(process))
        finally:
            os.killpg(process.pid, signal.SIGKILL)
