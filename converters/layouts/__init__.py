"""Which source tensor fills which Variable of a module."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from converters.formats.checkpoint import Framework
from converters.layouts import mmdnn as mmdnn  # adds its layers to the table
from converters.layouts.slots import Slot
from converters.layouts.table import layer_slots


def is_abstract(variable: nnx.Variable) -> bool:
    return isinstance(variable.get_value(), jax.ShapeDtypeStruct)


def _members(node: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        yield from node.items()
    elif isinstance(node, list | tuple | nnx.List):
        yield from enumerate(node)
    elif isinstance(node, nnx.Pytree):
        yield from vars(node).items()


def walk(node: Any, prefix: str = "", ancestors: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    """`node` and all below it, each with its path and a final dot. What is shared comes once for each path."""
    yield prefix, node
    for name, member in _members(node):
        if not any(member is ancestor for ancestor in (*ancestors, node)):
            # `nnx.Sequential` keeps its layers in a list; the source's are its direct children.
            step = "" if isinstance(node, nnx.Sequential) and name == "layers" else f"{name}."
            yield from walk(member, prefix + step, (*ancestors, node))


def moved_layers(node: Any) -> list[tuple[str, Any]]:
    """The children of a converted model that now lie inside a fused layer, by the names that they had."""
    return [(name, getattr(node, name)) for name, _ in getattr(node, "_moved", ())]


def module_slots(module: nnx.Module, framework: Framework) -> list[Slot]:
    """Every slot of `module`, named by its path. A Variable that is tied has a slot for each of its paths.

    Projections that fusion moved into attention go by the names that they had.
    """
    moved = [
        slot.under(f"{prefix}{name}.")
        for prefix, node in walk(module)
        for name, layer in moved_layers(node)
        for slot in _slots(layer, framework)
    ]
    taken = {id(variable) for slot in moved for variable in slot.variables}
    return moved + [slot for slot in _slots(module, framework) if taken.isdisjoint(map(id, slot.variables))]


def _slots(module: nnx.Module, framework: Framework) -> list[Slot]:
    slots: list[Slot] = []
    claimed: set[tuple[str, int]] = set()  # by a layer: its prefix, and the Variable

    def is_claimed(prefix: str, variable: nnx.Variable) -> bool:
        owners = ["", *(prefix[: end + 1] for end, char in enumerate(prefix) if char == ".")]
        return any((owner, id(variable)) in claimed for owner in owners)

    for prefix, node in walk(module):
        if isinstance(node, nnx.Module):
            named = [s for s in layer_slots(node, framework) if not any(is_claimed(prefix, v) for v in s.variables)]
            slots += [slot.under(prefix) for slot in named]
            claimed |= {(prefix, id(variable)) for slot in named for variable in slot.variables}
        elif isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState) and not is_claimed(prefix, node):
            needed = isinstance(node, nnx.Param | nnx.BatchStat) or is_abstract(node)
            slots.append(Slot(prefix.removesuffix("."), (node,), optional=not needed))
    return slots
