"""The page with ACLs, TLS and Docker, and on a joined node."""

import re
import ssl

import pytest

from integration.agent.test_access import make_certificates, tls_agent
from integration.cluster.harness import open_cluster
from integration.support.agent import ApiError, open_agent
from integration.support.running import IDLE, task
from integration.ui.page import (
    SMALL,
    card,
    check_readable,
    item,
    service,
    show,
    sign_in,
    started,
    with_a_long_backoff,
)

pytestmark = pytest.mark.full

HELLO = task("t", f"echo hello; {IDLE}", body=SMALL)
READS_JOBS = 'namespace "default" { capabilities = ["read-job"] }'
READS = """
    namespace "default" { capabilities = ["read-job", "read-logs"] }
    node { policy = "read" }
"""


def new_token(agent, name, rules):
    agent.call("POST", f"/v1/acl/policy/{name}", {"Name": name, "Rules": rules})
    return agent.call("POST", "/v1/acl/token", {"Type": "client", "Policies": [name]})


def sign_out(browser):
    with browser.leaving():
        browser.click("#sign-out")
    browser.wait_text("#link", "signed out")


def test_read_only_tokens_and_signing_out(browser):
    with open_agent(config="acl { enabled = true }") as agent:
        agent.headers = {"X-Nomad-Token": agent.token}
        alloc = started(agent, service("open", HELLO))
        agent.call("PUT", "/v1/namespace/other", {"Name": "other"})
        agent.submit(service("private").replace("type =", 'namespace = "other"\ntype ='))
        reader, narrow = new_token(agent, "reads", READS), new_token(agent, "jobs", READS_JOBS)
        with pytest.raises(ApiError, match="403"):
            agent.call("DELETE", "/v1/job/open", headers={"X-Nomad-Token": reader["SecretID"]})

        browser.open(f"{agent.address}/ui#alloc={alloc}")
        sign_in(browser, "wrong")
        browser.wait_text("#refusal", "ACL token not found")
        check_readable(browser)
        sign_in(browser, reader["SecretID"])
        browser.wait_text("#log", "hello")
        browser.wait_text("#owners", "Shared by")
        assert browser.texts(".job h3") == ["open"]
        assert not any(reader["SecretID"] in url for url in browser.requests())

        sign_out(browser)
        assert browser.evaluate("sessionStorage.length") == 0
        assert "hello" not in browser.evaluate("document.body.textContent")
        sign_in(browser, agent.token)
        browser.wait_text(card("private", "other"), "other/private")

        sign_out(browser)
        sign_in(browser, narrow["SecretID"])
        browser.wait_text("#counts", 'the token needs node { policy = "read" }')
        browser.wait_text("#log-note", "the token needs read-logs")
        browser.wait_text("#link", "live")
        agent.call("DELETE", f"/v1/acl/token/{narrow['AccessorID']}")
        browser.wait_text("#link", "signed out")
        assert browser.texts(".job") == []


def test_over_tls(browser, tmp_path):
    make_certificates(tmp_path)
    with tls_agent(tmp_path, verify=False) as agent:
        agent.ssl_context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        agent.ssl_context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        alloc = started(agent, service("safe", HELLO))
        browser.call(
            "Security.setIgnoreCertificateErrors", ignore=True
        )  # The test's own authority.
        show(browser, agent, alloc=alloc)
        browser.wait_text("#log", "hello")
        browser.wait_text("#owners", "Shared by 1 task")
        assert all(url.startswith("https://") for url in browser.requests())


def test_a_docker_task(browser, docker_engine):
    script = f"printf '\\033[32mhello\\033[m\\n'; trap 'exit 0' TERM; {IDLE}"
    with open_agent(docker_host=docker_engine.host) as agent:
        agent.wait_driver("docker")
        alloc = started(agent, service("boxed", task("t", script, driver="docker", body=SMALL)))
        show(browser, agent, alloc=alloc, filter="docker")
        browser.wait_text("#log .green", "hello")
        browser.wait_text(".chart[data-key=Memory]", "iB of 16 MiB")
        assert browser.texts("#task-facts") == ["docker · shared cpus"]
        assert browser.texts(".job h3") == ["boxed"]
        assert browser.texts("#verdict") == ["Nothing needs attention"]


def test_a_joined_node_shows_its_own_allocations_even_with_no_server(browser):
    crashing = task("c", "echo broken >&2; exit 7", body=SMALL)
    with open_cluster(acl=True) as cluster:
        node = cluster.add_node()
        hcl = service("near", HELLO, crashing)
        started(node, with_a_long_backoff(hcl))
        node.submit(service("unplaced", task("t", IDLE, body="resources { cores = 4000 }")))
        browser.open(f"{node.address}/ui")
        sign_in(browser, cluster.new_token(READS))
        assert re.search("1 restart.*Exit Code: 7", item(browser, "near.g/c"))
        assert browser.texts("#node > *") == [node.name, "joined node"]
        assert browser.texts(".job h3") == ["near"]
        browser.click("a.item")
        browser.wait_text("#log", "broken")

        cluster.servers[0].kill()
        sign_out(browser)
        sign_in(browser, node.token)
        browser.wait_text("#log", "broken")
        browser.wait_text("#owners", "Shared by")
        browser.wait_text("#link", "live")
