"""The two ways to the logits of the next token: with a cache, or by running the whole model again."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from converters.common.errors import ConversionError
from converters.generation.cached_model import run_step, with_cached_graphs
from converters.generation.choosing import Logits, Tokens
from converters.graph.provenance import DecodingStep
from converters.model.interface import graphs_of
from converters.model.module import Model
from converters.ops import decoding

Cache = tuple[Array, ...]
"""The keys and the values of each layer in turn, as `[batch, length, heads, head_dim]`. It starts empty."""


Tree = TypeVar("Tree")

_PLACES_AT_ONCE = 8


def for_rows(rows: int, tree: Tree) -> Tree:
    """Repeats what each prompt has for all the rows that continue it."""
    return jax.tree.map(lambda x: x if len(x) == rows else jnp.repeat(x, rows // len(x), axis=0), tree)


def for_beams(cache: Cache, parents: Int[Array, " rows"], ids: Tokens, length: Int[Array, ""]) -> Cache:
    """Gives each row the keys and values of its parent, for the first `length` of `ids`.

    Beams share most of their text, so only the places from their first difference on are copied.
    """
    if not cache:
        return cache
    room = cache[0].shape[1]
    count = min(_PLACES_AT_ONCE, room)

    def copy_some(carry: tuple[Array, Cache]) -> tuple[Array, Cache]:
        start, cache = carry
        places = jnp.minimum(start, room - count) + jnp.arange(count)
        rows = jnp.where(places[None] < start, jnp.arange(len(parents))[:, None], parents[:, None])
        copied = (lax.dynamic_update_slice_in_dim(x, x[rows, places[None]], places[0], axis=1) for x in cache)
        return start + count, tuple(copied)

    differs = (ids != ids[parents]).any(axis=0)
    first = jnp.where(differs.any(), differs.argmax(), length)
    return lax.while_loop(lambda carry: carry[0] < length, copy_some, (first, cache))[1]


class CacheFailure(Exception):
    """The model, as it is now, cannot run with a cache. The message says why."""


class Predictor:
    """Runs the model's `forward` on all tokens, for each new one. That is slow, but holds for any causal model.

    Args:
      step: what was recorded of how the source generates.
      model: in eval mode.
      inputs: all but the tokens that are continued.
      tokens_name: the input that takes those.
      is_token: False for the padding, which is on the left. It spans the tokens to come too. It has a row for each
        prompt, where the `ids` of a call may have several.
    """

    def __init__(
        self,
        step: DecodingStep,
        model: Model,
        inputs: Mapping[str, Array],
        tokens_name: str,
        is_token: Bool[Array, "batch length"],
    ) -> None:
        self._step = step
        self.model, self.inputs, self.tokens_name, self.is_token = model, inputs, tokens_name, is_token

    def __call__(self, ids: Tokens, start: Int[Array, ""], count: int, cache: Cache) -> tuple[Logits, Cache]:
        """Reads `count` more tokens of `ids`, from `start` on, and gives the logits for the one after them."""
        return self.logits_after(ids, jnp.reshape(start + count - 1, 1))[:, 0], cache

    def logits_after(self, ids: Tokens, places: Int[Array, " count"]) -> Float[Array, "batch count vocabulary"]:
        """The logits for the token after each of these, from one call of `forward`."""
        if len(ids) > len(self.is_token):  # the other inputs need not have a row for each prompt, so none is repeated
            by_prompt = ids.reshape(len(self.is_token), -1, ids.shape[1])
            return lax.collapse(jax.vmap(self.logits_after, (1, None), 1)(by_prompt, places), 0, 2)
        taken = graphs_of(self.model)["forward"].inputs
        inputs, is_decoder_only = dict(self.inputs), self.tokens_name == "input_ids"
        if is_decoder_only and not self._step.takes_positions and "attention_mask" in taken:
            # transformers has no way to tell such a model where a row starts, so its padding may take up positions.
            inputs["attention_mask"] = self.is_token[:, :-1].astype(int)
            padding = jnp.zeros(len(ids), int)
        else:
            # `forward` counts positions from the left, so the padding goes to the right, where no token attends to it.
            padding = jnp.sum(~self.is_token, axis=1)
        columns = jnp.arange(ids.shape[1] - 1)[None] + padding[:, None]
        tokens = inputs[self.tokens_name] = jnp.take_along_axis(ids, columns, axis=1, mode="clip")
        if is_decoder_only and "position_ids" in taken:
            inputs["position_ids"] = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        # A model that puts an image before the text may have logits for that too.
        logits = _field(self.model(**inputs), "logits", 0)[:, -tokens.shape[1] :]
        return logits[jnp.arange(len(ids))[:, None], places[None] - padding[:, None]]


class CachedPredictor(Predictor):
    """Runs the model's modules on the new tokens alone."""

    def __init__(self, step: DecodingStep, *args: Any) -> None:
        super().__init__(step, *args)
        self._cached_model = with_cached_graphs(self.model)
        self._positions = jnp.maximum(jnp.cumsum(self.is_token, axis=1) - 1, 0)
        self._from_encoder = self._encode() if "encoded" in step.context else {}

    def _encode(self) -> dict[str, Array]:
        """`forward` checks the inputs and runs the encoder as it is now. XLA drops the decoder's part."""
        any_token = jnp.zeros((len(self.is_token), 1), int)
        outputs = self.model(**self.inputs, **{self.tokens_name: any_token})
        main_input = next(self.inputs[name] for name in graphs_of(self.model)["forward"].inputs if name in self.inputs)
        return {
            "encoded": _field(outputs, "encoder_last_hidden_state", -1),
            "attention_mask": self.inputs.get("attention_mask", jnp.ones(main_input.shape[:2], int)),
        }

    def __call__(self, ids: Tokens, start: Int[Array, ""], count: int, cache: Cache) -> tuple[Logits, Cache]:
        is_filled = jnp.arange(ids.shape[1])[None] < start + count
        known = {
            "attention_mask": (self.is_token & is_filled).astype(int),
            "position_ids": lax.dynamic_slice_in_dim(self._positions, start, count, axis=1),
            **self._from_encoder,
        }
        context = for_rows(len(ids), {name: known[name] for name in self._step.context})
        tokens = lax.dynamic_slice_in_dim(ids, start, count, axis=1)
        new_cache = decoding.Cache(cache, start, ids.shape[1])
        try:
            with decoding.using(new_cache):
                logits = run_step(self._cached_model, tokens, start, jnp.arange(ids.shape[1]), context)
        except Exception as error:  # a module of the user's may raise anything
            raise CacheFailure(f"with one, {_cause_of(error)}") from error
        return logits, tuple(new_cache.written)


def _cause_of(error: Exception) -> str:
    """The executor notes on a foreign error where it arose."""
    message = str(error).partition("\n")[0].rstrip(".")
    if isinstance(error, ConversionError):
        return message
    place = getattr(error, "__notes__", ["it fails"])[-1].rstrip(".")
    return f"{place} ({type(error).__name__}: {message})"


def _field(outputs: Any, name: str, position: int) -> Array:
    """A model that was converted with `return_dict=False` returns a tuple."""
    return outputs[name] if isinstance(outputs, Mapping) else outputs[position]
