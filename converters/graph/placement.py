"""Decides where in the tree of units a recovered layer goes.

Its place is the source's own module for that layer, which keeps its path: `encoder.fc` becomes an `nnx.Linear`. Where
the source has no such module, the operator stays as it is. Only weights that have no path, such as the variables of a
Paddle program, go into a new child of the unit whose graph uses them.
"""

import collections
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from flax import nnx

from converters.graph.nodes import Graph, Ref
from converters.graph.units import Binding, Layer, Tensor, Unit
from converters.layers import Embed, TiedLinear


class _Form(NamedTuple):
    """How a layer lays out one of its tensors. Layers can share a Variable only if this is the same in both."""

    family: type | None
    inputs_first: bool


def _form_of(binding: Binding, layer: Layer) -> _Form:
    if binding.slot == "bias":  # a vector lies the same way in every layer
        return _Form(family=None, inputs_first=False)
    if layer.cls is TiedLinear:
        return _Form(family=Embed, inputs_first=False)
    # What a fused layer holds in a child is a projection.
    return _Form(family=nnx.Linear if binding.owner else layer.cls, inputs_first=binding.inputs_first)


def _weights_below(unit: Unit) -> set[Tensor]:
    return {tensor for tensor in unit.tensors if not tensor.is_counter}


def _keeps_paths(unit: Unit, layer: Layer) -> bool:
    """Whether each projection of a fused layer has the name that it has in the source."""
    inner = [binding for binding in layer.bindings if binding.owner and binding.tensor.has_path]
    return all(binding.tensor in unit.children.get(binding.owner, Unit()).tensors for binding in inner)


def _is_one_operator(graph: Graph) -> bool:
    return len(list(graph.walk())) == 1 and len(graph.inputs) <= 1 and isinstance(graph.output, Ref)


class Placement:
    """Remembers which layers have been placed, and which tensors they hold."""

    def __init__(self, root: Unit) -> None:
        self.root = root
        units = root.units()
        self._parents = {child: unit for unit in units for child in unit.children.values()}
        self._owners = collections.defaultdict[Tensor, list[Unit]](list)
        for unit in units:
            for member in unit.members.values():
                if isinstance(member, Tensor):
                    self._owners[member].append(unit)
        self._is_frozen = root.is_frozen
        nodes = (node for unit in units for graph in unit.methods.values() for node in graph.walk())
        self._embedding_tables = {node.args[0] for node in nodes if node.op == "embedding"}
        self._weights_below = functools.cache(_weights_below)

        self._forms: dict[Tensor, set[_Form]] = {}
        self._in_fused_layers: set[Tensor] = set()
        self._added: dict[tuple[Unit, Layer], Unit] = {}
        for unit in units:
            if unit.layer is not None:  # the front end has fused it already
                self._claim(unit.layer)
                self._in_fused_layers |= unit.layer.tensors

    def fused(self, unit: Unit, layer: Layer, name: str) -> Unit | None:
        """Places one of `fusedops`' layers, and returns the unit that is now that layer. None if it has no place.

        Args:
          unit: the one whose graph will call the layer.
          layer: what to place.
          name: for the layer, if it has to become a new child.
        """
        has_place = self._module_for(unit, layer) or not any(tensor.has_path for tensor in layer.tensors)
        if not has_place or not self._claim(layer):
            return None
        self._in_fused_layers |= layer.tensors
        return self._take_over_module(unit, layer) or self._add_child(unit, layer, name)

    def plain(self, unit: Unit, layer: Layer, name: str) -> Unit | None:
        """As `fused`, for a stock layer. The operator is as fast without one, so this gives up more readily."""
        tensors = layer.tensors
        if tensors & self._in_fused_layers:
            return None
        has_place = self._module_for(unit, layer) or self._are_loose_weights(tensors)
        if not has_place or not self._claim(layer):
            return None
        return self._take_over_module(unit, layer) or self._add_child(unit, layer, name)

    def is_embedding_table(self, tensor: Tensor) -> bool:
        return tensor in self._embedding_tables

    def dropout(self, unit: Unit, layer: Layer) -> Unit:
        """Without tensors to tell them apart, each use is a layer of its own."""
        home = self._take_over_module(unit, layer)
        if home is None:
            home = Unit("dropout", layer=layer)
            unit.adopt("dropout", home)
        return home

    def _are_loose_weights(self, tensors: set[Tensor]) -> bool:
        if any(tensor.has_path or any(owner.methods for owner in self._owners[tensor]) for tensor in tensors):
            return False
        trainable_kinds = ("parameter", "constant") if self._is_frozen else ("parameter",)
        return all(tensor.kind in trainable_kinds for tensor in tensors)

    def _claim(self, layer: Layer) -> bool:
        """Notes how `layer` holds its tensors. False if another layer holds one of them differently."""
        if any(np.iscomplexobj(tensor.array) for tensor in layer.tensors):
            return False  # they are stored as pairs of reals, which Flax's layers cannot compute with
        # Only these layers can round their weight as a quantised source does. Any other stays an operator.
        can_round = issubclass(layer.cls, nnx.Linear | nnx.Conv | nnx.ConvTranspose)
        if any(binding.tensor.rounding and not (can_round and binding.slot == "weight") for binding in layer.bindings):
            return False
        forms = collections.defaultdict[Tensor, set[_Form]](set)
        for binding in layer.bindings:
            forms[binding.tensor].add(_form_of(binding, layer))
        if any(self._forms.get(tensor, form) != form for tensor, form in forms.items()):
            return False
        self._forms |= forms
        return True

    def _module_for(self, unit: Unit, layer: Layer) -> Unit | None:
        """The source's module for this layer, if it has one."""
        starts = self._owners[layer.bindings[0].tensor] if layer.bindings else [unit]
        # A tied tensor has several owners. Only those in the calling module count, and that itself comes first.
        starts = [owner for owner in starts if unit is self.root or unit in self._with_ancestors(owner)]
        for start in sorted(starts, key=lambda owner: owner is not unit):
            for candidate in self._with_ancestors(start):
                if self._can_become(candidate, layer, caller=unit):
                    return candidate
        return None

    def _with_ancestors(self, unit: Unit) -> Iterator[Unit]:
        """Without the root, which must stay a `Model`."""
        while unit is not self.root:
            yield unit
            unit = self._parents[unit]

    def _can_become(self, candidate: Unit, layer: Layer, caller: Unit) -> bool:
        """Whether it holds just this layer's tensors, and has no code that would be lost."""
        weights = {tensor for tensor in layer.tensors if not tensor.is_counter}
        if self._weights_below(candidate) != weights or candidate.layer not in (None, layer):
            return False
        if any(inner.methods or inner.layer for inner in candidate.units() if inner is not candidate):
            return False
        if not (candidate.is_standard or _keeps_paths(candidate, layer)):
            return False
        if not candidate.methods:
            return True
        if candidate is not caller:
            return False
        # Its callers will take over the rest of its code. That is safe if there is none, or for a standard layer.
        is_one_operator = all(map(_is_one_operator, candidate.methods.values()))
        return is_one_operator or (candidate.is_standard and bool(layer.bindings))

    def _take_over_module(self, unit: Unit, layer: Layer) -> Unit | None:
        if module := self._module_for(unit, layer):
            module.layer = layer
        return module

    def _add_child(self, unit: Unit, layer: Layer, name: str) -> Unit:
        """A layer that is called twice is added once."""
        if (unit, layer) not in self._added:
            self._added[unit, layer] = Unit(name, layer=layer)
            unit.adopt(name, self._added[unit, layer])
        return self._added[unit, layer]
