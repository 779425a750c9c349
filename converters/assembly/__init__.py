"""From a tree of units to Flax modules.

The layers are built first, because what they hold decides what becomes of each tensor. A tensor that a layer holds, in
the layer's own layout, is no longer a member of its unit, and graphs that read it are pointed into the layer.
"""

import itertools
from typing import Any

from flax import nnx

from converters.assembly.layers import LayerBuilder
from converters.assembly.linking import Linker, attribute_name
from converters.assembly.naming import INLINE_CONSTANT
from converters.assembly.sharing import keep_first_names
from converters.assembly.variables import Variables
from converters.common.caveats import grouped
from converters.common.trees import Path
from converters.graph.dataflow import is_random
from converters.graph.nodes import Callee, Graph, leaves
from converters.graph.provenance import Attributes, UnusedTensor
from converters.graph.units import State, Tensor, Unit
from converters.model.interface import set_source, set_source_attributes, set_stack, set_unused_tensors
from converters.model.module import Model
from fusedops import MultiHeadAttention


def assemble(root: Unit, rngs: nnx.Rngs) -> Model:
    """The model's Variables still hold NumPy views of the source. `placing.place` moves them to the devices."""
    assert root.source is not None
    model = _Assembly(root, rngs).build(root)
    keep_first_names(model)
    if root.source.notes.blind_spots:
        _give_attention_streams(model, rngs)
    set_source(model, root.source.with_notes(caveats=grouped(root.caveats)))
    return model


def _give_attention_streams(model: Model, rngs: nnx.Rngs) -> None:
    """A recording from eval mode has lost attention's dropout rate. Users set it, if the model has other dropout."""
    modules = [module for _, module in nnx.iter_modules(model)]
    if any(isinstance(module, nnx.Dropout) for module in modules):
        for module in modules:
            if isinstance(module, MultiHeadAttention) and module.rngs is None:
                module.rngs = rngs["dropout"].fork()


class _Assembly:
    def __init__(self, root: Unit, rngs: nnx.Rngs) -> None:
        self.rngs = rngs
        self.variables = Variables(root)
        self.layers = LayerBuilder(self.variables, rngs)
        self.linker = Linker(self.layers.holders, self.variables, root)
        self.built: dict[Unit | Tensor | State, Any] = {}
        self._survey(root, ())

    def _survey(self, unit: Unit, path: Path) -> None:
        """Notes the path of everything, and builds the layers."""
        self.linker.paths[unit].append(path)
        if unit.layer is not None:
            self.build(unit)
            return
        _number_constants(unit)
        for name, member in unit.members.items():
            if isinstance(member, Unit):
                self._survey(member, (*path, attribute_name(name)))
            else:
                self.linker.paths[member].append((*path, attribute_name(name)))

    def build(self, member: Unit | Tensor | State) -> Any:
        """Each once, so that what the source shares stays shared."""
        if member not in self.built:
            if isinstance(member, Unit):
                self.built[member] = self._module(member)
            elif isinstance(member, Tensor):
                self.built[member] = self.variables.as_in_source(member)
            else:
                self.built[member] = self.variables.for_state(member)
        return self.built[member]

    def _module(self, unit: Unit) -> nnx.Module:
        module = self._model(unit) if unit.layer is None else self.layers.build(unit, unit.layer)
        if unused := _unused_tensors(unit):
            set_unused_tensors(module, unused)
        return module

    def _model(self, unit: Unit) -> Model:
        # The graphs come first: linking may give the unit new members, and shows which of its children's are used.
        methods = {name: self._link(unit, graph) for name, graph in unit.methods.items()}
        members = {
            attribute_name(name): self.build(member)
            for name, member in unit.members.items()
            if not self._is_inside_layers(member)
        }
        draws = any(is_random(node) for graph in methods.values() for node in graph.walk())
        stream = self.rngs["dropout"].fork() if draws else None
        model = Model(unit.class_name or "Module", members, methods, used=self.linker.used_names(unit), rngs=stream)
        if any(unit.attributes):
            set_source_attributes(model, _free_attributes(unit.attributes, model))
        if unit.stack is not None:
            set_stack(model, tuple(item._replace(name=attribute_name(item.name)) for item in unit.stack))
        return model

    def _link(self, unit: Unit, graph: Graph) -> Graph:
        # The survey misses a layer that a pass made inside a unit which then became a layer itself.
        for leaf in leaves(graph):
            if isinstance(leaf, Callee) and leaf.module.layer is not None and not self.linker.paths[leaf.module]:
                self.build(leaf.module)
        return self.linker.link(unit, graph)

    def _is_inside_layers(self, member: Unit | Tensor | State) -> bool:
        """Whether layers hold this tensor in a form of their own, or hold all that this unit was for."""
        if isinstance(member, Tensor):
            return member in self.layers.holders and not self.variables.exists_as_in_source(member)
        if isinstance(member, State) or member.layer or member.methods or not member.members:
            return False

        def is_taken(inner: Unit | Tensor | State) -> bool:
            # A tied tensor must stay under each of its names, unless its layout has changed.
            is_only_in_layers = isinstance(inner, Tensor) and inner in self.layers.holders and not inner.aliases
            return is_only_in_layers or self._is_inside_layers(inner)

        return all(map(is_taken, member.members.values()))


def _number_constants(unit: Unit) -> None:
    """An export numbers them through the whole model, so equal blocks would have members of different names."""
    serials = itertools.count()
    unit.members = {
        f"{INLINE_CONSTANT}_{next(serials)}" if name.startswith(INLINE_CONSTANT) else name: member
        for name, member in unit.members.items()
    }


def _free_attributes(attributes: Attributes, model: Model) -> Attributes:
    """Without those whose names the Flax module uses for something else."""
    values = tuple(pair for pair in attributes.values if not hasattr(model, pair[0]))
    return attributes._replace(values=values, others=tuple(x for x in attributes.others if not hasattr(model, x)))


def _unused_tensors(unit: Unit) -> tuple[UnusedTensor, ...]:
    """Those that no graph reads, and those that its layer has no place for, such as a count of batches."""
    unused = list(unit.unused)
    if unit.layer is not None:
        for member in unit.members.values():
            if isinstance(member, Tensor) and member.kind != "constant" and member not in unit.layer.tensors:
                unused += [UnusedTensor.of(name, member.array) for name in (member.name, *member.aliases)]
    return tuple(unused)
