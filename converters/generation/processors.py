"""The user's `logits_processor`."""

import inspect
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Int

from converters.common.errors import InputError
from converters.generation.choosing import Logits, Tokens

Processor = Callable[..., Logits]


def as_pytrees(given: Processor | Sequence[Processor] | None) -> tuple[Processor, ...]:
    """For `jit`, and all with the parameters `(ids, scores, length)`. One that is a pytree has its arrays traced."""
    if not isinstance(given, Sequence):
        given = [] if given is None else [given]
    processors: list[Processor] = []
    for processor in given:
        if not callable(processor) or type(processor).__module__.startswith("transformers."):
            raise InputError(f"`logits_processor` takes JAX functions, but got a {type(processor).__name__}.")
        tree = Partial(processor) if jax.tree_util.all_leaves([processor]) else processor
        if _takes(processor, 2):
            processors.append(Partial(_with_newest_last, tree))
        elif _takes(processor, 3):
            processors.append(tree)
        else:
            raise InputError("`logits_processor` must take `(ids, scores)` or `(ids, scores, length)`.")
    return tuple(processors)


def apply_processors(scores: Logits, processors: Sequence[Processor], ids: Tokens, length: Int[Array, ""]) -> Logits:
    """`ids` has `length` tokens in each row, and then padding."""
    for processor in processors:
        result = processor(ids, scores, length)
        if (shape := getattr(result, "shape", None)) != scores.shape:
            raise InputError(f"`logits_processor` must return scores of shape {scores.shape}, but gave {shape}.")
        scores = result.astype(scores.dtype)
    return scores


def _takes(function: Processor, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def _with_newest_last(processor: Processor, ids: Tokens, scores: Logits, length: Int[Array, ""]) -> Logits:
    return processor(jnp.roll(ids, -length, axis=1), scores)
