"""Under `jit`, computes with a selection such as `x[mask]`, whose length depends on values.

The selected rows move to the front of an array that has room for all rows, and a traced number counts them
(`padded.py`). Operators then run on that array, by the `rules.py` that keep the padding out of their results. A sum or
a scatter gives an ordinary tensor again. Any reader without a rule, such as the model's caller, gets an `UnknownSize`.

Outside `jit` the masks are known, and none of this runs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from jax.extend.core import Jaxpr, JaxprEqn

from converters.model.runtime.control.forms import leaves_of
from converters.model.runtime.control.numbers import is_traced
from converters.model.runtime.handles import Handle
from converters.model.runtime.selections import counts, rules
from converters.model.runtime.selections.padded import Count, Selection
from converters.model.runtime.skipping.jaxprs import ELEMENTWISE, body_of
from converters.ops.registry import OPERATORS, pure_form

SELECTING = frozenset({*rules.SELECTING, "index_put_"})

_ON_THE_LAST_AXIS = (nnx.Linear, nnx.LayerNorm, nnx.RMSNorm)
_ON_EACH_ELEMENT = (nnx.Embed, nnx.Dropout)


def follow(op: str, args: tuple, kwargs: dict[str, Any], usual: rules.Apply, place: Callable[[], str]) -> Any:
    """The operator's result, or `NotImplemented` if it has nothing to do with selections."""
    name, operands = pure_form(op), leaves_of((args, kwargs))
    has_selection = any(isinstance(operand, Selection) for operand in operands)
    has_count = any(isinstance(operand, Count) for operand in operands)
    if not (has_selection or (has_count and name in rules.SIZED) or (op in SELECTING and _selects(name, args))):
        return counts.follow(op, args) if has_count else NotImplemented
    if name not in OPERATORS or "out" in kwargs or (name != op and isinstance(args[0], Selection)):
        return NotImplemented  # reading the selection raises the error
    origin = f"`{name}` in {place().replace('The model', 'the model')}"
    result = rules.apply(rules.Step(name, args, kwargs, usual, origin))
    return result if name == op else usual("copy_", (args[0], result), {})


def _selects(name: str, args: tuple) -> bool:
    """Whether the size of its result depends on a tensor that is traced."""
    if name in ("index", "index_put"):
        indices = args[1] if isinstance(args[1], list) and isinstance(args[0], Handle) else []
        masks = [index for index in indices if rules.is_mask(index)]
        is_filled = name == "index_put" and len(masks) == len(indices) - indices.count(None) == 1
        if is_filled and (not isinstance(args[2], Handle) or args[2].shape_and_dtype().size == 1):
            return False  # the operator itself needs no count for that
        return any(map(is_traced, masks))
    if name == "where" and len(args) > 1:
        return False
    return is_traced(args[1 if name == "masked_select" else 0])


def takes_rows_apart(layer: Any, args: Sequence[Any]) -> bool:
    """Whether the layer gets a selection, and is known to treat each of its rows by itself."""
    if len(args) != 1 or not isinstance(x := args[0], Selection):
        return False
    if not isinstance(layer, nnx.Module):  # a function that has taken the place of an activation
        return _is_elementwise(jax.make_jaxpr(layer)(x.padded).jaxpr)
    return isinstance(layer, _ON_EACH_ELEMENT) or (isinstance(layer, _ON_THE_LAST_AXIS) and x.axis < x.padded.ndim - 1)


def _is_elementwise(jaxpr: Jaxpr) -> bool:
    def is_elementwise(equation: JaxprEqn) -> bool:
        if equation.primitive.name in ("jit", "custom_jvp_call"):
            return _is_elementwise(body_of(equation)[0])
        is_of_a_scalar = equation.primitive.name == "broadcast_in_dim" and not equation.params["broadcast_dimensions"]
        return is_of_a_scalar or equation.primitive.name in ELEMENTWISE

    return all(map(is_elementwise, jaxpr.eqns))


def on_all_rows(call: Callable[[tuple], Handle], x: Selection) -> Selection:
    return Selection(call((Handle(x.padded),)).read(), x.axis, x.count)
