"""The protobuf messages in Paddle's files, declared without generated code."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# For each message, its fields by number: a name and a type, with "*" before the type if the field repeats.
_SCHEMA = {
    "TensorDesc": {1: "data_type int32", 2: "dims *int64"},
}


def _build_pool() -> descriptor_pool.DescriptorPool:
    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            name, kind = declaration.split()
            label = Field.LABEL_REPEATED if kind.startswith("*") else Field.LABEL_OPTIONAL
            message.field.add(name=name, number=number, label=label, type=f"TYPE_{kind.lstrip('*').upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _build_pool()


def parse(message: str, data: bytes) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(message)).FromString(data)
