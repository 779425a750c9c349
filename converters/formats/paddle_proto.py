"""The protobuf messages in Paddle's files, declared without generated code."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# For each message, its fields by number: a name and a type, with "*" before the type if the field repeats.
_SCHEMA = {
    "ProgramDesc": {1: "blocks *BlockDesc"},
    "BlockDesc": {1: "index int32", 2: "parent int32", 3: "vars *VarDesc", 4: "ops *OpDesc"},
    "VarDesc": {1: "name string", 2: "type VarType", 3: "persistable bool", 5: "is_parameter bool"},
    "VarType": {1: "kind int32", 3: "dense DenseDesc"},
    "DenseDesc": {1: "tensor TensorDesc", 2: "lod_level int32"},
    "TensorDesc": {1: "data_type int32", 2: "dims *int64"},
    "OpDesc": {1: "inputs *Slot", 2: "outputs *Slot", 3: "type string", 4: "attrs *Attr"},
    "Slot": {1: "name string", 2: "variables *string"},
    "Attr": {
        1: "name string", 2: "kind int32", 3: "int int32", 4: "float float", 5: "string bytes", 6: "ints *int32",
        7: "floats *float", 8: "strings *bytes", 10: "bool bool", 11: "bools *bool", 12: "block int32",
        13: "long int64", 14: "blocks *int32", 15: "longs *int64", 16: "doubles *double", 17: "var string",
        18: "vars *string", 19: "double double", 20: "scalar Scalar", 21: "scalars *Scalar",
    },
    "Scalar": {1: "kind int32", 2: "bool bool", 3: "long int64", 4: "double double"},
}  # fmt: skip


def _build_pool() -> descriptor_pool.DescriptorPool:
    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            name, kind = declaration.split()
            label = Field.LABEL_REPEATED if kind.startswith("*") else Field.LABEL_OPTIONAL
            kind = kind.lstrip("*")
            typed = {"type_name": kind} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _build_pool()


def message_class(message: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(message))


def parse(message: str, data: bytes) -> Any:
    return message_class(message).FromString(data)
