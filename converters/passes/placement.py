"""Decides where in the tree a recovered layer goes."""

import collections
import functools
from collections.abc import Iterator, Mapping

from flax import nnx

from converters.graph.units import WHOLE, Layer, Tensor, Unit


def _weights(unit: Unit) -> set[Tensor]:
    return {tensor for tensor in unit.tensors if not tensor.name.endswith("num_batches_tracked")}


class Placement:
    def __init__(self, root: Unit) -> None:
        self.root = root
        self.parents = {child: unit for unit in root.units() for child in unit.children.values()}
        self.owners = collections.defaultdict[Tensor, list[Unit]](list)
        for unit in root.units():
            for member in unit.members.values():
                if isinstance(member, Tensor):
                    self.owners[member].append(unit)
        self.is_frozen = not any(tensor.kind == "parameter" for tensor in self.owners)
        self.tables = {
            node.args[0] for unit in root.units() for graph in unit.methods.values() for node in graph.walk()
            if node.op == "embedding"
        }  # fmt: skip
        self._weights = functools.cache(_weights)
        self._forms: dict[Tensor, frozenset] = {}
        self._fused: set[Tensor] = set()
        self._added: dict[tuple[Unit, Layer], Unit] = {}

    def fused(self, unit: Unit, layer: Layer, name: str, absorbed: Mapping[str, Unit] | None = None) -> Unit | None:
        """The unit that is now `layer`, for a graph of `unit` to call. None if its tensors are taken.

        `absorbed` has the layers that it holds in the source's stead, by its own names for them.
        """
        if not self._claim(layer):
            return None
        self._fused |= layer.tensors
        home = self._take_owner(unit, layer) or self._add(unit, layer, name)
        for inner, child in (absorbed or {}).items():
            is_whole = all(b.part == WHOLE for b in layer.bindings if b.owner == inner)
            names = {member: name for name, member in unit.members.items()}
            if is_whole and child in names and home in names:
                unit.moved[names[child]] = names[home], inner
        return home

    def plain(self, unit: Unit, layer: Layer, name: str) -> Unit | None:
        """As `fused`, but tensors that a module's own code uses keep their names and layouts there."""
        tensors = layer.tensors
        is_table = issubclass(layer.cls, nnx.Embed)  # an output layer that is tied to one multiplies by the table
        if tensors & self._fused or (tensors & self.tables and not is_table):
            return None
        has_code = any(owner.methods for tensor in tensors for owner in self.owners[tensor])
        is_weight = all(t.kind == "parameter" or (t.kind == "constant" and self.is_frozen) for t in tensors)
        if not (self._owner(unit, layer) or (is_weight and not has_code)) or not self._claim(layer):
            return None
        return self._take_owner(unit, layer) or self._add(unit, layer, name)

    def _claim(self, layer: Layer) -> bool:
        """A tensor can lie in several layers only if all of them hold it alike."""
        forms = collections.defaultdict(set)
        for binding in layer.bindings:
            family = None if binding.slot == "bias" else nnx.Linear if binding.owner else layer.cls
            forms[binding.tensor].add((family, family and binding.framework))
        if any(self._forms.get(tensor, form) != form for tensor, form in forms.items()):
            return False
        self._forms |= {tensor: frozenset(form) for tensor, form in forms.items()}
        return True

    def _lineage(self, unit: Unit) -> Iterator[Unit]:
        while unit is not self.root:
            yield unit
            unit = self.parents[unit]

    def _owner(self, unit: Unit, layer: Layer) -> Unit | None:
        """The source's module for this layer: it holds just these tensors, and has no code that would be lost."""
        starts = self.owners[layer.bindings[0].tensor] if layer.bindings else [unit]
        for owner in (owner for start in sorted(starts, key=lambda s: s is not unit) for owner in self._lineage(start)):
            if self._weights(owner) != layer.tensors or owner.layer not in (None, layer):
                continue
            if any(inner.methods or inner.layer for inner in owner.units()[:-1]):
                continue
            is_thin = all(len(graph.nodes) == 1 for graph in owner.methods.values())
            if not owner.methods or (owner is unit and (is_thin or (unit.is_stock and layer.bindings))):
                return owner
        return None

    def _take_owner(self, unit: Unit, layer: Layer) -> Unit | None:
        if owner := self._owner(unit, layer):
            owner.layer = layer
        return owner

    def _add(self, unit: Unit, layer: Layer, name: str) -> Unit:
        if (unit, layer) not in self._added:
            self._added[unit, layer] = Unit(name, layer=layer)
            unit.adopt(name, self._added[unit, layer])
        return self._added[unit, layer]

    def dropout(self, unit: Unit, layer: Layer) -> Unit:
        """Without tensors to tell them apart, each use is a layer of its own."""
        if (owner := self._take_owner(unit, layer)) is None:
            unit.adopt("dropout", owner := Unit("dropout", layer=layer))
        return owner
