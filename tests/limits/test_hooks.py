"""The limits on templates and artifacts. Each figure is the one in docs/limits.md."""

import gzip
import hashlib
import shutil
from pathlib import Path

import pytest
import trio

from corelet.gotemplate import Answer
from corelet.hooks import HookError, Renderer
from corelet.hooks.templates._renderer import RenderError
from corelet.model import Template
from tests.hooks.artifacts.test_artifacts import Fetcher
from tests.hooks.conftest import setup_for  # noqa: F401
from tests.hooks.serving import serving, tar, zip_of
from tests.hooks.site import Site
from tests.limits.capped import case_id, check_limit, slow
from tests.runtime.harness import alloc, task

MIB = 1 << 20


async def render(source):
    """In the renderer's own process, so its limits on memory and cpu time hold too."""
    renderer = Renderer()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(renderer.serve)
        try:
            await renderer.render(Template(), source, lambda query: Answer.of(""))
        except RenderError as error:
            return str(error)
        finally:
            nursery.cancel_scope.cancel()


async def source(size):
    return await render("{{ 1 }}".ljust(size, "x"))


async def result(size):
    whole = f'{{{{ range loop {size // 65536} }}}}{{{{ sprig_repeat 65536 "x" }}}}{{{{ end }}}}'
    return await render(whole + "x" * (size % 65536))


async def loop_turns(count):
    return await render(f"{{{{ range {count} }}}}{{{{ end }}}}")


async def nested_calls(depth):
    again = '{{ if gt . 1 }}{{ template "a" (. | subtract 1) }}{{ end }}'
    return await render(f'{{{{ define "a" }}}}{again}{{{{ end }}}}{{{{ template "a" {depth} }}}}')


def asking(count):
    return f'{{{{ range $n := loop {count} }}}}{{{{ env (print "A" $n) }}}}{{{{ end }}}}'


async def lookups(count):
    return await start(count, asking(count))


async def lookups_of_a_task(count):
    return await start(count, *[asking(2000)] * (count // 2000), asking(count % 2000))


async def characters_of_a_lookup(count):
    return await start(count, f'{{{{ env (sprig_repeat {count} "x") }}}}')


async def environment(size):
    return await start(
        size,
        "A=".ljust(MIB, "x"),
        "B=".ljust(MIB, "x"),
        "C=".ljust(size % MIB + 3, "x"),
        envvars=True,
    )


async def start(count, *texts, **fields):
    templates = tuple(
        Template(embedded_tmpl=text, dest_path=f"local/{index}", **fields)
        for index, text in enumerate(texts)
    )
    Path(str(count)).mkdir()
    async with Site(Path(str(count)).absolute()).agent() as site:
        await site.run(alloc(task("t", fields={"templates": templates})))
        while site.status() == "pending":
            await site.client.runners["a"].wait_changed()
        return "" if site.status() == "running" else site.messages("t")


@pytest.mark.parametrize(
    ("attempt", "most", "words"),
    [
        slow(source, MIB, "1048576"),
        slow(result, 8 * MIB, "output"),
        slow(loop_turns, 1_000_000, "iteration"),
        slow(nested_calls, 100, "depth"),
        slow(lookups, 2000, "2000"),
        slow(lookups_of_a_task, 10_000, "10000"),
        slow(characters_of_a_lookup, 1024, "1024"),
        slow(environment, 2 * MIB, "2097152"),
    ],
    ids=case_id,
)
def test_limit_of_a_template(attempt, most, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_limit(attempt, most, words)


# Each gives the server's routes, the source, and the settings. No test writes 100 GB, so the
# limits that are settings are tried at a lower one.


def download(size):
    return {"/f": bytes(size)}, "f", {"http_max_bytes": MIB}


def decoded_download(size):
    def answer(handler):
        handler.answer(200, gzip.compress(bytes(size)), **{"Content-Encoding": "gzip"})

    return {"/f": answer}, "f", {"http_max_bytes": MIB}


def contents_of_an_archive(size):
    return {"/f.zip": zip_of({"a": b"x", "b": bytes(size - 1)})}, "f.zip", {"max_bytes": MIB}


def contents_of_a_compressed_file(size):
    return {"/f.gz": gzip.compress(bytes(size))}, "f.gz", {"max_bytes": MIB}


def entries_of_an_archive(count):
    return {"/f.tar": tar({str(number): b"" for number in range(count)})}, "f.tar", {}


def depth_of_an_archive(depth):
    return {"/f.tar": tar({"/".join(["d"] * depth): b""})}, "f.tar", {}


def redirects(count):
    def to(number):
        return lambda handler: handler.answer(302, Location=f"/{number}")

    return {"/0": b"x", **{f"/{number + 1}": to(number) for number in range(count)}}, str(count), {}


def list_of_checksums(size):
    listed = f"{hashlib.sha256(b'x').hexdigest()}  f\n".encode().rjust(size, b"\n")
    return {"/f": b"x", "/sums": listed}, "f?checksum=file:{url}/sums", {}


@pytest.mark.parametrize(
    ("draw", "most", "words"),
    [
        slow(download, MIB, "http_max_size"),
        slow(decoded_download, MIB, "http_max_size"),
        slow(contents_of_an_archive, MIB, "decompression_size_limit"),
        slow(contents_of_a_compressed_file, MIB, "decompression_size_limit"),
        slow(entries_of_an_archive, 4096, "decompression_file_count_limit"),
        slow(depth_of_an_archive, 100, "100 folders"),
        slow(redirects, 10, "more than 10"),
        slow(list_of_checksums, MIB, "1048576"),
    ],
    ids=case_id,
)
def test_limit_of_an_artifact(draw, most, words, setup_for, tmp_path):  # noqa: F811
    async def attempt(size):
        for earlier in tmp_path.iterdir():  # Or it would count as fetched already.
            shutil.rmtree(earlier)
        with serving() as server:
            server.routes, name, limits = draw(size)
            fetch = Fetcher(setup_for, tmp_path)
            try:
                await fetch(f"{server.url}/{name.format(url=server.url)}", limits=limits)
            except HookError as error:
                return str(error)

    check_limit(attempt, most, words)
