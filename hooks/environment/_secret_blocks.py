"""Reads a task's `secret` blocks before each run, for `${secret.NAME.KEY}` to name."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import cast

import attrs
import trio

from corelet.concurrency import Wakeup
from corelet.gotemplate import NoAnswerYetError, RenderError, TemplateDataSource, VariableSource
from corelet.hooks._interface import HookError, TaskHook, TaskSetup
from corelet.hooks.environment._hook import Environment
from corelet.hooks.environment._variables import filler_for
from corelet.jobspec import references_in
from corelet.model import Allocation, EventType, Secret, Variable, block_to_wire, quote

MAX_SECRET_CHARS = 2 << 20  # In all the blocks of a task. Linux gives a process no more.

# Gives a block's items. While it waits for them it says why, as often as it likes.
Provider = Callable[[TaskSetup, Secret, Callable[[str], None]], Awaitable[Mapping[str, str]]]


class SecretError(HookError):
    """A provider gives up. The text follows "cannot read the secret NAME: "."""


@attrs.frozen
class SecretBlocks(TaskHook):
    """Makes the items of each block variables of the run, which are not exported."""

    comes_before = (Environment,)

    _providers: Mapping[str, Provider]

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        if not setup.task.secrets:
            return setup
        values: dict[str, str] = {}
        fill = filler_for(setup.parent.alloc, setup.node, setup.task)
        for block in setup.task.secrets:
            items = await self._read(setup, attrs.evolve(block, path=fill(block.path)))
            values |= {f"secret.{block.name}.{key}": value for key, value in items.items()}
            if sum(map(len, [*values, *values.values()])) > MAX_SECRET_CHARS:
                raise HookError(
                    f"cannot read the secret {quote(block.name)}: the task's secrets hold over "
                    f"{MAX_SECRET_CHARS} characters. Put large ones in files, with a template."
                )
        used = {name: values[name] for name in _names_used(setup) if name in values}
        return attrs.evolve(
            setup, unexported={**setup.unexported, **values}, hidden={**setup.hidden, **used}
        )

    async def _read(self, setup: TaskSetup, block: Secret) -> Mapping[str, str]:
        what = f"the secret {quote(block.name)} at {quote(block.path)}"

        @functools.cache  # Each reason is given once.
        def report(why: str) -> None:
            setup.emit(EventType.SETUP, f"Missing: {what}: {why}")

        try:
            return await self._providers[block.provider](setup, block, report)
        except SecretError as error:
            raise HookError(f"cannot read {what}: {error}", recoverable=error.recoverable) from None


@attrs.frozen
class VariableSecrets:
    """The provider "nomad", which reads a variable as the task's templates would."""

    _source_of: Callable[[Allocation, str], TemplateDataSource]

    async def __call__(
        self, setup: TaskSetup, block: Secret, report: Callable[[str], None]
    ) -> Mapping[str, str]:
        alloc = setup.parent.alloc
        source = cast(VariableSource, self._source_of(alloc, setup.task.name))
        if not source.has_variables:
            raise SecretError("only an agent has variables. Use `corelet job run`")
        namespace, changed = block.config.get("namespace") or alloc.job.namespace, Wakeup()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(source.watch, changed.set)
            while (found := _look_up(source, namespace, block.path.strip("/"), report)) is None:
                await changed.wait()
            nursery.cancel_scope.cancel()
        if isinstance(found, RenderError):  # Raised here, since a nursery would wrap it.
            raise SecretError(str(found))
        return found.items


def _look_up(
    source: VariableSource, namespace: str, path: str, report: Callable[[str], None]
) -> Variable | RenderError | None:
    try:
        variable = source.variable(namespace, path)
    except NoAnswerYetError as error:
        if str(error):
            report(str(error))
        return None
    except RenderError as error:
        return error
    if variable is None:
        report("there is no such variable. Save it with `corelet var put`")
    return variable


def _names_used(setup: TaskSetup) -> set[str]:
    alloc = setup.parent.alloc
    meta = {**alloc.job.meta, **alloc.group.meta, **setup.task.meta}
    wire = block_to_wire(attrs.evolve(setup.task, meta=meta))
    return {reference.name for reference in references_in(wire, "task")}
