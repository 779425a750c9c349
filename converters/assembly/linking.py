"""Turns a graph's references to units and tensors into paths from the module that runs it.

A finished graph holds only paths. That is why a user can replace a layer: the next call finds the new one there.
"""

import collections
import dataclasses
from typing import Any

from converters.assembly.layers import Holders
from converters.assembly.naming import INLINE_CONSTANT
from converters.assembly.variables import Variables
from converters.common.trees import Path
from converters.graph.nodes import Argument, Callee, Graph, Rate, canonical, substitute
from converters.graph.units import WHOLE, State, Tensor, Unit
from converters.graph.variables import Member, Weight
from converters.layouts.slots import SAME
from converters.model.interface import PRIVATE_NAMES
from converters.model.module import Model

_RESERVED = {*dir(Model), *PRIVATE_NAMES, "deterministic", "use_running_average", "dtype", "precision", "rngs"}


def attribute_name(name: str) -> str:
    """A source's name gets a trailing underscore if a `Model`, or Flax, needs it for itself."""
    return f"{name}_" if name in _RESERVED or name.startswith(("_pytree", "_object")) else name


class Linker:
    def __init__(self, holders: Holders, variables: Variables, root: Unit) -> None:
        self._root = root
        self._holders = holders
        self._variables = variables
        self.paths: dict[Any, list[Path]] = collections.defaultdict(list)
        """From the root, for each unit, tensor and state. What is shared has several."""
        self._reached: dict[Path, set[str]] = collections.defaultdict(set)

    def used_names(self, unit: Unit) -> frozenset[str]:
        """The members that graphs go through. Ask after linking the graphs of `unit` and of its ancestors."""
        return frozenset(name for path in self.paths[unit] for name in self._reached[path])

    def link(self, unit: Unit, graph: Graph) -> Graph:
        def link_leaf(leaf: Argument) -> Argument:
            match leaf:
                case Callee() | Rate():
                    return dataclasses.replace(leaf, module=self._path_to(unit, leaf.module))
                case Tensor() if leaf in self._holders:
                    return self._link_into_layer(unit, leaf)
                case Tensor() if (layout := self._variables.layout_of(leaf)) != SAME:
                    return Weight((self._path_to(unit, leaf),), layout, axis=0)
                case Tensor() | State():
                    return Member(self._path_to(unit, leaf))
            return leaf

        defaults = {name: substitute(value, link_leaf) for name, value in graph.defaults.items()}
        linked = substitute(graph, link_leaf).replace(defaults=defaults)
        # Equal blocks then have equal graphs, and so do two loads of a file, so `jit` compiles them once.
        return canonical(linked, keeps_stems=unit is self._root or not self._root.settings.get("is_live"))

    def _link_into_layer(self, unit: Unit, tensor: Tensor) -> Member | Weight:
        """For a graph that also reads a tensor which a layer holds, as an output layer reads a tied embedding."""
        layers = self._holders[tensor]
        layer = next((layer for layer in layers if self._paths_below(unit, layer)), next(iter(layers)))
        layer_path = self._path_to(unit, layer)
        holdings = sorted(layers[layer], key=lambda holding: holding.part)
        path_by_part = {holding.part: layer_path + holding.path for holding in holdings}
        first = holdings[0]
        if first.part == WHOLE and first.layout == SAME:
            return Member(path_by_part[WHOLE])
        return Weight(tuple(path_by_part.values()), first.layout, first.part.axis)

    def _paths_below(self, unit: Unit, target: Any) -> list[Path]:
        here = self.paths[unit][0]
        return [path for path in self.paths[target] if path[: len(here)] == here]

    def _path_to(self, unit: Unit, target: Unit | Tensor | State) -> Path:
        """A path can only lead down. So a target that lies elsewhere in the tree becomes a shared member of `unit`."""
        here = self.paths[unit][0]
        if not self._paths_below(unit, target):
            name = unit.adopt(_name_for(target, unit), target)
            self.paths[target].append((*here, attribute_name(name)))
        path = self._paths_below(unit, target)[0]
        for depth in range(len(here), len(path)):
            self._reached[path[:depth]].add(path[depth])
        return path[len(here) :]


def _name_for(member: Unit | Tensor | State, unit: Unit) -> str:
    label = member.name if isinstance(member, Tensor) else getattr(member, "kind", "")
    name = label.rpartition(".")[2].lower()
    if name.startswith(INLINE_CONSTANT):  # it continues the numbers of the unit's own
        return f"{INLINE_CONSTANT}_{sum(other.startswith(INLINE_CONSTANT) for other in unit.members)}"
    return name or "shared"
