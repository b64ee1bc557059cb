import attrs
import pytest

from corelet.hooks.templates import TemplateSettings, Wait
from corelet.model import RestartPolicy, Template, TemplateWait
from tests.hooks.site import service, with_port
from tests.runtime.harness import SECOND, alloc, task

WORD = '{{ with nomadVar "nomad/jobs/job-a" }}{{ .word }}{{ end }}'
PORTS = '{{ range nomadService "web" }}{{ .Port }} {{ end }}'
AT_ONCE = TemplateWait(min_ns=0)
SIGNAL = {"change_mode": "signal", "change_signal": "SIGHUP"}


def templated(data=WORD, *, script=None, **fields):
    usual = {"embedded_tmpl": data, "dest_path": "local/out", "splay_ns": 0, "wait": AT_ONCE}
    return task("t", fields={"templates": (Template(**usual | fields),)}, **(script or {}))


def out(site):
    return site.allocs_dir / "a/t/local/out"


async def test_a_task_waits_for_its_variable_and_says_so(site, autojump_clock):
    await site.run(alloc(templated(perms="600")), seconds=100)
    assert site.messages("t").count("Missing: the variable nomad/jobs/job-a.") == 1
    await site.put(word="one")
    assert (out(site).read_text(), out(site).stat().st_mode & 0o777) == ("one", 0o600)
    assert site.calls("start") == [(100, "t")]


async def test_only_a_change_in_the_result_restarts_the_task(site, autojump_clock):
    await site.put(word="one")
    await site.run(alloc(templated()), seconds=200)
    await site.put(1, path="nomad/jobs/other", word="two")
    assert site.renders == 1
    await site.put(1, word="one", unread="x")
    assert (site.renders, len(site.calls("start"))) == (2, 1)
    await site.put(1, word="two")
    assert (site.renders, len(site.calls("start")), out(site).read_text()) == (3, 2, "two")


async def test_a_crash_renders_nothing_again_but_hides_no_change(offline, autojump_clock):
    signalled = templated(change_mode="signal", change_signal="SIGHUP", splay_ns=100 * SECOND)
    async with offline.agent() as site:
        await site.put(word="one")
        await site.run(alloc(signalled), seconds=1)
    async with offline.agent() as site:
        await site.pass_time(100)
        assert site.renders == 1
        await site.put(word="two")  # It is written, and the crash comes during the splay.
        assert (out(site).read_text(), site.calls("SIGHUP")) == ("two", [])
    for _ in range(2):
        async with offline.agent() as site:
            await site.pass_time(101)
            assert len(site.calls("SIGHUP")) == 1


async def test_a_change_that_is_undone_across_a_crash_is_undone_in_the_file(
    offline, autojump_clock
):
    async with offline.agent() as site:
        await site.run(alloc(templated(PORTS, splay_ns=10**6 * SECOND)), seconds=1)
        await site.run(with_port(task("b"), id="b", services=(service(),)))
        assert out(site).read_text() == "2000 "
    site.catalogue.publish("b", "", ())
    site.desired["b"] = attrs.evolve(site.desired["b"], desired_status="stop")
    async with offline.agent() as site:
        await site.pass_time(1)
        assert out(site).read_text() == ""


async def test_it_follows_services_once_they_are_quiet(site, autojump_clock):
    wait = TemplateWait(min_ns=5 * SECOND, max_ns=60 * SECOND)
    front = templated(PORTS, change_mode="signal", change_signal="SIGHUP", wait=wait)
    await site.run(alloc(front), seconds=1)
    for id_, port in (("b", 1), ("c", 2)):
        await site.run(with_port(task(id_), id=id_, port=port, services=(service(),)), seconds=3)
    await site.pass_time(10)
    assert (out(site).read_text(), site.calls("SIGHUP")) == ("1 2 ", [(9, "t")])


@pytest.mark.parametrize("wait", [None, TemplateWait()])
async def test_by_default_a_change_waits_for_5_quiet_seconds(site, wait, autojump_clock):
    await site.run(alloc(templated(wait=wait, **SIGNAL)), seconds=1)
    await site.put(9, word="first")
    assert site.calls("start") == [(1, "t")]
    for word in "abc":
        await site.put(4, word=word)
    await site.pass_time(100)
    assert (out(site).read_text(), site.calls("SIGHUP"), site.renders) == ("c", [(23, "t")], 3)


