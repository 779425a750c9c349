"""Runs the rules over a program."""

import collections
import contextlib
import dataclasses
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from converters.common.errors import ConversionError, printable
from converters.formats.paddle_program import PIR_PREFIX, Operation, Program, Variable, walk
from converters.frontends.paddle.attributes import is_harmless
from converters.frontends.paddle.control import CONTROL_FLOW, overwritten, written
from converters.frontends.paddle.gradients import cut_variables, passes_gradient_on
from converters.frontends.paddle.rules import Rule, forms, rule_for
from converters.frontends.paddle.values import Emitter, Number, Sequences, Sizes, TensorArray, Value, stored_value
from converters.graph.builder import fresh
from converters.graph.dataflow import prune
from converters.graph.nodes import Argument, Graph, Node, Ref, names, substitute
from converters.graph.units import Shape, Tensor
from converters.ops.registry import OPERATORS

_UNDECLARED = Variable((), "")


def _lod_inputs(program: Program, unsupported: set[int]) -> set[str]:
    """The inputs that are declared as LoD tensors or, since some writers drop that, that are read as such."""
    needed = set[str]()
    for op in reversed(program.operations):
        results = {name for slot in op.outputs.values() for name in slot}
        passes_on, needed = not needed.isdisjoint(results), needed - results
        if (rule := rule_for(op)) is not None and id(op) not in unsupported:
            for parameter, variables in rule.bind(op)[0].items():
                is_lod = rule.parameters[parameter].annotation in (Sequences, list[Sequences])
                if is_lod or (passes_on and parameter in rule.rows):
                    needed.update(variables)
    declared = {name for name in program.inputs if program.variables[name].lod_level}
    return declared or needed.intersection(program.inputs)


