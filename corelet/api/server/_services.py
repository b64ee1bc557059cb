"""Routes for the services that allocations offer."""

from collections.abc import Callable

from starlette.responses import Response

from corelet.api._http import json_response
from corelet.api._rules import READ_JOB, READ_SERVICES, in_namespace
from corelet.api.server._listing import LISTING, filter_of, page
from corelet.api.server._routing import DELETE, READ, ApiCall, Endpoint, bad_parameter, render
from corelet.model import Registration, choose_instances, tags_by_service


async def _block(call: ApiCall) -> int:
    catalogue = call.scheduler.catalogue
    return await call.block(lambda: catalogue.index, catalogue.wait_until)


async def _list(call: ApiCall) -> Response:
    index, is_wanted = await _block(call), filter_of(call)
    by_namespace: dict[str, list[Registration]] = {}
    for service in call.scheduler.catalogue:
        is_asked_for = call.sees(service.namespace) and service.name.startswith(call.text("prefix"))
        if is_asked_for and is_wanted(service.to_wire(), dict):
            by_namespace.setdefault(service.namespace, []).append(service)
    reply = [
        {
            "Namespace": namespace,
            "Services": [
                {"ServiceName": name, "Tags": tags}
                for name, tags in tags_by_service(by_namespace[namespace]).items()
            ],
        }
        for namespace in sorted(by_namespace)
    ]
    return json_response(reply, index=index)


async def _instances(call: ApiCall) -> Response:
    index = await _block(call)
    found = call.scheduler.catalogue.instances(call.namespace, call.id)
    if choice := call.text("choose"):
        is_wanted = filter_of(call)
        found = [service for service in found if is_wanted(service.to_wire(), dict)]
        count, bar, key = choice.partition("|")
        if not (bar and key and count.isdecimal() and len(count) < 10):
            raise bad_parameter("choose", choice, "write COUNT|KEY")
        found = choose_instances(found, int(count), key)
    return await page(call, found, lambda service: service.id, Registration.to_wire, index)


async def _remove(call: ApiCall) -> Response:
    catalogue = call.scheduler.catalogue
    catalogue.remove(call.namespace, call.id, call.request.path_params["instance"])
    return json_response(None, index=catalogue.index)


async def _those(call: ApiCall, is_wanted: Callable[[Registration], bool]) -> Response:
    index = await _block(call)
    found = sorted(filter(is_wanted, call.scheduler.catalogue), key=lambda service: service.id)
    return await render(lambda: [service.to_wire() for service in found], index)


async def _of_job(call: ApiCall) -> Response:
    job = call.namespace, call.id
    return await _those(call, lambda service: (service.namespace, service.job_id) == job)


async def _of_alloc(call: ApiCall) -> Response:
    return await _those(call, lambda service: service.alloc_id == call.id)


ENDPOINTS = (
    Endpoint("/services", READ, _list, ("filter",), needs=READ_SERVICES),
    Endpoint("/service/{id}", READ, _instances, (*LISTING, "choose"), needs=READ_SERVICES),
    Endpoint(
        "/service/{id}/{instance:path}",
        DELETE,
        _remove,
        needs=in_namespace("submit-job", "delete-service-registration"),
    ),
    Endpoint("/job/{id:path}/services", READ, _of_job, needs=READ_JOB),
    Endpoint(
        "/allocation/{id}/services", READ, _of_alloc, needs=in_namespace("read-job", of="alloc")
    ),
)
