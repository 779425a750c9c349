"""Checks the inputs of `generate`, and finds among them the tokens to continue."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from converters.common.errors import ConversionError, InputError, closest_names
from converters.generation.predicting import is_by_token
from converters.generation.settings import Settings
from converters.graph.provenance import DecodingStep
from converters.model.interface import graphs_of, source_of
from converters.model.module import Model
from converters.model.runtime.run import to_inputs

_NOT_FOR_GENERATING = (
    "labels", "decoder_attention_mask", "decoder_inputs_embeds", "logits_to_keep", "num_items_in_batch",
)  # fmt: skip
_ONLY_WITH_MEDIA = ("token_type_ids", "position_ids")
"""`forward` may take these, but a step of generation does not."""

_NO_TOKEN = np.iinfo(np.int32).max
"""Stands for a token of which only the embedding is known."""

_KEYWORDS = (*Settings._fields, "do_sample", "temperature", "top_k", "top_p", "min_p", "logits_processor", "rngs")


class Prompt(NamedTuple):
    name: str
    """The model's input that takes `ids`."""
    ids: Int[Array, "batch length"]
    mask: Bool[Array, "batch length"]
    other_inputs: dict[str, Array]


def find_prompt(model: Model, given: Mapping[str, Any], settings: Settings, step: DecodingStep) -> Prompt:
    inputs = {name: _as_array(name, value) for name, value in given.items() if value is not None}
    forward = graphs_of(model)["forward"]
    left_out = _NOT_FOR_GENERATING if step.takes_media else (*_NOT_FOR_GENERATING, *_ONLY_WITH_MEDIA)
    taken = [name for name in forward.inputs if name not in left_out]
    is_encoder_decoder = "decoder_input_ids" in taken
    if is_encoder_decoder and "input_ids" in inputs and "input_ids" not in taken:
        # As in transformers, audio or an image may come by position. Beside one, `input_ids` is the decoder's prompt.
        meant = "decoder_input_ids" if taken[0] in inputs else taken[0]
        if meant not in inputs:
            inputs[meant] = inputs.pop("input_ids")
    if unknown := sorted(inputs.keys() - {*taken, "attention_mask"}):
        raise _unknown_input(unknown[0], taken, model)
    main = "inputs_embeds" if "inputs_embeds" in inputs else taken[0]
    needed = [main, *(name for name in taken if step.takes_media and name not in forward.defaults)]
    if missing := [name for name in needed if name not in inputs and name != "attention_mask"]:
        raise InputError(f"`generate` needs `{missing[0]}` for this model.")
    for name in inputs.keys() & {"input_ids", "decoder_input_ids"}:
        _check_tokens(name, inputs[name])
    ids: Any = _ids_for_embeddings(inputs) if main == "inputs_embeds" else inputs.get("input_ids")
    if ids is not None and "attention_mask" in inputs:
        _check_mask(inputs["attention_mask"], ids)

    if is_encoder_decoder:
        if step.masks_encoder_padding and "attention_mask" in taken and "attention_mask" not in inputs:
            inputs["attention_mask"] = _inferred_mask(ids, settings).astype(int)
        ids = _decoder_prompt(inputs.pop("decoder_input_ids", None), len(inputs[main]), settings, step)
        return Prompt("decoder_input_ids", ids, jnp.ones(ids.shape, bool), inputs)
    inputs.pop("input_ids", None)
    mask = inputs.pop("attention_mask") != 0 if "attention_mask" in inputs else _inferred_mask(ids, settings)
    for name in filter(is_by_token, inputs):
        shape = jnp.shape(inputs[name])
        if (shape[-2:] if name == "position_ids" else shape[:2]) != mask.shape:
            raise InputError(f"`{name}` has shape {shape}, which does not fit `input_ids` of shape {mask.shape}.")
    return Prompt("input_ids", ids, mask, inputs)


def _unknown_input(name: str, taken: list[str], model: Model) -> InputError:
    source = source_of(model)
    if source and name in source.signature.parameters and name.startswith(("pixel_", "image_", "input_features")):
        advice = "To use it, give `from_pretrained` all the outputs of the processor as `example_kwargs`."
    else:
        advice = f"It takes the inputs {taken}, and settings such as {closest_names(name, _KEYWORDS)}."
    return InputError(f"`generate` takes no `{name}`. {advice}")


def _ids_for_embeddings(inputs: Mapping[str, Any]) -> Array:
    if "input_ids" in inputs:
        raise InputError("`generate` takes either `input_ids` or `inputs_embeds`, but got both.")
    if len(shape := getattr(inputs["inputs_embeds"], "shape", ())) != 3 or 0 in shape:
        raise InputError(f"`inputs_embeds` must have shape [batch, length, width], but has {shape}.")
    return jnp.full(shape[:2], _NO_TOKEN)