async def test_by_default_changes_that_never_stop_wait_4_minutes(site, autojump_clock):
    await site.put(word="first")
    await site.run(alloc(templated(wait=None, **SIGNAL)), seconds=1)
    for number in range(40):
        await site.put(3.5, word=f"{number}a")
        await site.put(3.5, word=f"{number}b")
    assert site.calls("SIGHUP") == [(241, "t")]


async def test_a_change_that_is_undone_during_the_wait_is_not_rendered(site, autojump_clock):
    await site.run(alloc(templated(PORTS, wait=None)), seconds=1)
    await site.run(with_port(task("b"), id="b", services=(service(),)), seconds=2)
    site.catalogue.publish("b", "", ())
    await site.pass_time(300)
    assert site.renders == 1


async def test_each_template_has_its_own_wait(site, autojump_clock):
    [quick], [usual] = (
        templated(dest_path=path, wait=wait, **SIGNAL).templates
        for path, wait in (("local/quick", AT_ONCE), ("local/usual", None))
    )
    await site.put(word="one")
    await site.run(alloc(task("t", fields={"templates": (usual, quick)})), seconds=1)
    await site.put(10, word="two")
    assert site.calls("SIGHUP") == [(1, "t"), (6, "t")]


async def test_a_change_that_was_waiting_outlives_a_crash(offline, autojump_clock):
    async with offline.agent() as site:
        await site.put(word="one")
        await site.run(alloc(templated(wait=None, **SIGNAL)), seconds=1)
        await site.put(2, word="two")
        assert out(site).read_text() == "one"
    async with offline.agent() as site:
        await site.pass_time(6)
        assert (out(site).read_text(), len(site.calls("SIGHUP"))) == ("two", 1)


async def test_a_safe_list_waits_for_a_match_and_is_never_emptied(site, autojump_clock):
    await site.run(alloc(templated('{{ nomadVarListSafe "nomad/jobs" }}')), seconds=100)
    assert "Missing: a variable whose path begins with 'nomad/jobs'" in site.messages("t")
    await site.put(1, word="one")
    await site.variables.delete("default", "nomad/jobs/job-a")
    await site.pass_time(100)
    assert (out(site).read_text(), site.calls("start")) == ("[nomad/jobs/job-a]", [(100, "t")])


@pytest.mark.parametrize(
    ("name", "words"),
    [(".word.Value", "made from a variable's items"), ('(print "a/" "b")', "begins with 'a/b'")],
)
async def test_an_event_shows_no_name_that_is_made_from_a_secret(site, name, words, autojump_clock):
    await site.put(word="hunter2")
    await site.run(alloc(templated(WORD.replace(".word", f"nomadVarListSafe {name}"))), seconds=1)
    assert words in site.messages("t")
    assert "hunter2" not in repr(site.state("t"))


async def test_a_link_does_not_lead_into_the_logs(site, autojump_clock):
    await site.put(word="one")
    await site.run(alloc(templated(dest_path="local/conf/out", change_mode="noop")), seconds=1)
    conf = site.allocs_dir / "a/t/local/conf"
    conf.rename(conf.with_name("old"))
    conf.symlink_to("../../alloc/logs")
    await site.put(10, word="two")
    assert (conf.joinpath("out").exists(), site.status()) == (False, "failed")
    assert "leads into alloc/logs" in site.messages("t")


async def test_an_allocation_that_is_stopping_is_not_restarted_for_its_own_service(
    site, autojump_clock
):
    group = {"services": (service(),), "shutdown_delay_ns": 30 * SECOND}
    await site.run(with_port(templated(PORTS), **group), seconds=1)
    await site.stop(seconds=60)
    assert (site.calls("start"), site.calls("SIGINT")) == ([(0, "t")], [(31, "t")])


@pytest.mark.parametrize(("again", "text"), [(False, "edited"), (True, "one")])
async def test_a_restart_renders_again_only_if_its_policy_says(site, again, text, autojump_clock):
    policy = RestartPolicy(attempts=1, delay_ns=SECOND, render_templates=again)
    await site.put(word="one")
    await site.run(alloc(templated(script={"restart": policy, "run_for": 5})), seconds=1)
    out(site).write_text("edited")
    await site.pass_time(7)
    assert (len(site.calls("start")), out(site).read_text()) == (2, text)


