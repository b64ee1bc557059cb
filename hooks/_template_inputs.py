"""What one task's templates may read, and whether any of it has changed."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

import attrs
import trio

from corelet.hooks._renderer import Query, RenderError
from corelet.model import Allocation, Registration, Variable, choose_instances, tags_by_service


class ServiceSource(Protocol):
    def __iter__(self) -> Iterator[Registration]: ...

    def instances(self, namespace: str, name: str) -> list[Registration]: ...

    async def wait_until(self, condition: Callable[[], object]) -> None: ...


class VariableSource(Protocol):
    def get(self, namespace: str, path: str) -> Variable | None: ...

    async def wait_until(self, condition: Callable[[], object]) -> None: ...


class MissingVariableError(RenderError):
    """The template can be rendered once someone has put this variable."""


@attrs.frozen(kw_only=True)
class Inputs:
    alloc: Allocation
    task_name: str
    env: Mapping[str, str]
    services: ServiceSource
    variables: VariableSource | None  # None where nobody could ever put one.

    def look_up(self, query: Query) -> object:
        namespace = self.alloc.job.namespace
        match query:
            case "env", name:
                return self.env.get(name)
            case "service", name, *choice:
                return [_instance(one) for one in self._instances(name, choice)]
            case "services", _:
                tags = tags_by_service(one for one in self.services if one.namespace == namespace)
                return [{"Name": name, "Tags": its} for name, its in tags.items()]
            case "variables", prefix:
                found = map(self._variable, self._own_paths())
                prefix = self._in_namespace(prefix)
                return [one.metadata() for one in found if one and one.path.startswith(prefix)]
            case "exists", path:
                return self._variable(path) is not None
            case "variable", path:
                if variable := self._variable(path):
                    return variable.metadata() | {"Items": variable.items}
                if self.variables is None:
                    raise RenderError(
                        "`corelet run` has no variables, so nomadVar would wait for ever; run "
                        "the job on an agent, or test for it with nomadVarExists"
                    )
                raise MissingVariableError(self._in_namespace(path))
        raise RenderError("it asks for something unknown")

    def answer_digest(self, query: Query) -> str:
        try:
            answer = self.look_up(query)
        except RenderError as error:
            answer = ["refused", str(error)]
        return digest(json.dumps(answer, sort_keys=True).encode())

    async def wait_until(self, queries: Iterable[Query], condition: Callable[[], object]) -> None:
        """The condition is tested whenever the answer to one of these may have changed."""
        kinds = {query[0] for query in queries}

        async def wait(source: ServiceSource | VariableSource) -> None:
            await source.wait_until(condition)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            if kinds & {"service", "services"}:
                nursery.start_soon(wait, self.services)
            if kinds & {"variable", "variables", "exists"} and self.variables is not None:
                nursery.start_soon(wait, self.variables)
            await trio.sleep_forever()

    def _instances(self, text: str, choice: list[str]) -> list[Registration]:
        tag, _, name = text.partition("@")[0].rpartition(".")
        found = self.services.instances(self.alloc.job.namespace, name)
        found = [one for one in found if not tag or tag in one.tags]
        if not choice:
            return found
        count, key = choice
        if not (count.isdecimal() and len(count) < 10):
            raise RenderError("nomadService needs a whole number for its count")
        return choose_instances(found, int(count), key)

    def _own_paths(self) -> list[str]:
        job = self.alloc.job
        names = ("nomad/jobs", job.parent_id or job.id, self.alloc.group_name, self.task_name)
        return list(itertools.accumulate(names, lambda path, name: f"{path}/{name}"))

    def _in_namespace(self, text: str) -> str:
        path, _, place = text.partition("@")
        if place.partition(".")[0] not in ("", self.alloc.job.namespace):
            raise RenderError("a task may read no variable of another namespace")
        return path.strip("/")

    def _variable(self, text: str) -> Variable | None:
        path, own = self._in_namespace(text), self._own_paths()
        if path not in own:
            raise RenderError(f"this task may read only the variables {', '.join(own)}")
        return self.variables.get(self.alloc.job.namespace, path) if self.variables else None


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _instance(one: Registration) -> dict[str, object]:
    return {
        "ID": one.id,
        "Name": one.name,
        "Node": one.node_id,
        "Address": one.address,
        "Port": one.port,
        "Datacenter": one.datacenter,
        "Tags": sorted(one.tags),
        "JobID": one.job_id,
        "AllocID": one.alloc_id,
    }
