"""Builds the Flax layer that a `Layer` describes: first with abstract weights, which the source's then replace."""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from converters.assembly.variables import Variables
from converters.common.trees import Path, follow, walk
from converters.graph.units import WHOLE, Binding, Layer, Part, Tensor, Unit
from converters.graph.variables import Buffer
from converters.int8.layers import make_rounded
from converters.layers import Identity
from converters.layouts import module_slots
from converters.layouts.slots import SAME, Layout, Slot


class Holding(NamedTuple):
    """Where in a layer a tensor lies, or a part of it."""

    part: Part
    layout: Layout
    path: Path


Holders = dict[Tensor, dict[Unit, list[Holding]]]
"""For each tensor that is in a layer, all the layers that have it."""


@functools.lru_cache(maxsize=1024)
def _abstract(cls: type, arguments: tuple[tuple[str, Any], ...]) -> nnx.Module:
    def build(cls: type, arguments: tuple[tuple[str, Any], ...]) -> nnx.Module:
        given = {name: build(arg.cls, arg.arguments) if isinstance(arg, Layer) else arg for name, arg in arguments}
        return cls(**given, rngs=nnx.Rngs(0))

    return nnx.eval_shape(lambda: build(cls, arguments))


class LayerBuilder:
    def __init__(self, variables: Variables, rngs: nnx.Rngs) -> None:
        self._variables = variables
        self._rngs = rngs
        self.holders: Holders = collections.defaultdict(dict)

    def build(self, unit: Unit, layer: Layer) -> nnx.Module:
        module = nnx.clone(_abstract(layer.cls, layer.arguments))
        paths = {id(node): tuple(prefix.split(".")[:-1]) for prefix, node in walk(module)}

        @functools.cache
        def slots_of(owner: str) -> dict[str, Slot]:
            inner = follow(module, tuple(owner.split(".")) if owner else ())
            return {name: slot for slot in module_slots(inner, "torch") for name in slot.names}  # ATen's layouts

        replacements: dict[int, nnx.Variable] = {}
        for binding in layer.bindings:
            slot = slots_of(binding.owner)[binding.slot]
            for abstract, variable, part, layout in self._variables_for(binding, slot):
                replacements[id(abstract)] = variable
                self.holders[binding.tensor].setdefault(unit, []).append(Holding(part, layout, paths[id(abstract)]))

        for _, node in list(walk(module)):
            if isinstance(node, nnx.Module):
                self._fill(node, replacements)
        if any(tensor.rounding for tensor in layer.tensors):
            make_rounded(module, input_range=None)
        return module

    def _variables_for(self, binding: Binding, slot: Slot) -> Iterator[tuple[nnx.Variable, nnx.Variable, Part, Layout]]:
        """Each abstract Variable of the slot, with its replacement, and the part of the tensor that this holds."""
        tensor = binding.tensor
        array = tensor.array
        if binding.part != WHOLE:
            array = np.split(array, binding.part.pieces, binding.part.axis)[binding.part.piece]
        if binding.inputs_first:
            slot = dataclasses.replace(slot, layout=SAME)
        layout = slot.layout
        if array.shape != slot.shape:  # such as a bias of [1, features]
            layout = dataclasses.replace(layout, shape=array.shape)

        for index, (abstract, values) in enumerate(slot.unpack(array.reshape(slot.shape))):
            # A slot with several Variables, such as attention's three input projections, cuts its tensor up itself.
            part = binding.part if len(slot.variables) == 1 else Part(axis=0, piece=index, pieces=len(slot.variables))
            kind = type(abstract)
            if isinstance(abstract, nnx.Param) and not self._variables.trains(tensor):
                kind = Buffer
            yield abstract, self._variables.in_form(tensor, part, layout, values, kind), part, layout

    def _fill(self, module: nnx.Module, replacements: dict[int, nnx.Variable]) -> None:
        """Puts in the Variables and a random stream, and takes out what the source does not have."""
        for name, value in list(vars(module).items()):
            if isinstance(value, nnx.RngStream):
                setattr(module, name, self._rngs["dropout"].fork())
            elif isinstance(value, nnx.Linear) and id(value.kernel) not in replacements:
                setattr(module, name, Identity())
            elif isinstance(value, nnx.Variable):
                setattr(module, name, replacements.get(id(value)))
                if hasattr(module, f"use_{name}"):
                    setattr(module, f"use_{name}", id(value) in replacements)
