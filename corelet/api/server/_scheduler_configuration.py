"""The scheduler's configuration. Only preemption can be changed."""

import msgspec
from starlette.responses import Response

from corelet.api._http import ApiError, json_response
from corelet.api.server._routing import ApiCall, query_meta, refuse_if_set
from corelet.model import JobType, quote

_SWITCHES: dict[JobType, str] = {
    "system": "SystemSchedulerEnabled",
    "sysbatch": "SysBatchSchedulerEnabled",
    "batch": "BatchSchedulerEnabled",
    "service": "ServiceSchedulerEnabled",
}


class _Configuration(msgspec.Struct, rename="pascal", forbid_unknown_fields=True):
    preemption_config: dict[str, bool] | None = None
    scheduler_algorithm: str = ""  # It chooses between nodes, so it has no effect on one.
    node_limit_for_feasibility_checks: int = 0  # Nor has this.
    memory_oversubscription_enabled: bool = True
    reject_job_registration: bool = False
    pause_eval_broker: bool = False
    create_index: int = 0
    modify_index: int = 0


async def read_configuration(call: ApiCall) -> Response:
    index = await call.block(lambda: call.state.preemption.modify_index)
    types = call.state.preemption.types
    configuration = {
        "SchedulerAlgorithm": "binpack",
        "PreemptionConfig": {switch: kind in types for kind, switch in _SWITCHES.items()},
        "MemoryOversubscriptionEnabled": True,
        "RejectJobRegistration": False,
        "PauseEvalBroker": False,
        "CreateIndex": 1,
        "ModifyIndex": index,
    }
    return json_response(query_meta(index) | {"SchedulerConfig": configuration}, index=index)


async def write_configuration(call: ApiCall) -> Response:
    body, cas = await call.body(_Configuration), call.request.query_params.get("cas")
    refuse_if_set(
        RejectJobRegistration=body.reject_job_registration, PauseEvalBroker=body.pause_eval_broker
    )
    spellings = {switch.lower(): switch for switch in _SWITCHES.values()}
    given = (body.preemption_config or {}).items()
    switches = {spellings.get(key.lower(), key): True for key, is_on in given if is_on}
    if unknown := switches.keys() - _SWITCHES.values():
        known = ", ".join(_SWITCHES.values())
        raise ApiError(400, f"cannot set {quote(min(unknown))}: PreemptionConfig has {known}")
    if cas is not None and not (cas.isdecimal() and len(cas) < 20):
        raise ApiError(400, f"cannot use cas={quote(cas)}: write the last ModifyIndex")
    types = frozenset(kind for kind, switch in _SWITCHES.items() if switches.get(switch))
    updated = await call.scheduler.set_preemption(types, if_index=int(cas) if cas else None)
    index = call.state.preemption.modify_index
    return json_response({"Updated": updated, "Index": index}, index=index)
