"""How a plain function becomes an admin query: a gRPC method, a command and a method of `Admin`.

Its first argument is the server. The others are `Annotated[type, "help"]`: the keyword-only ones
have defaults and become options. Its docstring is its help. It returns what JSON can hold.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar, get_args

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, struct_pb2
from google.protobuf.descriptor import Descriptor, ServiceDescriptor
from google.protobuf.message import Message

Function = TypeVar("Function", bound=Callable[..., Any])
_Field = descriptor_pb2.FieldDescriptorProto
_TYPES: dict[object, dict[str, Any]] = {
    str: {"type": _Field.TYPE_STRING},
    bool: {"type": _Field.TYPE_BOOL},
    int: {"type": _Field.TYPE_INT64},
    float: {"type": _Field.TYPE_DOUBLE},
    list[int]: {"type": _Field.TYPE_INT64, "label": _Field.LABEL_REPEATED},
}


@dataclass(frozen=True)
class Query:
    function: Callable[..., Any]
    slow: bool  # It may take as long as a checkpoint does, so it has no deadline.
    streams: Descriptor | None  # The messages that it yields, if it does not return JSON.
    is_order: bool  # Its caller waits for a job that is starting or restarting.

    @property
    def method(self) -> str:
        return self.function.__name__.title().replace("_", "")

    @cached_property
    def signature(self) -> inspect.Signature:
        """As callers see it."""
        return inspect.Signature(list(inspect.signature(self.function).parameters.values())[1:])

    def answer(self, server: object, request: Message) -> Any:
        given = {field.name: value for field, value in request.ListFields()}
        try:
            self.signature.bind(**given)
        except TypeError as error:
            raise ValueError(f"{self.method} is {error}") from None
        result = self.function(server, **given)
        return result if self.streams else _as_value(result, struct_pb2.Value())


QUERIES: dict[str, Query] = {}


def query(
    slow: bool = False, streams: Descriptor | None = None, is_order: bool = False
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        QUERIES[function.__name__] = Query(function, slow or is_order, streams, is_order)
        return function

    return register


@cache
def descriptor() -> ServiceDescriptor:
    """It is proto2, in which a rate of 0 differs from no rate."""
    file = descriptor_pb2.FileDescriptorProto(name="headrace/queries.proto", package="headrace")
    service = file.service.add(name="Admin")
    for entry in QUERIES.values():
        request = file.message_type.add(name=f"{entry.method}Arguments")
        for number, (name, parameter) in enumerate(entry.signature.parameters.items(), 1):
            kind = {"label": _Field.LABEL_OPTIONAL} | _TYPES[get_args(parameter.annotation)[0]]
            request.field.add(name=name, number=number, **kind)
        reply = entry.streams or struct_pb2.Value.DESCRIPTOR
        service.method.add(
            name=entry.method,
            input_type=f".headrace.{request.name}",
            output_type=f".{reply.full_name}",
            server_streaming=bool(entry.streams),
        )
        if reply.file.name not in file.dependency:
            file.dependency.append(reply.file.name)
    added = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    found: ServiceDescriptor = added.services_by_name[service.name]
    return found


def from_value(value: struct_pb2.Value) -> Any:
    """On the wire every number is a double, and keys have no order."""
    match value.WhichOneof("kind"):
        case "struct_value":
            fields = value.struct_value.fields
            return {key: from_value(fields[key]) for key in sorted(fields)}
        case "list_value":
            return list(map(from_value, value.list_value.values))
        case "number_value":
            number = value.number_value
            return int(number) if number.is_integer() and abs(number) < 1 << 53 else number
        case "string_value":
            return value.string_value
        case "bool_value":
            return value.bool_value
    return None


def _as_value(data: object, value: struct_pb2.Value) -> struct_pb2.Value:
    match data:
        case None:
            value.null_value = struct_pb2.NULL_VALUE
        case np.generic() | np.ndarray():
            _as_value(data.tolist(), value)
        case bool():
            value.bool_value = data
        case int() | float() if math.isfinite(data):
            value.number_value = data
        case dict():
            value.struct_value.SetInParent()
            for key, item in data.items():
                _as_value(item, value.struct_value.fields[key])
        case list() | tuple():
            value.list_value.SetInParent()
            for item in data:
                _as_value(item, value.list_value.values.add())
        case _:  # Text, and the numbers that JSON lacks.
            value.string_value = str(data)
    return value
