"""The exec driver's isolation, as the kernel reports it."""

import contextlib
import os
import pwd
import subprocess
import tempfile
from pathlib import Path
from signal import SIGINT

import pytest

from corelet.drivers import DriverError, Host, Mount
from corelet.drivers.exec import (
    DEFAULT_CHROOT,
    AllowedModes,
    ExecConfig,
    ExecDriver,
    ExecPluginConfig,
)
from corelet.drivers.keeper import open_keeper
from corelet.drivers.keeper._process.overlay import MAX_ENTRIES
from corelet.drivers.raw_exec import RawExecConfig, RawExecDriver, RawExecPluginConfig
from integration.support.keeper_bench import open_bench
from tests.drivers.keeper.support import logged, read_all, status, until
from tests.support import require

DEFAULT_BINDS = {path: path for path in DEFAULT_CHROOT}
NOBODY = pwd.getpwnam("nobody")


@pytest.fixture
def bench(tmp_path):
    with open_bench(tmp_path) as bench:
        yield bench


@pytest.fixture
async def keeper(bench, tmp_path):
    async with open_keeper(tmp_path / "keeper", outlive=False) as keeper:
        yield keeper


def make_driver(keeper, chroot_env=None, **plugin):
    host = Host(agent_id="agent", keeper=keeper, chroot_env=chroot_env)
    return ExecDriver(ExecPluginConfig(**plugin), host)


def sh(script="exec sleep 600", **options):
    return ExecConfig(command="sh", args=("-c", script), **options)


async def output_of(driver, run):
    await driver.start(run)
    result = await driver.wait(run)
    await driver.destroy(run)
    assert (result.exit_code, logged(run, "stderr")) == (0, "")
    return logged(run)


def own_namespaces(pid):
    """Those that the process does not share with us."""
    kinds = ("pid", "mnt", "ipc", "net", "uts")
    return {k for k in kinds if not os.path.samefile(f"/proc/{pid}/ns/{k}", f"/proc/self/ns/{k}")}


def mounts(pid):
    """The options of each mount point."""
    lines = [line.split() for line in Path(f"/proc/{pid}/mountinfo").read_text().splitlines()]
    return {fields[4]: fields[5].split(",") for fields in lines}


@pytest.mark.parametrize(
    ("options", "plugin", "expected"),
    [
        ({}, {}, {"mnt", "pid", "ipc"}),
        ({"pid_mode": "host"}, {"allowed_modes": AllowedModes(pid_mode=("host",))}, {"mnt", "ipc"}),
        ({}, {"default_ipc_mode": "host"}, {"mnt", "pid"}),
    ],
)
async def test_a_task_and_its_session_have_its_namespaces(bench, keeper, options, plugin, expected):
    driver, run = make_driver(keeper, **plugin), bench.run(config=sh(**options))
    assert (await driver.fingerprint()).healthy
    task = (await driver.start(run)).pid
    assert own_namespaces(task) == expected
    before = bench.pids(run)
    async with driver.exec(run, ["sleep", "600"], tty=False):
        (session,) = set(bench.pids(run)) - set(before)
        for kind in expected:
            assert os.path.samefile(f"/proc/{session}/ns/{kind}", f"/proc/{task}/ns/{kind}")
        for field in ("Uid", "Gid", "Groups", "CapEff", "CapBnd", "NoNewPrivs"):
            assert status(session)[field] == status(task)[field]


@pytest.mark.parametrize(
    ("user", "options", "capabilities"),
    [
        ("", {}, 1 << 10),
        ("", {"cap_add": ("chown",)}, 1 << 10 | 1),
        ("root", {}, 0xA80405FB),
        ("", {"cap_drop": ("all",)}, 0),
        ("root", {"cap_drop": ("all",), "cap_add": ("net_raw",)}, 1 << 13),
    ],
)
async def test_user_and_capabilities(bench, keeper, user, options, capabilities):
    run = bench.run(config=sh(**options), user=user)
    seen = status((await make_driver(keeper, allow_caps=("all",)).start(run)).pid)
    entry = pwd.getpwnam(user or "nobody")
    assert seen["Uid"].split() == [str(entry.pw_uid)] * 4
    assert seen["Gid"].split() == [str(entry.pw_gid)] * 4
    assert seen["NoNewPrivs"] == "1"
    for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb"):
        assert int(seen[f"Cap{kind}"], 16) == capabilities


