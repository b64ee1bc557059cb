"""Nomad's stock podman plugin passes the conformance kit, and speaks the protocol as we have it."""

import pytest
import trio
from google.protobuf import descriptor_pb2, descriptor_pool

from corelet.drivers import DriverError
from corelet.drivers.testing import DriverConformance
from corelet.runtime.plugins.grpc import Channel, Method, build_messages
from corelet.runtime.plugins.nomad import _launch, _protocol, describe_binary
from integration.support.podman import IMAGE

REFLECTION = build_messages(
    {"Ask": "4 symbol string", "Answer": "4 files Files", "Files": "1 files *bytes"}
)
REFLECT = Method(
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    REFLECTION.Ask,
    REFLECTION.Answer,
)
METHODS = [method for method in vars(_protocol).values() if isinstance(method, Method)]
# The packaged plugin is built on Nomad 1.6, which has none of these.
NEWER = {
    *("Init", "DriverSettings.topology", "Capabilities.wants_dynamic_users"),
    *("Fingerprint.error", "Mount.propagation"),
}


@pytest.fixture(scope="module")
def podman_driver(podman):
    return describe_binary([str(podman.binary)]).driver


def test_a_plugin_that_is_killed_as_it_is_described_is_asked_again(podman, tmp_path):
    (program := tmp_path / "nomad-driver-podman").write_text(
        f'#!/bin/sh\nmkdir "$0.killed" && kill -9 $$\nexec {podman.binary}\n'
    )
    program.chmod(0o755)
    assert describe_binary([str(program)]).name == "podman"
    assert program.with_suffix(".killed").exists()


@pytest.mark.full
class TestPodman(DriverConformance):
    @pytest.fixture(autouse=True)
    def _skip_what_does_not_apply(self, podman, podman_driver):
        """All of it applies."""
        self.podman, self.driver, self.plugin_config = podman, podman_driver, podman.settings
        yield
        assert not podman.plugin_pids(), "a plugin with no tasks must end with its driver"

    def task_config(self, script):
        return {"image": IMAGE, "command": "sh", "args": ["-c", script], "network_mode": "none"}

    def leftovers(self, run):
        return [name for name in self.podman.containers() if run.alloc_id in name]

    async def test_a_command_with_a_terminal(self):
        async with self._harness() as harness:
            run, _ = await harness.start(harness.new_run("sleep 1000"))
            script = (
                'until read -r line && [ "$(stty size)" = "31 97" ]; do :; done; echo "got $line"'
            )
            async with harness.driver.exec(run, ["sh", "-c", script], tty=True) as session:
                output = b""
                while b"got word" not in output:
                    await session.resize(rows=31, columns=97)
                    await session.stdin.send_all(b"word\n")
                    output += await session.stdout.receive_some()
                assert await session.wait() == 0

    async def test_text_that_cannot_be_sent_fails_the_start_and_spares_the_plugin(self):
        async with self._harness() as harness:
            run = harness.new_run("true", env={"KEY": "secret\udcff"})
            with pytest.raises(DriverError, match="not UTF-8") as caught:
                await harness.start(run)
            plugins = self.podman.plugin_pids()
            await harness.destroy(run)
            assert "secret" not in str(caught.value) and self.podman.plugin_pids() == plugins


async def reflected(binary, folder):
    """The descriptors that the binary itself was built with."""
    files, process = {}, _launch.spawn([str(binary)], folder)
    try:
        process = await _launch.read_handshake(process, folder)
        channel = Channel(await trio.open_unix_socket(process.socket))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(channel.serve)
            for service in {method.path.split("/")[1] for method in METHODS}:
                for data in (await channel.call(REFLECT, symbol=service)).files.files:
                    file = descriptor_pb2.FileDescriptorProto.FromString(data)
                    files[file.name] = file
            nursery.cancel_scope.cancel()
    finally:
        await process.end()
    pool = descriptor_pool.DescriptorPool()

    def add(name):
        for dependency in files[name].dependency:
            add(dependency)
        pool.Add(files[name])

    for name in files:
        add(name)
    return pool


def compare(ours, theirs, seen, missing):
    if (ours.full_name, theirs.full_name) in seen:
        return
    seen.add((ours.full_name, theirs.full_name))
    for field in ours.fields:
        real = theirs.fields_by_number.get(field.number)
        if real is None:
            missing.add(field.full_name)
        elif (field.type, real.type) != (field.TYPE_BYTES, real.TYPE_MESSAGE):  # Kept whole.
            kind = real.TYPE_INT32 if real.type == real.TYPE_ENUM else real.type
            assert (field.type, field.is_repeated) == (kind, real.is_repeated), field.full_name
            if field.message_type:
                compare(field.message_type, real.message_type, seen, missing)


async def test_our_field_numbers_and_types_are_the_real_plugins(podman, tmp_path):
    pool, seen, missing = await reflected(podman.binary, tmp_path), set(), set()
    for method in METHODS:
        _, service, name = method.path.split("/")
        if real := pool.FindServiceByName(service).methods_by_name.get(name):
            compare(method.request.DESCRIPTOR, real.input_type, seen, missing)
            compare(method.reply.DESCRIPTOR, real.output_type, seen, missing)
        else:
            missing.add(name)
    assert missing <= NEWER
    unchecked = set(vars(_protocol.messages)) - {ours for ours, _ in seen}
    assert unchecked <= {"Recoverable", "Topology", "Distances", "Core"}
