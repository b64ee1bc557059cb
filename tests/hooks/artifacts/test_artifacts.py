import base64
import bz2
import gzip
import hashlib
import os
import ssl
import subprocess
import tarfile
from pathlib import Path

import attrs
import pytest
import trio

from corelet.concurrency import Backoff
from corelet.hooks import Artifacts, ArtifactSettings, ArtifactStore, HookError
from corelet.hooks.artifacts import _hook, _http
from corelet.model import EventType
from tests.hooks.serving import link, serving, serving_as_trusted, tar, zip_of
from tests.model.jobs import with_task
from tests.placement.placing import place_all

TREE = {"app/a.txt": b"a", "app/sub/b.txt": b"b"}
SHA256 = hashlib.sha256(b"payload").hexdigest()


@pytest.fixture
def server():
    with serving() as running:
        running.routes["/data.txt"] = b"payload"
        yield running


@attrs.define
class Fetcher:
    setup_for: object
    tmp_path: Path
    host_env: dict = attrs.Factory(lambda: {"PATH": os.environ["PATH"]})
    events: list = attrs.Factory(list)
    hook: Artifacts = None

    @property
    def local(self):
        return self.tmp_path / "0/t/local"

    async def __call__(self, source, *, limits=None, filesystem="none", env=None, **fields):
        """The files in `local` afterwards."""
        [alloc] = place_all(with_task(Artifacts=[{"GetterSource": source, **fields}]))
        setup = attrs.evolve(
            self.setup_for(alloc, filesystem=filesystem),
            env=env or {},
            emit=lambda _type, message: self.events.append(message),
        )
        self.local.mkdir(parents=True, exist_ok=True)
        store = ArtifactStore(self.tmp_path / "store")
        host_env = {"HOME": str(self.tmp_path), **self.host_env}
        self.hook = Artifacts(ArtifactSettings(**limits or {}), store, host_env)
        try:
            await self.hook.prestart(setup)
        finally:
            assert list(store.directory.glob("*/*/work*")) == []
        found = (one for one in self.local.rglob("*") if one.is_file() and ".git" not in str(one))
        return {str(path.relative_to(self.local)): path.read_bytes() for path in found}

    async def failure(self, source, **options):
        with pytest.raises(HookError) as caught:
            await self(source, **options)
        assert caught.value.event == EventType.ARTIFACT_FAILED
        return str(caught.value)


@pytest.fixture
def fetch(setup_for, tmp_path, monkeypatch):
    monkeypatch.setattr(_hook, "_BACKOFF", Backoff(first_s=0))
    return Fetcher(setup_for, tmp_path)


