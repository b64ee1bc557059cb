"""The page on a simulated host with 256 cpus, 16 of them offline, and 1,000 allocations."""

import attrs
import pytest

from corelet.cgroupslib import CpuSet, NumaNode
from corelet.model import DriverInfo
from corelet.runtime.operations import CpuTime
from integration.ui.page import card, check_readable, is_in_view, item, row, show, view_of
from integration.ui.simulated import open_simulated, scripted
from tests.api.cores.machines import server

pytestmark = pytest.mark.full

OFFLINE = CpuSet.parse("120-127,248-255")
DRIVERS = {
    "docker": DriverInfo(detected=True, healthy=False, description="its engine does not answer"),
    "java": DriverInfo(detected=False, healthy=False, description="it is not installed"),
}


def without(shape, gone):
    return attrs.evolve(
        shape,
        cpus=shape.cpus - gone,
        cores=tuple(core for core in shape.cores if not core & gone),
        sockets={id_: cpus - gone for id_, cpus in shape.sockets.items()},
        nodes={id_: NumaNode(cpus=node.cpus - gone) for id_, node in shape.nodes.items()},
        l3_groups=tuple(cpus for cpus in shape.l3_groups if not cpus & gone),
    )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory, shape = tmp_path_factory.mktemp("site"), without(server(2, 4, 16, 128), OFFLINE)
    with open_simulated(directory, shape, offline=OFFLINE, drivers=DRIVERS) as site:
        site.start_job("db", scripted(cores=32), count=3)
        site.start_job("wide", scripted(), count=947)
        for number in range(50):
            site.start_job(f"z{number}", scripted(f"task{number}"))
        site.wait_running("db", 3)
        site.wide, [site.last] = site.wait_running("wide", 947), site.wait_running("z49")
        owned = CpuSet.parse(site.get("/v1/corelet/cores")["Owners"][0]["Cpus"])
        site.cpu = min(owned)
        site.percents[site.cpu] = CpuTime(owner=50, borrowers=20, others=25, interrupts=5)
        site.noisy[site.cpu] = ["others"]
        yield site


def test_the_map_has_every_cpu_and_each_ones_time(site, browser):
    show(browser, site)
    browser.wait_text("#counts", "96 reserved, 144 shared, 16 offline")
    assert sorted(map(int, browser.texts(".cpu small"))) == list(range(256))
    assert CpuSet.of(map(int, browser.texts(".cpu.offline small"))) == OFFLINE
    assert browser.texts(".cpu.noisy small") == [str(site.cpu)]
    shares = browser.evaluate("""[...document.querySelectorAll(".cpu.noisy i")].map((part) => [
        part.className,
        Math.round(100 * part.getBoundingClientRect().width / part.parentElement.clientWidth),
    ])""")
    assert shares == [["owner", 50], ["borrower", 20], ["intruder", 30]]
    browser.click(".cpu.offline")
    browser.wait_text("#why h3", "120 is offline")
    check_readable(browser)
    browser.evaluate("scrollTo(0, 0)")
    browser.click(".cpu[data-key='0']")  # On a phone, the answer is far below.
    browser.wait_text("#why h3", "Cpu 0 ")
    assert is_in_view(browser, "#why h3")


def test_a_noisy_core_and_an_unhealthy_driver_need_attention(site, browser):
    show(browser, site)
    assert "25% to other processes and 5% to interrupts" in item(browser, f"/t, cpu {site.cpu}")
    assert "its engine does not answer" in item(browser, "docker")
    assert browser.texts(".item .badge") == ["Driver unhealthy", "Noisy core"]
    browser.click("a.item")
    browser.wait_text("#why", "owner 50%, borrower 20%, intruder 30%")
    browser.evaluate("document.querySelector('.cpu[aria-current]').focus()")
    browser.press("ArrowRight", "Enter")
    assert view_of(browser) == {"cpu": str(site.cpu + 128)}


def test_each_of_a_thousand_allocations_can_be_reached(site, browser):
    show(browser, site)
    assert browser.texts("#totals") == ["52 jobs, 1,000 unfinished allocations"]
    assert len(browser.texts(".job")) == 40
    assert browser.texts(f"{card('wide')} .name") == [f"g[{index}]" for index in range(8)]
    browser.press("/", *"task49")
    assert browser.texts(".job h3") == ["z49"]

    show(browser, site)
    browser.click(f"{card('wide')} .more")
    browser.click("#unlisted .more")
    assert browser.texts(f"{card('wide')} .name") == [f"g[{index}]" for index in range(947)]
    assert len(browser.texts("a.alloc")) == 1000

    show(browser, site, alloc=site.last)  # Its job is past the limit of the list.
    assert browser.texts(row(site.last))
    browser.wait_text(".chart[data-key=Memory]", "MiB of 128 MiB")
    browser.wait("document.querySelector('.chart polyline').points.length > 2")
    browser.wait_text("#link", "live")
