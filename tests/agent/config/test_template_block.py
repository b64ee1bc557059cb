import math

import pytest

from corelet.hooks.templates import TemplateSettings, Wait
from corelet.model import TemplateWait

SECOND = 10**9


@pytest.fixture
def settings(load):
    return lambda text: load(f"client {{\n template {{\n{text}\n}}\n}}").client.templates


def test_an_empty_block_changes_nothing(settings):
    assert settings("") == TemplateSettings()


def test_every_setting_is_read(settings):
    found = settings("""
        function_denylist = ["plugin", "sprig_*"]
        disable_file_sandbox = true
        use_client_consul_token = true
        max_stale = "0s"
        block_query_wait = "90s"
        wait { min = "1s" }
        consul_retry { attempts = 0 }
        vault_retry { backoff = "2s" }
        nomad_retry { max_backoff = "0s" }
    """)
    assert found.denied_functions == ("plugin", "sprig_*")
    assert (found.reads_host_files, found.lends_consul_token) == (True, True)
    assert (found.max_stale_s, found.block_query_wait_s, found.wait) == (0, 90, Wait(1, 240))
    assert not found.consul_retry.is_used_up(10**6)
    assert (found.vault_retry.attempts, found.vault_retry.backoff.first_s) == (12, 2)
    assert found.nomad_retry.backoff.most_s == math.inf


def test_bounds_hold_a_templates_own_wait_and_not_the_default(settings):
    found = settings('wait_bounds {\n min = "10s"\n max = "20s"\n}')
    assert found.wait_of(None) == Wait(5, 240)
    assert found.wait_of(TemplateWait(min_ns=0)) == Wait(10, 10)
    assert found.wait_of(TemplateWait(min_ns=15 * SECOND, max_ns=99 * SECOND)) == Wait(15, 20)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('wait {\n min = "9s"\n max = "2s"\n}', "its min is over its max"),
        ('consul_retry { backoff = "0s" }', 'at least "10ms"'),
        ('max_stall = "1s"', "max_stale"),
    ],
)
def test_a_mistake_is_named(settings, text, words):
    with pytest.raises(Exception, match=words):
        settings(text)
