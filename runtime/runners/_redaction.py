"""Keeps a run's secrets out of its events, in which a hook or a driver may quote its config."""

from collections.abc import Mapping

import attrs

from corelet.hooks import redact
from corelet.model import EventType
from corelet.runtime.runners._task_state import Ended, Input, NewEvent

# The others hold nothing of the run's config, and a short secret would only garble them.
_MAY_QUOTE = frozenset(
    {EventType.SETUP_FAILURE, EventType.FAILED_VALIDATION, EventType.TEMPLATE}
    | {EventType.HOOK_FAILED, EventType.HOOK_MESSAGE, EventType.DRIVER, EventType.DRIVER_FAILURE}
    | {EventType.DOWNLOADING_ARTIFACTS, EventType.ARTIFACT_FAILED}
)


def without_secrets(input_: Input, hidden: Mapping[str, str]) -> Input:
    match input_:
        case NewEvent():
            return _of_event(input_, hidden)
        case Ended(event=NewEvent() as event):
            return attrs.evolve(input_, event=_of_event(event, hidden))
    return input_


def _of_event(event: NewEvent, hidden: Mapping[str, str]) -> NewEvent:
    if event.type not in _MAY_QUOTE:
        return event
    details = {key: redact(text, hidden) for key, text in event.details.items()}
    return attrs.evolve(event, message=redact(event.message, hidden), details=details)