async def test_once_means_once(site, autojump_clock):
    await site.put(word="one")
    await site.run(alloc(templated(once=True)), seconds=1)
    await site.put(10, word="two")
    assert (out(site).read_text(), len(site.calls("start"))) == ("one", 1)


async def test_a_purged_variable_leaves_the_file_and_the_task(site, autojump_clock):
    await site.put(word="one")
    await site.run(alloc(templated()), seconds=1)
    await site.variables.delete("default", "nomad/jobs/job-a")
    await site.pass_time(10)
    assert (out(site).read_text(), site.status()) == ("one", "running")
    assert "Missing" in site.messages("t")


async def test_its_environment_reaches_the_config(site, autojump_clock):
    one = templated(
        "export WHY='no # way' # so\r\n", envvars=True, script={"start_error": "${WHY}"}
    )
    await site.run(alloc(one), seconds=1)
    assert site.state("t").events[-2].message == "no # way"


async def test_a_planted_link_is_not_followed_out(site, tmp_path_factory, autojump_clock):
    outside = tmp_path_factory.mktemp("outside")
    await site.put(word="one")
    await site.run(alloc(templated(dest_path="local/conf/out", change_mode="noop")), seconds=1)
    conf = site.allocs_dir / "a/t/local/conf"
    conf.rename(conf.with_name("old"))
    conf.symlink_to(outside)
    await site.put(10, word="two")
    assert (list(outside.iterdir()), site.status()) == ([], "failed")
    assert "leads out of the allocation" in site.messages("t")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"data": '{{ nomadVar "nomad/jobs/other" }}'}, "only the variables nomad/jobs, "),
        ({"data": '{{ nomadVar "nomad/jobs/job-a@other" }}'}, "another namespace"),
        ({"data": WORD.replace(".word", ".word | parseInt")}, "line 1: parseInt cannot use"),
        ({"data": WORD.replace(".word", "nomadVar .word")}, "only the variables"),
        ({"envvars": True}, "line 1: write KEY=value"),
        ({"data": "", "source_path": "local/none"}, "cannot read 't/local/none': no such file"),
        ({"data": "", "source_path": "../../b/file"}, "leads out of the allocation"),
        ({"dest_path": "../side/secrets/x"}, "another task's secrets"),
        ({"dest_path": "../alloc/logs/side.stdout.0"}, "alloc/logs, which is read-only"),
        ({"data": '{{ nomadService 1 (base64Decode "/w==") "web" }}'}, "is not UTF-8"),
        ({"data": '{{ env (sprig_repeat 1025 "x") }}'}, "over 1024 characters"),
        ({"data": 'A="\\ud800"', "envvars": True}, "line 1: a value holds half of a surrogate"),
    ],
)
async def test_a_failure_names_its_cause_and_no_secret(site, fields, words, autojump_clock):
    await site.put(word="hunter2")
    await site.run(alloc(templated(**fields), task("side")), seconds=10)
    assert site.status() == "failed"
    assert words in site.messages("t")
    assert "hunter2" not in repr(site.state("t"))


@pytest.mark.parametrize("data", [WORD, "{{ nomadVarListSafe }}"])
async def test_with_no_variables_it_says_so_and_does_not_wait(offline, data, autojump_clock):
    offline.has_variables = False
    async with offline.agent() as site:
        await site.run(alloc(templated(data)), seconds=1)
        assert site.status() == "failed"
        assert "`corelet run` has no variables" in site.messages("t")


@pytest.mark.parametrize(("allowed", "status"), [(True, "running"), (False, "failed")])
async def test_a_source_is_the_hosts_only_if_the_agent_allows_it(
    offline, tmp_path_factory, allowed, status, autojump_clock
):
    (source := tmp_path_factory.mktemp("host") / "file").write_text("{{ add 1 2 }}")
    offline.template_settings = TemplateSettings(reads_host_files=allowed)
    async with offline.agent() as site:
        await site.run(alloc(templated("", source_path=str(source))), seconds=1)
        assert site.status() == status
        assert not allowed or out(site).read_text() == "3"


async def test_the_agents_wait_is_for_a_template_with_none(offline, autojump_clock):
    offline.template_settings = TemplateSettings(wait=Wait(30, 60))
    async with offline.agent() as site:
        await site.put(word="one")
        await site.run(alloc(templated(wait=None, **SIGNAL)), seconds=1)
        await site.put(100, word="two")
        assert site.calls("SIGHUP") == [(31, "t")]
