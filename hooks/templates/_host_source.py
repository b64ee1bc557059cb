"""The data sources of a lone host: its own services and variables, as one task may read them."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import attrs

from corelet.gotemplate import (
    Answer,
    Query,
    RenderError,
    ServiceSource,
    TemplateDataSource,
    VariableSource,
)
from corelet.model import Allocation, Job, Registration, Variable, tags_by_service

# By each data source's name, what gives that source to an allocation's task.
DataSources = Mapping[str, Callable[[Allocation, str], TemplateDataSource]]


class _Catalogue(Protocol):
    index: int  # It rises at each change.

    def __iter__(self) -> Iterator[Registration]: ...

    def instances(self, namespace: str, name: str) -> list[Registration]: ...

    async def wait_until(self, condition: Callable[[], object]) -> None: ...


class _Variables(Protocol):
    def get(self, namespace: str, path: str) -> Variable | None: ...

    async def wait_until(self, condition: Callable[[], object]) -> None: ...


def host_data_sources(catalogue: _Catalogue, variables: _Variables | None) -> DataSources:
    """Give a lone host's table. `variables` is None where nobody could ever save one."""
    caches = _Caches(catalogue)
    return {
        "services": lambda alloc, _task: _HostServices(catalogue, alloc.job.namespace, caches),
        "variables": functools.partial(_HostVariables, variables),
    }


@attrs.define(eq=False)
class _Caches:
    """The answers that all the tasks of a namespace share, until the catalogue next changes."""

    _catalogue: _Catalogue
    _index: int = 0
    _by_namespace: dict[str, dict[Query, Answer]] = attrs.Factory(dict)

    def of(self, namespace: str) -> dict[Query, Answer]:
        if self._index != self._catalogue.index:
            self._index, self._by_namespace = self._catalogue.index, {}
        return self._by_namespace.setdefault(namespace, {})


@attrs.frozen
class _HostServices(ServiceSource):
    _catalogue: _Catalogue
    _namespace: str
    _caches: _Caches

    def cache(self, name: str | None) -> dict[Query, Answer]:
        return self._caches.of(self._namespace)

    def service_tags(self) -> dict[str, list[str]]:
        visible = (service for service in self._catalogue if service.namespace == self._namespace)
        return tags_by_service(visible)

    def instances(self, name: str) -> list[Registration]:
        return self._catalogue.instances(self._namespace, name)

    async def watch(self, on_change: Callable[[], None]) -> None:
        await self._catalogue.wait_until(on_change)  # It gives None, so the wait never ends.


@attrs.frozen
class _HostVariables(VariableSource):
    _variables: _Variables | None
    _alloc: Allocation
    _task_name: str

    @property
    def has_variables(self) -> bool:
        return self._variables is not None

    def variable(self, namespace: str, path: str) -> Variable | None:
        if namespace != self._alloc.job.namespace:
            raise RenderError("a task may read no variable of another namespace")
        if path not in (readable := self._readable_paths()):
            raise RenderError(f"this task may read only the variables {', '.join(readable)}")
        return self._variables.get(namespace, path) if self._variables else None

    def variables(self, namespace: str, prefix: str) -> list[Variable]:
        found = (self.variable(namespace, path) for path in self._readable_paths())
        return [variable for variable in found if variable and variable.path.startswith(prefix)]

    async def watch(self, on_change: Callable[[], None]) -> None:
        if self._variables is not None:
            await self._variables.wait_until(on_change)

    def _readable_paths(self) -> list[str]:
        names = (_submitted_job_id(self._alloc.job), self._alloc.group_name, self._task_name)
        # With a slash in it, a name would spell the path of some other group or task.
        plain = itertools.takewhile(lambda name: name and "/" not in name, names)
        return list(itertools.accumulate(plain, "{}/{}".format, initial="nomad/jobs"))


def _submitted_job_id(job: Job) -> str:
    """Give the ID of the submitted job that this one is, or was launched or dispatched from."""
    if job.id.startswith(f"{job.parent_id}/periodic-") and job.parent_id:
        # If it was dispatched too, then its parent is what the dispatch made.
        return job.parent_id.rpartition("/dispatch-")[0] if job.dispatched else job.parent_id
    return job.parent_id if job.dispatched else job.id
