import pytest

from corelet.model import GitSource, SourceError, job_from_wire, parse_source, redacted, unsupported
from tests.model.jobs import T, with_task

FORGE = "https://github.com/a/b.git"


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("github.com/a/b", {"url": FORGE}),
        ("github.com/a/b/c/d?ref=v1", {"url": FORGE, "subdirectory": "c/d", "ref": "v1"}),
        ("git::github.com/a/b.git//c?depth=1", {"url": FORGE, "subdirectory": "c", "depth": 1}),
        ("git::https://u:p%40@h/r", {"url": "https://h/r", "login": "u:p@"}),
        ("git@h:a/b.git//c", {"url": "git@h:a/b.git", "subdirectory": "c"}),
        ("git::ssh://git@h:2222/r", {"url": "ssh://git@h:2222/r"}),
    ],
)
def test_git_sources(text, fields):
    assert parse_source(text, {}, "any") == GitSource(**fields)


def test_other_options_join_the_query_and_the_rest_of_it_is_untouched():
    source = parse_source("https://h/a.tar.gz?z=%2f+&archive=zip&a", {"k": "v w"}, "any")
    assert (source.url, source.archive) == ("https://h/a.tar.gz?z=%2f+&a&k=v+w", "zip")


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("s3::https://h/s3cret", "no 's3' getter"),
        ("hg::https://h/s3cret", "no 'hg' getter"),
        ("s3://bucket/s3cret", "from s3://"),
        ("bucket.s3.amazonaws.com/s3cret", "no scheme"),
        ("file:///etc/s3cret", "from file://"),
        ("/etc/s3cret", "no scheme"),
        ("git::file:///s3cret", "from file://"),
        ("git::/s3cret", "no scheme"),
        ("git::ext::sh -c s3cret", "no scheme"),
        ("git::--upload-pack=s3cret", "no scheme"),
        ("git::ssh://-oProxyCommand=s3cret/r", "no valid host"),
        ("git::ssh://-oProxyCommand=s3cret@h/r", "plain user"),
        ("git::git@-oProxyCommand=s3cret:r", "no scheme"),
        ("git::git@h:-s3cret", "no scheme"),
        ("git::https://h/r?ref=--orphan=s3cret", "its ref must"),
        ("git::https://h/r?depth=-s3cret", "its depth must"),
        ("git::https://h/r?checksum=s3cret", "no option 'checksum'"),
        ("git::https://h/r?sshkey=s3cret!", "base64"),
        ("git::https://h/r//../s3cret", "leads out"),
        ("https://me:s3cret/x@h/f", "no valid host"),
        ("https://h/f\ns3cret", "control character"),
        ("https://h/f?filename=../s3cret", "names no file"),
        ("https://h/s3cret/", "names no file"),
        ("https://h/f//s3cret", "only an archive"),
        ("https://h/f?archive=s3cret", "archive option"),
        ("https://h/s3cret.tar.zst", "zstd"),
        ("https://h/f?checksum=sha256:s3cret", "64 hex digits"),
        ("https://h/f?checksum=file:/etc/s3cret", "no scheme"),
    ],
)
def test_refusals_name_the_cause_and_quote_nothing(text, why):
    with pytest.raises(SourceError, match=why) as caught:
        parse_source(text, {}, "any")
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("git::https://me:s3cret@h/r?sshkey=s3cret", "git::https://...@h/r"),
        ("https://me:s3/cr@et@h/f#s3cret", "https://...@h/f"),
        ("https://me:s3?cret@h/f", "https://..."),
        ("https://h/f?to=a@b&key=s3cret", "https://..."),
    ],
)
def test_redacted(text, shown):
    assert redacted(text) == shown


@pytest.mark.parametrize(
    ("artifact", "keys"),
    [
        ({"GetterSource": "gcs::https://h/f"}, ["GetterSource"]),
        ({"GetterSource": "https://h/f", "GetterHeaders": {"A": "b\r\nC: d"}}, ["GetterHeaders"]),
        ({"GetterSource": "${meta.url}"}, []),
        ({"GetterSource": "https://h/f", "GetterOptions": {"checksum": "${meta.sum}"}}, []),
    ],
)
def test_a_job_is_refused_at_the_field(artifact, keys):
    problems = unsupported(job_from_wire(with_task(Artifacts=[artifact])))
    assert [problem.path for problem in problems] == [(*T, "Artifacts", 0, key) for key in keys]