@pytest.mark.parametrize(
    ("source", "content", "fields", "files"),
    [
        ("/f.txt", b"x", {}, {"f.txt": b"x"}),
        ("/f.txt?filename=g", b"x", {"RelativeDest": "${NOMAD_TASK_DIR}/in"}, {"in/g": b"x"}),
        ("/f.txt", b"x", {"GetterMode": "file", "RelativeDest": "local/a/g"}, {"a/g": b"x"}),
        ("/f.txt?token=1", b"x", {"GetterMode": "file"}, {"f.txt": b"x"}),
        ("/f.tar", tar(TREE), {}, TREE),
        ("/f.tgz", tar(TREE, "gz"), {"GetterMode": "dir"}, TREE),
        ("/f.tar.bz2", tar(TREE, "bz2"), {}, TREE),
        ("/f?archive=tar.xz", tar(TREE, "xz"), {}, TREE),
        ("/f.zip", zip_of(TREE), {}, TREE),
        ("/f.zip//a*/sub", zip_of(TREE), {}, {"b.txt": b"b"}),
        ("/f.zip", b"x", {"GetterOptions": {"archive": "false"}}, {"f.zip": b"x"}),
        ("/f.gz", gzip.compress(b"x"), {}, {"f": b"x"}),
        (
            "/f.bz2",
            bz2.compress(b"x"),
            {"GetterMode": "file", "RelativeDest": "local/g"},
            {"g": b"x"},
        ),
        ("/f.tar", tar({"/a": b"x", "d/l": link("../a")}), {}, {"a": b"x", "d/l": b"x"}),
        (
            "/f.tar",
            tar({"a": b"x", "b": {"type": tarfile.LNKTYPE, "linkname": "a"}}),
            {},
            {"a": b"x", "b": b"x"},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_arrives(fetch, server, source, content, fields, files):
    server.routes[source.partition("?")[0].partition("//")[0]] = content
    assert await fetch(server.url + source, **fields) == files


async def test_a_url_with_no_path_takes_the_destinations_name(fetch, server):
    server.routes["/"] = b"x"
    assert await fetch(server.url, RelativeDest="local/page.html") == {"page.html": b"x"}


async def test_a_restart_fetches_nothing_again(fetch, server):
    await fetch(f"{server.url}/data.txt")
    (fetch.local / "data.txt").write_text("edited")
    assert await fetch(f"{server.url}/data.txt") == {"data.txt": b"edited"}
    assert (len(server.requests), fetch.events) == (1, ["Client is downloading artifacts"])


async def test_an_archive_keeps_its_modes_but_not_setuid(fetch, server):
    server.routes["/f.tar"] = tar({"run": {"mode": 0o4750}, "key": {"mode": 0o600}})
    await fetch(f"{server.url}/f.tar")
    modes = [(fetch.local / name).stat().st_mode & 0o7777 for name in ("run", "key")]
    assert modes == [0o750, 0o600]


@pytest.mark.parametrize(
    "checksum",
    [
        f"sha256:{SHA256}",
        SHA256.upper(),
        f"md5:{hashlib.md5(b'payload').hexdigest()}",
        "file:URL/gnu",
        "file:URL/bsd",
    ],
)
async def test_checksums(fetch, server, checksum):
    server.routes["/gnu"] = f"\ufeff{'0' * 64}  other\r\n{SHA256} *./data.txt\r\n".encode()
    server.routes["/bsd"] = f"SHA256 (data.txt) = {SHA256}".encode()
    options = {"GetterOptions": {"checksum": checksum.replace("URL", server.url)}}
    server.routes["/data.txt"] = b"changed"
    assert "checksum is" in await fetch.failure(f"{server.url}/data.txt", **options)
    assert list(fetch.local.iterdir()) == []
    server.routes["/data.txt"] = b"payload"
    assert await fetch(f"{server.url}/data.txt", **options) == {"data.txt": b"payload"}


@pytest.mark.parametrize(
    ("entries", "why"),
    [
        ({"../x": b"x"}, "has .. in its name"),
        ({"l": link("OUTSIDE")}, "leads out"),
        ({"l": link("../../../outside")}, "leads out"),
        ({"a/up": link(".."), "l": link("a/up/..")}, "leads out"),
        ({"l": link("OUTSIDE"), "l/x": b"x"}, "both a link and"),
        ({"l": link("OUTSIDE"), "l/x": link("y")}, "both a link and"),
        ({"h": {"type": tarfile.LNKTYPE, "linkname": "OUTSIDE/kept"}}, "hard link to no file"),
        ({"null": {"type": tarfile.CHRTYPE}}, "a device"),
        ({"d/" * 101 + "x": b""}, "folders deep"),
        ({"x" * (2 << 20): b""}, "header is too large"),
        ({"first": b"text", "x" * (2 << 20): b""}, "header is too large"),
    ],
)
async def test_no_archive_reaches_outside(fetch, server, tmp_path, entries, why):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").touch()
    for entry in entries.values():
        if isinstance(entry, dict) and "linkname" in entry:
            entry["linkname"] = entry["linkname"].replace("OUTSIDE", str(outside))
    server.routes["/f.tgz"] = tar({"first": b"x", **entries}, "gz")
    assert why in await fetch.failure(f"{server.url}/f.tgz")
    assert [path.name for path in (*outside.iterdir(), *fetch.local.iterdir())] == ["kept"]


async def test_no_planted_link_is_written_through(fetch, server, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("kept")
    fetch.local.mkdir(parents=True)
    (fetch.local / "app").symlink_to(outside)
    (fetch.local / "data.txt").symlink_to(outside / "kept")
    server.routes["/f.zip"] = zip_of(TREE)
    assert "leads out of the allocation" in await fetch.failure(f"{server.url}/f.zip")
    assert (await fetch(f"{server.url}/data.txt"))["data.txt"] == b"payload"
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("kept", "kept")]


@pytest.mark.parametrize(
    ("destination", "filesystem", "why"),
    [
        ("${X}", "none", "leads out of the allocation"),
        ("dev", "chroot", "the task's /dev is the kernel's"),
        ("alloc/logs", "chroot", "alloc/logs, which is read-only"),
        ("${NOMAD_ALLOC_DIR}/logs/x", "none", "alloc/logs, which is read-only"),
    ],
)
async def test_destinations_that_are_refused(fetch, server, destination, filesystem, why):
    options = {"RelativeDest": destination, "filesystem": filesystem, "env": {"X": "../../x"}}
    assert why in await fetch.failure(f"{server.url}/data.txt", **options)
    assert server.requests == []


@pytest.mark.parametrize(
    ("destination", "folder"), [("/", "0/t"), ("bin", "0/t/bin"), ("alloc", "0/alloc")]
)
async def test_under_exec_it_may_go_anywhere_in_the_root(fetch, server, destination, folder):
    await fetch(f"{server.url}/data.txt", RelativeDest=destination, filesystem="chroot")
    assert (fetch.tmp_path / folder / "data.txt").read_bytes() == b"payload"


async def test_only_the_agents_own_folders_keep_their_modes(fetch, server):
    folder = {"type": tarfile.DIRTYPE, "mode": 0o750}
    server.routes["/f.tar"] = tar({".": folder, "local": folder, "app": folder})
    fetch.local.mkdir(parents=True)
    for own in (root := fetch.local.parent, fetch.local):
        own.chmod(0o777)
    await fetch(f"{server.url}/f.tar", RelativeDest=".")
    modes = [(root / name).stat().st_mode & 0o777 for name in (".", "local", "app")]
    assert modes == [0o777, 0o777, 0o750]


@pytest.mark.parametrize(
    ("destination", "entry", "why"),
    [
        ("../alloc", "logs/t.stdout.0", "into alloc/logs"),
        ("local/link", "t.stdout.0", "into alloc/logs"),
        ("../side", "secrets/x", "another task's secrets"),
    ],
)
async def test_nothing_is_put_in_logs_or_others_secrets(fetch, server, destination, entry, why):
    for folder in ("alloc/logs", "side/secrets", "t/local"):
        (fetch.tmp_path / "0" / folder).mkdir(parents=True)
    (fetch.local / "link").symlink_to("../../alloc/logs")
    server.routes["/f.tar"] = tar({entry: b"x"})
    assert why in await fetch.failure(f"{server.url}/f.tar", RelativeDest=destination)
    assert list(fetch.tmp_path.glob("0/[as]*/*/*")) == []


async def test_a_zips_list_of_entries_is_not_read_if_it_is_too_long(fetch, server):
    server.routes["/f.zip"] = zip_of({f"{index}{'x' * 60_000}": b"" for index in range(20)})
    why = await fetch.failure(f"{server.url}/f.zip", limits={"max_files": 2})
    assert "its list of entries is too long" in why


async def test_a_chain_of_tar_headers_is_damage_and_no_recursion_error(fetch, server):
    long_name = tarfile.TarInfo("x" * 200).tobuf(tarfile.GNU_FORMAT)[:1024]
    server.routes["/f.tar"] = long_name * 2000 + tar({"a": b"x"})
    assert "not a sound tar file" in await fetch.failure(f"{server.url}/f.tar")


@pytest.mark.parametrize(
    ("name", "content", "limits", "why"),
    [
        ("f", bytes(101), {"http_max_bytes": 100}, "Raise http_max_size"),
        ("f.zip", zip_of({"a": bytes(101)}), {"max_bytes": 100}, "Raise decompression_size_limit"),
        ("f.gz", gzip.compress(bytes(101)), {"max_bytes": 100}, "Raise decompression_size_limit"),
        ("f.tar", tar(TREE), {"max_files": 3}, "Raise decompression_file_count_limit"),
        ("f", lambda one: one.server.closing.wait(), {"http_timeout_s": 0.1}, "http_read_timeout"),
        ("f.zip", b"<html>", {}, "not a sound zip file"),
        ("f.tgz", tar(TREE, "gz")[:60], {}, "not a sound tgz file"),
        ("f", lambda one: one.answer(302, Location="/f"), {}, "redirects more than 10"),
        ("f", lambda one: one.answer(302, Location="file:///etc/passwd"), {}, "not valid HTTP"),
        ("f", lambda one: one.answer(200, b"x", **{"Content-Length": 9}), {}, "connection broke"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_limits_and_damage(fetch, server, name, content, limits, why):
    server.routes[f"/{name}"] = content
    assert why in await fetch.failure(f"{server.url}/{name}", limits=limits)
    assert list(fetch.local.iterdir()) == []


async def test_a_transient_fault_is_tried_again_and_progress_is_told(fetch, server, monkeypatch):
    monkeypatch.setattr(_hook, "_FIRST_PROGRESS_S", 0)
    statuses = [200, 503, 503]
    server.routes["/f"] = lambda one: one.answer(statuses.pop(), bytes(100_000))
    await fetch(f"{server.url}/f")
    assert ["503 Service Unavailable; trying again" in one for one in fetch.events[:3]] == [0, 1, 1]
    assert fetch.events[3].endswith("MB of 0.1 MB")


async def test_secrets_reach_only_their_server_and_no_event(fetch, server):
    with serving() as other:
        server.routes["/s3cret/f"] = lambda one: one.answer(302, Location=f"{other.url}/?s3cret")
        source = server.url.replace("//", "//me:s3cret@") + "/${T}/f?sig=s3cret%2F&archive=false"
        options = {"GetterHeaders": {"X-Token": "${T}"}, "env": {"T": "s3cret"}}
        message = await fetch.failure(source, **options)
    [(path, headers)], [(_, forwarded)] = server.requests, other.requests
    assert (path, headers["X-Token"]) == ("/s3cret/f?sig=s3cret%2F", "s3cret")
    assert headers["Authorization"] == f"Basic {base64.b64encode(b'me:s3cret').decode()}"
    assert forwarded["X-Token"] is forwarded["Authorization"] is None
    assert "404 Not Found" in message
    assert "s3cret" not in message + "".join(fetch.events)


async def test_a_certificate_is_checked_unless_insecure(fetch, tmp_path):
    pem = tmp_path / "both.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout -"
    pem.write_bytes(subprocess.run(make.split(), capture_output=True, check=True).stdout)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with serving(context) as server:
        server.routes["/f"] = b"x"
        assert "certificate is not trusted" in await fetch.failure(f"{server.url}/f")
        assert await fetch(f"{server.url}/f", GetterInsecure=True) == {"f": b"x"}
    assert "no connection to the server (" in await fetch.failure(
        f"{server.url}/f", RelativeDest="secrets"
    )


async def test_an_authority_that_the_host_trusts_is_enough(fetch, tmp_path, monkeypatch):
    monkeypatch.setattr(_http, "_tls_context", _http._tls_context.__wrapped__)
    with serving_as_trusted(tmp_path, monkeypatch) as server:
        server.routes["/f"] = b"x"
        assert await fetch(f"{server.url}/f") == {"f": b"x"}


@pytest.fixture
def repository(tmp_path, server):
    """`main` has a newer file than the tag `v1`. The other branches misbehave."""
    script = """
        git init -q -b main; git config user.name t; git config user.email t@example.test
        mkdir app; echo 1 > app/version; git add .; git commit -qm 1; git tag v1
        echo 2 > app/version; git commit -qam 2
        git checkout -qb link main; ln -s /etc/passwd out; git add .; git commit -qm link
        git checkout -qb module main
        git -c protocol.file.allow=always submodule -q add "file://$PWD" inner
        git commit -qm module
        git checkout -q main; git clone -q --bare . ../bare; git -C ../bare update-server-info
    """
    (folder := tmp_path / "repository").mkdir()
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True, env={"PATH": os.environ["PATH"]})
    server.add_folder("/r.git", tmp_path / "bare")
    return f"git::{server.url}/r.git"


@pytest.mark.parametrize(
    ("suffix", "files"), [("", {"app/version": b"2\n"}), ("//app?ref=v1", {"version": b"1\n"})]
)
async def test_git(fetch, repository, suffix, files):
    assert await fetch(repository + suffix) == files


async def test_a_git_login_is_sent_and_not_kept(fetch, server, repository):
    await fetch(repository.replace("//", "//me:s3cret@"))
    basic = base64.b64encode(b"me:s3cret").decode()
    assert {headers["Authorization"] for _, headers in server.requests} == {f"Basic {basic}"}
    kept = b"".join(path.read_bytes() for path in fetch.local.rglob("*") if path.is_file())
    assert b"r.git" in kept and b"s3cret" not in kept and basic.encode() not in kept


@pytest.mark.parametrize(
    ("suffix", "limits", "why"),
    [
        ("?ref=link", {}, "its link 'out' leads out"),
        ("?ref=module", {}, "transport 'file' not allowed"),
        ("?ref=missing", {}, "git failed: fatal: invalid reference: missing"),
        ("", {"max_bytes": 1000}, "Raise decompression_size_limit"),
    ],
)
async def test_git_refusals(fetch, repository, suffix, limits, why):
    assert why in await fetch.failure(repository + suffix, limits=limits)
    assert list(fetch.local.iterdir()) == []


async def test_a_repository_1500_folders_deep_is_refused_and_cleared_away(fetch, server, tmp_path):
    path, bare = "d/" * 1500 + "f", tmp_path / "bare"
    commit = (
        f"commit refs/heads/main\ncommitter t <t> 0 +0000\ndata 0\nM 644 inline {path}\ndata 0\n"
    )
    git = {"check": True, "env": {"PATH": os.environ["PATH"]}}
    await trio.run_process(["git", "init", "-q", "--bare", "-b", "main", bare], **git)
    await trio.run_process(
        ["git", "-C", bare, "fast-import", "--quiet"], stdin=commit.encode(), **git
    )
    await trio.run_process(["git", "-C", bare, "update-server-info"], **git)
    server.add_folder("/r.git", bare)
    assert "over 100 folders deep" in await fetch.failure(f"git::{server.url}/r.git")


def pretend_ssh(fetch, script):
    (program := fetch.tmp_path / "ssh").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    fetch.host_env["PATH"] = f"{fetch.tmp_path}:{fetch.host_env['PATH']}"


async def test_git_over_ssh_with_a_key_and_a_depth(fetch, repository, tmp_path):
    pretend_ssh(fetch, f'cp -p "$4" {tmp_path}/key; exec git upload-pack {tmp_path}/bare')
    options = {"sshkey": base64.b64encode(b">>>key").decode(), "depth": "1", "ref": "v1"}
    assert await fetch("git@127.0.0.1:r.git", GetterOptions=options) == {"app/version": b"1\n"}
    key = tmp_path / "key"
    assert (key.read_text(), key.stat().st_mode & 0o777) == (">>>key\n", 0o600)
    assert (fetch.local / ".git/shallow").exists()


async def test_a_stop_ends_git_and_its_children(fetch, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    pretend_ssh(fetch, f"exec 9> {fifo}; echo $$ >&9; exec sleep 600")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(fetch, "git@127.0.0.1:r.git")
        ssh = await trio.open_file(fifo)
        assert int(await ssh.readline()) in fetch.hook.pids()
        nursery.cancel_scope.cancel()
    async with ssh:
        assert await ssh.read() == ""  # Its end of the FIFO has closed.
