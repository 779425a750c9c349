"""Works out where a checkpoint from an earlier release has each Variable of today's model, and in what form."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from flax import nnx

from converters.common.ties import members_of
from converters.common.trees import Path
from converters.graph.units import WHOLE
from converters.graph.variables import Origin, origin_of
from converters.layouts import module_slots
from converters.layouts.slots import SAME
from converters.model.interface import GraphModule, graphs_of
from converters.saving.migrations.attention_sites import Site, Use, in_order, sites_in
from converters.saving.migrations.old_layers import OldLayer, old_layer


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a Variable was."""

    paths: tuple[Path, ...]
    """Its parts lie end to end along their last axis."""
    rearrange: Callable[[np.ndarray], np.ndarray] | None = None
    """From the joined parts to today's layout, if that differs."""


def find_places(model: nnx.Module, stored: Collection[Path]) -> tuple[dict[int, Place], set[Path]]:
    """The place of each Variable that has one, by its id. Also the stored paths of copies that were never used."""
    finder = _Finder(model, set(stored))
    for path, module in finder.graph_modules:
        finder.find_in_attention(path, module)
    finder.find_at_own_paths()
    finder.find_outside_layers()
    for path, module in finder.graph_modules:
        finder.find_in_layers(path, module)
    finder.find_in_other_holders()
    finder.find_adapters()
    return finder.places, finder.unused