def count_new_tokens(model: Model, prompt: Prompt, settings: Settings) -> int:
    """The most that will be generated. The last is never read, so it needs no position."""
    length = prompt.ids.shape[1]
    if (count := settings.max_new_tokens) is None:
        if settings.max_length is None:
            raise InputError("The model's generation config sets no length. Pass `max_new_tokens`.")
        if (count := settings.max_length - length) < 1:
            raise InputError(
                f"A prompt of {length} tokens leaves no room in `max_length={settings.max_length}`. "
                "Pass `max_new_tokens`."
            )

    checks = (node.args for node in graphs_of(model)["forward"].nodes if node.op == "check_length")
    positions = {name: most for name, _, most in checks}.get(prompt.name)
    if positions is None or length + count - 1 <= positions:
        return count
    advice = f"Pass `max_new_tokens={positions - length + 1}` or fewer." if length <= positions else "Truncate it."
    raise InputError(
        f"The model has {positions} positions, too few for a prompt of {length} tokens and {count} new ones. {advice}"
    )


def check_one_set_of_frequencies(prompt: Prompt, settings: Settings, step: DecodingStep) -> None:
    """Without a cache, each token is chosen in a call of the full length, and so with that length's frequencies."""
    if step.short_length is None or settings.max_new_tokens is None:
        return
    most = max(step.short_length - prompt.ids.shape[1] + 1, 1)
    is_long = not isinstance(prompt.mask, jax.core.Tracer) and prompt.mask.sum(axis=1).max() > step.short_length
    if settings.max_new_tokens > most and (step.rescales_long_text or not is_long):
        raise ConversionError(
            f"The model changes its rotary frequencies after {step.short_length} tokens, and without a cache "
            f"`generate` cannot follow that. Pass `max_new_tokens={most}` or fewer."
        )


def _as_array(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        try:
            value = np.array(value)
        except ValueError:
            raise InputError(f"The rows of `{name}` differ in length. Pass the tokenizer `padding=True`.") from None
    return to_inputs(value)


def _check_tokens(name: str, ids: Any) -> None:
    if not isinstance(ids, jax.Array):
        raise InputError(f"`{name}` must be an array of token ids, but is a {type(ids).__name__}.")
    if ids.ndim != 2 or ids.size == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise InputError(
            f"`{name}` must be integers of shape [batch, length], with at least one token, but is {ids.dtype} of "
            f"shape {ids.shape}."
        )


def _check_mask(mask: Any, ids: Array) -> None:
    if jnp.shape(mask) != ids.shape:
        raise InputError(
            f"`attention_mask` must have the shape of `input_ids`, {ids.shape}, but has {jnp.shape(mask)}."
        )
    if not isinstance(mask, jax.core.Tracer) and not np.asarray(mask).any(axis=1).all():
        raise InputError("`attention_mask` hides a whole row. Each prompt needs at least one token.")


def _inferred_mask(ids: Array, settings: Settings) -> Array:
    """As in transformers, the padding token is taken for padding unless it is also an end token."""
    if settings.pad_token_id is None or settings.pad_token_id in settings.eos_token_id:
        return jnp.ones(ids.shape, bool)
    return ids != settings.pad_token_id


def _decoder_prompt(ids: Array | None, batch: int, settings: Settings, step: DecodingStep) -> Array:
    start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    if ids is None:
        if step.needs_prompt:
            raise InputError(
                "This model has a `generate` of its own in transformers, which makes a prompt for the decoder, such as "
                "the tokens of a language and a task. Pass that prompt as `decoder_input_ids`."
            )
        if start is None:
            raise InputError("The model has no `decoder_start_token_id`. Pass one, or `decoder_input_ids`.")
        return jnp.full((batch, 1), start)

    if len(ids) not in (1, batch):
        raise InputError(f"`decoder_input_ids` must have 1 row or {batch}, as the encoder's input, but has {len(ids)}.")
    ids = jnp.broadcast_to(ids, (batch, ids.shape[1]))
    if start is None or not step.adds_start_token:
        return ids
    # As in transformers, the start token is added if no row has it.
    has_start = (ids[:, 0] == start).any()
    if isinstance(has_start, jax.core.Tracer):
        jax.debug.callback(functools.partial(_check_has_start, start), has_start)
        return ids
    return ids if has_start else jnp.pad(ids, ((0, 0), (1, 0)), constant_values=start)


def _check_has_start(start: int, has_start: Array) -> None:
    """A compiled call cannot make its prompt longer."""
    if not has_start:
        raise InputError(f"Under `jit`, `decoder_input_ids` must begin with the start token, {start}.")
