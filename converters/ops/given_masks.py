"""Lets one graph take each form of mask that transformers does: none, the padding, or the whole mask on four axes.

The two operators lie before and after the code that builds a mask from the padding.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped

from converters.common.errors import InputError
from converters.ops.arguments import is_symbolic
from converters.ops.deferred import Deferred
from converters.ops.guards import check_rank
from converters.ops.masks import Mask, Part, Region
from converters.ops.registry import operator
from fusedops.kernels.boundaries import is_exporting

PADDING, CHOSEN = "fusedops.padding_mask", "fusedops.chosen_mask"


@operator(PADDING)
def padding_mask(attention_mask: Array | None, batch: int, keys: int) -> Bool[Part, "batch keys"]:
    """True for the keys that are no padding. Only a mask of two axes tells of any."""
    if attention_mask is not None and not hasattr(attention_mask, "shape"):
        check_rank("attention_mask", attention_mask, 2)
    if attention_mask is None or attention_mask.ndim == 4:
        return (jnp if is_symbolic(batch, keys) else np).ones((batch, keys), bool)
    if attention_mask.shape != (batch, keys):
        raise InputError(
            f"The attention mask has shape {attention_mask.shape}. It must be {(batch, keys)}, as the tokens are, or "
            "have the four axes `[batch, 1 or heads, queries, keys]`."
        )
    return attention_mask.astype(bool)


def documents_of(position_ids: Int[Array, "#batch length"]) -> Int[Array, "#batch length"]:
    """Numbers the documents in each row. A new one starts wherever a position does not follow the one before it."""
    steps = jnp.diff(position_ids, prepend=position_ids[:, :1] - 1)
    return jnp.cumsum(steps != 1, axis=1)


@operator(CHOSEN, takes_masks=True)
def chosen_mask(
    built: Mask | Shaped[Part, "batch 1 queries keys"], attention_mask: Array | None,
    position_ids: Int[Array, "#batch keys"] | None = None, *, any_dtype: bool = False,
) -> Part | Deferred:  # fmt: skip
    """`attention_mask` if that has four axes, and otherwise `built`, within each document if there is no mask at all.

    Args:
      built: from the padding. It is True for a visible key, or else it is added to the scores.
      attention_mask: as the call gave it.
      position_ids: they tell the documents of a packed row apart.
      any_dtype: whether the code that reads the result takes both boolean masks and those that are added.
    """
    mask = built if isinstance(built, Mask) else Mask.of(built.shape, built)
    if attention_mask is not None and attention_mask.ndim == 4:
        return _checked(attention_mask, mask, any_dtype)
    if attention_mask is None and position_ids is not None:
        hidden = False if mask.inside.dtype == bool else float(jnp.finfo(mask.inside.dtype).min)
        if not mask.region.is_everything and mask.outside != hidden:
            mask = Mask.of(mask.shape, mask.compact())
        within = Region(documents=documents_of(jnp.atleast_2d(position_ids))[:, None, None])
        mask = Mask.of(mask.shape, mask.inside, mask.region & within, hidden)
    elif not isinstance(built, Mask):
        return built
    return mask.dense() if is_exporting() or is_symbolic(*mask.shape) else mask.deferred()


def _checked(given: Array, built: Mask, any_dtype: bool) -> Array:
    batch, _, queries, keys = built.shape
    if given.shape[0] not in (1, batch) or given.shape[2] not in (1, queries) or given.shape[3] != keys:
        expected = f"({batch}, 1 or heads, {queries}, {keys})"
        raise InputError(f"An attention mask of four axes must have shape {expected}, but has {given.shape}.")
    takes_booleans = any_dtype or built.inside.dtype == bool
    takes_floats = any_dtype or built.inside.dtype != bool
    if not (takes_booleans if given.dtype == bool else takes_floats and jnp.issubdtype(given.dtype, jnp.floating)):
        kinds = ["booleans that are True for a visible key"] * takes_booleans
        kinds += ["floats that are added to the scores"] * takes_floats
        raise InputError(f"This model's mask of four axes must hold {' or '.join(kinds)}, but has dtype {given.dtype}.")
    return jnp.broadcast_to(given, (batch, *given.shape[1:]))
