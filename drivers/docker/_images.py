"""Getting a run's image, and removing the images that we pulled once they are unused."""

import contextlib
import functools
from operator import methodcaller
from typing import Any

import attrs
import trio

from corelet.drivers import DriverError
from corelet.drivers.docker._config import PluginConfig, seconds
from corelet.drivers.docker._credentials import ANONYMOUS, find_credentials
from corelet.drivers.docker._engine import Engine, Spawn, unless_refused
from corelet.drivers.docker._paths import HostPaths
from corelet.drivers.docker._pulls import Pulls
from corelet.drivers.docker._request import Run
from corelet.drivers.docker._syntax import Image


@attrs.define(eq=False)
class _Use:
    """Who needs one image name, and what our pulls of it brought to the host."""

    run_ids: set[str] = attrs.field(factory=set)
    pulled_ids: set[str] = attrs.field(factory=set)
    countdown: trio.CancelScope = attrs.field(factory=trio.CancelScope)
    removal: trio.Lock = attrs.field(factory=trio.Lock)


class Images:
    def __init__(self, engine: Engine, plugin: PluginConfig, spawn: Spawn) -> None:
        self._engine = engine
        self._plugin = plugin
        self._spawn = spawn
        self._pulls = Pulls(engine, spawn, silence_s=seconds(plugin.pull_activity_timeout))
        self._uses: dict[Image, _Use] = {}

    async def acquire(self, run: Run, paths: HostPaths) -> None:
        """See that the image is on the host, and keep it there until `release`."""
        config = run.config
        image = Image.parse(config.image)
        use = self._uses.setdefault(image, _Use())
        use.run_ids.add(run.id)
        use.countdown.cancel()
        async with use.removal:
            before = await self._inspect(str(image))
        if before and not config.force_pull and image.version != "latest":
            return

        timeout = config.image_pull_timeout or self._plugin.image_pull_timeout
        with trio.move_on_after(seconds(timeout)) as scope:
            if config.load:
                await self._load(run, image, paths, seconds(timeout))
                return
            await self._pull(run, image)
        if scope.cancelled_caught:
            raise DriverError(
                f"cannot get the image {image} in {timeout}: raise image_pull_timeout",
                recoverable=True,
            )
        # A name that somebody else brought stays theirs, even when our pull updates it.
        after = await self._inspect(str(image))
        if after and (not before or before["Id"] in use.pulled_ids):
            use.pulled_ids.add(after["Id"])

    def release(self, run: Run) -> None:
        for image, use in self._uses.items():
            if run.id in use.run_ids:
                use.run_ids.remove(run.id)
                if not use.run_ids:
                    use.countdown = trio.CancelScope()
                    self._spawn(functools.partial(self._collect, image, use, use.countdown))

    async def _pull(self, run: Run, image: Image) -> None:
        run.emit(f"Downloading image {image}")
        login = None
        try:
            login = await find_credentials(image.registry, run.config.auth, self._plugin.auth)
            await self._pulls.pull(image, login, run.emit)
        except DriverError:
            if not run.config.auth_soft_fail or login == ANONYMOUS:
                raise
            await self._pulls.pull(image, ANONYMOUS, run.emit)

    async def _load(self, run: Run, image: Image, paths: HostPaths, timeout_s: float) -> None:
        source = run.config.load
        action = f"load the image archive {source!r}"
        run.emit(f"Loading image {image} from {source}")

        def load(client: Any) -> list[Any]:
            with paths.open(run.dirs.local, source) as archive:
                return list(client.load_image(archive, quiet=False))  # Silence would time out.

        for message in await self._engine.call(action, load, timeout_s=timeout_s):
            if detail := message.get("errorDetail"):
                raise DriverError(f"cannot {action}: {detail.get('message')}")
        if not await self._inspect(str(image)):
            raise DriverError(f"cannot find {image} in {source!r}: set image to a name it holds")

    async def _inspect(self, name: str) -> dict[str, Any] | None:
        with unless_refused(404):
            action = f"look for the image {name}"
            return dict(await self._engine.call(action, methodcaller("inspect_image", name)))
        return None

    async def _collect(self, image: Image, use: _Use, countdown: trio.CancelScope) -> None:
        if use.pulled_ids and self._plugin.gc.image:
            with countdown:
                await trio.sleep(seconds(self._plugin.gc.image_delay))
            async with use.removal:
                while use.pulled_ids and not countdown.cancel_called:
                    # The engine refuses while any container has the image. Then it stays.
                    with contextlib.suppress(DriverError):
                        await self._remove(image, use.pulled_ids.pop())
        if not countdown.cancel_called:
            del self._uses[image]

    async def _remove(self, image: Image, image_id: str) -> None:
        named, pulled = await self._inspect(str(image)), await self._inspect(image_id)
        if named and named["Id"] == image_id:
            name = str(image)  # By name, so that any other name keeps it.
        elif pulled and not pulled["RepoTags"]:
            name = image_id
        else:
            return
        await self._engine.call(
            f"remove the image {image}",
            lambda client: client.remove_image(name),
            timeout_s=self._engine.deadlines.slow_s,
        )
