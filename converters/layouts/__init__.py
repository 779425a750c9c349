"""Which source tensor fills which Variable of a module."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from converters.common.errors import ConversionError
from converters.common.frameworks import Framework
from converters.common.trees import walk
from converters.layers.qwix_weights import is_boxed
from converters.layouts import mmdnn as mmdnn  # adds its layers to the table
from converters.layouts.namings import Naming, namings_of
from converters.layouts.slots import Slot
from converters.layouts.table import layer_slots


def is_abstract(variable: nnx.Variable) -> bool:
    return isinstance(variable.get_value(), jax.ShapeDtypeStruct)


def module_slots(module: nnx.Module, framework: Framework) -> list[Slot]:
    """Every slot of `module`, named by its path. A Variable that is tied has a slot for each of its paths."""
    nodes = [(prefix, x) for prefix, x in walk(module) if isinstance(x, nnx.Module | nnx.Variable) or is_boxed(x)]
    if any(is_boxed(node) for _, node in nodes):
        raise ConversionError(
            "Qwix has quantised this model's weights. Do this before you quantise them, or make them floats again with "
            "`merge_lora`."
        )
    by_path = dict(nodes)
    slots: list[Slot] = []
    claimed: set[tuple[str, int]] = set()  # by a layer: its prefix, and the Variable
    recorded = collections.defaultdict[int, list[str]](list)  # by a Variable's id, its paths that a record names

    def is_claimed(prefix: str, variable: nnx.Variable) -> bool:
        owners = ["", *(prefix[: end + 1] for end, char in enumerate(prefix) if char == ".")]
        has_record = any(path.startswith(prefix) for path in recorded[id(variable)])
        return has_record or any((owner, id(variable)) in claimed for owner in owners)

    # Outer modules come first, and so have the first say.
    for prefix, node in nodes:
        if isinstance(node, nnx.Module):
            for naming in namings_of(node):
                held = {path: by_path.get(path) for path in (f"{prefix}{path}." for path in naming.paths)}
                if all(naming.fits(variable) and path not in recorded[id(variable)] for path, variable in held.items()):
                    slots += [slot.under(prefix) for slot in _recorded_slot(naming, tuple(held.values()))]
                    for path, variable in held.items():
                        recorded[id(variable)].append(path)
            named = [s for s in layer_slots(node, framework) if not any(is_claimed(prefix, v) for v in s.variables)]
            slots += [slot.under(prefix) for slot in named]
            claimed |= {(prefix, id(variable)) for slot in named for variable in slot.variables}
        elif not isinstance(node, nnx.RngState | nnx.Cache) and not is_claimed(prefix, node):
            slots.append(Slot(prefix.removesuffix("."), (node,), optional=not _needs_value(node)))
    return slots


def _recorded_slot(naming: Naming, variables: tuple[Any, ...]) -> Iterator[Slot]:
    if naming.names:
        name, others = naming.names[0], naming.names[1:]
        yield Slot(name, variables, naming.layout, others, twins=others, optional=not _needs_value(variables[0]))


def _needs_value(variable: nnx.Variable) -> bool:
    is_weight = isinstance(variable, nnx.Param | nnx.BatchStat) and not isinstance(variable, nnx.LoRAParam)
    return is_weight or is_abstract(variable)