class Translator:
    def __init__(self, program: Program, tensors: Mapping[str, Tensor], knows_mode: bool = False) -> None:
        """Unless the program `knows_mode`, its dropout and its batch norms follow the model's."""
        self.program, self.b = program, Emitter()
        self.b.is_pir = program.format == "paddle-pir"
        self.b.knows_mode = knows_mode
        self._cut = cut_variables(program)
        self.shapes: dict[str, Shape] = {}
        self.lengths: dict[str, Ref] = {}
        """For each value of the graph that holds the rows of a LoD tensor."""
        self._values = {name: stored_value(tensor) for name, tensor in tensors.items()}
        self._problems = collections.defaultdict[tuple[str, str], list[Operation]](list)
        self._lost = set[str]()
        """Variables that depend on an operation with a problem."""
        self._unsupported = set[int]()
        """The `id` of each operation that no rule takes."""
        self._same_tensor: dict[str, str] = {}
        """For the result of an operation in place, the variable that it wrote to."""

    def translate(self, allow_partial: bool = False) -> Graph:
        """With `allow_partial`, the graph ends where the problems in `report()` begin."""
        self._check_support()
        if self._problems and not allow_partial:
            raise ConversionError(self.report())
        lod_inputs = _lod_inputs(self.program, self._unsupported)
        for name in self.program.inputs:
            self._feed(name, name in lod_inputs)
        self.run(self.program.operations)
        if self._problems and not allow_partial:
            raise ConversionError(self.report())
        outputs = [self.read_for_gradient(name) for name in self._last_values()]
        fetched = [(self._packed(value) if value.lengths else value).ref for value in outputs]
        return prune(self.b.graph(self.program.inputs, fetched[0] if len(fetched) == 1 else tuple(fetched)))

    def _last_values(self) -> Sequence[str]:
        """The program's outputs, or what the operations that are left out would have read."""
        if not self._problems:
            return self.program.outputs
        left_out = [op for op in self.program.operations if self.is_lost(written(op))]
        read = [name for op in walk(left_out) for slot in op.inputs.values() for name in slot]
        computed = self._values.keys() - self._lost - self.program.weights.keys()
        return [name for name in dict.fromkeys([*self.program.outputs, *read]) if name in computed]

    def _check_support(self) -> None:
        for op in walk(self.program.operations):
            try:
                if rule := rule_for(op):
                    rule.bind(op)
                elif _short(op) not in CONTROL_FLOW and f"paddle.{_short(op)}" not in OPERATORS:
                    raise ConversionError("this operator is not supported")
            except ConversionError as error:
                self._problems[_short(op), str(error)].append(op)
                self._unsupported.add(id(op))

    def run(self, operations: Sequence[Operation]) -> None:
        for op in operations:
            inputs = [name for slot in op.inputs.values() for name in slot]
            if id(op) in self._unsupported or self.is_lost(inputs) or not self._try(op):
                self._lost.update(written(op))

    def is_lost(self, variables: Sequence[str]) -> bool:
        return not self._lost.isdisjoint(variables)

    def is_defined(self, name: str) -> bool:
        return name in self._values

    @contextlib.contextmanager
    def scope(self) -> Iterator[list[Node]]:
        """Collects the nodes of a block. Afterwards, each variable has the value that it had before."""
        nodes, values = self.b.nodes, dict(self._values)
        self.b.nodes = []
        try:
            yield self.b.nodes
        finally:
            self.b.nodes, self._values = nodes, values

    def _try(self, op: Operation) -> bool:
        """Returns whether the operation was translated."""
        try:
            if _short(op) in CONTROL_FLOW:
                return CONTROL_FLOW[_short(op)](self, op)
            if rule := rule_for(op):
                self._apply(op, rule)
            else:
                self._apply_registered(op)
            return True
        except ConversionError as error:
            self._problems[_short(op), str(error)].append(op)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            self._problems[_short(op), f"its inputs or attributes are malformed ({error})"].append(op)
        return False

    def report(self) -> str:
        """What could not be translated, if anything."""
        if not self._problems:
            return ""
        lines = []
        for (kind, cause), ops in self._problems.items():
            place = next((name for slot in ops[0].outputs.values() for name in slot), "")
            more = f" and {len(ops) - 1} more" if len(ops) > 1 else ""
            lines.append(printable(f"  {kind} (at {place}{more}): {cause}"))
        way_out = (
            'Add an operator with `converters.register_operator("paddle::name")`, or write the model in Flax and fill '
            "it with `converters.load_weights`."
        )
        return "\n".join(["The Paddle program cannot be converted:", *lines, way_out])

    def _feed(self, name: str, is_lod: bool) -> None:
        variable = self.program.variables[name]
        if variable.lod_level > 1:
            raise ConversionError(
                printable(f"The input {name!r} has nested sequences; only one LoD level is supported.")
            )
        if is_lod:
            self.write(name, Sequences(self.b.emit("ragged.accept", Ref(name), name, variable.shape)))
        else:
            self.write(name, Value(Ref(name)))

    def _read(self, name: str) -> Value:
        if name not in self._values:
            raise ConversionError(
                printable(f"it needs {name!r}, an auxiliary output of another operator that fusedops does not compute")
            )
        return self._values[name]

    def read_for_gradient(self, name: str) -> Value:
        """The gradient is cut where a value is next used, so that the layers under `no_grad` are still recognised."""
        value = self._read(name)
        if name in self._cut and isinstance(value.ref, Ref) and not isinstance(value, Sequences):
            return dataclasses.replace(value, ref=self.b.detach(value))
        return value

    def write(self, name: str, value: Value) -> None:
        variable = self.program.variables.get(name, _UNDECLARED)
        if isinstance(value, Sequences):
            value = dataclasses.replace(value, lengths=value.lengths or self.b.emit("ragged.lengths", value))
        elif isinstance(value.ref, Ref) and not isinstance(value, TensorArray):
            self.shapes[value.ref.name] = (None, *variable.shape[1:]) if value.lengths else variable.shape
            self.lengths |= {value.ref.name: value.lengths} if value.lengths else {}
        shape = value.ref.array.shape if isinstance(value.ref, Tensor) else variable.shape
        self._values[name] = dataclasses.replace(value, shape=shape, dtype=variable.dtype)

    def _apply(self, op: Operation, rule: Rule) -> None:
        (variables, attributes), targets = rule.bind(op), rule.results(op)
        read = self.read_for_gradient if passes_gradient_on(self.program, op) else self._read
        given = {parameter: list(map(read, slot)) for parameter, slot in variables.items()}
        lengths = self._align_rows([given[parameter] for parameter in rule.rows if parameter in given])
        for parameter, values in given.items():
            accepted = forms(rule.parameters[parameter])
            takes_lod = parameter in rule.rows or {Sequences, list[Sequences]} & set(accepted)
            if not takes_lod and any(value.lengths for value in values):
                raise ConversionError(f"its input {parameter} cannot be a LoD tensor")
            attributes[parameter] = self._convert(parameter, values, accepted)
        self.b.declared = self.program.variables.get(next(iter(targets[0]), ""), _UNDECLARED)
        start = len(self.b.nodes)
        returned = rule.function(self.b, **attributes)
        results: list[tuple[str, Any]] = []
        for slot, result in zip(targets, returned if len(targets) > 1 else [returned], strict=True):
            if slot:
                results += zip(slot, result if isinstance(result, list | tuple) else [result], strict=True)
        self._name_results(results, start, lengths)
        if operand := overwritten(op):
            self._overwrite(operand, results[0][0])

    def _overwrite(self, name: str, result: str) -> None:
        if name in self.program.weights:
            raise ConversionError("it writes to a stored tensor")
        self._same_tensor[result] = name
        while name:
            self._values[name] = self._values[result]
            name = self._same_tensor.get(name, "")

    def _apply_registered(self, op: Operation) -> None:
        """A user's operator takes PIR's operands by position, and ProgramDesc's slots and all attributes by name."""
        slots: dict[Any, Any] = {}
        for slot, variables in op.inputs.items():
            values = [self._packed(v) if v.lengths else v for v in map(self._read, variables)]
            slots[slot] = values if len(values) > 1 else values[0]
        count = max((slot + 1 for slot in slots if isinstance(slot, int)), default=0)
        operands = [slots.pop(position, None) for position in range(count)]
        attributes = {name: value for name, value in op.attributes.items() if not is_harmless(name, value)}
        results, start = [name for slot in op.outputs.values() for name in slot], len(self.b.nodes)
        into = len(results) if len(results) > 1 else None
        made = self.b.emit(f"paddle.{_short(op)}", *operands, into=into, **attributes | slots)
        self._name_results(list(zip(results, made if into else [made], strict=True)), start, None)

    def _name_results(self, results: list[tuple[str, Any]], start: int, lengths: Ref | None) -> None:
        """Gives the nodes from `start` on the names of Paddle's variables, by which `outputs=` finds them."""
        made = {name for node in self.b.nodes[start:] for name in names(node.target)}
        renamed, values = dict[str, str](), []
        for name, result in results:
            if name in self.program.weights:
                raise ConversionError("it writes to a stored tensor")
            value = result if isinstance(result, Value) else Value(result)
            if isinstance(value.ref, Ref) and not isinstance(value, TensorArray):
                if value.ref.name not in made or value.ref.name in renamed:
                    value = dataclasses.replace(value, ref=self.b.alias(value))
                renamed[value.ref.name] = fresh(name)
            values.append((name, dataclasses.replace(value, lengths=value.lengths or lengths)))

        def change(leaf: Argument) -> Argument:
            return Ref(renamed.get(leaf.name, leaf.name)) if isinstance(leaf, Ref) else leaf

        self.b.nodes[start:] = substitute(tuple(self.b.nodes[start:]), change, lambda name: renamed.get(name, name))
        self.lengths |= dict.fromkeys(made, lengths) if lengths else {}  # one may become a layer's result
        for name, value in values:
            self.write(name, dataclasses.replace(value, ref=change(value.ref)))

    def _packed(self, value: Value) -> Sequences:
        if value.lengths is None:
            raise ConversionError("it takes a LoD tensor, but gets a dense one")
        ragged = value.ref if isinstance(value, Sequences) else self.b.emit("ragged.pack", value, value.lengths)
        return Sequences(ragged, value.shape, value.dtype, value.lengths)

    def _align_rows(self, operands: list[list[Value]]) -> Ref | None:
        """Turns the LoD tensors among `operands` into rows that are padded alike, and returns their lengths."""
        first = next((value for values in operands for value in values if value.lengths), None)
        if first is None:
            return None
        for values in operands:
            for index, value in enumerate(values):
                if value.lengths not in (None, first.lengths):
                    value = Sequences(self.b.emit("ragged.regroup", self._packed(value), self._packed(first)))
                if isinstance(value, Sequences):
                    rows = self.b.emit("ragged.rows", value)
                    values[index] = Value(rows, values[index].shape, values[index].dtype, first.lengths)
        return first.lengths

    def _convert(self, parameter: str, values: list[Value], accepted: tuple) -> Any:
        """The variables in a slot, in the form that the rule asks for."""
        if Sequences in accepted and (values[0].lengths or Value not in accepted):
            return self._packed(*values)
        if list[Sequences] in accepted:
            return list(map(self._packed, values))
        if list[Value] in accepted:
            return values
        if Value in accepted:
            (value,) = values
            return value
        if Sizes in accepted:
            if len(values) > 1:  # each tensor of a list is one size, even if the program does not declare that
                values = [dataclasses.replace(value, shape=()) for value in values]
            return [size for value in values for size in self._sizes(value)]
        items = [item for value in values for item in (value.items if value.items is not None else [value.ref])]
        is_constant = all(isinstance(item, int | float) for item in items)
        if Number in accepted:
            is_stored = isinstance(values[0].ref, Tensor)  # so it is part of the model's state, and may change
            return items[0] if is_constant and not is_stored else self.b.reshape(*values, [])
        if not is_constant:
            raise ConversionError(f"its {parameter} is computed, where only a constant is supported")
        if any(typing.get_origin(form) in (list, Sequence) for form in accepted):
            return items
        return int(items[0]) if int in accepted else items[0]

    def _sizes(self, value: Value) -> tuple[Any, ...]:
        if value.items is not None:
            return value.items
        if None in value.shape:
            raise ConversionError("it takes a list of sizes whose length the program does not declare")
        return self.b.tolist(self.b.reshape(value, [-1]), into=value.shape[0] if value.shape else 1)


def _short(op: Operation) -> str:
    return op.type.removeprefix(PIR_PREFIX)
