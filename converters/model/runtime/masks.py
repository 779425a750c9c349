"""Applies an operator to a `Mask` without building it.

Between the node that makes a mask and the attention that reads it, a model casts it, inverts it, or turns it into
scores to add, often in another module. Such an operator is applied to the mask's two values instead.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from converters.model.runtime.handles import Handle, handles, unwrap
from converters.ops.masks import Mask, Region, constant_of
from converters.ops.registry import Operator

_CASTS = ("to", "type_as", "_to_copy", "clone", "alias")
_CHOICES = ("where", "masked_fill")
_RESHAPES = ("view", "reshape", "unsqueeze", "squeeze", "contiguous", "slice")
_EXPANSIONS = ("expand", "expand_as", "broadcast_to")
_SAFE_FOR_ANY_VALUE = (*_CASTS, *_CHOICES, "fusedops.scores_mask", "add", "sub", "rsub", "mul", "neg", "eq", "ne")
"""A mask's array also has values at the hidden places. Any other operator, such as `exp`, could overflow on those, and
their gradient of zero would then become NaN."""


def is_mask(value: Any) -> TypeGuard[Handle]:
    return isinstance(value, Handle) and isinstance(value.structure, Mask)


def _works_on_elements(name: str, operator: Operator, args: tuple) -> bool:
    if name == "fusedops.scores_mask":
        return not (args[2] or args[3])
    is_choice = name == "where" and len(args) == 3
    return (operator.elementwise or name in _CASTS or is_choice) and not operator.is_random


def follow(
    name: str, operator: Operator, args: tuple, kwargs: dict[str, Any], compute: Callable[..., Handle]
) -> Handle | None:
    """The result, if it is a mask again. `compute(args, kwargs)` applies the operator to other arguments."""
    operands = list(handles(args[:1] if name in _CASTS else (args, kwargs)))  # another tensor gives a cast its dtype
    if not (_works_on_elements(name, operator, args) and any(map(is_mask, operands))):
        return None
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    masks = {x: x.structure if is_mask(x) else Mask.of(x.shape, x.read()) for x in operands}
    has_arrays = any(not is_mask(x) and constant_of(mask.inside) is None for x, mask in masks.items())
    if (has_arrays and name not in _CHOICES) or not all(mask.fits(shape) for mask in masks.values()):
        return None
    if name not in _SAFE_FOR_ANY_VALUE and any(_may_have_gradient(x.structure) for x in filter(is_mask, operands)):
        return None
    regions = {_key(mask.region): mask.region for mask in masks.values() if not mask.region.is_everything}

    def value_on(sides: tuple[bool, ...]) -> Any:
        """The result for the elements that lie inside or outside each of the regions."""
        is_inside = dict(zip(regions, sides, strict=True))
        parts = {x: _part(mask, is_inside.get(_key(mask.region), True)) for x, mask in masks.items()}
        chosen, options = unwrap((args, kwargs), lambda x: parts.get(x, x))
        return compute(_without_unchosen(name, chosen), options).read()

    # It is a mask if it has one constant on all sides but one, and if that side is a region.
    table = {sides: value_on(sides) for sides in itertools.product((True, False), repeat=len(regions))}
    for sides, inside in table.items():
        outside, *others = {constant_of(part) for key, part in table.items() if key != sides} or {False}
        bounds = [region if side else region.complement() for region, side in zip(regions.values(), sides, strict=True)]
        if others or outside is None or None in bounds:
            continue
        if operator.passes_through and inside.dtype == masks[args[0]].inside.dtype:
            is_copy = any(flag is True for flag in (*args, *kwargs.values()))
            return args[0].snapshot() if is_copy else args[0]
        region = Region()
        for bound in filter(None, bounds):
            region &= bound
        return Handle(Mask.of((1,) * (inside.ndim - len(shape)) + shape, inside, region, outside).deferred())
    return None


def _may_have_gradient(mask: Mask) -> bool:
    return jnp.issubdtype(mask.inside.dtype, jnp.floating) and constant_of(mask.inside) is None


def _key(region: Region) -> tuple[int | None, ...]:
    return region.first_offset, region.last_offset, id(region.keep), id(region.documents)


def _part(mask: Mask, is_inside: bool) -> Handle:
    return Handle(mask.inside if is_inside else np.full((1,) * len(mask.shape), mask.outside, mask.inside.dtype))


def _without_unchosen(name: str, args: tuple) -> tuple:
    """Puts a zero for the tensor that a constant condition does not choose, so that the result can be a constant."""
    if name not in _CHOICES or len(args) != 3:
        return args
    condition = constant_of(args[0 if name == "where" else 1].read())
    position = {("where", True): 2, ("where", False): 1, ("masked_fill", True): 0}.get((name, condition))
    if position is None or not isinstance(unchosen := args[position], Handle):
        return args
    zero = Handle(np.zeros((1,) * len(unchosen.shape), unchosen.shape_and_dtype().dtype))
    return (*args[:position], zero, *args[position + 1 :])


def view_of(name: str, base: Handle, take: Callable[[Any], Any]) -> Mask | None:
    """What `take` makes of a mask, if that is one again."""
    if name not in (*_RESHAPES, *_EXPANSIONS) or not is_mask(base):
        return None
    mask, shape = base.structure, jax.eval_shape(take, base.shape_and_dtype()).shape
    if name in _EXPANSIONS:
        return Mask.of(shape, mask.inside, mask.region, mask.outside) if mask.fits(shape) else None
    is_regrouped = shape[-2:] == mask.shape[-2:] and math.prod(shape) == math.prod(mask.shape)
    return mask.reshaped(shape) if is_regrouped else None
