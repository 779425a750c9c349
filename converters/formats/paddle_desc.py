"""ProgramDesc, the protobuf in which Paddle 1.x and 2.x write programs."""

import re
from typing import Any

from converters.common.errors import ConversionError
from converters.formats import paddle_proto
from converters.formats.paddle_program import Block, Operation, Program, Slots, Variable, declared_shape, shortest
from converters.formats.paddle_tensors import dtype_name

TENSOR, _TENSOR_ARRAY = 7, 13

# The field that holds an attribute of each kind.
FIELDS = (
    "int", "float", "string", "ints", "floats", "strings", "bool", "bools", "block", "long", "blocks", "longs",
    "doubles", "var", "vars", "double", "scalar", "scalars",
)  # fmt: skip
_DECODERS = {
    "float": shortest,
    "string": lambda text: text.decode(errors="replace"),
    "scalar": lambda scalar: getattr(scalar, ("bool", "long", "double")[scalar.kind - 1]),
}


def is_program(head: bytes) -> bool:
    """There is no magic number, but a program starts with block 0, whose parent is -1."""
    return re.match(rb"\n[\x80-\xff]{0,4}[\0-\x7f]\x08\0\x10\xff", head) is not None


def _value(attribute: Any) -> Any:
    field = FIELDS[attribute.kind]
    value, decode = getattr(attribute, field), _DECODERS.get(field.removesuffix("s"), lambda value: value)
    return list(map(decode, value)) if field.endswith("s") else decode(value)


def _slots(slots: Any) -> Slots:
    return {slot.name: tuple(slot.variables) for slot in slots if slot.variables}


def _operation(op: Any, blocks: Any, inside: int) -> Operation:
    inputs, attributes = dict(_slots(op.inputs)), {}
    for attribute in op.attrs:
        if FIELDS[attribute.kind] in ("var", "vars"):  # an attribute that is computed is an input
            inputs[attribute.name] = tuple(attribute.vars) or (attribute.var,)
        elif attribute.name != "op_callstack":
            attributes[attribute.name] = _value(attribute)
    outputs = _slots(op.outputs)
    if op.type == "write_to_array":  # it changes the array that it names as its result
        inputs["Array"] = outputs["Out"]
    if "sub_block" not in attributes:
        return Operation(op.type, inputs, outputs, attributes, raw=op)
    index = attributes.pop("sub_block")
    if index <= inside:
        raise ConversionError("a block of the program contains itself")
    return Operation(op.type, inputs, outputs, attributes, (Block(tuple(_operations(blocks, index))),), op)


def _operations(blocks: Any, index: int) -> list[Operation]:
    """A block only declares its tensor arrays. Here an operation creates each, as in PIR."""
    arrays = [var.name for var in blocks[index].vars if var.type.kind == _TENSOR_ARRAY]
    created = [Operation("create_array", {}, {"Out": (name,)}, {}) for name in arrays]
    return created + [_operation(op, blocks, index) for op in blocks[index].ops]


def _variable(var: Any) -> Variable:
    dense = var.type.dense
    shape, dtype = declared_shape(dense.tensor.dims), dtype_name(dense.tensor.data_type)
    return Variable(shape, dtype, dense.lod_level, var.persistable, var.is_parameter)


def assemble(format: str, operations: list[Operation], variables: dict[str, Variable]) -> Program:
    """Takes the inputs and outputs from the `feed` and `fetch` operations, which may come in any order."""

    def ends(kind: str) -> list[Operation]:
        return sorted((op for op in operations if op.type == kind), key=lambda op: op.attributes["col"])

    inputs = tuple(op.outputs["Out"][0] for op in ends("feed"))
    outputs = tuple(op.inputs["X"][0] for op in ends("fetch"))
    body = tuple(op for op in operations if op.type not in ("feed", "fetch"))
    return Program(format, inputs, outputs, body, variables)


def parse(data: bytes) -> Program:
    return from_message(paddle_proto.parse("ProgramDesc", data))


def from_message(message: Any) -> Program:
    blocks = message.blocks
    variables = {var.name: _variable(var) for block in blocks[::-1] for var in block.vars if var.type.kind == TENSOR}
    return assemble("paddle-programdesc", _operations(blocks, 0), variables)


def with_fetches(data: bytes, names: list[str]) -> bytes:
    """The program, with these variables as further outputs."""
    program = paddle_proto.parse("ProgramDesc", data)
    ops = program.blocks[0].ops
    fetches = [op for op in ops if op.type == "fetch"]
    for column, name in enumerate(names, len(fetches)):
        ops.append(fetches[0])
        ops[-1].inputs[0].variables[0] = name
        next(attribute for attribute in ops[-1].attrs if attribute.name == "col").int = column
    return program.SerializeToString()
