"""Paddle-Lite's `.nb` file: a program, and then each of its weights, as FlatBuffers tables."""

import dataclasses
import re
import struct
from typing import Any

import numpy as np
from flatbuffers import Table, number_types

from converters.common.errors import ConversionError
from converters.formats.checkpoint import check_fits
from converters.formats.mapping import is_mapped
from converters.formats.paddle_desc import assemble
from converters.formats.paddle_program import Operation, Program, Slots, Variable, declared_shape, shortest
from converters.formats.paddle_tensors import DTYPES, dtype_name

_TENSOR = 7
_NUMBERS = {
    "bool": number_types.BoolFlags, "byte": number_types.Uint8Flags, "int": number_types.Int32Flags,
    "long": number_types.Int64Flags, "float": number_types.Float32Flags,
}  # fmt: skip

# For each table, its fields by position: a name and a type, with "*" before the type of a vector.
_SCHEMA = {
    "Program": {0: "blocks *Block"},
    "Block": {2: "vars *Var", 3: "ops *Op"},
    "Var": {0: "name string", 1: "type VarType", 2: "persistable bool"},
    "VarType": {0: "kind int", 2: "dense Dense"},
    "Dense": {0: "tensor Tensor", 1: "lod_level int"},
    "Tensor": {0: "data_type int", 1: "dims *long"},
    "Op": {0: "type string", 1: "inputs *Slot", 2: "outputs *Slot", 3: "attrs *Attr"},
    "Slot": {0: "name string", 1: "variables *string"},
    "Attr": {0: "name string", 1: "kind int"},
    "Weight": {1: "name string", 3: "tensor Data"},
    "Data": {2: "dims *long", 3: "data_type int", 4: "data *byte"},
}
_ATTRIBUTES = ("int", "float", "string", "*int", "*float", "*string", "bool", "*bool", "int", "long", "*int", "*long")
"""The type of an attribute of each kind. Its value is the field two places further on."""


class _Table:
    """Reads the fields that `_SCHEMA` names. One that the file leaves out is zero, empty or None."""

    def __init__(self, kind: str, data: memoryview, pointer: int = 0) -> None:
        self._kind, self._table = kind, Table(data, Table(data, 0).Indirect(pointer))

    def __getattr__(self, name: str) -> Any:
        fields = {field.split()[0]: (index, field.split()[1]) for index, field in _SCHEMA[self._kind].items()}
        return self.field(*fields[name])

    def field(self, index: int, kind: str) -> Any:
        table, item = self._table, kind.removeprefix("*")
        if not (offset := table.Offset(4 + 2 * index)):
            return [] if item != kind else _NUMBERS[kind].py_type() if kind in _NUMBERS else None
        if item == kind:
            return self._item(kind, table.Pos + offset)
        if item in _NUMBERS:
            numbers = table.GetVectorAsNumpy(_NUMBERS[item], offset)
            return numbers if item == "byte" else numbers.tolist()
        return [self._item(item, table.Vector(offset) + 4 * place) for place in range(table.VectorLen(offset))]

    def _item(self, kind: str, position: int) -> Any:
        if kind in _NUMBERS:
            return self._table.Get(_NUMBERS[kind], position)
        if kind == "string":
            return self._table.String(position).decode(errors="replace")
        return _Table(kind, self._table.Bytes, position)


def is_program(head: bytes) -> bool:
    """There is no magic number, but the file starts with its layout's number and the name of Paddle-Lite's version."""
    return re.match(rb"[\0-\2]\0[\w.]{3}", head) is not None


def _value(attribute: _Table) -> Any:
    if not 0 <= attribute.kind < len(_ATTRIBUTES):
        raise ConversionError(f"the attribute {attribute.name!r} is of kind {attribute.kind}, which is not supported")
    kind = _ATTRIBUTES[attribute.kind]
    value = attribute.field(attribute.kind + 2, kind)
    return shortest(value) if kind == "float" else list(map(shortest, value)) if kind == "*float" else value


def _operation(op: _Table) -> Operation:
    def slots(tables: list[_Table]) -> Slots:
        return {slot.name: tuple(slot.variables) for slot in tables if slot.variables}

    attributes = {attribute.name: _value(attribute) for attribute in op.attrs if attribute.name != "op_callstack"}
    return Operation(op.type, slots(op.inputs), slots(op.outputs), attributes)


def _variable(var: _Table) -> Variable:
    dense = var.type.dense
    return Variable(declared_shape(dense.tensor.dims), dtype_name(dense.tensor.data_type), dense.lod_level)


def _array(tensor: _Table) -> np.ndarray:
    if tensor.data_type not in DTYPES:
        raise ConversionError(f"Paddle's data type {tensor.data_type} is not supported")
    data = np.asarray(tensor.data, np.uint8)
    return (data if is_mapped(data) else data.copy()).view(DTYPES[tensor.data_type]).reshape(tensor.dims)


def parse(data: bytes | np.ndarray) -> Program:
    """The program, with its weights."""
    rest = memoryview(data)  # type: ignore[arg-type]

    def take(what: str, size: int) -> memoryview:
        nonlocal rest
        check_fits(what, size, len(rest))
        taken, rest = rest[:size], rest[size:]
        return taken

    def numbers(layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, take("a header", struct.calcsize(layout)))

    version, size = numbers("<H16xQ")
    if version != 2:
        raise ConversionError(
            "it is a `.nb` file of an older layout; write it again with the `opt` of Paddle-Lite 2.12"
        )
    blocks = _Table("Program", take("the program", size)).blocks
    (count,) = struct.unpack_from("<H", take("the header of the weights", numbers("<4xH")[0]))
    weights = {}
    for _ in range(count):
        size, start = numbers("<II")
        weight = _Table("Weight", take("a weight", size - 4)[start - 4 :])
        weights[weight.name] = _array(weight.tensor)

    variables = {var.name: _variable(var) for block in blocks[::-1] for var in block.vars if var.type.kind == _TENSOR}
    variables |= {name: Variable(array.shape, array.dtype.name, is_stored=True) for name, array in weights.items()}
    program = assemble("paddle-lite", list(map(_operation, blocks[0].ops)), variables)
    return dataclasses.replace(program, weights=weights)
