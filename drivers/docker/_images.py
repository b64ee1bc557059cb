"""Getting a run's image, and removing the images that we pulled once they are unused."""

import functools
from operator import methodcaller
from pathlib import Path
from typing import Any
from urllib.parse import quote

import attrs
import structlog
import trio

from corelet.drivers import DriverError
from corelet.drivers.docker._config import DockerRun, PluginConfig, seconds
from corelet.drivers.docker._credentials import ANONYMOUS, find_credentials
from corelet.drivers.docker._engine import Engine, Spawn, error_in, ignoring
from corelet.drivers.docker._paths import HostPaths
from corelet.drivers.docker._pulled_images import PulledImagesFile
from corelet.drivers.docker._pulls import Pulls
from corelet.drivers.docker._syntax import Image

_log = structlog.get_logger(__name__)


@attrs.define(eq=False)
class _ImageUse:
    """Who needs one image name, and what our pulls of it brought to the host."""

    run_ids: set[str] = attrs.field(factory=set)
    pulled_ids: set[str] = attrs.field(factory=set)
    removal_timer: trio.CancelScope | None = None  # While its removal is due.
    removal: trio.Lock = attrs.field(factory=trio.Lock)


class Images:
    """Counts the runs that use each image."""

    def __init__(
        self, engine: Engine, plugin: PluginConfig, spawn: Spawn, state_dir: Path | None
    ) -> None:
        self._engine = engine
        self._plugin = plugin
        self._spawn = spawn
        self._pulls = Pulls(engine, spawn, silence_s=seconds(plugin.pull_activity_timeout))
        self._uses: dict[Image, _ImageUse] = {}
        path = state_dir and state_dir / "docker-images.json"
        self._file = path and PulledImagesFile(path, engine.endpoint)
        self._file_lock = trio.Lock()
        self._is_loaded = False

    def hold(self, run: DockerRun) -> _ImageUse:
        """Keep the run's image on the host until `release`."""
        use = self._uses.setdefault(Image.parse(run.config.image), _ImageUse())
        use.run_ids.add(run.id)
        if use.removal_timer:
            use.removal_timer.cancel()
            use.removal_timer = None
        return use

    async def acquire(self, run: DockerRun, paths: HostPaths) -> None:
        """See that the image is on the host, and `hold` it."""
        config, use = run.config, self.hold(run)
        image = Image.parse(config.image)
        await self._load_pulled()
        async with use.removal:
            before = await self._inspect(str(image))
        if before and not config.force_pull and image.version != "latest":
            return

        timeout = config.image_pull_timeout or self._plugin.image_pull_timeout
        with trio.move_on_after(seconds(timeout)) as scope:
            if config.load:
                await self._load(run, image, paths, seconds(timeout))
                return
            list_ids = methodcaller("images", quiet=True)
            earlier_ids = [] if before else await self._engine.call("list images", list_ids)
            await self._pull(run, image)
        if scope.cancelled_caught:
            message = f"cannot get the image {image} in {timeout}: raise image_pull_timeout"
            raise DriverError(message, recoverable=True)
        # A name that somebody else brought stays theirs, even when our pull updates it.
        if not before or before["Id"] in use.pulled_ids:
            # In the background, so that a task that is stopped now leaves no image unrecorded.
            recorded = trio.Event()
            self._spawn(functools.partial(self._record, image, earlier_ids, recorded))
            await recorded.wait()

    def release(self, run: DockerRun) -> None:
        for image, use in self._uses.items():
            if run.id in use.run_ids:
                use.run_ids.remove(run.id)
                self._collect_if_unused(image, use)

    async def collect_unused(self) -> None:
        """Schedule the removal of every unused image, also those that an earlier agent pulled."""
        await self._load_pulled()
        for image, use in self._uses.items():
            self._collect_if_unused(image, use)

    async def _load_pulled(self) -> None:
        if self._is_loaded:
            return
        async with self._file_lock:
            if self._file and not self._is_loaded:
                for image, ids in (await trio.to_thread.run_sync(self._file.read)).items():
                    self._uses.setdefault(image, _ImageUse()).pulled_ids |= ids
            self._is_loaded = True

    async def _save_pulled(self) -> None:
        if self._file:
            async with self._file_lock:
                uses = self._uses.items()
                pulled = {image: set(use.pulled_ids) for image, use in uses if use.pulled_ids}
                await trio.to_thread.run_sync(self._file.write, pulled)

    async def _record(self, image: Image, earlier_ids: list[str], recorded: trio.Event) -> None:
        try:
            found = await self._engine.retry_while_away(lambda: self._inspect(str(image)))
            # A pull that only gave somebody else's image another name does not make it ours.
            others = set(earlier_ids).difference(*(use.pulled_ids for use in self._uses.values()))
            if found and found["Id"] not in others:
                use = self._uses.setdefault(image, _ImageUse())
                if found["Id"] not in use.pulled_ids:
                    use.pulled_ids.add(found["Id"])
                    await self._save_pulled()
        except DriverError as error:
            message = "cannot tell which image was pulled, so it will not be removed"
            _log.warning(message, image=str(image), reason=str(error))
        finally:
            recorded.set()

    async def _pull(self, run: DockerRun, image: Image) -> None:
        run.emit(f"Downloading image {image}")
        login = None
        try:
            login = await find_credentials(image.registry, run.config.auth, self._plugin.auth)
            await self._pulls.pull(image, login, run.emit)
        except DriverError:
            if not run.config.auth_soft_fail or login == ANONYMOUS:
                raise
            await self._pulls.pull(image, ANONYMOUS, run.emit)

    async def _load(self, run: DockerRun, image: Image, paths: HostPaths, timeout_s: float) -> None:
        source = run.config.load
        action = f"load the image archive {source!r}"
        run.emit(f"Loading image {image} from {source}")

        def load(client: Any) -> list[str]:
            with paths.open(run.dirs.local, source) as archive:
                messages = client.load_image(archive, quiet=False)  # Silence would time out.
                return [*filter(None, map(error_in, messages))][:1]

        for reason in await self._engine.call(action, load, timeout_s=timeout_s):
            raise DriverError(f"cannot {action}: {reason}")
        if not await self._inspect(str(image)):
            raise DriverError(f"cannot find {image} in {source!r}: set image to a name it holds")

    async def _inspect(self, name: str) -> dict[str, Any] | None:
        with ignoring("gone"):
            path = f"/images/{quote(name, safe='/:')}/json"
            return dict(await self._engine.describe(path, action=f"look for the image {name}"))
        return None

    def _collect_if_unused(self, image: Image, use: _ImageUse) -> None:
        if not (use.run_ids or use.removal_timer):
            use.removal_timer = trio.CancelScope()
            self._spawn(functools.partial(self._collect, image, use, use.removal_timer))

    async def _collect(self, image: Image, use: _ImageUse, removal_timer: trio.CancelScope) -> None:
        try:
            await self._load_pulled()
            if use.pulled_ids and self._plugin.gc.image:
                with removal_timer:
                    await trio.sleep(seconds(self._plugin.gc.image_delay))
                async with use.removal:
                    for image_id in list(use.pulled_ids):
                        if not removal_timer.cancel_called:
                            await self._try_removal(image, use, image_id)
        finally:
            if not removal_timer.cancel_called:
                use.removal_timer = None
                if not use.pulled_ids:
                    del self._uses[image]

    async def _try_removal(self, image: Image, use: _ImageUse, image_id: str) -> None:
        try:
            await self._remove(image, image_id)
        except DriverError as error:  # A container may still use it. It is tried again later.
            _log.debug("cannot remove an image yet", image=str(image), reason=str(error))
        else:
            use.pulled_ids.discard(image_id)
            await self._save_pulled()

    async def _remove(self, image: Image, image_id: str) -> None:
        named, pulled = await self._inspect(str(image)), await self._inspect(image_id)
        if named and named["Id"] == image_id:
            name = str(image)  # By name, so that any other name keeps it.
        elif pulled and not pulled["RepoTags"]:
            name = image_id
        else:
            return
        action, remove = f"remove the image {image}", methodcaller("remove_image", name)
        await self._engine.call(action, remove, timeout_s=self._engine.deadlines.slow_s)
