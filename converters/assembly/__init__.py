"""From a tree of units to Flax modules.

The layers are built first, because what they hold decides what becomes of each tensor. A tensor that a layer holds, in
the layer's own layout, is no longer a member of its unit, and graphs that read it are pointed into the layer.
"""

import dataclasses
import functools
from typing import Any

from flax import nnx

from converters.assembly.layers import LayerBuilder
from converters.assembly.linking import Linker, attribute_name
from converters.assembly.variables import Variables
from converters.caveats import grouped
from converters.graph.modes import borrows_stream, is_random
from converters.graph.nodes import Callee, Graph, leaves
from converters.graph.units import State, Tensor, Unit
from converters.interface import set_host_stream, set_signature, set_source, set_unused_tensors
from converters.model import Model
from converters.provenance import Signature, UnusedTensor
from converters.runtime.streams import HostStream
from converters.trees import Path
from fusedops.stochastic import Stochastic


def assemble(root: Unit, rngs: nnx.Rngs) -> Model:
    """The model's Variables still hold NumPy views of the source. `placing.place` moves them to the devices."""
    assert root.source is not None
    model = _Assembly(root, rngs).build(root)
    set_source(model, dataclasses.replace(root.source, caveats=grouped(root.caveats)))
    return model


class _Assembly:
    def __init__(self, root: Unit, rngs: nnx.Rngs) -> None:
        self.rngs = rngs
        self.variables = Variables(root)
        self.layers = LayerBuilder(self.variables, rngs)
        self.linker = Linker(self.layers.holders, self.variables)
        self.built: dict[Unit | Tensor | State, Any] = {}
        self._survey(root, ())

    def _survey(self, unit: Unit, path: Path) -> None:
        """Notes the path of everything, and builds the layers."""
        self.linker.paths[unit].append(path)
        if unit.layer is not None:
            self.build(unit)
            return
        for name, member in unit.members.items():
            if isinstance(member, Unit) and name not in unit.moved:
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
        if unit.has_idle_stream and isinstance(module, Stochastic) and module.rngs is None:
            module.rngs = self.rngs["dropout"].fork()
        if unused := _unused_tensors(unit):
            set_unused_tensors(module, unused)
        return module

    def _model(self, unit: Unit) -> Model:
        # The graphs come first: linking may give the unit new members, and shows which of its children's are used.
        methods = {name: self._link(unit, graph) for name, graph in unit.methods.items()}
        members = {
            attribute_name(name): self.build(member)
            for name, member in unit.members.items()
            if name not in unit.moved and not self._is_inside_layers(member)
        }
        draws = [node for graph in methods.values() for node in graph.walk() if is_random(node)]
        has_stream = not all(map(borrows_stream, draws))
        model = Model(
            unit.class_name or "Module",
            members,
            methods,
            used=self.linker.used_names(unit),
            moved={attribute_name(name): path for name, path in unit.moved.items()},
            rngs=self.rngs["dropout"].fork() if has_stream else None,
        )
        if not has_stream and (draws or unit.has_training_rates):
            set_host_stream(model, self._host_stream)
        if unit.signature and "forward" in methods:
            set_signature(model, _linked_signature(unit.signature, unit.methods["forward"], methods["forward"]))
        return model

    @functools.cached_property
    def _host_stream(self) -> HostStream:
        return HostStream.seeded_by(self.rngs["dropout"])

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


def _linked_signature(signature: Signature, graph: Graph, linked: Graph) -> Signature:
    """Linking has renamed some of the graph's inputs."""
    renamed = dict(zip(graph.inputs, linked.inputs, strict=True))
    tensors = tuple(
        (place, tuple(renamed[name] for name in names if name in renamed)) for place, names in signature.tensors
    )
    return signature._replace(tensors=tensors)


def _unused_tensors(unit: Unit) -> tuple[UnusedTensor, ...]:
    """Those that no graph reads, and those that its layer has no place for, such as a count of batches."""
    unused = list(unit.unused)
    if unit.layer is not None:
        for member in unit.members.values():
            if isinstance(member, Tensor) and member.kind != "constant" and member not in unit.layer.tensors:
                unused += [UnusedTensor.of(name, member.array) for name in (member.name, *member.aliases)]
    return tuple(unused)