async def test_only_the_tasks_own_places_are_writable_and_the_host_sees_no_mount(bench, keeper):
    driver, run = make_driver(keeper), bench.run(config=sh(), user="root")
    pid = (await driver.start(run)).pid
    seen = mounts(pid)
    writable = {path for path, options in seen.items() if "rw" in options}
    own = {"/", "/alloc", "/local", "/secrets", "/tmp"}
    assert writable == own | {"/proc", "/dev/pts", "/dev/shm", "/dev/mqueue"}
    assert {"/alloc/logs", "/usr", "/etc", "/proc/sys", "/sys"} <= seen.keys()
    assert all("nodev" in seen[path] for path in own | {"/dev/shm"})
    with pytest.raises(OSError, match="Read-only file system"):
        Path(f"/proc/{pid}/root/etc/file").touch()
    assert all(mounts(other) == seen for other in bench.pids(run))
    assert not [path for path in mounts("self") if path.startswith(str(bench.base))]


async def test_the_task_writes_its_directories_and_has_devices(bench, keeper):
    script = """set -e; pwd; echo $$
    for folder in /alloc /local /secrets /tmp /dev/shm; do echo data > $folder/file; done
    head -c 3 /dev/zero | wc -c; echo gone > /dev/null; echo reopened > /dev/stdout"""
    run = bench.run(config=sh(script, cap_drop=("all",)))
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", run.dirs.secrets], check=True)
    try:
        assert (await output_of(make_driver(keeper), run)).split() == ["/", "2", "3", "reopened"]
        for folder in (run.dirs.alloc, run.dirs.local, run.dirs.secrets, run.dirs.root / "tmp"):
            assert (folder / "file").stat().st_uid == NOBODY.pw_uid
    finally:
        subprocess.run(["umount", run.dirs.secrets], check=True)


async def test_a_sessions_terminal_is_the_sandboxs_own(bench, keeper):
    driver, run = make_driver(keeper), bench.run(config=sh())
    await driver.start(run)
    async with driver.exec(run, ["tty"], tty=True) as session:
        assert await read_all(session.stdout) == "/dev/pts/0\r\n"


async def test_chroot_env_takes_files_folders_and_links(bench, keeper, tmp_path):
    (tmp_path / "folder").mkdir(mode=0o755)
    (tmp_path / "folder/one").write_text("1\n")
    (tmp_path / "file").write_text("2\n")
    (tmp_path / "link").symlink_to("folder")
    binds = DEFAULT_BINDS | {
        str(tmp_path / "file"): "/deep/down/file",
        str(tmp_path / "link"): "/linked",
        str(tmp_path / "missing"): "/missing",
        "/etc/passwd": "/etc/passwd",
    }
    run = bench.run(config=sh("/bin/cat /linked/one /deep/down/file && test ! -e /missing"))
    assert await output_of(make_driver(keeper, binds), run) == "1\n2\n"


