"""The one compiled loop."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from converters.generation.choosing import Logits, Sampling, Tokens, apply_settings, sample
from converters.generation.comparing import EXCERPT_SIZE, excerpt, match_forward
from converters.generation.hoisting import hoisted
from converters.generation.predicting import Cache, CachedPredictor, Predictor
from converters.generation.settings import Settings
from converters.graph.provenance import DecodingStep


class Plan(NamedTuple):
    """All that a compiled loop is specific to, apart from the shapes."""

    graphdef: nnx.GraphDef
    step: DecodingStep
    tokens_name: str
    settings: Settings
    max_new_tokens: int
    has_cache: bool
    is_checked: bool
    """Whether to compare the logits of each step with those that `forward` gives for the finished text."""


class Progress(NamedTuple):
    ids: Tokens
    """The prompt and the tokens so far, and then padding."""
    length: Int[Array, ""]
    has_ended: Bool[Array, " batch"]
    saw_nan: Bool[Array, ""]
    excerpts: Float[Array, "batch new_tokens _logits"] | None
    """Some logits of each step, if the plan is checked."""


class Result(NamedTuple):
    ids: Tokens
    length: Int[Array, ""]
    saw_nan: Bool[Array, ""]
    matches_forward: Bool[Array, ""]


@functools.partial(jax.jit, static_argnums=0)
def decode(
    plan: Plan, state: nnx.State, prompt: Tokens, prompt_mask: Bool[Array, "batch length"],
    inputs: Mapping[str, Array], sampling: Sampling | None,
) -> Result:  # fmt: skip
    model = nnx.merge(plan.graphdef, state, copy=True)
    model.eval()
    settings, (batch, prompt_length) = plan.settings, prompt.shape
    total_length = prompt_length + plan.max_new_tokens
    pad = settings.pad_token_id or 0

    # Each row is continued after its last token, so all padding moves to the left, wherever it was.
    order = jnp.argsort(prompt_mask, axis=1, stable=True)
    room = (0, 0), (0, plan.max_new_tokens)
    ids = jnp.pad(jnp.take_along_axis(prompt, order, axis=1), room)
    is_token = jnp.pad(jnp.take_along_axis(prompt_mask, order, axis=1), room, constant_values=True)

    def append(progress: Progress, logits: Logits) -> Progress:
        ids, index, has_ended, saw_nan, excerpts = progress
        if excerpts is not None:
            excerpts = excerpts.at[:, index - prompt_length].set(excerpt(logits))
        saw_nan |= jnp.any(jnp.isnan(logits).any(axis=1) & ~has_ended)
        so_far = (is_token | plan.step.penalises_padding) & (jnp.arange(total_length)[None] < index)
        logits = apply_settings(logits.astype(jnp.float32), settings, ids, so_far, index, prompt_length)
        tokens = jnp.argmax(logits, axis=-1) if sampling is None else sample(logits, sampling, index)
        tokens = jnp.where(has_ended, pad, tokens).astype(ids.dtype)
        has_ended |= jnp.isin(tokens, jnp.array(settings.eos_token_id, ids.dtype))
        ids = lax.dynamic_update_index_in_dim(ids, tokens, index, axis=1)
        return Progress(ids, index + 1, has_ended, saw_nan, excerpts)

    predictor = CachedPredictor if plan.has_cache else Predictor
    predict = predictor(plan.step, model, inputs, plan.tokens_name, is_token)

    def goes_on(progress: Progress, end: int) -> Array:
        return (progress.length < end) & ~progress.has_ended.all()

    def add_token(carry: tuple[Progress, Cache]) -> tuple[Progress, Cache]:
        progress, cache = carry
        logits, cache = predict(progress.ids, progress.length - 1, 1, cache)
        return append(progress, logits), cache

    def continue_text(progress: Progress, length: int, end: int) -> Progress:
        """Reads the `length` tokens that there are into an empty cache, and adds tokens until there are `end`."""
        logits, cache = predict(progress.ids, jnp.array(0), length, ())
        first = append(progress, logits), cache
        return lax.while_loop(lambda carry: goes_on(carry[0], end), hoisted(add_token, first), first)[0]

    excerpts = jnp.zeros((batch, plan.max_new_tokens, EXCERPT_SIZE)) if plan.is_checked else None
    start = Progress(ids, jnp.array(prompt_length), jnp.zeros(batch, bool), jnp.array(False), excerpts)
    switch = _rereading_length(plan.step) if plan.has_cache else None
    if switch is not None and prompt_length < switch < total_length:
        short = continue_text(start, prompt_length, switch)
        last = lax.cond(goes_on(short, total_length), lambda: continue_text(short, switch, total_length), lambda: short)
    else:
        last = continue_text(start, prompt_length, total_length)

    matches_forward = jnp.array(True)
    if last.excerpts is not None:
        places = jnp.arange(prompt_length - 1, total_length - 1)
        expected = predict.logits_after(last.ids, places)
        matches_forward = match_forward(last.excerpts, expected, places + 1 < last.length, model)
    is_written = jnp.arange(total_length)[None] < last.length
    ids = jnp.where(is_written, last.ids, pad)
    return Result(lax.dynamic_update_slice_in_dim(ids, prompt, 0, axis=1), last.length, last.saw_nan, matches_forward)


def _rereading_length(step: DecodingStep) -> int | None:
    """The length at which the source reads its text again, because other rotary frequencies make its keys stale."""
    if step.short_length is None or not step.rereads_long_text:
        return None
    return step.short_length + 1
