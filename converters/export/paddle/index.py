"""Finds the operations of a program that stand for a layer."""

import collections
from typing import NamedTuple

from converters.common.errors import ConversionError, printable
from converters.formats.paddle_program import Operation, Program, walk
from converters.frontends.paddle.quantization import is_quantizing
from converters.frontends.paddle.rules import rule_for

RESHAPES = ("reshape", "reshape2", "unsqueeze", "unsqueeze2")
_PREPARE_A_WEIGHT = (*RESHAPES, "squeeze", "squeeze2", "transpose", "transpose2", "assign", "cast")


class Read(NamedTuple):
    """One operand of one operation."""

    op: Operation
    slot: str | int
    position: int


class Index:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.reads = collections.defaultdict[str, list[Read]](list)
        self.writers = collections.defaultdict[str, list[Operation]](list)
        for op in walk(program.operations):
            if op.blocks:  # it only lists what the operations inside it read and write
                continue
            for slot, names in op.inputs.items():
                for position, name in enumerate(names):
                    self.reads[name].append(Read(op, slot, position))
            for name in (name for names in op.outputs.values() for name in names):
                self.writers[name].append(op)

    def preparing(self, weight: str) -> list[Operation]:
        """The operations that reshape or round a stored tensor on its way to those that use it."""
        found = [read.op for read in self.reads[weight] if _prepares(read.op)]
        return [each for op in found for each in (op, *self.preparing(result_of(op)))]

    def users(self, weight: str) -> list[Operation]:
        """The operations that compute with a stored tensor. A layer that is called twice has two."""
        forms = [weight, *map(result_of, self.preparing(weight))]
        users = (read.op for name in forms for read in self.reads[name] if not _prepares(read.op))
        return list({id(op): op for op in users}.values())

    def input_of(self, op: Operation) -> Read:
        """Where a layer's operation takes its data."""
        name = operand_of(op)
        return next(read for read in self.reads[name] if read.op is op)

    def writer(self, name: str) -> Operation:
        if len(self.writers[name]) != 1:
            raise ConversionError(printable(f"The program has no single operation that computes {name!r}."))
        return self.writers[name][0]


def _prepares(op: Operation) -> bool:
    return op.kind in _PREPARE_A_WEIGHT or is_quantizing(op)


def operand_of(op: Operation) -> str:
    rule = rule_for(op)
    variables = rule.bind(op)[0] if rule else {}
    if not (names := variables.get("x") or variables.get("ids")):
        raise ConversionError(printable(f"A layer that is part of the operator {op.type} cannot be changed."))
    return names[0]


def result_of(op: Operation) -> str:
    rule = rule_for(op)
    assert rule is not None
    return rule.results(op)[0][0]
