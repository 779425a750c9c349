"""The two ways to the logits of the next token: with a cache, or by running the whole model again."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from converters.common.errors import ConversionError
from converters.common.trees import follow
from converters.generation.cached_model import filling_the_cache, run_step, with_cached_graphs
from converters.generation.choosing import Logits, Tokens
from converters.graph.provenance import DecodingStep
from converters.layers.watching import watch
from converters.model.interface import graphs_of
from converters.model.module import Model
from converters.model.runtime.run import to_arrays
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


def is_by_token(name: str) -> bool:
    """Whether this input of a decoder has something for each token of the prompt."""
    return name.endswith(("token_type_ids", "position_ids", "inputs_embeds"))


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
        for name in filter(is_by_token, inputs if is_decoder_only else ()):  # new tokens are text, which has type 0
            inputs[name] = jnp.take_along_axis(inputs[name], columns, axis=1, mode="fill", fill_value=0)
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
        self._positions = jnp.maximum(jnp.cumsum(self.is_token[:, :-1], axis=1) - 1, 0)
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
        room = ids.shape[1] - 1  # the last token is never read
        if not cache and self.tokens_name == "input_ids" and self.inputs:
            logits, cache = self._read_prompt(ids[:, :count])
            return logits, tuple(jnp.pad(x, ((0, 0), (0, room - count), (0, 0), (0, 0))) for x in cache)

        new_cache = decoding.Cache(cache, start, room, room - start - count if self._step.aligns_right else None)
        is_filled = jnp.arange(room)[None] < start + count
        mask = new_cache.shifted(self.is_token[:, :-1] & is_filled).astype(int)
        known = for_rows(len(ids), {"attention_mask": mask, "decoder_attention_mask": mask} | self._from_encoder)
        positions = lax.dynamic_slice_in_dim(self._positions, start, count, axis=-1)
        known["position_ids"] = jnp.repeat(positions, len(ids) // len(self.is_token), axis=-2)
        context = {name: known[name] for name in self._step.context}
        tokens = lax.dynamic_slice_in_dim(ids, start, count, axis=1)
        with _using(new_cache):
            logits = run_step(self._cached_model, tokens, start, jnp.arange(room), context)
        if cache and len(cache) != len(new_cache.written):
            raise CacheFailure("`forward` stores other keys for the prompt than a step needs")
        return logits, tuple(new_cache.written)

    def _read_prompt(self, prompt: Tokens) -> tuple[Logits, Cache]:
        """Only `forward` knows what to do with images. The new tokens go on from the positions that it gives."""
        (batch, length), taken = prompt.shape, graphs_of(self.model)["forward"].inputs
        offered = {
            "input_ids": None if "inputs_embeds" in self.inputs else prompt,
            "attention_mask": self.is_token[:, :length].astype(int),
            "position_ids": self._positions[:, :length],
            "logits_to_keep": 1,
        }
        inputs = {name: x for name, x in offered.items() if name in taken} | dict(self.inputs)
        seen = {}

        def note_positions(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            seen["positions"] = to_arrays(kwargs.get("position_ids"))
            return call(*args, **kwargs)

        twin, cache = filling_the_cache(self.model), decoding.Cache((), jnp.array(0), length)
        with _using(cache):
            watch(follow(twin, tuple(filter(None, self._step.text_model.split(".")))), note_positions)
            logits = _field(twin(**inputs), "logits", 0)[:, -1]

        # A model may have several axes of positions, such as an image's rows and columns.
        last = jnp.full((1, 1), length - 1) if seen["positions"] is None else seen["positions"][..., -1:]
        steps = lax.broadcast_to_rank(jnp.arange(self._positions.shape[1]) - (length - 1), last.ndim)
        self._positions = jnp.broadcast_to(last + steps, (*last.shape[:-2], batch, steps.shape[-1]))
        return logits, tuple(cache.written)


@contextlib.contextmanager
def _using(cache: decoding.Cache) -> Iterator[None]:
    try:
        with decoding.using(cache):
            yield
    except Exception as error:  # a module of the user's may raise anything
        raise CacheFailure(f"with one, {_cause_of(error)}") from error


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