def _tree(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """As `walk`, with the steps that `nnx.state` has."""
    yield path, node
    members: Iterable[tuple[Any, Any]]
    if isinstance(node, dict | list | tuple | nnx.List):
        members = node.items() if isinstance(node, dict) else enumerate(node)
    else:
        members = members_of(node).items() if isinstance(node, nnx.Module | nnx.RngStream | nnx.Rngs) else ()
    for name, member in members:
        if not str(name).startswith("_") or isinstance(member, nnx.Module | nnx.Variable):
            yield from _tree(member, (*path, str(name)))


class _Finder:
    def __init__(self, model: nnx.Module, stored: set[Path]) -> None:
        self._stored, self._free = stored, set(stored)
        self._nodes: dict[Path, Any] = {
            path: node for path, node in _tree(model) if isinstance(node, nnx.Module | nnx.Variable)
        }
        self._paths = collections.defaultdict[int, list[Path]](list)
        for path, node in self._nodes.items():
            self._paths[id(node)].append(path)
        self._variables = {id(node): node for node in self._nodes.values() if isinstance(node, nnx.Variable)}
        self.graph_modules = [(path, node) for path, node in self._nodes.items() if isinstance(node, GraphModule)]
        self.places: dict[int, Place] = {}
        self.unused: set[Path] = set()

    def _put(self, variable: nnx.Variable, paths: Sequence[Path], rearrange: Any = None) -> None:
        """The first place that is found for a Variable holds."""
        if id(variable) not in self.places and paths and self._stored.issuperset(paths):
            self.places[id(variable)] = Place(tuple(paths), rearrange)
            self._free.difference_update(paths)

    def _missing(self) -> list[nnx.Variable]:
        return [variable for key, variable in self._variables.items() if key not in self.places]

    def _added_layers(self, path: Path, name: str) -> list[Path]:
        """Those that a release added to a module, as `name`, `name_1` and so on, in the order of its code."""
        below = {old[len(path)] for old in self._free if old[: len(path)] == path and len(old) > len(path) + 1}
        numbered = [child for child in below if re.fullmatch(rf"{name}(_\d+)?", child)]
        numbered.sort(key=lambda child: int(child.removeprefix(name)[1:] or 0))
        return [(*path, child) for child in numbered if (*path, child) not in self._nodes]

    def find_at_own_paths(self) -> None:
        for variable in self._missing():
            for path in self._paths[id(variable)]:
                self._put(variable, [path] if path in self._free else [])

    def find_in_attention(self, path: Path, module: GraphModule) -> None:
        """Attention that was written by hand became a `MultiHeadAttention`."""
        found = (site for graph in graphs_of(module).values() for site in sites_in(module, graph))
        sites = {tuple(id(each.kernel.variable) for each in site.projections.values()): site for site in found}
        remaining = []
        for site in sites.values():
            # A module of a Paddle program has no code, and so became that layer itself.
            holders = (self._paths[id(each.kernel.variable)][0] for each in list(site.projections.values())[:3])
            home = functools.reduce(_shared_start, holders)
            homes = [home[:end] for end in range(len(home), len(path), -1)]
            if home := next((home for home in homes if self._was_attention(home)), ()):
                self._put_attention(site, home)
            elif not all(map(self._is_in_place, _parts_of(site).values())):
                remaining.append(site)
        homes = self._added_layers(path, "attention")
        if len(homes) == len(remaining):  # otherwise the error for what is left over names them
            for site, home in zip(remaining, homes, strict=True):
                self._put_attention(site, home)

    def _was_attention(self, home: Path) -> bool:
        kernels = [(*home, name, "kernel") for name in ("q_proj", "k_proj", "v_proj", "out_proj")]
        is_new = any(path in self._free and path not in self._nodes for path in kernels)
        return is_new and self._free.issuperset(kernels[:3])

    def _is_in_place(self, parts: Sequence[tuple[str, str, Use]]) -> bool:
        """A weight that was cut up is stored at its own path too."""
        return len(parts) == 1 and not self._stored.isdisjoint(self._paths[id(parts[0][2].variable)])

    def _put_attention(self, site: Site, home: Path) -> None:
        for parts in _parts_of(site).values():
            use = parts[0][2]
            paths = [(*home, *parts[index][:2]) for index in in_order([part[2] for part in parts]) or ()]
            if len(parts) > 1:  # its own path has only a copy that was never trained
                self._free.difference_update(self._paths[id(use.variable)])
            self._put(use.variable, paths, np.transpose if use.is_transposed else None)
            self._discard_copy(use.variable)
        for name in ("key", "count") if site.stream else ():
            self._put(getattr(site.stream, name), [(*home, "rngs", name)])

    def _discard_copy(self, variable: nnx.Variable) -> None:
        if place := self.places.get(id(variable)):
            copies = self._stored.intersection(self._paths[id(variable)]).difference(place.paths)
            self._free -= copies
            self.unused |= copies

    def find_outside_layers(self) -> None:
        """Some modules that are layers now kept their tensors as the source has them."""
        for path, layer in self._nodes.items():
            if not isinstance(layer, nnx.Module) or not isinstance(self._nodes.get(path[:-1]), GraphModule):
                continue
            origins = (origin_of(node) for _, node in _tree(layer) if isinstance(node, nnx.Variable))
            if isinstance(layer, GraphModule) or not (first := next(filter(None, origins), None)):
                continue
            for slot in module_slots(layer, first.framework):
                paths = [old for name in slot.names if (old := (*path, *name.split("."))) in self._free]
                for variable in slot.variables:
                    if origin := origin_of(variable):
                        self._put(variable, paths[:1], _from_source(origin, variable.shape))

    def find_in_layers(self, path: Path, module: GraphModule) -> None:
        """Some operators that read their weights themselves now were layers, in the weights' module or in a new one."""
        unplaced = collections.defaultdict[str, dict[int, OldLayer]](dict)
        for node in (node for graph in graphs_of(module).values() for node in graph.walk()):
            layer = old_layer(module, node)
            if layer is None or id((first := layer.weights[0]).variable) in self.places:
                continue
            holder = self._paths[id(first.variable)][0][:-1]
            if holder + first.path in self._free:
                self._put_layer(layer, holder)
            else:
                unplaced[layer.name].setdefault(id(first.variable), layer)
        for name, layers in unplaced.items():
            homes = self._added_layers(path, name)
            if len(homes) == len(layers):
                for layer, home in zip(layers.values(), homes, strict=True):
                    self._put_layer(layer, home)

    def _put_layer(self, layer: OldLayer, home: Path) -> None:
        for variable, path, is_kernel in layer.weights:
            self._put(variable, [home + path], _outputs_first if is_kernel else None)

    def find_in_other_holders(self) -> None:
        """A module that read a tied weight held the other layer, under a name of its own, and may have come first."""
        for variable in self._missing():
            paths = self._paths[id(variable)]
            holders, names = {path[:-1] for path in paths}, {"embedding", *(path[-1] for path in paths)}
            below = (old for old in self._free if old[:-1] in holders or old[:-2] in holders)
            found = [old for old in below if old[-1] in names and old not in self._nodes]
            if len(paths) > 1 and len(found) == 1:
                self._put(variable, found)

    def find_adapters(self) -> None:
        """An adapter was wherever its weight was."""
        for path, adapter in self._nodes.items():
            if not isinstance(adapter, nnx.Module) or (*path, "lora_b") not in self._nodes:
                continue
            beside = (*path[:-1], path[-1].removesuffix("_lora")) if path else ()
            weights = (self._nodes.get(each) for each in ((*path, "kernel"), (*path, "embedding"), beside))
            if (place := next(filter(None, map(self.places.get, map(id, weights))), None)) is None:
                continue
            if (homes := list(map(_adapter_of, place.paths))) != [path]:
                self._put_adapter(path, homes)

    def _put_adapter(self, path: Path, homes: Sequence[Path]) -> None:
        # The parts of a weight shared their first factor, which is therefore stored once.
        firsts = [(*home, "lora_a") for home in homes if (*home, "lora_a") in self._stored]
        factors = {"lora_a": firsts if len(firsts) == 1 else [], "lora_b": [(*home, "lora_b") for home in homes]}
        for name, paths in factors.items():
            factor = self._nodes[*path, name]
            self.places.pop(id(factor), None)  # its own path had a copy that was never trained
            self._put(factor, paths)
            self._discard_copy(factor)
        for end in (("lora_dropout", "rngs", name) for name in ("key", "count")):
            if path + end in self._nodes:
                self._put(self._nodes[path + end], [homes[0] + end])


def _adapter_of(weight: Path) -> Path:
    """A layer held its adapter itself, and any other weight had one beside it."""
    return weight[:-1] if weight[-1] in ("kernel", "embedding") else (*weight[:-1], f"{weight[-1]}_lora")


def _shared_start(first: Path, second: Path) -> Path:
    return next(first[:end] for end in range(len(first), -1, -1) if first[:end] == second[:end])


def _parts_of(site: Site) -> dict[int, list[tuple[str, str, Use]]]:
    """For each Variable's id, the projections that read it, each with its name for it."""
    parts = collections.defaultdict[int, list[tuple[str, str, Use]]](list)
    for name, projection in site.projections.items():
        for attribute, use in projection._asdict().items():
            if use is not None:
                parts[id(use.variable)].append((name, attribute, use))
    return parts


def _outputs_first(kernel: np.ndarray) -> np.ndarray:
    return np.moveaxis(kernel, (-1, -2), (0, 1))


def _from_source(origin: Origin, shape: tuple[int, ...]) -> Callable[[np.ndarray], np.ndarray] | None:
    if origin.layout == SAME and origin.part == WHOLE:
        return None
    axis, piece, pieces = origin.part.axis, origin.part.piece, origin.part.pieces
    return lambda tensor: origin.layout.to_flax(np.split(tensor, pieces, axis)[piece], shape)
