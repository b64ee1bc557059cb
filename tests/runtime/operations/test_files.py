import os
import socket

import pytest

from corelet.runtime.operations import OperationError, _files, file_to_wire
from corelet.runtime.operations._files import AllocFiles


@pytest.fixture
def files(tmp_path):
    root = tmp_path / "a"
    for folder in "web/local", "web/secrets/deep", "web/private", "alloc/secrets":
        (root / folder).mkdir(parents=True)
    (tmp_path / "outside").write_text("outside")
    (root / "web/local/file").write_text("plain")
    (root / "alloc/secrets/file").write_text("plain")
    for name in "secrets/key", "secrets/deep/key", "private/key":
        (root / "web" / name).write_text("secret")
    links = {
        "inside": "file",
        "absolute": root / "web/local/file",
        "up": "../..",
        "out": tmp_path / "outside",
        "out-relative": "../../../outside",
        "out-by-root": root / "../outside",
        "folder-out": tmp_path,
        "key": "../secrets/key",
        "secrets": root / "web/secrets",
        "loop": "loop",
    }
    for name, target in links.items():
        (root / "web/local" / name).symlink_to(target)
    os.link(root / "web/secrets/deep/key", root / "web/local/hard-key")
    os.link(root / "web/local/file", root / "web/local/hard")
    os.mkfifo(root / "web/local/fifo")
    return AllocFiles(root, ("web",))


def read(files, path):
    with open(files.open(path)) as file:
        return file.read()


@pytest.mark.parametrize(
    "path",
    [
        "web/local/file",
        "/web//local/./file",
        "alloc/../web/local/inside",
        "web/local/absolute",
        "web/local/up/web/local/file",
        "web/local/hard",
        "alloc/secrets/file",
    ],
)
def test_files_inside_are_served(files, path):
    assert read(files, path) == "plain"


@pytest.mark.parametrize("method", ["open", "stat", "entries"])
@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("../outside", "leads out"),
        ("web/../../a/web/local/file", "leads out"),
        ("web/local/out", "leads out"),
        ("web/local/out-relative", "leads out"),
        ("web/local/out-by-root", "leads out"),
        ("web/local/folder-out/outside", "leads out"),
        ("web/local/up/..", "leads out"),
        ("web/secrets", "secrets"),
        ("web/secrets/key", "secrets"),
        ("web/secrets/no-such-key", "secrets"),
        ("/web/./local/..//secrets/key", "secrets"),
        ("web/private/key", "secrets"),
        ("web/local/key", "secrets"),
        ("web/local/secrets/deep/key", "secrets"),
        ("web/local/hard-key", "secrets"),
    ],
)
def test_forbidden_paths(files, method, path, why):
    with pytest.raises(OperationError, match=why) as refusal:
        getattr(files, method)(path)
    assert refusal.value.kind == "forbidden"


@pytest.mark.parametrize(
    ("path", "kind", "why"),
    [
        ("web/local/fifo", "invalid", "not a regular file"),
        ("web/local", "invalid", "is a directory"),
        ("web/local/loop", "invalid", "over 256 parts"),
        ("web/\0", "invalid", "NUL"),
        ("x" * 300, "invalid", "too long"),
        ("web/local/none", "missing", "no such file"),
        ("web/local/file/below", "missing", "not a directory"),
    ],
)
def test_what_cannot_be_read(files, path, kind, why):
    before = os.listdir("/proc/self/fd")
    with pytest.raises(OperationError, match=why) as refusal:
        files.open(path)
    assert refusal.value.kind == kind
    assert os.listdir("/proc/self/fd") == before


def test_a_folder_swapped_for_a_link_after_its_check_is_not_followed(files, monkeypatch, tmp_path):
    (tmp_path / "file").write_text("outside")
    real_open = os.open

    def swap_then_open(name, *arguments, **options):
        if name == "file":
            (files.root / "web/local").rename(files.root / "web/moved")
            (files.root / "web/local").symlink_to(tmp_path)
        return real_open(name, *arguments, **options)

    monkeypatch.setattr(os, "open", swap_then_open)
    assert read(files, "web/local/file") == "plain"
    assert (files.root / "web/local/file").read_text() == "outside"


def test_a_listing_describes_links_and_odd_files_as_go_does(files, monkeypatch):
    folder = files.root / "alloc"
    monkeypatch.chdir(folder)
    folder.chmod(0o1777)
    os.symlink("/", "link")
    os.mkfifo("pipe", 0o600)
    os.close(os.open(b"z\xff", os.O_CREAT, 0o400))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    listed = {one["Name"]: one["FileMode"] for one in map(file_to_wire, files.entries("alloc"))}
    assert list(listed) == ["link", "pipe", "secrets", "socket", "z\ufffd"]
    assert [mode[0] for mode in listed.values()] == list("LpdS-")
    assert file_to_wire(files.stat("alloc"))["FileMode"] == "dtrwxrwxrwx"


def test_a_huge_directory_is_refused(files, monkeypatch):
    monkeypatch.setattr(_files, "MAX_ENTRIES", 3)
    with pytest.raises(OperationError, match="over 3 entries"):
        files.entries("web/local")
