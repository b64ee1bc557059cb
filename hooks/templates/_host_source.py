"""The data sources of a lone host: its own services and variables, as one task may read them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import attrs

from corelet.acl import HostAcl, Permissions, TaskScope
from corelet.gotemplate import (
    Answer,
    Query,
    RenderError,
    ServiceSource,
    TemplateDataSource,
    VariableSource,
)
from corelet.model import Allocation, Registration, Variable, tags_by_service

# By each data source's name, what gives that source to an allocation's task.
DataSources = Mapping[str, Callable[[Allocation, str], TemplateDataSource]]

_BY_POLICY = "unless an ACL policy for its job allows more"


class _Catalogue(Protocol):
    index: int  # It rises at each change.

    def __iter__(self) -> Iterator[Registration]: ...

    def instances(self, namespace: str, name: str) -> list[Registration]: ...

    async def wait_until(self, condition: Callable[[], object]) -> None: ...


class _Variables(Protocol):
    def __iter__(self) -> Iterator[Variable]: ...

    def get(self, namespace: str, path: str) -> Variable | None: ...

    async def wait_until(self, condition: Callable[[], object]) -> None: ...


def host_data_sources(
    catalogue: _Catalogue, variables: _Variables | None, acl: HostAcl | None = None
) -> DataSources:
    """Give a lone host's table. `variables` is None where nobody could ever save one."""
    caches = _Caches(catalogue)
    return {
        "services": lambda alloc, _task: _HostServices(catalogue, alloc.job.namespace, caches),
        "variables": lambda alloc, task: _HostVariables(variables, acl, TaskScope.of(alloc, task)),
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

    def at_hand(self) -> Mapping[Query, Answer]:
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
    _acl: HostAcl | None
    _scope: TaskScope

    @property
    def has_variables(self) -> bool:
        return self._variables is not None

    def variable(self, namespace: str, path: str) -> Variable | None:
        if self._permissions().allows_variable(namespace, path, "read"):
            return self._variables.get(namespace, path) if self._variables else None
        if namespace != self._scope.namespace:
            raise RenderError(f"a task may read no variable of another namespace, {_BY_POLICY}")
        own = ", ".join(self._scope.own_paths)
        raise RenderError(f"this task may read only the variables {own}, {_BY_POLICY}")

    def variables(self, namespace: str, prefix: str) -> list[Variable]:
        held = self._permissions()
        if not held.lists_variables(namespace):
            raise RenderError(f"a task may read no variable of another namespace, {_BY_POLICY}")
        if self._variables is None:
            return []
        own = (self._variables.get(namespace, path) for path in self._scope.own_paths)
        found = [
            variable
            for variable in (self._variables if held.variables else filter(None, own))
            if variable.namespace == namespace
            and variable.path.startswith(prefix)
            and held.allows_variable(namespace, variable.path, "list")
        ]
        return sorted(found, key=lambda variable: variable.path)

    async def watch(self, on_change: Callable[[], None]) -> None:
        if self._variables is not None:
            await self._variables.wait_until(on_change)

    def _permissions(self) -> Permissions:
        return (
            self._acl.of_workload(self._scope) if self._acl else Permissions(workload=self._scope)
        )
