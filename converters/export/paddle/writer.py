"""Collects the changes to a program, and makes them in an order in which they do not disturb each other."""

import collections
import itertools
import zlib

import numpy as np

from converters.export.paddle.desc import DescEditor
from converters.export.paddle.editing import Editor, Shape, Step
from converters.export.paddle.index import Index, Read, operand_of, result_of
from converters.export.paddle.pir import PirEditor
from converters.export.paddle.shapes import declared_shapes, squeezed
from converters.formats import paddle_pir
from converters.formats.paddle_program import Operation, walk
from converters.frontends.paddle.control import written
from converters.graph.provenance import PaddleProgram


class Writer:
    def __init__(self, source: PaddleProgram) -> None:
        data = zlib.decompress(source.data)
        self.editor: Editor = PirEditor(data) if paddle_pir.is_program(data[:256]) else DescEditor(data)
        self.program = self.editor.program
        self.index = Index(self.program)
        self.structured_names = dict(source.structured_names)
        # The tensors of a live layer have the names of its state dict.
        self._program_names = {} if source.records else {name: own for own, name in source.structured_names}
        self._origins = {(layer.path, role): origin for layer in source.layers for role, origin in layer.origins}

        self.tensors: dict[str, np.ndarray] = {}
        self.constants: set[str] = set()
        """The new tensors that are no weights."""
        self.outputs: tuple[str, ...] = self.program.outputs
        self.shapes: dict[str, Shape] = {}
        self.features: dict[str, tuple[int, int]] = {}
        """For each result of a layer, the axis of its features and their number."""
        self._taken = set(self.program.variables)
        self._before: list[tuple[Read, tuple[Step, ...]]] = []
        self._after = collections.defaultdict[str, list[Step]](list)
        self._operations: dict[str, Operation] = {}
        self._bypassed: dict[int, Operation] = {}

    def program_name(self, name: str) -> str:
        return self._program_names.get(name, name)

    def name_at(self, path: str, role: str) -> str:
        return self.program_name(self._origins[path, role].name)

    def new_name(self, wanted: str) -> str:
        candidates = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(1)))
        name = next(name for name in candidates if name not in self._taken)
        self._taken.add(name)
        return name

    def add_constant(self, wanted: str, array: np.ndarray) -> str:
        self.tensors[name := self.new_name(wanted)] = array
        self.constants.add(name)
        return name

    def before(self, read: Read, *steps: Step) -> None:
        self._before.append((read, steps))

    def after(self, op: Operation, *steps: Step) -> None:
        self._after[result_of(op)] += steps
        self._operations[result_of(op)] = op

    def bypass(self, op: Operation) -> None:
        self._bypassed[id(op)] = op

    def finish(self) -> bytes:
        editor, declared = self.editor, self.program.variables
        for name, array in self.tensors.items():
            old = declared.get(name)
            is_resized = old is not None and squeezed(old.shape) != squeezed(array.shape)
            if old is None or is_resized or old.dtype != array.dtype.name:
                editor.store(name, array, is_parameter=name not in self.constants)
            if is_resized:
                self.shapes[name] = array.shape
        for name, shape in declared_shapes(self.program, self.shapes, self.features).items():
            editor.set_shape(name, shape)

        unneeded = self._unneeded() if self.outputs != self.program.outputs else []
        is_gone = {id(op) for op in walk(unneeded)}
        for (op, slot, position), steps in self._before:
            if id(op) not in is_gone:
                editor.before(op, slot, position, steps)
        for name, added in self._after.items():
            if id(self._operations[name]) not in is_gone:
                editor.after(self._operations[name], name, added)
        if self.outputs != self.program.outputs:
            editor.set_outputs(self.outputs)
        for op in unneeded:
            editor.remove(op)
        for op in self._bypassed.values():
            if id(op) not in is_gone:
                editor.bypass(op, operand_of(op), result_of(op))
        return editor.serialize()

    def _unneeded(self) -> list[Operation]:
        """The operations that lead to none of the outputs."""
        needed, found = set(self.outputs), []
        for op in reversed(self.program.operations):
            if needed.isdisjoint(written(op)):
                found += [op] if op.raw is not None else []  # the reader has added some of its own
                continue
            for inner in walk([op]):
                needed.update(name for names in inner.inputs.values() for name in names)
                needed.update(name for block in inner.blocks for name in block.results)
        return found
