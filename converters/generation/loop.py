"""The one compiled loop."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from converters.generation.choosing import Logits, Sampling, Tokens, apply_settings
from converters.generation.comparing import EXCERPT_SIZE, excerpt, match_forward
from converters.generation.hoisting import hoisted
from converters.generation.predicting import Cache, CachedPredictor, Predictor, for_beams, for_rows, is_by_token
from converters.generation.processors import Processor, apply_processors
from converters.generation.searching import Beams, Independent, Search, Texts, Turn
from converters.generation.settings import Settings
from converters.graph.provenance import DecodingStep


class Plan(NamedTuple):
    """All that a compiled loop is specific to, apart from the shapes."""

    graphdef: nnx.GraphDef
    step: DecodingStep
    tokens_name: str
    settings: Settings
    has_cache: bool
    is_checked: bool
    """Whether to compare the logits of each step with those that `forward` gives for the finished text."""


class Progress(NamedTuple):
    search: Search
    length: Int[Array, ""]
    saw_nan: Bool[Array, ""]
    excerpts: Float[Array, "rows new_tokens _logits"] | None
    """Some logits of each step, if the plan is checked."""


class Result(NamedTuple):
    texts: Texts
    length: Int[Array, ""]
    saw_nan: Bool[Array, ""]
    matches_forward: Bool[Array, ""]


@functools.partial(jax.jit, static_argnums=0)
def decode(
    plan: Plan, state: nnx.State, prompt: Tokens, prompt_mask: Bool[Array, "batch length"],
    inputs: Mapping[str, Array], sampling: Sampling | None, processors: tuple[Processor, ...],
) -> Result:  # fmt: skip
    model = nnx.merge(plan.graphdef, state, copy=True)
    model.eval()
    settings, (batch, prompt_length) = plan.settings, prompt.shape
    assert settings.max_new_tokens is not None
    total_length = prompt_length + settings.max_new_tokens
    has_beams = settings.num_beams > 1
    rows = batch * (settings.num_beams if has_beams else settings.num_return_sequences)

    # Each row is continued after its last token, so all padding moves to the left, wherever it was.
    order = jnp.argsort(prompt_mask, axis=1, stable=True)
    room = (0, 0), (0, settings.max_new_tokens)
    ids = jnp.pad(jnp.take_along_axis(prompt, order, axis=1), room, constant_values=settings.filler)
    is_token = jnp.pad(jnp.take_along_axis(prompt_mask, order, axis=1), room, constant_values=True)
    if plan.tokens_name == "input_ids":
        inputs = {name: _in_order(name, x, order) if is_by_token(name) else x for name, x in inputs.items()}
    predictor = CachedPredictor if plan.has_cache else Predictor
    predict = predictor(plan.step, model, inputs, plan.tokens_name, is_token)

    is_penalised = for_rows(rows, is_token | plan.step.penalises_padding)
    given_ids = ids[:, :prompt_length] if plan.tokens_name == "input_ids" else inputs.get("input_ids")
    given_ids = for_rows(rows, given_ids)

    def append(progress: Progress, logits: Logits, cache: Cache) -> tuple[Progress, Cache]:
        search, index, saw_nan, excerpts = progress
        if excerpts is not None:
            excerpts = excerpts.at[:, index - prompt_length].set(excerpt(logits))
        saw_nan |= jnp.any(jnp.isnan(logits).any(axis=1) & ~search.has_ended)

        logits = logits.astype(jnp.float32)
        log_probs = jax.nn.log_softmax(logits)
        ids, so_far = search.texts.ids, is_penalised & (jnp.arange(total_length)[None] < index)
        scores = log_probs if has_beams else logits
        scores = apply_settings(scores, settings, ids, so_far, index, prompt_length, given_ids)
        scores = apply_processors(scores, processors, ids, index)
        search, parents = search.advance(Turn(scores, log_probs, index, prompt_length, settings, sampling))
        if parents is not None:
            excerpts = None if excerpts is None else excerpts[parents]
            cache = for_beams(cache, parents, ids, index)
        return Progress(search, index + 1, saw_nan, excerpts), cache

    def goes_on(progress: Progress, end: int) -> Array:
        return (progress.length < end) & progress.search.goes_on()

    def add_token(carry: tuple[Progress, Cache]) -> tuple[Progress, Cache]:
        progress, cache = carry
        return append(progress, *predict(progress.search.texts.ids, progress.length - 1, 1, cache))

    def continue_text(progress: Progress, ids: Tokens, length: int, end: int) -> Progress:
        """Reads `length` tokens of `ids` into an empty cache, and adds tokens until there are `end`."""
        first = append(progress, *for_rows(rows, predict(ids, jnp.array(0), length, ())))
        return lax.while_loop(lambda carry: goes_on(carry[0], end), hoisted(add_token, first), first)[0]

    texts = for_rows(rows, Texts(ids, jnp.zeros(ids.shape, jnp.float32) if settings.return_log_probs else None))
    search = (Beams if has_beams else Independent).start(texts, prompt_length, settings)
    excerpts = jnp.zeros((rows, settings.max_new_tokens, EXCERPT_SIZE)) if plan.is_checked else None
    start = Progress(search, jnp.array(prompt_length), jnp.array(False), excerpts)
    switch = _rereading_length(plan.step) if plan.has_cache else None
    if switch is not None and prompt_length < switch < total_length:
        short = continue_text(start, ids, prompt_length, switch)
        reread = functools.partial(continue_text, short, short.search.texts.ids, switch, total_length)
        last = lax.cond(goes_on(short, total_length), reread, lambda: short)
    else:
        last = continue_text(start, ids, prompt_length, total_length)

    matches_forward = jnp.array(True)
    if last.excerpts is not None:
        places = jnp.arange(prompt_length - 1, total_length - 1)
        expected = predict.logits_after(last.search.texts.ids, places)
        matches_forward = match_forward(last.excerpts, expected, places + 1 < last.length, model)
    texts, length = last.search.best(last.length, settings)
    as_given = texts.ids.at[:, :prompt_length].set(for_rows(len(texts.ids), prompt))
    return Result(texts._replace(ids=as_given), length, last.saw_nan, matches_forward)


def _in_order(name: str, x: Array, order: Tokens) -> Array:
    rows = jnp.arange(len(order))[:, None]
    return x[..., rows, order] if name == "position_ids" else x[rows, order]


def _rereading_length(step: DecodingStep) -> int | None:
    """The length at which the source reads its text again, because other rotary frequencies make its keys stale."""
    if step.short_length is None or not step.rereads_long_text:
        return None
    return step.short_length + 1
