"""Sends a lookup's query to the agent, and turns the JSON of the answer into Go's values."""

import datetime
from collections.abc import Callable
from typing import Any, NamedTuple

from corelet.gotemplate._functions import format_time
from corelet.gotemplate._sources import Query
from corelet.gotemplate._values import Items, MapOf, Struct, Text

# The fields of Consul's and Vault's structs that are maps, with what a missing key gives.
_MAPS: dict[str, object] = {
    **dict.fromkeys(("Meta", "NodeMeta", "ServiceMeta", "Metadata"), ""),
    **dict.fromkeys(("TaggedAddresses", "NodeTaggedAddresses"), ""),
    "ServiceTaggedAddresses": Struct({"Address": "", "Port": 0}),
}


class LookupCall(NamedTuple):
    """The first argument of each template function in `LOOKUPS`."""

    kind: str
    look_up: Callable[[Query], Any]
    is_strict: bool

    def ask(self, *words: object) -> Any:
        return self.look_up((self.kind, *map(str, words)))

    def structs(self, answer: list[dict[str, Any]]) -> list[Struct]:
        return list(map(Struct, answer))

    def typed(self, answer: Any) -> Any:
        """Make a struct of every object in the answer, but for the fields that are maps."""
        if isinstance(answer, list):
            return list(map(self.typed, answer))
        if not isinstance(answer, dict):
            return answer
        fields = Struct(answer)
        for name, value in answer.items():
            if name in _MAPS:
                items = {key: self.typed(item) for key, item in (value or {}).items()}
                fields[name] = MapOf(items, _MAPS[name], is_strict=self.is_strict)
            elif name != "Data" and isinstance(value, list | dict):
                fields[name] = self.typed(value)
        return fields

    def certificate(self, answer: dict[str, Any]) -> Struct:
        return Struct(answer, Data=Struct(answer))

    def variable_items(self, answer: dict[str, Any]) -> Items:
        return Items(answer.pop("Items"), self.variable_metadata(answer), is_strict=self.is_strict)

    def variable_metadata(self, answer: dict[str, Any]) -> Text:
        fields = answer | {name: _time(answer[name]) for name in ("CreateTime", "ModifyTime")}
        return Text.of(answer["Path"], encoded=Struct(fields), **fields)


def _time(time_ns: int) -> Text:
    seconds, rest_ns = divmod(time_ns, 10**9)
    time = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
    time += datetime.timedelta(microseconds=rest_ns // 1000)
    fraction = f".{rest_ns:09}".rstrip("0").rstrip(".")
    text = f"{time:%F %T}{fraction} +0000 UTC"
    methods = {"Unix": seconds, "UnixNano": time_ns, "Year": time.year, "Day": time.day}
    as_time = _Time.of(text, **methods)
    as_time.fields["UTC"], as_time.fields["Format"] = as_time, as_time.Format
    as_time.value = time
    return Text.of(text, encoded=time_ns, Time=as_time)


class _Time(Text):
    value: datetime.datetime

    def Format(self, layout: str) -> str:
        return format_time(layout, self.value)
