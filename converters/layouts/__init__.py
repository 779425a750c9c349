"""Which source tensor fills which Variable of a module."""

import jax
from flax import nnx

from converters.frameworks import Framework
from converters.layouts import mmdnn as mmdnn  # adds its layers to the table
from converters.layouts.slots import Slot
from converters.layouts.table import layer_slots
from converters.trees import walk


def is_abstract(variable: nnx.Variable) -> bool:
    return isinstance(variable.get_value(), jax.ShapeDtypeStruct)


def module_slots(module: nnx.Module, framework: Framework) -> list[Slot]:
    """Every slot of `module`, named by its path. A Variable that is tied has a slot for each of its paths."""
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
        elif (
            isinstance(node, nnx.Variable)
            and not isinstance(node, nnx.RngState | nnx.Cache)
            and not is_claimed(prefix, node)
        ):
            needed = isinstance(node, nnx.Param | nnx.BatchStat) or is_abstract(node)
            slots.append(Slot(prefix.removesuffix("."), (node,), optional=not needed))
    return slots
