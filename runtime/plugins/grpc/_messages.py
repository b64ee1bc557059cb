"""Makes protobuf message classes from field numbers and types, which are all that travels.

A message is described as `NUMBER NAME TYPE` for each field, with commas between fields. A type is
a scalar's or another message's name. `*TYPE` is repeated, `{TYPE}` is a map from strings, and the
fields marked `?TYPE` are one choice, which `WhichOneof("choice")` names. An enum is an `int32`.
"""

import types
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any  # Its fields exist only at run time.

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = ("bool", "bytes", "double", "int32", "int64", "string", "uint32", "uint64")


def build_messages(descriptions: Mapping[str, str]) -> types.SimpleNamespace:
    """Give a class for each description, under its name."""
    file = descriptor_pb2.FileDescriptorProto(name="messages", syntax="proto3")
    for name, fields in descriptions.items():
        message = file.message_type.add(name=name)
        for field in filter(str.strip, fields.split(",")):
            number, field_name, kind = field.split()
            _add_field(message, int(number), field_name, kind)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    classes = {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
        for name in descriptions
    }
    return types.SimpleNamespace(**classes)


def _add_field(message: descriptor_pb2.DescriptorProto, number: int, name: str, kind: str) -> None:
    label = _Field.LABEL_REPEATED if kind[0] in "*{" else _Field.LABEL_OPTIONAL
    field = message.field.add(name=name, number=number, label=label)
    type_name = kind.strip("*?{}")
    if kind.startswith("?"):
        if not message.oneof_decl:
            message.oneof_decl.add(name="choice")
        field.oneof_index = 0
    elif kind.startswith("{"):
        entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
        entry.options.map_entry = True
        _add_field(entry, 1, "key", "string")
        _add_field(entry, 2, "value", type_name)
        type_name = f"{message.name}.{entry.name}"
    if type_name in _SCALARS:
        field.type = getattr(_Field, f"TYPE_{type_name.upper()}")
    else:
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{type_name}"
