"""Completes the tree of units from the live module, with all that an export does not tell."""

import collections
import os
import re
from collections.abc import Mapping
from typing import Any

import torch

from converters.frontends.observing import Modules
from converters.graph.builder import Builder
from converters.graph.nodes import Ref
from converters.graph.provenance import Attributes
from converters.graph.units import Tensor, Unit

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_NUMBERS_A_BLOCK = re.compile(r"((layer|block)_?)(idx|index|id|num|number)|idx|index")
_LONGEST_TUPLE = 64


def complete_tree(root: Unit, modules: Modules, attention_rates: Mapping[str, str | None]) -> None:
    """`attention_rates` has, by a module's path, the path of the dropout module whose rate its attention takes."""
    units = {path: root.descend(path.split(".") if path else []) for path in modules}
    attributes = attributes_by_path(modules)
    for path, live in modules.items():
        unit = units[path]
        unit.kind = unit.kind or f"{type(live).__module__}.{type(live).__name__}"
        unit.is_list = isinstance(live, torch.nn.Sequential | torch.nn.ModuleList)
        unit.attributes = attributes[path]
        order = [name for name in (*live._parameters, *live._buffers, *live._modules) if name in unit.members]
        unit.members = {name: unit.members[name] for name in (*order, *unit.members)}
        if type(live) is torch.nn.Embedding and not unit.methods:
            _add_lookup(unit, live)
    for path, holder in attention_rates.items():
        if holder is not None:
            units[path].attention.rate_holder = units[holder]


def _add_lookup(unit: Unit, live: torch.nn.Embedding) -> None:
    """The table that several embeddings share may lie in one that is never called."""
    weight = unit.members.get("weight")
    if isinstance(weight, Tensor) and weight.aliases and live.max_norm is None:
        b, padding = Builder(), -1 if live.padding_idx is None else live.padding_idx
        unit.methods["forward"] = b.graph(
            ["input"], b.embedding(weight, Ref("input"), padding, live.scale_grad_by_freq)
        )


def attributes_by_path(modules: Modules) -> dict[str, Attributes]:
    numbering = _numbering_attributes(modules)
    return {path: _attributes(live, numbering[path]) for path, live in modules.items()}


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, torch.Size):
        return len(value) <= _LONGEST_TUPLE and all(map(_is_plain, value))
    if type(value) is str:
        return not os.path.isabs(value)  # a saved folder must not tell where on this machine its source lay
    return value is None or type(value) in (bool, int, float)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, tuple | list) else value


def _attributes(live: Any, numbering: set[str]) -> Attributes:
    own = {name: value for name, value in vars(live).items() if name not in _OF_EVERY_MODULE and name[0] != "_"}
    own |= {name: None for table in (live._parameters, live._modules) for name, x in table.items() if x is None}
    # NaN is unequal to itself, which would make `jit` compile the model again for each call.
    values = {name: _frozen(x) for name, x in own.items() if _is_plain(x) and name not in numbering and x == x}
    return Attributes(tuple(values.items()), tuple(name for name in own if name not in values))


def _numbering_attributes(modules: Modules) -> dict[str, set[str]]:
    """By path, those that only say which block of a list a module is in. Equal blocks would differ by them."""
    offsets = collections.defaultdict[tuple[str, str, str], dict[str, int]](dict)
    found = collections.defaultdict[str, set[str]](set)
    for path, live in modules.items():
        if place := re.fullmatch(r"(.*\b)(\d+)(\..*|)", path):
            stack, position, inside = place.groups()
            for name, value in vars(live).items():
                if type(value) is int:
                    offsets[stack, inside, name][path] = value - int(position)
    for (_, _, name), by_path in offsets.items():
        counts_along = len(by_path) > 1 and len(set(by_path.values())) == 1
        for path in by_path if counts_along or _NUMBERS_A_BLOCK.fullmatch(name) else ():
            found[path].add(name)
    return found
