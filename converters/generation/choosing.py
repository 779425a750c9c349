"""From logits to the scores that a token is chosen by: the generation config's rules, and those of sampling."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from converters.generation.settings import Settings

Logits = Float[Array, "batch vocabulary"]
Tokens = Int[Array, "batch length"]

_BLOCK = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampling:
    """All but `top_k` are traced, so that other values need no compilation."""

    key: PRNGKeyArray
    temperature: float
    top_p: float | None
    top_k: int | None = dataclasses.field(metadata={"static": True})
    min_p: float | None = None

    def key_at(self, index: Int[Array, ""]) -> PRNGKeyArray:
        return jax.random.fold_in(self.key, index)


def sample(logits: Logits, sampling: Sampling, index: Int[Array, ""]) -> Int[Array, " batch"]:
    # Taking the largest logit off first keeps a tiny temperature from overflowing.
    logits = logits - logits.max(axis=-1, keepdims=True)
    return jax.random.categorical(sampling.key_at(index), narrowed(logits, sampling))


def narrowed(logits: Logits, sampling: Sampling, fewest: int = 1) -> Logits:
    """Divides by the temperature, and forbids the tokens that are too unlikely to be drawn, but leaves `fewest`."""
    logits = logits / sampling.temperature
    is_safe = _is_among_best(logits, fewest)
    if sampling.top_k is not None:
        logits = jnp.where(is_safe | _is_among_best(logits, sampling.top_k), logits, -jnp.inf)
    if sampling.top_p is not None:
        logits = jnp.where(is_safe | _is_in_nucleus(jax.nn.softmax(logits), sampling.top_p), logits, -jnp.inf)
    if sampling.min_p is not None:
        lowest = logits.max(axis=-1, keepdims=True) + jnp.log(sampling.min_p)
        logits = jnp.where(is_safe | (logits >= lowest), logits, -jnp.inf)
    return logits


def highest(scores: Logits, count: int) -> tuple[Float[Array, "batch count"], Int[Array, "batch count"]]:
    """`lax.top_k`, but faster for long rows: it searches only the blocks that have the highest maxima."""
    rows, width = scores.shape
    if width <= count * _BLOCK:
        return lax.top_k(scores, count)
    blocks = jnp.pad(scores, ((0, 0), (0, -width % _BLOCK)), constant_values=-jnp.inf).reshape(rows, -1, _BLOCK)
    chosen = jnp.sort(lax.top_k(blocks.max(axis=-1), count)[1])  # in order, so that the first of equal scores wins
    best, places = lax.top_k(blocks[jnp.arange(rows)[:, None], chosen].reshape(rows, -1), count)
    return best, jnp.take_along_axis(chosen, places // _BLOCK, axis=1) * _BLOCK + places % _BLOCK


def _is_among_best(logits: Logits, count: int) -> Bool[Array, "batch vocabulary"]:
    return logits >= highest(logits, min(count, logits.shape[-1]))[0].min(axis=-1, keepdims=True)


def _is_in_nucleus(probabilities: Logits, top_p: float) -> Bool[Array, "batch vocabulary"]:
    """The fewest tokens whose probabilities add up to `top_p`.

    It finds the highest threshold that leaves that much, bit by bit, which is many times faster than sorting the
    vocabulary. Positive floats are ordered as their bits are.
    """
    bits = lax.bitcast_convert_type(probabilities, jnp.int32)

    def try_next_bit(turn: Array, threshold: Array) -> Array:
        higher = threshold | (1 << (30 - turn)).astype(jnp.int32)
        mass = jnp.sum(probabilities, axis=-1, where=bits >= higher, keepdims=True)
        return jnp.where(mass >= top_p, higher, threshold)

    return bits >= lax.fori_loop(0, 31, try_next_bit, jnp.zeros_like(bits[:, :1]))


def apply_settings(
    logits: Logits, settings: Settings, ids: Tokens, is_token: Bool[Array, "batch length"], index: Int[Array, ""],
    prompt_length: int, given_ids: Tokens | None = None,
) -> Logits:  # fmt: skip
    """In the order of transformers' logits processors.

    Args:
      logits: for the token at `index`.
      settings: the rules.
      ids: the prompt and the tokens so far, with room for the rest.
      is_token: False for the padding, and from `index` on.
      index: where in `ids` the token will go.
      prompt_length: the first such index.
      given_ids: the model's `input_ids`, if it takes any.
    """
    vocabulary = jnp.arange(logits.shape[-1])

    def among(tokens: tuple[int, ...]) -> Array:
        return jnp.isin(vocabulary, jnp.array(tokens, int))

    def tokens_at(ids: Tokens, places: Array) -> Array:
        """For each row, which tokens of the vocabulary `ids` has at these places."""
        rows = jnp.arange(len(ids))[:, None]
        return jnp.zeros(logits.shape, bool).at[rows, ids].max(places, mode="drop")

    if (penalty := settings.repetition_penalty) != 1:
        penalised = jnp.where(logits < 0, logits * penalty, logits / penalty)
        logits = jnp.where(tokens_at(ids, is_token), penalised, logits)
    if size := settings.no_repeat_ngram_size:
        is_written = jnp.arange(ids.shape[1])[None] < index
        logits = jnp.where(tokens_at(ids, is_written & _would_repeat(ids, ids, index, size)), -jnp.inf, logits)
    if (size := settings.encoder_no_repeat_ngram_size) and given_ids is not None:
        logits = jnp.where(tokens_at(given_ids, _would_repeat(given_ids, ids, index, size)), -jnp.inf, logits)
    for *start, last in settings.bad_words_ids:
        if start or last not in settings.eos_token_id:
            has_begun = _ends_with(ids, index, start)[:, None]
            logits = jnp.where(has_begun & among((last,))[None], -jnp.inf, logits)

    shortest = settings.min_length if settings.min_new_tokens is None else prompt_length + settings.min_new_tokens
    logits = jnp.where((index < shortest) & among(settings.eos_token_id)[None], -jnp.inf, logits)
    for place, forced in ((1, settings.forced_bos_token_id), (ids.shape[1] - 1, settings.forced_eos_token_id)):
        if forced:
            logits = jnp.where(index == place, jnp.where(among(forced)[None], 0.0, -jnp.inf), logits)

    first_free_index = prompt_length + (prompt_length == 1 and bool(settings.forced_bos_token_id))
    is_suppressed = among(settings.suppress_tokens)
    is_suppressed |= (index == first_free_index) & among(settings.begin_suppress_tokens)
    return jnp.where(is_suppressed[None], -jnp.inf, logits)


def _would_repeat(text: Tokens, ids: Tokens, index: Array, size: int) -> Bool[Array, "batch length"]:
    """The places in `text` that follow the same `size - 1` tokens as `index` does in `ids`.

    As in transformers, the padding counts.
    """
    matches = jnp.broadcast_to(jnp.minimum(jnp.arange(text.shape[1]), index) >= size - 1, text.shape)
    for distance in range(1, size):
        matches &= jnp.roll(text, distance, axis=1) == ids[:, index - distance, None]
    return matches


def _ends_with(ids: Tokens, index: Array, tokens: list[int]) -> Bool[Array, " batch"]:
    matches = jnp.full(len(ids), index >= len(tokens))
    for distance, token in enumerate(reversed(tokens), start=1):
        matches &= ids[:, index - distance] == token
    return matches
