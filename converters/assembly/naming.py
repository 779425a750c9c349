"""Takes the source's names off the Variables, so that from then on a weight's name follows from where it is.

Equal blocks then have equal graph definitions, and a layer that is moved is exported under its new name. The layout
table gives most names, and `layouts/namings.py` records the rest.
"""

import collections
import dataclasses
from collections.abc import Iterable, Iterator

from flax import nnx

from converters.common.trees import walk
from converters.graph.units import Part
from converters.graph.variables import Origin, origin_of
from converters.layouts import module_slots
from converters.layouts.namings import Naming, namings_of, set_namings
from converters.layouts.slots import Slot
from converters.model.interface import GraphModule, set_unused_tensors, source_of, stack_of, unused_tensors_of

INLINE_CONSTANT = "lifted_tensor"
"""How `torch.export` starts the name of a tensor that the code itself makes."""


def name_by_place(model: nnx.Module) -> None:
    """For a whole model whose tensors still have their full names. A Paddle program's file keeps its own."""
    source = source_of(model)
    if source is None or source.program.records:
        return
    tree = _Tree(model)
    slots = collections.defaultdict[int, list[Slot]](list)
    for slot in module_slots(model, source.framework):
        for variable in slot.variables:
            slots[id(variable)].append(slot)

    for variables in _tensors(tree):
        origin = _origin(variables[0])
        if not origin.is_constant:
            _record_exceptions(tree, variables, slots[id(variables[0])])
        elif not _has_place(tree, variables[0]):
            continue
        for variable in variables:
            variable.set_metadata(origin=dataclasses.replace(_origin(variable), name="", aliases=()))
    _move_unused_tensors(tree)


class _Tree:
    """Everything in a model by its path, and the reverse. As in `walk`, each path ends with a dot."""

    def __init__(self, model: nnx.Module) -> None:
        self.nodes = {path: node for path, node in walk(model) if isinstance(node, nnx.Module | nnx.Variable)}
        self.modules = {path: node for path, node in self.nodes.items() if isinstance(node, nnx.Module)}
        self._paths = collections.defaultdict[int, list[str]](list)
        for path, node in self.nodes.items():
            self._paths[id(node)].append(path)

    def paths(self, node: nnx.Module | nnx.Variable) -> list[str]:
        return self._paths[id(node)]

    def around(self, *paths: str) -> list[str]:
        """The paths of the modules that hold all of these, from the innermost to the whole model."""
        return [start for start in _shared_starts(*paths) if start in self.modules]


def _shared_starts(first: str, *others: str) -> list[str]:
    """The prefixes that these paths have in common, the longest first."""
    starts = ["", *(first[: end + 1] for end, letter in enumerate(first) if letter == ".")]
    return [start for start in reversed(starts) if all(other.startswith(start) for other in others)]


def _origin(variable: nnx.Variable) -> Origin:
    origin = origin_of(variable)
    assert origin is not None
    return origin


def _tensors(tree: _Tree) -> Iterator[tuple[nnx.Variable, ...]]:
    """The Variables of each source tensor that a `Slot` can describe."""
    holders = collections.defaultdict[str, dict[int, nnx.Variable]](dict)
    for node in tree.nodes.values():
        if isinstance(node, nnx.Variable) and (origin := origin_of(node)) and origin.name:
            holders[origin.name][id(node)] = node
    for found in holders.values():
        variables = sorted(found.values(), key=lambda variable: _origin(variable).part)
        if [_origin(variable).part for variable in variables] == [Part(0, i, len(found)) for i in range(len(found))]:
            yield tuple(variables)


def _has_place(tree: _Tree, constant: nnx.Variable) -> bool:
    """The weights of a frozen script have none, and the int8 table knows them by their names."""
    name = _origin(constant).name
    return f"{name}." in tree.paths(constant) or name.rpartition(".")[2].startswith(INLINE_CONSTANT)


def _record_exceptions(tree: _Tree, variables: tuple[nnx.Variable, ...], slots: list[Slot]) -> None:
    """Compares what the table says at each place of a tensor with what the source says."""
    origin = _origin(variables[0])
    wanted = origin.name, *origin.aliases
    places = list(zip(*map(tree.paths, variables), strict=False))
    names: dict[tuple[str, ...], list[str]] = {place: [] for place in places}
    for name in wanted:
        names[max(places, key=lambda place: _nearness(place[0], name, names[place]))].append(name)

    by_table = [
        {slot.name, *slot.twins}
        for slot in slots
        if slot.layout == origin.layout and list(map(id, slot.variables)) == list(map(id, variables))
    ]
    for place, own in names.items():
        if set(own) in by_table:
            continue
        holder = _holder(tree, place, own)
        naming = Naming(
            paths=_below(holder, (path.removesuffix(".") for path in place)),
            names=_below(holder, own),
            layout=origin.layout,
            rank=variables[0].ndim,
        )
        if naming not in (known := namings_of(tree.modules[holder])):
            set_namings(tree.modules[holder], (*known, naming))


def _nearness(path: str, name: str, taken: list[str]) -> tuple[int, bool, bool]:
    """Which of its paths a name of a shared tensor belongs to: the one in the same module, and not yet named."""
    return len(_shared_starts(path, f"{name}.")), not taken, path.count(".") == name.count(".") + 1


def _holder(tree: _Tree, place: tuple[str, ...], names: list[str]) -> str:
    """The path of the module that is to keep the record for this place."""
    around = tree.around(*place, *names)
    if not names:  # a module that is shared may have names in its other places
        return next(path for path in around if len(tree.paths(tree.nodes[path])) == 1)
    innermost, parent = around[0], tree.nodes[around[:2][-1]]
    # A layer's parent keeps the record for whichever layer takes that place. In a stack, the places are not fixed.
    if isinstance(tree.nodes[innermost], GraphModule) or stack_of(parent) is not None:
        return innermost
    return around[:2][-1]


def _below(holder: str, paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(path.removeprefix(holder) for path in paths)


def _move_unused_tensors(tree: _Tree) -> None:
    """Gives each to the innermost module that its name leads through."""
    modules = {id(module): module for module in tree.modules.values()}
    kept = {key: [x for x in unused_tensors_of(module) if x.is_local] for key, module in modules.items()}
    for tensor in [x for module in modules.values() for x in unused_tensors_of(module) if not x.is_local]:
        holder = tree.around(tensor.spec.name)[0]
        local = tensor._replace(spec=tensor.spec._replace(name=tensor.spec.name.removeprefix(holder)), is_local=True)
        if local not in kept[id(tree.nodes[holder])]:
            kept[id(tree.nodes[holder])].append(local)
    for key, module in modules.items():
        if kept[key] or unused_tensors_of(module):
            set_unused_tensors(module, tuple(kept[key]))
