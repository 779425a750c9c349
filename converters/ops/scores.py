"""Turns what a model does to its attention scores into the masks that the kernel takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from converters.ops.masks import Mask, Part, Region, constant_of, regroup
from fusedops.attention import StructuredMask
from fusedops.kernels.scores import Masks, Scoring, Segments


class Added(NamedTuple):
    """`factor * term` was added to the scores, which then had this shape."""

    term: Mask
    factor: float
    shape: tuple[int, ...]


class Filled(NamedTuple):
    """The scores outside `region` became `value`."""

    region: Region
    value: float
    shape: tuple[int, ...]


Change = Added | Filled


def as_mask(tensor: Mask | Part, shape: tuple[int, ...]) -> Mask:
    """For scores of that shape."""
    if not isinstance(tensor, Mask):
        return Mask.of(tensor.shape, tensor)
    return tensor if tensor.fits(shape) else Mask.of(tensor.shape, tensor.compact())


def _is_idle(change: Change) -> bool:
    if isinstance(change, Filled):
        return change.region.is_everything
    return change.term.region.is_everything and constant_of(change.term.inside) == 0


def _with_lower_value_outside(change: Added) -> Mask:
    """A model may describe the future, and add minus infinity inside that."""
    term, inside = change.term, constant_of(change.term.inside)
    if (
        inside is None
        or inside * change.factor >= term.outside * change.factor
        or not (rest := term.region.complement())
    ):
        return term
    return Mask.of(term.shape, np.full_like(term.inside, term.outside), rest, inside)


def for_the_kernel(changes: Sequence[Change], shape: tuple[int, ...]) -> StructuredMask | None:
    """For scores of that shape. None if the changes give hidden keys several scores, which the kernel cannot."""
    changes = [change for change in changes if not _is_idle(change)]
    fills = [index for index, change in enumerate(changes) if isinstance(change, Filled)]
    additions = [index for index, change in enumerate(changes) if isinstance(change, Added)]
    hidden_score, *others = {change.value for change in changes if isinstance(change, Filled)} or {-math.inf}
    scoring = Scoring(hidden_score=hidden_score)
    if others:
        return None
    if hidden_score > -math.inf and additions and additions[-1] > fills[0]:
        if additions[0] < fills[-1]:
            return None
        scoring = scoring._replace(hidden_keeps="biases")

    common, keep, add = Region(), [], []
    for change in changes:
        if isinstance(change, Filled):
            region = change.region
        else:
            term = _with_lower_value_outside(change)
            region, bias, outside = term.region, term.inside, float(term.outside * change.factor)
            if len(changes) == 1 and -math.inf < outside < 0 and not region.is_everything:
                scoring = Scoring(hidden_score=outside, hidden_keeps="product")
            elif not outside == hidden_score == -math.inf:
                region, bias = Region(), term.compact()
            if constant_of(bias) != 0:
                array = jnp.asarray(regroup(bias, change.shape, shape))
                add.append(array.astype(jnp.result_type(array, float)) * change.factor)
        documents = None if region.documents is None else regroup(region.documents, change.shape, shape)
        common &= Region(region.first_offset, region.last_offset, documents=documents)
        if region.keep is not None:
            keep.append(jnp.asarray(regroup(region.keep, change.shape, shape)))
    if common.keep is not None:
        keep.append(jnp.asarray(common.keep))
    ids = None if common.documents is None else jnp.asarray(common.documents)
    segments = None if ids is None else Segments(ids.mT, ids)
    scoring = scoring._replace(first_offset=common.first_offset, last_offset=common.last_offset)
    return StructuredMask(Masks(tuple(keep), tuple(add), segments=segments), scoring)


def from_argument(attn_mask: Mask | Part | None, shape: tuple[int, ...], is_causal: bool = False) -> StructuredMask:
    """For the arguments of `scaled_dot_product_attention`, whose mask is added unless it is boolean."""
    changes: list[Change] = [Filled(Region(last_offset=0), -math.inf, shape)] if is_causal else []
    if attn_mask is not None:
        mask = as_mask(attn_mask, shape)
        is_boolean = mask.inside.dtype == bool
        changes.append(Filled(mask.region_of(True), -math.inf, shape) if is_boolean else Added(mask, 1.0, shape))
    structured = for_the_kernel(changes, shape)
    assert structured is not None
    return structured
