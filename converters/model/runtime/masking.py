"""Turns what a model does to its attention scores into the masks that the kernel takes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from converters.model.runtime.bands import Choice, Window, as_window, bands_of, constant_of, regroup
from converters.model.runtime.handles import Handle
from fusedops.attention import StructuredMask
from fusedops.kernels.scores import Masks, Scoring


class Added(NamedTuple):
    """`factor * term` was added to the scores, which then had this shape."""

    term: Handle
    factor: float
    shape: tuple[int, ...]


class Filled(NamedTuple):
    """The scores became `value` where `mask` is `hides`."""

    mask: Handle
    hides: bool
    value: float
    shape: tuple[int, ...]


Step = Added | Filled


def _window(step: Step) -> Window | None:
    bands = bands_of(step[0])
    if bands is None or step[0].shape[-2:] != step.shape[-2:]:
        return None
    if isinstance(step, Added):
        return as_window(bands, step.shape[-2], min if step.factor > 0 else max)
    return as_window(bands, step.shape[-2], lambda values: next((v for v in values if bool(v) == step.hides), None))


def _narrowed(scoring: Scoring, window: Window) -> Scoring:
    firsts = [offset for offset in (scoring.first_offset, window.first_offset) if offset is not None]
    lasts = [offset for offset in (scoring.last_offset, window.last_offset) if offset is not None]
    return scoring._replace(first_offset=max(firsts, default=None), last_offset=min(lasts, default=None))


def _choice_of(mask: Handle) -> Choice | None:
    return mask.structure if isinstance(mask.structure, Choice) else getattr(mask.structure, "choice", None)


def structured(steps: Sequence[Step], shape: tuple[int, ...]) -> StructuredMask | None:
    """For scores of that shape. None if the steps give hidden keys several scores, which the kernel cannot."""
    # A lone mask that is added says which keys it hides, and the kernel can skip those.
    match steps:
        case [Added(added, factor, at)] if (choice := _choice_of(added)) and choice.outside * factor < 0:
            parts = Added(choice.inside, factor, at), Filled(choice.condition, False, choice.outside * factor, at)
            if mask := structured(parts, shape):
                hides = mask.masks.keep or mask.scoring.has_offsets
                return mask._replace(scoring=mask.scoring._replace(hidden_keeps="product") if hides else Scoring())

    fills = [index for index, step in enumerate(steps) if isinstance(step, Filled)]
    additions = [index for index, step in enumerate(steps) if isinstance(step, Added)]
    values = {step.value for step in steps if isinstance(step, Filled)} or {-math.inf}
    scoring = Scoring(hidden_score=values.pop())
    if values:
        return None
    if scoring.hidden_score > -math.inf and additions and additions[-1] > fills[0]:
        if additions[0] < fills[-1]:
            return None
        scoring = scoring._replace(hidden_keeps="biases")

    keep, add = list[Any](), list[Any]()
    for step in steps:
        window = _window(step)
        if isinstance(step, Added) and window and window.outside is not None:
            outside = window.outside * step.factor
            if len(steps) == 1 and outside > -math.inf:
                scoring = scoring._replace(hidden_score=float(outside), hidden_keeps="product")
            elif outside != -math.inf or scoring.hidden_score != -math.inf:
                window = None
        scoring = _narrowed(scoring, window) if window else scoring
        array = window.inside if window else step[0].read()
        if isinstance(step, Added) and constant_of(array) != 0:
            term = jnp.asarray(regroup(array, step.shape, shape))
            add.append(term.astype(jnp.result_type(term, float)) * step.factor)
        elif isinstance(step, Filled) and (constant_of(array) is None or bool(constant_of(array)) == step.hides):
            keep.append(jnp.asarray(regroup(array, step.shape, shape), bool) != step.hides)
    return StructuredMask(Masks(tuple(keep), tuple(add)), scoring)


def structured_argument(mask: Any) -> Any:
    """The mask of `scaled_dot_product_attention`, in which True keeps a key, as a `StructuredMask` if it has bands."""
    if not isinstance(mask, Handle) or not (bands_of(mask) or _choice_of(mask)):
        return mask
    is_boolean = mask.shape_and_dtype().dtype == bool
    step = Filled(mask, False, -math.inf, mask.shape) if is_boolean else Added(mask, 1.0, mask.shape)
    return structured([step], mask.shape) or mask