async def test_an_entry_below_a_linked_entry_comes_with_it(bench, keeper):
    """As `/bin/sh` does with `/bin`, where that is a link into `/usr`."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:  # The task has its own /tmp.
        usr, link = Path(home, "usr"), Path(home, "bin")
        (usr / "bin").mkdir(parents=True)
        (usr / "bin/file").write_text("1\n")
        link.symlink_to("usr/bin")
        binds = DEFAULT_BINDS | {str(path): str(path) for path in (usr, link, link / "file")}
        run = bench.run(config=sh(f"/bin/cat {link}/file"))
        assert await output_of(make_driver(keeper, binds), run) == "1\n"


async def test_a_resolv_conf_that_links_out_of_the_root_still_works(bench, keeper, tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/resolv.conf").symlink_to("/run/elsewhere/resolv.conf")
    binds = {path: path for path in DEFAULT_CHROOT if path != "/etc"} | {f"{tmp_path}/etc": "/etc"}
    run = bench.run(config=ExecConfig(command="cat", args=("/etc/resolv.conf",)))
    assert await output_of(make_driver(keeper, binds), run) == Path("/etc/resolv.conf").read_text()


async def test_a_root_with_no_sleep_still_has_its_first_process(bench, keeper):
    binds = {path: path for path in ("/lib", "/lib64")} | {"/bin/sh": "/bin/sh"}
    run = bench.run(config=sh("echo $$ /bin/*"))
    assert await output_of(make_driver(keeper, binds), run) == "2 /bin/sh\n"


async def test_the_first_process_weighs_next_to_nothing(bench, keeper):
    require(
        os.uname().machine in ("x86_64", "aarch64"), "there is no such program for this machine"
    )
    run = bench.run(config=sh("exec sleep 1000"))
    started = await make_driver(keeper).start(run)
    (first,) = set(bench.pids(run)) - {started.pid}
    await until(lambda: Path(f"/proc/{first}/comm").read_text() == ".corelet-init\n")
    rollup = Path(f"/proc/{first}/smaps_rollup").read_text()
    assert int(rollup.partition("Pss:")[2].split()[0]) <= 8 * os.sysconf("SC_PAGESIZE") // 1024


async def test_first_processes_share_a_file_that_no_task_can_change(bench, tmp_path):
    require(
        os.uname().machine in ("x86_64", "aarch64"), "there is no such program for this machine"
    )
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "noexec", "tmpfs", disk], check=True)
    try:
        (disk / "init").touch()  # As after a power cut.
        async with open_keeper(disk, outlive=False) as keeper:
            for name in ("one", "two"):
                run = bench.run(name, config=sh())
                started = await make_driver(keeper).start(run)
                (first,) = set(bench.pids(run)) - {started.pid}
                await until(lambda first=first: status(first)["Name"] == ".corelet-init")
                assert os.path.samefile(f"/proc/{first}/exe", disk / "init")
                assert status(first)["Uid"].split() == [str(NOBODY.pw_uid)] * 4
            script = "chmod 777 /dev/.corelet-init /proc/1/exe 2>/dev/null; true"
            await output_of(make_driver(keeper), bench.run(user="root", config=sh(script)))
            assert (disk / "init").stat().st_mode & 0o777 == 0o111
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize(
    ("inside", "complaint"),
    [("/etc/not_on_the_host", "must exist in that entry"), ("/local/x", "the task has its own")],
)
async def test_a_mount_that_would_write_on_the_host_is_refused(bench, keeper, inside, complaint):
    run = bench.run(config=sh())
    with pytest.raises(DriverError, match=complaint):
        await make_driver(keeper, DEFAULT_BINDS | {str(run.dirs.alloc): inside}).start(run)
    await until(lambda: not bench.pids(run))


async def test_the_root_is_the_tasks_directory_and_is_kept_for_its_next_run(bench, keeper):
    driver = make_driver(keeper)
    script = "mkdir -p ./app && echo run >> ./app/count && cat app/count"
    await output_of(driver, bench.run(config=sh(script)))
    run = bench.run(config=sh(script))
    await output_of(driver, run)
    assert (run.dirs.root / "app/count").read_text() == "run\nrun\n"


@pytest.mark.parametrize("user", ["nobody", "root"])
async def test_a_task_reads_the_logs_and_cannot_change_them(bench, keeper, user):
    script = """cd /alloc; exec 2> /dev/null; cat logs/sibling.stdout.0
    rm -f logs/sibling.stdout.0 && echo removed
    (echo forged >> logs/sibling.stdout.0) && echo appended
    touch logs/sibling.stdout.1 && echo created
    mv logs other && echo moved
    true"""
    run = bench.run(config=sh(script), user=user)
    (run.logs.directory / "sibling.stdout.0").write_text("real\n")
    assert await output_of(make_driver(keeper), run) == "real\n"


async def test_links_in_place_of_mount_points_lead_nowhere(bench, keeper, tmp_path):
    """The task leaves them for its next run, at the folders that the keeper mounts on."""
    volume, outside = tmp_path / "volume", tmp_path / "outside"
    for folder in (volume, outside):
        folder.mkdir()
    given = (Mount(source=volume, target="/a"), Mount(source=outside, target="/b/below"))
    run = bench.run(config=sh("ls /proc/self/ns/mnt /dev/null /etc/passwd /b/below"), mounts=given)
    for name in ("proc", "sys", "dev", "etc", "alloc", "bin", "lib"):
        (run.dirs.root / name).symlink_to(outside)
    (run.dirs.root / "b").symlink_to("/a")
    (run.dirs.root / "usr").write_text("data")
    await output_of(make_driver(keeper), run)
    assert [*volume.iterdir(), *outside.iterdir()] == []
    assert [path.read_text() for path in run.dirs.root.glob("usr.moved-*")] == ["data"]


async def test_its_own_files_show_among_the_hosts_and_open_no_closed_folder(
    bench, keeper, tmp_path
):
    host = tmp_path / "host"
    script = """cd /opt; cat hosts both new open/new own/new mounted/hosts mounted/new kept/hosts
    tool; exec 2> /dev/null; cat closed/hosts; touch new own/other; true"""
    run = bench.run(config=sh(script))
    own = run.dirs.root / "opt"
    with contextlib.ExitStack() as stack:
        for name in ("mounted", "kept"):
            (host / name).mkdir(parents=True)
            subprocess.run(["mount", "-t", "tmpfs", "tmpfs", host / name], check=True)
            stack.callback(subprocess.run, ["umount", host / name], check=True)
        for base, text, names in (
            (host, "host", "hosts both open/hosts closed/hosts mounted/hosts kept/hosts"),
            (own, "own", "both new open/new own/new closed/new mounted/new"),
            (run.dirs.root, "#!/bin/sh\necho tool", "bin/tool"),
        ):
            for name in names.split():
                (base / name).parent.mkdir(exist_ok=True)
                (base / name).write_text(f"{text}\n")
                (base / name).chmod(0o777)
        (host / "closed").chmod(0o700)
        seen = await output_of(make_driver(keeper, DEFAULT_BINDS | {str(host): "/opt"}), run)
    assert " ".join(seen.split()) == "host own own own own host own host tool"
    assert not (own / "own/other").exists() and not (host / "new").exists()


@pytest.mark.parametrize("count", [MAX_ENTRIES, MAX_ENTRIES + 1])
async def test_the_limit_on_its_own_files_among_the_hosts(bench, keeper, count):
    run = bench.run(config=sh("ls /etc | grep -c ^own-"))
    (run.dirs.root / "etc").mkdir()
    for number in range(count):
        (run.dirs.root / f"etc/own-{number}").touch()
    if count > MAX_ENTRIES:
        with pytest.raises(DriverError, match="there are over 1000"):
            await make_driver(keeper).start(run)
    else:
        assert await output_of(make_driver(keeper), run) == f"{count}\n"


@pytest.mark.parametrize("name", ["local", "secrets", "tmp"])
async def test_a_link_in_place_of_a_task_directory_is_not_mounted(bench, keeper, tmp_path, name):
    run = bench.run(config=sh(f"touch /{name}/file"))
    (tmp_path / "other").mkdir()
    (run.dirs.root / name).rmdir()
    (run.dirs.root / name).symlink_to(tmp_path / "other")
    with pytest.raises(DriverError, match="not a link"):
        await make_driver(keeper).start(run)
    assert list((tmp_path / "other").iterdir()) == []


async def test_a_program_outside_the_root_is_not_found(bench, keeper, tmp_path):
    (tmp_path / "tool").write_text("#!/bin/sh\n")
    with pytest.raises(DriverError, match="see chroot_env"):
        await make_driver(keeper).start(bench.run(config=ExecConfig(command=f"{tmp_path}/tool")))


async def test_a_stop_ends_the_task_and_all_that_it_started(bench, keeper):
    driver = make_driver(keeper)
    run = bench.run(config=sh("setsid sleep 600 & echo ready; exec sleep 600"))
    started = await driver.start(run)
    await until(lambda: logged(run) and status(started.pid)["Name"] == "sleep")
    await driver.stop(run, SIGINT)
    assert (await driver.wait(run)).signal == SIGINT
    await until(lambda: not bench.pids(run))


async def test_raw_exec_changes_user_and_nothing_else(bench, keeper):
    config = RawExecConfig(command="sleep", args=("600",), work_dir="/")
    driver = RawExecDriver(RawExecPluginConfig(enabled=True), Host(agent_id="agent", keeper=keeper))
    pid = (await driver.start(bench.run(config=config, user="nobody"))).pid
    seen = status(pid)
    assert (seen["Uid"].split()[0], seen["Groups"]) == (str(NOBODY.pw_uid), str(NOBODY.pw_gid))
    assert int(seen["CapEff"], 16) == 0 and own_namespaces(pid) == set()


async def test_ulimits_and_shm_size_hold_for_the_task_and_its_commands(bench, keeper):
    script = "ulimit -Sn; ulimit -Hn; ulimit -v; echo $(($(stat -f -c '%b * %S' /dev/shm)))"
    options = {"ulimit": {"nofile": "20:300", "as": str(16 << 20)}, "shm_size": 3 << 20}
    driver, run = make_driver(keeper), bench.run(config=sh(f"{script}; exec sleep 600", **options))
    expected = f"20\n300\n16384\n{3 << 20}\n"
    await driver.start(run)
    await until(lambda: logged(run) == expected)
    async with driver.exec(run, ["sh", "-c", script], tty=False) as session:
        assert await read_all(session.stdout) == expected
    await driver.destroy(run)


async def test_a_ulimit_that_the_kernel_refuses_is_named(bench, keeper):
    run = bench.run(config=sh(ulimit={"nofile": "-1"}))
    with pytest.raises(DriverError, match=r"cannot raise the ulimit nofile above \d+.*fs.nr_open"):
        await make_driver(keeper).start(run)
    await keeper.forget(run)
