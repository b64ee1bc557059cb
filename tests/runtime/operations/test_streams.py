import contextlib
import os
import shutil

import pytest
import trio

from corelet.runtime import LogCursor
from corelet.runtime.operations import Frame, OperationError, Position


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def logs(node, position=Position(), *, task="web", follow=False):  # noqa: B008
    return node.operations.logs("a", task, "stdout", position, follow=follow)


async def text_of(source):
    async with source as frames:
        return b"".join([frame.data async for frame in frames]).decode()


@pytest.mark.parametrize(
    ("position", "expected"),
    [
        (Position(), "abcdefgh"),
        (Position("start", 3), "defgh"),
        (Position("start", 4), "efgh"),
        (Position("start", 99), ""),
        (Position("end", 0), ""),
        (Position("end", 4), "efgh"),
        (Position("end", 99), "abcdefgh"),
    ],
)
async def test_a_position_counts_across_the_files_that_are_kept(node, position, expected):
    for index, text in (9, "abc"), (10, "def"), (11, "gh"), (12, ""):
        append(node.logs / f"web.stdout.{index}", text)
    append(node.logs / "web.stderr.9", "other")
    assert await text_of(logs(node, position)) == expected


async def test_following_crosses_rotation_and_ends_with_the_allocations_files(node, mock_clock):
    append(node.logs / "web.stdout.0", "old")
    async with logs(node, Position("end"), follow=True) as frames:
        append(node.logs / "web.stdout.0", "one")
        assert await anext(frames) == Frame(data=b"one", file="alloc/logs/web.stdout.0", offset=6)

        async def rotate():
            await trio.testing.wait_all_tasks_blocked()
            append(node.logs / "web.stdout.1", "two")
            (node.logs / "web.stdout.0").unlink()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(rotate)
            assert (await anext(frames)).data == b"two"
        shutil.rmtree(node.root)
        assert [frame async for frame in frames] == []


async def test_a_quiet_stream_has_heartbeats(node, autojump_clock):
    async with logs(node, follow=True) as frames:
        assert await anext(frames) == Frame()


async def test_another_streams_output_does_not_put_off_a_heartbeat(node, mock_clock, nursery):
    got = await nursery.start(follow, node)
    for _ in range(4):
        append(node.logs / "web.stderr.0", "x")
        await settle()
        mock_clock.jump(3)
    await settle()
    assert got == [b""]


async def follow(node, scope=None, *, task_status):
    got = []
    with scope or contextlib.nullcontext():
        async with logs(node, follow=True) as frames:
            task_status.started(got)
            async for frame in frames:
                got.append(frame.data)


async def settle():
    await trio.testing.wait_all_tasks_blocked(0.05)


async def wait_all_have(followers, text):
    with trio.fail_after(30):
        while any(len(b"".join(got)) < len(text) for got in followers):
            await settle()
    assert [b"".join(got).decode() for got in followers] == [text] * len(followers)


async def test_followers_share_each_read_across_rotation(node, nursery, monkeypatch):
    append(node.logs / "web.stdout.0", "old")
    followers = [await nursery.start(follow, node) for _ in range(50)]
    await wait_all_have(followers, text := "old")
    reads, read = [], LogCursor.read
    monkeypatch.setattr(LogCursor, "read", lambda *given: reads.append(1) or read(*given))
    for index, line in (0, "one"), (1, "two"), (1, "three"):
        append(node.logs / f"web.stdout.{index}", line)
        await wait_all_have(followers, text := text + line)
    assert len(reads) < len(followers)


async def test_a_follower_that_stalls_holds_up_nobody_and_misses_nothing(node, nursery):
    append(node.logs / "web.stdout.0", "a")
    async with logs(node, follow=True) as stalled:
        assert (await anext(stalled)).data == b"a"
        others = [await nursery.start(follow, node) for _ in range(2)]
        for text in "ab", "abc":
            append(node.logs / f"web.stdout.{len(text) - 2}", text[-1])
            await wait_all_have(others, text)
        assert [(await anext(stalled)).data for _ in range(2)] == [b"b", b"c"]


@pytest.mark.parametrize("leaving", [1, 2, 3])
async def test_the_followers_that_stay_carry_on_when_the_one_that_reads_leaves(
    node, nursery, leaving
):
    scopes = [trio.CancelScope() for _ in range(3)]
    followers = [await nursery.start(follow, node, scope) for scope in scopes]
    await settle()
    for scope in scopes[:leaving]:
        scope.cancel()
    await settle()
    append(node.logs / "web.stdout.0", "new")
    await wait_all_have([*followers[leaving:], await nursery.start(follow, node)], "new")


async def test_reading_without_following_ends_though_the_task_writes_on(node):
    append(node.logs / "web.stdout.0", "x")
    async with logs(node) as frames:
        count = 0
        async for _ in frames:
            append(node.logs / "web.stdout.0", "x")
            count += 1
            assert count < 5
    assert count == 1


async def test_a_secret_linked_among_the_logs_is_left_out(node):
    secret = node.root / "web/secrets/key"
    secret.write_text("secret")
    (node.logs / "web.stdout.0").symlink_to(secret)
    os.link(secret, node.logs / "web.stdout.1")
    os.mkfifo(node.logs / "web.stdout.2")
    append(node.logs / "web.stdout.3", "plain")
    assert await text_of(logs(node)) == "plain"


@pytest.mark.parametrize(("task", "why"), [("after", "not started"), ("x", "choose from 'web'")])
async def test_logs_that_do_not_exist(node, task, why):
    with pytest.raises(OperationError, match=why):
        await text_of(logs(node, task=task))


@pytest.mark.parametrize("end", [os.unlink, lambda path: path.rename(path.with_name("new"))])
async def test_a_followed_file_tells_of_truncation_and_of_its_end(node, mock_clock, end):
    path = node.root / "web/local/file"
    path.write_text("first")
    async with node.operations.read_file("a", "web/local/file", Position(), follow=True) as frames:
        assert (await anext(frames)).data == b"first"
        path.write_text("2")
        assert (await anext(frames)).event == "file truncated"
        assert (await anext(frames)).data == b"2"
        end(path)
        assert [frame.event async for frame in frames] == ["file deleted"]


def test_a_file_that_rotation_deletes_midway_does_not_end_the_read(tmp_path):
    for index, text in enumerate("abc"):
        append(tmp_path / f"web.stdout.{index}", text)
    chunks = LogCursor(tmp_path, "web", "stdout").read(100)
    assert next(chunks).data == b"a"
    (tmp_path / "web.stdout.1").unlink()
    assert [(chunk.data, chunk.follows_gap) for chunk in chunks] == [(b"c", True)]
