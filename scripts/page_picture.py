"""Makes docs/page.png. It needs Chromium, and takes a minute, in which the charts fill:

    python -m scripts.page_picture

The page, the routes and the scheduler are the real ones. The machine and its loads are made up.
"""

import base64
import contextlib
import tempfile
import time
from pathlib import Path

from corelet.cgroupslib import CpuSet
from corelet.runtime.operations import CpuTime
from integration.support.browser import open_browser
from integration.ui.page import show
from integration.ui.simulated import open_simulated, scripted
from tests.api.cores.machines import server

_LOG = """\
\x1b[32mINFO\x1b[m  worker 2.4.1 starting, with 4 threads
\x1b[33mWARN\x1b[m  queue.internal:5672 does not answer; trying again
\x1b[1;31mERROR\x1b[m cannot reach the queue: connection refused
"""


@contextlib.contextmanager
def troubled_host():
    """A host with a task that crashes, a job that waits and a noisy core, and a view of it."""
    with (
        tempfile.TemporaryDirectory() as directory,
        open_simulated(Path(directory), server(2, 2, 2, 16)) as site,
    ):
        restarts = {"RestartPolicy": {"Attempts": 3, "Delay": 2 * 10**9, "Mode": "delay"}}
        migrate = scripted("migrate", run_for=0.4, fields={"Lifecycle": {"Hook": "prestart"}})
        worker = scripted("worker", run_for=14, exit_codes=[1], fields=restarts)
        site.start_job("db", scripted("postgres", cores=8, memory=16384), group_name="main")
        site.start_job("cache", scripted("redis", cores=4), count=2, group_name="shard")
        site.start_job("shop", migrate, scripted("api"), worker, group_name="web")
        site.wait_running("db")
        site.wait_running("cache", 2)
        site.start_job("train", scripted("fit", cores=24), group_name="model")
        [shop] = site.wait_running("shop")
        for name in "db", "cache":  # The pretend host has no hook that judges health.
            healthy = {"HealthyAllocationIDs": [stub["ID"] for stub in site.allocs(name)]}
            deployment = site.get(f"/v1/job/{name}/deployment")["ID"]
            site.call("PUT", f"/v1/deployment/allocation-health/{deployment}", healthy)
        site.write_log(shop, "worker", "stderr", _LOG * 3)

        for owner in site.get("/v1/corelet/cores")["Owners"]:
            cpus = CpuSet.parse(owner["Cpus"])
            if owner["Task"] == "redis":
                site.percents |= {cpu: CpuTime(owner=20 + cpu, borrowers=45) for cpu in cpus}
            else:
                site.percents[min(cpus)] = CpuTime(owner=64, others=31)
                site.noisy[min(cpus)] = ["others"]
        yield site, {"alloc": shop, "task": "worker", "log": "stderr"}


def main():
    with open_browser() as browser, troubled_host() as (site, view):
        browser.resize(1360, 1180)
        browser.prefer("light")
        show(browser, site, **view)
        time.sleep(55)
        browser.wait_text(".chart", "of a cpu")
        browser.evaluate("scrollTo(0, 0)")
        picture = base64.b64decode(browser.call("Page.captureScreenshot")["data"])
    (Path(__file__).parents[1] / "docs/page.png").write_bytes(picture)


if __name__ == "__main__":
    main()
