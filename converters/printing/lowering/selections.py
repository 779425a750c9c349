"""Finds the selections such as `x[mask]`. The executor pads them under `jit`, and plain JAX code cannot."""

import warnings

from converters.common.caveats import listed
from converters.common.errors import ConversionWarning, printable
from converters.graph.nodes import Argument, Node, Ref, leaves
from converters.model.runtime.selections.rules import SELECTING
from converters.printing.lowering.methods import Lowering
from converters.printing.lowering.types import Type


def warn_of_selections(lowering: Lowering) -> None:
    kinds = {
        part.kind
        for (part, _), lowered in lowering.lowered.items()
        if any(_selects(node, lowered.types) for node in lowered.graph.walk())
    }
    if kinds:
        message = (
            f"The code of {listed(sorted(kinds))} selects by a mask, as `x[mask]` does, so it runs only outside `jit`. "
            "Change that to `jnp.where` before you compile it."
        )
        warnings.warn(printable(message), ConversionWarning, stacklevel=5)


def _selects(node: Node, types: dict[str, Type]) -> bool:
    def types_in(*args: Argument) -> list[Type]:
        return [types.get(x.name, Type()) for x in leaves(node.replace(args=args, kwargs={})) if isinstance(x, Ref)]

    if node.op in ("index", "take_at"):
        return any(type.dtype == "bool" and type.is_traced for type in types_in(node.args[1]))
    keeps_shape = node.op == "index_put" or (node.op == "where" and len(node.args) > 1)
    return node.op in SELECTING and not keeps_shape and not all(type.is_host for type in types_in(*node.args))
